"""What the steps of one run share, and what one step carries through its attempts."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from foldrun.engine.agent.warm_up import WarmUp
from foldrun.engine.budget import Budget, CallEstimate
from foldrun.engine.effects import (
    Earlier,
    EffectRequest,
    Effects,
    Given,
    Recorder,
    Replay,
    ResultSource,
    StandIn,
)
from foldrun.engine.inbox import Inbox, framed
from foldrun.engine.job import Failed, Job
from foldrun.engine.ledgers import Ledgers
from foldrun.engine.memory_limit import MemoryLimit
from foldrun.engine.models import Candidate, Models
from foldrun.engine.stored_files import StoredFiles
from foldrun.journal.earlier_runs import EarlierRuns
from foldrun.journal.events import Answered, Attached, Body, Failure, Heard, Items, Lost, Note, Ran, Retry
from foldrun.journal.records import Activity, Download, Notice, RunStatus, StepChanged, StepRecord, Watcher
from foldrun.journal.run_log import RunLog, StepLog
from foldrun.journal.step_totals import add_call
from foldrun.journal.stored import RunSpec, StepRow, StepState
from foldrun.messages import StoredFile
from foldrun.providers.choice import Variables
from foldrun.providers.registry import Providers
from foldrun.system.run_folder import RunFolder
from foldrun.system.secrets import Secrets
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.toolbox import Toolbox
from foldrun.workspace.plan import (
    AgentStep,
    CliStep,
    Plan,
    checks_are_confined,
    scripts_are_confined,
    secrets_used,
)

if TYPE_CHECKING:
    from foldrun.engine.batches.calls import Batches
    from foldrun.system.worktrees import Worktree


class RunReport(Struct):
    """What a run's steps have to tell whoever ends it. A cluster's workers each send one back."""

    notes: dict[str, None] = {}  # for the closing summary, in order and once each
    open_gates: set[str] = set()
    exhausted: set[str] = set()  # the keys of the budgets that ran out
    has_saved: bool = False  # reuse, a cache or a batch saved money, so the savings must be totalled

    def add(self, other: "RunReport") -> None:
        self.notes |= other.notes
        self.open_gates |= other.open_gates
        self.exhausted |= other.exhausted
        self.has_saved |= other.has_saved


class Resources:
    """What one process keeps open for a run: secrets, providers, tool connections and the run's folder."""

    def __init__(self, run_id: str, plan: Plan, spec: RunSpec, watch: Watcher) -> None:
        self.plan, self.spec = plan, spec
        secrets = Secrets(plan.root, plan.sources.values())
        secrets.declare(
            [*secrets_used(plan.flow), *(plan.flow.notify.url_variables if plan.flow.notify else ())]
        )
        providers = Providers(
            Variables.of(secrets), secrets.withhold, lambda *state: watch(Download(*state)), plan.root
        )
        self.models = Models(providers, plan, spec.provider, spec.profile)
        self.folder = RunFolder(
            plan.root,
            run_id,
            library=plan.library,
            secrets=secrets,
            date=spec.date,
            inputs=spec.inputs,
            test=spec.test,
            confine_scripts=scripts_are_confined(plan.flow),
            confine_checks=checks_are_confined(plan.flow),
        )
        # Steps with the same settings share an environment, and with it their folder and tools.
        self.step_env = cache(partial(StepEnvironment, self.folder))
        self.memory_limit = MemoryLimit()
        self.toolbox = Toolbox(offline=bool(spec.replay))
        self.estimates: defaultdict[tuple[str, str], CallEstimate] = defaultdict(
            CallEstimate
        )  # by step and agent

    async def aclose(self) -> None:
        await asyncio.gather(self.toolbox.aclose(), self.models.providers.aclose(), self.folder.aclose())


