"""Signs browsers in with a link that works once, and out again."""

import getpass
import hmac
import re
import secrets
from contextlib import suppress
from threading import Lock

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from foldrun.console import render
from foldrun.journal import tokens
from foldrun.journal.store import Journal
from foldrun.server.auth import caller_of, cookie_name
from foldrun.server.error_pages import error_page

# A chat program fetches a pasted link to show its title, which must not use the link up.
_PREVIEWER = re.compile(r"bot|preview|externalhit|whatsapp|slack", re.IGNORECASE)


class SignIn:
    """`path` is the link that `serve` prints, for whoever started it. `token link` makes the others."""

    def __init__(self) -> None:
        self._code: str | None = secrets.token_urlsafe(32)
        self._lock = Lock()
        self.path = f"/sign-in?code={self._code}"
        self.routes = [
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Route("/sign-out", _sign_out, methods=["POST"]),
            Route("/signed-out", lambda _: HTMLResponse(render("sign_in", is_offered=False))),
        ]

    def _sign_in(self, request: Request) -> Response:
        if request.method == "HEAD":
            return Response()
        if request.method == "GET" and _PREVIEWER.search(request.headers.get("user-agent", "")):
            return HTMLResponse(render("sign_in", is_offered=True))
        journal, code = request.app.state.background.journal(), request.query_params.get("code", "")
        response = RedirectResponse("/", 303)
        if not (session := self._own_session(journal, code) or tokens.redeem(journal, code)):
            # A browser that has used the link before is still signed in.
            heading = "This sign-in link is used, expired or wrong"
            return response if caller_of(request) else error_page(401, "", heading)
        name, is_secure = cookie_name(request), request.url.scheme == "https"
        tokens.end_session(journal, request.cookies.get(name, ""))
        response.set_cookie(
            name, session, tokens.SESSION_SECONDS, httponly=True, samesite="lax", secure=is_secure
        )
        return response

    def _own_session(self, journal: Journal, code: str) -> str | None:
        with self._lock:
            if not (self._code and hmac.compare_digest(code.encode(errors="replace"), self._code.encode())):
                return None
            self._code = None
        name, user = f"console-{secrets.token_hex(3)}", None
        with suppress(KeyError, OSError):  # a container's user may have no name
            user = getpass.getuser()
        return tokens.create(journal, name, tokens.SCOPES, seconds=tokens.SESSION_SECONDS, acts_as=user)


def _sign_out(request: Request) -> Response:
    name = cookie_name(request)
    tokens.end_session(request.app.state.background.journal(), request.cookies.get(name, ""))
    response = RedirectResponse("/signed-out", 303)
    response.delete_cookie(name)
    return response
