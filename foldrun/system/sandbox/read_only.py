"""Runs a test run's unconfined process with the real workspace read-only, and all else as it is."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

from msgspec.structs import replace

from foldrun.system.paths import real
from foldrun.system.processes import Finished, Stdin, cannot_start, run_process
from foldrun.system.run_folder import RunFolder
from foldrun.system.sandbox import bubblewrap, seatbelt

# A timeout sends SIGTERM to the whole process group. Bubblewrap is made to ignore it, since its death would
# kill the program before that could clean up.
_IGNORE_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")


def _writable(run: RunFolder, env: dict[str, str]) -> list[Path]:
    personal = (real(Path(env[name])) for name in ("HOME", "TMPDIR") if env.get(name))
    return [run.path, *(path for path in personal if run.root in path.parents and path.is_dir())]


def read_only_argv(run: RunFolder, argv: Sequence[str], cwd: Path, env: dict[str, str]) -> list[str]:
    """The command line that guards `argv`. On Linux, a signal or a failed start becomes an exit code."""
    if sys.platform == "darwin":
        return [*seatbelt.read_only(run.root, _writable(run, env)), *argv]
    return [*_IGNORE_SIGTERM, *bubblewrap.read_only(run.root, _writable(run, env), cwd), *argv]


async def run_read_only(
    run: RunFolder, argv: Sequence[str], cwd: Path, env: dict[str, str], stdin: Stdin, timeout: float | None
) -> Finished:
    """As `run_process`. On Linux the program is started by launcher.py, which reports how it really ended."""
    if sys.platform == "darwin":
        guarded = read_only_argv(run, argv, cwd, env)
        return await run_process(guarded, cwd, env, run.secrets, stdin=stdin, timeout=timeout)
    with NamedTemporaryFile("r", dir=run.path, prefix=".ending-") as report:
        launcher = [sys.executable, "-IS", str(Path(__file__).with_name("launcher.py")), report.name]
        guarded = read_only_argv(run, [*launcher, "=".join(env), *argv], cwd, env)
        finished = await run_process(guarded, cwd, env, run.secrets, stdin=stdin, timeout=timeout)
        kind, _, number = report.read().partition(" ")
    if kind == "errno":
        raise cannot_start(argv[0], OSError(int(number), os.strerror(int(number))))
    return replace(finished, code=int(number) or finished.code) if kind else finished
