"""The values that the journal stores as JSON. Released journals hold them, so fields are only added."""

from hashlib import blake2b
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from foldrun.journal.keys import StepKey
from foldrun.journal.records import Estimate, Savings, StepRecord
from foldrun.messages import Json

Cause = Literal[
    "work",  # the step's own work failed; a resume gives it fresh attempts
    "check",  # a check failed; like "work", and it can also start another round of a loop
    "paused",  # an outside problem stopped it; a resume continues at the same turn
    "spent",  # its own budget ran out; like "paused", but it is not retried
    "final",  # like "paused", but `?`, `retry`, `tolerate` and `on-fail` do not apply
    "rejected",  # a gate was rejected; like "final", and the run cannot be resumed
    "parked",  # no failure: it waits for a decision
    "nothing-new",  # no failure: the flow that it called found no new item
]

# What went wrong, for a program that tells failures apart.
Kind = Literal["limit", "timeout", "output", "reply", "provider", "budget", "declined"]

T = TypeVar("T")


def key_as_text(value: object) -> str:
    if isinstance(value, StepKey):
        return str(value)
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


def text_as_key(shape: type, text: object) -> StepKey:
    return StepKey(text)


_encoder = msgspec.json.Encoder(enc_hook=key_as_text)


def encode(value: object) -> str:
    return _encoder.encode(value).decode()


def decode(data: str, shape: type[T]) -> T:
    return msgspec.json.decode(data, type=shape, dec_hook=text_as_key)


def digest(content: str | bytes, size: int = 16) -> str:
    return blake2b(content.encode() if isinstance(content, str) else content, digest_size=size).hexdigest()


class OutlineStep(Struct, frozen=True, array_like=True):
    """A step of the run's flow, kept so that the record can list those that were never reached."""

    id: str
    agent: str
    group: int
    always: bool = False


class FollowedRun(Struct, frozen=True):
    """The run whose end started a flow that has `after:`."""

    id: str
    flow: str
    status: str


class RunSpec(Struct, kw_only=True):
    """What a run was started with."""

    target: str
    date: str
    format: int = 1  # the journal's format when the run began
    origin: str = ""
    task: str | None = None
    after: FollowedRun | None = None
    inputs: dict[str, Json] = {}
    stated: list[str] = []  # the inputs that were given, not defaults
    files: dict[str, str] = {}  # where each file input came from
    provider: str | None = None
    profile: str | None = None
    budgets: dict[str, float] = {}  # overrides of the limits in the files; the key "" is the run's budget
    host_session: str | None = None
    test: bool = False
    sample: int | None = None  # the most items of each fan-out; such a run is always a test
    batch: bool = False  # as if every step without `batch:` had `batch: true`
    mark_seen: bool = False  # it runs no step, and marks the new items as finished
    record: str | None = None
    replay: str | None = None
    lineage: str | None = None  # for a rerun: the first run that it descends from
    ancestors: list[str] = []  # newest first
    reuses: list[str] = []  # the runs of its lineage whose work it may take, best first
    redo_from: int | None = None
    is_retry: bool = False  # a rerun that uses the definitions and items of the run that it repeats
    fresh: bool = False  # it takes no reply from the flow's earlier runs, whatever `reuse:` says
    slots: dict[str, bool] = {}  # the steering slots, and whether each is steerable
    secrets: list[str] = []  # the names of the secrets to mask
    outline: list[OutlineStep] = []


class Ending(Struct, kw_only=True, omit_defaults=True):
    result: str | None = None
    result_parts: list[str] = []  # a long result is stored as the texts with these names instead
    error: str | None = None
    final: bool = False
    lasting_notes: list[str] = []  # a resume keeps these
    notes: list[str] = []
    delivered: list[str] = []
    exhausted: list[str] = []
    saved: Savings | None = None
    count: int = 0  # how many times the run has ended or parked
    # If the run was stopped or interrupted: its fence (ownership counter) then. While the fence is unchanged,
    # the `always:` steps have already run for that stop.
    stopped_at: int = 0
    projection: Estimate | None = None


class StepState(Struct, kw_only=True, omit_defaults=True):
    """What the engine needs, beside the record, to take a step up again."""

    last_attempt: int = 1  # the highest attempt number that it may use
    feedback: str | None = None  # why the attempt before this one failed
    cause: Cause | None = None
    kind: Kind | None = None
    again: bool = False  # it asked its loop for another round
    stops: bool = False
    skips: bool = False  # it met its `skip-if`, or it is an item that was skipped after it had begun
    overflow: bool = False
    ending: str = ""  # for an `always:` step: the id of the run ending that it last ran for
    markers: dict[str, int] | None = None  # as `Done.markers`
    replaced: bool = False  # an `on-fail` agent took it over
    picks: list[tuple[str, str]] = []
    worked: float = 0  # seconds of this attempt before it parked
    worth: float | None = 0.0  # what the replies that it reused cost when they were made
    cache_saved: float = 0
    why_run: str | None = None  # why a rerun could not reuse it


class StepRow(Struct):
    record: StepRecord
    state: StepState
    position: str  # sorts in flow order
    fan_out: str | None = None
