"""Where a step's outward calls and decisions are remembered.

That is its lineage, unless it works on new items or comes after them. Then they outlast the run.
"""

from collections.abc import Iterator
from functools import cache, cached_property

from foldrun.engine.effects import EffectRequest, Effects, Found, ResultSource
from foldrun.engine.job import Job
from foldrun.journal import seen
from foldrun.journal.earlier_runs import EarlierRuns
from foldrun.journal.events import B, Decision
from foldrun.journal.keys import StepKey
from foldrun.journal.run_log import RunLog
from foldrun.journal.seen import Taking
from foldrun.journal.stored import RunSpec, digest
from foldrun.workspace.plan import BaseStep, Flow, FlowStep, new_steps


class Ledgers(ResultSource):
    """As a source, it gives the decisions of the earlier runs that took the same new items."""

    def __init__(self, log: RunLog, flow: Flow, spec: RunSpec) -> None:
        self._log, self._flow, self._spec = log, flow, spec
        self._earlier = cache(lambda run_ids: EarlierRuns(log.journal, log.number, run_ids))

    @cached_property
    def takes_new(self) -> bool:
        return any(new_steps(self._flow))

    def takings(self) -> list[Taking]:
        return seen.takings(self._log.journal.db, self._log.number) if self.takes_new else []

    def of(self, job: Job) -> list[str]:
        """The ledgers to look in. A new call goes into the first."""
        lineage = self._spec.lineage or self._log.id
        if not self.takes_new:
            return [lineage, *self._left_behind]
        if job.frame.ending:
            return [lineage]
        if any(taking.step.contains(job.key) for taking in self.takings()):
            return [seen.ledger(self._flow.name), lineage]
        return list(filter(None, [self.after(job), lineage]))

    def after(self, job: Job) -> str | None:
        """The ledger of a step that comes after new items were taken, and works on none of them alone."""
        takings = self.takings()
        before = _taken_before(takings, job)
        if not before or any(taking.step == job.key or taking.step.contains(job.key) for taking in takings):
            return None
        step = _step_at(self._flow, job.frame.fan_out or job.key)
        if step and step.each and step.each.over in ("items", "lines"):
            # This step's items are derived from the new items, and recur if a later run takes those and more.
            # So its ledger is named after the run that first took them, not after the exact set.
            return seen.ledger(self._flow.name, f"since {before[0].since}")
        return _of_set(self._flow, before)

    def of_other_sets(self, job: Job) -> Iterator[tuple[str, str]]:
        """Each failed or stopped run that took some of the same items, and its ledger for this step."""
        journal, own = self._log.journal, self.after(job)
        run_ids = {run_id for taking in self.takings() for run_id in taking.earlier} if own else ()
        for number, run_id in self._earlier(tuple(sorted(run_ids))).ids.items():
            ledger = _of_set(self._flow, _taken_before(seen.takings(journal.db, number), job))
            if ledger != own and journal.summary(run_id).status != "completed":
                yield run_id, ledger

    def answer(self, step: Effects, key: str, request: EffectRequest[B]) -> Found[B] | None:
        job = step.job
        if not self.takes_new or request.shape is not Decision or job.is_redone(self._spec.redo_from):
            return None
        run_ids = {
            run_id
            for taking in self.takings()
            if job.key == taking.step
            or taking.step.contains(job.key)
            or _is_before(taking.position, job.position)
            for run_id in taking.earlier
        }
        earlier = self._earlier(tuple(sorted(run_ids)))
        if run_ids and (found := request.reused(earlier)):
            if found.original:
                earlier.taken.add(found.original)
            return found
        return None

    @cached_property
    def _left_behind(self) -> list[str]:
        """In a rerun of a flow that has lost its `new`, the ledgers that its earlier runs wrote to."""
        journal, found = self._log.journal, []
        for number in self._earlier(tuple(self._spec.reuses)).ids:
            if takings := seen.takings(journal.db, number):
                found.append(seen.ledger(self._flow.name))
            if takings := [taking for taking in takings if taking.digest]:
                since = seen.ledger(self._flow.name, f"since {takings[0].since}")
                found += [since, _of_set(self._flow, takings)]
        return list(dict.fromkeys(found))


def _of_set(flow: Flow, takings: list[Taking]) -> str:
    return seen.ledger(flow.name, digest(" ".join(sorted({taking.digest for taking in takings}))))


def _taken_before(takings: list[Taking], job: Job) -> list[Taking]:
    """Those of earlier groups that found any item."""
    return [taking for taking in takings if taking.digest and _is_before(taking.position, job.position)]


def _is_before(first: str, second: str) -> bool:
    """Whether a position is in an earlier group. Steps of one group run side by side, so neither is first."""
    levels = zip(first.split("/"), second.split("/"), strict=False)
    one, other = next((pair for pair in levels if pair[0] != pair[1]), ("", ""))
    return one.partition(".")[0] < other.partition(".")[0]


def _step_at(flow: Flow, key: StepKey) -> BaseStep | None:
    found: BaseStep | None = None
    for part in key.parts:
        flow = found.flow if isinstance(found, FlowStep) else flow
        found = next((step for step in flow.steps if step.id == part.step), None)
    return found
