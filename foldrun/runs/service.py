"""Starts, reruns and resumes runs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec.json import decode
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.job import Failed
from foldrun.journal import control, outward, seen
from foldrun.journal.batches import ended_with_batches, state_of
from foldrun.journal.control import AlreadyDriven, run_lock
from foldrun.journal.events import Checked
from foldrun.journal.records import Notice, Watcher
from foldrun.journal.schema import MIGRATIONS
from foldrun.journal.store import Journal
from foldrun.journal.stored import OutlineStep, RunSpec, encode
from foldrun.messages import Json
from foldrun.runs.budgets import new_budgets
from foldrun.runs.control import end_pauses, record_stall
from foldrun.runs.execute import Driver, Execution
from foldrun.runs.formatting import plural
from foldrun.runs.preflight import slots_of
from foldrun.runs.read import NOT_ENDED
from foldrun.runs.request import SERVER_ORIGIN, RunRequest, new_run_id
from foldrun.workspace.limits import refuse_long_text
from foldrun.workspace.names import fold
from foldrun.workspace.plan import Plan, declared_steps, every_step, secrets_used, wants_batch
from foldrun.workspace.schemas import bind_inputs


class RunService:
    """Each method returns the run's id once the run has completed, failed, parked or been stopped."""

    def __init__(
        self, root: Path, watch: Watcher, driver_for: Callable[[RunRequest | RunSpec], Driver]
    ) -> None:
        self._root, self._watch, self._driver_for = root, watch, driver_for

    async def start(self, request: RunRequest) -> str:
        """A request that is refused leaves no run in the journal."""
        return (await self.start_with_checks(request))[0]

    async def start_with_checks(self, request: RunRequest) -> tuple[str, list[Checked | Failed]]:
        """Also returns the verdict of each of the request's `checks` on the result."""
        request = _checked_sample(request)
        driver = self._driver_for(request)
        plan, warnings = driver.plan(self._root, request)
        inputs = bind_inputs(plan.flow.inputs, request.inputs, typed=request.typed, root=self._root)
        notices = [f"{plural(len(warnings), 'warning')}: see `foldrun check`"] if warnings else []
        execution = await self._begin(driver, plan, _spec(plan, request, inputs), request, notices)
        return execution.id, execution.verdicts

    async def rerun(
        self, name: str, changes: RunRequest, redo_from: int | None = None, *, is_retry: bool = False
    ) -> str:
        """Start the same request again on today's files. What `changes` sets replaces the earlier value.

        A retry takes that run's items and the definitions that a resume would, so no edit is paid for.
        """
        changes = _checked_sample(changes)
        with closing(Journal(self._root)) as journal:
            parent = journal.find(name)
            # Taking the lock fails for a live run, which may still make outward calls.
            with run_lock(journal.folder, parent):
                earlier = journal.spec(parent)
            if is_retry and earlier.sample and not changes.sample:
                problem = f"run {parent} was a sample, and a real retry would pass its few items for all"
                raise UserError(problem, "rerun it to take every item")
            _require_no_open_batch(journal, parent)
            if not (changes.test or changes.sample):
                _require_no_held_items(journal, parent, earlier)
            lineage, ancestors = earlier.lineage or parent, [parent, *earlier.ancestors]
            # Results of its own ancestors are preferred to those of other branches of the lineage.
            related = dict.fromkeys([*ancestors, *journal.lineage(lineage)])
            reusable = [run_id for run_id in related if _may_reuse(journal, run_id, changes.test)]
            if name.strip().lower() == "last" and not (reusable or changes.test or changes.sample):
                _require_nothing_sent(journal, parent)
        request = _rerun_request(earlier, changes)
        driver = self._driver_for(request)
        if is_retry:
            with closing(Journal(self._root)) as journal:
                plan, _ = driver.plan_again(journal, parent, earlier, retry=True)
        else:
            plan, _ = driver.plan(self._root, request)
        groups = sorted({step.group for step in declared_steps(plan.flow)})
        if redo_from is not None and redo_from not in groups:
            hint = f"it has {', '.join(map(str, groups))}"
            raise UserError(f"{plan.flow.name} has no group {redo_from}", hint)
        spec = _rerun_spec(plan, request, dict(_inputs_given(plan, earlier, parent)), self._root)
        spec.lineage, spec.ancestors, spec.reuses, spec.redo_from = lineage, ancestors, reusable, redo_from
        spec.is_retry = is_retry
        no_reuse = f"run {parent} was a test or a replay, so this one pays and sends as a new run does"
        notices = [] if reusable else [no_reuse]
        if earlier.sample and not request.sample:
            notices.insert(0, f"run {parent} was a sample, and this one takes every item")
        return (await self._begin(driver, plan, spec, request, notices)).id

    async def resume(self, name: str, changes: RunRequest) -> str:
        """Continue a run, and try its failed steps again. `changes` may name another provider or budget."""
        with closing(Journal(self._root)) as journal:
            with run_lock(journal.folder, run_id := journal.find(name)):
                before = journal.summary(run_id)
                if before.status == "completed":
                    self._watch(Notice(f"run {run_id} had already completed"))
                    return run_id
                if before.status != "running" and not before.resumable:
                    hint = f"try `foldrun rerun {run_id}`"
                    raise UserError(f"run {run_id} cannot be resumed: {before.error}", hint)
                spec = journal.spec(run_id)
                spec.provider = changes.provider or spec.provider
                if changes.budget is not None:
                    spec.budgets |= new_budgets(journal, run_id, changes.budget)
                end_pauses(journal, run_id, changes.author)
                # A resume that collects a batch does not retry failed steps. Otherwise an item that always
                # fails would start a new batch each time, and the run would never end.
                retry = before.status in ("failed", "stopped") or not _has_batches(journal, run_id)
                execution = await self._continue(journal, run_id, spec, retry=retry)
            await self._follow_decisions(journal, execution)
        return run_id

    async def carry_on(self, run_id: str) -> str:
        """Continue a run after a decision. If another process owns the run, that one sees the decision."""
        with closing(Journal(self._root)) as journal:
            await self._follow_decisions(journal, await self._continue_if_free(journal, run_id))
        return run_id

    async def wait_for_batch(self, run_id: str) -> str:
        """Wait until one of the run's batches has ended, and continue the run."""
        from foldrun.runs.batches import BatchWait

        with closing(Journal(self._root)) as journal:
            spec = journal.spec(run_id)
            plan, _ = self._driver_for(spec).plan_again(journal, run_id, spec, retry=False)
            has_ended = await BatchWait(journal, run_id, plan, self._watch).until_one_ends()
        return await self.carry_on(run_id) if has_ended else run_id

    async def finish_stopped(self, run_id: str) -> str:
        """For a run that was stopped while no process had it: run its `always:` steps, cancel its batches."""
        with closing(Journal(self._root)) as journal, run_lock(journal.folder, run_id):
            ran_always = journal.ending(run_id).stopped_at == journal.fence(run_id)
            if journal.summary(run_id).status == "stopped" and not ran_always:
                await self._continue(journal, run_id, journal.spec(run_id), retry=False, is_stopped=True)
            else:
                await self._collect_leftovers(journal, run_id, stop=True)
        return run_id

    async def collect_leftovers(self, run_id: str) -> str:
        """For a run that ended before its batches did. If this fails, its record still tells of them."""
        with (
            closing(Journal(self._root)) as journal,
            suppress(UserError),
            run_lock(journal.folder, run_id, patience=0),
        ):
            await self._collect_leftovers(journal, run_id, stop=False)
        return run_id

    async def _collect_leftovers(self, journal: Journal, run_id: str, *, stop: bool) -> None:
        from foldrun.runs.batches import collect_leftovers

        if journal.summary(run_id).status not in NOT_ENDED:
            spec = journal.spec(run_id)
            plan, _ = self._driver_for(spec).plan_again(journal, run_id, spec, retry=False)
            await collect_leftovers(journal, run_id, plan, self._watch, stop=stop)

    async def _begin(
        self, driver: Driver, plan: Plan, spec: RunSpec, request: RunRequest, notices: list[str]
    ) -> Execution:
        execution = Execution(request.id or new_run_id(), driver, plan, spec, self._watch, request)
        await driver.connect(plan.root)
        folder = execution.resources.folder
        spec.task = spec.task and folder.secrets.mask(spec.task)
        spec.inputs.update(decode(folder.secrets.mask(encode(spec.inputs))))
        with closing(Journal(plan.root)) as journal:
            if not spec.test and any(wants_batch(step, spec.batch) for step in every_step(plan.flow)):
                # Collect the batches that ended runs left open, so that this run can reuse their replies.
                for other in ended_with_batches(journal, plan.flow.name):
                    await self.collect_leftovers(other)
            with run_lock(journal.folder, execution.id):
                for name, file in spec.files.items():
                    folder.add_input(name, Path(file))
                journal.create(
                    execution.id, plan.flow.name, spec, plan.sources, listed=request.stand_in is None
                )
                await execution.run(journal, notices)
                last = execution
                if execution.walks_again:
                    last = await self._continue(journal, execution.id, spec, retry=False)
            await self._follow_decisions(journal, last)
        return execution

    async def _continue(
        self, journal: Journal, run_id: str, spec: RunSpec, *, retry: bool, is_stopped: bool = False
    ) -> Execution:
        driver = self._driver_for(spec)
        plan, notices = driver.plan_again(journal, run_id, spec, retry=retry)
        execution = Execution(run_id, driver, plan, spec, self._watch, RunRequest(target=spec.target))
        if _has_batches(journal, run_id) and not retry:
            notices = []  # these were shown before, and would be repeated after every batch
        await driver.connect(plan.root)
        notes = journal.ending(run_id).lasting_notes
        journal.save_setup(run_id, spec, plan.sources)
        journal.take_over(run_id, walks_again=not is_stopped)
        execution.is_stopped = is_stopped
        await execution.run(journal, notices, notes, retry=retry)
        if execution.walks_again:
            return await self._continue(journal, run_id, spec, retry=False)
        return execution

    async def _continue_if_free(self, journal: Journal, run_id: str) -> Execution | None:
        with suppress(AlreadyDriven), run_lock(journal.folder, run_id):
            if journal.summary(run_id).status in NOT_ENDED:
                try:
                    return await self._continue(journal, run_id, journal.spec(run_id), retry=False)
                except UserError as error:
                    with suppress(UserError):  # the journal may be what failed, so this write may fail too
                        record_stall(journal, run_id, error)
                    raise
        return None

    async def _follow_decisions(self, journal: Journal, execution: Execution | None) -> None:
        """Call this after releasing the lock: whoever decided while it was held could not resume the run."""
        run_to_report = execution and execution.notifies and execution.id
        while execution and execution.open_gates:
            waiting = control.waiting_gates(journal.db, journal.number(execution.id))
            if execution.open_gates <= {gate.id for gate in waiting}:
                break
            execution = await self._continue_if_free(journal, execution.id)
        # Notifications are sent after the run's lock is released, so that a slow channel cannot block others
        # from resuming the run.
        if run_to_report:
            from foldrun.runs.notifications import send_pending

            await send_pending(journal, run_to_report)


