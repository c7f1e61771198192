"""A checked flow with every name resolved, which is all that the engine reads; and queries over it."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias, TypeGuard, TypeVar

from msgspec import Struct

from foldrun.catalog.providers import ProviderSettings
from foldrun.diagnostics import Span
from foldrun.messages import Json
from foldrun.workspace.names import VARIABLE

CheckKind = Literal["contains", "not-contains", "matches", "file", "judge", "command"]
HandoffScope = Literal["previous", "recent", "all"]  # which earlier groups' replies a step receives
Level = Literal["step", "flow", "agent", "workspace", "default"]
WRITING_TOOLS = frozenset({"Write", "Edit", "Bash"})

# The engine keeps to these limits, and `foldrun plan` works out its bounds from them.
MOST_PICKS = 5  # how many pieces of work one reply may delegate
REPAIRS = 2  # how many more turns an agent gets to correct its JSON
DEFAULT_WIDTH = 64  # how many items of a fan-out run at once, where no setting says
CLI_WIDTH = 4  # the default for a coding CLI, whose every process takes hundreds of megabytes


class Document(Struct, frozen=True):
    """A skill, or a file of knowledge or memory."""

    kind: Literal["skill", "knowledge", "memory"]
    name: str
    description: str
    file: Path
    path: str  # as agents see it, such as workspace/knowledge/house-style.md


class DeclaredTool(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    span: Span
    folder: Path  # the folder that holds its definition
    timeout: float | None = None
    secrets: tuple[str, ...] = ()
    outward: bool = False


class ScriptTool(DeclaredTool, frozen=True, kw_only=True):
    file: Path | None  # None when the code is a fenced block
    code: str | None  # the text that the run was planned with; None for a binary
    language: str = ""  # the fence's info word, or the file's suffix without its dot
    interpreter: str | None = None
    parameters: dict[str, Json] = {}  # the JSON Schema of an object
    packages: tuple[str, ...] = ()
    network: bool = False
    sandbox: bool = True
    reuse: bool = False  # a rerun may take its recorded result


class HttpTool(DeclaredTool, frozen=True, kw_only=True):
    base: str
    methods: tuple[str, ...] = ("GET",)
    headers: dict[str, str] = {}
    openapi: str | None = None  # a path from `folder`, or a URL
    operations: tuple[str, ...] = ()  # the only ones offered; empty offers them all
    rate: float | None = None  # calls a second
    guide: str = ""  # the file's body


class McpTool(DeclaredTool, frozen=True, kw_only=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    only: tuple[str, ...] = ()  # the server's tools that were granted singly; empty grants them all


AnyTool: TypeAlias = ScriptTool | HttpTool | McpTool


class Grants(Struct, frozen=True, kw_only=True):
    """An agent's `tools:`, with groups expanded and the deny list applied."""

    builtin: tuple[str, ...] = ()  # Read, Bash, search_files and so on
    declared: tuple[AnyTool, ...] = ()
    asked: frozenset[str] = frozenset()  # tools whose every call a person approves
    # Denied tool names, which may include tools that need no grant and single tools of an MCP server.
    denied: frozenset[str] = frozenset()


class ModelChoice(Struct, frozen=True, kw_only=True):
    model: str = "default"  # fast, default or max, else a role or a model id as written
    model_from: Level = "default"
    effort: str | None = None
    effort_from: Level | None = None
    output_cap: int | None = None  # the most tokens in one reply
    provider: ProviderSettings | None = None


class Colleague(Struct, frozen=True, kw_only=True):
    """An agent as another agent consults it: a prompt and a model, with no tools."""

    name: str
    description: str
    body: str  # AGENTS.md's body, then its own, with links expanded
    model: ModelChoice


class Agent(Struct, frozen=True, kw_only=True):
    name: str
    span: Span
    description: str
    body: str  # AGENTS.md's body, then its own, with links expanded
    replaces_system_prompt: bool = False  # if so, `body` leaves out AGENTS.md's
    folder: Path | None = None  # None for a single file such as agents/x.md
    grants: Grants = Grants()
    skills: tuple[Document, ...] = ()
    colleagues: tuple[Colleague, ...] = ()
    secrets: tuple[str, ...] = ()
    can_ask_user: bool = False
    steerable: bool = True
    network: bool = False
    budget: float | None = None  # for each of its steps
    size: str | None = None


class Workplace(Struct, frozen=True, kw_only=True):
    """Where a step's tools, script and checks work. Unset, a nested flow's steps use their caller's."""

    workdir: str | None = None  # a path from the workspace root
    worktree: Literal["run", "step"] | None = None
    sandbox: bool = True


