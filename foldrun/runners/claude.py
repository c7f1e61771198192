"""Claude Code, confined by its tool list, its permission rules and, for Bash, its own sandbox."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from foldrun.catalog.key_files import KEY_FILES, KEY_FOLDERS, KEY_PATHS
from foldrun.messages import Json
from foldrun.runners.base import WRITE_TOOLS, CliCall, CommandLine, GrantedServer, Runner
from foldrun.runners.output import (
    CloseStdin,
    EventReader,
    ModelReplied,
    Signals,
    WriteStdin,
    dig,
    tool_called,
    usage_of,
)

TOOLS = ("Read", "Glob", "Grep", "Write", "Edit", "Bash", "WebFetch", "WebSearch")
# Of the user's settings, those that say how to reach a model or which commands exist. None grants a tool.
KEPT_SETTINGS = (
    *("apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh", "env"),
    *("model", "effortLevel", "enabledPlugins", "extraKnownMarketplaces"),
)
KEY_NAMES = (
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_FOUNDRY_API_KEY"),
    *("CLAUDE_CODE_OAUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
)
CREDENTIAL_PATHS = ("~/.ssh", "~/.aws", "~/.gnupg", "~/.netrc", "~/.claude/.credentials.json", "~/.codex")
# Its shell may read these in the home folder, besides toolchains and the granted folders.
HOME_SETTINGS = ("~/.gitconfig", "~/.config/git/config", "~/.config/git/ignore", "~/.claude/shell-snapshots")
COUNTS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
SLASH_COMMAND = re.compile(r"/[\w.-]+:[\w.-]+(\s|$)")


def command(call: CliCall) -> CommandLine:
    system, settings, servers = (call.scratch / name for name in ("system.md", "settings.json", "mcp.json"))
    argv = ["claude", "-p", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json"]
    argv += ["--replay-user-messages", "--tools", ",".join(tool for tool in TOOLS if tool in call.tools)]
    argv += ["--permission-mode", "dontAsk", "--setting-sources", "", "--settings", str(settings)]
    argv += ["--strict-mcp-config", "--mcp-config", str(servers)]
    # Snapshots are turned off, or a forked session would keep the system prompt of the agent that began it.
    argv += ["--append-system-prompt-file", str(system), "--system-prompt-snapshot", "off"]
    argv += [f"--model={call.model}"] if call.model else []
    argv += [f"--effort={call.effort}"] if call.effort else []
    if call.session:
        argv.append(f"--resume={call.session}")
        if call.fork:
            argv.append("--fork-session")
    if call.fork or not call.session:
        argv += ["--session-id", call.new_session]
    return CommandLine(
        argv=tuple(argv),
        stdin=_first_message(call.prompt),
        env={"CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1", "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"},
        files={
            system: call.system,
            settings: json.dumps(_settings(call)),
            servers: json.dumps({"mcpServers": {server.name: _server(server) for server in call.servers}}),
        },
        interactive=True,
    )


def _first_message(prompt: str) -> str:
    """Claude Code would attach any file that a prompt names as @path, even for an agent with no tools."""
    if SLASH_COMMAND.match(prompt):
        return _message(re.sub(r"(?<![\w\\])@", r"\\@", prompt))
    return _message(prompt, client_composed=True)


def _message(text: str, **more: Json) -> str:
    return json.dumps({"type": "user", "message": {"role": "user", "content": text}, **more}) + "\n"


def _server(server: GrantedServer) -> dict[str, Json]:
    if server.url:
        return {"type": "http", "url": server.url, "headers": server.headers, "alwaysLoad": True}
    # The API key variables are set to empty, or the server would inherit them from Claude Code.
    env = dict.fromkeys(KEY_NAMES, "") | server.env
    return {"command": server.command[0], "args": server.command[1:], "env": env, "alwaysLoad": True}


def _settings(call: CliCall) -> dict[str, Json]:
    try:
        kept = {name: value for name, value in json.loads(call.settings).items() if name in KEPT_SETTINGS}
    except (ValueError, AttributeError):  # Claude Code ignores a broken file too
        kept = {}
    settings = kept | {"disableAllHooks": True, "permissions": _permissions(call)}
    return settings | {"sandbox": _sandbox(call)} if "Bash" in call.tools else settings


def _permissions(call: CliCall) -> dict[str, list[str]]:
    """A Read rule also holds for Glob and Grep, and an Edit rule for Write."""
    granted = call.granted_folders
    allow: list[str] = [tool for tool in ("Bash", "WebFetch", "WebSearch") if tool in call.tools]
    allow += [f"Read({_pattern(folder)}/**)" for folder in granted]
    if WRITE_TOOLS & {*call.tools}:
        allow += [f"Edit({_pattern(folder)}/**)" for folder in call.writable]
        if any(map(call.cwd.is_relative_to, call.hidden)):
            # `cwd` holds only links. A path through one must be allowed both as written and as resolved.
            allow.append(f"Edit({_pattern(call.cwd)}/*/**)")
    hidden = [_pattern(path) for top in call.hidden for path in _all_but(top, granted, call)]
    keys = (*KEY_FILES, *KEY_PATHS, *KEY_FOLDERS)
    hidden += [f"{_pattern(folder)}/**/{name}" for folder in granted for name in keys]
    # Every run's scratch/ folder holds secrets. This pattern hides them all, even for runs that start after
    # the hidden paths above were listed.
    hidden.append(f"{_pattern(call.scratch.parent.parent.parent)}/*/{call.scratch.parent.name}")
    deny = [f"{tool}({pattern})" for pattern in hidden for tool in ("Read", "Edit")]
    deny += [f"Edit({_pattern(path)})" for top in call.locked for path in _all_but(top, call.writable, call)]
    for server in call.servers:
        prefix = "mcp__" + re.sub(r"[^\w-]", "_", server.name)
        allow += [f"{prefix}__{tool}" for tool in server.only] or [prefix]
        deny += [f"{prefix}__{tool}" for tool in server.denied]
    return {"allow": allow, "deny": deny}


def _all_but(path: Path, spared: Sequence[Path], call: CliCall) -> Iterator[Path]:
    """All of `path` but the spared folders in it, since nothing can be allowed inside what is denied."""
    if not any(folder.is_relative_to(path) for folder in spared):
        yield path
    elif path not in spared:
        for entry in call.entries(path):
            yield from _all_but(entry, spared, call)


def _pattern(path: Path) -> str:
    """Rules are gitignore patterns, in which two slashes begin an absolute path."""
    return "/" + re.sub(r"([\\*?\[\]])", r"\\\1", path.as_posix())


def _sandbox(call: CliCall) -> dict[str, Json]:
    return {
        "enabled": True,
        "failIfUnavailable": not call.trusted,
        "allowUnsandboxedCommands": False,
        "filesystem": {
            "allowWrite": [str(folder) for folder in call.writable],
            "denyRead": ["~", *CREDENTIAL_PATHS, *map(str, call.hidden)],
            "allowRead": [*HOME_SETTINGS, *map(str, (*call.toolchains, *call.granted_folders))],
        },
        "network": {"allowedDomains": ["*"] if call.network else []},
        "credentials": {"envVars": [{"name": name, "mode": "deny"} for name in KEY_NAMES]},
    }


class ClaudeReader(EventReader):
    def __init__(self, call: CliCall) -> None:
        self._id_prefix = call.new_session
        self._steered = 0
        self._unechoed: set[str] = set()  # ids of steering messages that Claude Code has not yet echoed back
        self._last_reply: str | None = None

    def event(self, event: dict[str, Json]) -> Signals:
        match event["type"]:
            case "system" if event.get("subtype") == "init":
                opened, self.model = self.open_session(event["session_id"]), event.get("model")
                if failed := [each["name"] for each in event["mcp_servers"] if each["status"] == "failed"]:
                    self.error = f"it could not connect to the MCP server {failed[0]}"
                    return [CloseStdin()]
                return opened
            case "user":
                self._unechoed.discard(event.get("uuid", ""))
            case "assistant":
                return self._on_reply(event["message"])
            case "result":
                return self._on_result(event)
        return ()

    def _on_reply(self, message: dict[str, Json]) -> Signals:
        if message.get("model") not in (None, "<synthetic>"):
            self.model = message["model"]
        uses = (block for block in message["content"] if block["type"] == "tool_use")
        calls = [tool_called(use["name"], use.get("input")) for use in uses]
        if not calls or message.get("id") == self._last_reply:  # each block of a reply is its own event
            return calls
        self._last_reply = message.get("id")
        return [*calls, ModelReplied()]

    def _on_result(self, result: dict[str, Json]) -> Signals:
        # Only the usage since the last result is counted: the other totals include the earlier calls of a
        # resumed or forked session.
        for used in (result.get("model_usage_since_last_result") or {}).values():
            self.count(usage_of(*(used[name] for name in COUNTS)), used.get("costUSD"))
        if result.get("is_error"):
            self.error = result.get("result") or "; ".join(result.get("errors", ())) or result["subtype"]
            return [CloseStdin()]
        self.text = result.get("result") or ""
        self.finished = not self._unechoed  # a steering message that came too late starts another reply
        return [CloseStdin()] if self.finished else ()

    @property
    def _next_id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._id_prefix}/{self._steered}"))

    def steer(self, text: str) -> WriteStdin | None:
        if self.session is None or self.finished or self.error:
            return None
        return WriteStdin(_message(text, uuid=self._next_id, client_composed=True))

    def steered(self) -> None:
        self._unechoed.add(self._next_id)
        self._steered += 1


def is_signed_in(code: int | None, output: str, env: Mapping[str, str]) -> bool | None:
    try:
        answer = dig(json.loads(output), "loggedIn")
    except ValueError:
        return None
    return answer if isinstance(answer, bool) else None


RUNNER = Runner(
    name="claude",
    program="claude",
    aliases=("claude-code",),
    tried_on="2.1.358",
    install="npm install -g @anthropic-ai/claude-code",
    command=command,
    reader=ClaudeReader,
    cannot_enforce=lambda tools: None,
    tiers={"fast": "haiku", "default": "sonnet", "max": "opus"},
    slash="/{plugin}:{command}",
    variables=("ANTHROPIC_", "CLAUDE_", "AWS_", "CLOUD_ML_REGION", "VERTEX_REGION_", "GOOGLE_APPLICATION_"),
    settings_file=lambda env: Path(env.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json"),
    takes_effort=True,
    takes_servers=True,
    hides_templates=True,
    resumes=True,
    forks=True,
    steers=True,
    reports_work=True,
    reports_cost=True,
    auth_arguments=("auth", "status"),
    is_signed_in=is_signed_in,
)
