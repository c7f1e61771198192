"""Authenticates requests, and checks their scopes."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from foldrun.journal import tokens
from foldrun.journal.tokens import Caller


def require(request: Request, scope: str | list[str], flow: str | None = None) -> Caller:
    """Return the caller, or refuse the request. Given a list of scopes, any one is enough.

    Without `flow`, a token for any flow passes: filter what it sees with `Caller.may`.
    """
    scopes = [scope] if isinstance(scope, str) else scope
    caller = caller_of(request)
    if caller is None:
        message = "this needs a valid token: make one with `foldrun token create`"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    if not any(map(caller.may, scopes)):
        raise HTTPException(403, f"the token {caller.name} lacks the scope {' or '.join(scopes)}")
    if not any(caller.may(each, flow) for each in scopes):
        raise HTTPException(403, f"the token {caller.name} is only for {', '.join(caller.flows)}")
    return caller


def token_of(request: Request) -> str:
    if (header := request.headers.get("authorization")) is not None:
        scheme, _, token = header.partition(" ")
        if scheme.lower() == "bearer":
            return token.strip()
    return request.cookies.get(cookie_name(request), "")


def caller_of(request: Request) -> Caller | None:
    token = token_of(request)
    return tokens.authenticate(request.app.state.background.journal(), token) if token else None


def cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, and two workspaces must not sign each other out."""
    return f"foldrun-{request.url.port or 0}"
