"""A unit is one step, or some of a fan-out's items, that waits in the journal for a worker.

Its job is packed as JSON. Budgets and steering, which one process keeps in memory, go through the journal.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import chain

from msgspec import Struct, convert, field, to_builtins
from msgspec.structs import fields, replace

from foldrun.engine.budget import Budget
from foldrun.engine.inbox import Inbox
from foldrun.engine.job import GroupResults, Job, groups_of
from foldrun.engine.run import RunReport
from foldrun.journal import control
from foldrun.journal.cluster import BudgetRow
from foldrun.journal.events import Outcome, ResultRef
from foldrun.journal.items import Item
from foldrun.journal.records import Notice, StepChanged, StepRecord
from foldrun.journal.run_log import RunLog
from foldrun.journal.stored import decode, encode, key_as_text, text_as_key
from foldrun.messages import Json
from foldrun.workspace.plan import BaseStep, Plan, every_step

POLL_SECONDS = 0.1
ITEMS_AT_ONCE = 4  # how many items one unit runs in parallel
_PLAIN = {each.name: each.type for each in fields(Job) if each.name not in ("step", "results")}


class BudgetRef(Struct, frozen=True):
    name: str  # the name of the budget's row in the journal
    key: str
    owner: str
    limit: float
    scope: str = ""
    held: float = 0


class SharedBudget(Budget):
    """A budget that is kept in the journal, so that all workers spend from the same one."""

    def __init__(self, log: RunLog, ref: BudgetRef, holder: str) -> None:
        super().__init__(ref.key, ref.owner, ref.limit, 0)
        self.scope, self.held = ref.scope, ref.held
        self.ref, self.row = ref, BudgetRow(log.journal.db, log.number, ref.name, holder)

    async def reserve(self, estimate: Callable[[], float]) -> float | None:
        def has_room(spent: float, in_flight: int, reserved: float) -> bool:
            self.spent = spent
            return self.has_room(dollars, in_flight, reserved)

        while not self.row.reserve(dollars := estimate(), has_room):
            if self.is_spent:
                return None
            await asyncio.sleep(POLL_SECONDS)
        return dollars

    def settle(self, cost: float, reserved: float | None = None) -> None:
        self.spent = self.row.settle(cost, reserved)

    def spent_by_all(self) -> float:
        self.settle(0)
        return self.spent


class SharedInbox(Inbox):
    def mark_heard(
        self, entry: control.PostedMessage, step: StepRecord, at_work: Iterable[StepRecord]
    ) -> None:
        if entry.audience is None:
            rows = self._log.journal.open_steps(self._log.number)
            elsewhere = (row.record for row in rows if row.record.status == "running")
            super().mark_heard(entry, step, {each.key: each for each in chain(elsewhere, at_work)}.values())

    def _collect(self) -> None:
        """Rereads every message, because another worker may have set its audience."""
        for entry in control.posted_messages(self._log.journal.db, self._log.number):
            known = self._by_slot[entry.message.slot].setdefault(entry.message.id, entry)
            known.audience = entry.audience or known.audience


class PackedJob(Struct, frozen=True, kw_only=True):
    """A job, with references in place of its step and the earlier groups' results."""

    step: int  # its index in `every_step`
    instruction: str | None = None  # set for a delegated step, whose instruction a model wrote
    optional: bool
    results: str | None
    plain: dict[str, Json]


class UnitWork(Struct, frozen=True, kw_only=True):
    fence: int  # the run's fence (ownership counter) when this unit was handed out
    retries_failures: bool
    job: PackedJob
    budgets: list[BudgetRef]
    items: list[Item] = []
    width: int = 1
    failures: int = 1  # after this many, the remaining items are handed back unstarted
    began: float = 0  # when its fan-out began
    run_began: float = 0


class UnitResult(Struct, kw_only=True):
    outcomes: dict[str, Outcome] = {}  # by key
    steps: dict[str, StepChanged] = {}
    notices: list[Notice] = []
    report: RunReport = field(default_factory=RunReport)
    took: float = 0
    error: str | None = None  # set if the worker could not run the unit at all


class _StoredGroup(Struct, frozen=True, array_like=True):
    refs: tuple[ResultRef, ...]
    depth: int
    earlier: str | None
    judges: str | None


class JobPacker:
    def __init__(self, plan: Plan, log: RunLog) -> None:
        self._log, self._steps = log, list(every_step(plan.flow))
        self._places = {id(step): place for place, step in enumerate(self._steps)}
        # A cache keyed by id(). Each entry keeps its group alive, so that Python cannot reuse the id.
        self._names: dict[int, tuple[GroupResults, str]] = {}

    def pack(self, job: Job) -> PackedJob:
        bare = replace(job, frame=replace(job.frame, budgets=()))
        place = self._places.get(id(job.step))
        return PackedJob(
            step=self._delegate(job.step) if place is None else place,
            instruction=job.step.instruction if place is None else None,
            optional=job.step.optional,
            results=self._name(job.results),
            plain={name: to_builtins(getattr(bare, name), enc_hook=key_as_text) for name in _PLAIN},
        )

    def _delegate(self, picked: BaseStep) -> int:
        return next(
            place
            for place, step in enumerate(self._steps)
            if step.id == picked.id
            and replace(step, instruction=picked.instruction, optional=picked.optional) == picked
        )

    def _name(self, results: GroupResults | None) -> str | None:
        """Each group is stored once, so a long chain costs no more than its length."""
        unnamed = []
        for group in groups_of(results):
            if id(group) in self._names:
                break
            unnamed.append(group)
        for group in reversed(unnamed):
            link = _StoredGroup(group.refs, group.depth, self._name(group.earlier), self._name(group.judges))
            self._names[id(group)] = group, self._log.keep(encode(link))
        return self._names[id(results)][1] if results else None


class JobUnpacker:
    def __init__(self, plan: Plan) -> None:
        self._steps = list(every_step(plan.flow))
        self._groups: dict[str, GroupResults] = {}

    def unpack(self, packed: PackedJob, log: RunLog) -> Job:
        step = self._steps[packed.step]
        if packed.instruction is not None:
            step = replace(step, instruction=packed.instruction, optional=packed.optional)
        plain = {
            name: convert(packed.plain[name], shape, dec_hook=text_as_key) for name, shape in _PLAIN.items()
        }
        return Job(step=step, results=self._results(packed.results, log), **plain)

    def _results(self, name: str | None, log: RunLog) -> GroupResults | None:
        unread, at = [], name
        while at and at not in self._groups:
            unread.append((at, link := decode(log.text(at), _StoredGroup)))
            at = link.earlier
        for at, link in reversed(unread):
            earlier, judges = self._results(link.earlier, log), self._results(link.judges, log)
            self._groups[at] = GroupResults(refs=link.refs, depth=link.depth, earlier=earlier, judges=judges)
        return self._groups[name] if name else None
