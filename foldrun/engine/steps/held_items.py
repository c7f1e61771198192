"""A run takes new items, holds them while it is live, and marks those that it finished when it completes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache, partial

from msgspec.structs import replace

from foldrun.engine.job import Job
from foldrun.engine.run import Run
from foldrun.engine.steps.identity import can_send
from foldrun.engine.steps.item_rows import ItemRows, row_sources
from foldrun.engine.steps.new_items import NewItem, SortedItems, live_runs, look_alikes, sort_items
from foldrun.journal import outward, seen
from foldrun.journal.decisions import expired_steps, rejected_steps
from foldrun.journal.events import Items, NewItems, Outcome
from foldrun.journal.keys import StepKey, outermost_item
from foldrun.journal.records import RunStatus
from foldrun.journal.seen import Seen, Taking
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.journal.stored import Ending, digest
from foldrun.system import files
from foldrun.workspace.plan import BaseStep, FanOut, is_pipeline, new_steps
from foldrun.workspace.resolving.index import Workspace

# How many runs are remembered for each item. A run copies the decisions that it reuses, so older runs add
# little.
RUNS_REMEMBERED = 5
NAMED = 3  # the most runs that one message names


def lock_of(journal: Journal, flow: str) -> AbstractContextManager[object]:
    """Never await while holding it: another step of this process may want it."""
    return files.lock(journal.folder / "locks" / f"new-{digest(flow, 8)}", poll_seconds=0.01)


def take(run: Run, job: Job, each: FanOut, listed: Items) -> Items:
    """The new items of the whole listing. A real run holds them from now on."""
    journal, flow = run.log.journal, run.plan.flow
    redone = run.spec.reuses if run.spec.redo_from is not None else ()
    with lock_of(journal, flow.name):
        if run.stand_in:  # an eval's verdict must not depend on what real runs have seen
            found = SortedItems(new=[NewItem(*pair, None) for pair in enumerate(listed.ids())])
        else:
            found = sort_items(journal, flow, each, listed, run.log.id, redone)
        if (before := run.retried_items(job)) and before.new:
            ids = {item_id for ids in before.new.ids for item_id in ids}
            found.new = [item for item in found.new if ids & {item.id, *(item.seen.ids if item.seen else ())}]
        new = found.new if run.spec.mark_seen else found.new[: each.max]
        if each.over == "rows" and each.key:
            new, listed = _with_settled_as_they_were(run, new, listed, found)
        # Names begin with this time, so that items sort by when they were first taken.
        now = time.time_ns()
        items = [_as_taken(run, each, listed, item, f"{now:016x}.{item.place:07}") for item in new]
        if not run.spec.test:
            _hold(run, job, items)
    values = [item.value for item in items]
    doubts = []
    if each.over == "rows" and can_send(job.step) and not run.spec.test:
        alike = look_alikes(found.gone, values, listed.values)
        doubts = [item.value for item in alike if _was_sent_to(run, item)]
    former = "" if found.finished or run.spec.test else _former_flow(run, each, new)
    return Items(
        values,
        dropped=len(found.new) - len(new),
        sources=[],
        files=[listed.files[item.place] for item in new] if listed.files else [],
        notes=[*listed.notes, *_notes(run, each, found)],
        new=NewItems([item.name for item in items], [item.ids for item in items], doubts, former),
        sample_of=before.sample_of if before else None,
    )


def _with_settled_as_they_were(
    run: Run, new: list[NewItem], listed: Items, found: SortedItems
) -> tuple[list[NewItem], Items]:
    """A row that was sent for or rejected keeps its old values if only other items held its run up.

    Had that run completed, a change to the row would not have made it new either.
    """
    changed = [(at, item.seen) for at, item in enumerate(new) if item.seen and item.id != item.seen.ids[0]]
    if not changed:
        return new, listed
    new, values, done_in = list(new), list(listed.values), cache(partial(_done_in_halted_fan_outs, run))
    for at, before in changed:
        was_rejected = None if before.finished else done_in(before.runs[0]).get(before.name)
        if was_rejected or (was_rejected is not None and _was_sent_to(run, before)):
            new[at], values[new[at].place] = replace(new[at], id=before.ids[0]), before.value
            found.changed += 1
    return new, replace(listed, values=values)


def _done_in_halted_fan_outs(run: Run, run_id: str) -> dict[str, bool]:
    """The items that another run finished in a fan-out that it never got past, and whether each was rejected.

    If it failed at a later step, a row's values may be the cause, so today's values must be used.
    """
    journal, done = run.log.journal, {}
    try:
        number = journal.number(run_id)
    except NoSuchRun:
        return {}
    rejected = set(map(outermost_item, rejected_steps(journal, number)))
    for taking in seen.takings(journal.db, number):
        outcome = journal.last_event(number, taking.step, Outcome)
        items = journal.last_event(number, taking.step, Items)
        if items and items.new and not (outcome and outcome.status == "completed"):
            finished = _completed_or_skipped(journal, number, taking.step)
            for place, name in enumerate(items.new.names, 1):
                if place in finished:
                    done[name] = taking.step.for_item(place) in rejected
    return done


def _as_taken(run: Run, each: FanOut, listed: Items, item: NewItem, name: str) -> Seen:
    before = item.seen or Seen(name, each.source, None, [], [])
    return replace(
        _held_by(run, before),
        source=each.source,
        value=listed.values[item.place],
        ids=list(dict.fromkeys([item.id, *before.ids])),
    )


def _held_by(run: Run, item: Seen) -> Seen:
    runs = list(dict.fromkeys([run.log.id, *item.runs]))
    return replace(item, runs=runs[:RUNS_REMEMBERED], since=item.since or run.log.id)


def _hold(run: Run, job: Job, items: list[Seen]) -> None:
    journal, by_name = run.log.journal, {item.name: item for item in items}
    taking = Taking(
        job.key,
        job.position,
        digest(" ".join(sorted(by_name))) if items else "",
        by_name[min(by_name)].since if items else "",
        sorted({other for item in items for other in item.runs[1:]}),
    )
    rows = seen.as_rows(run.plan.flow.name, by_name.values())

    def work() -> None:
        journal.db.insert(seen.PUT_SEEN, rows)
        journal.put_texts(run.log.number, **seen.taking_as_text(taking))

    journal.db.atomically(work)


def _was_sent_to(run: Run, item: Seen) -> bool:
    ledger = seen.ledger(run.plan.flow.name)
    return any(outward.was_sent_to(run.log.journal.db, ledger, item_id) for item_id in item.ids)


def _former_flow(run: Run, each: FanOut, new: list[NewItem]) -> str:
    """A flow that has been renamed finds all its items new, and would send for them again."""
    db, flow, ids = run.log.journal.db, run.plan.flow, {item.id for item in new}
    if not any(can_send(step) for step in flow.steps):
        return ""
    for other in (name for name in seen.flows(db) if name != flow.name):
        if not Workspace(run.plan.root).find("flow", other):
            finished = (item for item in seen.items_of(db, other) if item.finished)
            if any(item.source == each.source and item.ids[0] in ids for item in finished):
                return other
    return ""


def _notes(run: Run, each: FanOut, found: SortedItems) -> Iterator[str]:
    def counted(number: int, singular: str, plural: str) -> str:
        if number == 1:
            return f"1 {each.over.removesuffix('s')} {singular}"
        return f"{number:,} {each.over} {plural}"

    if not (found.new or run.spec.mark_seen):
        is_rerun = run.spec.lineage and found.finished
        again = "; `rerun --from 1` works on that run's items again" if is_rerun else ""
        yield f"nothing new in {each.path}{again}"
    if found.changed:
        again = f"`foldrun forget {run.plan.flow.name} --item KEY` makes one new again"
        rows_have = counted(found.changed, "has", "have")
        yield f"{rows_have} changed in {each.path}, under the same `key:`; {again}"
    for other, number in found.held.most_common(NAMED):
        yield f"{counted(number, 'is', 'are')} left to run {other}, which is at work or parked"
        if stale := found.changed_while_held[other]:
            fix = f"to work on today's values instead, `foldrun stop {other}` and run again"
            yield f"{counted(stale, 'has', 'have')} changed since run {other} read {each.path}; {fix}"


def _listings(run: Run) -> Iterator[tuple[Taking, NewItems]]:
    for taking in run.ledgers.takings():
        # A run that crashed while taking its items has no Items event. It takes them again when resumed.
        if (items := run.log.journal.last_event(run.log.number, taking.step, Items)) and items.new:
            yield taking, items.new


def take_back(run: Run) -> tuple[RunStatus, Ending] | None:
    """For a run that goes on. If its items have gone to another run meanwhile, this is how it ends."""
    journal, flow, me = run.log.journal, run.plan.flow.name, run.log.id
    names = list(dict.fromkeys(name for _, new in _listings(run) for name in new.names))
    with lock_of(journal, flow):
        live, items = live_runs(journal, flow), seen.named(journal.db, flow, names)
        moved = [item for item in items if item.runs[0] != me]
        lost = [item for item in moved if item.finished or item.runs[0] in live]
        if not lost and len(items) == len(names):
            rows = seen.as_rows(flow, (_held_by(run, item) for item in moved))
            journal.db.atomically(lambda: journal.db.insert(seen.PUT_SEEN, rows))
            return None
    others = ", ".join(sorted({item.runs[0] for item in lost})[:NAMED])
    if sum(item.finished for item in lost) == len(names):
        note = f"nothing was left to do: run {others} has finished this run's items"
        return "completed", Ending(notes=[note])
    what = f"run {others} has since taken {len(lost):,}" if lost else "`foldrun forget` has dropped some"
    error = f"{what} of this run's {len(names):,} new items; `foldrun run {flow}` takes whatever is left"
    return "failed", Ending(error=error, final=len(items) < len(names) or any(item.finished for item in lost))


def mark_finished(run: Run) -> None:
    """Queue this together with the run's ending, so that one commit holds both."""
    flow, steps = run.plan.flow.name, dict(new_steps(run.plan.flow))
    verdicts: defaultdict[str, dict[str, bool]] = defaultdict(dict)  # by step, then by the item's name
    for taking, new in _listings(run):
        numbers = _finished(run, steps[taking.step.declared], taking.step)
        latest = {name: run.spec.mark_seen or n in numbers for n, name in enumerate(new.names, 1)}
        verdicts[taking.step.declared] |= latest
    lists = {key: (step.each.source, step.each.key) for key, step in steps.items() if step.each}
    finished: dict[str, bool] = {}
    for key, own in verdicts.items():
        # An item is finished only if every step over the same list finished it. One of those steps may not
        # have taken it at all, because of its `max:`.
        alike = [other for other_key, other in verdicts.items() if lists[other_key] == lists[key]]
        for name in own:
            finished[name] = finished.get(name, True) and all(other.get(name) for other in alike)
    items = (
        replace(item, since="", finished=item.finished or finished[item.name])
        for item in seen.named(run.log.journal.db, flow, list(finished))
        if item.runs[0] == run.log.id
    )
    run.log.queue_rows(seen.PUT_SEEN, seen.as_rows(flow, items))


def _finished(run: Run, step: BaseStep, fan_out: StepKey) -> set[int | None]:
    """The numbers of the items that completed, were skipped by a rule or were rejected."""
    finished = _completed_or_skipped(run.log.journal, run.log.number, fan_out)
    if is_pipeline(step) and any(last.optional for last in step.flow.groups[-1].steps):
        records = ItemRows(run.log, fan_out, row_sources(step)).records()
        finished -= {StepKey(record.key).last.item for record in records if record.status == "failed"}
    return finished


def _completed_or_skipped(journal: Journal, number: int, fan_out: StepKey) -> set[int | None]:
    """Not those whose gate expired."""
    depth = len(fan_out.parts) - 1
    finished = [
        row.record.key
        for row in journal.instances(number, fan_out)
        # An item with no attempt was skipped because the fan-out had stopped.
        if row.record.status in ("completed", "skipped") and row.record.attempts and not row.state.replaced
    ]
    left = [key for key in expired_steps(journal, number) if fan_out.contains(key)]
    return {StepKey(key).last.item for key in finished} - {key.parts[depth].item for key in left}
