"""Starts a program inside bubblewrap and records how it ended: `launcher.py REPORT NAMES PROGRAM...`.

NAMES lists the variables to pass on, joined by `=`, which no name can hold.
bubblewrap turns death by a signal, and a program that cannot start, into ordinary exit codes.
This file runs as a script, and imports nothing of foldrun's so that it starts quickly.
"""

import os
import subprocess
import sys
from signal import SIGTERM, signal


def main(report: str, names: str, *argv: str) -> None:
    # The shell, bubblewrap and Python each add variables, so only those in `names` are passed on.
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    wanted = set(names.split("="))
    env = {name: value for name, _, value in pairs if name and name in wanted}
    # SIGTERM gets a handler that does nothing, and not SIG_IGN, since the program would inherit SIG_IGN.
    signal(SIGTERM, lambda *_: None)
    try:
        ending = f"code {subprocess.call(argv, env=env)}"
    except OSError as error:
        ending = f"errno {error.errno}"
    with open(report, "w", encoding="ascii") as written:
        written.write(ending)


if __name__ == "__main__":
    main(*sys.argv[1:])
