"""Runs a process in the operating system's sandbox, so that it reaches only what the path policy allows."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.system.paths import SHARED_FOLDERS, PathPolicy
from foldrun.system.sandbox import bubblewrap, seatbelt
from foldrun.system.sandbox.links import links_checked
from foldrun.system.sandbox.rules import Confinement, SandboxRules
from foldrun.system.sandbox.tracked_keys import skipped_by_git

_OR_TURN_OFF = "or write sandbox: off to run it with all of your own rights"


@asynccontextmanager
async def confinement(
    policy: PathPolicy, cwd: Path, env: dict[str, str], network: bool, readable: Sequence[Path]
) -> AsyncIterator[Confinement]:
    """Set up the sandbox for one process, and tidy up after it."""
    require_sandbox()
    for name in SHARED_FOLDERS:
        (policy.root / name).mkdir(exist_ok=True)  # a sandbox can give access only to a folder that exists
    rules = await asyncio.to_thread(SandboxRules, policy, readable)
    await asyncio.to_thread(rules.hide_key_history)
    if not network:  # a proxy's address may hold a password
        env = {name: value for name, value in env.items() if not name.upper().endswith("_PROXY")}
    confine = seatbelt.confine if sys.platform == "darwin" else bubblewrap.confine
    with (
        skipped_by_git(rules.repository, rules.tracked_keys, policy.run),
        confine(rules, cwd, env, network) as confined,
        links_checked(rules, env["PATH"], confined.notes),
    ):
        yield confined


def require_sandbox() -> None:
    """Raise a UserError unless a confined process really starts on this machine."""
    if problem := _problem():
        raise UserError(*problem)


@cache
def _problem() -> tuple[str, str] | None:
    if sys.platform not in ("darwin", "linux"):
        return "this system has no sandbox for shell commands", f"run foldrun under WSL 2, {_OR_TURN_OFF}"
    sandbox = seatbelt if sys.platform == "darwin" else bubblewrap
    try:
        ran = subprocess.run(
            sandbox.probe(), env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        why = str(error)
    else:
        if not ran.returncode:
            return None
        why = ran.stderr.decode(errors="replace").strip() or f"exit {ran.returncode}"
    return f"no sandbox works on this machine: {why}", f"{sandbox.HOW_TO_GET}, {_OR_TURN_OFF}"
