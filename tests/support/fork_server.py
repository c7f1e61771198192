"""A process that imports foldrun once, and then forks to run each command. `support.forks` is its client.

An order comes over the socket that the one argument names, as a line of JSON, and gets one line in reply.
"""

import atexit
import gc
import json
import os
import pkgutil
import runpy
import socket
import sys
import sysconfig
import tempfile
import threading
from importlib import import_module
from importlib.util import find_spec

# Modules that few commands need are left out, since each one that is loaded makes every fork slower.
RARE = (
    "foldrun.__main__",
    "foldrun.cluster",
    "foldrun.journal.postgres",
    "foldrun.lsp",
    "foldrun.providers.local.",
    "foldrun.runs.telemetry",
    "foldrun.tools.mcp.",
)
# What foldrun imports at the point of use, and many commands use.
LIBRARIES = ("difflib", "filelock", "jsonschema", "rich.console", "rich.table", "uvicorn", "wcmatch.glob")


def import_below(package):
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not found.name.startswith(RARE):
            try:
                module = import_module(found.name)
            except ModuleNotFoundError:  # needs an extra that is not installed
                continue
            if found.ispkg:
                import_below(module)


def preload():
    """Returns the names of the variables that the imports read: a fork is too late to change those."""
    sysconfig.get_config_vars()  # reads HOME, but only for the user's own packages, which a venv leaves out
    read, environ = set(), type(os.environ)
    look_up = environ.__getitem__
    environ.__getitem__ = lambda self, name: read.add(os.fsdecode(name)) or look_up(self, name)
    gc.disable()
    import_below(import_module("foldrun"))
    for name in LIBRARIES:
        if find_spec(name.partition(".")[0]):
            import_module(name)
    gc.freeze()  # a collection in a fork would otherwise copy every page
    gc.enable()
    environ.__getitem__ = look_up
    return sorted(read)


def receive(channel):
    """The next order and its file descriptors. Ends this process when the client has gone."""
    line, streams, _, _ = socket.recv_fds(channel, 65536, 3)
    while not line.endswith(b"\n"):
        if not (more := channel.recv(65536)):
            os._exit(0)
        line += more
    return json.loads(line), streams


def serve(channel):
    """Returns only in a fork, with the order that it is to carry out."""
    reply = preload()
    assert len(os.listdir("/proc/self/task")) == 1, "an import started a thread, which a fork would lose"
    while True:
        channel.sendall(json.dumps(reply).encode() + b"\n")
        order, streams = receive(channel)
        if "poll" in order:
            # A fork is reaped only when asked about, so its id is never reused while a test may signal it.
            ended, status = os.waitpid(order["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if ended else None
        elif (reply := os.fork()) == 0:
            return order, streams
        for stream in streams:
            os.close(stream)


def become(order, streams):
    """Take on what `python -m foldrun` would have been started with."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    tempfile.tempdir = None
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = order["args"]


def run_command():
    """Ends as Python does, except that it does not take the modules apart, which costs as much as a run."""
    try:
        runpy.run_module("foldrun", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code)


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        assignment = serve(channel)
    become(*assignment)
    run_command()
