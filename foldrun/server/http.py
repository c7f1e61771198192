"""What applies to every route: checks of Host, Origin and size, security headers, and errors as JSON."""

import ipaddress
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foldrun.diagnostics import CheckFailed, Diagnostic, UserError
from foldrun.journal.control import AlreadyDriven
from foldrun.journal.database import JournalError
from foldrun.journal.store import NoSuchRun
from foldrun.runs.background import NoSuchFlow, ShuttingDown
from foldrun.runs.control import Conflict, TooLong, Unsteerable
from foldrun.server.error_pages import error_page, wants_page

LARGEST_BODY = 5_000_000
# The start form sends up to 10 MB of files, which base64 makes a third larger.
START_FORM_PATH, LARGEST_START_FORM = "/console/start", 19_000_000
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; object-src 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
STATUSES: dict[type[UserError], int] = {
    Unsteerable: 403,
    NoSuchFlow: 404,
    NoSuchRun: 404,
    Conflict: 409,
    AlreadyDriven: 409,
    CheckFailed: 409,
    TooLong: 413,
    JournalError: 503,
    ShuttingDown: 503,
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::([0-9]{1,5}))?")


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, names: Iterable[str]) -> None:
        self._app = app
        self._authorities = {name.lower() for name in names}
        self._names = {"localhost", *map(_name_in, self._authorities)} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope, receive)
        try:
            self._check_source(request.headers)
            unread: list[Message] = [{"type": "http.request", "body": await _body(request)}]
        except ClientDisconnect:
            return None
        except HTTPException as refusal:
            return await (await on_error(request, refusal))(scope, receive, send_with_headers)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send_with_headers)

    def _check_source(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        # Unknown names are refused to stop DNS rebinding. That attack needs a name, so IP addresses pass.
        if (name := _name_in(host)) not in self._names and not _is_address(name):
            raise HTTPException(403, "this server does not answer to that name: see `serve --allow-host`")
        origin = headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] not in {host, *self._authorities}:
            raise HTTPException(403, "a page of another origin may not call this server")


async def _body(request: Request) -> bytes:
    largest = LARGEST_START_FORM if request.scope["path"] == START_FORM_PATH else LARGEST_BODY
    too_large = HTTPException(413, f"a request's body may have {largest // 10**6} MB")
    declared = request.headers.get("content-length", "")
    # Part of an oversized body is read and dropped, or the client would see a reset instead of the 413.
    drained = 0 if "expect" in request.headers else 4 * LARGEST_BODY
    if declared.isdecimal() and int(declared) > max(largest, drained):
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= largest:
            chunks.append(chunk)
        elif size > drained:
            break
    if size > largest:
        raise too_large
    return b"".join(chunks)


def _name_in(authority: str) -> str:
    found = _HOST.fullmatch(authority)
    if not found or int(found[3] or 0) > 65535:
        return ""
    return found[1] or found[2]


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


class Problem(msgspec.Struct, omit_defaults=True):
    error: str
    hint: str = ""
    findings: list[Diagnostic] = []


def as_json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def on_error(request: Request, error: Exception) -> Response:
    status, problem = _problem(request, error)
    if wants_page(request):
        message = problem.error if status == 404 else str(UserError(problem.error, problem.hint))
        response = await run_in_threadpool(error_page, request, status, message)
    else:
        response = as_json(problem, status, error.headers if isinstance(error, HTTPException) else None)
    # The reply to an unhandled exception bypasses the middleware that adds these headers.
    response.headers.update(SECURITY_HEADERS)
    return response


def _problem(request: Request, error: Exception) -> tuple[int, Problem]:
    if isinstance(error, HTTPException):
        return error.status_code, Problem(error.detail)
    if isinstance(error, UserError):
        status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 400)
        findings = list(error.findings) if isinstance(error, CheckFailed) else []
        return status, Problem(error.message, error.hint, findings)
    logging.getLogger("foldrun.server").error("%r failed: %r", request.url.path, error)
    return 500, Problem("foldrun has a bug", "the server's log names it")
