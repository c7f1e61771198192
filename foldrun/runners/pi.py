"""pi, driven in its rpc mode so that it can be steered."""

import json
import re
from pathlib import Path

from foldrun.catalog.key_files import KEY_FILES, KEY_FOLDERS, KEY_PATHS, TEMPLATES
from foldrun.messages import Json
from foldrun.runners.base import (
    PROVIDER_VARIABLES,
    CliCall,
    CommandLine,
    GrantedServer,
    Runner,
    option,
    unenforceable,
)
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

TOOLS = {"Read": "read", "Glob": "find", "Grep": "grep", "Write": "write", "Edit": "edit", "Bash": "bash"}
QUESTIONS = ("select", "confirm", "input", "editor")

# pi has no flag for MCP servers, and its file tools can reach every path. This extension adds the servers and
# limits the paths.
EXTENSION = r"""
import { existsSync, lstatSync, realpathSync } from "node:fs";
import { basename, dirname, join, resolve, sep } from "node:path";

const NEEDS = { read: 1, find: 1, grep: 1, write: 2, edit: 2 };
const real = (path) =>
  lstatSync(path, { throwIfNoEntry: false }) ? realpathSync(path) : join(real(dirname(path)), basename(path));

function access(path) {
  const under = (fold) =>
    GIVEN.rules.findLast(([folder]) => fold(path + sep).startsWith(fold(join(folder, sep))))?.[1] ?? 0;
  const isNamed = (pattern, name) => new RegExp(pattern, "i").test(name);
  const isSecret =
    (isNamed(GIVEN.keyFiles, basename(path)) && !isNamed(GIVEN.templates, basename(path))) ||
    isNamed(GIVEN.keyPaths, path.split(sep).slice(-2).join("/")) ||
    path.split(sep).some((name) => isNamed(GIVEN.keyFolders, name));
  const steersGit = /[\\/]\.git([\\/]|$)/i.test(path);
  return Math.min(under(String), under((text) => text.toLowerCase()), isSecret ? 0 : steersGit ? 1 : 2);
}

export default function (pi) {
  for (const [name, config] of Object.entries(GIVEN.servers)) pi.registerMcpServer(name, config);
  pi.on("tool_call", ({ toolName, input }, { cwd }) => {
    if (!NEEDS[toolName]) return;
    const path = real(resolve(cwd, input.path || "."));
    if (access(path) < NEEDS[toolName])
      return { block: true, reason: `${input.path} is outside what you may ${toolName}` };
    input.path = path; // so that pi opens the very path that was checked
  });
  // A search of a folder passes through the hidden files in it. Each line of a result starts with its file.
  pi.on("tool_result", ({ toolName, input, content }) => {
    if (toolName !== "grep") return;
    const isHidden = (file) => existsSync(file) && !access(real(file));
    const names = (line) => [...line.matchAll(/[:-]\d+[:-] /g)].map(({ index }) => line.slice(0, index));
    const isShown = (line) => !names(line).some((name) => isHidden(join(input.path, name)));
    const text = content.flatMap((part) => part.text.split("\n")).filter(isShown).join("\n");
    return { content: [{ type: "text", text: text || "No matches found" }] };
  });
}
"""


def command(call: CliCall) -> CommandLine:
    system, extension = call.scratch / "system.md", call.scratch / "foldrun.js"
    tools = [TOOLS[tool] for tool in call.tools if tool in TOOLS]
    tools += [f"mcp__{re.sub(r'[^A-Za-z0-9]', '_', server.name)}__*" for server in call.servers]
    # The workspace's AGENTS.md is in the system prompt already, less the settings at its top.
    argv = ["pi", "--mode", "rpc", "--no-approve", "--no-context-files"]
    argv += ["--append-system-prompt", str(system), "--extension", str(extension)]
    argv += option("--tools", ",".join(tools)) or ["--no-tools"]
    argv += [] if call.servers else ["--no-mcp"]
    if call.model:
        argv += ["--model", call.model, *option("--provider", call.provider)]
    argv += option("--thinking", call.effort)
    # A session is always resumed by forking it. Otherwise pi would go back to the folder where the session
    # began, or start an empty session.
    argv += ["--session-id", call.new_session, *option("--fork", call.session)]
    argv += ["--session-dir", str(call.sessions)] if call.own_session else []
    return CommandLine(
        argv=tuple(argv),
        stdin=_request("get_state") + _request("prompt", message=call.prompt),
        files={system: call.system, extension: _extension(call)},
        interactive=True,
    )


def _request(kind: str, **fields: Json) -> str:
    return json.dumps({"type": kind, **fields}) + "\n"


def _extension(call: CliCall) -> str:
    # As in the extension, 0 is no access, 1 is reading and 2 is writing.
    ranked = ((1, (call.cwd, *call.readable)), (2, call.writable), (1, call.locked), (0, call.hidden))
    rules = [(str(path), access) for access, paths in ranked for path in paths]
    rules.sort(key=lambda rule: len(rule[0]))  # the extension applies the last rule that matches
    given: dict[str, Json] = {
        "rules": rules,
        "servers": {server.name: _server(server) for server in call.servers},
    }
    lists = {"keyFiles": KEY_FILES, "keyPaths": KEY_PATHS, "keyFolders": KEY_FOLDERS, "templates": TEMPLATES}
    for key, globs in lists.items():
        given[key] = "|".join("^" + glob.replace(".", r"\.").replace("*", ".*") + "$" for glob in globs)
    return f"const GIVEN = {json.dumps(given)};{EXTENSION}"


