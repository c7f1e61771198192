"""Decides which calls go in a batch, and queues them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from foldrun.catalog.providers import BATCH_PRICE
from foldrun.engine.batches.spool import QueuedCall, Spool
from foldrun.engine.budget import CostRange
from foldrun.engine.job import PENDING, Failed, Job
from foldrun.engine.models import Candidate
from foldrun.journal import batches as stored
from foldrun.journal.batches import BatchedCall
from foldrun.journal.control import is_driven
from foldrun.journal.events import Answered, Unanswered
from foldrun.journal.keys import StepKey
from foldrun.journal.queries import unfinished_runs
from foldrun.journal.run_log import StepLog
from foldrun.messages import ModelRequest
from foldrun.providers.errors import Fault, FaultKind
from foldrun.workspace.plan import wants_batch

if TYPE_CHECKING:
    from foldrun.engine.run import ActiveStep, Run

MOST_SENDS = 3  # the most times that a call is sent if it keeps expiring or meeting a server error


class Batches:
    """One run's batches, and the calls that this walk has queued for the next."""

    def __init__(self, run: "Run") -> None:
        self.run, log = run, run.log
        self.fence = log.journal.fence(log.id)
        self.state = stored.state_of(log.journal, log.number)
        if run.retries_failures:
            self.state.retried_at = self.fence
            self.save()
        self.spool = Spool(log.journal.folder)
        # True if queued calls could not be sent. The flow is then walked again, so that their steps get the
        # reason.
        self.walks_again = False
        self.notes: list[str] = []  # shown in the next closing summary only, and not after a resume
        self._steps_sent: set[str] = set()
        self._first_calls: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def save(self) -> None:
        self.run.log.queue(stored.save_state(self.run.log.number, self.state))

    def note_other_runs(self) -> None:
        """A job that only ever calls `run`, as from cron, would buy batches and never collect one."""
        journal = self.run.log.journal
        for other in unfinished_runs(journal, self.run.plan.flow.name):
            if stored.state_of(journal, other.number).open and not is_driven(journal.folder, other.id):
                self.notes.append(f"an earlier run still waits for its batch: `foldrun resume {other.id}`")

    def read_open_calls(self) -> None:
        log = self.run.log
        for batch in self.state.open:
            self._steps_sent.update(call.step for call in stored.calls_of(log.journal, log.number, batch))

    def holds(self, step: StepKey) -> bool:
        """Whether a call of the step is with a provider. Its conversation must not change meanwhile."""
        return step in self._steps_sent

    def reserved(self, scope: str) -> float:
        return sum(batch.reserved.get(scope, 0) for batch in self.state.open)

    def withdraw(self, fan_out: StepKey) -> bool:
        """Drops the queued calls of a fan-out that has failed. True if it then has no batch to wait for."""
        return self.spool.drop(fan_out.contains) and not self.has_calls_of(fan_out)

    def has_calls_of(self, fan_out: StepKey) -> bool:
        queued = (each.call.step for queue in self.spool.queues.values() for each in queue)
        return any(map(fan_out.contains, chain(self._steps_sent, queued)))

    def takes(self, job: Job) -> bool:
        in_fan_out = job.frame.fan_out or job.frame.item
        return bool(in_fan_out and not job.frame.ending and wants_batch(job.step, self.run.spec.batch))

    def has_api(self, candidate: Candidate) -> bool:
        endpoint = candidate.endpoint
        if endpoint.has_batch_api and endpoint.server not in self.state.without_api:
            return True
        self.run.warn(f"{endpoint.name} has no batch API, so the calls went directly, at the full price")
        return False

    async def first_call(
        self, active: "ActiveStep", call: Callable[[], Awaitable[Answered | Failed]]
    ) -> Answered | Failed | None:
        """A step's calls go directly, one at a time, until one is answered. After that this gives None.

        A batch would report a bad request only when it ends, which may be the next day.
        """
        if (step := active.job.key.declared) in self.state.proven:
            return None
        with active.off_the_clock():
            await self._first_calls[step].acquire()
        try:
            if step in self.state.proven:
                return None
            if isinstance(answered := await call(), Answered):
                self.state.proven[str(step)] = answered.cost or 0
                self.save()  # committed together with the reply
            return answered
        finally:
            self._first_calls[step].release()

    def queue(
        self,
        active: "ActiveStep",
        key: str,
        candidate: Candidate,
        request: ModelRequest,
        price: CostRange,
        entry: str | None,
        memory: str,
    ) -> Failed:
        """PENDING, or why the call has failed in an earlier batch."""
        api, job = candidate.endpoint.batch_api, active.job
        request = replace(request, model=candidate.model, effort=candidate.effort)
        setbacks = self._setbacks(active, key, request)
        refusals = [_fault(each) for each in setbacks if each.kind not in ("down", "busy", "expired")]
        if setbacks and (failed := self._failure(setbacks, candidate)):
            return failed
        if (body := api.body(request, refusals)) is None:
            error = api.error(refusals[-1], candidate.model)
            return Failed(str(error), "paused", kind="provider", overflow=error.kind == "overflow")
        first_cost = self.state.proven[job.key.declared] if job.frame.budgets else 0
        likely = max(price.prompt, first_cost)
        call = BatchedCall(
            str(job.key),
            key,
            candidate.model,
            candidate.effort,
            entry,
            memory,
            len(request.messages),
            max(price.worst, likely) * BATCH_PRICE,
        )
        queued = QueuedCall(call, job.step.name, job.frame.budgets, likely * BATCH_PRICE)
        self.spool.add(candidate.endpoint, queued, body)
        return PENDING

    def record_unanswered(self, call: BatchedCall, why: Unanswered, name: str = "") -> None:
        """Records why a call got no reply. When its step is next walked, it sends it again or fails."""
        why = replace(why, words=self.run.mask(why.words), fence=self.fence, messages=call.messages)
        StepLog(self.run.log, StepKey(call.step)).write(f"{call.key}/unanswered-{name or self.fence}", why)

    def _setbacks(self, active: "ActiveStep", key: str, request: ModelRequest) -> list[Unanswered]:
        """Why the call got no reply in earlier batches, since a resume last retried the run's failures.

        A compaction makes a new request under the same key, so the number of messages must match too.
        """
        return [
            each
            for each in active.log.all(Unanswered, f"{key}/unanswered-")
            if each.fence >= self.state.retried_at and each.messages == len(request.messages)
        ]

    def _failure(self, setbacks: list[Unanswered], candidate: Candidate) -> Failed | None:
        last, kinds = setbacks[-1], Counter(each.kind for each in setbacks)
        if last.kind == "budget":
            self.run.report.exhausted.add(last.budget)
            return Failed(last.words, "final", kind="budget")
        if last.kind == "failed":
            return Failed(last.words, "paused", kind="provider")
        if (sends := kinds["down"] + kinds["busy"] + kinds["expired"]) < MOST_SENDS:
            return None
        if last.kind == "expired":
            reason = f"the provider did not get to this call in {sends} batches; resume the run to try again"
        else:
            reason = str(candidate.endpoint.batch_api.error(_fault(last), candidate.model, sends))
        return Failed(reason, "paused", kind="provider")


def _fault(setback: Unanswered) -> Fault:
    return Fault(cast(FaultKind, setback.kind), setback.words, status=setback.status, hint=setback.hint)
