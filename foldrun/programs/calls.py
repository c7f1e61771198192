"""Runs a program's calls as steps. Each gets a name that a resume finds again, and may park the run."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from itertools import count

from foldrun.diagnostics import UserError
from foldrun.engine.flow.local_host import LocalHost
from foldrun.engine.job import Frame, Job
from foldrun.engine.run import Run
from foldrun.engine.steps.attempts import abandon, settle
from foldrun.journal.events import Claim, Outcome, Slot
from foldrun.journal.keys import StepKey
from foldrun.journal.store import PROGRAM
from foldrun.journal.stored import StepRow, digest, encode
from foldrun.programs.errors import failure_of
from foldrun.workspace.plan import BaseStep

# The call that this asyncio task last finished. On a resume it distinguishes identical calls, whatever order
# the tasks run in.
_cause: ContextVar[str] = ContextVar("cause", default="")
# The run parks once a call waits for a decision and the program makes no other call for this long.
QUIET_SECONDS = 0.05


class ProgramNode:
    """The top of a program's run, an agent or a group. Its children are listed in order of creation."""

    def __init__(self, name: str, path: str, position: str) -> None:
        self.name, self.path = name, path
        self._position, self._children = position, count(1)

    def next_position(self) -> str:
        return f"{self._position}.{next(self._children):07}"


def checked_name(name: str) -> str:
    if not name.strip() or re.search(r"[/:@#+^>~\n]", name):
        raise UserError(f"{name!r} cannot be a name", "it must not be empty or hold any of / : @ # + ^ > ~")
    return name


class ProgramCalls:
    def __init__(self, run: Run, frame: Frame) -> None:
        self.run, self.frame = run, frame
        self.log, self.host, self.top = run.log.step(PROGRAM), LocalHost(run), ProgramNode("", "", "0")
        self.ended = False  # the program has returned, raised or parked: no further call starts
        # The names that calls had before this resume and that no call has taken yet, by a digest of the call.
        self._unclaimed: defaultdict[str, list[Claim]] = defaultdict(list)
        self._taken: set[str] = set()  # names that a new call may not have
        self._given: set[str] = set()  # names given out since this start or resume
        self.tasks: set[asyncio.Task[object]] = set()  # the tasks that are in the middle of a call
        self._suffixes: Counter[str] = Counter()
        # Failures not yet counted as handled. A failure counts as handled once the program continues past it.
        self._failures: dict[StepKey, asyncio.Task[object] | None] = {}  # by step: the task that received it
        self._busy = self._parked = 0
        self._changed = asyncio.Event()
        self.main: asyncio.Task[object] | None = None
        claims = [*(run.replay.all(PROGRAM, Claim) if run.replay else ()), *self.log.all(Claim)]
        for claim in dict.fromkeys(claims):
            self._unclaimed[claim.content].append(claim)
            # In a replay the recorded names stay free, so a changed call gets its old name and is shown as a
            # diff against the recording.
            if not run.replay:
                self._taken.add(claim.name)

    def name(self, wanted: str, content: object, suffix: str = "^") -> str:
        """The name that this call had before a resume, or else a free one like `wanted`."""
        what, cause = digest(encode([wanted, content]), 8), _cause.get()
        if alike := self._unclaimed[what]:
            claim = alike.pop(next((i for i, each in enumerate(alike) if each.cause == cause), 0))
        else:
            name = wanted
            while name in self._taken:
                self._suffixes[wanted] += 1
                name = f"{wanted}{suffix}{self._suffixes[wanted] + 1}"
            claim = Claim(what, cause, name)
        if not self.log.get(key := f"claim/{claim.name}", Claim):
            self.log.write(key, claim)
        self._taken.add(claim.name)
        self._given.add(claim.name)
        return claim.name

    def reserve(self, name: str) -> bool:
        """Keep later calls from taking this name. False if a call has it already."""
        self._taken.add(name)
        return name not in self._given

    def job(self, step: BaseStep, key: str, position: str, round_: int = 1) -> Job:
        return Job(
            step=step, key=StepKey(key), position=position, frame=self.frame, results=None, round=round_
        )

    def top_job(self, step: BaseStep, content: object) -> Job:
        """The job of a call that belongs to no agent. `content` tells it from others of the same step."""
        return self.job(step, self.name(step.name, content, "~"), self.top.next_position())

    def bare_step(self, name: str) -> BaseStep:
        return BaseStep(id=name, name=name, span=self.run.plan.flow.span, group=1)

    def add_slot(self, slot: str, steerable: bool) -> None:
        if slot not in self.run.spec.slots:
            self.run.spec.slots[slot] = steerable
            self.log.write("", Slot(slot, steerable))

    async def make(self, job: Job, perform: Callable[[Job], Awaitable[Outcome]]) -> StepRow:
        """The step's row once it has completed. Raises if it fails, and never returns if it parks."""
        task = asyncio.current_task()
        assert task
        self.tasks.add(task)
        try:
            return await self._make(job, perform)
        finally:
            self.tasks.discard(task)

    async def _make(self, job: Job, perform: Callable[[Job], Awaitable[Outcome]]) -> StepRow:
        if self.ended:
            await asyncio.Future()  # until the driver cancels this task
        self._settle(everything=asyncio.current_task() is self.main)
        self._busy += 1
        try:
            outcome = await perform(job)
            rows = () if outcome.status == "parked" else await self.run.log.rows(job.key, fanned=False)
        except asyncio.CancelledError:
            if not self.ended:
                abandon(self.run, job.key, "was cancelled by the program")
            raise
        finally:
            self._busy -= 1
            self._changed.set()
        for row in rows:
            _cause.set(str(job.key))
            if row.record.status == "completed":
                return row
            self._failures[job.key] = asyncio.current_task()
            raise failure_of(row)
        self._parked += 1
        try:
            # Never returns: the run parks, and a resume runs the program again from its start.
            return await asyncio.Future()
        finally:
            self._parked -= 1

    async def until_parked(self) -> None:
        """Return once something waits for a decision and nothing else is at work."""
        while True:
            self._changed.clear()
            try:
                async with asyncio.timeout(QUIET_SECONDS if self._parked and not self._busy else None):
                    await self._changed.wait()
            except TimeoutError:
                if not self._busy:
                    return self._settle(everything=True)

    async def until_idle(self) -> None:
        while self._busy:
            self._changed.clear()
            await self._changed.wait()

    def _settle(self, *, everything: bool) -> None:
        """A program that went on after a failure has handled it, so a resume must not retry it."""
        task = asyncio.current_task()
        for key in [key for key, met_by in self._failures.items() if everything or met_by is task]:
            del self._failures[key]
            settle(self.run, key)
