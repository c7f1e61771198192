"""What a browser is shown in place of an error's JSON."""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from foldrun.console import render
from foldrun.diagnostics import UserError
from foldrun.server.auth import caller_of

HEADINGS = {
    400: "Wrong address",
    401: "You are signed out",
    403: "Not allowed",
    404: "Not found",
    405: "This address is not a page",
    500: "Something went wrong",
}


def wants_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def error_page(request: Request, status: int, message: str, heading: str = "") -> Response:
    heading = heading or HEADINGS.get(status, "This page cannot be shown")
    message = "Nothing is at this address." if message == "Not Found" else message
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    page = render("problem", status=status, heading=heading, message=message, **_header(request))
    return HTMLResponse(page, status, headers)


def _header(request: Request) -> dict[str, object]:
    """Who is signed in, since that is often why a page is refused."""
    # The error being shown may be that the journal, which is read here, is unusable.
    with suppress(UserError):
        if caller := caller_of(request):
            workspace = request.app.state.background.journal().root.name
            return {"signed_in": caller.name, "section": "", "workspace": workspace, "waiting_count": 0}
    return {}
