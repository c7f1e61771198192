"""The walk through one flow. It depends only on outcomes, so a resumed walk decides as the first did."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from foldrun.engine.flow.branches import route
from foldrun.engine.flow.host import Host, Visit, run_together
from foldrun.engine.job import (
    NOTHING_NEW,
    Frame,
    GateResult,
    GroupResults,
    Job,
    PositionRange,
    Revision,
    latest,
    work_of,
)
from foldrun.engine.replies import defused
from foldrun.journal.events import Outcome, ResultRef
from foldrun.journal.records import RunStatus
from foldrun.workspace.plan import AgentStep, BaseStep, Flow, Step, groups_with, markers_sought, takes_new

_HALTS = ("failed", "parked")


class WalkResult(Struct, frozen=True, kw_only=True):
    result: GroupResults | None = None
    error: str | None = None
    final: bool = False
    rejected: bool = False
    parked: bool = False
    stops: bool = False
    skips: bool = False  # it ended early by `skip-if`
    last_group_ran: bool = False
    nothing_new: bool = False  # it ended early, since its `each: new` steps found no item


class _LoopRound(Struct):
    """The state of a loop that is repeating."""

    count: int
    critique: tuple[ResultRef, ...]
    redone: PositionRange  # the range of step positions that the loop's earlier rounds used
    kept: Visit  # the outcomes of the group's other steps, when only the looping ones repeat


async def walk(
    flow: Flow, host: Host, frame: Frame, results: GroupResults | None, passed: GateResult | None = None
) -> WalkResult:
    """`passed` is the result of the first step's gates, if the caller has been through them."""
    walker = _Walk(flow, host, frame, results, passed)
    if not walker.always:
        return await walker.run()
    try:
        return await walker.finish(await walker.run())
    except asyncio.CancelledError:
        await walker.run_always(None, None)
        raise


async def run_always_steps(flow: Flow, host: Host, frame: Frame, status: RunStatus) -> None:
    """For a run that ends while no process walks it."""
    await _Walk(flow, host, frame, None, None).run_always(status, None)


