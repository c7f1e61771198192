"""One step or instance from start to end: attempts, the clock, checks, retries and `on-fail`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.agent.model_calls import charge_calls_in_flight
from foldrun.engine.effects import RECORD_AGAIN, Drift, NotRecorded
from foldrun.engine.job import FINAL_CAUSES, Done, Failed, Job
from foldrun.engine.markers import Presence, approves, is_flag, is_value, stands_alone, value_approves
from foldrun.engine.replies import has_several_values, read_picks, read_value
from foldrun.engine.run import ActiveStep, Run, new_row, worktree_of
from foldrun.engine.steps.files import size_of_files
from foldrun.engine.steps.handoff import presence_in
from foldrun.engine.steps.verify import verify, with_exits
from foldrun.journal.database import JournalError
from foldrun.journal.events import Failure, Outcome, Pick, ResultRef, Settled
from foldrun.journal.keys import StepKey
from foldrun.journal.run_log import StepLog
from foldrun.journal.step_totals import clear_totals
from foldrun.journal.stored import StepRow, digest
from foldrun.workspace.plan import AgentStep, FlowStep, own_markers

StepWork = Callable[[ActiveStep], Awaitable[Done | Failed]]
SETTLED = "settled"
REPORT_IN_FEEDBACK = 20_000


async def run_step(run: Run, job: Job, body: StepWork) -> Outcome:
    if run.batches and run.batches.holds(job.key):
        return Outcome(status="parked")
    rescue = _rescue_job(job)
    rescuer = run.log.saved(rescue.key) if rescue else None
    row = run.log.saved(job.key)
    # A resume does not retry a failed step whose `on-fail` agent is at work or has completed.
    is_open = row and _is_open(run, row) and (rescuer is None or _may_retry(run, rescuer))
    if row is None or is_open or _is_for_another_ending(job, row):
        row = await _attempts(_activate(run, job, row), body)
    if rescue is None or row.record.status != "failed" or row.state.again or row.state.cause in FINAL_CAUSES:
        if rescuer:
            rescuer.state.replaced = True
            run.log.save(rescuer)
        return outcome_of(job, row)
    row.state.replaced = True
    run.log.save(row)
    failure = f"You are taking this step over from {job.step.name}, which failed: {_feedback(row)}"
    return await run_step(run, replace(rescue, takeover=failure), body)


def settle(run: Run, key: StepKey) -> None:
    StepLog(run.log, key).write(SETTLED, Settled())


def skip(run: Run, job: Job, reason: str) -> None:
    row = new_row(job)
    row.record.status, row.record.note = "skipped", reason
    if run.log.resumed and not run.working:
        # The skip was already shown before this resume, so it is saved without notifying the live view.
        run.log.save(row)
    else:
        ActiveStep(run, job, row, StepLog(run.log, job.key)).save()


def _rescue_job(job: Job) -> Job | None:
    if (step := job.step.on_fail) is None:
        return None
    position = f"{job.position}~"
    frame = replace(job.frame, redone=(*job.frame.redone, (job.position, position)))
    return replace(job, step=step, key=job.key.taken_over_by(step.id), position=position, frame=frame)


def _is_open(run: Run, row: StepRow) -> bool:
    return row.record.status not in ("completed", "failed", "skipped") or _may_retry(run, row)


def _is_for_another_ending(job: Job, row: StepRow) -> bool:
    return job.step.always and job.frame.ending is not None and row.state.ending != job.frame.ending.id


def _may_retry(run: Run, row: StepRow) -> bool:
    if row.record.status != "failed" or row.state.again:
        return False
    return run.retries_failures and not run.log.step(StepKey(row.record.key)).has(SETTLED)


async def _attempts(active: ActiveStep, body: StepWork) -> StepRow:
    run, job, record, state = active.run, active.job, active.row.record, active.row.state
    while True:
        active.save()
        ending = await _attempt(active, body)
        if isinstance(ending, Done):
            complete(active, ending)
            break
        if ending.cause == "parked":
            record.status, state.worked = "waiting", active.age
            break
        if ending.cause == "rejected" and job.fan_out and not job.share:
            record.status, record.note, state.skips = "skipped", run.mask(ending.reason), True
            break
        if ending.cause == "nothing-new":
            record.status, record.note, state.cause = "skipped", ending.reason, ending.cause
            break
        record.error, record.result, state.overflow = run.mask(ending.reason), ending.report, ending.overflow
        failure = Failure(record.error, ending.cause, ending.kind, ending.overflow)
        active.log.write(f"{active.attempt}/failed", failure)
        if not _tries_again(active, ending):
            loop = job.step.loop
            record.status, state.cause, state.kind = "failed", ending.cause, ending.kind
            state.again = bool(loop and not loop.until and not job.last_round and ending.cause == "check")
            break
        active.retrying(f"attempt {record.attempts} failed, trying again: {record.error.splitlines()[0]}")
        _next_attempt(active.row)
        active.clock_began = time.monotonic()
    _leave(active)
    return active.row


def _tries_again(active: ActiveStep, failure: Failed) -> bool:
    attempt = active.row.record.attempts
    if failure.cause in (*FINAL_CAUSES, "spent"):
        return False
    # The recorded run may have been resumed and so had more attempts than `retry` allows. A replay makes
    # those attempts too.
    replay, key = active.run.replay, active.job.key
    recorded = replay and any(replay.has(key, f"a{attempt + 1}/{first}") for first in ("opening", "script"))
    return bool(recorded) or attempt < active.row.state.last_attempt


def _leave(active: ActiveStep) -> None:
    active.row.record.ended_at = None if active.row.record.status == "waiting" else time.time()
    active.save()
    active.run.active_steps.pop(active.log.key, None)


def _activate(run: Run, job: Job, saved: StepRow | None) -> ActiveStep:
    run.working = True
    row, step = saved or new_row(job), job.step
    record, state = row.record, row.state
    if saved is None:
        record.attempts, record.started_at = 1, time.time()
        state.last_attempt = 1 + step.retry
    elif _is_for_another_ending(job, row):
        _next_attempt(row)
        state.last_attempt, state.feedback = record.attempts + step.retry, None
    elif record.status == "failed":
        if state.cause in ("work", "check"):
            _next_attempt(row)
        state.last_attempt, state.worked = record.attempts + step.retry, 0
    record.status, record.error, record.result, record.ended_at = "running", None, None, None
    state.cause, state.replaced, state.overflow = None, False, False
    state.ending = job.frame.ending.id if job.frame.ending else ""
    if isinstance(step, AgentStep):
        candidate = run.candidate(step) or step.model
        record.model, record.model_from = candidate.model, step.model.model_from
        record.effort = candidate.effort
        record.effort_from = step.model.effort_from or (step.model.model_from if candidate.effort else None)
        record.delegates = [delegate.name for delegate in step.delegates] or None
    active = run.active_steps[job.key] = ActiveStep(run, job, row)
    if saved:
        clear_totals(row)
        for body in active.log.bodies():
            active.count(body)
    if isinstance(step, AgentStep):
        active.budgets += run.budget(
            f"agent:{step.name}", step.name, step.agent.budget, lambda: active.spent, str(job.key)
        )
        charge_calls_in_flight(active)
    return active


def _next_attempt(row: StepRow) -> None:
    row.state.feedback = _feedback(row)
    row.state.worked = 0
    row.record.attempts += 1
    row.record.error = row.record.result = None


def _feedback(row: StepRow) -> str:
    error, report = row.record.error, row.record.result
    return f"{error}\n\nThe reply was:\n{report[:REPORT_IN_FEEDBACK]}" if report else f"{error}"


async def _attempt(active: ActiveStep, body: StepWork) -> Done | Failed:
    job, replay = active.job, active.run.replay
    has_timeout = job.step.timeout and not replay
    room = active.run.resources.memory_limit.hold(size) if (size := size_of_files(active)) else nullcontext()
    try:
        # Memory for the step's files is reserved before the timeout starts, so waiting for it does not use up
        # the step's time.
        async with room, _clock(active) if has_timeout else nullcontext() as active.clock:
            ending = await body(active)
            if replay and replay.has(job.key, f"{active.attempt}/verify{len(job.step.verify)}"):
                raise Drift(f"the recording has a check of {job.key} that is gone", RECORD_AGAIN)
            if isinstance(ending, Done) and job.step.verify and not ending.described_only:
                ending = await verify(active, ending) or ending
            if isinstance(ending, Done) and job.step.exit_commands and not ending.described_only:
                ending = await with_exits(active, ending)
            if isinstance(ending, Done) and job.step.saves and not (job.fan_out or replay):
                from foldrun.engine.steps.save import save_reply

                save_reply(active.run, job, ending)
        if active.row.record.branch and (tree := await worktree_of(active.run, job)):
            await active.run.folder.copy_branch(tree)
        return ending
    except JournalError:
        raise
    except Drift as drift:
        # If the recording lacks the call because that attempt failed, the replay fails in the same way.
        then = replay and replay.get(job.key, f"{active.attempt}/failed", Failure)
        if then and isinstance(drift, NotRecorded):
            return Failed(then.reason, then.cause, kind=then.kind, overflow=then.overflow)
        return Failed(str(drift), "final")
    except UserError as error:
        return Failed(str(error), "paused")
    except OSError as error:
        if active.clock and active.clock.expired():
            return _timed_out(active, job)
        where = f": {error.filename}" if error.filename else ""
        return Failed(f"{error.strerror or error}{where}", "paused")


def _clock(active: ActiveStep) -> asyncio.Timeout:
    return asyncio.timeout((active.job.step.timeout or 0) - active.row.state.worked)


def _timed_out(active: ActiveStep, job: Job) -> Failed:
    reason = f"timed out after {job.step.timeout:g}s"
    if not isinstance(job.step, FlowStep):
        return Failed(reason, kind="timeout")
    if active.run.batches:
        active.run.batches.withdraw(job.key)
    inside = [key for key in active.run.active_steps if job.key.contains(key)]
    _fail_all(active.run, inside, f"{job.step.name} {reason}")
    return Failed(reason, "paused", kind="timeout")  # so a resume keeps the inner steps that finished


def abandon(run: Run, key: StepKey | None, what_happened: str) -> None:
    """Put on the record that a step, or with no key every step, has been cancelled."""
    is_flow = key and key in run.active_steps and isinstance(run.active_steps[key].job.step, FlowStep)
    keys = [
        each for each in run.active_steps if key in (None, each) or (key and is_flow and key.contains(each))
    ]
    _fail_all(run, keys, f"it {what_happened}")


def _fail_all(run: Run, keys: list[str], error: str) -> None:
    for active in map(run.active_steps.__getitem__, keys):
        active.row.record.status, active.row.record.error, active.row.state.cause = "failed", error, "paused"
        _leave(active)


def complete(active: ActiveStep, done: Done) -> None:
    job = active.job
    record, state, step = active.row.record, active.row.state, job.step
    record.status, record.result, record.data = "completed", done.text, done.data
    state.markers = (_flags(active, done) | (done.markers or {})) or None
    if step.json and not isinstance(step, FlowStep) and has_several_values(done.text):
        active.note(f"a reply of {step.name} has JSON fences that differ, and the last one was taken")
    if step.steer:
        _tell_peer(active, job, step.steer, done.text)
    if step.loop and (until := step.loop.until) and not _approves(active, until, done):
        if job.last_round:
            record.status, state.cause = "failed", "work"
            record.error = f"still not {until} after {step.loop.repeats + 1} rounds"
        else:
            state.again, record.note = True, f"not {until}, so the work goes round again"
        return
    exits = (marker for marker in own_markers(step) if marker.option != "until")
    given = {marker.option for marker in exits if presence_in(marker.text, active.row, json=step.json)}
    state.stops, state.skips = done.stops or "stop-if" in given, done.skips or "skip-if" in given
    if state.skips and job.fan_out:
        record.status = "skipped"
        if "skip-if" in step.exit_commands and not isinstance(step, FlowStep):
            record.note = "the command of its skip-if: said yes"
        else:
            record.note = "its flow left it out" if done.skips else f"its reply has {step.skip_if}"
    elif isinstance(step, AgentStep) and step.delegates:
        state.picks, ignored = read_picks(done.text, [delegate.name for delegate in step.delegates])
        record.picks = [agent for agent, _ in state.picks]
        if ignored:
            record.note = f"{step.name}'s reply also named, to no effect: {', '.join(ignored)}"
            active.note(record.note)


def _flags(active: ActiveStep, done: Done) -> dict[str, int]:
    """The markers that a JSON result sets to true. They rank below one that it gives as a value."""
    markers = [*active.job.markers, *own_markers(active.job.step)]
    if not markers or active.run.reads_loosely:
        return {}
    parsed = read_value(done.text, None) if done.data is None and done.text.startswith("{") else done
    data = parsed.data if isinstance(parsed, Done) else None
    return {marker.text: int(Presence.APPEARS) for marker in markers if is_flag(marker.text, data)}


def _tell_peer(active: ActiveStep, job: Job, agent: str, reply: str) -> None:
    slots = active.run.spec.slots
    nearest = (agent, f"{job.frame.flow}/{agent}", *(slot for slot in slots if slot.endswith(f"/{agent}")))
    if slot := next((slot for slot in nearest if slot in slots), None):
        active.run.inbox.post(digest(job.key, 6), slot, job.step.name, reply, peer=True)
    else:
        active.note(f"{job.step.name} cannot steer {agent}, which has no step in this run")


def _approves(active: ActiveStep, marker: str, done: Done) -> bool:
    in_value, in_text = (is_value, stands_alone) if active.run.reads_loosely else (value_approves, approves)
    return (active.job.step.json and in_value(marker, done.data)) or in_text(marker, done.text)


def outcome_of(job: Job, row: StepRow) -> Outcome:
    record, state = row.record, row.state
    if record.status == "waiting":
        return Outcome(status="parked")
    # A fold's call that overflowed the context window is recorded as skipped. It is not returned as skipped,
    # because a resume must see the overflow to split the input into smaller shares.
    if record.status == "skipped" and not state.overflow:
        return Outcome(status="skipped", stops=state.stops, nothing_new=state.cause == "nothing-new")
    completed = record.status == "completed"
    return Outcome(
        status="again" if state.again else "completed" if completed else "failed",
        ref=ResultRef(
            key=job.key,
            agent=record.agent,
            produced=completed and bool(record.result and record.result.strip()),
            json=job.step.json or record.data is not None,
        ),
        error=record.error,
        final=state.cause in FINAL_CAUSES,
        rejected=state.cause == "rejected",
        stops=state.stops,
        skips=state.skips,
        overflow=state.overflow,
        picks=tuple(Pick(job.key, agent, instruction, job.frame.item) for agent, instruction in state.picks),
    )