class Run:
    def __init__(
        self,
        resources: Resources,
        log: RunLog,
        watch: Watcher,
        inbox: Inbox,
        *,
        replay: Replay | None = None,
        stand_in: StandIn | None = None,
        retries_failures: bool = False,
    ) -> None:
        self.resources, self.log, self.watch, self.inbox = resources, log, watch, inbox
        self.plan, self.spec, self.folder = resources.plan, resources.spec, resources.folder
        self.replay, self.stand_in, self.retries_failures = replay, stand_in, retries_failures
        # Replies from the flow's earlier runs are not reused with `--fresh`, in a replay, or in an eval,
        # which has to call the model in order to measure it.
        of_flow = not (self.spec.fresh or replay or stand_in)
        runs = EarlierRuns(log.journal, log.number, self.spec.reuses)
        self.earlier = Earlier(runs, self.spec.redo_from, of_flow=of_flow)
        self.stored_files = StoredFiles(self.folder, runs)
        recorder = Recorder(self.mask) if self.spec.record else None
        given = Given(stand_in) if stand_in else None
        self.ledgers = Ledgers(log, self.plan.flow, self.spec)
        self.sources: list[ResultSource] = [
            source for source in (recorder, replay, given, self.ledgers, self.earlier) if source
        ]
        self.report = RunReport()
        self.batches: Batches | None = None  # set if any of its calls may go in a batch
        self.folder.warn = self.warn
        self.active_steps: dict[str, ActiveStep] = {}  # by key
        self.input_files: dict[str, StoredFile] = {}  # those that have been stored, by path
        self.input_lock = asyncio.Lock()
        self.began_at = time.time()  # when the run was started or last resumed
        self.working = False  # whether any step has started or continued since `began_at`
        self.interrupted = False  # a person has stopped the run, and its steps are being cancelled
        self.cancelled_as: RunStatus = "interrupted"
        self.skips_always = False  # a person has interrupted it twice
        self.always_tasks: set[asyncio.Task[object]] = set()
        self.always_outputs: set[Path] = set()  # what its `always:` steps wrote
        self.endings = log.journal.ending(log.id).count if log.resumed else 0

    @property
    def reads_loosely(self) -> bool:
        """Whether this replays a format 1 recording.

        Any mention of a marker then counts, as when it was made.
        """
        return self.replay is not None and self.replay.recording.format == 1

    def mask(self, text: str) -> str:
        return self.folder.secrets.mask(text)

    def candidate(self, step: AgentStep) -> Candidate | None:
        """The model that the step would call.

        None in a replay, in an eval or on a CLI, where no key is needed.
        """
        if self.replay or self.stand_in or isinstance(step, CliStep):
            return None
        return self.resources.models.resolve(step.model)

    def retried_items(self, job: Job) -> Items | None:
        """In a retry, the items that the retried run listed, so that nothing new is paid for or sent to."""
        if not self.spec.is_retry:
            return None
        journal = self.log.journal
        return journal.last_event(journal.number(self.spec.ancestors[0]), job.key, Items)

    def budget(
        self, key: str, owner: str, limit: float | None, spent: Callable[[], float], scope: str = ""
    ) -> tuple[Budget, ...]:
        if (limit := self.spec.budgets.get(key, limit)) is None:
            return ()
        budget = Budget(key, owner, limit, spent() if self.log.resumed else 0)
        budget.scope = scope
        budget.held = self.batches.reserved(scope) if self.batches else 0
        return (budget,)

    def warn(self, text: str, key: str | None = None) -> None:
        """Say something in the live view and the closing summary."""
        if text not in self.report.notes:
            self.report.notes[text] = None
            self.watch(Notice(text, key and str(key)))

    def note(self, log: StepLog, text: str) -> None:
        """Say something in the trace as well."""
        self.warn(text, log.key)
        if not log.has(key := f"note/{text}"):
            log.write(key, Note(text))


def new_row(job: Job) -> StepRow:
    step, item = job.step, job.frame.item
    record = StepRecord(
        key=str(job.key),
        agent=step.name,
        group=step.group,
        status="running",
        item=item.value if item else None,
        round=job.round,
        slot=f"{job.frame.flow}/{step.name}" if isinstance(step, AgentStep) else None,
    )
    return StepRow(record, StepState(), job.position, job.fan_out and str(job.fan_out))


