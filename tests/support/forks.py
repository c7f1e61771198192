"""Starts `foldrun` as a fork of a process that has already imported it, since imports are most of its cost.

A fork has its own id, folder, environment, streams, signals and exit code. Where it could differ from a new
interpreter, the command gets a new interpreter.
"""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

COMMAND = (sys.executable, "-m", "foldrun")
# On macOS the system's libraries do not survive a fork.
ENABLED = sys.platform == "linux" and os.environ.get("FOLDRUN_TEST_FORKS") != "0"
# Forks of one server share its hash seed. Commands take turns among several, so that a result which depends
# on the order of a set still differs between a run and its rerun.
SERVERS = 4
# Variables that Python, the C library or the loader read before any import.
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_")
# Nothing is inherited but PATH, so no real key or address can reach the command.
BARE_ENV = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "PYTHONPATH": str(Path(__file__).parents[2])}


class ForkServer:
    def __init__(self):
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(theirs.fileno())],
                env=BARE_ENV,
                pass_fds=[theirs.fileno()],
                # Python sets its streams up for the kind of file that they are, and a fork's are pipes.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        self._replies = self._channel.makefile("rb")
        atexit.register(self.close)
        self._read_by_imports = self._reply()

    def close(self):
        with self._process, self._channel, self._replies:
            self._process.kill()

    def suits(self, env):
        changed = {name for name, _ in env.items() ^ BARE_ENV.items()}
        return not any(name.startswith(READ_AT_START) or name in self._read_by_imports for name in changed)

    def ask(self, order, streams=()):
        line = json.dumps(order, default=os.fspath).encode() + b"\n"
        with self._lock:
            sent = socket.send_fds(self._channel, [line], streams)
            self._channel.sendall(line[sent:])
            return self._reply()

    def _reply(self):
        line = self._replies.readline()
        assert line, f"the fork server ended:\n{self._process.stderr.read().decode()}"
        return json.loads(line)


class Fork(subprocess.Popen):
    """Popen makes the pipes and talks over them. The server starts the process and waits for it."""

    def __init__(self, server, args, **options):
        self._server, self._polling = server, threading.Lock()
        super().__init__([*COMMAND, *args], **options)

    def _execute_child(self, args, _program, _before, _close, _keep, cwd, env, _info, _flags, _shell, *rest):
        pipes = stdin, _, _, stdout, _, stderr = rest[:6]
        order = {"args": args[len(COMMAND) :], "cwd": os.path.abspath(cwd), "env": env}
        self.pid = self._server.ask(order, [stdin, stdout, stderr])
        self._close_pipe_fds(*pipes)

    def poll(self):
        with self._polling:
            if self.returncode is None:
                self.returncode = self._server.ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        began, pause = time.monotonic(), 0.001
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return self.returncode


@cache
def _servers():
    """All start at first use, so that none holds up commands that are meant to race."""
    return [ForkServer() for _ in range(SERVERS)]


def start(args, *, turn, fork, **options):
    """Takes Popen's options. `turn` counts a test's commands."""
    if fork and ENABLED and (server := _servers()[turn % SERVERS]).suits(options["env"]):
        return Fork(server, args, **options)
    return subprocess.Popen([*COMMAND, *args], **options)
