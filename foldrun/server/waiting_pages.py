"""The Waiting page, and what became of the gates that a page shows."""

from starlette.routing import BaseRoute

from foldrun.console import render
from foldrun.console.flow_triggers import fires_of
from foldrun.console.gates import ENTRIES_PER_PAGE, gate_entries, with_details
from foldrun.console.item_table import TableQuery
from foldrun.journal.control import find_gate
from foldrun.journal.decisions import stalled_runs
from foldrun.runs.read import summary
from foldrun.server.pages import PageRequest, page_route

FIRES_SHOWN = 20


def waiting_page(request: PageRequest) -> str:
    journal, first, only = request.journal, request.number("from"), request.text("run")
    entries = gate_entries(each for each in request.open_gates if only in ("", each.run))
    if table := request.text("table"):
        entries = [entry for entry in entries if entry.id == table]
    query = TableQuery(sort=request.text("sort"), start=request.number("start"))
    end = first + ENTRIES_PER_PAGE
    stalled = (summary(journal, run_id) for run_id in stalled_runs(journal) if only in ("", run_id))
    return request.render(
        "waiting",
        "Waiting",
        entries=with_details(journal, entries[first:end], {table: query}),
        stalled=[run for run in stalled if run.error and request.may_read(run.flow)],
        fires=list(fires_of(journal, request.caller.flows, FIRES_SHOWN)),
        per_page=ENTRIES_PER_PAGE,
        only=only,
        first=first,
        later=end if len(entries) > end else None,
        live=True,
    )


def outcomes_fragment(request: PageRequest) -> str:
    """Leaves out the gates that are still waiting."""
    journal, run_id = request.journal, request.permitted_run()
    number, status = journal.number(run_id), journal.summary(run_id).status
    is_live = status in ("running", "parked", "interrupted")
    outcomes = {}
    for gate_id in request.http.query_params.getlist("gate"):
        gate, decision = find_gate(journal.db, number, gate_id) or (None, None)
        if decision or not (gate and is_live):
            outcomes[gate_id] = decision
    return render("outcomes", outcomes=outcomes, status=status, is_live=is_live)


routes: list[BaseRoute] = [
    page_route("/console/waiting", waiting_page),
    page_route("/console/runs/{id}/outcomes", outcomes_fragment),
]
