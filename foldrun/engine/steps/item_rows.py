"""A fan-out's results as a table: one row for each item, read back from the journal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, groupby

from msgspec import Struct
from msgspec.structs import replace

from foldrun.journal.events import RowSource
from foldrun.journal.keys import Part, StepKey
from foldrun.journal.records import StepRecord, StepStatus
from foldrun.journal.run_log import RunLog
from foldrun.journal.stored import StepRow, encode
from foldrun.messages import Json
from foldrun.workspace.plan import BaseStep, FlowStep, Group

_ITEM = "item"
_OWN = ""  # used in place of a step id for the item's own reply, as opposed to a nested step's
LAST_COLUMNS = ("result", "status", "error")
MOST_HELD_BYTES = 8 * 2**20
_BYTES_AN_ITEM = 2000  # roughly what an item's record takes in memory, apart from its cells
_Cell = tuple[str, str | None]  # a source's name and a field of its JSON, or None for its whole reply


def row_sources(step: BaseStep, last_group: int | None = None) -> tuple[RowSource, ...]:
    """The replies that go into a row. A pipeline's row may end at one of its groups."""
    own = RowSource(_OWN, 0, step.name.rpartition(":")[2], is_result=True)
    if not isinstance(step, FlowStep) or step.json:
        return (own,)
    if not step.is_pipeline:
        sources = _sources_in(
            [replace(g, steps=tuple(s for s in g.steps if s.json)) for g in step.flow.groups]
        )
        return (*sources, own)
    return _sources_in(
        [group for group in step.flow.groups if last_group is None or group.number <= last_group]
    )


def _sources_in(groups: Sequence[Group]) -> tuple[RowSource, ...]:
    sources: list[RowSource] = []
    last_text = None
    short = _short_names([step.id for group in groups for step in group.steps])
    for group in groups:
        cases = "/".join(short[step.id] for step in group.steps if step.case or step.otherwise)
        names = {step.id: cases if step.case or step.otherwise else short[step.id] for step in group.steps}
        sources += [RowSource(step, group.number, name) for step, name in names.items()]
        # A critic's reply is only a verdict, so the row's result is the earlier reply that it reviewed.
        work = [
            s
            for s in group.steps
            if not (s.loop and s.loop.until and s.loop.back_to != s.group and last_text)
        ]
        if texts := {names[step.id] for step in work if not step.json}:
            last_text = texts
    only = next(iter(last_text)) if last_text and len(last_text) == 1 else None
    return tuple(replace(source, is_result=source.name == only) for source in sources)


def _short_names(ids: Sequence[str]) -> dict[str, str]:
    """A step's id without `tool:` or `flow:`, unless another step would then have the same name."""
    uses = Counter(step.rpartition(":")[2] for step in ids)
    return {step: short if uses[short := step.rpartition(":")[2]] == 1 else step for step in ids}


class _Item(Struct):
    record: StepRecord
    cells: dict[_Cell, Json]
    status: StepStatus
    error: str | None


