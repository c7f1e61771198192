"""The values that the journal stores as JSON. Released journals hold them, so fields are only added."""

from typing import Literal

import msgspec
from msgspec import Struct

from foldrun.journal.records import StepRecord
from foldrun.messages import Json, Reply, ToolResult, ToolSpec

Cause = Literal[
    "work",  # a resume gives it fresh attempts
    "check",  # the same, and it can turn a loop
    "paused",  # something outside stopped it, so a resume goes on at the same turn
    "spent",  # the same, but its own budget ran out, so a retry would be no use
    "final",  # the same, and nothing excuses it: not `?`, `retry`, `tolerate` or `on-fail`
    "rejected",  # final, and the run cannot be resumed
    "parked",  # no failure: it waits for a decision
]

# What went wrong, for a program that tells failures apart.
Kind = Literal["limit", "timeout", "output", "reply", "provider", "budget", "declined"]

_encoder = msgspec.json.Encoder()


def encode(value: object) -> str:
    return _encoder.encode(value).decode()


class Listed(Struct, frozen=True, array_like=True):
    """A step of the flow that was started, for showing what has not been reached."""

    id: str
    agent: str
    group: int


class RunSpec(Struct, kw_only=True):
    """What a run was started with."""

    target: str
    date: str
    origin: str = ""
    task: str | None = None
    inputs: dict[str, Json] = {}
    stated: list[str] = []  # the inputs that were given, not defaults
    files: dict[str, str] = {}  # where each file input came from
    provider: str | None = None
    profile: str | None = None
    budgets: dict[str, float] = {}  # limits that replace the files'; the run's own is under ""
    host_session: str | None = None
    test: bool = False
    record: str | None = None
    replay: str | None = None
    lineage: str | None = None  # for a rerun: the first run of its line
    ancestors: list[str] = []  # newest first
    reuses: list[str] = []  # those of them whose work it may take
    redo_from: int | None = None
    slots: dict[str, bool] = {}  # whether each may be steered from outside
    secrets: list[str] = []  # the names of those to mask
    outline: list[Listed] = []


class Ending(Struct, kw_only=True, omit_defaults=True):
    result: str | None = None
    error: str | None = None
    final: bool = False
    lasting_notes: list[str] = []  # a resume keeps these
    notes: list[str] = []
    delivered: list[str] = []
    exhausted: list[str] = []
    surroundings: dict[str, str] | None = None  # signatures of storage/ and the workdirs as it left them


class Basis(Struct, frozen=True, array_like=True):
    """Digests of what a step was given."""

    instructions: str
    prompt: str
    model: str
    tools: str
    checks: str

    @property
    def work(self) -> tuple[str, ...]:
        """What decides the reply. Checks only judge it."""
        return self.instructions, self.prompt, self.model, self.tools


class StepState(Struct, kw_only=True, omit_defaults=True):
    """What the engine needs, beside the record, to take a step up again."""

    last_attempt: int = 1  # the highest attempt number that it may use
    feedback: str | None = None  # why the attempt before this one failed
    cause: Cause | None = None
    kind: Kind | None = None
    again: bool = False  # it turned its loop
    stops: bool = False
    replaced: bool = False  # an `on-fail` agent took it over
    picks: list[tuple[str, str]] = []
    worked: float = 0  # seconds of this attempt before it parked
    basis: Basis | None = None
    worth: float | None = 0.0  # what a reused step cost when it ran
    trusted: bool = False  # it was reused although its programs' reads are unknown
    why_run: str | None = None  # why a rerun could not reuse it


class StepRow(Struct):
    record: StepRecord
    state: StepState
    position: str  # sorts in flow order
    fan_out: str | None = None


class Event(Struct, frozen=True):
    seq: int
    step: str
    key: str
    kind: str
    at: float
    data: str


class Opening(Struct, frozen=True):
    """What is frozen for the life of a conversation."""

    system: str
    tools: tuple[ToolSpec, ...]


class Said(Struct, frozen=True, omit_defaults=True):
    """A user turn. `shared` is the name of a stored text."""

    text: str
    shared: str = ""


class Session(Struct, frozen=True):
    """Where a coding CLI keeps a conversation."""

    runner: str
    id: str
    carry: Json = None
    folder: str = ""  # where it worked


class Answered(Struct, frozen=True, omit_defaults=True):
    reply: Reply
    model: str
    cost: float | None
    provider: str = ""
    effort: str | None = None
    took: float = 0
    session: Session | None = None
    limit: str | None = None  # the soft limit that ended a coding CLI's turn


class Returned(Struct, frozen=True, omit_defaults=True):
    result: ToolResult
    tool: str
    wrote: str | None = None
    took: float = 0


class Heard(Struct, frozen=True):
    text: str
    ids: list[str]


class Origin(Struct, frozen=True):
    """The conversation that another began as a copy of."""

    step: str
    conversation: str


class Failure(Struct, frozen=True):
    reason: str
    cause: Cause
    kind: Kind | None = None


class Decision(Struct, frozen=True):
    verdict: Literal["approved", "answered", "elapsed", "rejected", "expired"]
    words: str = ""
    author: str = ""

    @property
    def passes(self) -> bool:
        return self.verdict not in ("rejected", "expired")


class Items(Struct, frozen=True):
    """A fan-out's items, fixed when the step is first reached."""

    values: list[Json]
    dropped: int  # by `max:`
    sources: list[str]  # the keys of the replies that supplied them


class Ran(Struct, frozen=True, omit_defaults=True):
    """How a script or a check ended."""

    passed: bool
    output: str = ""
    reason: str = ""
    unsure: bool = False  # it was cut off, so it may have taken effect all the same
