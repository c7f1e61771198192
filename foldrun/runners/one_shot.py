"""The CLIs that take one prompt and exit. None of them can be confined to an agent's tools or steered."""

import json

from foldrun.catalog.providers import KEY_VARIABLES
from foldrun.diagnostics import UserError
from foldrun.messages import Json, Usage
from foldrun.runners.base import CliCall, CommandLine, Runner, has_key, option
from foldrun.runners.output import (
    LONGEST_ERROR,
    CliReport,
    EventReader,
    OutputReader,
    ReadFile,
    Signals,
    dig,
    tool_called,
    usage_of,
)
from foldrun.runners.pi import TOOLS as PI_TOOLS
from foldrun.runners.pi import PiReader

OMP_TOOLS = PI_TOOLS | {"Glob": "glob", "WebSearch": "web_search"}
HERMES_USAGE_FILE = "usage.json"
# Each CLI's names for the uncached input, the output, the cache reads and the cache writes.
DSH_COUNTS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
HERMES_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
OPENCLAW_COUNTS = ("input", "output", "cacheRead", "cacheWrite")


def _agy(call: CliCall) -> CommandLine:
    return CommandLine(argv=("agy", *option("--model", call.model), "-p", _prompt_argument(call)))


def _dsh(call: CliCall) -> CommandLine:
    if call.model:
        raise UserError(f"dsh cannot be told to use {call.model}", "choose the model in its own settings")
    argv = ("dsh", "--profile", "headless", "--json", *option("--session-id", call.session), "-")
    return CommandLine(argv=argv, stdin=_whole_prompt(call))


def _fm(call: CliCall) -> CommandLine:
    argv = ("fm", "respond", "--no-stream", *option("--model", call.model))
    return CommandLine(argv=argv, stdin=_whole_prompt(call))


def _grok(call: CliCall) -> CommandLine:
    argv = ("grok", "-p", _prompt_argument(call), "--output-format", "json")
    return CommandLine(argv=argv + option("-m", call.model) + option("--resume", call.session))


def _hermes(call: CliCall) -> CommandLine:
    argv = ("hermes", "-z", _prompt_argument(call), "--usage-file", str(call.scratch / HERMES_USAGE_FILE))
    provider = call.provider if call.model else None  # hermes refuses a provider without a model
    return CommandLine(argv=argv + option("--model", call.model) + option("--provider", provider))


def _omp(call: CliCall) -> CommandLine:
    tools = ",".join(OMP_TOOLS[tool] for tool in call.tools if tool in OMP_TOOLS)
    system = call.scratch / "system.md"
    argv = ["omp", "-p", "--mode", "json"]
    # The tools are named on every call, since a resumed session forgets them.
    argv += option("--tools", tools) or ["--no-tools"]
    argv += ["--append-system-prompt", str(system), "--session-dir", str(call.sessions)]
    argv += _model_options(call) + option("-r", call.session)
    return CommandLine(argv=tuple(argv), stdin=call.prompt, files={system: call.system})


def _openclaw(call: CliCall) -> CommandLine:
    argv = ("openclaw", "agent", "exec", "--json", "--message-file", "-", *_model_options(call))
    return CommandLine(argv=argv, stdin=_whole_prompt(call))


def _whole_prompt(call: CliCall) -> str:
    """For a CLI that takes no system prompt. A slash command counts only at the very start."""
    parts = (call.prompt, call.system) if call.prompt.startswith("/") else (call.system, call.prompt)
    return "\n\n".join(filter(None, parts))


def _prompt_argument(call: CliCall) -> str:
    """For a CLI that does not read stdin. The space keeps a leading dash from being read as an option."""
    prompt = _whole_prompt(call)
    return f" {prompt}" if prompt.startswith("-") else prompt


def _model_options(call: CliCall) -> tuple[str, ...]:
    effort = "xhigh" if call.effort == "max" else call.effort
    return option("--model", call.qualified_model) + option("--thinking", effort)


class PlainReader(OutputReader):
    """All that the CLI prints is its reply."""

    def __init__(self, call: CliCall) -> None:
        self.call = call
        self._lines: list[str] = []

    @property
    def printed(self) -> str:
        return "\n".join(self._lines).strip()

    def line(self, line: str) -> Signals:
        self._lines.append(line.rstrip("\r\n"))
        return ()

    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        if code or not self.printed:
            return CliReport(error=self.failure(code, stderr))
        return CliReport(text=self.printed)

    def failure(self, code: int, stderr: str, stated: Json = None) -> str:
        """The error that the CLI stated, or else the end of its output."""
        output = f"{self.printed}\n{stderr.strip()}".strip()
        return _text(stated) or output[-LONGEST_ERROR:] or f"it ended with code {code} and no reply"


class GrokReader(PlainReader):
    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        result = _last_object(self.printed)
        text, error = _text(result.get("text")), None
        if str(result.get("stopReason")).lower() == "cancelled":
            error = "it cancelled its turn, as it does when a tool needs an approval that its settings lack"
        elif code or not text:
            error = self.failure(code, stderr, result.get("message"))
        return CliReport(text=text or "", error=error, session=_text(result.get("sessionId")))


