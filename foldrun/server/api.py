"""The JSON API. Handlers that are not async run on worker threads, so their reads block no event loop."""

import re
from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foldrun.console.hidden_task import is_task_hidden
from foldrun.console.run_page import standalone_page
from foldrun.diagnostics import CheckFailed, Diagnostic, UserError
from foldrun.journal import queries
from foldrun.journal.database import JournalError
from foldrun.journal.queries import OpenGate
from foldrun.journal.records import AgentSlot, RunRecord, Steering
from foldrun.journal.run_search import Totals
from foldrun.journal.store import Journal
from foldrun.journal.tokens import Caller
from foldrun.journal.triggers import Fire, newest_fires
from foldrun.runs import control, read
from foldrun.runs.background import BackgroundRuns, Dollars, NewRun, Rerun, flow_plan
from foldrun.runs.listing import ListedRun, RunListing
from foldrun.runs.request import RunRequest
from foldrun.runs.status import StatusTree
from foldrun.server import outputs
from foldrun.server.auth import require
from foldrun.server.event_stream import open_stream
from foldrun.server.http import as_json
from foldrun.workspace.resolving.index import Workspace


class Verdict(Struct, forbid_unknown_fields=True):
    note: str | None = None
    gate: str | None = None
    gates: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    all: bool = False
    but: list[str] = msgspec.field(default_factory=list, name="except")


class Words(Struct, forbid_unknown_fields=True):
    text: str
    gate: str | None = None


class Message(Struct, forbid_unknown_fields=True):
    agent: str
    text: str


class Changes(Struct, forbid_unknown_fields=True):
    budget: Dollars | None = None


class FlowRecord(Struct):
    name: str
    description: str = ""
    inputs: dict[str, Any] = {}
    budget: float | None = None
    groups: list[list[str]] = []
    findings: list[Diagnostic] = []


class ApiRequest(NamedTuple):
    http: Request
    caller: Caller
    background: BackgroundRuns
    run: str  # the run's id, or empty if the path has none
    body: Any

    @property
    def journal(self) -> Journal:
        return self.background.journal()


def list_flows(request: ApiRequest) -> list[FlowRecord]:
    workspace = Workspace(request.background.root)
    names = dict.fromkeys(entry.name for entry in workspace.entries("flow"))
    return [_flow(workspace, name) for name in names if request.caller.may("read", name)]


def read_flow(request: ApiRequest) -> FlowRecord:
    require(request.http, "read", name := request.http.path_params["name"])
    return _flow(Workspace(request.background.root), name)


def _flow(workspace: Workspace, name: str) -> FlowRecord:
    try:
        flow = flow_plan(workspace, name).flow
    except CheckFailed as error:
        return FlowRecord(name, findings=list(error.findings))
    groups = [[step.name for step in group.steps] for group in flow.groups]
    return FlowRecord(flow.name, flow.description, flow.inputs, flow.budget, groups)


async def start_run(request: ApiRequest) -> RunRecord:
    require(request.http, "run", request.body.flow)
    key = request.http.headers.get("idempotency-key")
    run_id = await request.background.submit(request.body, request.caller.name, key)
    return await run_in_threadpool(read_run, request._replace(run=run_id))


def list_runs(request: ApiRequest) -> list[ListedRun]:
    query, limit = request.http.query_params, _limit(request)
    if "before" in query and "after" in query:
        raise UserError("give `before` or `after`, not both")
    before, after = (
        request.journal.number(query[side]) if side in query else None for side in ("before", "after")
    )
    return _listing(request).runs(limit, before, after)


def list_fires(request: ApiRequest) -> list[Fire]:
    return newest_fires(request.journal, _limit(request), request.caller.flows)


def _limit(request: ApiRequest) -> int:
    limit = request.http.query_params.get("limit", "100")
    if not re.fullmatch(r"[0-9]{1,4}", limit) or not 1 <= int(limit) <= 1000:
        raise UserError("limit is a number from 1 to 1000")
    return int(limit)


def total_runs(request: ApiRequest) -> Totals:
    return _listing(request).search.totals()


def _listing(request: ApiRequest) -> RunListing:
    may_read = partial(request.caller.may, "read") if request.caller.flows else None
    return RunListing(request.journal, request.http.query_params, may_read)


