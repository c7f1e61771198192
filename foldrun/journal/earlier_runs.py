"""What earlier runs recorded, found by the digest of the request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Generic, NamedTuple, TypeAlias

from msgspec import Struct

from foldrun.journal.database import HIGHEST, Row, marks
from foldrun.journal.events import B, Items, Returned
from foldrun.journal.items import levels_of
from foldrun.journal.keys import StepKey
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.journal.stored import StepState, decode

# The most rows of other items that one look-up reads. Many items can make the same request, such as asking a
# judge about the same reply, and reading them all would be slow.
MOST_OF_OTHER_ITEMS = 100
_SELECT = (
    "SELECT events.run, runs.id, seq, step, events.key, data, request, coalesce(original, seq), at, "
    "steps.status FROM events JOIN runs ON runs.n = events.run "
    "LEFT JOIN steps ON steps.run = events.run AND steps.key = events.step WHERE "
)
# "skipped" counts as completed: a skipped step has results only if it ran and then met its `skip-if`.
_COMPLETED = ("completed", "skipped")
# A tool, script or check ran between its result and the step's event before that. A coding CLI ran from each
# of its own events to the next.
_COMMAND_SPANS = (
    "SELECT began, at FROM (SELECT kind, at, lag(at) OVER step AS began, lag(kind) OVER step AS earlier "
    "FROM events WHERE run = ? WINDOW step AS (PARTITION BY step ORDER BY seq)) AS pairs "
    "WHERE began IS NOT NULL AND (kind IN ('result', 'script', 'check') OR earlier IN ('session', 'doing'))"
)
Spans: TypeAlias = list[tuple[float, float]]  # Unix times, in order and with no overlap


class _Row(NamedTuple):
    run: int
    run_id: str
    seq: int
    step: str
    key: str
    data: str
    entry: str
    original: int
    at: float
    status: str | None


class Recorded(Struct, Generic[B], frozen=True):
    value: B
    run: int
    run_id: str
    step: StepKey
    key: str
    original: int  # the event that first recorded this result; reruns record copies of it
    at: float
    # True if its step or the step's `on-fail` agent completed, or if the step was halted before it could
    # check the result.
    completed: bool


def index_entry(digest: str, item_id: str) -> str:
    return f"{digest} {item_id}"


class EarlierRuns:
    """A result is taken once in a run, since equal requests are meant to be separate samples."""

    def __init__(self, journal: Journal, run: int, run_ids: Sequence[str]) -> None:
        """`run_ids` are the runs of a rerun's lineage, in the order of preference."""
        self.journal, self._run = journal, run
        self.ids: dict[int, str] = {}  # run ids, by run number
        for run_id in run_ids:
            try:
                self.ids[journal.number(run_id)] = run_id
            except NoSuchRun:
                continue  # it has been pruned
        self._rank = {number: rank for rank, number in enumerate(self.ids)}
        # Look-ups start at the lineage's first event. With `reuse:`, every older run of the flow has a copy
        # of the same reply, and reading those would be wasted work.
        first = "SELECT min(seq) FROM events WHERE run = ?"
        self._since = min(filter(None, (journal.db.value(first, number) for number in self.ids)), default=0)
        self.taken: set[int] = set()
        self.text = cache(journal.text)
        self._item_ids = cache(self._read_item_ids)
        self._writes: dict[str, FileWrites] = {}

    def find(
        self, digest: str, shape: type[B], step: StepKey, item_id: str, *, any_item: bool = True
    ) -> Iterator[Recorded[B]]:
        """The lineage's results not yet taken: this item's, then those of items that this run lacks."""
        own = index_entry(digest, item_id)
        yield from self._of_lineage(shape, step, self._rows("request = ? AND seq >= ?", own, self._since))
        if any_item:
            # An index entry is "<digest> <item id>" and "!" sorts just after a space, so this range covers
            # every item with this digest.
            sql = f"request >= ? AND request < ? AND request != ? AND seq >= ? LIMIT {MOST_OF_OTHER_ITEMS}"
            rows = self._rows(sql, f"{digest} ", f"{digest}!", own, self._since)
            rows = [row for row in rows if row.run == self._run or self._is_gone(row.entry, step)]
            yield from self._of_lineage(shape, step, rows)

    def latest(self, digest: str, shape: type[B], step: StepKey, item_id: str) -> Recorded[B] | None:
        """This item's result in the last real run that saw its step through, unless the work failed there.

        Older runs are not asked, so a result that failed a check or was paid for afresh never comes back,
        and the look-up costs the same however many runs there have been. If the very last run was halted
        before it could judge the result, that result is given, since it has been paid for.
        """
        is_last = True
        for run, group in groupby(self._newest_first(index_entry(digest, item_id)), lambda row: row.run):
            rows = list(group)
            if run == self._run:
                self.taken.update(row.original for row in rows)
                continue
            if ended := [row for row in rows if not self._was_cut_off(row)]:
                found = self._not_taken(shape, step, ended)
                return next((each for each in found if each.completed and self._flow_passed(each)), None)
            halted = [row for row in rows if is_last and self._was_halted(row)]
            if unjudged := next(self._not_taken(shape, step, halted), None):
                return unjudged
            is_last = False
        return None

    def _rows(self, clauses: str, *values: object) -> list[_Row]:
        return list(map(_Row._make, self.journal.db.rows(_SELECT + clauses, *values)))

    def _newest_first(self, entry: str) -> Iterator[_Row]:
        """In growing pages, since the first rows usually decide."""
        sql = "request = ? AND seq < ? AND (test = 0 OR n = ?) ORDER BY seq DESC LIMIT ?"
        before, size = HIGHEST, 2
        while True:
            yield from (page := self._rows(sql, entry, before, self._run, size))
            if len(page) < size:
                return
            before, size = page[-1].seq, size * 4

    def _was_cut_off(self, row: _Row) -> bool:
        """Whether its step is unfinished, or failed for a reason that says nothing about the result."""
        step = self.journal.step(row.run, row.step) if row.status == "failed" else None
        return step.state.cause not in ("work", "check") if step else row.status not in _COMPLETED

    def _was_halted(self, row: _Row) -> bool:
        """Whether a stop, a crash or a budget ended its step's first attempt.

        A copy in a step that failed otherwise does not count, so that a result which causes the failure
        cannot do so for ever.
        """
        step = self.journal.step(row.run, row.step)
        if step is None or step.record.attempts > 1 or not self._was_cut_off(row):
            return False
        kind = step.state.kind
        return row.status != "failed" or kind == "budget" or (kind is None and row.original == row.seq)

    def _flow_passed(self, found: Recorded[B]) -> bool:
        """A nested flow's steps complete before the checks under the calling step judge their work."""
        key, callers = found.step, []
        if key.startswith("each:") and key.count("/") == 1:
            return True  # its caller is a pipeline, which has no checks of its own
        while "/" in key:
            callers.append(str(key := key.caller))
        sql = f"SELECT state FROM steps WHERE run = ? AND key IN ({marks(callers)}) AND status = 'failed'"
        states = self.journal.db.rows(sql, found.run, *callers) if callers else ()
        return not any(decode(state, StepState).cause in ("work", "check") for (state,) in states)

    def _of_lineage(self, shape: type[B], step: StepKey, rows: list[_Row]) -> Iterator[Recorded[B]]:
        self.taken.update(row.original for row in rows if row.run == self._run)
        return self._not_taken(shape, step, [row for row in rows if row.run in self._rank])

    def _not_taken(self, shape: type[B], step: StepKey, rows: list[_Row]) -> Iterator[Recorded[B]]:
        if len(rows) > 1:
            own, rank = step.without_items, self._rank.get
            rows.sort(key=lambda row: (rank(row.run, 0), StepKey(row.step).without_items != own, row.seq))
        for row in rows:
            if row.original not in self.taken:
                key, statuses = StepKey(row.step), [row.status]
                if row.status == "failed":
                    statuses += (other.record.status for other in self.journal.instance(row.run, key))
                completed = any(status in _COMPLETED for status in statuses) or (
                    # If a later run has copied the result, that run's status decides instead.
                    self._was_halted(row)
                    and not any(other.original == row.original and other.seq > row.seq for other in rows)
                )
                value = decode(row.data, shape)
                yield Recorded(value, row.run, row.run_id, key, row.key, row.original, row.at, completed)

    def _is_gone(self, entry: str, step: StepKey) -> bool:
        """Whether this run's list lacks the item that the index entry was made for."""
        levels = levels_of(entry.partition(" ")[2])
        return not (levels and step.fan_out and levels[0] in self._item_ids(step.fan_out))

    def _read_item_ids(self, fan_out: str) -> frozenset[str]:
        items = self.journal.last_event(self._run, fan_out, Items)
        return frozenset(items.ids() if items else ())

    def spans_of_commands(self) -> Spans:
        """When the earlier runs' tools, scripts, checks and coding CLIs were running."""
        return _merged(row for run in self.ids for row in self.journal.db.rows(_COMMAND_SPANS, run))

    def writes(self, digest: str, version: str) -> "FileWrites":
        """They are read again if the file's `version` is unknown, since another worker may have made it."""
        writes = self._writes.setdefault(digest, FileWrites())
        if version not in writes.versions and version != writes.read_at:
            writes.read_at = version
            for row in self._rows("request = ? AND seq >= ?", index_entry(digest, ""), self._since):
                if row.run in self._rank or row.run == self._run:
                    writes.calls[row.run, row.step, row.key] = returned = decode(row.data, Returned)
                    writes.add(returned)
                    if returned.file and row.run != self._run:
                        writes.written_by[returned.file.after].add(row.run)
        return writes

    def add_write(self, digest: str, returned: Returned) -> None:
        """One of this run's own, which may not be on disk yet."""
        if writes := self._writes.get(digest):
            writes.add(returned)