class ItemRows:
    """A fan-out's rows. A large table is not held: it is read for its columns, then again for its values."""

    def __init__(self, log: RunLog, fan_out: StepKey, sources: Sequence[RowSource]) -> None:
        self._log, self._fan_out, self._depth = log, fan_out, len(fan_out.parts) - 1
        self._sources = {source.step: source for source in sources}
        self._last_group = sources[-1].group
        self._held: list[_Item] | None = None
        self._names = self._name_columns(sources)
        self.columns = list(dict.fromkeys([*self._names.values(), "status", "error"]))

    def __iter__(self) -> Iterator[dict[str, Json]]:
        return map(self._row, self._held or self._items())

    def records(self) -> Iterator[StepRecord]:
        """Each item's record, with its row as the reply."""
        for item in self._held or self._items():
            row = self._row(item)
            yield replace(item.record, status=item.status, error=item.error, result=encode(row), data=row)

    def _row(self, item: _Item) -> dict[str, Json]:
        row: dict[str, Json] = dict.fromkeys(self.columns)
        row.update((self._names[cell], value) for cell, value in item.cells.items())
        return row | {"status": item.status, "error": item.error}

    def _name_columns(self, sources: Sequence[RowSource]) -> dict[_Cell, str]:
        """Names the columns.

        If sources share a field name, the first keeps it and the others get `source.name`.
        """
        seen: dict[_Cell, None] = {}
        for item in self._items_held_if_small():
            seen.update(dict.fromkeys(item.cells))
        order = {source.name: place for place, source in enumerate(sources, 1)} | {_OWN: 0}
        whole = [cell for cell in seen if cell[1] is None]
        result = next((c for s in reversed(sources) for c in whole if s.is_result and c[0] == s.name), None)
        replies = [cell for cell in whole if cell[0] != _OWN]
        if len(replies) == 1 and not any(source.is_result for source in sources):
            result = replies[0]
        taken, names = {"", *LAST_COLUMNS}, {}
        for cell in sorted(seen, key=lambda cell: (cell == result, order.get(cell[0], len(order)))):
            source, field = cell
            whole_name = "result" if source else _ITEM
            name = whole_name if field is None else field
            if cell != result:
                name = next(n for n in _spellings(source, name) if n.strip().casefold() not in taken)
            taken.add(name.strip().casefold())
            names[cell] = name
        return names

    def _items_held_if_small(self) -> Iterator[_Item]:
        held, size = [], 0
        for item in self._items():
            if size <= MOST_HELD_BYTES:
                held.append(item)
                size += _BYTES_AN_ITEM + len(encode(list(item.cells.values())))
            yield item
        self._held = held if size <= MOST_HELD_BYTES else None

    def _items(self) -> Iterator[_Item]:
        rows = self._log.journal.within_items(self._log.number, self._fan_out)
        placed = ((StepKey(row.record.key).parts[self._depth :], row) for row in rows)
        kept = (
            pair
            for pair in placed
            if len(pair[0]) <= 2 and not (pair[1].state.replaced or pair[0][0].is_pick)
        )
        for _, of_item in groupby(kept, key=lambda pair: pair[0][0].item):
            yield self._item(list(of_item))

    def _item(self, rows: list[tuple[tuple[Part, ...], StepRow]]) -> _Item:
        own = next(row for parts, row in reversed(rows) if len(parts) == 1)
        inner = self._by_step(
            (parts[1], row)
            for parts, row in rows
            if len(parts) == 2 and parts[0].attempt == own.record.attempts and not parts[0].is_takeover
        )
        record = own.record
        cells = _cells(_OWN, record.item)
        for step, found in inner.items():
            replies = [_reply(row.record) for row in found if row.record.status == "completed"]
            if replies:
                name = self._sources[step].name if step in self._sources else step
                cells |= _cells(name, replies if found[0].fan_out else replies[0])
        if _OWN not in self._sources:
            return _Item(
                record, cells, *self._status(own, [row for found in inner.values() for row in found])
            )
        is_repeated = record.data is not None and any(
            row.record.data == record.data for row, *_ in inner.values()
        )
        if record.result and record.status != "failed" and not is_repeated:
            cells |= _cells(self._sources[_OWN].name, _reply(record))
        return _Item(record, cells, record.status, _why(record))

    def _by_step(self, rows: Iterable[tuple[Part, StepRow]]) -> dict[str, list[StepRow]]:
        """Each step's last round, or else a row for each of its items. A delegate counts as a step."""
        steps: dict[str, list[StepRow]] = {}
        picks: dict[str, list[str]] = {}
        for part, row in rows:
            if part.is_pick and row.record.group <= self._last_group:
                picks.setdefault(part.step, []).append(name := part.picked)
                steps[name] = [row]
            elif not part.is_pick and part.step in self._sources:
                for name in picks.pop(part.step, ()):  # the step ran again, so its earlier picks are obsolete
                    steps.pop(name, None)
                steps[part.step] = [*(steps.get(part.step, ()) if (part.item or 0) > 1 else ()), row]
        return steps

    def _status(self, own: StepRow, inner: list[StepRow]) -> tuple[StepStatus, str | None]:
        """The item's status and error, as of the last group that the row covers."""
        last = [row for row in inner if row.record.group == self._last_group]
        errors = "; ".join(f"{row.record.agent}: {row.record.error}" for row in inner if row.record.error)
        statuses = {
            "skipped" if row.state.skips or row.state.cause == "rejected" else row.record.status
            for row in last
        }
        if "failed" in statuses or ("completed" not in statuses and own.record.status == "failed"):
            return "failed", errors or own.record.error
        if "completed" in statuses:
            return "completed", errors or None
        return "skipped", errors or _why(own.record)


def _spellings(source: str, name: str) -> Iterator[str]:
    """What a column may be called, best first."""
    longer = ".".join(filter(None, [source or _ITEM, name.strip()]))
    return chain([name, longer], (f"{longer} {number}" for number in count(2)))


def _reply(record: StepRecord) -> Json:
    return record.result if record.data is None else record.data


def _cells(source: str, value: Json) -> dict[_Cell, Json]:
    if isinstance(value, dict):
        return {(source, name): field for name, field in value.items()}
    return {(source, None): value}


def _why(record: StepRecord) -> str | None:
    """The text for the `error` column. For an item that was rejected or never started, that is its note."""
    return record.error or (record.note if record.status == "skipped" and record.result is None else None)
