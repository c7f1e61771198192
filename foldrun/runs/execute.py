"""Executes one run, from its start or from where it was left, until it completes, fails or parks."""

import asyncio
import os
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from foldrun.check import checked_plan
from foldrun.diagnostics import Diagnostic, UserError
from foldrun.engine.flow.local_host import LocalHost
from foldrun.engine.flow.walker import run_always_steps, walk
from foldrun.engine.inbox import Inbox
from foldrun.engine.job import Done, Failed, Frame
from foldrun.engine.run import Resources, Run
from foldrun.engine.steps.handoff import as_result, replies_in
from foldrun.engine.steps.verify import check_result
from foldrun.journal import control, queries
from foldrun.journal.events import Checked
from foldrun.journal.records import Notice, RunBegan, RunStatus, Watcher
from foldrun.journal.run_log import RunLog
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, RunSpec
from foldrun.runs import endings, preflight
from foldrun.runs.request import RunRequest
from foldrun.system.heap import trim_heap
from foldrun.workspace.plan import Plan, ScriptTool, every_step, new_steps, tools_of, wants_batch
from foldrun.workspace.resolving import load_plan
from foldrun.workspace.text import read_text

if TYPE_CHECKING:
    from foldrun.engine.batches.calls import Batches

STOP_POLL_SECONDS = 0.1


class DriverResult(Struct, frozen=True, kw_only=True):
    """How the steps ended: a result, an error, or neither if the run parks."""

    result: Done | None = None
    error: str | None = None
    rejected: bool = False


class Driver:
    """Decides a run's steps. This one walks a flow on this machine; programs and the cluster subclass it."""

    def plan(self, root: Path, request: RunRequest) -> tuple[Plan, list[Diagnostic]]:
        """The checked plan, and its warnings."""
        return checked_plan(root, request.target, provider=request.provider, profile=request.profile)

    def plan_again(
        self, journal: Journal, run_id: str, spec: RunSpec, *, retry: bool
    ) -> tuple[Plan, list[str]]:
        """The plan of a run that goes on, and notices for the user.

        It comes from the files as they were at the start, but a `retry` rereads the failed steps' scripts.
        """
        root, sources = journal.root, journal.sources(run_id)
        plan, _ = load_plan(root, spec.target, sources=sources)
        failed = {row.record.agent for row in journal.failed_steps(journal.number(run_id))} if retry else ()
        tools = (tool for step in every_step(plan.flow) if step.name in failed for tool in tools_of(step))
        scripts = [tool for tool in tools if isinstance(tool, ScriptTool)]
        files = {file for tool in scripts for file in (root / tool.span.path, tool.file) if file}
        paths = (path for path in sources if root / path in files and (root / path).is_file())
        today = {path: read_text(root / path) for path in paths}
        notices = []
        if any(_has_changed(root / path, text) for path, text in sources.items() if path not in today):
            notices.append("using the definitions that the run started with, and today's provider settings")
        if changed := {path: text for path, text in today.items() if text != sources[path]}:
            plan, _ = load_plan(root, spec.target, sources=sources, edited=changed)
            notices.append(f"reread for a failed step: {', '.join(changed)}")
        if failed and (tables := _tables_changed(journal, run_id, plan)):
            notices.append(f"using the rows of {tables} as the run read them; `rerun` takes today's")
        return plan, notices

    async def connect(self, root: Path) -> None:
        """Reach any service that it needs. This comes before the run is written to the journal."""

    def host(self, run: Run) -> LocalHost:
        return LocalHost(run)

    async def drive(self, run: Run, frame: Frame) -> DriverResult:
        walked = await walk(run.plan.flow, self.host(run), frame, None)
        trim_heap()
        if walked.parked or walked.error:
            return DriverResult(error=walked.error, rejected=walked.rejected)
        return DriverResult(result=as_result(await replies_in(run.log, walked.result)))


