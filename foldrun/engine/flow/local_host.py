"""Runs the walker's steps in this process."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial

from msgspec.structs import replace

from foldrun.engine.budget import Budget
from foldrun.engine.flow.host import Visit
from foldrun.engine.flow.walker import walk
from foldrun.engine.job import NOTHING_NEW, PENDING, Done, Failed, Frame, GateResult, Job
from foldrun.engine.markers import Presence
from foldrun.engine.replies import defused, read_value
from foldrun.engine.run import ActiveStep, Run
from foldrun.engine.steps import attempts, handoff
from foldrun.engine.steps.agent_step import AgentSteps, Briefings
from foldrun.engine.steps.attempts import StepWork
from foldrun.engine.steps.fan_out import Instances, limit_key, run_fan_out, width_of
from foldrun.engine.steps.first_message import critique, own_last_work, told_at_gates
from foldrun.engine.steps.gates import pass_gates
from foldrun.engine.steps.handoff import Handoffs
from foldrun.engine.steps.identity import Identities
from foldrun.engine.steps.script_step import ScriptSteps
from foldrun.journal.events import Items, Outcome, ResultRef
from foldrun.journal.records import RunStatus
from foldrun.workspace.plan import AgentStep, FanOut, FlowStep, ToolStep, own_markers


class LocalHost:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._handoffs, self._identities = Handoffs(run.log), Identities(run)
        self._agents, self._scripts = AgentSteps(run, self._handoffs), ScriptSteps(run)
        self._limits: dict[Hashable, asyncio.Semaphore] = {}
        self._budgets: dict[str, tuple[Budget, ...]] = {}

    async def run(self, job: Job) -> Outcome:
        if job.frame.is_pipeline:
            async with self._limit_for(job):
                return await self._run_whole(job)
        return await self._run_whole(job)

    def _run_whole(self, job: Job) -> Awaitable[Outcome]:
        step = job.step
        if isinstance(step, AgentStep) and step.fold:
            from foldrun.engine.steps.fold import run_fold

            return run_fold(self._run, job, step, step.fold, self.run_one, self._fan_out)
        return self._fan_out(job, step.each) if step.each else self.run_one(job)

    async def run_one(self, job: Job) -> Outcome:
        return await attempts.run_step(self._run, job, self.body())

    def instances(self, job: Job) -> Callable[..., Instances]:
        return Instances

    async def _fan_out(self, job: Job, each: FanOut, shares: Items | None = None) -> Outcome:
        return await run_fan_out(
            self._run, job, each, self.body(), self._identities, self.instances(job), shares
        )

    def _limit_for(self, job: Job) -> asyncio.Semaphore:
        """The limit on how many items run one step of a pipeline at once.

        Items wait here, before the step starts, so that its budget is checked after the wait.
        """
        if (key := limit_key(self._run, job.step, job.key)) not in self._limits:
            self._limits[key] = asyncio.Semaphore(width_of(self._run, job.step, job.step.at_once))
        return self._limits[key]

    async def run_condition(self, job: Job, option: str) -> bool | Failed:
        from foldrun.engine.steps.conditions import run_condition

        return await run_condition(self._run, job, option)

    async def run_always(self, jobs: Sequence[Job], status: RunStatus | None, error: str | None) -> Visit:
        from foldrun.engine.flow.always import run_always

        return await run_always(self._run, self, jobs, status, error)

    async def pass_gates(self, job: Job) -> GateResult:
        return await pass_gates(self._run, job, self._scripts)

    async def skip(self, job: Job, reason: str) -> None:
        attempts.skip(self._run, job, reason)

    def warn(self, text: str) -> None:
        self._run.warn(text)

    def holds_back(self, job: Job) -> bool:
        # An outward tool step is skipped if the group before it only failed. Version 0.1.0 ran it anyway, so
        # its runs and recordings (format 1) still do, or their record would lose a call that was made.
        is_old = self._run.spec.format == 1 or self._run.reads_loosely
        return isinstance(job.step, ToolStep) and job.step.tool.outward and not is_old

    async def find_markers(self, refs: Sequence[ResultRef], markers: Sequence[str]) -> dict[str, Presence]:
        return await handoff.find_markers(self._run.log, refs, markers)

    async def settle(self, job: Job, ref: ResultRef) -> None:
        attempts.settle(self._run, ref.key)

    def body(self) -> StepWork:
        """A function that makes one attempt at a step.

        Its calls share the briefing, which is costly to build.
        """
        briefings = Briefings()

        async def body(active: ActiveStep) -> Done | Failed:
            match step := active.job.step:
                case AgentStep():
                    return await self._agents.attempt(active, step, briefings)
                case ToolStep():
                    return await self._scripts.attempt(active, step)
                case FlowStep():
                    return await self._attempt_flow(active, active.job, step)
            raise TypeError(f"{step.name} brings its own body")

        return body

    async def _attempt_flow(self, active: ActiveStep, job: Job, step: FlowStep) -> Done | Failed:
        frame = await self._inner_frame(active, job, step)
        walked = await walk(
            step.flow, self, frame, job.results, job.gate_result if step.is_pipeline else None
        )
        if walked.parked:
            return PENDING
        if walked.error and walked.rejected:
            return Failed(walked.error, "rejected")
        if walked.error:
            # The cause "paused" makes a resume continue this attempt, keeping the nested flow's finished
            # steps.
            return Failed(walked.error, "final" if walked.final else "paused")
        if walked.nothing_new:
            return Failed(NOTHING_NEW, "nothing-new")
        result = handoff.as_result(await handoff.replies_in(self._run.log, walked.result))
        is_items_flow = job.fan_out or job.frame.is_pipeline
        if is_items_flow and (walked.skips or (step.is_pipeline and not walked.last_group_ran)):
            return replace(result, stops=walked.stops, skips=True)
        value = read_value(result.text, step.schema) if step.json and not walked.skips else result
        if isinstance(value, Failed):
            return value
        markers = None
        if frame.markers and not step.json:
            # Markers come from the last steps' records and not from the text, since an agent with an unclear
            # reply was asked again, and only its record has that answer.
            refs = walked.result.refs if walked.result else ()
            found = await self.find_markers(refs, [marker.text for marker in frame.markers])
            markers = {text: int(presence) for text, presence in found.items()}
        return replace(value, stops=walked.stops, markers=markers)

    async def _inner_frame(self, active: ActiveStep, job: Job, step: FlowStep) -> Frame:
        outer, attempt, feedback = job.frame, active.row.record.attempts, active.row.state.feedback
        told: list[str | None] = [] if step.is_pipeline else [*told_at_gates(job)]
        if job.revision:
            told += [await critique(self._handoffs, job), await own_last_work(self._run, job)]
        if feedback:
            told.append(f"The last attempt at this flow failed: {defused(feedback)}")
        defaults = {
            name: schema["default"] for name, schema in step.flow.inputs.items() if "default" in schema
        }
        instructions = [(step.flow.name, step.instruction)] if step.instruction else []
        position = f"{job.position}/{attempt:03}/"
        return replace(
            outer,
            flow=outer.flow if step.is_pipeline else step.flow.name,
            key=job.key.in_attempt(attempt),
            position=position,
            redone=(*outer.redone, (f"{job.position}/", position)) if attempt > 1 else outer.redone,
            instructions=(*outer.instructions, *instructions),
            briefing=(*outer.briefing, *filter(None, told)),
            is_pipeline=step.is_pipeline,
            inputs=defaults | outer.inputs,
            group=outer.group if step.is_pipeline else outer.group or step.group,
            budgets=(*outer.budgets, *self._budget_of(job, step)),
            markers=(*job.markers, *own_markers(step)),
        )

    def _budget_of(self, job: Job, step: FlowStep) -> tuple[Budget, ...]:
        """A nested flow's budget, which all of its attempts share."""
        if step.flow.budget is None:
            return ()
        if job.key not in self._budgets:
            spent = partial(self._run.log.journal.spent, self._run.log.number, job.key)
            self._budgets[job.key] = self._run.budget(
                step.name, step.name, step.flow.budget, spent, str(job.key)
            )
        return self._budgets[job.key]