def _checked_sample(request: RunRequest) -> RunRequest:
    if request.sample is None:
        return request
    if request.sample < 1:
        raise UserError("a sample needs at least one item")
    if request.record or request.replay:
        raise UserError("--sample does not go with --record or --replay", "a recording is of a whole run")
    if request.mark_seen:
        raise UserError("--sample does not go with --mark-seen", "a sample marks nothing")
    return replace(request, test=True)


def _has_batches(journal: Journal, run_id: str) -> bool:
    return bool(state_of(journal, journal.number(run_id)).open)


def _require_no_open_batch(journal: Journal, run_id: str) -> None:
    if _has_batches(journal, run_id) and journal.summary(run_id).status in NOT_ENDED:
        hint = f"first `foldrun resume {run_id} --wait`, or `foldrun stop {run_id}`"
        raise UserError(f"run {run_id} waits for a batch, whose calls a rerun would pay for again", hint)


def _require_no_held_items(journal: Journal, run_id: str, spec: RunSpec) -> None:
    if not spec.test and any(taking.digest for taking in seen.takings(journal.db, journal.number(run_id))):
        from foldrun.engine.steps.new_items import live_runs

        if run_id in live_runs(journal, journal.summary(run_id).flow):
            problem = f"run {run_id} is waiting and holds its new items, so a rerun would not work on them"
            raise UserError(problem, f"first `foldrun stop {run_id}`")