class HermesReader(PlainReader):
    """Hermes prints a failure as if it were a reply, and exits 0. Only its usage file tells them apart."""

    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        result = _last_object(files(self.call.scratch / HERMES_USAGE_FILE) or "")
        failed = code or not (result and self.printed) or result.get("failed")
        return CliReport(
            text="" if failed else self.printed,
            error=self.failure(code, stderr, result.get("failure")) if failed else None,
            session=_text(result.get("session_id")),
            model=_text(result.get("model")),
            usage=_usage(result, HERMES_COUNTS),
        )


class OpenClawReader(PlainReader):
    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        result = _last_object(self.printed)
        text, cost = _text(result.get("final")), result.get("costUsd")
        failed = code or not text or result.get("ok") is False
        return CliReport(
            text=text or "",
            error=self.failure(code, stderr, dig(result, "error", "message")) if failed else None,
            session=_text(result.get("sessionId")),
            model=_text(result.get("model")),
            usage=_usage(result.get("usage"), OPENCLAW_COUNTS),
            cost=cost if cost and isinstance(cost, int | float) else None,
        )


class DshReader(EventReader):
    def event(self, event: dict[str, Json]) -> Signals:
        match event["type"], event.get("phase"):
            case "session", _:
                return self.open_session(event["sessionId"])
            case "tool_call", _:
                return [tool_called(event["tool"], event.get("input"))]
            case "status", "step_end" if usage := _usage(event.get("usage"), DSH_COUNTS):
                self.count(usage)
            case "status", "turn_end":
                reason = event["reason"]
                if (kind := dig(reason, "kind") or reason) != "completed":
                    self.error = _text(dig(reason, "error", "message")) or f"its turn ended with {kind}"
            case "error", _:
                self.error = str(event["message"])
            case "final", _:
                self.text, self.finished = _text(event["text"]) or "", True
        return ()


def _last_object(text: str) -> dict[str, Json]:
    """The JSON object that ends the text, past any notices before it. Empty if there is none."""
    text = f"\n{text}"
    for start in (text.rfind("\n{"), text.find("\n{")):
        try:
            found = json.loads(text[start:]) if start >= 0 else None
        except (ValueError, RecursionError):
            continue
        if isinstance(found, dict):
            return found
    return {}


def _text(value: Json) -> str | None:
    return value if isinstance(value, str) and value else None


def _usage(counts: Json, names: tuple[str, ...]) -> Usage | None:
    found = (dig(counts, name) for name in names)
    uncached, output, read, written = (count if isinstance(count, int) else 0 for count in found)
    return usage_of(uncached, output, read, written) if uncached or output or read else None


RUNNERS = (
    Runner(  # its output does not name the conversation, so none can be resumed
        name="agy",
        program="agy",
        aliases=("antigravity-cli", "antigravity"),
        install="install Google's Antigravity CLI",
        command=_agy,
        reader=PlainReader,
        cannot_enforce=lambda tools: "foldrun knows no way to limit its tools",
        variables=("AGY_", "ANTIGRAVITY_", "GEMINI_", "GOOGLE_"),
    ),
    Runner(
        name="dsh",
        program="dsh",
        aliases=("deepseek",),
        install="pip install deepseek-harness-runtime-bin",
        command=_dsh,
        reader=lambda call: DshReader(),
        cannot_enforce=lambda tools: "its headless profile chooses its tools",
        variables=("DSH_", "DEEPSEEK_"),
        resumes=True,
        is_signed_in=has_key("DEEPSEEK_API_KEY"),
    ),
    Runner(
        name="fm",
        program="fm",
        install="use a version of macOS that comes with fm",
        command=_fm,
        reader=PlainReader,
        cannot_enforce=lambda tools: "it has no tools" if tools else None,
        version_arguments=("--help",),  # it is not known to take --version
        auth_arguments=("available", "--model", "system"),
        is_signed_in=lambda code, output, env: None if code is None else code == 0,
    ),
    Runner(
        name="grok",
        program="grok",
        install="install xAI's Grok Build",
        command=_grok,
        reader=GrokReader,
        cannot_enforce=lambda tools: "its own settings choose its tools",
        variables=("GROK_", "XAI_"),
        resumes=True,
        is_signed_in=has_key("XAI_API_KEY"),
    ),
    Runner(
        name="hermes",
        program="hermes",
        install="pip install hermes-agent",
        command=_hermes,
        reader=HermesReader,
        cannot_enforce=lambda tools: "its one-shot mode approves every call of its own tools",
        variables=("HERMES_", *KEY_VARIABLES),
    ),
    Runner(
        name="omp",
        program="omp",
        install="bun install -g @oh-my-pi/pi-coding-agent",
        command=_omp,
        reader=lambda call: PiReader(),
        cannot_enforce=lambda tools: "its list of tools is not known to cover its extensions and MCP servers",
        slash="/skill:{plugin}-{command}",
        variables=("OMP_", "PI_", *KEY_VARIABLES),
        takes_effort=True,
        resumes=True,
        reports_work=True,
        reports_cost=True,
    ),
    Runner(  # openclaw reports no cost when it knows no price, so a budget cannot rely on it
        name="openclaw",
        program="openclaw",
        install="npm install -g openclaw",
        command=_openclaw,
        reader=OpenClawReader,
        cannot_enforce=lambda tools: "its own settings choose its tools, which by default include a shell",
        variables=("OPENCLAW_", *KEY_VARIABLES),
        takes_effort=True,
    ),
)
