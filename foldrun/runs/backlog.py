"""Marks a flow's items as seen without working on them, and forgets them again."""

from collections.abc import Sequence

from foldrun.diagnostics import UserError
from foldrun.engine.job import Failed, Frame, Job
from foldrun.engine.run import ActiveStep, Run
from foldrun.engine.steps.attempts import skip
from foldrun.engine.steps.handoff import as_text
from foldrun.engine.steps.held_items import lock_of
from foldrun.engine.steps.items import listed_items
from foldrun.engine.steps.new_items import live_runs
from foldrun.journal import seen
from foldrun.journal.keys import StepKey
from foldrun.journal.outward import FORGOTTEN
from foldrun.journal.records import RunStatus
from foldrun.journal.seen import Seen
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, encode
from foldrun.runs.formatting import plural
from foldrun.workspace.item_keys import key_of
from foldrun.workspace.names import fold, quoted
from foldrun.workspace.plan import new_steps
from foldrun.workspace.resolving import load_plan


async def mark_seen(run: Run, frame: Frame) -> tuple[RunStatus, Ending]:
    """Lists each `each: new` step's items and runs no step. The run's completion marks them."""
    flow, notes = run.plan.flow, []
    for place, (key, step) in enumerate(new_steps(flow)):
        assert step.each
        job = Job(step=step, key=StepKey(key), position=f"{0:07}.{place:07}", frame=frame, results=None)
        if isinstance(items := await listed_items(ActiveStep(run, job), step.each), Failed):
            return "failed", Ending(error=f"nothing was marked as seen: {items.reason}")
        verb, noun = "would mark" if run.spec.test else "marked", step.each.over.removesuffix("s")
        notes.append(f"{verb} {plural(len(items.values), noun)} of {step.each.path} as seen")
    for place, step in enumerate(flow.steps):
        job = Job(step=step, key=StepKey(step.id), position=f"{place + 1:07}", frame=frame, results=None)
        skip(run, job, "--mark-seen runs no step")
    await run.log.writer.durable()
    return "completed", Ending(notes=list(dict.fromkeys(notes)))


def to_forget(journal: Journal, name: str, keys: Sequence[str]) -> tuple[str, list[Seen]]:
    """The flow's name as the journal spells it, and its items that have those keys, or else all of them."""
    flows, keyed = seen.flows(journal.db), {}
    name = next((flow for flow in flows if fold(flow) == fold(name.removeprefix("flow:"))), name)
    try:
        plan, _ = load_plan(journal.root, f"flow:{name.removeprefix('flow:')}")
        keyed = {step.each.source: step.each.key for _, step in new_steps(plan.flow) if step.each}
    except UserError:
        if name not in flows:  # what a deleted flow has seen can still be forgotten
            raise
    items = seen.items_of(journal.db, name)
    found: dict[str, Seen] = {}
    for key in keys:
        if not (matches := [item for item in items if _is_named(item, key, keyed.get(item.source, ()))]):
            hint = "give the value of the step's `key:`; with none, any of a row's values or a file's name"
            raise UserError(f"{name} has seen no item {quoted(key)}, so nothing was forgotten", hint)
        found |= {item.name: item for item in matches}
    return name, list(found.values()) if keys else items


def _is_named(item: Seen, given: str, key: Sequence[str]) -> bool:
    given = given.strip().casefold()
    if key and key_of(item.value, key):
        values = [key_of(item.value, [name]) for name in key]
        return values in ([given], [part.strip() for part in given.split(",")])
    cells = item.value.values() if isinstance(item.value, dict) else [item.value]
    return any(as_text(cell).strip().casefold() == given for cell in cells)


def forget(journal: Journal, flow: str, names: Sequence[str] | None) -> None:
    """Forgets those items, or everything, with what was sent for them."""
    with lock_of(journal, flow):
        db = journal.db
        items = seen.items_of(db, flow) if names is None else seen.named(db, flow, names)
        if holders := sorted(live_runs(journal, flow) & {item.runs[0] for item in items}):
            hint = f"let it end, or `foldrun stop {holders[0]}`"
            raise UserError(f"run {holders[0]} still has some of those items, so nothing was forgotten", hint)
        db.atomically(
            lambda: seen.forget(db, flow, items, everything=names is None, result=encode(FORGOTTEN))
        )
