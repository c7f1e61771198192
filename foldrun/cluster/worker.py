"""A worker takes units from Temporal, and works on each until it is done or another worker has it."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, closing, suppress
from datetime import timedelta
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from foldrun.cluster.connection import ACTIVITY, HEARTBEAT_TIMEOUT, UnitWorkflow, join
from foldrun.cluster.units import ITEMS_AT_ONCE, JobUnpacker, SharedBudget, SharedInbox, UnitResult, UnitWork
from foldrun.diagnostics import UserError
from foldrun.engine.flow.local_host import LocalHost
from foldrun.engine.job import Job
from foldrun.engine.run import Resources, Run
from foldrun.engine.steps.attempts import StepWork, run_step
from foldrun.engine.steps.fan_out import instance_of
from foldrun.journal.cluster import UnitRow, is_live
from foldrun.journal.control import lock_file
from foldrun.journal.database import JournalError
from foldrun.journal.records import Notice, Progress, StepChanged
from foldrun.journal.run_log import RunLog
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.journal.stored import decode, encode
from foldrun.runs import preflight
from foldrun.runs.execute import first_cause
from foldrun.workspace.plan import AgentStep
from foldrun.workspace.resolving import load_plan

POLL_SECONDS = 0.25
# After this long without a heartbeat, the worker assumes that it has lost the unit. It is shorter than
# Temporal's timeout, since heartbeats are throttled and the last one may not have been sent.
LONGEST_SILENCE = HEARTBEAT_TIMEOUT - timedelta(seconds=5)
GRACE = timedelta(seconds=30)  # how long running units get to finish when the worker is told to stop


class Heartbeat:
    """Tells Temporal that this worker is alive, and notices when the worker has been too silent."""

    def __init__(self) -> None:
        self._last = time.time()  # the monotonic clock stands still while a machine is suspended
        self._lapsed = False

    @property
    def has_lapsed(self) -> bool:
        """Whether Temporal may have given the unit up. The journal learns that only at the next claim."""
        return self._lapsed or time.time() - self._last > LONGEST_SILENCE.total_seconds()

    async def beat(self) -> None:
        while True:
            self._lapsed, self._last = self.has_lapsed, time.time()
            activity.heartbeat()
            await asyncio.sleep(1)


class OpenRun:
    """The plan, connections and MCP servers of a run that this worker has had a unit of."""

    def __init__(self, journal: Journal, run_id: str) -> None:
        if not lock_file(journal.folder, run_id).exists():
            raise UserError(f"its {journal.root} is a copy, not the shared volume")
        spec = journal.spec(run_id)
        plan, _ = load_plan(journal.root, spec.target, sources=journal.sources(run_id))
        self.resources = Resources(run_id, plan, spec, lambda progress: None)
        self.unpacker = JobUnpacker(plan)
        preflight.providers_taken(plan, spec, self.resources.models)
        preflight.require_workplaces(plan, spec)
        self.units_at_work = 0


class UnitAttempt:
    """Runs one unit's step or items, and gathers what the driver must be told."""

    def __init__(self, open_run: OpenRun, log: RunLog, work: UnitWork, holder: str) -> None:
        self._work, self._result, self._failures = work, UnitResult(), work.failures
        self.run = Run(
            open_run.resources, log, self._watch, SharedInbox(log), retries_failures=work.retries_failures
        )
        self.run.began_at = work.run_began
        self.run.folder.changes += 1  # other workers may have written files since this one's last unit
        job = open_run.unpacker.unpack(work.job, log)
        budgets = tuple(SharedBudget(log, ref, holder) for ref in work.budgets)
        self._job = replace(job, frame=replace(job.frame, budgets=budgets))
        self.run.inbox.fan_outs_began[job.key] = work.began

    async def do(self, most_at_once: int, heartbeat: Heartbeat) -> UnitResult:
        run, job, began = self.run, self._job, time.monotonic()
        if isinstance(job.step, AgentStep) and job.step.each and run.candidate(job.step):
            for candidate in run.resources.models.candidates(job.step.model):
                candidate.endpoint.widen(job.step.each.parallel or 0)
        # After missed heartbeats no further item is started. Another worker may have taken the unit over, and
        # would repeat any call made now.
        items = takewhile(lambda _: not heartbeat.has_lapsed, self._work.items)
        jobs = (instance_of(job, item) for item in items) if self._work.items else iter([job])
        body = LocalHost(run).body()
        async with asyncio.TaskGroup() as group:
            for _ in range(min(self._work.width, most_at_once)):
                group.create_task(self._run_jobs(jobs, body))
        return replace(self._result, report=run.report, took=time.monotonic() - began)

    async def _run_jobs(self, jobs: Iterator[Job], body: StepWork) -> None:
        while self._failures > 0 and (job := next(jobs, None)):
            outcome = self._result.outcomes[str(job.key)] = await run_step(self.run, job, body)
            if outcome.status == "failed":
                self._failures = 0 if outcome.final else self._failures - 1
            if job.key not in self._result.steps and (row := self.run.log.saved(job.key)):
                # A lost worker finished this step, so the run's watcher has not heard of it.
                outermost = job.frame.fan_out
                self._watch(StepChanged(row.record, outermost, bool(outermost) and row.fan_out == outermost))

    def _watch(self, progress: Progress) -> None:
        if isinstance(progress, StepChanged):
            self._result.steps[progress.step.key] = progress
        elif isinstance(progress, Notice):
            self._result.notices.append(progress)