def _server(server: GrantedServer) -> dict[str, Json]:
    shown = dict.fromkeys(server.only, "direct") | dict.fromkeys(server.denied, "hidden")
    exposure = {"exposure": "hidden" if server.only else "direct", "toolExposure": shown}
    if server.url:
        return {"url": server.url, "headers": _literal(server.headers), **exposure}
    return {"command": server.command[0], "args": server.command[1:], "env": _literal(server.env), **exposure}


def _literal(values: dict[str, str]) -> dict[str, str]:
    """pi expands `$NAME`, and runs a value that starts with `!`."""
    return {name: re.sub(r"[$!]", r"$\g<0>", value) for name, value in values.items()}


class PiReader(EventReader):
    """Reads the events that pi prints in both its json and its rpc mode."""

    def event(self, event: dict[str, Json]) -> Signals:
        match event["type"]:
            case "session":
                return self.open_session(event["id"])
            case "tool_execution_start":
                return [tool_called(event["toolName"], event.get("args"))]
            case "message_end" if dig(event, "message", "role") == "assistant":
                return self._on_reply(event["message"])
            case "compaction_end":
                self._on_usage(dig(event, "result", "usage"))
        return ()

    def _on_usage(self, usage: Json) -> None:
        if usage:
            counts = usage["input"], usage["output"], usage.get("cacheRead", 0), usage.get("cacheWrite", 0)
            self.count(usage_of(*counts), dig(usage, "cost", "total"))

    def _on_reply(self, message: dict[str, Json]) -> Signals:
        self._on_usage(message.get("usage"))
        self.model = message.get("model")
        stop, blocks = message.get("stopReason"), message["content"]
        self.text = "".join(block["text"] for block in blocks if block["type"] == "text")
        # pi retries failed requests itself, so a good reply clears the error of an earlier one.
        self.error = str(message.get("errorMessage") or stop) if stop in ("error", "aborted") else None
        self.finished = not any(block["type"] == "toolCall" for block in blocks)
        return () if self.finished else [ModelReplied()]


class RpcReader(PiReader):
    """In rpc mode pi answers each request, and stays until its stdin is closed."""

    def __init__(self, call: CliCall) -> None:
        self._sessions_folder = call.sessions
        self._session_name: str | None = None
        self._is_working = False
        self._unanswered = 0  # steering messages that pi has not yet acknowledged

    def event(self, event: dict[str, Json]) -> Signals:
        match event["type"]:
            case "response":
                return self._on_response(event)
            case "agent_start":
                self._is_working = True
            case "agent_settled":
                self._is_working = False
                return self._close_if_idle()
            case "extension_ui_request" if event.get("method") in QUESTIONS:  # nobody is there to answer
                return [WriteStdin(_request("extension_ui_response", id=event["id"], cancelled=True))]
        signals = super().event(event)
        # pi saves a session only after its first reply, so it is not reported as resumable before then.
        if self.model and self._session_name and not self.session:
            return [*self.open_session(self._session_name), *signals]
        return signals

    def _on_response(self, event: dict[str, Json]) -> Signals:
        if not event.get("success"):
            self.error = str(event.get("error"))
            return [CloseStdin()]
        if event["command"] == "get_state":
            file = event["data"]["sessionFile"]
            # A fork of the user's own session is saved among the user's sessions, where pi finds it only by
            # its path and not by its id.
            is_own = Path(file).parent == self._sessions_folder
            self._session_name = event["data"]["sessionId"] if is_own else file
            return ()
        if event.get("id") == "steer":
            self._unanswered -= 1
        disposition = dig(event, "data", "disposition")
        if disposition == "started":
            self._is_working = True
        elif disposition == "handled" and not self._is_working:  # pi dealt with it and asked no model
            self.finished = True
        return self._close_if_idle()

    def _close_if_idle(self) -> Signals:
        return () if self._is_working or self._unanswered else [CloseStdin()]

    def steer(self, text: str) -> WriteStdin | None:
        # This is a `prompt` request and not a `steer` request, which would be lost if pi had just finished. A
        # `prompt` starts pi again.
        request = _request("prompt", id="steer", message=text, streamingBehavior="steer")
        return WriteStdin(request) if self._is_working else None

    def steered(self) -> None:
        self._unanswered += 1


RUNNER = Runner(
    name="pi",
    program="pi",
    tried_on="1.11.0",
    install="npm install -g @earendil-works/pi-coding-agent",
    command=command,
    reader=RpcReader,
    cannot_enforce=lambda tools: unenforceable(tools, TOOLS),
    slash="/skill:{plugin}-{command}",
    variables=("PI_", *PROVIDER_VARIABLES),
    takes_effort=True,
    takes_servers=True,
    resumes=True,
    forks=True,
    steers=True,
    reports_work=True,
    reports_cost=True,
    # Lists the models that it has a key for. `auth check` would need to be told the provider.
    auth_arguments=("--offline", "--list-models"),
    is_signed_in=lambda code, output, env: None if code != 0 else "No models available" not in output,
)
