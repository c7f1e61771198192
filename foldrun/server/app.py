"""Builds the web application, and serves it on a socket until the process is told to end."""

import asyncio
import errno
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from foldrun.diagnostics import UserError
from foldrun.drivers import run_service
from foldrun.journal import tokens
from foldrun.runs.background import BackgroundRuns
from foldrun.server import api, flow_pages, openapi, pages, run_pages, start_route, waiting_pages, webhooks
from foldrun.server.event_stream import ChangeNotifier
from foldrun.server.http import SecurityMiddleware, as_json, on_error
from foldrun.server.sign_in import SignIn
from foldrun.triggers import scheduler

OPEN_FILES = 65536
GRACE_SECONDS = 2
log = logging.getLogger("foldrun.server")


def listen(root: Path, host: str, port: int, names: Sequence[str]) -> None:
    _allow_many_files()
    background, sign_in = BackgroundRuns(root, run_service), SignIn()
    background.journal()  # opened now, so that an unusable journal stops the server before it listens
    app = _create_app(background, sign_in, [host, *names])
    listener = _bind(host, port)
    shown = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    shown = f"[{shown}]" if ":" in shown else shown
    url = f"http://{shown}:{listener.getsockname()[1]}"
    # The address is saved for the `token link` command, which runs in another process.
    tokens.address_file(root).write_text(os.environ.get("FOLDRUN_PUBLIC_URL") or url, encoding="utf-8")
    print(f"Serving {root} at {url}\nSign in to the console, once: {url}{sign_in.path}", flush=True)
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


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            hint = "end the program that has it, or give another --port; --port 0 picks a free one"
            raise UserError(f"port {port} of {host} is in use", hint) from None
        raise UserError(f"cannot listen on {host} port {port}: {error}", "try --port or --host") from None
    # Accepted sockets inherit TCP_NODELAY. Without it, a reply's body is held back until the client
    # acknowledges the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_app(background: BackgroundRuns, sign_in: SignIn, allowed_hosts: Sequence[str]) -> Starlette:
    notifier = ChangeNotifier(background)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(scheduler.poll_forever(background), name="triggers"),
            asyncio.create_task(notifier.poll_forever(), name="event streams"),
        ]
        for task in tasks:
            task.add_done_callback(_report_failure)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await background.close()

    openapi_route = Route("/openapi.json", lambda _: as_json(openapi.document()))
    app = Starlette(
        routes=[
            *api.routes,
            openapi_route,
            *sign_in.routes,
            *webhooks.routes,
            *run_pages.routes,
            *flow_pages.routes,
            *start_route.routes,
            *waiting_pages.routes,
            *pages.routes,
        ],
        middleware=[Middleware(SecurityMiddleware, names=allowed_hosts)],
        exception_handlers=dict.fromkeys((HTTPException, UserError, Exception), on_error),
        lifespan=lifespan,
    )
    app.state.background, app.state.notifier = background, notifier
    return app


def _report_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("%s have stopped: %r", task.get_name(), error)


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
