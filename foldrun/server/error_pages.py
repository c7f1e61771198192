"""What a browser is shown in place of an error's JSON."""

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from foldrun.console import render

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


def error_page(status: int, message: str, heading: str = "") -> Response:
    heading = heading or HEADINGS.get(status, "This page cannot be shown")
    message = "Nothing is at this address." if message == "Not Found" else message
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return HTMLResponse(render("problem", status=status, heading=heading, message=message), status, headers)
