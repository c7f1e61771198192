"""The console's routes. They only read: whatever changes a run goes through the JSON API."""

from collections.abc import Callable
from functools import cached_property, partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from foldrun.check import check_workspace
from foldrun.console import STATIC, render
from foldrun.diagnostics import UserError
from foldrun.journal import queries
from foldrun.journal.run_search import latest_runs
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.runs.read import summary
from foldrun.server.auth import require
from foldrun.server.error_pages import error_page
from foldrun.workspace.resolving.index import Workspace


class PageRequest:
    """A request for a page, from a caller who has the `read` scope."""

    def __init__(self, http: Request) -> None:
        self.http = http
        self.caller = require(http, "read")
        self.may_read = partial(self.caller.may, "read")
        self.journal: Journal = http.app.state.background.journal()

    def text(self, name: str) -> str:
        return self.http.query_params.get(name, "")

    def number(self, name: str) -> int:
        text = self.text(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise HTTPException(400, f"{name} must be a whole number")
        return int(text)

    def permitted_run(self) -> str:
        run_id = self.journal.find(self.http.path_params["id"])
        require(self.http, "read", self.journal.summary(run_id).flow)
        return run_id

    @cached_property
    def open_gates(self) -> list[queries.OpenGate]:
        """The gates that the caller may see. Timed waits are left out, since nobody has to act on them."""
        gates = queries.open_gates(self.journal)
        return [each for each in gates if self.may_read(each.flow) and each.gate.kind != "wait"]

    def render(self, template: str, section: str, /, **values: object) -> str:
        values.update(section=section, workspace=self.journal.root.name, waiting_count=len(self.open_gates))
        return render(template, may=self.caller.may, signed_in=self.caller.name, **values)


def flows_page(request: PageRequest) -> str:
    workspace = Workspace(request.journal.root)
    shown = [entry for entry in workspace.entries("flow") if request.may_read(entry.name)]
    flows = [
        (entry.name, entry.path, workspace.definition("flow", entry.path).settings.description or "")
        for entry in shown
    ]
    # A finding may quote any file, so a token that is limited to some flows sees only their findings.
    paths = {entry.path for entry in shown}
    findings = [f for f in check_workspace(workspace) if not request.caller.flows or f.span.path in paths]
    broken = {finding.span.path for finding in findings if finding.severity == "error"}
    latest = latest_runs(request.journal)
    runs = {
        entry.name: summary(request.journal, latest[entry.name]) for entry in shown if entry.name in latest
    }
    return request.render("flows", "Flows", flows=flows, runs=runs, findings=findings, broken=broken)


def page_route(path: str, view: Callable[[PageRequest], str]) -> Route:
    def endpoint(request: Request) -> Response:
        try:
            return HTMLResponse(view(PageRequest(request)))
        except HTTPException as error:
            return error_page(request, error.status_code, error.detail)
        except NoSuchRun as error:
            # The error's hint is left out, since it is meant for the command line.
            return error_page(request, 404, error.message)
        except UserError as error:
            return error_page(request, 503, str(error))

    return Route(path, endpoint)


routes: list[BaseRoute] = [
    Route("/console", lambda _: RedirectResponse("/")),
    page_route("/console/flows", flows_page),
    Mount("/console/static", StaticFiles(directory=STATIC)),
]
