"""The console's routes for one run: its page, each step's page, and the parts that they load."""

from collections.abc import Iterator

from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute

from foldrun.console import render
from foldrun.console.hidden_task import is_task_hidden
from foldrun.console.item_table import TableQuery
from foldrun.console.run_page import run_values, step_entries
from foldrun.console.timeline import LastTimeline, Timeline, overview
from foldrun.journal.keys import StepKey
from foldrun.journal.records import LogEntry, StepRecord
from foldrun.runs.control import slots
from foldrun.runs.status import StatusNode
from foldrun.server.pages import PageRequest, page_route

_timelines = LastTimeline()


def run_page(request: PageRequest) -> str:
    journal, timeline = request.journal, overview(request.journal, request.permitted_run())
    values = run_values(journal, timeline, hide_task=is_task_hidden(journal, timeline.run.id, request.caller))
    values["slots"] = slots(journal, timeline.run.id)
    return request.render("run", "Runs", **values, live=timeline.run.status != "completed")


def step_page(request: PageRequest) -> str:
    key = StepKey(request.http.path_params["key"])
    timeline = None if key.fan_out else overview(request.journal, request.permitted_run())
    if not timeline or _node(timeline, key).items:
        timeline = _timeline(request)  # only a page that shows items has to read them all
    run, node = timeline.run, _node(timeline, key)
    return request.render(
        "step_page",
        "Runs",
        run=run,
        timeline=timeline,
        node=node,
        page=timeline.table(node).page(_query(request)) if node.items else None,
        entries=_entries(request, run.id, node.key),
        live=run.status != "completed",
    )


def step_fragment(request: PageRequest) -> str:
    journal, run_id, key = request.journal, request.permitted_run(), request.text("key")
    row = journal.step(journal.number(run_id), key)
    shown = row.record if row else StepRecord(key=key, agent="", group=0, status="pending")
    return render("step", run_id=run_id, step=shown, entries=_entries(request, run_id, key))


def items_fragment(request: PageRequest) -> str:
    timeline = _timeline(request)
    table = timeline.table(_node(timeline, request.text("key")))
    return render("instances", run=timeline.run, page=table.page(_query(request)))


def _entries(request: PageRequest, run_id: str, key: str) -> Iterator[LogEntry]:
    hide_task = is_task_hidden(request.journal, run_id, request.caller)
    return step_entries(request.journal, run_id, key, hide_task=hide_task)


def _timeline(request: PageRequest) -> Timeline:
    return _timelines.of(request.journal, request.permitted_run())


def _node(timeline: Timeline, key: str) -> StatusNode:
    if not key or key not in timeline.tree.nodes:
        raise HTTPException(404, f"the run has no step named {key!r}")
    return timeline.tree.nodes[key]


def _query(request: PageRequest) -> TableQuery:
    return TableQuery(request.text("status"), request.text("sort"), request.number("start"))


routes: list[BaseRoute] = [
    page_route("/console/runs/{id}", run_page),
    page_route("/console/runs/{id}/steps/{key:path}", step_page),
    page_route("/console/runs/{id}/step", step_fragment),
    page_route("/console/runs/{id}/instances", items_fragment),
]
