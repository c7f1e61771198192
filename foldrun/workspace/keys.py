"""The one table of frontmatter keys and step options, and the settings that are read with it."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from msgspec import Struct

from foldrun.catalog.models import EFFORTS, SIZES, TIERS
from foldrun.diagnostics import Span
from foldrun.workspace import values as v
from foldrun.workspace.names import DefinitionKind, StepKind, fold, within_edits
from foldrun.workspace.plan import HandoffScope, Notify
from foldrun.workspace.yaml_nodes import Node

T = TypeVar("T")
Place: TypeAlias = DefinitionKind | Literal["agent-step", "flow-step", "tool-step"]


class ValueType(Struct, Generic[T], frozen=True):
    name: str  # as the reference page shows it
    read: Callable[[Node], T]
    words: tuple[str, ...] = ()  # what an editor offers as completions


class Key(Struct, Generic[T], eq=False):
    """A row of the table. `Settings.retry` is the key itself, and `settings.retry` is its typed value."""

    type: ValueType[T]
    places: tuple[Place, ...]
    help: str
    needs: str | None = None  # another option, without which this one has no effect
    mistaken: tuple[str, ...] = ()  # other words that people try for it
    repeats: bool = False
    name: str = ""  # as users write it; taken from the attribute's name

    def __set_name__(self, owner: object, attribute: str) -> None:
        self.name = attribute.rstrip("_").replace("_", "-")

    @overload
    def __get__(self, settings: None, owner: object) -> Self: ...
    @overload
    def __get__(self, settings: "Settings", owner: object) -> T | None: ...
    def __get__(self, settings: "Settings | None", owner: object) -> object:
        return self if settings is None else settings.get(self.name)


class Setting(Struct, frozen=True):
    """One frontmatter key or step option, as a file wrote it."""

    key: str  # the key's standard spelling, which may differ from the file's
    key_span: Span
    value: Any  # None if it was empty or could not be read
    span: Span


def _choice(*words: v.Word) -> ValueType[v.Word]:
    return ValueType(" | ".join(words), v.one_of(*words), words)


TEXT = ValueType("text", v.text)
SWITCH = ValueType("true | false", v.boolean, ("true", "false"))
COUNT = ValueType("number", v.at_least(0))
POSITIVE = ValueType("number", v.at_least(1))
DURATION = ValueType("duration", v.duration)
MARKER = ValueType("marker", v.text)
PATH = ValueType("path", v.text)
URL = ValueType("URL", v.url)
AGENT = ValueType("agent", v.ref)
FLOW = ValueType("flow", v.ref)
SKILLS = ValueType("skills", v.refs)
TEXTS = ValueType("names to text", v.mapping_of(v.raw_text))
CONTEXT: ValueType[HandoffScope] = _choice("previous", "recent", "all")

STEP_PLACES: dict[StepKind, Place] = {"agent": "agent-step", "flow": "flow-step", "tool": "tool-step"}
STEPS = tuple(STEP_PLACES.values())
_FILES: tuple[Place, ...] = ("workspace", "agent", "flow", "tool", "skill", "eval")
_DEFAULTS: tuple[Place, ...] = ("workspace", "agent", "flow")
_MODEL: tuple[Place, ...] = (*_DEFAULTS, "agent-step", "flow-step")
_ANY_STEP: tuple[Place, ...] = (*_DEFAULTS, *STEPS)
_AGENTS: tuple[Place, ...] = ("workspace", "agent")


class Settings(Struct, frozen=True):
    """What one file or step sets. Each key is an attribute, which is None if unset or unreadable."""

    written: tuple[Setting, ...] = ()  # in file order
    by_key: dict[str, Setting] = {}

    @classmethod
    def of(cls, written: list[Setting]) -> Self:
        return cls(tuple(written), {setting.key: setting for setting in reversed(written)})

    @classmethod
    def merged(cls, nearest_first: Iterable[Self]) -> Self:
        return cls.of([each for layer in nearest_first for each in layer.written if each.value is not None])

    def __contains__(self, key: str) -> bool:
        """True for an unreadable value too, so that one mistake is not also reported as a missing key."""
        return key in self.by_key

    def get(self, key: str) -> object:
        return setting.value if (setting := self.by_key.get(key)) else None

    def every(self, key: Key[T]) -> list[T]:
        return [each.value for each in self.written if each.key == key.name and each.value is not None]

    # fmt: off
    name = Key(TEXT, _FILES, "A name that the file answers to, besides its own.")
    title = Key(TEXT, _FILES, "Another name that the file answers to.")
    description = Key(TEXT, _FILES, "What it is for, in a sentence.")

    model = Key(ValueType("model", v.model, tuple(TIERS)), _MODEL, "A tier, a profile's role or a model id.")
    effort = Key(_choice(*EFFORTS), _MODEL, "How hard the model thinks.")
    max_output_tokens = Key(POSITIVE, _MODEL, "The most tokens in one reply. A longer one fails the step.",
        mistaken=("max-tokens",))
    context = Key(CONTEXT, ("workspace", "flow", "agent-step", "flow-step"),
        "Which earlier groups a step is handed.")
    max_turns = Key(POSITIVE, _MODEL, "Model turns before the step must report and fail.")
    max_tool_calls = Key(COUNT, _MODEL, "Tool calls before the step must report and fail.")
    wrap_up_after = Key(DURATION, _MODEL, "Time before the step must report and fail.")
    wrap_up = Key(TEXT, _MODEL, "What a step is told when it reaches a soft limit.")
    timeout = Key(DURATION, (*_ANY_STEP, "tool"), "A hard clock for each attempt or call.")
    retry = Key(COUNT, _ANY_STEP, "Further attempts after a failure.", mistaken=("retries",))
    budget = Key(ValueType("dollars", v.dollars), _DEFAULTS,
        "The most to spend: on a run, or on each of an agent's steps.")
    workdir = Key(PATH, _DEFAULTS, "The folder to work in, from the root.")
    worktree = Key(SWITCH, ("agent", "flow"), "Work in a fresh git worktree and branch.")
    sandbox = Key(ValueType("on | off", v.boolean, ("on", "off")), (*_DEFAULTS, "tool", *STEPS),
        "`off` lifts confinement. Under a step it does so for its checks and its script only.")

    provider = Key(ValueType("provider", v.provider), _AGENTS, "Where models are called.")
    providers = Key(ValueType("names to providers", v.mapping_of(v.provider)), ("workspace",),
        "More providers, by name.")
    profile = Key(TEXT, ("workspace",), "The profile to use unless --profile names another.")
    profiles = Key(ValueType("names to roles", v.mapping_of(v.mapping_of(v.words))), ("workspace",),
        "For each profile, the candidate models of each role.")
    library = Key(PATH, ("workspace",), "A shared folder with the layout of a workspace.")

    tools = Key(ValueType("tools", v.grants), ("agent",), "What it may use. Absent, it has none.",
        mistaken=("allowed-tools",))
    disallowed_tools = Key(ValueType("tools", v.refs), _AGENTS, "Tools it may not use, whatever is granted.",
        mistaken=("deny", "denied-tools", "blocked-tools"))
    skills = Key(SKILLS, ("agent",), "The only skills it sees. Absent, it sees all in scope.")
    disallowed_skills = Key(SKILLS, _AGENTS, "Skills it does not see.")
    disable_model_invocation = Key(SWITCH, ("skill",), "Only an agent whose `skills` names it sees it.")
    agents = Key(ValueType("agents", v.refs), ("agent",), "Colleagues that it may consult.")
    secrets = Key(ValueType("variables", v.list_of(v.variable)), ("agent", "tool"),
        "Variables that its processes get.")
    can_ask_user = Key(SWITCH, ("agent",), "Lets it park the run with a question.")
    steerable = Key(SWITCH, _AGENTS, "`false` refuses steering from outside the run.")
    runner = Key(TEXT, _AGENTS, "An installed coding-agent CLI to run on, in place of a model API.")
    trust_runner = Key(SWITCH, ("agent",), "Runs it even where its runner cannot enforce its grants.")
    session = Key(TEXT, ("agent",), "The id of your own session in the runner, to start from a fork of.")
    network = Key(SWITCH, ("agent", "tool"), "Lets confined commands open connections.")
    system_prompt = Key(_choice("replace", "append"), ("agent",),
        "`replace` makes the body the whole system prompt.")
    size = Key(_choice(*SIZES), _AGENTS, "On a cluster, which workers take its steps.")

    inputs = Key(ValueType("names to schemas", v.inputs), ("flow",), "What --input may set.")
    schedule = Key(ValueType("cron line", v.cron), ("flow",),
        "Five cron fields, or a word such as `@daily`.", mistaken=("cron",))
    timezone = Key(TEXT, ("workspace", "flow"), "The time zone of the schedule, and of a run's date.")
    after = Key(FLOW, ("flow",), "Start when a run of that flow ends.")
    on = Key(_choice("completed", "failed", "any"), ("flow",), "Which endings `after` follows.")
    trigger = Key(_choice("webhook", "manual", "schedule", "flow"), ("flow",),
        "`webhook` starts it on POST /hooks/<flow>.")
    signature = Key(_choice("github", "stripe", "slack", "standard", "hmac"), ("flow",),
        "How a webhook is signed.")
    signing_secret = Key(TEXT, ("flow",), "The webhook's secret, as ${NAME}.")
    idempotency = Key(TEXT, ("flow",), "The header that identifies a webhook delivery.")
    overlap = Key(_choice("skip", "queue", "allow"), ("flow",), "What a trigger does while a run is live.")
    notify = Key(ValueType("{to: URLs, on: events}", v.notify, ("false",)), ("workspace", "flow"),
        "Who is told when a run has failed, is waiting or has completed.",
        mistaken=("notifications", "notification", "alerts"))

    transport = Key(_choice("script", "http", "mcp"), ("tool",), "Optional: the other keys tell.")
    run = Key(PATH, ("tool",), "The script beside this file. Absent, the first fenced block is run.")
    args = Key(ValueType("arguments", v.arguments), ("tool",),
        "A script's parameters, or the argument list of an MCP server's command.")
    interpreter = Key(TEXT, ("tool",), "The program that runs the script.")
    runtime = Key(ValueType("{packages: [...]}", v.runtime), ("tool",),
        "Python packages that the script needs.")
    outward = Key(SWITCH, ("tool",), "It sends, posts or buys, so a completed call is never repeated.")
    reuse = Key(ValueType("true | false | duration", v.reply_age, ("true", "false")),
        ("flow", *STEPS, "tool"),
        "Fan-outs take the model replies of the flow's earlier runs, up to this age. In a script's file, "
        "`true` lets a rerun take its recorded result.")
    base = Key(URL, ("tool",), "The address that no call may leave.", mistaken=("base-url",))
    methods = Key(ValueType("HTTP methods", v.methods), ("tool",), "The methods allowed. Absent, only GET.")
    headers = Key(TEXTS, ("tool",), "Sent with every request; ${NAME} is a secret.")
    openapi = Key(PATH, ("tool",), "An OpenAPI document, which gives one tool per operation.")
    operations = Key(ValueType("operations", v.words), ("tool",),
        "The only operations of openapi: that become tools, each by its id or as GET /path.")
    rate = Key(ValueType("calls/time", v.rate), ("tool",), "The most calls in a time, such as 60/m.")
    command = Key(TEXT, ("tool",), "The program of an MCP server.")
    env = Key(TEXTS, ("tool",), "Variables for an MCP server.")
    url = Key(URL, ("tool",), "The address of an MCP server.")

    flow = Key(FLOW, ("eval",), "The flow that the cases run.")
    agent = Key(AGENT, ("eval",), "The agent that the cases run.")
    cases = Key(ValueType("rows of PATH", v.table, ("rows of",)), ("eval",),
        "A table with a case in each row. Its columns are `name`, `task`, inputs and assertions.")

    case = Key(MARKER, STEPS,
        "Runs if this is the marker that the previous group chose, or if `run: COMMAND` exits with 0.")
    else_ = Key(SWITCH, STEPS, "Runs if no case of its group did.")
    when = Key(MARKER, STEPS,
        "Runs if the previous group gave the marker, or if `run: COMMAND` exits with 0.")
    stop_if = Key(MARKER, STEPS,
        "Completes the run after this group if the reply has the marker, or if `run: COMMAND` exits with 0.")
    skip_if = Key(MARKER, STEPS, "Ends only this item, or this nested flow, on the same terms as `stop-if`.")
    always = Key(SWITCH, STEPS, "Runs when the flow ends, however it ends.", mistaken=("finally",))
    loop = Key(COUNT, STEPS, "The most times that the work is sent back.")
    until = Key(MARKER, STEPS, "The marker that ends the loop.", needs="loop")
    back_to = Key(COUNT, STEPS, "The group that the loop repeats from.", needs="loop")
    each = Key(ValueType("lines | items | results | [new] rows of PATH | [new] files in PATH", v.each,
        ("lines", "items", "results", "rows of", "files in", "new rows of", "new files in")), STEPS,
        "Runs once for each item, or for each that no completed run has finished.", mistaken=("for-each",))
    key = Key(ValueType("columns", v.columns), STEPS,
        "The columns or fields that name an item.", needs="each")
    columns = Key(ValueType("names", v.column_names), (*STEPS, "eval"),
        "Names the columns of a table that has no header.", needs="each")
    encoding = Key(ValueType("name", v.encoding), (*STEPS, "eval"),
        "The encoding of a table that is not UTF-8, such as `gbk`.", needs="each")
    max = Key(POSITIVE, STEPS, "The most items to take.", needs="each")
    parallel = Key(POSITIVE, STEPS, "The most items at once.", needs="each")
    tolerate = Key(ValueType("number | percentage", v.tolerance), STEPS, "Items that may fail.", needs="each")
    batch = Key(SWITCH, ("flow", "agent-step", "flow-step"),
        "Sends a fan-out's calls through the provider's batch API: half the price, within a day.")
    # The least is 2, since taking replies one at a time would never reduce their number.
    fold = Key(ValueType("number | true", v.switch_or(v.at_least(2)), ("true",)), ("agent-step",),
        "Takes the previous group's replies that many at a time, until one is left.", mistaken=("reduce",))
    save = Key(ValueType("path", v.save_path), STEPS,
        "Writes the reply, or a row for each item, to a file under outputs/ or storage/.", repeats=True)
    output = Key(_choice("json", "text"), STEPS, "`json` makes the result a JSON value.")
    schema = Key(ValueType("JSON Schema | path", v.schema), STEPS, "The shape of the JSON result.")
    verify = Key(ValueType("check", v.verify, ("contains:", "not-contains:", "matches:", "file:", "judge:")),
        STEPS, "A check after the step.", repeats=True)
    on_fail = Key(AGENT, STEPS, "The agent that takes over after the last retry.",
        mistaken=("on-failure", "on-error"))
    approve = Key(SWITCH, STEPS, "Waits for a person's approval.", mistaken=("approval",))
    ask = Key(TEXT, STEPS, "Waits for a person's answer to this question.")
    expires = Key(DURATION, STEPS, "How long a gate waits before it is rejected.")
    wait = Key(ValueType("duration | event", v.wait, ("event",)), STEPS,
        "Holds for a time, or for a payload.")
    steer = Key(AGENT, STEPS, "Also delivers the reply to that agent's next turn.")
    delegate = Key(ValueType("agents", v.delegates), ("agent-step",), "Agents that it may hand work to.")
    attach = Key(ValueType("inputs", v.words), ("agent-step",), "File inputs to put in its first message.")
    continue_ = Key(ValueType("true | agent", v.switch_or(v.ref), ("true",)), ("agent-step",),
        "Starts from a copy of this agent's latest conversation, or that one's.")
    compact = Key(ValueType("true | text", v.switch_or(v.text), ("true",)), ("agent-step",),
        "Summarises that conversation first.", needs="continue")
    # fmt: on


KEYS: list[Key[Any]] = [key for key in vars(Settings).values() if isinstance(key, Key)]

# Keys that other programs put in agent and skill files. They are ignored with no finding.
FOREIGN_KEYS = frozenset(
    fold(name)
    for name in (
        *("color", "mcpServers", "memory", "background", "isolation"),
        *("license", "compatibility", "metadata", "argument-hint", "when_to_use", "user-invocable"),
        *("version", "author", "category", "tags"),
    )
)

# Keys with which other programs restrict an agent, and what to write here instead.
UNENFORCED_KEYS = {
    "approvers": "anyone who may decide a gate can decide this one",
    "limits": "use max-tool-calls:, max-turns: or budget:",
    "throttle": "use overlap: on a flow, or rate: on an HTTP tool",
    **dict.fromkeys(
        ("permissionmode", "permission", "permissions", "hooks"),
        "grant less with tools:, or have each call approved with `- bash: ask`",
    ),
}
# These keys restrict a run. In the wrong place they are errors, since ignoring one would allow what the
# author meant to stop.
RESTRICTING_KEYS = (
    "approve",
    "ask",
    "provider",
    "budget",
    "disallowed-tools",
    "disallowed-skills",
    "outward",
    "worktree",
)

_BY_FOLD = {fold(key.name): key for key in KEYS}
_MISTAKEN = {fold(word): key for key in KEYS for word in key.mistaken}


def notify_of(*nearest_first: Settings) -> Notify | None:
    """`to` and `on` each come from the nearest file that has them. None if nobody is ever told."""
    layers = [settings.notify for settings in nearest_first if settings.notify]
    to = next((layer.to for layer in layers if layer.to), ())
    events = next((layer.events for layer in layers if layer.events is not None), ("failed", "waiting"))
    return Notify(to, events) if to and events else None


def key_named(written: str) -> Key[Any] | None:
    return _BY_FOLD.get(fold(written))


def keys_for(place: Place) -> list[Key[Any]]:
    return [key for key in KEYS if place in key.places]


def near_miss(written: str, place: Place) -> Key[Any] | None:
    """The key that a misspelt word probably meant."""
    typed = fold(written)
    if (key := _MISTAKEN.get(typed)) and place in key.places:
        return key
    for meant, key in _BY_FOLD.items():
        # A word counts as a typo of a short key only if it starts the same way. Otherwise `task` would be
        # taken for `ask`, and `then` for `when`.
        starts_alike = len(meant) > 4 or typed[:1] == meant[0] or typed[:2] == meant[1::-1]
        if place in key.places and starts_alike and within_edits(typed, meant, 2 if len(meant) > 7 else 1):
            return key
    return None


def where(key: Key[Any]) -> str:
    """Where the key belongs, as a phrase for a hint."""
    homes = {
        "workspace": "in AGENTS.md",
        "agent": "in an agent's file",
        "flow": "in a flow's frontmatter",
        "tool": "in a tool's file",
        "skill": "in a skill's file",
        "eval": "in an eval's file",
        "agent-step": "under a step" if "tool-step" in key.places else "under an agent's step",
    }
    return " or ".join(homes[place] for place in key.places if place in homes)
