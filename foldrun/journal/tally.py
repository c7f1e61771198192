"""A run's steps with the finished items that went alike merged, for a view that only counts items."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from threading import Lock

from msgspec import Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from foldrun.journal.database import Row
from foldrun.journal.events import Items
from foldrun.journal.keys import StepKey, outermost_item
from foldrun.journal.records import StepRecord, Tokens
from foldrun.journal.store import Journal
from foldrun.journal.stored import StepRow, StepState, decode

_STATUSES = "SELECT key, status FROM steps WHERE run = ?"
_ROWS = "SELECT key, status, record, position, fan_out FROM steps WHERE run = ?"


class _Figures(Struct, gc=False):
    """What is added up of a record. It is far quicker to read than the whole."""

    attempts: int
    tokens: Tokens
    cost_usd: float | None
    started_at: float | None = None
    ended_at: float | None = None


_figures = Decoder(_Figures)


class Tally:
    """Reads each completed or skipped item once, so an update reads only the statuses and what is new."""

    def __init__(self, run: int) -> None:
        self._run, self._lock = run, Lock()
        self._statuses: dict[str, str] = {}  # of every row that has been merged
        # For each group of similar items: the rows that represent them, and the number of items.
        self._merged: dict[Hashable, tuple[list[StepRow], int]] = {}
        self._sizes: dict[str, int] = {}  # the number of items in each fan-out

    def read(self, journal: Journal, *, is_over: bool) -> tuple[list[StepRow], dict[str, int]]:
        """The rows in flow order, and by key how many steps a row stands for. Its figures are their sum."""
        with self._lock:
            statuses = dict[str, str](journal.db.rows(_STATUSES, self._run))
            if not self._statuses.items() <= statuses.items():
                self._statuses, self._merged = {}, {}
            rows = [_step_row(row) for row in self._merge(self._unmerged(journal, statuses), statuses)]
            rows += (row for like, _ in self._merged.values() for row in like)
            weights = {row.record.key: count for like, count in self._merged.values() for row in like}
            if not is_over:
                for row, count in list(self._not_started(journal, rows, statuses, weights)):
                    rows.append(row)
                    weights[row.record.key] = count
        return sorted(rows, key=lambda row: row.position), weights

    def _unmerged(self, journal: Journal, statuses: dict[str, str]) -> Iterator[Row]:
        if not self._statuses:
            return (row for row in journal.db.rows(_ROWS, self._run) if row[0] in statuses)
        keys = [key for key in statuses if key not in self._statuses]
        return journal.db.rows_with_keys(_ROWS + " AND key IN ({})", self._run, keys)

    def _merge(self, rows: Iterable[Row], statuses: dict[str, str]) -> list[Row]:
        """Returns the rows that stay as they are.

        `statuses` was read first and in one query, so an item that it calls finished has all its rows here.
        """
        left, items = [], defaultdict[str, list[Row]](list)
        for row in rows:
            item = outermost_item(row[0])
            if item and statuses.get(item) in ("completed", "skipped") and item not in self._statuses:
                items[item].append(row)
            else:
                left.append(row)
        alike = defaultdict[Hashable, list[tuple[list[Row], list[_Figures]]]](list)
        for item, own in items.items():
            own.sort()
            figures = [_figures.decode(row[2]) for row in own]
            shape = [(row[0][len(item) :], row[1], f.attempts) for row, f in zip(own, figures, strict=True)]
            alike[own[0][4], *shape].append((own, figures))
        for key, group in alike.items():
            more = [figures for _, figures in group]
            if key in self._merged:
                like, count = self._merged[key]
            # The first item's rows represent the group. They already include its figures, so it is not added
            # again.
            else:
                like, count, more = [_step_row(row) for row in group[0][0]], 1, more[1:]
            like = [
                _with_figures(row, [figures[index] for figures in more]) for index, row in enumerate(like)
            ]
            self._merged[key] = like, count + len(more)
            self._statuses.update((row[0], row[1]) for own, _ in group for row in own)
        return left

    def _not_started(
        self, journal: Journal, rows: list[StepRow], started: dict[str, str], weights: dict[str, int]
    ) -> Iterator[tuple[StepRow, int]]:
        """One row for all the items of a fan-out that have none yet."""
        for key, row in {row.fan_out: row for row in rows if row.fan_out}.items():
            if key not in self._sizes:
                items = journal.last_event(self._run, key, Items)
                self._sizes[key] = len(items.values) if items else 0
            fan_out, like = StepKey(key), row.record
            prefix = fan_out.item_prefix
            if missing := [n for n in range(1, self._sizes[key] + 1) if f"{prefix}{n}" not in started]:
                first = str(fan_out.for_item(missing[0]))
                blank = StepRecord(key=first, agent=like.agent, group=like.group, status="pending")
                position = f"{row.position.rpartition('.')[0]}.{missing[0]:07}"
                copies = weights.get(like.key, 1) if outermost_item(key) else 1
                yield StepRow(blank, StepState(), position, key), len(missing) * copies


def _step_row(row: Row) -> StepRow:
    return StepRow(decode(row[2], StepRecord), StepState(), row[3], row[4])


def _with_figures(row: StepRow, more: Sequence[_Figures]) -> StepRow:
    """A copy with the figures added, since another thread may be showing the row."""
    every: list[StepRecord | _Figures] = [row.record, *more]
    tokens = [each.tokens for each in every]
    costs = [each.cost_usd for each in every]
    record = replace(
        row.record,
        tokens=Tokens(
            sum(t.input for t in tokens), sum(t.output for t in tokens), sum(t.cached for t in tokens)
        ),
        cost_usd=None if None in costs else sum(filter(None, costs)),
        started_at=min(filter(None, (each.started_at for each in every)), default=None),
        ended_at=max(filter(None, (each.ended_at for each in every)), default=None),
    )
    return replace(row, record=record)
