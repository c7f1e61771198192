"""What a coding CLI gets of the user's environment, and whether it is installed and signed in."""

import asyncio
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.runners.base import Runner
from foldrun.system.processes import INHERITED_VARIABLES, Finished, run_process
from foldrun.system.secrets import Secrets

_SHARED = {
    *INHERITED_VARIABLES,
    *("PATH", "SHELL", "LANGUAGE", "ALL_PROXY", "all_proxy", "PROGRAMDATA"),
    *("DO_NOT_TRACK", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"),
    "DBUS_SESSION_BUS_ADDRESS",  # a CLI needs it to read a sign-in from the desktop's keyring
}
_SHARED_PREFIXES = ("LC_", "XDG_")
_VERSION = re.compile(r"\d+(?:\.\d+)+(?:[-+]?[0-9A-Za-z]+(?:\.[0-9A-Za-z]+)*)?")


class Probe(Struct, frozen=True):
    name: str
    installed: bool
    version: str | None = None
    authenticated: bool | None = None  # None when only a run can tell
    usable: bool = False  # nothing is known to stop it
    problem: str | None = None  # never quotes the CLI's output, which may hold an API key


def cli_environment(runner: Runner, get: Callable[[str], str | None] = os.environ.get) -> dict[str, str]:
    """The variables of foldrun's own environment that the CLI needs, with the values that `get` gives."""
    prefixes = (*_SHARED_PREFIXES, *runner.variables)
    names = (name for name in os.environ if name in _SHARED or name.startswith(prefixes))
    return {name: value for name in names if (value := get(name)) is not None}


async def probe(runner: Runner, *, version: bool, seconds: float) -> Probe:
    """Ask the CLI whether it is signed in. A slow one counts as usable, since some take a minute to start."""
    env = cli_environment(runner)
    program = shutil.which(runner.program, path=env.get("PATH"))
    if program is None:
        return Probe(runner.name, False, problem=f"{runner.program} is not on PATH")
    questions = (runner.version_arguments if version else None, runner.auth_arguments)
    try:
        reported, auth = await asyncio.gather(*(_ask(program, asked, env, seconds) for asked in questions))
    except UserError as error:
        return Probe(runner.name, True, problem=error.message)
    if reported and reported.code and not reported.timed_out:
        asked = " ".join((runner.program, *runner.version_arguments))
        return Probe(runner.name, True, problem=f"`{asked}` fails with exit code {reported.code}")
    printed = f"{reported.stdout}\n{reported.stderr}" if reported and not reported.code else ""
    number = _VERSION.search(printed)
    signed_in = _is_signed_in(runner, auth, env)
    problem = None
    if signed_in is False:
        problem = f"{runner.program} is not signed in"
    elif any(answer and answer.timed_out for answer in (reported, auth)):
        problem = f"{runner.program} did not answer within {seconds:g}s"
    return Probe(runner.name, True, number[0] if number else None, signed_in, signed_in is not False, problem)


def _is_signed_in(runner: Runner, auth: Finished | None, env: Mapping[str, str]) -> bool | None:
    if auth is None:
        return runner.is_signed_in(None, "", env)
    if auth.timed_out:
        return runner.is_signed_in(None, "", env) or None
    return runner.is_signed_in(auth.code, auth.stdout if auth.stdout.strip() else auth.stderr, env)


async def _ask(
    program: str, arguments: tuple[str, ...] | None, env: Mapping[str, str], seconds: float
) -> Finished | None:
    if arguments is None:
        return None
    # The CLI starts in an empty folder, so that it loads no project's settings or hooks.
    with TemporaryDirectory(prefix="foldrun-probe-", ignore_cleanup_errors=True) as name:
        argv, folder = (os.path.abspath(program), *arguments), Path(name)
        return await run_process(argv, folder, env, Secrets(folder), timeout=seconds)