def _merged(spans: Iterable[Row]) -> Spans:
    merged: Spans = []
    for began, ended in sorted(spans):
        if merged and began <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(ended, merged[-1][1])
        else:
            merged.append((began, ended))
    return merged


class FileWrites:
    """The `Write` and `Edit` calls that changed one file, in a run and its reruns."""

    def __init__(self) -> None:
        self.calls: dict[tuple[int, str, str], Returned] = {}  # by run, step and key
        self.versions: set[str] = set()  # every version of the file from before or after one of these calls
        self.written_by: defaultdict[str, set[int]] = defaultdict(set)  # the earlier runs, by version
        self.is_rewound = False  # this run has replaced the version that another rerun left
        self.read_at: str | None = None
        self._edited_from: defaultdict[str, set[str]] = defaultdict(set)
        self._built_on: tuple[str | None, set[str]] = (None, set())

    def add(self, returned: Returned) -> None:
        if use := returned.file:
            self.versions.update((use.before, use.after))
            if returned.tool == "Edit" and use.before not in self._edited_from[use.after]:
                self._edited_from[use.after].add(use.before)
                self._built_on = (None, set())

    def built_on(self, version: str) -> set[str]:
        """That version, and all that edits alone have turned into it."""
        if self._built_on[0] != version:
            found, pending = {version}, [version]
            while pending:
                pending += (earlier := self._edited_from[pending.pop()] - found)
                found |= earlier
            self._built_on = (version, found)
        return self._built_on[1]