class Execution:
    """Its constructor raises for a missing key, price or sandbox, so a refused run is never journaled."""

    def __init__(
        self, run_id: str, driver: Driver, plan: Plan, spec: RunSpec, watch: Watcher, request: RunRequest
    ) -> None:
        self.id, self._driver, self._watch, self._request = run_id, driver, watch, request
        self.open_gates: set[str] = set()
        self.is_stopped = False  # the run was stopped, so only its `always:` steps and batches are handled
        # Queued calls could not be sent in a batch, so the flow must be walked again instead of parking.
        self.walks_again = False
        self.notifies = bool(plan.flow.notify) and not (spec.test or spec.replay or request.stand_in)
        self.verdicts: list[Checked | Failed] = []
        self.resources = Resources(run_id, plan, spec, watch)
        self._replay = endings.replay_for(spec, self.resources.folder.secrets.mask)
        if spec.mark_seen:
            if self._replay or not any(new_steps(plan.flow)):
                problem = "it does not go with --replay" if self._replay else f"{plan.flow.name} has none"
                raise UserError(f"--mark-seen is for a step with `each: new`, and {problem}")
            self._provider = ""
        elif self._replay:
            self._provider = f"none: replaying {os.path.basename(spec.replay or '')}"
        else:
            models = self.resources.models
            self._provider = "" if request.stand_in else preflight.providers_taken(plan, spec, models)
            preflight.require_workplaces(plan, spec, request.checks)

    async def run(
        self, journal: Journal, notices: list[str], notes: Sequence[str] = (), *, retry: bool = False
    ) -> None:
        """`notices` are shown at the start and `notes` at the end. `retry` tries failed steps again."""
        log, watch, stand_in = RunLog(journal, self.id), self._watch, self._request.stand_in
        run = Run(
            self.resources,
            log,
            watch,
            Inbox(log),
            replay=self._replay,
            stand_in=stand_in,
            retries_failures=retry,
        )
        run.report.notes.update(dict.fromkeys(notes))
        watch(RunBegan(self.id, run.plan.flow.name, self._provider, log.resumed))
        # A program's models are known only as it calls them.
        for text in self.resources.models.notes if run.plan.flow.groups else ():
            run.warn(text)
        for text in notices:
            watch(Notice(text))
        status: RunStatus = "interrupted"
        ending = Ending()
        try:
            run.batches = _batches_of(run)
            ended = await self._until_stopped(run)
            if run.batches:
                ended = await _leave_batches(run.batches, *ended)
            status, ending = ended
            self.walks_again = status == "running"
        except ExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            try:
                self._end(run, status, ending)
            finally:
                await self.resources.aclose()
        trim_heap()

    async def _until_stopped(self, run: Run) -> tuple[RunStatus, Ending]:
        work = asyncio.create_task(self._walk(run))
        try:
            while not (work.done() or run.log.journal.is_asked_to_stop(run.log.number)):
                await asyncio.wait([work], timeout=STOP_POLL_SECONDS)
            run.cancelled_as = "stopped"
        finally:
            run.interrupted = work.cancel()
            await _until_ended(run, work)
        return ("stopped", Ending()) if work.cancelled() else work.result()

    async def _walk(self, run: Run) -> tuple[RunStatus, Ending]:
        log = run.log
        if run.batches and not self.is_stopped:
            from foldrun.engine.batches.collect import collect

            await self._between_walks(run, collect(run.batches))
        frame = _top_frame(run)
        if self.is_stopped:
            await run_always_steps(run.plan.flow, self._driver.host(run), frame, "stopped")
            return "stopped", Ending()
        if log.resumed and run.ledgers.takings():
            from foldrun.engine.steps.held_items import take_back

            if overtaken := take_back(run):
                return overtaken
        if run.spec.mark_seen:
            from foldrun.runs.backlog import mark_seen

            return await mark_seen(run, frame)
        ended = await self._driver.drive(run, frame)
        await log.writer.durable()
        if ended.error:
            return "failed", Ending(error=ended.error, final=ended.rejected)
        if (result := ended.result) is None:
            if run.batches:
                from foldrun.engine.batches.submit import submit

                await self._between_walks(run, submit(run.batches))
            return "parked", Ending()
        if self._request.checks:
            self.verdicts = await check_result(run, self._request.checks, result)
        return endings.complete(run, result.text)

    async def _between_walks(self, run: Run, work: Awaitable[None]) -> None:
        """A walk that is cancelled runs the `always:` steps, so work outside of one must too."""
        try:
            await work
        except asyncio.CancelledError:
            await run_always_steps(run.plan.flow, self._driver.host(run), _top_frame(run), run.cancelled_as)
            raise

    def _end(self, run: Run, status: RunStatus, ending: Ending) -> None:
        log = run.log
        self.open_gates = run.report.open_gates if status == "parked" else set()
        try:
            if status not in ("interrupted", "running"):
                for statement in control.withdraw_gates(log.journal.db, log.number, self.open_gates):
                    log.queue(statement)
            if status not in ("completed", "parked"):
                endings.deliver_always_outputs(run, ending)
            endings.describe(run, status, ending)
            ending.stopped_at = log.journal.fence(log.id) if status in ("stopped", "interrupted") else 0
            if status == "completed" and run.ledgers.takes_new:
                from foldrun.engine.steps.held_items import mark_finished

                mark_finished(run)
            if self.notifies:
                from foldrun.runs import notifications

                notifications.queue(run, status, ending)
        finally:
            log.end(status, ending)
            if run.batches:
                run.batches.spool.close()
        if not self.walks_again:
            endings.publish(run)


