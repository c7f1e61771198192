"""Which of the items that an `each: new` step lists are new. Nothing here writes to the journal."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct, field

from foldrun.engine.steps.handoff import as_text
from foldrun.journal import control, queries, seen
from foldrun.journal.batches import state_of
from foldrun.journal.events import Items
from foldrun.journal.items import ids_of
from foldrun.journal.seen import Seen
from foldrun.journal.store import Journal
from foldrun.messages import Json
from foldrun.workspace.item_keys import key_of
from foldrun.workspace.plan import FanOut, Flow, new_steps


class NewItem(Struct, frozen=True):
    place: int  # in the listing, from 0
    id: str
    seen: Seen | None  # set if a run has taken it before


class SortedItems(Struct, kw_only=True):
    new: list[NewItem] = []
    finished: int = 0
    changed: int = 0  # how many of the finished items have had their fields changed since
    # By run id: how many of the items each live run has taken, and how many of those have changed since.
    held: Counter[str] = field(default_factory=Counter)
    changed_while_held: Counter[str] = field(default_factory=Counter)
    # Items that were taken before and are no longer listed. No `key:` surely identifies them, so they may be
    # among the new items in an edited form.
    gone: list[Seen] = []


def sort_items(
    journal: Journal, flow: Flow, each: FanOut, listed: Items, run_id: str = "", redone: Collection[str] = ()
) -> SortedItems:
    """`listed` is the whole table or folder, before `max:`.

    Items that the run `run_id` holds count as new, and so do those that a run in `redone` has finished.
    """
    # Live runs are read before the items. A run that completes in between has then marked its items as
    # finished, so they cannot be mistaken for new.
    live = live_runs(journal, flow.name) - {run_id}
    known = seen.items_of(journal.db, flow.name)
    ids = _ids(listed, known)
    known = _of_source(known, flow, each, set(ids), listed.values)
    keys = _keys(known, each.key, listed.values)
    by_key = {key: item for key, item in zip(keys, known, strict=True) if key}
    unkeyed = [item for key, item in zip(keys, known, strict=True) if not key]
    by_id = {item_id: item for item in unkeyed for item_id in item.ids}
    # If `key:` was added later, several stored items may share a key. A finished one takes precedence.
    by_key |= {key: item for key, item in zip(keys, known, strict=True) if key and item.finished}
    found, matched = SortedItems(), set()
    for place, (item_id, value) in enumerate(zip(ids, listed.values, strict=True)):
        item = (each.key and by_key.get(key_of(value, each.key) or "")) or by_id.get(item_id)
        if item:
            matched.add(item.name)
        if item and item.finished and not any(run in redone for run in item.runs):
            found.finished += 1
            found.changed += _has_changed(item, item_id)
        elif item and item.runs[0] in live:
            found.held[item.runs[0]] += 1
            found.changed_while_held[item.runs[0]] += _has_changed(item, item_id)
        else:
            found.new.append(NewItem(place, item_id, item))
    respelt = _with_other_zeros(by_key, (key_of(listed.values[item.place], each.key) for item in found.new))
    found.gone = [item for item in (*unkeyed, *respelt) if item.name not in matched]
    return found


def _has_changed(item: Seen, item_id: str) -> bool:
    return item_id.partition("~")[0] != item.ids[0].partition("~")[0]


def _with_other_zeros(by_key: dict[str, Seen], new_keys: Iterable[str | None]) -> list[Seen]:
    """The items whose key is a new one's but for leading zeros, which a spreadsheet drops when it saves."""
    numbers = {key.lstrip("0") for key in new_keys if key and key.isdigit()} if by_key else ()
    return [item for key, item in by_key.items() if key.lstrip("0") in numbers] if numbers else []


def live_runs(journal: Journal, flow: str) -> set[str]:
    """The runs that hold their items: those at work or with a batch, and parked ones that can go on."""

    def driven() -> set[str]:
        runs = queries.unfinished_runs(journal, flow)
        return {
            run.id for run in runs if run.status != "parked" and control.is_driven(journal.folder, run.id)
        }

    # A run may park or resume during the query, so the run locks are tested both before and after it.
    before = driven()
    waiting = {
        run.id
        for run in queries.unfinished_runs(journal, flow)
        # A run with an open batch counts as live even if it crashed. The batch is still billed, so another
        # run that took its items would pay for them again.
        if (run.status == "parked" and not _has_expired(journal, run)) or state_of(journal, run.number).open
    }
    return before | waiting | driven()