class UnitRunner:
    """Claims each unit that Temporal hands to this worker, and stores its result."""

    def __init__(self, journal: Journal, calls: int) -> None:
        self._journal, self._calls = journal, calls
        self._runs: dict[tuple[str, int], OpenRun] = {}  # by id and fence
        self.slots = max(1, calls // ITEMS_AT_ONCE)
        self._room = asyncio.Semaphore(self.slots)  # one limit over the queues of all sizes

    @activity.defn(name=ACTIVITY)
    async def work(self, run_id: str, unit: str) -> None:
        heartbeat = Heartbeat()
        beating = asyncio.create_task(heartbeat.beat())
        try:
            async with self._room:
                await self._claim(run_id, unit, activity.info().attempt, heartbeat)
        except* JournalError:
            # This error makes Temporal retry the unit. Its message is fixed, so no run data reaches Temporal.
            raise ApplicationError("the journal is out of reach, or another worker has the unit") from None
        finally:
            beating.cancel()

    async def close_runs(self, *, all_of_them: bool = False) -> None:
        for key, run in list(self._runs.items()):
            if all_of_them or not (run.units_at_work or is_live(self._journal.db, *key)):
                await self._runs.pop(key).resources.aclose()

    async def _claim(self, run_id: str, unit: str, attempt: int, heartbeat: Heartbeat) -> None:
        try:
            row = UnitRow(self._journal.db, self._journal.number(run_id), unit, attempt)
        except NoSuchRun:
            return
        if (claimed := row.claim()) is None:
            return
        work, log = decode(claimed, UnitWork), RunLog(self._journal, run_id)
        log.resumed = True  # read the saved state, since another worker may have begun this unit
        log.writer.guard = row.guard()
        try:
            if result := await self._do(log, work, row, f"{unit}.{attempt}", heartbeat):
                log.queue(row.finish(encode(result)))
                await log.writer.durable()
        finally:
            # If another worker has taken the unit over, the last commit fails. Its rows are not needed.
            with suppress(JournalError):
                log.writer.close()

    async def _do(
        self, log: RunLog, work: UnitWork, row: UnitRow, holder: str, heartbeat: Heartbeat
    ) -> UnitResult | None:
        """None if the unit was cancelled or taken over."""
        try:
            if (run := self._runs.get((log.id, work.fence))) is None:
                run = self._runs[log.id, work.fence] = OpenRun(self._journal, log.id)
            attempt = UnitAttempt(run, log, work, holder)
            async with asyncio.TaskGroup() as group:
                task = group.create_task(attempt.do(self._calls, heartbeat))
                run.units_at_work += 1
                try:
                    while not task.done() and row.is_wanted(work.fence):
                        await asyncio.wait([task], timeout=POLL_SECONDS)
                finally:
                    run.units_at_work -= 1
                    attempt.run.interrupted = task.cancel()
            return None if task.cancelled() else task.result()
        except Exception as raised:
            if isinstance(error := first_cause(raised), JournalError):
                raise error from None
            words = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            return UnitResult(error=f"the worker on {socket.gethostname()} cannot go on: {words}")


async def serve(root: Path, calls: int, sizes: Sequence[str], say: Callable[[str], None]) -> None:
    cluster, stop = await join(root), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # on Windows
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        units = UnitRunner(stack.enter_context(closing(Journal(root))), calls)
        stack.push_async_callback(units.close_runs, all_of_them=True)
        for size in dict.fromkeys(sizes):
            worker = Worker(
                cluster.client,
                task_queue=cluster.queue(size),
                workflows=[UnitWorkflow],
                activities=[units.work],
                max_concurrent_activities=units.slots,
                workflow_runner=UnsandboxedWorkflowRunner(),
                # A cached workflow is tied to this worker, and would be delayed if the worker were lost.
                max_cached_workflows=0,
                max_heartbeat_throttle_interval=timedelta(seconds=2),
                graceful_shutdown_timeout=GRACE,
            )
            await stack.enter_async_context(worker)
        say(f"ready for {', '.join(sizes)} steps of {root}, up to {calls} calls at once")
        while not stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 2)
            with suppress(JournalError):
                await units.close_runs()
        say(f"stopping: the steps at work have {GRACE.seconds} seconds, and then go to another worker")