class Limits(Struct, frozen=True, kw_only=True):
    max_turns: int | None = None
    max_tool_calls: int | None = None
    wrap_up_after: float | None = None
    wrap_up: str | None = None


class Loop(Struct, frozen=True, kw_only=True):
    repeats: int
    until: str | None = None
    back_to: int | None = None  # a group's number


class FanOut(Struct, frozen=True, kw_only=True):
    over: Literal["lines", "items", "rows", "files", "results"]
    path: str | None = None  # the table, folder or glob, as an agent would name it
    sheet: str | None = None
    columns: tuple[str, ...] = ()  # of a table with no header
    encoding: str | None = None
    key: tuple[str, ...] = ()  # the columns or fields that an item is known by
    new: bool = False  # only the items that no completed run of the flow has finished
    max: int | None = None
    parallel: int | None = None
    tolerate: int | None = None
    tolerate_percent: float | None = None

    @property
    def path_from_root(self) -> str:
        """`path` in one spelling, such as storage/leads.csv, whichever way the step wrote it."""
        path = posixpath.normpath((self.path or "").replace("\\", "/"))
        return path.removeprefix("../../").removeprefix("workspace/")

    @property
    def source(self) -> str:
        if self.sheet:
            return f"rows of {self.path}#{self.sheet}"
        if self.over == "files":
            return f"files in {self.path}"
        return f"rows of {self.path}" if self.over == "rows" else self.over


class Verify(Struct, frozen=True):
    kind: CheckKind
    argument: str
    sandbox: bool = True


class Gate(Struct, frozen=True, kw_only=True):
    kind: Literal["approve", "ask", "event", "wait"]
    question: str | None = None
    seconds: float | None = None  # how long a wait lasts, or when any other gate expires


class Save(Struct, frozen=True):
    path: str  # under outputs/ or storage/
    group: int  # in a pipeline, the group whose results are saved as the rows


class Fold(Struct, frozen=True):
    size: int | None  # how many replies one call combines; None for as many as fit the model's window
    part: "AgentStep"  # the step as it runs on a subset of the replies, before the final call


class BaseStep(Struct, frozen=True, kw_only=True):
    # Unique in its flow, and stable when other steps are edited: `writer`, then `writer~2` for the
    # second step of that agent. It holds none of / @ # + %.
    id: str
    name: str  # as the record shows it: writer, tool:export or flow:review
    span: Span
    group: int
    instruction: str = ""  # with links expanded
    optional: bool = False
    case: str | None = None
    otherwise: bool = False
    when: str | None = None
    commands: dict[str, Verify] = {}  # under "case" or "when", where that option is `run: COMMAND`
    stop_if: str | None = None
    skip_if: str | None = None
    exit_commands: dict[str, Verify] = {}  # the same as `commands`, under "stop-if" or "skip-if"
    always: bool = False
    saves: tuple[Save, ...] = ()
    at_once: int | None = None  # the `parallel:` of a pipeline's step
    loop: Loop | None = None
    each: FanOut | None = None
    json: bool = False
    schema: dict[str, Json] | None = None
    verify: tuple[Verify, ...] = ()
    judge: ModelChoice | None = None  # the model for `judge:` checks, if the step has any
    retry: int = 0
    on_fail: "AgentStep | None" = None  # the same instruction and checks under that agent, with no retries
    timeout: float | None = None
    gates: tuple[Gate, ...] = ()  # in the order they are met: waits, then approve, then ask
    steer: str | None = None
    context: HandoffScope = "recent"
    # The greatest age, in seconds, of a reply from the flow's earlier runs that the step may reuse: 0 reuses
    # none, and infinity any. It applies only to a fan-out's items; any other step always calls the model.
    reuse: float = 0
    workplace: Workplace = Workplace()

    @property
    def is_conditional(self) -> bool:
        return bool(self.case or self.when or self.otherwise)


class AgentStep(BaseStep, frozen=True, kw_only=True):
    agent: Agent
    model: ModelChoice
    limits: Limits = Limits()
    delegates: "tuple[AgentStep, ...]" = ()  # one step for each agent of the set, with no instruction yet
    attach: tuple[str, ...] = ()  # the file inputs that go in its first message
    continues: str | None = None  # the agent whose conversation it starts from
    fold: Fold | None = None
    compact: str | None = None  # instructions for the summary; empty for `compact: true`
    batch: bool | None = None  # None leaves it to `run --batch`