def _has_expired(journal: Journal, run: queries.UnfinishedRun) -> bool:
    """With no server, nothing wakes a run whose gates have expired, and it would hold its items for good."""
    gates, now = control.waiting_gates(journal.db, run.number), time.time()
    expired = [g for g in gates if g.kind in ("approve", "ask", "event") and g.due_at and g.due_at < now]
    return 0 < len(expired) == len(gates) and not queries.has_unread_decision(journal, run.number)


def _ids(listed: Items, known: Sequence[Seen]) -> list[str]:
    """Of two files with the same content, the one that was taken before keeps the first id."""
    if not listed.files:
        return listed.ids()
    taken = {as_text(item.value) for item in known}
    order = sorted(range(len(listed.files)), key=lambda place: as_text(listed.values[place]) not in taken)
    ids = ids_of(listed.files[place].identity for place in order)
    return [item_id for _, item_id in sorted(zip(order, ids, strict=True))]


def _of_source(
    known: list[Seen], flow: Flow, each: FanOut, ids: set[str], rows: Sequence[Json]
) -> list[Seen]:
    """A source that the flow no longer names is this one under its old name, if they share an item."""

    def is_renamed(source: str) -> bool:
        items = [item for item in known if item.source == source]
        if any(not ids.isdisjoint(item.ids) for item in items):
            return True
        if each.over != "rows":
            return False
        unkeyed = [item for item in items if not (each.key and key_of(item.value, each.key))]
        return bool(_rows_in_common(items, each.key, rows, each.key) or any(look_alikes(unkeyed, rows, rows)))

    named = {step.each.source for _, step in new_steps(flow) if step.each}
    own = {each.source, *filter(is_renamed, {item.source for item in known} - named)}
    return [item for item in known if item.source in own]


def _keys(known: Sequence[Seen], key: Sequence[str], rows: Sequence[Json]) -> list[str | None]:
    """Each item's key. One that was stored before the key's column was renamed has it in the old column."""
    keys = [key_of(item.value, key) if key else None for item in known]
    if len(key) != 1 or not rows:
        return keys
    lacking = [item for item, found in zip(known, keys, strict=True) if not found]
    dropped = {name for item in lacking for name in _columns(item.value)} - _columns(rows[0])
    shared = Counter({name: _rows_in_common(lacking, [name], rows, key) for name in sorted(dropped)})
    for former in (name for name, rows_shared in shared.most_common() if rows_shared):
        keys = [found or key_of(item.value, [former]) for item, found in zip(known, keys, strict=True)]
    return keys


def _rows_in_common(
    old: Sequence[Seen], old_key: Sequence[str], rows: Sequence[Json], key: Sequence[str]
) -> int:
    """Unrelated tables may both count from 1, so a key with no letters needs a second value to confirm it."""
    if not key:
        return 0
    by_key = {key_of(row, key): row for row in rows}
    uses = Counter(cell for row in rows for cell in _cells(row))

    def is_listed(item: Seen) -> bool:
        if not (found := key_of(item.value, old_key)) or (row := by_key.get(found)) is None:
            return False
        parts = {key_of(row, [name]) for name in key}
        shared = _cells(item.value) & _cells(row)
        return any(map(str.isalpha, found)) or any(uses[c] == 1 and c.strip() not in parts for c in shared)

    return sum(map(is_listed, old))


def _columns(row: Json) -> set[str]:
    return {name.strip().casefold() for name in row} if isinstance(row, dict) else set()


def look_alikes(gone: Sequence[Seen], new: Sequence[Json], listed: Sequence[Json]) -> Iterator[Seen]:
    """The gone rows that may be among the new ones, with a field changed, added or renamed.

    A feed drops old rows as a matter of course, so being gone is not enough. The two must share half of their
    values, and one value that no other row has.
    """
    if not (gone and new):
        return
    uses = Counter(cell for row in listed for cell in _cells(row))
    by_cell = {cell: cells for cells in map(_cells, new) for cell in cells if uses[cell] == 1}
    uses = Counter(cell for item in gone for cell in _cells(item.value))
    for item in gone:
        old = _cells(item.value)
        alike = (by_cell[cell] for cell in old if uses[cell] == 1 and cell in by_cell)
        if any(2 * len(old & cells) >= min(len(old), len(cells)) for cells in alike):
            yield item


def _cells(row: Json) -> set[str]:
    return {as_text(cell) for cell in (row.values() if isinstance(row, dict) else [row]) if cell}
