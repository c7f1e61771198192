"""Walks a flow on this machine and sends its steps to the cluster's workers."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import count, islice
from math import ceil
from pathlib import Path

from msgspec.structs import replace
from temporalio.client import WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from foldrun.catalog.models import SIZES
from foldrun.cluster.connection import Cluster, UnitWorkflow, join
from foldrun.cluster.units import ITEMS_AT_ONCE, BudgetRef, JobPacker, SharedBudget, UnitResult, UnitWork
from foldrun.engine.budget import Budget
from foldrun.engine.flow.local_host import LocalHost
from foldrun.engine.job import Job
from foldrun.engine.run import Run, new_row
from foldrun.engine.steps.attempts import StepWork
from foldrun.engine.steps.fan_out import FAILURES_IN_A_ROW, Instances
from foldrun.engine.steps.identity import ItemList
from foldrun.journal.cluster import UnitRow, any_unit_claimed
from foldrun.journal.database import PATIENCE_SECONDS, JournalError
from foldrun.journal.events import Outcome
from foldrun.journal.items import Item
from foldrun.journal.records import Notice, StepChanged
from foldrun.journal.run_log import StepLog
from foldrun.journal.stored import decode, encode
from foldrun.providers.retry import Limiter
from foldrun.runs.execute import Driver
from foldrun.workspace.plan import AgentStep, FanOut, FlowStep, wants_batch

UNIT_SECONDS = 4  # how long a unit of items should take
MOST_ITEMS = 256  # in one unit
UNCLAIMED_SECONDS = 5  # if no worker claims a unit within this time, the user is told
MOST_UNITS = 1000  # in flight, for one run


class ClusterError(JournalError):
    """Interrupts the run and fails no step, so a resume loses nothing."""


class Dispatcher:
    """Sends units to the workers and takes in their results."""

    def __init__(self, run: Run, cluster: Cluster) -> None:
        self._run, self._cluster, self._packer = run, cluster, JobPacker(run.plan, run.log)
        self.fence = run.log.journal.fence(run.log.id)
        self._numbers, self._room = count(1), asyncio.Semaphore(MOST_UNITS)
        # Worker sizes that need no "no worker" reminder: a worker has served them, or the user has been told.
        self._quiet_sizes: set[str] = set()
        self._limits: defaultdict[object, tuple[Limiter, asyncio.Lock]] = defaultdict(
            lambda: (Limiter(1), asyncio.Lock())
        )

    async def send(
        self, job: Job, items: Sequence[Item] = (), *, width: int = 1, failures: int = 1
    ) -> UnitResult:
        run, log, unit = self._run, self._run.log, f"{self.fence}-{next(self._numbers)}"
        work = UnitWork(
            fence=self.fence,
            retries_failures=run.retries_failures,
            job=self._packer.pack(job),
            budgets=[budget.ref for budget in job.frame.budgets if isinstance(budget, SharedBudget)],
            items=list(items),
            width=width,
            failures=failures,
            began=run.inbox.fan_outs_began.get(job.key, 0),
            run_began=run.began_at,
        )
        row = UnitRow(log.journal.db, log.number, unit)
        async with self._room, self._provider_slots(job, width):
            log.queue(row.insert(encode(work)))
            try:
                await log.writer.durable()
                size = job.step.agent.size if isinstance(job.step, AgentStep) else None
                await self._wait_for(unit, size or SIZES[0])
                result = row.result()
            finally:
                log.queue(row.delete())  # if this wait was cancelled, that also tells the worker to stop
        if result is None:
            raise ClusterError(f"a worker gave {job.key} up", f"`foldrun resume {log.id}` goes on")
        return self._report(decode(result, UnitResult))

    @asynccontextmanager
    async def _provider_slots(self, job: Job, width: int) -> AsyncIterator[None]:
        """Enforces the provider's concurrency across workers: a unit takes a slot for each item at work."""
        candidate = self._run.candidate(job.step) if isinstance(job.step, AgentStep) else None
        async with AsyncExitStack() as held:
            if candidate:
                limiter, turn = self._limits[candidate.endpoint, candidate.model]
                limiter.widen(candidate.endpoint.width)
                async with turn:
                    for _ in range(width):
                        await limiter.acquire()
                        held.callback(limiter.release)
            yield

    async def _wait_for(self, unit: str, size: str) -> None:
        run_id = self._run.log.id
        reminder = asyncio.get_running_loop().call_later(UNCLAIMED_SECONDS, self._remind, size)
        down_since = None
        try:
            while True:
                try:
                    handle = await self._cluster.client.start_workflow(
                        UnitWorkflow.run,
                        args=[run_id, unit],
                        id=f"foldrun-{run_id}-{unit}",
                        task_queue=self._cluster.queue(size),
                        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                    )
                    down_since = None
                    await handle.result()
                    self._quiet_sizes.add(size)
                    return
                except RPCError as error:
                    down_since = down_since or time.monotonic()
                    if time.monotonic() - down_since > PATIENCE_SECONDS:
                        hint = f"once it is back, `foldrun resume {run_id}` goes on"
                        raise ClusterError(f"lost Temporal: {error.message}", hint) from error
                    await asyncio.sleep(0.5)
                except WorkflowFailureError:
                    return  # the workflow was ended in Temporal, so there is no result
        finally:
            reminder.cancel()

    def _remind(self, size: str) -> None:
        log = self._run.log
        if size not in self._quiet_sizes:
            self._quiet_sizes.add(size)
            if not any_unit_claimed(log.journal.db, log.number):
                text = f"waiting for a free worker; `foldrun worker --size {size}` starts one"
                self._run.watch(Notice(text))

    def _report(self, result: UnitResult) -> UnitResult:
        run = self._run
        if result.error:
            raise ClusterError(result.error, f"mend that, then `foldrun resume {run.log.id}`")
        run.report.add(result.report)
        for notice in result.notices:
            run.watch(notice)
        for change in result.steps.values():
            run.watch(change)
        return result