def list_waiting(request: ApiRequest) -> list[OpenGate]:
    gates = queries.open_gates(request.journal, newest_run_first=True)
    return [gate for gate in gates if request.caller.may("read", gate.flow)]


def read_run(request: ApiRequest) -> RunRecord:
    """A caller that may act on a run but not read it learns only its status."""
    run = read.record(request.journal, request.run)
    if request.caller.may("read", run.flow):
        return run
    return RunRecord(id=run.id, flow=run.flow, status=run.status, cost_usd=None)


def decide(verb: control.Verb, request: ApiRequest) -> RunRecord:
    body = request.body
    text = body.text if isinstance(body, Words) else body.note or ""
    journal, author = request.journal, request.caller.name
    if isinstance(body, Verdict) and body.gates:
        if body.all or body.but or body.gate is not None:
            raise UserError("`gates` goes with none of `gate`, `all` and `except`")
        decisions = control.decide_selected(journal, request.run, verb, text, author, body.gates)
    elif isinstance(body, Verdict) and (body.all or body.but):
        if not body.all or body.gate is not None:
            raise UserError("give either `gate`, or `all` with or without `except`")
        decisions = control.decide_all(journal, request.run, verb, text, author, body.but).decisions
    else:
        decisions = [control.decide(journal, request.run, verb, text, author, body.gate)]
    request.background.carry_on(request.run)
    if all(decision.verdict == "expired" for decision in decisions):
        raise control.Conflict("the gate had already expired")
    return read_run(request)


def steer(request: ApiRequest) -> Steering:
    body = request.body
    return control.steer(request.journal, request.run, body.agent, body.text, request.caller.name)


def stop(request: ApiRequest) -> RunRecord:
    if control.stop(request.journal, request.run):
        request.background.finish_stopped(request.run)
    return read_run(request)


async def resume(request: ApiRequest) -> RunRecord:
    changes = RunRequest(target="", author=request.caller.name, budget=request.body.budget)
    try:
        await request.background.resume(request.run, changes)
    except (JournalError, CheckFailed):
        raise
    except UserError as error:
        raise control.Conflict(error.message, error.hint) from None
    return await run_in_threadpool(read_run, request)


async def rerun(request: ApiRequest, *, is_retry: bool = False) -> RunRecord:
    key, name = request.http.headers.get("idempotency-key"), request.caller.name
    run_id = await request.background.rerun(request.run, request.body, name, key, is_retry=is_retry)
    return await run_in_threadpool(read_run, request._replace(run=run_id))


async def retry(request: ApiRequest) -> RunRecord:
    await run_in_threadpool(_require_failed_items, request)
    return await rerun(request, is_retry=True)


def _require_failed_items(request: ApiRequest) -> None:
    run = read.record(request.journal, request.run)
    if run.status != "completed":
        raise control.Conflict("only a completed run's items can be retried", "resume this one")
    if not StatusTree(run).top.failed_items():
        raise control.Conflict("the run has no failed item")


def list_agents(request: ApiRequest) -> list[AgentSlot]:
    return control.slots(request.journal, request.run)


def list_outputs(request: ApiRequest) -> list[outputs.OutputFile]:
    return outputs.listed(request.journal.summary(request.run).outputs)


def read_output(request: ApiRequest) -> Response:
    return outputs.one_file(request.journal.summary(request.run).outputs, request.http.path_params["path"])


def read_outputs(request: ApiRequest) -> Response:
    chunks = outputs.zipped(request.journal.summary(request.run).outputs)
    return outputs.download(f"outputs-{request.run}.zip", chunks, "application/zip")


def read_report(request: ApiRequest) -> Response:
    hide_task = is_task_hidden(request.journal, request.run, request.caller)
    page = standalone_page(request.journal, request.run, hide_task=hide_task)
    return outputs.download(f"run-{request.run}.html", [page.encode()], "text/html")


def stream(request: ApiRequest) -> Response:
    hide_task = is_task_hidden(request.journal, request.run, request.caller)
    return open_stream(request.http, request.run, hide_task=hide_task)


