"""Ends a process together with all that it started, even when foldrun itself is killed."""

import atexit
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from typing import IO

# Each line lists the live groups. The pipe closes however foldrun ends, so the last line is what it left.
_REAPER = 'live=$(tail -n 1); [ -z "$live" ] || kill -s KILL -- $live'
_live: set[int] = set()


def prepare() -> None:
    """Call before starting a process: until `watch` has told the reaper of it, it would outlive a kill."""
    _tell_reaper()


def watch(leader: int) -> None:
    _live.add(leader)
    _tell_reaper()


def ask_to_stop(leader: int) -> None:
    _signal(leader, force=False)


def kill(leader: int) -> None:
    _signal(leader, force=True)
    _live.discard(leader)
    _tell_reaper()


def _signal(leader: int, *, force: bool) -> None:
    if sys.platform == "win32":
        # Once the leader has gone its id may be reused, so only a live one is ended.
        if not force:
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(leader)], capture_output=True, check=False)
    else:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL if force else signal.SIGTERM)


def _tell_reaper() -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # without a reaper, only a killed foldrun leaves processes behind
            _reaper().write(f"{' '.join(f'-{leader}' for leader in _live)}\n".encode())


@cache
def _reaper() -> IO[bytes]:
    process = subprocess.Popen(
        ["/bin/sh", "-c", _REAPER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        start_new_session=True,
    )
    atexit.register(process.communicate)
    assert process.stdin
    return process.stdin