class WorkerInstances(Instances):
    """Sends several of a fan-out's items in each unit, because a unit costs far more than an item."""

    def __init__(
        self, dispatcher: Dispatcher, run: Run, job: Job, each: FanOut, log: StepLog, items: ItemList
    ) -> None:
        super().__init__(run, job, each, log, items)
        self._dispatcher, self._taken = dispatcher, 0
        self._released = asyncio.Event()
        at_once = min(super().width(), len(self._items))
        if isinstance(job.step, AgentStep) and (candidate := run.candidate(job.step)):
            at_once = min(at_once, candidate.endpoint.width)
        # With low parallelism, each unit runs one item at a time. That makes more units, so the work still
        # spreads over the workers.
        self._unit_width = ITEMS_AT_ONCE if at_once >= ITEMS_AT_ONCE**2 else 1
        self._units = at_once // self._unit_width

    def width(self) -> int:
        return self._units

    def spare_workers(self, width: int) -> int:
        return 0

    async def work(self, waiting: Iterator[int], body: StepWork) -> None:
        step = self._job.step
        if self._taken and isinstance(step, AgentStep) and step.compact is not None:
            await self._released.wait()  # until the first unit has made the shared summary
        size = self._unit_width
        while not self._halted() and (indexes := self._take(waiting, size)):
            result = await self._dispatcher.send(
                self._job,
                [self._items.item(index) for index in indexes],
                width=min(self._unit_width, len(indexes)),
                failures=self._failures_allowed(),
            )
            for index in indexes:
                if outcome := result.outcomes.get(self._job.key.for_item(index)):
                    self._count(index, outcome)
                else:
                    self._handed_back.append(index)
            self._released.set()
            size = self._next_size(len(result.outcomes), result.took)
        self._released.set()

    def _take(self, waiting: Iterator[int], size: int) -> list[int]:
        indexes, self._handed_back = self._handed_back[:size], self._handed_back[size:]
        fresh = list(islice(waiting, size - len(indexes)))
        self._taken += len(fresh)
        return indexes + fresh

    def _failures_allowed(self) -> int:
        """Each unit's share of the failures that would halt the fan-out."""
        left = FAILURES_IN_A_ROW if self._tolerated is None else self._tolerated - self._failed + 1
        return max(1, min(left, FAILURES_IN_A_ROW) // self._units)

    def _next_size(self, done: int, took: float) -> int:
        """Enough items to hide a unit's cost, and few enough that all units end together."""
        wanted = min(done * UNIT_SECONDS / max(took, 1e-3), MOST_ITEMS)
        fair = (len(self._items) - self._taken) / self._units
        return self._unit_width * max(1, ceil(min(wanted, fair) / self._unit_width))


class ClusterDriver(Driver):
    async def connect(self, root: Path) -> None:
        self._cluster = await join(root)

    def host(self, run: Run) -> LocalHost:
        return ClusterHost(run, self._cluster)


class ClusterHost(LocalHost):
    """Gates, nested flows and batched steps stay in this process, and all other steps go to the workers."""

    def __init__(self, run: Run, cluster: Cluster) -> None:
        super().__init__(run)
        self._dispatcher = Dispatcher(run, cluster)
        self._shared: dict[Budget, SharedBudget] = {}

    async def run(self, job: Job) -> Outcome:
        run = self._run
        if job.frame.budgets:
            job = replace(job, frame=replace(job.frame, budgets=tuple(map(self._share, job.frame.budgets))))
            await run.log.writer.durable()
        return await (self._nested(job) if isinstance(job.step, FlowStep) else super().run(job))

    def instances(self, job: Job) -> Callable[..., Instances]:
        is_batched = self._run.batches and wants_batch(job.step, self._run.spec.batch)
        stays = is_batched or isinstance(job.step, FlowStep)
        return Instances if stays else partial(WorkerInstances, self._dispatcher)

    async def run_one(self, job: Job) -> Outcome:
        run = self._run
        if isinstance(job.step, FlowStep) or (run.batches and run.batches.takes(job)):
            return await super().run_one(job)
        if (saved := run.log.saved(job.key)) and saved.record.status == "completed" and not job.step.always:
            return await super().run_one(job)  # the step has completed, so this only reads its saved row
        run.working = True
        record = replace(new_row(job).record, attempts=1, started_at=time.time())
        run.watch(StepChanged(record, job.frame.fan_out and str(job.frame.fan_out)))
        return (await self._dispatcher.send(job)).outcomes[job.key]

    async def _nested(self, job: Job) -> Outcome:
        outcome, log = await super().run(job), self._run.log
        # A timeout cancels the nested steps on their workers, which then cannot record it. They are marked as
        # failed here instead.
        if job.step.timeout:
            await log.writer.durable()
            for row in list(log.journal.open_steps(log.number)):
                record = row.record
                if record.status == "running" and job.key.contains(record.key):
                    record.status, record.error = "failed", f"{job.step.name} timed out"
                    record.ended_at, row.state.cause = time.time(), "paused"
                    log.save(row)
        return outcome

    def _share(self, budget: Budget) -> SharedBudget:
        if isinstance(budget, SharedBudget):
            return budget
        if budget not in self._shared:
            log, name = self._run.log, f"{self._dispatcher.fence}-{len(self._shared)}"
            self._shared[budget] = SharedBudget(
                log, BudgetRef(name, budget.key, budget.owner, budget.limit, budget.scope, budget.held), ""
            )
            log.queue(self._shared[budget].row.insert(budget.spent))
        return self._shared[budget]
