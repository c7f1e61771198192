"""Finds runs by flow, status, date, origin and words, and adds up what they cost.

The index runs_listed covers these queries, so none of them reads a run's result.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from foldrun.journal.control import is_driven
from foldrun.journal.database import HIGHEST, marks
from foldrun.journal.run_labels import searchable
from foldrun.journal.store import UNFINISHED, Journal


class RunFilter(Struct, frozen=True, kw_only=True):
    """None lets every run through, and an empty sequence none."""

    flows: Sequence[str] | None = None
    origins: Sequence[str] | None = None
    status: str | None = None
    since: float | None = None
    until: float | None = None  # exclusive
    words: Sequence[str] = ()


class Totals(Struct):
    runs: int = 0
    cost_usd: float = 0.0  # of the calls whose price is known
    unpriced_runs: int = 0  # how many runs also made calls whose price is unknown
    by_status: dict[str, int] = {}


class FoundRun(Struct, frozen=True):
    number: int
    id: str
    origin: str
    subject: str


def flows_and_origins(journal: Journal) -> list[tuple[str, str]]:
    """Each pair that some run has."""
    return list(journal.db.rows("SELECT DISTINCT flow, origin FROM runs WHERE listed = 1"))


def latest_runs(journal: Journal) -> dict[str, str]:
    """By flow, the id of its newest run."""
    newest = "SELECT max(n) FROM runs WHERE listed = 1 GROUP BY flow"
    return dict(journal.db.rows(f"SELECT flow, id FROM runs WHERE n IN ({newest})"))


class RunSearch:
    def __init__(self, journal: Journal, wanted: RunFilter) -> None:
        self._db, self._wanted_status = journal.db, wanted.status
        self._status = _true_status(journal)
        self._where, self._values = _conditions(wanted)
        # The range of run numbers to search. `totals` narrows it to the matching runs, so that listing the
        # matches of a rare word does not scan the whole table again.
        self._first, self._last = 0, HIGHEST

    def totals(self) -> Totals:
        """`by_status` counts every status, so that a page can offer the others. The rest obeys the filter."""
        sql = (
            f"SELECT {self._status}, count(*), sum(cost), count(*) FILTER (WHERE unpriced > 0), "
            f"min(n), max(n) FROM runs WHERE {self._where} GROUP BY 1"
        )
        totals, numbers = Totals(), []
        for status, runs, cost, unpriced, *ends in self._db.rows(sql, *self._values):
            totals.by_status[status] = runs
            if self._wanted_status in (None, status):
                totals.runs += runs
                totals.cost_usd = round(totals.cost_usd + cost, 10)
                totals.unpriced_runs += unpriced
                numbers += ends
        self._first, self._last = min(numbers, default=0), max(numbers, default=0)
        return totals

    def older(self, than: int | None, limit: int) -> list[FoundRun]:
        """The runs just before that number, newest first."""
        return self._page(
            self._first, self._last if than is None else min(self._last, than - 1), "DESC", limit
        )

    def newer(self, than: int, limit: int) -> list[FoundRun]:
        """The runs just after that number, newest first."""
        return self._page(max(self._first, than + 1), self._last, "ASC", limit)[::-1]

    def by_period(self, starts: Sequence[float]) -> list[Totals]:
        """The totals from each of these times to the next. The last period has no end."""
        cases = " ".join(f"WHEN started_at >= {at!r} THEN {n}" for n, at in reversed(list(enumerate(starts))))
        sql = (
            f"SELECT CASE {cases} END, count(*), sum(cost), count(*) FILTER (WHERE unpriced > 0) "
            f"FROM runs WHERE {self._where} AND started_at >= ? GROUP BY 1"
        )
        found = {period: Totals(*rest) for period, *rest in self._db.rows(sql, *self._values, starts[0])}
        return [found.get(period, Totals()) for period in range(len(starts))]

    def _page(self, first: int, last: int, direction: str, limit: int) -> list[FoundRun]:
        where, values = self._where, self._values
        if self._wanted_status:
            where, values = f"{where} AND {self._status} = ?", [*values, self._wanted_status]
        order = f"ORDER BY n {direction}"
        numbers = f"SELECT n FROM runs WHERE {where} AND n BETWEEN ? AND ? {order} LIMIT ?"
        sql = f"SELECT n, id, origin, subject FROM runs WHERE n IN ({numbers}) {order}"
        return [FoundRun(*row) for row in self._db.rows(sql, *values, first, last, limit)]


def _true_status(journal: Journal) -> str:
    """SQL for a run's status. A killed process leaves `running` behind, and only its free lock tells."""
    sql = f"SELECT n, id FROM runs WHERE {UNFINISHED} AND status = 'running'"
    killed = [str(n) for n, run_id in list(journal.db.rows(sql)) if not is_driven(journal.folder, run_id)]
    if not killed:
        return "status"
    return f"CASE WHEN status = 'running' AND n IN ({', '.join(killed)}) THEN 'interrupted' ELSE status END"


def _conditions(wanted: RunFilter) -> tuple[str, list[object]]:
    """All but the status."""
    conditions, values = ["listed = 1"], list[object]()
    for column, allowed in (("flow", wanted.flows), ("origin", wanted.origins)):
        if allowed is not None:
            conditions.append(f"{column} IN ({marks(allowed) or 'NULL'})")
            values += allowed
    for condition, at in (("started_at >= ?", wanted.since), ("started_at < ?", wanted.until)):
        if at is not None:
            conditions.append(condition)
            values.append(at)
    for word in wanted.words:
        conditions.append("words LIKE ? ESCAPE '!'")
        values.append("%" + re.sub("[!%_]", r"!\g<0>", searchable(word)) + "%")
    return " AND ".join(conditions), values
