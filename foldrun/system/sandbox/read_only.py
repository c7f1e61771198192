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

# A timeout signals the whole group. If bubblewrap died of that, the program would get no time to tidy up.
_IGNORE_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")


def _writable(run: RunFolder, env: dict[str, str]) -> list[Path]:
    personal = (real(Path(env[name])) for name in ("HOME", "TMPDIR") if env.get(name))
    return [run.path, *(path for path in personal if run.root in path.parents and path.is_dir())]


def read_only_server(run: RunFolder, argv: Sequence[str], cwd: Path, env: dict[str, str]) -> list[str]:
    """The command line of a process that foldrun talks to, and whose exact ending does not matter."""
    if sys.platform == "darwin":
        return [*seatbelt.read_only(run.root, _writable(run, env)), *argv]
    return [*_IGNORE_SIGTERM, *bubblewrap.read_only(run.root, _writable(run, env), cwd), *argv]


async def run_read_only(
    run: RunFolder, argv: Sequence[str], cwd: Path, env: dict[str, str], stdin: Stdin, timeout: float | None
) -> Finished:
    writable = _writable(run, env)
    if sys.platform == "darwin":
        argv = [*seatbelt.read_only(run.root, writable), *argv]
        return await run_process(argv, cwd, env, run.secrets, stdin=stdin, timeout=timeout)
    with NamedTemporaryFile("r", dir=run.path, prefix=".ending-") as report:
        launcher = [sys.executable, "-IS", str(Path(__file__).with_name("launcher.py")), report.name]
        prefix = [*_IGNORE_SIGTERM, *bubblewrap.read_only(run.root, writable, cwd), *launcher, "=".join(env)]
        finished = await run_process([*prefix, *argv], cwd, env, run.secrets, stdin=stdin, timeout=timeout)
        kind, _, number = report.read().partition(" ")
    if kind == "errno":
        raise cannot_start(argv[0], OSError(int(number), os.strerror(int(number))))
    return replace(finished, code=int(number) or finished.code) if kind else finished
