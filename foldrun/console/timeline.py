"""A run's steps as its pages show them: a tree, a time axis, and a table for each fan-out."""

import time
from functools import cached_property, lru_cache

from foldrun.console.item_table import ItemTable
from foldrun.journal.records import RunSummary
from foldrun.journal.store import Journal
from foldrun.journal.tally import Tally
from foldrun.runs.formatting import working_time
from foldrun.runs.read import FullRecord, record, summary
from foldrun.runs.status import StatusNode, StatusTree

WORTH_KEEPING = 1000  # steps; a shorter run's timeline is not cached
TALLIES_KEPT = 8
THINNEST_BAR = 0.8  # percent
MOST_TICKS = 4
_TICK_STEPS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600)
_UNITS = ((3600, "h"), (60, "m"), (0, "s"))


class Timeline:
    def __init__(self, run: FullRecord) -> None:
        self.run, self.tree = run, StatusTree(run)
        last = max((step.ended_at or step.started_at or 0 for step in run.steps), default=0)
        self._end = time.time() if run.status == "running" else max(last, run.ended_at or 0)
        self._length = max(self._offset(self._end), 0.001)
        self._tables: dict[str, ItemTable] = {}

    def table(self, fan_out: StatusNode) -> ItemTable:
        if fan_out.key not in self._tables:
            self._tables[fan_out.key] = ItemTable(fan_out)
        return self._tables[fan_out.key]

    @cached_property
    def failed_items(self) -> int:
        return self.tree.top.failed_items()

    def path_to(self, node: StatusNode) -> list[StatusNode]:
        """The steps that it lies in, outermost first."""
        key = node.key.taken_over or node.key.item_of or node.key.caller
        return [*self.path_to(self.tree.nodes[key]), self.tree.nodes[key]] if key else []

    def bar(self, node: StatusNode) -> tuple[float, float]:
        """The left edge and width of a step's bar, in percent of the run's length."""
        end = self._end if node.status == "running" else node.ended_at
        if not (node.started_at and end):
            return 0, 0
        left, right = self._percent(node.started_at), self._percent(end)
        width = min(max(right - left, THINNEST_BAR), 100)
        return round(max(min(left, 100 - width), 0), 2), round(width, 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Round times for the axis, each with its place in percent."""
        steps = (*_TICK_STEPS, 3600 * int(self._length / 3600 / MOST_TICKS + 1))
        step = next(step for step in steps if self._length / step <= MOST_TICKS)
        size, unit = next((size or 1, unit) for size, unit in _UNITS if step >= size)
        places = {number * step: 100 * number * step / self._length for number in range(MOST_TICKS)}
        # A label starts at its tick, so one near the end would not fit.
        return [(round(place, 2), f"{at / size:g}{unit}") for at, place in places.items() if place <= 85]

    def pause_marks(self) -> list[float]:
        """The axis leaves the run's pauses out, and marks where each was."""
        return sorted({round(min(self._percent(pause.started_at), 100), 1) for pause in self.run.pauses})

    def _percent(self, at: float) -> float:
        return 100 * self._offset(at) / self._length

    def _offset(self, at: float) -> float:
        return working_time(self.run.started_at, at, self.run.pauses)


def overview(journal: Journal, run_id: str) -> Timeline:
    """For a page that counts a fan-out's items. It holds every item that waits, but not all the others."""
    return Timeline(record(journal, run_id, _tally(run_id, journal.number(run_id), journal.fence(run_id))))


@lru_cache(TALLIES_KEPT)
def _tally(run_id: str, number: int, fence: int) -> Tally:
    """The fence changes with each resume, which may do a completed item again."""
    return Tally(number)


class LastTimeline:
    """Keeps the last long timeline, so that sorting or turning its tables does not read the run again."""

    def __init__(self) -> None:
        self._kept: tuple[RunSummary, Timeline, float] | None = None

    def of(self, journal: Journal, run_id: str) -> Timeline:
        now, began = summary(journal, run_id), time.monotonic()
        if kept := self._kept:
            then, timeline, expires = kept
            if now.status != "running" and now == then:
                return timeline
            # A running run's steps change all the time, so its cached timeline is reused only for as long as
            # it took to build.
            if now.id == then.id and now.status == then.status == "running" and began < expires:
                return timeline
        timeline = Timeline(record(journal, run_id))
        if len(timeline.run.steps) >= WORTH_KEEPING:
            self._kept = now, timeline, 2 * time.monotonic() - began
        return timeline
