"""Recognising a fan-out's items from run to run, so that none is sent to twice."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain

from msgspec.structs import replace

from foldrun.engine.gates import GateRequest
from foldrun.engine.job import Failed
from foldrun.engine.run import ActiveStep, Run
from foldrun.journal import items as stored
from foldrun.journal import outward
from foldrun.journal.events import Items
from foldrun.journal.items import Item, ListedItem, ids_of, levels_of
from foldrun.journal.keys import StepKey
from foldrun.journal.records import Waiting
from foldrun.messages import Json
from foldrun.workspace.item_keys import NAMED, brief, key_of
from foldrun.workspace.plan import BaseStep, FanOut, Flow, FlowStep, tools_of, with_inner_steps

CHANGED = (
    "{gone:,} of the items that were sent to are no longer listed, and {new:,} are new. If these are the "
    "same items with a changed or added field, approving sends to them again: reject, {fix}, and rerun. "
    "If they are really new, approve."
)
RENAMED = (
    "The flow {old}, which is gone, had finished some of these items. If this is that flow under a new name, "
    "approving sends for them again: reject, and give it its old name or run it once with --mark-seen. If it "
    "is another flow, approve."
)


class ItemList:
    """A fan-out's items. Each is made when it is wanted, since a list can hold a million."""

    def __init__(self, listed: Items, parent: str, key: tuple[str, ...]) -> None:
        self.values, self.ids, self._files = listed.values, listed.ids(parent), listed.files
        self.key = tuple(name.casefold() for name in key)
        taken = listed.new.ids if listed.new else ()
        self.earlier_ids = {ids[0]: tuple(ids[1:]) for ids in taken if len(ids) > 1}

    def __len__(self) -> int:
        return len(self.values)

    def item(self, number: int) -> Item:
        item_id, file = self.ids[number - 1], self._files[number - 1] if self._files else None
        return Item(
            number, self.values[number - 1], item_id, self.earlier_ids.get(item_id, ()), self.key, file
        )


class Identities:
    """Matches items with those of earlier runs.

    Only real runs' fan-outs that can send outward store theirs.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._elsewhere = cache(self._at_other_depths)
        self._senders = cache(lambda: list(_sending_fan_outs(run.plan.flow, StepKey())))

    async def recognise(self, active: ActiveStep, each: FanOut, listed: Items) -> ItemList | Failed:
        run, job, values = self._run, active.job, listed.values
        items = ItemList(listed, job.item_id, each.key)
        former = listed.new.former_flow if listed.new and not run.replay else ""
        if former and (failed := await _confirm_other_flow(active, former, values)):
            return failed
        if run.spec.test or run.replay or not can_send(job.step):
            return items
        parents = job.frame.item.all_ids if job.frame.item else [""]
        ledger = (ledgers := run.ledgers.of(job))[0]
        known = [item for name in ledgers for item in stored.listed_under(run.log.journal.db, name, parents)]
        by_identity = _by_identity(known, items.key)
        depth, lineage = len(levels_of(job.item_id)) + 1, run.spec.lineage
        moved = self._elsewhere(lineage, each.source, depth, items.key) if lineage else {}
        unknown = []
        for item_id, value in zip(items.ids, values, strict=True):
            identity = _identity(item_id, value, items.key)
            if not (ids := [*by_identity.get(identity, ()), *moved.get(identity, ())]):
                unknown.append(value)
            elif others := [other for other in ids if other != item_id]:
                items.earlier_ids[item_id] = tuple(
                    dict.fromkeys([*items.earlier_ids.get(item_id, ()), *others])
                )
        step = job.key.without_rounds.without_items
        rows = [ListedItem(*pair, each.source, step) for pair in zip(items.ids, values, strict=True)]
        # Find the stored items that match nothing now, since they may be in the list in an edited form. An
        # item that was stored with its `key:` fields would have been recognised, so it is excluded.
        matched = {*items.ids, *chain.from_iterable(items.earlier_ids.values())}
        unsure = [
            old for old in known if old.id not in matched and not (each.key and key_of(old.value, each.key))
        ]
        gone = self._gone(ledger, unsure, each.source, step) if unknown else []
        old = [*{item.id: item.value for item in gone}.values(), *(listed.new.doubts if listed.new else ())]
        if old and (failed := await _confirm(active, each, old, unknown or values)):
            return failed
        rows += (replace(item, retired=True) for item in gone)
        current = {(item.id, item.source, item.step, item.retired) for item in known}
        changed = (row for row in rows if (row.id, row.source, row.step, row.retired) not in current)
        run.log.queue_rows(stored.PUT_ITEMS, [stored.as_row(ledger, row) for row in changed])
        return items

    def _gone(self, ledger: str, unmatched: list[ListedItem], source: str, step: str) -> list[ListedItem]:
        """The items that this fan-out sent to and no longer lists. It may have been renamed or moved."""
        run = self._run

        @cache
        def is_mine(then: tuple[str, str]) -> bool:
            def likeness(now: tuple[str, str]) -> int:
                return 2 * (now[0] == then[0]) + (now[1] == then[1])

            # A program's other fan-outs are not known in advance, so only the step's key is compared.
            if not run.plan.flow.groups:
                return then[1] == step
            return likeness((source, step)) >= max(map(likeness, self._senders()), default=0)

        return [
            item
            for item in unmatched
            if not item.retired
            and is_mine((item.source, item.step))
            and outward.was_sent_to(run.log.journal.db, ledger, item.id)
        ]

    def _at_other_depths(
        self, ledger: str, source: str, depth: int, key: tuple[str, ...]
    ) -> dict[str, list[str]]:
        """The source's items at other depths, in case the fan-out was moved into or out of another."""
        db = self._run.log.journal.db
        return _by_identity(list(stored.listed_at_other_depths(db, ledger, source, depth)), key)


