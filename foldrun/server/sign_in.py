"""Signs browsers in with a link that works once, and out again."""

import getpass
import hmac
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
        journal, code = request.app.state.background.journal(), request.query_params.get("code", "")
        # A sign-in link works once, and mail scanners and chat programs fetch every link. So a GET only shows
        # a button, and the button's POST uses the link up.
        is_pressed = request.method == "POST"
        if not is_pressed and (self._is_own(code) or tokens.is_unused_link(journal, code)):
            return HTMLResponse(render("sign_in", is_offered=True))
        response = RedirectResponse("/", 303)
        session = is_pressed and (self._own_session(journal, code) or tokens.redeem(journal, code))
        if not session:
            # A browser that has used the link before is still signed in.
            heading = "This sign-in link is used, expired or wrong"
            return response if caller_of(request) else error_page(request, 401, "", heading)
        name, is_secure = cookie_name(request), request.url.scheme == "https"
        tokens.end_session(journal, request.cookies.get(name, ""))
        response.set_cookie(
            name, session, tokens.SESSION_SECONDS, httponly=True, samesite="lax", secure=is_secure
        )
        return response

    def _is_own(self, code: str) -> bool:
        own = self._code
        return own is not None and hmac.compare_digest(code.encode(errors="replace"), own.encode())

    def _own_session(self, journal: Journal, code: str) -> str | None:
        with self._lock:
            if not self._is_own(code):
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