class _Walk:
    def __init__(
        self, flow: Flow, host: Host, frame: Frame, results: GroupResults | None, passed: GateResult | None
    ) -> None:
        self._host, self._frame, self._passed = host, frame, passed
        has_always = any(group.has_always for group in flow.groups)
        self.always = groups_with(flow, always=True) if has_always else ()
        self._groups = groups_with(flow, always=False) if has_always else flow.groups
        self._results = results
        self._inherited = results.depth if results else 0
        self._markers = markers_sought(self._groups, frame.markers)
        self._visits = 0
        self._has_new_items = False
        self._rounds = [0] * len(self._groups)
        self._before: dict[int, GroupResults | None] = {}  # by group index: the results that it was handed
        self._began: dict[int, str] = {}  # by group index: the position of its latest visit
        self._last_work: dict[str, ResultRef] = {}  # by step id
        self._loops: dict[int, _LoopRound] = {}  # by the index of the group that loops

    async def run(self) -> WalkResult:
        index, ran = 0, False
        while index < len(self._groups):
            self._before[index] = self._results
            visit = await self._visit(index)
            statuses = {outcome.status for _, outcome in visit}
            if not statuses.isdisjoint(_HALTS) and (ending := await self._ending(visit, index)):
                return ending
            if "again" in statuses:
                index = self._next_round(index, visit)
                continue
            self._loops.pop(index, None)
            self._add_results(visit)
            if self._groups[index].takes_new and self._found_nothing_new(visit):
                if (index := await self._skip_to_next_new(index)) == len(self._groups):
                    return WalkResult(nothing_new=True)
                continue
            ran, ends = "completed" in statuses, _ends(visit)
            if not ends and (picks := self._picked_jobs(visit)):
                visit = await run_together(self._host, picks)
                if ending := await self._ending(visit, index):
                    return ending
                self._add_results(visit)
                ends = _ends(visit)
            if ends:
                await self._skip_after(index, "an earlier step ended the flow")
                stops = any(outcome.stops for _, outcome in visit)
                return WalkResult(result=self._result(), stops=stops, skips=not stops, last_group_ran=ran)
            index += 1
        return WalkResult(result=self._result(), last_group_ran=ran)

    async def finish(self, walked: WalkResult) -> WalkResult:
        if walked.parked:
            return walked
        errors = await self.run_always("failed" if walked.error else "completed", walked.error)
        return replace(walked, error="\n".join(filter(None, [walked.error, *errors]))) if errors else walked

    async def run_always(self, status: RunStatus | None, error: str | None) -> list[str]:
        """Runs every `always:` step, even if another of them fails. Returns their failures."""
        errors, frame = [], self._frame
        for number, group in enumerate(self.always):
            jobs = [
                Job(
                    step=step,
                    key=frame.key.inner(step.id),
                    # The leading 9 sorts `always:` steps after all ordinary steps.
                    position=f"{frame.position}9{number:06}.{place:07}",
                    frame=frame,
                    results=self._results,
                )
                for place, step in enumerate(group.steps)
            ]
            visit = await self._host.run_always(jobs, status, error)
            errors += [
                _failure(job, o) for job, o in visit if o.status != "completed" and not job.step.optional
            ]
            self._add_results(visit)
        return errors

    async def _visit(self, index: int) -> Visit:
        group, repeat = self._groups[index], self._loops.get(index)
        jobs, kept = self._jobs(index), repeat.kept if repeat else []
        if kept:
            jobs = _without(jobs, kept)
        skipped, failed = await route(self._host, group, jobs, self._results) if group.is_routed else ({}, [])
        if self._results and self._results.only_failed:
            skipped |= self._held_back([job for job in jobs if job.step.id not in skipped], self._results)
        to_run = []
        for job in _without(jobs, failed) if failed else jobs:
            if job.step.id in skipped:
                await self._host.skip(job, skipped[job.step.id])
            else:
                to_run.append(job)
        ran = failed + await self._through_gates(to_run) if to_run else failed
        for job, outcome in ran:
            if outcome.ref and not outcome.ref.words:
                self._last_work[job.step.id] = outcome.ref
        if not (kept or failed):
            return ran
        by_id = {job.step.id: (job, outcome) for job, outcome in (*kept, *ran)}
        return [by_id[step.id] for step in group.steps if step.id in by_id]

    def _held_back(self, jobs: list[Job], failed: GroupResults) -> dict[str, str]:
        """The steps that would send what a failed group never wrote, each with the reason.

        A flow that runs as an `always:` step is there to report failures, so it is not held back.
        """
        if self._frame.ending:
            return {}
        reason = f"nothing was sent, since {', '.join(ref.agent for ref in failed.refs)} left no result"
        steps = [job.step for job in jobs if self._host.holds_back(job)]
        for step in steps:
            self._host.warn(f"{step.name} was skipped after a failure: {reason}")
        return {step.id: reason for step in steps}

    async def _through_gates(self, jobs: list[Job]) -> Visit:
        """Gates hold their whole group, so that one refusal leaves all of it undone."""
        if not (gated := [job for job in jobs if job.step.gates and not job.gate_result]):
            return await run_together(self._host, jobs)
        async with asyncio.TaskGroup() as group:
            tasks = {job.key: group.create_task(self._host.pass_gates(job)) for job in gated}
        gate_results = {key: task.result() for key, task in tasks.items()}
        if refused := [job for job in gated if gate_results[job.key].status not in ("passed", "parked")]:
            for job in jobs:
                if (own := gate_results[(job if job in refused else refused[0]).key]).status != "failed":
                    await self._host.skip(job, own.reason)
                elif job not in refused:
                    await self._host.skip(job, f"the gate of {refused[0].step.name} could not be asked")
            return [(job, _refused(job, gate_results[job.key])) for job in refused]
        if any(gate_result.status == "parked" for gate_result in gate_results.values()):
            return [(job, Outcome(status="parked")) for job in gated]
        return await run_together(
            self._host, [replace(job, gate_result=gate_results.get(job.key)) for job in jobs]
        )

    def _jobs(self, index: int) -> list[Job]:
        self._visits += 1
        self._rounds[index] += 1
        jobs = [self._job(index, place, step) for place, step in enumerate(self._groups[index].steps)]
        self._began[index] = jobs[0].position
        return jobs

    def _job(self, index: int, place: int, step: Step) -> Job:
        round_, repeat = self._rounds[index], self._loops.get(index)
        critique: tuple[ResultRef, ...] = ()
        redone = []
        for loop in self._loops.values():
            critique += loop.critique
            redone.append(loop.redone)
        frame = replace(self._frame, file=None) if index and self._frame.file else self._frame
        alone = bool(repeat) and self._loop_start(index, [step]) == index
        return Job(
            step=step,
            key=self._frame.key.inner(step.id).in_round(round_),
            position=self._position(place),
            frame=replace(frame, redone=(*frame.redone, *redone)) if redone else frame,
            results=self._results,
            round=round_,
            last_round=not step.loop or (repeat.count if repeat else 0) >= step.loop.repeats,
            revision=Revision(self._last_work.get(step.id), critique, alone) if critique else None,
            markers=self._markers[index],
            gate_result=None if index else self._passed,
        )

    def _position(self, place: int) -> str:
        return f"{self._frame.position}{self._visits:07}.{place:07}"

    async def _ending(self, visit: Visit, index: int) -> WalkResult | None:
        """How the walk ends here, if it does."""
        failed = [(job, outcome) for job, outcome in visit if outcome.status == "failed"]
        rejected = any(outcome.rejected for _, outcome in failed)
        if not rejected and any(outcome.status == "parked" for _, outcome in visit):
            return WalkResult(parked=True)
        if fatal := [(job, outcome) for job, outcome in failed if outcome.final or not job.step.optional]:
            await self._skip_after(index, "an earlier step failed")
            error = "\n".join(_failure(job, outcome) for job, outcome in fatal)
            return WalkResult(
                error=error, final=any(outcome.final for _, outcome in fatal), rejected=rejected
            )
        for job, outcome in failed:
            if outcome.ref:
                await self._host.settle(job, outcome.ref)
        return None

    async def _skip_after(self, index: int, reason: str) -> None:
        for later in range(index + 1, len(self._groups)):
            for job in self._jobs(later):
                await self._host.skip(job, reason)

    def _found_nothing_new(self, visit: Visit) -> bool:
        """Once any step has taken new items, the flow must go on, or they would be finished half done."""
        self._has_new_items |= any(o.status != "skipped" and takes_new(job.step) for job, o in visit)
        return not (self._has_new_items or _ends(visit)) and any(o.nothing_new for _, o in visit)

    async def _skip_to_next_new(self, index: int) -> int:
        """Return the index of the next group that looks for new items, which may find some."""
        while (index := index + 1) < len(self._groups) and not self._groups[index].takes_new:
            self._before[index] = self._results
            for job in self._jobs(index):
                await self._host.skip(job, NOTHING_NEW)
        return index

    def _next_round(self, index: int, visit: Visit) -> int:
        """Set up the next round, and return the index of the group that it starts from."""
        again = [(job, outcome) for job, outcome in visit if outcome.status == "again"]
        start = self._loop_start(index, [job.step for job, _ in again])
        before = self._loops.get(index)
        self._loops[index] = _LoopRound(
            count=before.count + 1 if before else 1,
            redone=(
                min(self._began[start], before.redone[0] if before else "~"),
                f"{self._frame.position}{self._visits + 1:07}",
            ),
            critique=tuple(outcome.ref for _, outcome in again if outcome.ref),
            kept=[pair for pair in visit if pair[1].status != "again"] if start == index else [],
        )
        self._results = self._before[start]
        return start

    def _loop_start(self, index: int, steps: Sequence[BaseStep]) -> int:
        starts = []
        for step in steps:
            if step.loop and step.loop.back_to is not None:
                starts.append(next(i for i, g in enumerate(self._groups) if g.number >= step.loop.back_to))
            else:
                # The loop starts at the nearest earlier group that routing did not skip.
                ran = (i for i in range(index - 1, -1, -1) if self._before[i + 1] is not self._before[i])
                starts.append(next(ran, index))
        return min(starts)

    def _add_results(self, visit: Visit) -> None:
        refs, earlier = [], self._results
        reviews_earlier_work = has_failures = has_result = False
        for job, outcome in visit:
            has_failures |= outcome.status == "failed"
            if ref := outcome.ref:
                refs.append(ref)
                has_result |= ref.produced
                # A fan-out may hold failures even though it completed: under `tolerate:`, all its items may
                # have failed.
                has_failures |= ref.fanned
                if (loop := job.step.loop) and loop.until and loop.back_to != job.step.group:
                    reviews_earlier_work = True
        if not refs:
            return
        self._results = GroupResults(
            refs=tuple(refs),
            earlier=earlier,
            depth=earlier.depth + 1 if earlier else 1,
            judges=self._own_latest() if reviews_earlier_work else None,
            only_failed=has_failures and not has_result,
        )

    def _picked_jobs(self, visit: Visit) -> list[Job]:
        self._visits += 1
        jobs: list[Job] = []
        for job, outcome in visit:
            if not outcome.picks:
                continue
            team = {d.name: d for d in job.step.delegates} if isinstance(job.step, AgentStep) else {}
            seen: Counter[str] = Counter()
            for pick in outcome.picks:
                seen[first := pick.by.picking(team[pick.agent].id)] += 1
                step = replace(
                    team[pick.agent], instruction=defused(pick.instruction), optional=job.step.optional
                )
                # An agent that one item's reply delegates to works on that item, so the fan-out's replies are
                # hidden from it.
                hidden = {str(job.key)} if job.step.each else set()
                picked = Job(
                    step=step,
                    key=pick.by.picking(team[pick.agent].id, seen[first]),
                    position=self._position(len(jobs)),
                    frame=replace(job.frame, item=pick.item, file=None, hidden=self._frame.hidden | hidden),
                    results=self._results,
                    round=job.round,
                    revision=job.revision and Revision(None, job.revision.critique),
                    markers=job.markers,
                )
                jobs.append(picked)
        return jobs

    def _own_latest(self) -> GroupResults | None:
        """The newest group of this flow, not of its caller, that produced something."""
        group = latest(self._results)
        return group if group and group.depth > self._inherited else None

    def _result(self) -> GroupResults | None:
        return work_of(self._own_latest())


def _refused(job: Job, gate_result: GateResult) -> Outcome:
    why = gate_result.reason
    # The gate could not list the items to approve. The failure is final, since otherwise the flow could
    # continue without the approval.
    if gate_result.status == "failed":
        return Outcome(status="failed", error=why, final=True)
    if job.rejection_repeats:
        return Outcome(
            status="again", ref=ResultRef(key=job.key, agent=job.step.name, produced=False, words=why)
        )
    return Outcome(status="failed", error=why, final=True, rejected=True)


def _without(jobs: list[Job], decided: Visit) -> list[Job]:
    ids = {job.step.id for job, _ in decided}
    return [job for job in jobs if job.step.id not in ids]


def _ends(visit: Visit) -> bool:
    return any(outcome.stops or outcome.skips for _, outcome in visit)


def _failure(job: Job, outcome: Outcome) -> str:
    return f"step {job.step.group} ({job.step.name}): {outcome.error or 'a step with always: cannot wait'}"