def _top_frame(run: Run) -> Frame:
    log = run.log
    budgets = run.budget("", "the run", run.plan.flow.budget, lambda: log.journal.spent(log.number))
    return Frame(task=run.spec.task, inputs=run.spec.inputs, budgets=budgets)


def _batches_of(run: Run) -> "Batches | None":
    spec = run.spec
    if spec.batch and not run.plan.flow.groups:
        run.warn("a program's calls go directly: --batch is for a flow's fan-outs")
    calls_no_model = run.replay or run.stand_in or spec.mark_seen
    if calls_no_model or not any(wants_batch(s, spec.batch) for s in every_step(run.plan.flow)):
        return None
    if spec.test and not spec.batch:
        run.warn("a test run does not wait for batches, so its calls went directly, at the full price")
        return None
    from foldrun.engine.batches.calls import Batches

    batches = Batches(run)
    if not run.log.resumed:
        batches.note_other_runs()
    return batches


async def _leave_batches(batches: "Batches", status: RunStatus, ending: Ending) -> tuple[RunStatus, Ending]:
    from foldrun.engine.batches.collect import cancel, update_step_totals

    log = batches.run.log
    if status != "parked":
        await cancel(batches)
        await update_step_totals(log)
    ending.notes += map(batches.run.mask, batches.notes)
    goes_on = status == "parked" and batches.walks_again and not log.journal.is_asked_to_stop(log.number)
    return "running" if goes_on else status, ending


async def _until_ended(run: Run, work: "asyncio.Task[tuple[RunStatus, Ending]]") -> None:
    """A cancelled flow still runs its `always:` steps, unless it is interrupted again."""
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            run.skips_always = True
            for task in run.always_tasks:
                task.cancel()


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _tables_changed(journal: Journal, run_id: str, plan: Plan) -> str:
    """People often mend the row that failed, and then resume."""
    paths = {s.each.path for s in every_step(plan.flow) if s.each and s.each.over == "rows"}
    files = {path: plan.root / path for path in paths if path and (plan.root / path).is_file()}
    if not files or (listed_at := queries.last_listed_at(journal, run_id)) is None:
        return ""
    return ", ".join(sorted(path for path, file in files.items() if file.stat().st_mtime > listed_at))


def _has_changed(file: Path, text: str) -> bool:
    try:
        return read_text(file) != text
    except UserError:
        return True