class Endpoint(NamedTuple):
    """One method on one path. Both the routes and the OpenAPI file are made from these."""

    method: str
    path: str
    scopes: str  # separated by spaces; any one is enough
    summary: str
    handler: Callable[[ApiRequest], Any]
    response: Any  # a type, or a media type
    body: type | None = None
    status: int = 200

    async def respond(self, http: Request) -> Response:
        request = await run_in_threadpool(self._authorize, http, await http.body())
        if iscoroutinefunction(self.handler):
            return as_json(await self.handler(request), self.status)
        return await run_in_threadpool(self._handle, request)

    def _authorize(self, http: Request, body: bytes) -> ApiRequest:
        background, run_id = http.app.state.background, http.path_params.get("id", "")
        caller = require(http, scopes := self.scopes.split())
        if run_id:
            require(http, scopes, background.journal().summary(run_id).flow)
        try:
            parsed = self.body and msgspec.json.decode(body or b"{}", type=self.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise UserError(f"the body does not fit: {error}", "/openapi.json describes it") from None
        return ApiRequest(http, caller, background, run_id, parsed)

    def _handle(self, request: ApiRequest) -> Response:
        value = self.handler(request)
        return value if isinstance(value, Response) else as_json(value, self.status)


_get, _post, _RUN = partial(Endpoint, "GET"), partial(Endpoint, "POST", status=202), "/runs/{id}"
_DECISIONS: tuple[tuple[control.Verb, str, type], ...] = (
    ("approve", "Approve a gate, several or all", Verdict),
    ("reject", "Reject a gate, several or all", Verdict),
    ("answer", "Answer a question", Words),
    ("send", "Send the event that a step waits for", Words),
)
ENDPOINTS = [
    _get("/flows", "read", "List the flows", list_flows, list[FlowRecord]),
    _get("/flows/{name}", "read", "Read a flow", read_flow, FlowRecord),
    _post("/runs", "run", "Start a run", start_run, RunRecord, NewRun),
    _get("/runs", "read", "List runs, newest first", list_runs, list[ListedRun]),
    _get("/totals", "read", "Count runs and add up their cost", total_runs, Totals),
    _get("/waiting", "read", "List the open gates of every run", list_waiting, list[OpenGate]),
    _get("/fires", "read", "List the triggers' fires, newest first", list_fires, list[Fire]),
    _get(_RUN, "read", "Read a run", read_run, RunRecord),
    _get(f"{_RUN}/stream", "read", "Follow a run", stream, "text/event-stream"),
    *(
        _post(f"{_RUN}/{verb}", "approve", summary, partial(decide, verb), RunRecord, body)
        for verb, summary, body in _DECISIONS
    ),
    _get(f"{_RUN}/agents", "read steer", "List the steering slots", list_agents, list[AgentSlot]),
    _post(f"{_RUN}/steering", "steer", "Steer an agent", steer, Steering, Message),
    _post(f"{_RUN}/stop", "run", "Stop a run", stop, RunRecord, status=200),
    _post(f"{_RUN}/resume", "run", "Resume a run", resume, RunRecord, Changes),
    _post(f"{_RUN}/rerun", "run", "Start a rerun on today's files", rerun, RunRecord, Rerun),
    _post(f"{_RUN}/retry", "run", "Start a run that retries the failed items", retry, RunRecord, Rerun),
    _get(f"{_RUN}/outputs", "read", "List the output files", list_outputs, list[outputs.OutputFile]),
    _get(f"{_RUN}/outputs.zip", "read", "Download all the output files", read_outputs, "application/zip"),
    _get(f"{_RUN}/report", "read", "Download the run's page as one file", read_report, "text/html"),
    _get(f"{_RUN}/outputs/{{path:path}}", "read", "Download a file", read_output, "application/octet-stream"),
]


def _route(path: str) -> Route:
    by_method = {endpoint.method: endpoint for endpoint in ENDPOINTS if endpoint.path == path}

    async def respond(request: Request) -> Response:
        return await by_method["GET" if request.method == "HEAD" else request.method].respond(request)

    return Route(path, respond, methods=list(by_method))


routes = [_route(path) for path in dict.fromkeys(endpoint.path for endpoint in ENDPOINTS)]
