"""Each flow's queue of fires. A fire is one firing of a trigger, and becomes a run unless it is refused."""

from contextlib import suppress

from foldrun.diagnostics import UserError
from foldrun.journal import queries, triggers
from foldrun.journal.control import AlreadyDriven, is_driven, run_lock
from foldrun.journal.database import JournalError
from foldrun.journal.store import Journal
from foldrun.journal.stored import digest
from foldrun.journal.triggers import NewFire, add_fire
from foldrun.runs.background import BackgroundRuns, ShuttingDown
from foldrun.runs.request import SERVER_ORIGIN, RunRequest, new_run_id
from foldrun.triggers import refusals
from foldrun.triggers.flow_files import AllFlowSettings

LONGEST_QUEUE = 1000
QUEUE_FULL = f"{LONGEST_QUEUE} fires of this flow are queued already"


def enqueue(journal: Journal, fire: NewFire, overlap: str) -> int:
    """Queue the fire, or record why not, and return its number. Call it inside a transaction."""
    if fire.delivery and (first := triggers.run_of_delivery(journal, fire.flow, fire.delivery)):
        return add_fire(journal, fire, "duplicate", "this delivery was accepted before", first)
    if fire.flow in fire.chain:
        return _refuse(journal, fire, f"a cycle: {' → '.join([*fire.chain, fire.flow])}")
    queued = triggers.queued_fires(journal, fire.flow, LONGEST_QUEUE)
    if overlap == "skip" and (live := queued[0].run if queued else _live_run(journal, fire.flow)):
        return add_fire(journal, fire, "skipped", f"overlap: run {live} has not ended")
    if fire.trigger == "schedule" and any(earlier.trigger == "schedule" for earlier in queued):
        return add_fire(journal, fire, "skipped", "overlap: an earlier tick is still queued")
    if len(queued) >= LONGEST_QUEUE:
        return _refuse(journal, fire, QUEUE_FULL)
    # The run's id is chosen now, so that after a crash a server can tell whether the run was started.
    return add_fire(journal, fire, "queued", None, new_run_id())


def _refuse(journal: Journal, fire: NewFire, reason: str) -> int:
    refusals.report(journal, fire.flow, reason)
    return add_fire(journal, fire, "refused", reason)


async def start_queued(
    background: BackgroundRuns, journal: Journal, flows: AllFlowSettings, flow: str
) -> bool:
    """Start the flow's queued fires, oldest first. False if the flow is broken and its queue must wait.

    A crash loses no fire: each stays queued until its run exists, and the lock is freed when its holder dies.
    """
    with suppress(AlreadyDriven), run_lock(journal.folder, f"fires-{digest(flow)}", patience=0):
        while queued := triggers.queued_fires(journal, flow, limit=1):
            [fire] = queued
            assert fire.run, "a queued fire has its run's id"
            refusal = None
            if not queries.exists(journal, fire.run):
                if flows.overlap(flow) != "allow" and (live := _live_run(journal, flow)):
                    triggers.set_waiting_reason(journal, flow, f"waiting for run {live} to end")
                    break
                task, origin = triggers.task_of(journal, fire), SERVER_ORIGIN + fire.trigger
                after = triggers.followed_by(journal, fire)
                request = RunRequest(
                    target=f"flow:{flow}", id=fire.run, origin=origin, task=task, after=after
                )
                problem = await _try_start(background, request)
                refusal = problem if problem and not queries.exists(journal, fire.run) else None
            if refusal:
                with journal.db.transaction():
                    refusals.report(journal, flow, refusal)
            # A fire with a `reason` has been waiting in the queue. It stays queued if an edit has broken the
            # flow, so that it can run once the flow is fixed.
            if refusal and fire.reason and flow in flows.by_name:
                triggers.set_waiting_reason(journal, flow, refusal)
                return False
            triggers.dequeue(journal, fire, refusal=refusal)
    return True


async def _try_start(background: BackgroundRuns, request: RunRequest) -> str | None:
    """Return why the flow cannot start, or None if it has started."""
    try:
        await background.start(request)
    except (JournalError, AlreadyDriven, ShuttingDown):
        raise  # the flow is not at fault, so the fire stays queued
    except UserError as error:
        return refusals.reason_of(error)
    return None


def _live_run(journal: Journal, flow: str) -> str | None:
    """A run of the flow that is going on, or will go on by itself. Tests and replays do not count."""
    for run in queries.unfinished_runs(journal, flow):
        if run.is_test or (spec := journal.spec(run.id)).replay:
            continue
        server_resumes_it = spec.origin.startswith(SERVER_ORIGIN) and not run.is_asked_to_stop
        if run.status == "parked" or server_resumes_it or is_driven(journal.folder, run.id):
            return run.id
    return None
