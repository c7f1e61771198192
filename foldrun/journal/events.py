"""The events of a step. Released journals hold them, so a field may only be added, with a default."""

from typing import ClassVar, Literal, TypeAlias, TypeVar, get_args

from msgspec import Struct, field

from foldrun.journal.items import Item, ListedFile, ids_of
from foldrun.journal.keys import StepKey
from foldrun.journal.stored import Cause, Kind, decode
from foldrun.messages import FileUse, Json, Reply, StoredFile, ToolResult, ToolSpec, Usage


class Body(Struct, frozen=True, omit_defaults=True):
    """What an event says. `kind_name` is stored beside it, and tells which class reads it back."""

    kind_name: ClassVar[str]


B = TypeVar("B", bound=Body)


class Opening(Struct, frozen=True):
    """The system prompt and tools, which are frozen for the life of a conversation."""

    system: str
    tools: tuple[ToolSpec, ...]


class Opened(Body, frozen=True):
    kind_name = "system"
    opening: str  # the name of the stored Opening
    # Two digests: one of the system prompt without the date and the index of memory/, and one of the tools.
    digest: str = ""
    memory: str = ""  # the name of the stored index of memory/


class Origin(Body, frozen=True):
    """The conversation that another began as a copy of."""

    kind_name = "origin"
    step: StepKey
    conversation: str


class Said(Body, frozen=True):
    """A user turn."""

    kind_name = "prompt"
    text: str
    shared: str = ""  # the name of a stored text that precedes `text`
    files: tuple[StoredFile, ...] = ()


class Attached(Body, frozen=True):
    """The files that a step is given, once they have been checked and stored."""

    kind_name = "files"
    files: tuple[StoredFile, ...]


class Heard(Body, frozen=True):
    """Steering messages, as the agent was told them."""

    kind_name = "heard"
    text: str
    ids: list[str]


class Summary(Body, frozen=True):
    kind_name = "summary"
    text: str
    files: tuple[StoredFile, ...] = ()  # the files of the step's prompt, which a compaction keeps


class Halved(Body, frozen=True):
    """A transcript did not fit the summariser's window, so each half is summarised alone."""

    kind_name = "mark"


class Session(Struct, frozen=True):
    """Where a coding CLI keeps a conversation."""

    runner: str
    id: str
    carry: Json = None
    folder: str = ""  # where it worked


class SessionBegan(Body, frozen=True):
    kind_name = "session"
    id: str  # empty after a failed turn, so that the next try starts a new session


class Reused(Struct, frozen=True, array_like=True):
    """Where a later run found a reply, and what the reply cost when it was made."""

    run: int
    step: str
    key: str
    cost: float | None
    paid_at: float = 0


class Answered(Body, frozen=True):
    kind_name = "reply"
    reply: Reply
    model: str
    cost: float | None
    provider: str = ""
    effort: str | None = None
    took: float = 0
    session: Session | None = None
    limit: str | None = None  # the soft limit that ended a coding CLI's turn
    worst: float = 0  # what budgets count when the cost is not known
    memory: str = ""  # the name of the stored index of memory/ that the model saw
    reused: Reused | None = None
    cache_saved: float = 0  # how much more it would have cost with no cache, at the price outside a batch
    batch_saved: float = 0  # how much more the call would have cost outside a batch


class Lost(Body, frozen=True):
    """A model call that gave no reply, but may have been billed."""

    kind_name = "lost"
    usage: Usage | None
    cost: float | None
    worst: float = 0


class InFlight(Body, frozen=True):
    """A model call under a budget is about to be made. It is written again as free if the call fails."""

    kind_name = "in-flight"
    call: str  # the key of its reply
    worst: float


class Unanswered(Body, frozen=True):
    """A call that was meant for a batch has no reply, and cost nothing."""

    kind_name = "unanswered"
    # The provider's kind of fault, or "expired", "budget" or "failed". With "failed", `words` is the whole
    # reason.
    kind: str
    words: str = ""
    status: int | None = None
    hint: str = ""
    budget: str = ""  # the key of the budget that was too small
    fence: int = 0  # the run's fence (ownership counter) when this was recorded
    messages: int = 0  # how many messages the request had


class Begun(Body, frozen=True):
    """A tool call that changes something is about to be made."""

    kind_name = "intent"
    tool: str
    version: str | None = None  # of the file that it is to change


class Returned(Body, frozen=True):
    kind_name = "result"
    result: ToolResult
    tool: str
    took: float = 0
    file: FileUse | None = None
    saved: str | None = None  # if the result was truncated: the file in the run's folder with all of it
    kept: bool = False  # a rerun skipped this write, to keep a person's edit


class Ran(Body, frozen=True):
    """How a script or an outward call ended."""

    kind_name = "script"
    passed: bool
    output: str = ""
    reason: str = ""
    unsure: bool = False  # the call was interrupted, so it may or may not have taken effect
    reused: bool = False
    declined: bool = False  # a person chose not to have it made


class Fed(Body, frozen=True):
    """The start of what a tool step's script read on its stdin, for people to read."""

    kind_name = "input"
    shared: str  # the name of a stored text that precedes `text`
    text: str
    size: int = 0  # the full size of stdin in bytes, if `text` was truncated


class Checked(Body, frozen=True):
    """The verdict of a `verify:`."""

    kind_name = "check"
    passed: bool
    output: str = ""
    reason: str = ""


class Asked(Body, frozen=True):
    kind_name = "asked"
    text: str