class ActiveStep(Effects):
    """One step or instance at work: its row in the record, and its effects."""

    def __init__(self, run: Run, job: Job, row: StepRow | None = None, log: StepLog | None = None) -> None:
        super().__init__(job, log or run.log.step(job.key), run.sources)
        self.run, self.row = run, row or new_row(job)
        self.budgets = job.frame.budgets
        self.spent = 0.0  # dollars spent by this step, counting a call of unknown cost at its worst case
        self.paid = False  # it has made a model call or run its script
        self.warm_up: WarmUp | None = None  # set if it shares a long prompt with other items
        self.heard: set[str] = set()  # the ids of steering messages
        self.attached: Attached | None = None  # its files, which all of its attempts share
        # Whether it took a reply that was made with nothing to open. None until there is such a reply.
        self.ignores_stored_files: bool | None = None
        self.opening_digest = ""  # of its latest system prompt and tools
        self.clock_began = time.monotonic()
        self.clock: asyncio.Timeout | None = None  # enforces the current attempt's timeout

    @property
    def attempt(self) -> str:
        """The prefix of the keys of this attempt's effects."""
        return f"a{self.row.record.attempts}"

    @property
    def reuse(self) -> float:
        """How old a reply that it takes from the flow's other runs may be. With 0 it takes none.

        A coding CLI takes none, since its tools could not be called again and it knows the date by itself.
        """
        step = self.job.step
        return step.reuse if self.job.frame.item and not isinstance(step, CliStep) else 0

    @property
    def date(self) -> str | None:
        """The date that its models are told. A reply that later runs reuse must not depend on one."""
        return None if self.reuse else self.run.spec.date

    @property
    def age(self) -> float:
        """Seconds that this attempt has been at work. Time spent parked does not count."""
        return self.row.state.worked + time.monotonic() - self.clock_began

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For a wait that is not the step's own work."""
        clock, began = self.clock, time.monotonic()
        deadline = clock.when() if clock and not clock.expired() else None
        if clock and deadline:
            clock.reschedule(None)
        try:
            yield
        finally:
            self.clock_began += (waited := time.monotonic() - began)
            if clock and deadline:
                clock.reschedule(deadline + waited)

    def save(self) -> None:
        self.run.log.save(self.row)
        outermost = self.job.frame.fan_out
        is_instance = outermost is not None and outermost == self.row.fan_out
        self.run.watch(StepChanged(self.row.record, outermost and str(outermost), is_instance))

    def fail(self, failed: Failed, key: str = "") -> None:
        """For a step that fails before its first attempt, or a fan-out before its first item."""
        record = self.row.record
        record.status, record.error, record.ended_at = "failed", failed.reason, time.time()
        self.log.write(key, Failure(failed.reason, failed.cause))
        self.save()

    def not_reused(self, why: Callable[[], str]) -> None:
        """In a rerun, say why the step is paid for. The first reason stands."""
        if self.run.spec.ancestors and not self.row.state.why_run:
            redone = self.job.is_redone(self.run.spec.redo_from)
            self.row.state.why_run = reason = f"--from {self.run.spec.redo_from}" if redone else why()
            self.row.record.note = f"not reused: {reason}"

    def doing(self, text: str) -> None:
        self.run.watch(Activity(self.row.record.key, text))

    def note(self, text: str) -> None:
        self.run.note(self.log, text)

    def retrying(self, text: str) -> None:
        self.log.write("", Retry(text := self.run.mask(text)))
        self.run.watch(Notice(text, self.row.record.key))

    def unheard(self) -> Heard | None:
        """The steering messages that wait for this step."""
        messages = [entry.message for entry in self.run.inbox.unheard(self.row.record, self.heard)]
        if not messages:
            return None
        return Heard(self.run.mask("\n\n".join(map(framed, messages))), [message.id for message in messages])

    async def hear(self, key: str, heard: Heard | None = None) -> str:
        """Records steering messages before the agent gets them, so a crash cannot lose or repeat them."""

        async def perform() -> Heard:
            return heard or self.unheard() or Heard("", [])

        result = await self.effect(key, EffectRequest(Heard), perform)
        return result.text if isinstance(result, Heard) else ""

    def record(self, key: str, result: Body, entry: str | None = None, original: int | None = None) -> None:
        super().record(key, result, entry, original)
        if isinstance(result, Heard):
            at_work = [other.row.record for other in self.run.active_steps.values()]
            for message in self.run.inbox.unheard(self.row.record, self.heard):
                if message.message.id in result.ids:
                    self.run.inbox.mark_heard(message, self.row.record, at_work)
        self.count(result)
        if isinstance(result, Answered | Lost):
            usage = result.usage if isinstance(result, Lost) else result.reply.usage
            self.run.log.charge(usage, result.cost, result.worst)

    def count(self, result: Body) -> None:
        """Add an effect to the totals. A step is `reused` if it took earlier results and paid for none."""
        if isinstance(result, Heard):
            self.heard.update(result.ids)
        if not isinstance(result, Answered | Lost | Ran):
            return
        self.paid |= isinstance(result, Lost) or not result.reused
        self.row.record.reused = not self.paid
        if isinstance(result, Ran):
            return
        add_call(self.row, result)
        self.spent += result.cost or result.worst
        if isinstance(result, Answered):
            self.run.report.has_saved |= bool(result.reused or result.cache_saved or result.batch_saved)


async def worktree_of(run: Run, job: Job) -> "Worktree | None":
    place = job.step.workplace
    if not place.worktree or run.replay:
        return None
    # Later rounds and attempts revise the same work, so they share the first one's tree.
    key = str(job.key.without_rounds) if place.worktree == "step" else ""
    return await run.folder.worktree(place.workdir or ".", key)


async def environment_of(run: Run, job: Job, record: StepRecord | None = None) -> StepEnvironment:
    """Makes the step's worktree if it has one, and names that in `record`."""
    step, place = job.step, job.step.workplace
    workdir = Path(place.workdir) if place.workdir else None
    if tree := await worktree_of(run, job):
        workdir = tree.path
        if record:
            record.worktree, record.branch = str(tree.path), tree.branch
        if tree.from_snapshot:
            note = "the workdir is in no git repository, which a real run needs for its worktree"
            run.report.notes[note] = None
        if not job.frame.item or place.worktree == "run":
            note = f"the work is in {tree.path}; only what was committed is on the branch {tree.branch}"
            run.report.notes[note] = None
    if not isinstance(step, AgentStep):
        return run.resources.step_env(step.name, None, workdir=workdir, sandbox=place.sandbox)
    agent = step.agent
    return run.resources.step_env(
        agent.name,
        agent.folder,
        secrets=agent.secrets,
        workdir=workdir,
        sandbox=place.sandbox,
        network=agent.network,
    )