class CliStep(AgentStep, frozen=True, kw_only=True):
    """An agent's step that runs on a coding CLI, with that CLI's own loop and tools."""

    runner: str  # the CLI's name, as written
    trusted: bool = False  # it runs even where the CLI cannot enforce the grants or limits
    session: str | None = None  # the user's own session in that CLI; the step starts from a fork of it

    @property
    def may_write(self) -> bool:
        """foldrun does not see the CLI's calls, so any declared tool or shell counts as writing."""
        grants = self.agent.grants
        return bool(self.trusted or grants.declared or WRITING_TOOLS.intersection(grants.builtin))


class ToolStep(BaseStep, frozen=True, kw_only=True):
    tool: ScriptTool


class FlowStep(BaseStep, frozen=True, kw_only=True):
    flow: "Flow"
    is_pipeline: bool = False  # its flow is a fan-out's step and the `each: results` steps after it


Step: TypeAlias = AgentStep | ToolStep | FlowStep


class Group(Struct, frozen=True, dict=True):
    """Its properties are cached, since a pipeline asks for them again for every item."""

    number: int
    steps: tuple[Step, ...]  # in file order

    @cached_property
    def is_routed(self) -> bool:
        return any(step.case or step.when for step in self.steps)

    @cached_property
    def may_be_skipped(self) -> bool:
        return all(step.case or step.when for step in self.steps)

    @cached_property
    def has_always(self) -> bool:
        return any(step.always for step in self.steps)

    @cached_property
    def takes_new(self) -> bool:
        return any(map(takes_new, self.steps))

    @cached_property
    def markers(self) -> "tuple[Marker, ...]":
        """Those that its steps look for in the previous group's replies."""
        steps = [step for step in self.steps if step.case or step.when]
        place = f"{steps[0].span.path} {self.number}" if steps else ""
        cases = [Marker(s.case, "case", place) for s in steps if s.case and "case" not in s.commands]
        return (*cases, *(Marker(s.when, "when") for s in steps if s.when and "when" not in s.commands))


class Notify(Struct, frozen=True):
    to: tuple[str, ...] = ()  # Apprise URLs, which may hold ${NAME}
    events: tuple[str, ...] | None = None  # None where a file does not say

    @property
    def url_variables(self) -> list[str]:
        """The variables that hold a whole URL. One that fills in a part may be an everyday word."""
        return [found[1] for url in self.to if (found := VARIABLE.fullmatch(url))]

    def channels_for(self, event: str) -> tuple[str, ...]:
        return self.to if event in (self.events or ()) else ()


class Flow(Struct, frozen=True, kw_only=True):
    name: str
    span: Span
    description: str = ""
    groups: tuple[Group, ...]  # in numeric order
    inputs: dict[str, dict[str, Json]] = {}
    timezone: str | None = None
    notify: Notify | None = None
    budget: float | None = None

    @property
    def steps(self) -> list[Step]:
        """The steps of all its groups, in which a pipeline or a nested flow is one step."""
        return [step for group in self.groups for step in group.steps]


class ModelTables(Struct, frozen=True, kw_only=True):
    """What AGENTS.md says about providers and profiles."""

    provider: ProviderSettings | None = None
    providers: dict[str, ProviderSettings] = {}
    profile: str | None = None
    profiles: dict[str, dict[str, tuple[str, ...]]] = {}


class Plan(ModelTables, frozen=True, kw_only=True):
    root: Path
    library: Path | None = None
    target: str  # flow:weekly or agent:writer; resolves to this plan again
    flow: Flow
    # The text of every definition, script and schema that the plan was made from, by path. API keys that are
    # written out in a provider's settings are removed. It is enough to make the same plan again.
    sources: dict[str, str] = {}


AnyStep = TypeVar("AnyStep", bound=BaseStep)


def is_pipeline(step: BaseStep) -> TypeGuard[FlowStep]:
    return isinstance(step, FlowStep) and step.is_pipeline


def wants_batch(step: BaseStep, by_default: bool = False) -> bool:
    """Whether the calls that the step makes for a fan-out's items are meant for a batch API."""
    if not isinstance(step, AgentStep) or isinstance(step, CliStep) or step.always:
        return False
    return by_default if step.batch is None else step.batch


def groups_with(flow: Flow, *, always: bool) -> Sequence[Group]:
    """The groups of the steps that have `always:`, or of the others."""
    groups = (Group(g.number, tuple(step for step in g.steps if step.always == always)) for g in flow.groups)
    return [group for group in groups if group.steps]


def declared_steps(flow: Flow) -> Iterator[Step]:
    """The steps that the flow's file lists, with a pipeline's own steps in its place."""
    for step in flow.steps:
        yield from declared_steps(step.flow) if is_pipeline(step) else [step]