class Decision(Body, frozen=True):
    kind_name = "gate"
    verdict: Literal["approved", "answered", "elapsed", "rejected", "expired"]
    words: str = ""
    author: str = ""
    reused: bool = False
    at: float | None = None  # Unix time
    # For a gate on a fan-out, each item as its id and the digests of the results shown with it:
    shown: list[str] = []  # those that this decision is about
    passed_earlier: dict[str, str] = {}  # those that an earlier run let through, with the words said then

    @property
    def passes(self) -> bool:
        return self.verdict not in ("rejected", "expired")


class Population(Struct, frozen=True):
    """All the items that a sample was taken from."""

    count: int
    size: int  # in bytes


class NewItems(Struct, frozen=True):
    """What is known from earlier runs about the items of an `each: new` step."""

    names: list[str]  # each item's name in the flow's list of seen items
    ids: list[list[str]]  # for each item: its current id, then its ids from before its fields changed
    # Rows that had an outward call and are no longer listed. They may be among these items in an edited form.
    doubts: list[Json]
    former_flow: str = ""  # a flow that no longer exists and had finished some of these items


class Items(Body, frozen=True):
    """A fan-out's items, fixed when the step is first reached."""

    kind_name = "items"
    values: list[Json]
    dropped: int  # how many items `max:` left out
    sources: list[str]  # the keys of the replies that supplied them
    files: list[ListedFile] = []  # one for each value, if the items are files
    notes: list[str] = []  # about the rows of a table that were left out or are in doubt
    new: NewItems | None = None
    sample_of: Population | None = None  # set if `--sample` left some out

    def ids(self, parent: str = "") -> list[str]:
        """A file is known by its content, and any other item by its value."""
        # Use the stored ids: duplicates were numbered across the whole listing, not only among the new items.
        if self.new:
            return [ids[0] for ids in self.new.ids]
        return ids_of([file.identity for file in self.files] or self.values, parent)


class Dropped(Body, frozen=True):
    """Repeats `Items.dropped` and `notes`, so that a resume need not read a finished fan-out's items."""

    kind_name = "count"
    items: int
    notes: list[str] = []


class Window(Body, frozen=True):
    """The size that `fold: true` began with. Another model might give another size after a resume."""

    kind_name = "window"
    size: int  # the size in bytes of the input that each call of the fold gets


class RowSource(Struct, frozen=True, array_like=True):
    """A step whose reply to an item goes into that item's row."""

    step: str  # its id
    group: int
    name: str  # distinguishes its columns from other steps' columns; a group's cases share one name
    is_result: bool = False  # its text goes in the column `result`


class ResultRef(Struct, frozen=True, kw_only=True):
    """Names the record of one step, or those of a whole fan-out."""

    key: StepKey
    agent: str
    fanned: bool = False
    produced: bool = True  # there is a reply, not only failures
    json: bool = False
    words: str | None = None  # a gate's reason for rejecting, handed on instead of a step's record
    row: tuple[RowSource, ...] = ()  # set for a pipeline, which hands on a row for each item


class Pick(Struct, frozen=True):
    by: StepKey  # the step or instance that delegated
    agent: str
    instruction: str
    item: Item | None = None


class Outcome(Body, frozen=True, kw_only=True):
    """What a step means for its flow. Only a fan-out's is stored: a step's is read from its row."""

    kind_name = "outcome"
    status: Literal["completed", "failed", "again", "skipped", "parked"]
    ref: ResultRef | None = field(name="handle", default=None)
    error: str | None = None
    final: bool = False  # the failure ends the flow even if the step is optional (`?`)
    rejected: bool = False
    stops: bool = False
    skips: bool = False  # it met its `skip-if`, which ends the flow that it is in
    nothing_new: bool = False  # it was skipped, since its `each: new` found no item
    overflow: bool = False  # it failed because a request did not fit the model's window
    picks: tuple[Pick, ...] = ()


class Failure(Body, frozen=True):
    kind_name = "failed"
    reason: str
    cause: Cause
    kind: Kind | None = None
    overflow: bool = False


class Settled(Body, frozen=True):
    """Later steps have built on this step's failure, so a resume leaves it as it is."""

    kind_name = "settled"


class Requested(Body, frozen=True):
    """What the user's files put into a request, kept for a recording."""

    kind_name = "request"
    name: str  # the name under which the request's text is stored


class Note(Body, frozen=True):
    kind_name = "note"
    text: str


class Retry(Body, frozen=True):
    kind_name = "retry"
    text: str


class Doing(Body, frozen=True):
    """A coding CLI has called one of its own tools."""

    kind_name = "doing"
    text: str


class Claim(Body, frozen=True):
    """The name that a program's call was given, with what it asked for."""

    kind_name = "claim"
    content: str
    cause: str
    name: str


class Slot(Body, frozen=True, array_like=True):
    """A program has spawned an agent."""

    kind_name = "slot"
    name: str
    steerable: bool


AnyBody: TypeAlias = (
    Opened | Origin | Said | Heard | Summary | Halved | SessionBegan | Answered | Lost
    | Begun | Returned | Ran | Checked | Asked | Decision | Items | Dropped | Outcome
    | Failure | Settled | Requested | Note | Retry | Doing | Claim | Slot | Attached | Window
    | Fed | InFlight | Unanswered
)  # fmt: skip
_BY_KIND: dict[str, type[AnyBody]] = {shape.kind_name: shape for shape in get_args(AnyBody)}


class Event(Struct, frozen=True):
    seq: int
    step: str
    key: str  # the effect's, such as a1/t3/c0; empty for an event that is only for people to read
    kind: str
    at: float
    data: str

    @property
    def body(self) -> AnyBody:
        return decode(self.data, _BY_KIND[self.kind])

    def read(self, shape: type[B]) -> B | None:
        """Its body, if it is of that kind."""
        return decode(self.data, shape) if self.kind == shape.kind_name else None
