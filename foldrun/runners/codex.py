"""Codex, confined by its own sandbox. It has no file tools, so `read` grants a shell that cannot write."""

import json
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from foldrun.catalog.key_files import KEY_FILES, KEY_FOLDERS, KEY_PATHS
from foldrun.diagnostics import UserError
from foldrun.messages import Json, Usage
from foldrun.runners.base import READ_TOOLS, WRITE_TOOLS, CliCall, CommandLine, GrantedServer, Runner
from foldrun.runners.output import CloseStdin, EventReader, ModelReplied, Signals, dig, tool_called

# Of the user's settings, those that say how to reach a model. None grants a tool.
KEPT_SETTINGS = (
    *("model", "model_provider", "model_reasoning_effort", "model_context_window", "model_catalog_json"),
    *("openai_base_url", "chatgpt_base_url", "cli_auth_credentials_store", "analytics"),
)
# Each of these is on by default, and adds tools or runs programs outside the sandbox.
UNGRANTED_FEATURES = (
    *("apps", "plugins", "hooks", "goals", "memories", "multi_agent", "tool_suggest", "sleep_tool"),
    *("image_generation", "view_image", "browser_use", "computer_use", "shell_snapshot"),
    "skill_mcp_dependency_install",
)
TOOLS = {"command_execution": "Bash", "file_change": "Edit", "web_search": "WebSearch"}
COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
ENV_FILE_DEPTH = 8  # on Linux, Codex searches this deep for the files that a pattern denies


def cannot_enforce(tools: Sequence[str]) -> str | None:
    granted = set(tools)
    if "WebFetch" in granted and "WebSearch" not in granted:
        return "it fetches pages only through its web search, so grant `web`"
    if "Bash" in granted:
        return None
    if granted & WRITE_TOOLS:
        return "it reads files through its shell, which could then write too, so grant `bash` as well"
    if granted & READ_TOOLS and not granted >= READ_TOOLS:
        return "it reads files through its shell, so grant all of `read`"
    return None


def command(call: CliCall) -> CommandLine:
    env: dict[str, str] = {}
    # The system prompt goes in a file. Unlike the developer_instructions setting, a file is read again by a
    # forked session, and does not show in the command line.
    files = {call.scratch / "system.md": call.system}
    settings = _kept_settings(call, env) | _grants(call)
    settings["model_instructions_file"] = str(call.scratch / "system.md")
    settings["mcp_servers"] = {server.name: _server(server, call, env, files) for server in call.servers}
    if call.effort:
        settings["model_reasoning_effort"] = call.effort
    argv = ["codex", "exec", "--json", "--skip-git-repo-check", "--ignore-user-config", "--ignore-rules"]
    argv += [f"--model={call.model}"] if call.model else []
    argv += [word for name, value in settings.items() for word in ("-c", f"{name}={_toml(value)}")]
    argv += ["fork" if call.fork else "resume", "--", call.session] if call.session else []
    return CommandLine(argv=(*argv, "-"), stdin=call.prompt, env=env, files=files)


