"""A run's steps against its clock, with each fan-out folded into one row."""

import time
from collections import Counter

from msgspec import Struct

from foldrun.journal.records import RunRecord, StepRecord, Tokens
from foldrun.pages.drawing import overall, place_of
from foldrun.runs.figures import total_spend

PAGE = 100
THINNEST_BAR = 0.8


class Row(Struct):
    step: StepRecord  # for a fold, the sum of its members
    left: float  # both in percent of the run's length
    width: float
    members: list[StepRecord] = []
    tally: dict[str, int] = {}

    @property
    def depth(self) -> int:
        return self.step.key.count("/")

    @property
    def name(self) -> str:
        return self.step.key.rpartition("/")[2]

    @property
    def place(self) -> str:
        return place_of(self.step.key)


class Page(Struct):
    fold: Row
    status: str  # the filter, if any
    rows: list[Row]
    start: int
    total: int


class Timeline:
    def __init__(self, run: RunRecord) -> None:
        self._start = run.started_at
        last = max((step.ended_at or step.started_at or 0 for step in run.steps), default=0)
        self._end = time.time() if run.status == "running" else max(last, run.ended_at or 0)
        folds: dict[tuple[str, bool], list[StepRecord]] = {}
        for step in run.steps:
            key, mark, _ = step.key.partition("#")
            folds.setdefault((key, bool(mark)), []).append(step)
        self.rows = [
            self._fold(key, steps) if is_fold else self._row(steps[0])
            for (key, is_fold), steps in folds.items()
        ]

    def page(self, fold: Row, start: int = 0, status: str = "") -> Page:
        members = [step for step in fold.members if status in ("", step.status)]
        start = start if start < len(members) else 0
        rows = [self._row(step) for step in members[start : start + PAGE]]
        return Page(fold, status, rows, start, len(members))

    def sample(self, fold: Row) -> Page:
        """One page for a reader who cannot ask for another, so failures come first."""
        members = sorted(fold.members, key=lambda step: step.status != "failed")
        return Page(fold, "", [self._row(step) for step in members[:PAGE]], 0, len(members))

    def _row(self, step: StepRecord) -> Row:
        end = self._end if step.status == "running" else step.ended_at
        if not (step.started_at and end):
            return Row(step, 0, 0)
        scale = 100 / max(self._end - self._start, 0.001)
        width = min(max((end - step.started_at) * scale, THINNEST_BAR), 100)
        left = max(min((step.started_at - self._start) * scale, 100 - width), 0)
        return Row(step, round(left, 2), round(width, 2))

    def _fold(self, key: str, members: list[StepRecord]) -> Row:
        tally: Counter[str] = Counter(step.status for step in members)
        spend = total_spend(members)
        whole = StepRecord(
            key=key,
            agent=members[0].agent,
            group=members[0].group,
            status=overall(tally),
            tokens=Tokens(spend.input, spend.output),
            cost_usd=spend.cost,
            started_at=min((step.started_at for step in members if step.started_at), default=None),
            ended_at=max((step.ended_at for step in members if step.ended_at), default=None),
        )
        row = self._row(whole)
        return Row(whole, row.left, row.width, members, dict(tally))
