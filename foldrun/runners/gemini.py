"""Gemini CLI. Only the settings of the user or the machine can give it an effort or MCP servers."""

import json
from collections.abc import Sequence

from foldrun.messages import Json, Usage
from foldrun.runners.base import READ_TOOLS, WRITE_TOOLS, CliCall, CommandLine, Runner, has_key, unenforceable
from foldrun.runners.output import EventReader, ModelReplied, Signals, dig, tool_called

TOOLS = {
    "Read": "read_file",
    "Glob": "glob",
    "Grep": "grep_search",
    "Write": "write_file",
    "Edit": "replace",
    "Bash": "run_shell_command",
    "WebFetch": "web_fetch",
    "WebSearch": "google_web_search",
}
WEB = {"WebFetch", "WebSearch"}
# These priorities outrank whatever the user's settings allow.
DENY_ALL = '[[rule]]\ntoolName = "*"\ndecision = "deny"\npriority = 998\n'
ALLOW = '[[rule]]\ntoolName = {}\ndecision = "allow"\npriority = 999\n'
ESCAPED_AT = "In the messages that you receive, \\@ stands for a plain @."
WHOLE_SHELL = "allowRedirection = true\nallowCommandSubstitution = true\n"


def command(call: CliCall) -> CommandLine:
    system, policy = call.scratch / "system.md", call.scratch / "policy.toml"
    # --skip-trust approves no tool. Without it, gemini refuses to run in a folder that it has not seen.
    argv = ["gemini", "--output-format", "stream-json", "--skip-trust", "--approval-mode", "default"]
    argv += ["--policy", str(policy), "--allowed-mcp-server-names", "foldrun-none"]
    argv += [f"--model={call.model}"] if call.model else []
    argv += [f"--resume={call.session}"] if call.session else ["--session-id", call.new_session]
    if any(tool not in WEB for tool in call.tools):
        for folder in call.granted_folders:
            argv += ["--include-directories", str(folder)]
    prompt, instructions = call.prompt, call.system
    # Gemini attaches the file at each @path in a prompt, whatever the policy says. So @ is escaped for an
    # agent that may not read files.
    if "@" in prompt and "Read" not in call.tools:
        prompt, instructions = prompt.replace("@", "\\@"), f"{instructions}\n\n{ESCAPED_AT}"
    return CommandLine(
        argv=tuple(argv),
        stdin=prompt,
        env={"GEMINI_SYSTEM_MD": str(system)},
        files={system: instructions, policy: _policy(call.tools)},
    )


def _policy(tools: Sequence[str]) -> str:
    rules = [DENY_ALL]
    for tool in tools:
        if tool in TOOLS:
            rule = ALLOW.format(json.dumps(TOOLS[tool]))
            rules.append(rule + WHOLE_SHELL if tool == "Bash" else rule)
    return "\n".join(rules)


def cannot_enforce(tools: Sequence[str]) -> str | None:
    if why := unenforceable(tools, TOOLS):
        return why
    if WRITE_TOOLS & {*tools}:
        return "it can write to every folder that it can read"
    return "its file tools reach .foldrun/" if READ_TOOLS & {*tools} else None


class GeminiReader(EventReader):
    _is_new_reply = True
    _last_error: str | None = None

    def event(self, event: dict[str, Json]) -> Signals:
        match event["type"]:
            case "init":
                self.model = event.get("model")
                return self.open_session(event["session_id"])
            case "message" if event["role"] == "assistant":
                self.text += event["content"]
            case "tool_use":
                replied = [ModelReplied()] if self._is_new_reply else []
                self._is_new_reply = False
                return [*replied, tool_called(event["tool_name"], event.get("parameters"))]
            case "tool_result":
                self.text, self._is_new_reply = "", True
            case "error":
                self._last_error = event.get("message")
            case "result":
                self._on_result(event)
        return ()

    def _on_result(self, event: dict[str, Json]) -> None:
        self.finished = True
        if event.get("status") != "success":
            self.error = str(dig(event, "error", "message") or self._last_error or event.get("status"))
        if stats := event.get("stats"):
            # Gemini's count of output leaves out thinking, which is billed as output.
            output = max(stats["output_tokens"], stats["total_tokens"] - stats["input_tokens"])
            self.count(Usage(stats["input_tokens"], output, stats["cached"]))
            models = stats.get("models") or {}
            self.model = max(models, key=lambda name: models[name]["total_tokens"], default=self.model)


RUNNER = Runner(
    name="gemini",
    program="gemini",
    deprecated="Gemini CLI is being replaced by Antigravity CLI; use `runner: agy`",
    tried_on="0.72.0",
    install="npm install -g @google/gemini-cli",
    command=command,
    reader=lambda call: GeminiReader(),
    cannot_enforce=cannot_enforce,
    tiers={"fast": "flash", "max": "pro"},
    slash="/{plugin}:{command}",
    variables=("GEMINI_", "GOOGLE_"),
    resumes=True,
    reports_work=True,
    is_signed_in=has_key("GEMINI_API_KEY", "GOOGLE_API_KEY"),
)
