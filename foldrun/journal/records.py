"""What a run looks like from outside: its record, which `--json` prints as it is, and its live progress."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct, field

from foldrun.messages import Json

RunStatus = Literal["running", "parked", "completed", "failed", "stopped", "interrupted"]
StepStatus = Literal["pending", "running", "waiting", "completed", "failed", "skipped"]
Rejection = Literal["sends-back", "ends-run", "skips-item", "fails-step", "tells-agent", "tells-program"]


class Tokens(Struct):
    input: int = 0
    output: int = 0
    cached: int = 0  # the part of `input` that the provider read from its cache


class StepRecord(Struct, kw_only=True):
    key: str  # stable across a resume; keys.py says how it is spelt
    agent: str
    group: int
    status: StepStatus
    item: Json = None
    round: int = 1
    result: str | None = None
    data: Json = None
    error: str | None = None
    attempts: int = 0
    reused: bool = False
    model: str | None = None
    model_from: str | None = None
    effort: str | None = None
    effort_from: str | None = None
    tokens: Tokens = field(default_factory=Tokens)
    cost_usd: float | None = 0.0
    batch_saved_usd: float = 0.0  # how much more its calls would have cost outside a batch
    started_at: float | None = None  # Unix time
    ended_at: float | None = None
    note: str | None = None  # why it was skipped, or anything else that a reader should know
    slot: str | None = None  # where steering reaches it
    worktree: str | None = None
    branch: str | None = None
    delegates: list[str] | None = None
    picks: list[str] | None = None


class Waiting(Struct, kw_only=True):
    id: str = ""
    agent: str
    step: str = ""  # its key
    kind: str  # approve, ask, event, wait, batch, or outward for a call that might go out twice
    question: str | None = None
    preview: str = ""
    due_at: float | None = None  # when a wait ends or a gate expires
    resends: bool = False  # approving may send something a second time
    tool: str | None = None  # set when `preview` is the arguments of a call to this tool
    on_reject: Rejection | None = None


class Decided(Struct):
    gate: str  # empty if it was reused, since this run did not ask
    step: str
    verdict: str
    words: str
    author: str
    at: float | None  # None in older journals
    reused: bool


class AgentSlot(Struct, frozen=True):
    agent: str
    open: bool
    steerable: bool


class Steering(Struct, kw_only=True):
    id: str
    agent: str
    author: str
    at: str
    text: str
    outcome: Literal["held", "heard", "not-delivered"]


class StepEstimate(Struct, kw_only=True):
    step: str
    items: int | None  # None if it is no fan-out, or they are not known
    measured: int  # the items, or the runs of a plain step, that its figures come from
    cost_usd: float | None
    sent_to: int | None  # how many of its items; None if it has no outward tool for them


class Estimate(Struct, kw_only=True):
    """What a whole run is likely to take. Dollars are at list price, and None where they are not known."""

    cost_usd: float | None = None
    low_usd: float | None = None
    high_usd: float | None = None
    reuse_saves_usd: float | None = None
    batch_saves_usd: float | None = None
    net_usd: float | None = None  # after the reuse and the batches that the flow asks for
    calls: int = 0
    seconds: float | None = None
    high_seconds: float | None = None
    sent_to: int | None = None  # items
    low_sent_to: int | None = None
    high_sent_to: int | None = None
    steps: list[StepEstimate] = []
    notes: list[str] = []


class Savings(Struct, kw_only=True):
    """What a run did not pay, in US dollars. No dollar is counted twice."""

    reuse: float | None = 0.0  # what its reused replies cost when they were made; None if that is unknown
    cache: float = 0.0  # the provider's discount on cached input, less its premium for writing the cache
    batch: float = 0.0
    reused_steps: int = 0


class Pause(Struct, frozen=True):
    """A time when no process drove the run, between one ending and the next resume."""

    status: RunStatus  # what the run was meanwhile
    started_at: float
    ended_at: float


class RunSummary(Struct, kw_only=True):
    id: str
    flow: str
    status: RunStatus
    result: str | None = None
    error: str | None = None
    cost_usd: float | None = 0.0
    tokens: Tokens = field(default_factory=Tokens)
    saved: Savings = field(default_factory=Savings)  # totalled when the run ends
    outputs: str = ""
    started_at: float = 0.0
    ended_at: float | None = None
    pauses: list[Pause] = []
    resumable: bool = False
    test: bool = False
    sample: int | None = None  # it took at most this many items of each fan-out
    projection: Estimate | None = None  # of the whole run, from that sample
    notes: list[str] = []  # dropped items, backed-up files and the like: the closing summary shows each
    delivered: list[str] = []  # the files copied to the workspace's outputs/, from the root
    waiting: list[Waiting] = []
    steering: list[Steering] = []


class RunRecord(RunSummary, kw_only=True):
    decisions: list[Decided] = []
    steps: list[StepRecord] = []


class LogEntry(Struct, frozen=True):
    """One line of a run's trace."""

    at: float
    step: str
    kind: str
    text: str
    detail: str = ""


class RunBegan(Struct, frozen=True):
    id: str
    flow: str
    provider: str  # which provider was chosen, and why; empty when the run needs no model
    resumed: bool = False


class StepChanged(Struct, frozen=True):
    """A step began, finished a turn, or ended. The record is live: copy what must not change."""

    step: StepRecord
    fan_out: str | None = None  # the key of the outermost fan-out that it is part of
    instance: bool = False  # it is itself an item of that fan-out, not a step nested inside one


class FanOutBegan(Struct, frozen=True):
    key: str
    agent: str
    group: int
    total: int
    done: int  # how many items had finished before this resume


class FanOutEnded(Struct, frozen=True):
    key: str
    completed: int
    failed: int
    is_failure: bool = False  # more failed than `tolerate:` allows
    skipped: int = 0
    is_batched: bool = False  # the rest of its items wait for a batch


class Activity(Struct, frozen=True):
    """What a running step is doing now, such as the tool it calls."""

    key: str
    text: str


class Notice(Struct, frozen=True):
    """Something a reader should know, such as a retry or a hand-off sent in part."""

    text: str
    key: str | None = None


class Download(Struct, frozen=True):
    label: str
    done: int
    total: int


class BatchChanged(Struct, frozen=True):
    """A provider has taken a batch of calls, is at work on it, or has ended it."""

    id: str
    agent: str
    total: int
    stage: Literal["sent", "waiting", "ended"]
    done: int = 0
    sent_at: float = 0


Progress: TypeAlias = (
    RunBegan | BatchChanged | StepChanged | FanOutBegan | FanOutEnded | Activity | Notice | Download
)
Watcher: TypeAlias = Callable[[Progress], None]  # called on the run's event loop, so it must be quick
