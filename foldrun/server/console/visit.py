"""One request for a page: who asks, what they may see, and how a refusal looks."""

from collections import Counter
from collections.abc import Callable

from msgspec.json import decode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from foldrun.diagnostics import UserError
from foldrun.journal.records import Waiting
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.pages.rendering import render
from foldrun.server.auth import require

HEADINGS = {400: "Wrong address", 401: "You are signed out", 403: "Not allowed", 404: "Not found"}
_WAITING = """SELECT runs.n, runs.id, runs.flow, question FROM gates JOIN runs ON runs.n = gates.run
    WHERE decision IS NULL AND listed = 1 AND status IN ('running', 'parked', 'interrupted')
    ORDER BY runs.n"""


class Missing(UserError):
    pass


class Visit:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.caller = require(request, "read")
        self.may = self.caller.may
        self.journal: Journal = request.app.state.hub.journal()

    def require(self, flow: str) -> None:
        require(self.request, "read", flow)

    def text(self, name: str) -> str:
        return self.request.query_params.get(name, "")

    def number(self, name: str) -> int:
        text = self.text(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise HTTPException(400, f"{name} must be a whole number")
        return int(text)

    def waiting_runs(self) -> list[tuple[int, str, int]]:
        """The number, id and count of open gates of each, oldest first."""
        counts = Counter(
            (number, run_id)
            for number, run_id, flow, question in self.journal.db.rows(_WAITING)
            # A timed wait asks nothing of anyone.
            if self.may("read", flow) and decode(question, type=Waiting).kind != "wait"
        )
        return [(number, run_id, count) for (number, run_id), count in counts.items()]

    def render(self, template: str, section: str, /, **values: object) -> str:
        return render(
            template,
            section=section,
            workspace=self.journal.root.name,
            waiting_count=sum(count for _, _, count in self.waiting_runs()),
            may=self.may,
            **values,
        )


def page(view: Callable[[Visit], str]) -> Callable[[Request], Response]:
    def endpoint(request: Request) -> Response:
        try:
            return HTMLResponse(view(Visit(request)))
        except HTTPException as error:
            return problem(error.status_code, error.detail)
        except UserError as error:
            return problem(404 if isinstance(error, Missing | NoSuchRun) else 503, str(error))

    return endpoint


def problem(status: int, message: str) -> Response:
    heading = HEADINGS.get(status, "This page cannot be shown")
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return HTMLResponse(render("problem", status=status, heading=heading, message=message), status, headers)