def _require_nothing_sent(journal: Journal, trial: str) -> None:
    """After a test or a replay, `last` may well be meant for the real run before it."""
    if real := outward.last_run_that_sent(journal.db, journal.summary(trial).flow):
        problem = f"the last run was a test or a replay, so its rerun would repeat what run {real} sent"
        hint = f"`foldrun rerun {real}` sends nothing twice; to send it all again, `foldrun rerun {trial}`"
        raise UserError(problem, hint)


def _rerun_request(earlier: RunSpec, changes: RunRequest) -> RunRequest:
    return replace(
        changes,
        target=earlier.target,
        host_session=earlier.host_session,
        after=earlier.after,
        fresh=earlier.fresh,
        batch=changes.batch or (earlier.batch and not changes.test),
        task=earlier.task if changes.task is None else changes.task,
        provider=changes.provider or earlier.provider,
        profile=changes.profile or earlier.profile,
        budget=earlier.budgets.get("") if changes.budget is None else changes.budget,
    )


def _rerun_spec(plan: Plan, request: RunRequest, kept: dict[str, Json], root: Path) -> RunSpec:
    """The earlier run's inputs in `kept` are JSON values, but the request's are still text to be parsed."""
    schemas, given = plan.flow.inputs, set(map(fold, request.inputs))
    stated = {name: schema for name, schema in schemas.items() if name not in kept or fold(name) in given}
    inputs = bind_inputs(schemas, kept | bind_inputs(stated, request.inputs, root=root), typed=True)
    return _spec(plan, replace(request, inputs=kept | dict(request.inputs)), inputs)


