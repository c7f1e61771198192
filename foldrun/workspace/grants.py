"""What an agent's `tools:` and `disallowed-tools:` leave it with. A doubtful name grants nothing."""

import re

from msgspec.structs import replace

from foldrun.catalog.tools import ASK_USER, BUILTIN, CLAUDE_CODE_ONLY, GROUPS, UNGRANTED
from foldrun.workspace.declared_tools import Tools
from foldrun.workspace.definitions import Definition, Ref, is_foreign
from foldrun.workspace.lookup import Lookup
from foldrun.workspace.names import fold, quoted
from foldrun.workspace.plan import AnyTool, Grants, HttpTool, McpTool

_SINGLE = {fold(name): name for name in (*BUILTIN, *UNGRANTED)}
MCP_NAME = re.compile(r"mcp__(.+?)(?:__(.+))?")


def builtins_named(ref: Ref) -> tuple[str, ...]:
    """Letter case matters only here: `Read` is one tool and `read` is the group of three."""
    if ref.bracketed:
        return ()
    if ref.name in BUILTIN:
        return (ref.name,)
    group = ref.name if is_foreign(ref.span.path) else fold(ref.name)
    if group in GROUPS:
        return GROUPS[group]
    return (_SINGLE[fold(ref.name)],) if fold(ref.name) in _SINGLE else ()


class GrantsBuilder:
    def __init__(self, lookup: Lookup, tools: Tools, agent: Definition, folder: str | None) -> None:
        self._lookup = lookup
        self._tools = tools
        self._agent = agent
        self._folder = folder
        self._builtin: set[str] = set()
        self._declared: dict[str, AnyTool] = {}
        self._asked: set[str] = set()
        self._denied: set[str] = set()

    def build(self) -> Grants:
        for ref in self._agent.settings.get("tools", ()):
            self._grant(ref)
        for definition in (self._lookup.defaults, self._agent):
            for ref in definition.settings.get("disallowed-tools", ()):
                self._deny(ref)
                if ASK_USER in builtins_named(ref) and self._agent.settings.get("can-ask-user"):
                    span = self._agent.settings.by_key["can-ask-user"].key_span
                    message = f"can-ask-user: needs {ASK_USER}, which disallowed-tools: removes"
                    self._lookup.report("conflicting-keys", span, message, "remove one of the two")
        return Grants(
            builtin=tuple(name for name in BUILTIN if name in self._builtin - self._denied),
            declared=tuple(tool for name, tool in self._declared.items() if name not in self._denied),
            asked=frozenset(self._asked - self._denied),
            denied=frozenset(self._denied),
        )

    def _grant(self, ref: Ref) -> None:
        names = builtins_named(ref)
        if names:
            self._builtin.update(names)
        elif entry := self._lookup.find("tool", ref.name, self._folder):
            if tool := self._tools.resolve(entry):
                self._declared[tool.name] = tool
                names = (tool.name,)
        elif server := self._server_grant(ref):
            self._declared[server.name] = server
            names = (server.name,)
        else:
            self._unknown(ref, "grants nothing")
        if ref.ask:
            self._asked.update(names)

    def _server_grant(self, ref: Ref) -> McpTool | None:
        """Claude Code's mcp__server is the whole server, and mcp__server__tool is that tool alone."""
        parts = MCP_NAME.fullmatch(ref.name)
        entry = parts and self._lookup.find("tool", parts[1], self._folder)
        server = self._tools.resolve(entry) if entry else None
        if parts is None or not isinstance(server, McpTool):
            return None
        earlier = self._declared.get(server.name)
        if parts[2] in (None, "*") or (isinstance(earlier, McpTool) and not earlier.only):
            return server
        return replace(server, only=(*(earlier.only if isinstance(earlier, McpTool) else ()), parts[2]))

    def _deny(self, ref: Ref) -> None:
        name, parenthesis, _ = ref.name.partition("(")
        if parenthesis and (whole := builtins_named(replace(ref, name=name.strip()))):
            message = f"foldrun cannot deny part of a tool, so {quoted(ref.name)} denies all of {name}"
            self._lookup.report("partial-tool", ref.span, message, f"write {name}", "warning")
            self._denied.update(whole)
            return
        names = {*builtins_named(ref)}
        server = MCP_NAME.fullmatch(ref.name)
        if server and server[2] not in (None, "*"):
            names |= {ref.name, server[2]}
        else:
            file = server[1] if server else ref.name
            for candidate in (file, file.removeprefix("call_")):
                if entry := self._lookup.find("tool", candidate, self._folder):
                    self._lookup.note_linked(entry.path)
                    names.add(entry.name)
        if not names and not self._may_appear_later(ref):
            self._unknown(ref, "denies nothing")
        self._denied |= names or {ref.name}

    def _may_appear_later(self, ref: Ref) -> bool:
        """A server's tools and an API's operations have names that only a run can know."""
        if ref.name.startswith("consult_") or ref.name in CLAUDE_CODE_ONLY:
            return True
        if ref.span.path != self._agent.path and ("_" in ref.name or self._lookup.workspace.is_snapshot):
            return True  # a default, which may be meant for another agent's server
        return any(
            isinstance(tool, McpTool) or (isinstance(tool, HttpTool) and tool.openapi)
            for tool in self._declared.values()
        )

    def _unknown(self, ref: Ref, effect: str) -> None:
        name = ref.name.partition("(")[0].strip()
        if "(" in ref.name and name in BUILTIN:
            hint = f"foldrun cannot grant part of a tool; write {name} for all of it, or `- {name}: ask`"
        elif CLAUDE_CODE_ONLY.get(name):
            hint = f"the nearest that foldrun has is {CLAUDE_CODE_ONLY[name]}"
        elif name in CLAUDE_CODE_ONLY:
            hint = "only Claude Code has it"
        elif server := MCP_NAME.fullmatch(name):
            hint = f"declare the server in tools/{server[1]}.md"
        elif ref.bracketed and builtins_named(replace(ref, bracketed=False)):
            hint = "brackets mean a file in tools/; drop them for the built-in"
        else:
            hint = self._lookup.hint("tool", name, self._folder, also=(*BUILTIN, *GROUPS))
        message = f"no tool is named {quoted(ref.name)}"
        if is_foreign(ref.span.path):
            self._lookup.report("unknown-tool", ref.span, f"{message}, so it {effect}", hint, "warning")
        else:
            self._lookup.report("unknown-tool", ref.span, message, hint)
