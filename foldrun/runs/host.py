"""Runs the walker's steps in this process."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from foldrun.agent.budget import Budget
from foldrun.agent.context import PARKED, Done, Failed, Run, Seat
from foldrun.agent.structured import read_value
from foldrun.flow.walker import walk
from foldrun.journal.effects import StepLog
from foldrun.steps import attempts, results
from foldrun.steps.attempts import Body
from foldrun.steps.bodies import Bodies, Prepared
from foldrun.steps.briefing import critique, own_last_work
from foldrun.steps.fan_out import run_fan_out
from foldrun.steps.gates import pass_gates
from foldrun.steps.handoff import Handoffs
from foldrun.steps.job import Handle, Job, Outcome, Passage
from foldrun.steps.markers import Presence
from foldrun.workspace.plan import AgentStep, FlowStep, ToolStep


class LocalHost:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._handoffs = Handoffs(run.log)
        self._bodies = Bodies(run, self._handoffs)
        self._budgets: dict[str, tuple[Budget, ...]] = {}

    async def run(self, job: Job) -> Outcome:
        if job.step.each:
            return await run_fan_out(self._run, job, job.step.each, self.body())
        return await attempts.run_step(self._run, job, self.body())

    async def pass_gates(self, job: Job) -> Passage:
        return await pass_gates(self._run, job)

    async def skip(self, job: Job, reason: str) -> None:
        attempts.skip(self._run, job, reason)

    async def find_markers(self, handles: Sequence[Handle], markers: Sequence[str]) -> dict[str, Presence]:
        return await results.find_markers(self._run.log, handles, markers)

    async def settle(self, job: Job, handle: Handle) -> None:
        StepLog(self._run.log, handle.key, []).write(attempts.SETTLED, "settled", True)

    def body(self) -> Body:
        """One attempt at a step. Its instances and attempts share what is costly to prepare."""
        prepared: dict[str, Prepared] = {}
        preparing = asyncio.Lock()

        async def body(seat: Seat, job: Job) -> Done | Failed:
            match step := job.step:
                case AgentStep():
                    async with preparing:
                        if step.name not in prepared:
                            prepared[step.name] = await self._bodies.prepare(job, step)
                    return await self._bodies.agent(seat, job, step, prepared[step.name])
                case ToolStep():
                    return await self._bodies.script(seat, job, step)
                case FlowStep():
                    return await self._attempt_flow(seat, job, step)
            raise TypeError(f"{step.name} brings its own body")

        return body

    async def _attempt_flow(self, seat: Seat, job: Job, step: FlowStep) -> Done | Failed:
        attempt, feedback = seat.row.record.attempts, seat.row.state.feedback
        told = [
            step.instruction and f"What the flow {step.flow.name} was asked to do:\n{step.instruction}",
            *(job.passage.told if job.passage else ()),
            await critique(self._handoffs, job),
            await own_last_work(self._run, job),
            feedback and f"The last attempt at this flow failed: {feedback}",
        ]
        own_markers = filter(None, [step.stop_if, step.loop and step.loop.until])
        frame = replace(
            job.frame,
            flow=step.flow.name,
            key=f"{job.key}{f'^{attempt}' if attempt > 1 else ''}/",
            position=f"{job.position}/{attempt:03}/",
            briefing=(*job.frame.briefing, *filter(None, told)),
            inputs={n: s["default"] for n, s in step.flow.inputs.items() if "default" in s}
            | job.frame.inputs,
            group=job.frame.group or step.group,
            budgets=(*job.frame.budgets, *self._budget_of(job, step)),
            markers=(*job.markers, *own_markers),
        )
        walked = await walk(step.flow, self, frame, job.trail)
        if walked.parked:
            return PARKED
        if walked.error:
            # Paused, so that a resume goes on inside this attempt and keeps its finished steps.
            return Failed(
                walked.error, "rejected" if walked.rejected else "final" if walked.final else "paused"
            )
        result = await results.result_of(self._run.log, walked.result)
        value = read_value(result.text, step.schema) if step.json else result
        return replace(value, stops=walked.stops) if isinstance(value, Done) else value

    def _budget_of(self, job: Job, step: FlowStep) -> tuple[Budget, ...]:
        """One for all of a nested flow's attempts."""
        if step.flow.budget is None:
            return ()
        if job.key not in self._budgets:
            log = self._run.log
            spent = sum(log.journal.spent(log.number, job.key + mark) for mark in "/^") if log.resumed else 0
            self._budgets[job.key] = self._run.budget(step.name, step.name, step.flow.budget, spent)
        return self._budgets[job.key]
