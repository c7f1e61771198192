"""A fan-out as a table: each item's fields, the fields of its replies, and how it ended."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import asdict, replace

from foldrun.console import ITEMS_PER_PAGE
from foldrun.console.words import step_in_words
from foldrun.journal.stored import encode
from foldrun.messages import Json
from foldrun.runs.formatting import counts_phrase
from foldrun.runs.status import StatusNode, last_rounds

MOST_COLUMNS = 40
# A column's source is a nested step's id, or one of these two for the item itself and its result. No step can
# have these ids.
_ITEM, _RESULT = "", "/"
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_Place = tuple[str, str | None]  # a source, and a field of its JSON or None for the whole of it


class TableQuery(Struct, frozen=True):
    """Which rows to show. `sort` is a column's id, after a minus sign for a descending order."""

    status: str = ""
    sort: str = ""
    start: int = 0

    def changed(self, **changes: str | int) -> str:
        """A query string. Another filter or order begins at the first row again."""
        fields = asdict(replace(self, start=0)) | changes
        return urlencode({name: value for name, value in fields.items() if value}, errors="replace")


class Column(Struct, frozen=True):
    id: str
    source: str  # "Item", "Result" or a step's name
    field: str


class ItemRow(Struct):
    node: StatusNode
    number: int
    cells: list[Json]
    reason: str


class TablePage(Struct):
    fan_out: StatusNode
    query: TableQuery
    columns: list[Column]
    hidden_columns: int
    counts: dict[str, int]  # how many of all the table's items have each status
    rows: list[ItemRow]
    total: int  # how many rows match the query


class ItemTable:
    """Give `items` for a table of only some of the fan-out's items."""

    def __init__(self, fan_out: StatusNode, items: Sequence[StatusNode] | None = None) -> None:
        self._fan_out, self._items = fan_out, fan_out.items if items is None else items
        self._counts = dict(Counter[str](item.status for item in self._items))
        # Any item may have a field that no other has, so all of them are looked at.
        fields: dict[str, dict[str | None, None]] = {_ITEM: {}}
        for item in self._items:
            for source, value in _values(item).items():
                fields.setdefault(source, {}).update(dict.fromkeys(_fields(value)))
        sources = sorted(fields, key=lambda source: source == _RESULT)
        self._places, self._hidden = _within_limit([[(s, field) for field in fields[s]] for s in sources])
        self._last_order: tuple[str, Sequence[StatusNode]] = "", self._items

    def page(self, query: TableQuery, size: int = ITEMS_PER_PAGE) -> TablePage:
        items = self._sorted(query.sort)
        if query.status:
            items = [item for item in items if item.status == query.status]
        start = query.start if query.start < len(items) else 0
        return self._page(replace(query, start=start), items[start : start + size], len(items))

    def sample(self, size: int) -> TablePage:
        """For a saved page, which cannot turn pages: failures are chosen first, and shown in order."""
        chosen = sorted(self._items, key=lambda item: item.status != "failed")[: max(size, 1)]
        return self._page(TableQuery(), sorted(chosen, key=_number), len(self._items))

    def _page(self, query: TableQuery, items: Sequence[StatusNode], total: int) -> TablePage:
        rows = []
        for item in items:
            values = _values(item)
            cells = [_cell(values, place) for place in self._places.values()]
            rows.append(ItemRow(item, _number(item), cells, _reason(item)))
        columns = [
            Column(id, {_ITEM: "Item", _RESULT: "Result"}.get(source) or step_in_words(source), field or "")
            for id, (source, field) in self._places.items()
        ]
        return TablePage(self._fan_out, query, columns, self._hidden, self._counts, rows, total)

    def _sorted(self, sort: str) -> Sequence[StatusNode]:
        """Empty cells come last either way, and equal ones stay in the items' order."""
        if not sort:
            return self._items
        if (order := self._last_order)[0] != sort:
            column = sort.removeprefix("-")
            ranked = [(_rank(self._value(item, column)), item) for item in self._items]
            filled = [(rank, item) for rank, item in ranked if rank]
            filled.sort(key=lambda pair: pair[0], reverse=sort != column)
            empty = [item for rank, item in ranked if not rank]
            order = self._last_order = sort, [item for _, item in filled] + empty
        return order[1]

    def _value(self, item: StatusNode, column: str) -> Json:
        match column:
            case "number":
                return _number(item)
            case "status":
                return item.label
            case "reason":
                return _reason(item)
            case "cost":
                return item.spend.cost
        return _cell(_values(item), self._places[column]) if column in self._places else None


def _within_limit(groups: list[list[_Place]]) -> tuple[dict[str, _Place], int]:
    """The columns by id, and how many were left out. The widest source gives way first."""
    total = sum(map(len, groups))
    width = MOST_COLUMNS
    while width > 1 and sum(len(group[:width]) for group in groups) > MOST_COLUMNS:
        width -= 1
    places = {encode(place): place for group in groups for place in group[:width]}
    return places, total - len(places)


def _number(item: StatusNode) -> int:
    return item.key.last.item or 0


def _values(item: StatusNode) -> dict[str, Json]:
    """The item and its replies, by source. A pipeline has a reply from each of its steps."""
    values = {_ITEM: item.record.item}
    if item.record.agent.startswith("each:") and not item.takeover:
        for step, (node, *picks) in last_rounds(item).items():
            values[step] = counts_phrase(node.counts) if node.items else _reply(node)
            values.update((pick.key.last.picked, _reply(pick)) for pick in picks)
    else:
        values[_RESULT] = _reply(item)
    return values


def _reply(node: StatusNode) -> Json:
    """A reply that failed its check is no result, so it is only on the step's own page."""
    record = _last_word(node).record
    if record.status == "failed":
        return None
    return record.result if record.data is None else record.data


def _last_word(node: StatusNode) -> StatusNode:
    return _last_word(node.takeover) if node.takeover and node.record.status == "failed" else node


def _fields(value: Json) -> list[str | None]:
    if isinstance(value, dict):
        return list(value)
    return [] if value is None else [None]


def _cell(values: dict[str, Json], place: _Place) -> Json:
    value, field = values.get(place[0]), place[1]
    if isinstance(value, dict):
        return None if field is None else value.get(field)
    return value if field is None else None


def _reason(item: StatusNode) -> str:
    """Why it failed or was skipped, or else what failed in it without stopping it."""
    steps = [node for node, *_ in last_rounds(item).values()] if item.steps else []
    if errors := [(step, _last_word(step).record.error) for step in steps if step.status == "failed"]:
        return "; ".join(f"{step_in_words(step.name)}: {error or 'it failed'}" for step, error in errors)
    record = _last_word(item).record
    if item.status == "completed":
        return record.error or ""
    return record.error or record.note or ""


def _rank(value: Json) -> tuple[int, int | float | str] | None:
    """Numbers come before text. A CSV file's numbers are text, and are sorted as numbers too."""
    if value is None or value == "":
        return None
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, str) and _NUMBER.fullmatch(value) and math.isfinite(number := float(value)):
        return 0, int(value) if value.isdecimal() and len(value) < 100 else number
    return 1, (value if isinstance(value, str) else encode(value)).casefold()
