"""opencode, run as an agent that a settings file defines for one call."""

import json
import re
from collections.abc import Mapping, Sequence

from foldrun.catalog.key_files import KEY_FILES, KEY_FOLDERS, KEY_PATHS
from foldrun.messages import Json
from foldrun.runners.base import (
    PROVIDER_VARIABLES,
    READ_TOOLS,
    WRITE_TOOLS,
    CliCall,
    CommandLine,
    GrantedServer,
    Runner,
    option,
    unenforceable,
)
from foldrun.runners.output import (
    CliReport,
    EventReader,
    ModelReplied,
    ReadFile,
    Signals,
    dig,
    tool_called,
    usage_of,
)

AGENT = "foldrun"
HOSTED = "opencode"  # a provider that needs no key, so it is switched off unless the model names it
PERMISSIONS = {
    "Read": "read",
    "Glob": "glob",
    "Grep": "grep",
    "Write": "edit",
    "Edit": "edit",
    "Bash": "bash",
    "WebFetch": "webfetch",
}


def command(call: CliCall) -> CommandLine:
    settings, model = call.scratch / "opencode.json", call.qualified_model
    argv = ["opencode", "run", "--format", "json", "--pure", "--dir", str(call.cwd), "--agent", AGENT]
    argv += ["--print-logs", "--log-level", "ERROR"]  # some causes are only logged
    argv += ["--title", AGENT]  # without a title, opencode makes a paid model call to write one
    argv += [f"--model={model}"] if model else []
    argv += option("--variant", call.effort)
    argv += [f"--session={call.session}"] if call.session else []
    # opencode fills in {env:NAME} and {file:PATH} before it parses the file, so an escape keeps them as text.
    text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(_settings(call)))
    return CommandLine(
        argv=tuple(argv),
        stdin=call.prompt,
        env={"OPENCODE_CONFIG": str(settings), "OPENCODE_DISABLE_PROJECT_CONFIG": "1"},
        files={settings: text},
    )


def _settings(call: CliCall) -> dict[str, Json]:
    is_hosted = (call.qualified_model or "").startswith(f"{HOSTED}/")
    return {
        "agent": {AGENT: {"mode": "primary", "prompt": call.system, "permission": _permissions(call)}},
        "mcp": {server.name: _server(server) for server in call.servers},
        "provider": {} if is_hosted else {HOSTED: {"whitelist": []}},
        "share": "disabled",
        "autoupdate": False,
        "snapshot": False,
        # Formatters and language servers start programs, which an agent may do only through Bash.
        "formatter": False,
        "lsp": False,
    }


def _permissions(call: CliCall) -> dict[str, Json]:
    """The last rule that matches wins."""
    rules: dict[str, Json] = {"*": "deny"}
    for server in call.servers:
        rules |= {_tool_name(server, tool): "allow" for tool in server.only or ("*",)}
        rules |= {_tool_name(server, tool): "deny" for tool in server.denied}
    rules |= {PERMISSIONS[tool]: "allow" for tool in call.tools if tool in PERMISSIONS}
    if "read" in rules:
        rules["read"] = {"*": "allow", **{f"*{name}": "deny" for name in (*KEY_FILES, *KEY_PATHS)}}
        rules["read"] |= {f"*{folder}/*": "deny" for folder in KEY_FOLDERS}
    folders = {f"{folder}/*": "allow" for folder in call.granted_folders}
    return rules | {"external_directory": {"*": "deny", **folders}}


def _tool_name(server: GrantedServer, tool: str) -> str:
    return re.sub(r"[^A-Za-z0-9_*-]", "_", f"{server.name}_{tool}")


def _server(server: GrantedServer) -> dict[str, Json]:
    if server.url:
        return {"type": "remote", "url": server.url, "headers": server.headers, "enabled": True}
    return {"type": "local", "command": server.command, "environment": server.env, "enabled": True}


def cannot_enforce(tools: Sequence[str]) -> str | None:
    if why := unenforceable(tools, PERMISSIONS):
        return why
    if WRITE_TOOLS & {*tools}:
        return "one permission covers its writes and edits, in every folder that it can read"
    if READ_TOOLS & {*tools}:
        return "its file tools reach .foldrun/, and its search reaches .env"
    return None


def is_signed_in(code: int | None, output: str, env: Mapping[str, str]) -> bool | None:
    # opencode does not list an API key that is in its settings file, so an empty list does not prove that it
    # is signed out.
    return True if code == 0 and re.search(r"\b[1-9]\d* (credential|environment variable)", output) else None


class OpencodeReader(EventReader):
    _log_reference: str | None = None  # a reference by which the cause of `error` is found in stderr

    def event(self, event: dict[str, Json]) -> Signals:
        part = event.get("part") or {}
        match event["type"]:
            case "step_start":
                self.text, self.finished = "", False
                return () if self.session else self.open_session(event["sessionID"])
            case "text":
                self.text += part["text"]
            case "tool_use":  # printed once the tool call has ended
                return [tool_called(part["tool"], dig(part, "state", "input"))]
            case "step_finish":
                tokens, cache = part["tokens"], part["tokens"]["cache"]
                output = tokens["output"] + tokens["reasoning"]
                self.count(usage_of(tokens["input"], output, cache["read"], cache["write"]), part.get("cost"))
                self.finished = part.get("reason") != "tool-calls"
                return () if self.finished else [ModelReplied()]
            case "error" if not self.error:  # the first says why; a second only says that the request failed
                self.error = str(dig(event, "error", "data", "message") or json.dumps(event.get("error")))
                self._log_reference = dig(event, "error", "data", "ref")
        return ()

    def report(self, code: int, stderr: str, files: ReadFile) -> CliReport:
        logged = rf'ref={re.escape(str(self._log_reference))} error="((?:[^"\\]|\\.)+)"'
        if cause := re.search(logged, stderr):
            self.error = cause[1]
        return super().report(code, stderr, files)


RUNNER = Runner(
    name="opencode",
    program="opencode",
    tried_on="1.19.5",
    install="npm install -g opencode-ai",
    command=command,
    reader=lambda call: OpencodeReader(),
    cannot_enforce=cannot_enforce,
    variables=("OPENCODE_", *PROVIDER_VARIABLES),
    takes_effort=True,
    takes_servers=True,
    resumes=True,  # but not `forks`: a forked opencode session ignores --dir, and never exits
    reports_work=True,
    reports_cost=True,
    auth_arguments=("providers", "list"),
    is_signed_in=is_signed_in,
)