def takes_new(step: BaseStep) -> bool:
    """Whether the step, or one in a flow that it calls, has `each: new`."""
    inside = with_inner_steps(step) if isinstance(step, FlowStep) else [step]
    return any(inner.each and inner.each.new for inner in inside)


def new_steps(flow: Flow, caller: str = "") -> Iterator[tuple[str, Step]]:
    """The steps with `each: new`, in nested flows too, each with the ids that lead to it joined by `/`."""
    for step in flow.steps:
        if step.each and step.each.new:
            yield caller + step.id, step
        elif isinstance(step, FlowStep) and takes_new(step):
            yield from new_steps(step.flow, f"{caller}{step.id}/")


def every_step(flow: Flow) -> Iterator[Step]:
    """Every step, including those of nested flows, `on-fail` agents and delegates."""
    seen: set[int] = set()
    for step in flow.steps:
        yield from with_inner_steps(step, seen)


def with_inner_steps(step: AnyStep, seen: set[int] | None = None) -> Iterator[AnyStep | Step]:
    """The step, and all that can run as part of it. A flow that is called twice is listed once."""
    seen = set() if seen is None else seen
    yield step
    if step.on_fail:
        yield step.on_fail
    if isinstance(step, AgentStep):
        yield from step.delegates
        if step.fold:
            yield from with_inner_steps(step.fold.part)
    elif isinstance(step, FlowStep) and id(step.flow) not in seen:
        seen.add(id(step.flow))
        for inner in step.flow.steps:
            yield from with_inner_steps(inner, seen)


def models_used(flow: Flow) -> Iterator[ModelChoice]:
    for step in every_step(flow):
        if isinstance(step, AgentStep) and (not isinstance(step, CliStep) or step.compact is not None):
            yield step.model
            yield from (colleague.model for colleague in step.agent.colleagues)
        if step.judge:
            yield step.judge


def tools_of(step: BaseStep) -> tuple[AnyTool, ...]:
    if isinstance(step, AgentStep):
        return step.agent.grants.declared
    return (step.tool,) if isinstance(step, ToolStep) else ()


def secrets_of(tool: AnyTool) -> list[str]:
    """Its `secrets:`, and each `${NAME}` in its headers and environment."""
    if isinstance(tool, ScriptTool):
        return [*tool.secrets]
    given = [*tool.headers.values(), *(tool.env.values() if isinstance(tool, McpTool) else ())]
    return [*tool.secrets, *VARIABLE.findall(" ".join(given))]


def secrets_used(flow: Flow) -> set[str]:
    names: set[str] = set()
    for step in every_step(flow):
        names.update(step.agent.secrets if isinstance(step, AgentStep) else ())
        names.update(name for tool in tools_of(step) for name in secrets_of(tool))
    return names


def checks_are_confined(flow: Flow) -> bool:
    """True if an agent may write a file, which a `verify:` command could then run."""
    return scripts_are_confined(flow) or any(
        step.may_write if isinstance(step, CliStep) else WRITING_TOOLS.intersection(step.agent.grants.builtin)
        for step in every_step(flow)
        if isinstance(step, AgentStep)
    )


def scripts_are_confined(flow: Flow) -> bool:
    """True if an agent may write to a workdir, where a script could run what a model wrote."""
    return any(
        isinstance(step, AgentStep)
        and step.workplace.workdir
        and (isinstance(step, CliStep) or not WRITING_TOOLS.isdisjoint(step.agent.grants.builtin))
        for step in every_step(flow)
    )


class Marker(Struct, frozen=True):
    """A word that the flow looks for in a reply, and the option that looks for it."""

    text: str
    option: Literal["case", "when", "stop-if", "skip-if", "until"]
    group: str = ""  # the same for the cases that exclude each other


def own_markers(step: BaseStep) -> tuple[Marker, ...]:
    """Those that the step's own options look for in its reply."""
    if not (step.stop_if or step.skip_if or step.loop):
        return ()
    markers = [Marker(step.stop_if or "", "stop-if"), Marker(step.skip_if or "", "skip-if")]
    markers.append(Marker((step.loop and step.loop.until) or "", "until"))
    return tuple(marker for marker in markers if marker.text and marker.option not in step.exit_commands)


def markers_sought(groups: Sequence[Group], by_caller: tuple[Marker, ...]) -> list[tuple[Marker, ...]]:
    """For each group, the markers that later groups may look for in its replies."""
    sought: list[tuple[Marker, ...]] = []
    ahead = by_caller
    for group in reversed(groups):
        sought.append(ahead)
        ahead = tuple(dict.fromkeys(group.markers + ahead if group.may_be_skipped else group.markers))
    return sought[::-1]
