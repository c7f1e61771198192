"""Finds an agent's outward call again after its step was turned into a fan-out, or back."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from foldrun.engine.run import ActiveStep
from foldrun.journal import outward
from foldrun.journal.items import levels_of
from foldrun.journal.outward import Entry
from foldrun.workspace.plan import Flow, FlowStep


async def sent_at_another_depth(
    active: ActiveStep, ledgers: list[str], tool: str, digest: str, used: Container[str]
) -> Entry | None:
    """The same call, made for an item around or inside this one by a step that no longer runs there.

    One such call stands for one item's only, since other items may be meant to send the same.
    """
    log, item_id = active.run.log, active.job.item_id
    db, depth = log.journal.db, len(levels_of(item_id))
    found = [entry for ledger in ledgers for entry in outward.around(db, ledger, item_id, tool, digest)]
    places = set(_places(active.run.plan.flow, 0)) if found else ()
    for entry in sorted(found, key=lambda entry: entry.result is None):
        send = entry.send
        if not entry.may_have_gone_out or send.run == log.id or send.idempotency_key in used:
            continue
        if (send.step.last.step, len(levels_of(entry.item))) in places:
            continue
        # Of the items that add this entry at the same moment, only one succeeds.
        name = outward.claim_of(send.idempotency_key, depth)
        log.queue(outward.adding(Entry(entry.lineage, name, tool, 1, replace(send, item=item_id))))
        await log.writer.durable()
        if outward.entries(db, entry.lineage, [name])[0].send.item == item_id:
            return entry
    return None


def _places(flow: Flow, depth: int) -> Iterator[tuple[str, int]]:
    """Each step's id, with the number of fan-outs that it runs in."""
    for step in (step for group in flow.groups for step in group.steps):
        yield step.id, (inner := depth + bool(step.each))
        if isinstance(step, FlowStep):
            yield from _places(step.flow, inner)