def _spec(plan: Plan, request: RunRequest, inputs: dict[str, Json]) -> RunSpec:
    if request.record and request.replay:
        raise UserError("--record and --replay do not go together")
    if request.sample and not plan.flow.groups:
        raise UserError("--sample is for flows, since a program makes its own loops", "use --test")
    refuse_long_text(len((request.task or "").encode(errors="replace")), "the task")
    files = {name: value for name, value in inputs.items() if value and _is_file(plan, name)}
    return RunSpec(
        format=len(MIGRATIONS),
        target=plan.target,
        date=_today(plan, request),
        origin=request.origin,
        task=request.task,
        after=request.after,
        inputs=inputs | {name: f"inputs/{name}" for name in files},
        files=files,
        stated=[name for name in inputs if fold(name) in map(fold, request.inputs)],
        provider=request.provider,
        profile=request.profile,
        budgets={} if request.budget is None else {"": request.budget},
        host_session=request.host_session,
        test=request.test,
        batch=request.batch,
        mark_seen=request.mark_seen,
        sample=request.sample,
        fresh=request.fresh,
        record=str(request.record.absolute()) if request.record else None,
        replay=str(request.replay.absolute()) if request.replay else None,
        slots=slots_of(plan.flow),
        secrets=sorted(secrets_used(plan.flow)),
        outline=[
            OutlineStep(step.id, step.name, step.group, step.always)
            for group in plan.flow.groups
            for step in group.steps
        ],
    )


def _today(plan: Plan, request: RunRequest) -> str:
    """The date in the flow's time zone. With none, a schedule keeps UTC, and other runs the machine's."""
    if zone := plan.flow.timezone:
        from datetime import datetime
        from zoneinfo import ZoneInfo

        return datetime.now(ZoneInfo(zone)).date().isoformat()
    is_tick = request.origin == SERVER_ORIGIN + "schedule"
    return time.strftime("%Y-%m-%d", time.gmtime() if is_tick else time.localtime())


def _inputs_given(plan: Plan, earlier: RunSpec, run_id: str) -> Iterator[tuple[str, Json]]:
    """Leaves out the defaults, which may have been edited. A file that is gone comes from the run's copy."""
    for name in filter(plan.flow.inputs.__contains__, earlier.stated):
        if file := earlier.files.get(name):
            copy = plan.root / ".foldrun/runs" / run_id / "inputs" / name
            yield name, file if os.path.isfile(file) else str(copy)
        else:
            yield name, earlier.inputs[name]


def _is_file(plan: Plan, name: str) -> bool:
    return plan.flow.inputs.get(name, {}).get("type") == "file"


def _may_reuse(journal: Journal, run_id: str, test: bool) -> bool:
    with suppress(UserError):  # it has been pruned
        spec = journal.spec(run_id)
        return not spec.replay and (test or not spec.test)
    return False
