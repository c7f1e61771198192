"""The console's list of runs, and its page for one flow."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSimError
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute

from foldrun.check import check_workspace, checked_plan
from foldrun.check.selection import is_own
from foldrun.console.cost_chart import PERIODS, cost_bars
from foldrun.console.flow_triggers import TriggerView, fires_of, triggers_of
from foldrun.console.graph import columns_of
from foldrun.console.start_form import LARGEST_UPLOAD, form_field, run_options
from foldrun.console.words import status_in_words
from foldrun.diagnostics import CheckFailed, Diagnostic
from foldrun.runs.listing import FILTERS, STATUSES, BadQuery, RunListing
from foldrun.runs.preflight import start_refusal
from foldrun.server.auth import require
from foldrun.server.pages import PageRequest, page_route
from foldrun.system.secrets import Secrets
from foldrun.triggers.scheduler import next_tick
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import Plan, secrets_used
from foldrun.workspace.resolving.index import Workspace

RUNS_PER_PAGE, RUNS_OF_A_FLOW, FIRES_PER_PAGE = 50, 10, 10


def runs_page(request: PageRequest) -> str:
    query = {name: request.text(name).strip() for name in FILTERS}
    query["status"] = _status_named(query["status"])
    try:
        listing = RunListing(request.journal, query, request.may_read if request.caller.flows else None)
    except BadQuery as error:
        raise HTTPException(400, error.message) from None
    return request.render(
        "runs",
        "Runs",
        query=query,
        listing=listing,
        totals=listing.search.totals(),
        page=listing.page(RUNS_PER_PAGE, request.number("before") or None, request.number("after") or None),
        statuses=STATUSES,
        address=partial(_address, "/", query),
        live=True,
    )


def _status_named(word: str) -> str:
    """An address may give a status in the page's own word, or in the API's."""
    by_word = {status_in_words(status): status for status in STATUSES}
    if word and word not in (*by_word, *STATUSES):
        raise HTTPException(400, f"status is one of {', '.join(by_word)}")
    return by_word.get(word, word)


def flow_page(request: PageRequest) -> str:
    journal, wanted = request.journal, request.http.path_params["name"]
    workspace = Workspace(journal.root)
    found = workspace.find("flow", wanted)
    require(request.http, "read", name := found[0].name if found else wanted)
    if not found:
        raise HTTPException(404, f"no flow is named {wanted!r}")
    if (period := request.text("period") or "day") not in PERIODS:
        raise HTTPException(400, f"period is {' or '.join(PERIODS)}")
    definition = workspace.definition("flow", found[0].path)
    plan, findings = _checked(workspace, name, definition)
    zone, listing = _zone(workspace, definition), RunListing(journal, {"flow": name})
    fires = list(fires_of(journal, [name], FIRES_PER_PAGE + 1, request.number("fires") or None))
    query = {"period": request.text("period"), "fires": request.text("fires")}
    return request.render(
        "flow",
        "Flows",
        name=name,
        flow=plan and plan.flow,
        columns=columns_of(plan.flow) if plan else [],
        findings=findings,
        refusal=start_refusal(plan) if plan else None,
        unset=_unset_secrets(plan) if plan else [],
        form=_form(plan) if plan and request.caller.may("run", name) else None,
        triggers=list(_triggers(workspace, definition, zone, findings)),
        is_unreadable=definition.broken,
        runs=listing.runs(RUNS_OF_A_FLOW),
        totals=listing.search.totals(),
        period=period,
        zone=zone.key,
        bars=cost_bars(listing.search, period, zone, time.time()),
        fires=fires[:FIRES_PER_PAGE],
        older_fires=fires[FIRES_PER_PAGE - 1].fire.number if len(fires) > FIRES_PER_PAGE else None,
        query=query,
        address=partial(_address, "", query),
        live=True,
    )


def _checked(workspace: Workspace, name: str, definition: Definition) -> tuple[Plan | None, list[Diagnostic]]:
    """A run does not check its own trigger, so what `check` finds in the flow's file is added."""
    try:
        plan, findings = checked_plan(workspace.root, f"flow:{name}")
    except CheckFailed as failure:
        plan, findings = None, list(failure.findings)
    both = {*findings, *check_workspace(workspace, definition.path)}
    return plan, sorted(both, key=lambda finding: (finding.span, finding.rule, finding.message))


def _unset_secrets(plan: Plan) -> list[str]:
    secrets = Secrets(plan.root)
    return [name for name in sorted(secrets_used(plan.flow)) if not secrets.get(name)]


def _zone(workspace: Workspace, definition: Definition) -> ZoneInfo:
    with suppress(KeyError, ValueError, OSError):  # `foldrun check` reports an invalid time zone
        return ZoneInfo(definition.settings.timezone or workspace.defaults.settings.timezone or "UTC")
    return ZoneInfo("UTC")


def _triggers(
    workspace: Workspace, definition: Definition, zone: ZoneInfo, findings: list[Diagnostic]
) -> Iterator[TriggerView]:
    next_at = None
    with suppress(CronSimError, ValueError):
        next_at = next_tick(definition.settings.schedule or "", zone.key, time.time())
    for trigger in triggers_of(workspace.root, definition, zone.key, next_at, findings):
        if not is_own(workspace, definition.path):
            trigger.obstacles.append("the flow is in the library, whose triggers are not acted on")
        yield trigger


def _form(plan: Plan) -> dict[str, object]:
    """`version` changes with the form, which tells the browser to fetch it again."""
    fields, options = [form_field(*each) for each in plan.flow.inputs.items()], run_options(plan.flow)
    version = hashlib.sha256(msgspec.json.encode([fields, options, plan.flow.budget])).hexdigest()[:16]
    return {"fields": fields, "options": options, "version": version, "largest_upload": LARGEST_UPLOAD}


def _address(path: str, query: dict[str, str], /, **changes: object) -> str:
    given = urlencode({name: value for name, value in (query | changes).items() if value})
    return f"{path}?{given}" if given or not path else path


routes: list[BaseRoute] = [page_route("/", runs_page), page_route("/console/flows/{name:path}", flow_page)]
