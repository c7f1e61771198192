"""Runs git and shell commands for a test."""

import asyncio
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from foldrun.system import sandbox

needs_sandbox = pytest.mark.skipif(
    sys.platform != "linux" or bool(sandbox._problem()), reason="bubblewrap does not work here"
)


def git(folder, command):
    argv = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *command.split()]
    return subprocess.run(argv, cwd=folder, check=True, capture_output=True, text=True).stdout


def sh(step_env, command, confined=True):
    return asyncio.run(step_env.shell(command, confined=confined))


@contextmanager
def during(step_env, command="true", confined=True):
    """Runs the command and keeps its process alive for the block. The list then holds how it ended."""
    flag = step_env.run_folder.outputs / os.urandom(4).hex()
    held = f"{command}; touch {flag}; while [ -e {flag} ]; do sleep 0.02; done"
    with ThreadPoolExecutor(1) as pool:
        process, ended = pool.submit(asyncio.run, step_env.shell(held, confined=confined, timeout=30)), []
        while not (flag.exists() or process.done()):
            time.sleep(0.01)
        try:
            yield ended
            assert not process.done(), process.result()
        finally:
            flag.unlink(missing_ok=True)
        ended.append(process.result())
