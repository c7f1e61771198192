"""`recall_runs` and `read_run`: what earlier runs of this workspace did."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing

from foldrun.diagnostics import UserError
from foldrun.journal.records import RunSummary
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.messages import Json
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, number, spec, text
from foldrun.tools.content import page

_LISTED = 20
_PREVIEW = 200  # characters
_RECALL = spec(
    "recall_runs",
    "List this workspace's other runs, newest first, each with the start of its result.",
    {},
    flow=text("Only runs of this flow"),
    limit=number(f"How many to list; the default is {_LISTED}", 1),
)
_READ = spec(
    "read_run",
    "Read an earlier run: its task, its result, and what each step returned.",
    {"id": text("An id from recall_runs, or last")},
    offset=number("Where a later page starts"),
)


def recall_runs_tool(step_env: StepEnvironment) -> Tool:
    def recall(flow: str, limit: int) -> str:
        with closing(Journal(step_env.run_folder.root)) as journal:
            runs = _other_runs(journal, step_env, None if flow else limit + 1)
        runs = [run for run in runs if not flow or run.flow.casefold() == flow.casefold()]
        rows = []
        for run in runs[:limit]:
            ending = " ".join(step_env.secrets.mask(run.error or run.result or "").split())
            rows.append(f"{_headline(run)}\n  {ending[:_PREVIEW]}{'…' if ending[_PREVIEW:] else ''}".rstrip())
        if runs[limit:]:
            rows.append("[There are older runs. Raise limit to list them.]")
        return "\n".join(rows) or f"There are no earlier runs{f' of {flow}' if flow else ''}."

    async def run(arguments: dict[str, Json]) -> Output:
        limit = min(int(arguments.get("limit", _LISTED)), 10_000)
        return Output(await asyncio.to_thread(recall, arguments.get("flow", "").strip(), limit))

    return Tool(spec=_RECALL, run=run, read_only=True)


def read_run_tool(step_env: StepEnvironment) -> Tool:
    def read(name: str, offset: int) -> str:
        with closing(Journal(step_env.run_folder.root)) as journal:
            run_id = _find(journal, step_env, name)
            report = "\n\n".join(_sections(journal, run_id))
        return page(step_env.secrets.mask(report), offset, {"id": run_id})

    async def run(arguments: dict[str, Json]) -> Output:
        return Output(await asyncio.to_thread(read, arguments["id"], int(arguments.get("offset", 0))))

    return Tool(spec=_READ, run=run, read_only=True)


def _other_runs(journal: Journal, step_env: StepEnvironment, most: int | None) -> list[RunSummary]:
    # One more run is read, since the current run may be among them and is left out.
    runs = journal.summaries(None if most is None else most + 1)
    return [run for run in runs if run.id != step_env.run_folder.id]


def _find(journal: Journal, step_env: StepEnvironment, name: str) -> str:
    if name.strip().lower() == "last":
        if others := _other_runs(journal, step_env, 1):
            return others[0].id
        raise UserError("there are no earlier runs")
    try:
        run_id = journal.find(name.encode(errors="replace").decode())
    except NoSuchRun as error:
        raise UserError(error.message, "recall_runs lists their ids") from error
    if run_id == step_env.run_folder.id:
        raise UserError(f"{run_id} is the run that you are part of", "recall_runs lists the earlier ones")
    return run_id


def _headline(run: RunSummary) -> str:
    started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(run.started_at))
    return f"{run.id}  {run.flow}  {run.status}  {started}"


def _sections(journal: Journal, run_id: str) -> Iterator[str]:
    run = journal.summary(run_id)
    yield _headline(run)
    parts = {
        "Task": journal.spec(run_id).task,
        "Error": run.error,
        "Result": run.result,
        "Files delivered": "\n".join(f"workspace/{path}" for path in run.delivered),
    }
    yield from (f"## {title}\n{body}" for title, body in parts.items() if body)
    for row in journal.steps(journal.number(run_id)):
        step = row.record
        lines = [f"## Step {step.key}: {step.status}", step.note, step.error, step.result]
        yield "\n".join(filter(None, lines))
