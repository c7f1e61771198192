"""The values that the journal stores as JSON. Released journals hold them, so fields are only added."""

from typing import Literal

import msgspec
from msgspec import Struct

from foldrun.journal.records import StepRecord
from foldrun.messages import Json, Reply, ToolSpec

# paused: the provider or the budget stopped it, so a resume goes on at the same turn.
# final: nothing may excuse it, not `?`, `retry`, `tolerate` or `on-fail`.
Cause = Literal["work", "check", "paused", "final"]

_encoder = msgspec.json.Encoder()


def encode(value: object) -> str:
    return _encoder.encode(value).decode()


class Slot(Struct, frozen=True, array_like=True):
    """A step of the flow that was started, for showing what has not been reached."""

    id: str
    agent: str
    group: int


class RunSpec(Struct, kw_only=True):
    """What a run was started with."""

    target: str
    date: str
    task: str | None = None
    inputs: dict[str, Json] = {}
    provider: str | None = None
    test: bool = False
    outline: list[Slot] = []


class Ending(Struct, kw_only=True, omit_defaults=True):
    result: str | None = None
    error: str | None = None
    final: bool = False
    notes: list[str] = []
    delivered: list[str] = []


class StepState(Struct, kw_only=True, omit_defaults=True):
    """What the engine needs, beside the record, to take a step up again."""

    last_attempt: int = 1  # the highest attempt number that it may use
    feedback: str | None = None  # why the attempt before this one failed
    cause: Cause | None = None
    again: bool = False  # it turned its loop
    stops: bool = False
    replaced: bool = False  # an `on-fail` agent took it over
    picks: list[tuple[str, str]] = []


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


class Answered(Struct, frozen=True):
    reply: Reply
    model: str
    cost: float | None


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