def _identity(item_id: str, value: Json, key: tuple[str, ...]) -> str:
    return (key and key_of(value, key)) or levels_of(item_id)[-1]


def _by_identity(items: list[ListedItem], key: tuple[str, ...]) -> dict[str, list[str]]:
    found: defaultdict[str, list[str]] = defaultdict(list)
    for item in items:
        found[_identity(item.id, item.value, key)].append(item.id)
        if len(key) == 1 and isinstance(item.value, dict) and not key_of(item.value, key):
            # The key's column may have been renamed, so any of the item's values may be its key.
            for name in item.value:
                found[key_of(item.value, [name.strip()]) or ""].append(item.id)
    return dict(found)


async def _confirm(active: ActiveStep, each: FanOut, old: list[Json], new: list[Json]) -> Failed | None:
    if each.key:
        fix = "give `key:` fields that the old items have too"
    elif each.over == "files":
        fix = "give the step `key: path`"
    else:
        where = ", on JSON items or rows" if each.over == "lines" else ""
        fix = f"give the step a `key:` such as `key: email`{where}"
    lines = ["No longer listed:", *map(brief, old[:NAMED]), "", "New:", *map(brief, new[:NAMED])]
    text = CHANGED.format(gone=len(old), new=len(new), fix=fix)
    refusal = f"a person chose not to send to the changed items; {fix}"
    return await _ask(active, "changed", text, lines, [ids_of(old), ids_of(new)], refusal)


async def _confirm_other_flow(active: ActiveStep, old: str, values: list[Json]) -> Failed | None:
    refusal = f"a person chose not to take the items of {old} again; `run --mark-seen` adopts today's items"
    lines = [*map(brief, values[:NAMED])]
    return await _ask(active, "renamed", RENAMED.format(old=old), lines, [old, ids_of(values)], refusal)


async def _ask(
    active: ActiveStep, key: str, text: str, lines: list[str], about: object, refusal: str
) -> Failed | None:
    waiting = Waiting(
        agent=active.job.step.name, kind="approve", question=text, preview="\n".join(lines), resends=True
    )
    decision = await GateRequest(active, waiting, about, spends_approval=True).ask(key)
    if isinstance(decision, Failed):
        return decision
    return None if decision.passes else Failed(refusal, "rejected")


def can_send(step: BaseStep) -> bool:
    return any(tool.outward for inner in with_inner_steps(step) for tool in tools_of(inner))


def _sending_fan_outs(flow: Flow, caller: StepKey) -> Iterator[tuple[str, str]]:
    for step in filter(can_send, flow.steps):
        if step.each:
            yield step.each.source, caller.inner(step.id)
        if isinstance(step, FlowStep):
            yield from _sending_fan_outs(step.flow, caller.inner(step.id))
