"""What the walker hands to a step, and how an attempt at one ends. Results stay in the journal."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from foldrun.engine.budget import Budget
from foldrun.journal.events import Origin, Outcome, ResultRef
from foldrun.journal.items import Item, ListedFile
from foldrun.journal.keys import StepKey
from foldrun.journal.records import RunStatus
from foldrun.journal.stored import Cause, Kind
from foldrun.messages import Json
from foldrun.workspace.plan import BaseStep, Marker

PositionRange = tuple[str, str]  # the positions from the first up to, but not including, the second


class Done(Struct, frozen=True):
    text: str
    data: Json = None
    # Each marker's Presence. Set only if it cannot be worked out from `text` alone.
    markers: dict[str, int] | None = None
    stops: bool = False  # a nested flow met its `stop-if`
    skips: bool = False  # an item's flow ended early
    described_only: bool = False  # a test run did not make the call, so there is nothing to `verify:`


class Failed(Struct, frozen=True):
    """Why work stopped short of a result."""

    reason: str
    cause: Cause = "work"
    report: str | None = None  # any output from before the failure, kept in the step's record
    kind: Kind | None = None
    overflow: bool = False  # the request did not fit the model's window


# Returned by an effect that has no answer yet. The step parks, and asks again when the run is resumed.
PENDING = Failed("it waits for a decision", "parked")
# Failures with these causes end the flow, in spite of `retry`, `on-fail` or `?`.
FINAL_CAUSES = ("final", "rejected")
NOTHING_NEW = "there was nothing new"


class GroupResults(Struct, frozen=True, kw_only=True):
    """What one group left, linked to the groups before it. A skipped group leaves nothing."""

    refs: tuple[ResultRef, ...]
    earlier: "GroupResults | None"
    depth: int  # 1 for the oldest
    judges: "GroupResults | None" = None  # if this group is a critic's verdict: the group that it reviewed
    only_failed: bool = False  # a step with `?` failed, and no other left a result

    @property
    def produced(self) -> bool:
        return any(ref.produced for ref in self.refs)


def groups_of(results: GroupResults | None) -> Iterator[GroupResults]:
    """Newest first."""
    while results:
        yield results
        results = results.earlier


def latest(results: GroupResults | None) -> GroupResults | None:
    """The newest group that produced something."""
    while results and not results.produced:
        results = results.earlier
    return results


def work_of(group: GroupResults | None) -> GroupResults | None:
    """The approved work, when `group` is only the verdict on it."""
    while group and group.judges:
        group = group.judges
    return group


class FlowEnding(Struct, frozen=True):
    """How the flow ended, as the steps with `always:` are told."""

    status: RunStatus
    error: str | None
    id: str  # unique to each time that the run ends, and unchanged if the run crashes and resumes


class Share(Struct, frozen=True):
    """The replies that one call of a fold is given."""

    text: str  # the name of the stored text
    is_whole: bool
    are_parts: bool  # the texts are the fold's partial results from the previous level


class Frame(Struct, frozen=True, kw_only=True):
    """What the steps of a nested flow inherit from the steps that called it."""

    flow: str = "root"  # the flow's name in steering slots
    key: StepKey = StepKey()  # the calling step's key, including its attempt
    position: str = ""
    instructions: tuple[tuple[str, str], ...] = ()  # each called flow's name, and what it was asked to do
    # Extra text that the calling steps were given, such as a gate's note or a critique.
    briefing: tuple[str, ...] = ()
    task: str | None = None
    inputs: dict[str, Json] = {}
    item: Item | None = None
    # The item's file, in a fan-out over files. In a nested flow, only the first group gets it.
    file: ListedFile | None = None
    fan_out: StepKey | None = None  # the outermost fan-out that these steps run in
    shared_depth: int = 0  # in a fan-out: the groups up to this depth are the same for every item
    is_pipeline: bool = False  # the flow is a fan-out's step and the `each: results` steps after it
    # The keys of the replies that supplied the items, which the hand-off leaves out.
    hidden: frozenset[str] = frozenset()
    group: int | None = None  # the calling step's group in the top-level flow
    budgets: tuple[Budget, ...] = ()
    markers: tuple[Marker, ...] = ()  # what the caller will look for in this flow's result
    ending: FlowEnding | None = None
    redone: tuple[PositionRange, ...] = ()  # the earlier rounds and attempts that this work replaces


class Revision(Struct, frozen=True):
    """Why a group runs again."""

    own: ResultRef | None
    critique: tuple[ResultRef, ...]
    alone: bool = False  # no earlier group is repeated with it


class GateWords(Struct, frozen=True):
    """What was said at one gate: a note, an answer or a payload."""

    words: str
    by_item: dict[str, str] = {}  # by item id: what was said when an earlier run passed that item
    reused: bool = False  # the whole decision is an earlier run's

    def is_earlier(self, item: Item | None) -> bool:
        return self.reused or (item is not None and item.id in self.by_item)

    def for_item(self, item: Item | None) -> str:
        return self.by_item.get(item.id, self.words) if item else self.words


class GateResult(Struct, frozen=True):
    status: Literal["passed", "parked", "rejected", "expired", "failed"]
    said: tuple[GateWords, ...] = ()  # one for each of the step's gates
    reason: str = ""  # why the step was not let through


class Memory(Struct, frozen=True):
    """Where a conversation goes on from: an earlier one, a summary, or nothing."""

    origin: Origin | None = None
    summary: str | None = None


class Job(Struct, frozen=True, kw_only=True):
    step: BaseStep
    key: StepKey
    position: str  # sorts in flow order
    frame: Frame
    results: GroupResults | None
    round: int = 1
    last_round: bool = True  # true if the step has no loop, or its loop has no rounds left
    revision: Revision | None = None
    markers: tuple[Marker, ...] = ()  # what later steps will look for in its reply
    memory: Memory | None = None  # set for a program's ask, whose instruction is its whole prompt
    gate_result: GateResult | None = None
    fan_out: StepKey | None = None  # the fan-out that it is an instance of
    share: Share | None = None
    takeover: str | None = None  # for an `on-fail` agent: the error of the step that it replaces

    @property
    def item_id(self) -> str:
        return self.frame.item.all_ids[0] if self.frame.item else ""

    @property
    def top_group(self) -> int:
        """Its group in the top-level flow, which `rerun --from` goes by."""
        return self.frame.group or self.step.group

    def is_redone(self, redo_from: int | None) -> bool:
        return redo_from is not None and self.top_group >= redo_from

    @property
    def rejection_repeats(self) -> bool:
        """Whether a rejection at its gate sends the work round its loop again."""
        return bool(self.step.loop and not self.step.loop.until and not self.last_round)

    @property
    def starts_pipeline(self) -> bool:
        """Whether it is a fan-out's own step, for one item, with `each: results` steps after it."""
        depth = self.results.depth if self.results else 0
        return self.frame.is_pipeline and depth <= self.frame.shared_depth

    @property
    def gate_words(self) -> tuple[str, ...]:
        """What was said at each of the step's gates, about this item."""
        if not self.gate_result:
            return ()
        return tuple(each.for_item(self.frame.item) for each in self.gate_result.said)


def failed_outcome(job: Job, failed: Failed) -> Outcome:
    """For a step that fails outside any attempt, such as a fan-out whose items cannot be listed."""
    return Outcome(
        status="failed",
        ref=ResultRef(key=job.key, agent=job.step.name, produced=False),
        error=failed.reason,
        final=failed.cause in FINAL_CAUSES,
        rejected=failed.cause == "rejected",
    )
