"""Has the operating system hold a process to the path policy."""

import sys
from functools import cache

from foldrun.diagnostics import UserError

_WAY_OUT = "or write sandbox: off to run it with all of your own rights"


def require_sandbox() -> None:
    """Raise a UserError unless a confined process really starts on this machine."""
    if problem := _problem():
        raise UserError(*problem)


@cache
def _problem() -> tuple[str, str] | None:
    import subprocess

    if sys.platform == "darwin":
        from foldrun.system.sandbox.seatbelt import HOW_TO_GET, probe
    elif sys.platform == "linux":
        from foldrun.system.sandbox.bubblewrap import HOW_TO_GET, probe
    else:
        return "this system has no sandbox for shell commands", f"run foldrun under WSL 2, {_WAY_OUT}"
    try:
        ran = subprocess.run(probe(), env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
        why = ran.returncode and (ran.stderr.decode(errors="replace").strip() or f"exit {ran.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        why = str(error)
    return (f"no sandbox works on this machine: {why}", f"{HOW_TO_GET}, {_WAY_OUT}") if why else None
