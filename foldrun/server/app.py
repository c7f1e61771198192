"""The web application."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from foldrun.diagnostics import UserError
from foldrun.server import api
from foldrun.server.auth import SignIn
from foldrun.server.guard import Guard
from foldrun.server.hub import Hub, log
from foldrun.server.pulse import Pulse
from foldrun.server.replies import on_error


def create_app(hub: Hub, *, allowed_hosts: Iterable[str] = ()) -> Starlette:
    """`app.state.sign_in.path` is the console's one-time link. The app closes the hub when it ends."""
    from foldrun.server import console, triggers

    sign_in, pulse = SignIn(), Pulse(hub)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(triggers.keep_watch(hub), name="triggers"),
            asyncio.create_task(pulse.keep(), name="event streams"),
        ]
        for task in tasks:
            task.add_done_callback(_report_failure)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await hub.close()

    app = Starlette(
        routes=[*api.routes, Route("/sign-in", sign_in.redeem), *triggers.routes, *console.routes],
        middleware=[Middleware(Guard, names=allowed_hosts)],
        exception_handlers=dict.fromkeys((HTTPException, UserError, Exception), on_error),
        lifespan=lifespan,
    )
    app.state.hub, app.state.sign_in, app.state.pulse = hub, sign_in, pulse
    return app


def _report_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("%s have stopped: %r", task.get_name(), error)
