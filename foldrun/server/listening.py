"""Serves the application on a socket until the process is told to end."""

import errno
import logging
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn

from foldrun.diagnostics import UserError
from foldrun.server.app import create_app
from foldrun.server.hub import Hub

OPEN_FILES = 65536
GRACE_SECONDS = 2


def listen(root: Path, host: str, port: int, names: Sequence[str], say: Callable[[str], None]) -> None:
    _allow_many_files()
    hub = Hub(root)
    hub.journal()  # an unusable journal is refused before the port opens
    app = create_app(hub, allowed_hosts=[host, *names])
    is_v6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            hint = "end the program that has it, or give another --port; --port 0 picks a free one"
            raise UserError(f"port {port} of {host} is in use", hint) from None
        raise UserError(f"cannot listen on {host} port {port}: {error}", "try --port or --host") from None
    # Accepted sockets inherit this; without it, a reply's body waits for the header's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if is_v6 else host)
    url = f"http://{shown}:{listener.getsockname()[1]}"
    say(f"Serving {root} at {url}\nSign in to the console, once: {url}{app.state.sign_in.path}")
    _log_to_stderr()
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    uvicorn.Server(config).run([listener])


def _log_to_stderr() -> None:
    def without_traceback(record: logging.LogRecord) -> bool:
        if not os.environ.get("FOLDRUN_DEBUG"):
            record.exc_info = None
        return True

    handler = logging.StreamHandler()
    handler.addFilter(without_traceback)
    logging.basicConfig(format="%(asctime)s %(message)s", handlers=[handler])
    logging.getLogger("foldrun").setLevel(logging.INFO)


def _allow_many_files() -> None:
    """A run holds several files open, and the usual soft limit is 1,024 or less."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
