"""What foldrun needs to know about a coding CLI. Everything here is pure: the engine starts the process."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from foldrun.messages import Json
from foldrun.runners.output import OutputReader

READ_TOOLS = frozenset({"Read", "Glob", "Grep"})
WRITE_TOOLS = frozenset({"Write", "Edit"})
# The variables that a CLI which can call many providers is given, by prefix.
# fmt: off
PROVIDER_VARIABLES = (
    "ANTHROPIC_", "OPENAI_", "AZURE_OPENAI_", "GEMINI_", "GOOGLE_", "OPENROUTER_", "DEEPSEEK_", "XAI_",
    "GROQ_", "MISTRAL_", "CEREBRAS_", "FIREWORKS_", "TOGETHER_", "MOONSHOT_", "KIMI_", "MINIMAX_", "ZAI_",
    "AI_GATEWAY_", "OPENCODE_API_KEY",
)
# fmt: on


class GrantedServer(Struct, frozen=True, kw_only=True):
    """An MCP server that the agent is granted, with its secrets filled in: keep them out of argv."""

    name: str
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    only: tuple[str, ...] = ()  # the server's tools that are granted; empty grants them all
    denied: tuple[str, ...] = ()


class CliCall(Struct, frozen=True, kw_only=True):
    """One prompt for a CLI, which works on it until it has a final reply."""

    prompt: str
    system: str
    model: str | None = None  # None leaves it to the CLI
    provider: str | None = None  # when a profile names one
    effort: str | None = None
    tools: tuple[str, ...] = ()  # built-in grants, by foldrun's names: Read, Write, Bash and so on
    servers: tuple[GrantedServer, ...] = ()
    network: bool = False  # for its shell commands
    trusted: bool = False  # `trust-runner: true`: run even where the grants cannot be enforced
    cwd: Path
    readable: tuple[Path, ...] = ()  # real folders that links in `cwd` lead to
    writable: tuple[Path, ...] = ()
    locked: tuple[Path, ...] = ()  # read-only, though inside a writable folder
    hidden: tuple[Path, ...] = ()  # unreadable, except for `readable` and `writable` folders inside them
    toolchains: tuple[Path, ...] = ()  # what the programs on PATH need to read
    entries: Callable[[Path], Sequence[Path]] = lambda folder: ()  # lists a folder, without its links
    settings: str = ""  # the text of the runner's `settings_file`
    scratch: Path  # this call's own folder, for settings files; removed afterwards
    sessions: Path  # the run's own folder for this CLI's sessions
    new_session: str  # a fresh UUID, for a CLI that lets its caller choose
    session: str | None = None  # the id of the session to resume
    fork: bool = False  # resume a copy, and leave `session` as it is
    own_session: bool = True  # False when `session` is the user's, kept wherever the CLI keeps them
    carry: Json = None  # `CliReport.carry` from the session's previous call

    @property
    def granted_folders(self) -> tuple[Path, ...]:
        return (*self.readable, *self.writable)

    @property
    def qualified_model(self) -> str | None:
        return f"{self.provider}/{self.model}" if self.provider and self.model else self.model


class CommandLine(Struct, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    stdin: str = ""
    env: dict[str, str] = {}
    files: dict[Path, str] = {}  # written before it starts
    interactive: bool = False  # stdin stays open until the reader signals CloseStdin


# Tells whether a CLI is signed in, or returns None if that is unknown. It takes the exit code of the CLI's
# auth command (None if it has no such command), that command's output and the environment variables.
SignInCheck = Callable[[int | None, str, Mapping[str, str]], bool | None]


class Runner(Struct, frozen=True, kw_only=True):
    """How to call one CLI, and what it can do."""

    name: str
    program: str
    aliases: tuple[str, ...] = ()
    deprecated: str | None = None  # advice for those who still use it
    tried_on: str | None = None  # the version that the tests drive; None if there is none
    install: str = ""  # how to get it
    command: Callable[[CliCall], CommandLine]
    reader: Callable[[CliCall], OutputReader]
    # Returns why the CLI cannot be limited to exactly the given built-in tools, or None if it can.
    cannot_enforce: Callable[[Sequence[str]], str | None]
    tiers: Mapping[str, str] = {}  # its own names for fast, default and max
    slash: str = "/{plugin}-{command}"  # its spelling of /plugin:command
    variables: tuple[str, ...] = ()  # prefixes of the user's variables that it needs, such as its key
    # Finds the user's settings file for this CLI, given their environment variables.
    settings_file: Callable[[Mapping[str, str]], Path] | None = None
    takes_effort: bool = False
    takes_servers: bool = False
    urls_in_argv: bool = False  # MCP addresses go in argv, where every user of the machine can read them
    reads_by_shell: bool = False  # it has no file tools, so granting any file tool gives it a shell
    hides_templates: bool = False  # its sandbox cannot tell a template such as .env.example from a key file
    resumes: bool = False
    forks: bool = False
    steers: bool = False  # it takes messages while it works
    # True if the CLI's output shows each tool call and model reply, so that foldrun can count them.
    reports_work: bool = False
    reports_cost: bool = False
    version_arguments: tuple[str, ...] = ("--version",)
    auth_arguments: tuple[str, ...] | None = None
    is_signed_in: SignInCheck = lambda code, output, env: None


def option(flag: str, value: str | None) -> tuple[str, ...]:
    return (flag, value) if value else ()


def has_key(*names: str) -> SignInCheck:
    """A check for any of these variables. With none the answer is unknown: the CLI may be signed in."""
    return lambda code, output, env: True if any(map(env.get, names)) else None


def unenforceable(tools: Sequence[str], offered: Mapping[str, str]) -> str | None:
    """Why a CLI with no sandbox, and only the tools `offered`, cannot be held to these grants."""
    if missing := [tool for tool in tools if tool not in offered]:
        return f"it has no tool for {', '.join(missing)}"
    return "its shell is not sandboxed, so it reaches every file and the network" if "Bash" in tools else None