def _toml(value: Json) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(name)}={_toml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def _variable_for(secret: str, env: dict[str, str]) -> str:
    name = f"FOLDRUN_KEY_{len(env)}"
    env[name] = secret
    return name


def _kept_settings(call: CliCall, env: dict[str, str]) -> dict[str, Json]:
    try:
        user = tomllib.loads(call.settings)
    except tomllib.TOMLDecodeError as error:
        # Ignoring the file could send the prompt to a provider other than the one that it names.
        raise UserError(f"codex's config.toml cannot be read: {error}", "correct that file") from None
    kept = {name: user[name] for name in KEPT_SETTINGS if name in user}
    name = kept.get("model_provider", "")
    if provider := dig(user, "model_providers", name):
        if token := provider.pop("experimental_bearer_token", None):
            provider["env_key"] = _variable_for(token, env)
        for header, value in provider.pop("http_headers", {}).items():
            provider.setdefault("env_http_headers", {})[header] = _variable_for(value, env)
        kept["model_providers"] = {name: provider}
    return kept


def _grants(call: CliCall) -> dict[str, Json]:
    granted = set(call.tools)
    has_shell = bool(granted & {"Bash", *READ_TOOLS, *WRITE_TOOLS})
    profile = {
        "filesystem": _folders(call) if has_shell else {":minimal": "read"},
        "network": {"enabled": call.network and "Bash" in granted},
    }
    return {
        "approval_policy": "never",
        "default_permissions": "foldrun",
        "permissions.foldrun": profile,
        "features": dict.fromkeys(UNGRANTED_FEATURES, False) | {"shell_tool": has_shell},
        "agents.enabled": False,
        "web_search": _web_search(granted),
        "shell_environment_policy.inherit": "core",  # so that no command sees a key
        "allow_login_shell": False,
        "project_doc_max_bytes": 0,  # the system prompt already has the workspace's AGENTS.md
        "check_for_update_on_startup": False,
    }


def _web_search(granted: set[str]) -> str:
    if "WebFetch" in granted:
        return "live"
    return "cached" if "WebSearch" in granted else "disabled"


def _folders(call: CliCall) -> dict[str, Json]:
    """The sandbox's access for each path.

    Inside a denied folder, Codex can open another for writing but not for reading alone. So a hidden folder
    that holds a granted one is not denied but left unnamed, where no writable folder encloses it.
    """
    writable = call.writable if {"Bash", *WRITE_TOOLS} & set(call.tools) else ()
    if writable and any(map(call.cwd.is_relative_to, call.hidden)):
        # `cwd` holds only symlinks, but Codex checks a patch's path as written as well as resolved, so `cwd`
        # must be writable too.
        writable += (call.cwd,)
    granted = call.granted_folders
    rules = dict.fromkeys((*call.toolchains, *granted, *call.locked), "read")
    rules |= dict.fromkeys(writable, "write")
    for hidden in call.hidden:
        inside = [folder for folder in granted if folder.is_relative_to(hidden)]
        enclosing = [folder for folder in rules if hidden.is_relative_to(folder)]
        if not inside or any(rules[outer] == "write" for outer in enclosing):
            rules |= {hidden: "deny"} | dict.fromkeys(inside, "write")
            continue
        # Replace each enclosing folder's rule with rules for everything in it except the hidden path.
        for outer in enclosing:
            del rules[outer]
            for parent in (parent for parent in hidden.parents if parent.is_relative_to(outer)):
                beside = (entry for entry in call.entries(parent) if not hidden.is_relative_to(entry))
                rules = dict.fromkeys(beside, "read") | rules
    tops = [folder for folder in granted if not any(parent in granted for parent in folder.parents)]
    keys = (*KEY_FILES, *KEY_PATHS, *(f"{folder}/*" for folder in KEY_FOLDERS))
    return {
        ":minimal": "read",
        **{str(path): access for path, access in rules.items()},
        **{f"{top}/**/{name}": "deny" for top in tops for name in keys},
        "glob_scan_max_depth": ENV_FILE_DEPTH,
    }


def _server(
    server: GrantedServer, call: CliCall, env: dict[str, str], files: dict[Path, str]
) -> dict[str, Json]:
    table: dict[str, Json] = {"required": True, "default_tools_approval_mode": "approve"}
    table["disabled_tools"] = server.denied
    if server.only:
        table["enabled_tools"] = server.only
    if server.url:
        headers = {name: _variable_for(value, env) for name, value in server.headers.items()}
        return table | {"url": server.url, "env_http_headers": headers}
    # A launch script keeps the server's secrets out of argv, and apart from those of other servers.
    script = call.scratch / f"server-{len(files)}.sh"
    exports = (f"export {shlex.quote(f'{name}={value}')}\n" for name, value in server.env.items())
    files[script] = f"{''.join(exports)}exec {shlex.join(server.command)}\n"
    return table | {"command": "/bin/sh", "args": [str(script)]}


class CodexReader(EventReader):
    """Codex counts tokens for the whole session, so each report carries the totals on to the next call."""

    def __init__(self, call: CliCall) -> None:
        self.carry = self._earlier_totals = call.carry if call.session else [0] * len(COUNTS)
        self._seen: set[str] = set()

    def event(self, event: dict[str, Json]) -> Signals:
        match event["type"]:
            case "thread.started":
                return self.open_session(event["thread_id"])
            case "item.started" | "item.completed":
                return self._on_item(event["item"])
            case "error":  # Codex may yet recover from it
                self.error = event["message"]
            case "turn.failed":
                self.error = event["error"]["message"]
                return [CloseStdin()]
            case "turn.completed":
                self.finished, self.error = True, None
                self.carry = [event["usage"].get(name, 0) for name in COUNTS]
                # Codex reports totals for the whole session, so this call's usage is known only if the
                # earlier totals are.
                if self._earlier_totals:
                    totals = zip(self.carry, self._earlier_totals, strict=True)
                    spent: list[Json] = [max(now - earlier, 0) for now, earlier in totals]
                    self.count(Usage(*spent))
                return [CloseStdin()]
        return ()

    def _on_item(self, item: dict[str, Json]) -> Signals:
        kind = item["type"]
        if kind == "agent_message":
            self.text = item["text"]
        tool = f"mcp__{item['server']}__{item['tool']}" if kind == "mcp_tool_call" else TOOLS.get(kind)
        if tool is None or item["id"] in self._seen:
            return ()
        self._seen.add(item["id"])
        arguments = item["changes"][0] if item.get("changes") else item  # an edit lists its files
        # Codex does not say which tool calls came in one reply, so each counts as a reply.
        return [tool_called(tool, arguments), ModelReplied()]


def is_signed_in(code: int | None, output: str, env: Mapping[str, str]) -> bool | None:
    """`codex login status` knows only OpenAI's sign-in, which a key or another provider makes needless."""
    return True if code == 0 or env.get("CODEX_API_KEY") else None


RUNNER = Runner(
    name="codex",
    program="codex",
    aliases=("codex-cli",),
    tried_on="0.177.4",
    install="npm install -g @openai/codex",
    command=command,
    reader=CodexReader,
    cannot_enforce=cannot_enforce,
    tiers={"fast": "gpt-6-luna", "default": "gpt-6.2-sol", "max": "gpt-6.3-astra"},
    slash="${plugin}-{command}",
    variables=("CODEX_", "OPENAI_", "AZURE_OPENAI_"),
    settings_file=lambda env: Path(env.get("CODEX_HOME") or Path.home() / ".codex", "config.toml"),
    takes_effort=True,
    takes_servers=True,
    urls_in_argv=True,
    hides_templates=True,
    resumes=True,
    forks=True,
    reads_by_shell=True,
    reports_work=True,
    auth_arguments=("login", "status"),
    is_signed_in=is_signed_in,
)
