"""Tools, resolved: what a tool's file declares, and which tools an agent is granted."""

import math
import posixpath
import re
from functools import cache

from msgspec.structs import asdict, replace

from foldrun.catalog.tools import ASK_USER, BUILTIN, CLAUDE_CODE_ONLY, GROUP_ALIASES, GROUPS, UNGRANTED
from foldrun.workspace.keys import Settings
from foldrun.workspace.names import fold, quoted
from foldrun.workspace.parsing.definitions import Definition, is_foreign
from foldrun.workspace.plan import AnyTool, DeclaredTool, Grants, HttpTool, McpTool, ScriptTool
from foldrun.workspace.resolving.index import IndexEntry, Lookup
from foldrun.workspace.text import DiagnosticError
from foldrun.workspace.values import Ref

MCP_NAME = re.compile(r"mcp__(.+?)(?:__(.+))?")
_BUILTIN_BY_FOLD = {fold(name): name for name in (*BUILTIN, *UNGRANTED)}
# The keys of each kind of tool. A file with no `transport:` is of the first kind whose first or second key it
# sets.
_TRANSPORT_KEYS = {
    "script": ("run", "interpreter", "runtime", "args", "network", "sandbox", "reuse"),
    "http": ("base", "openapi", "operations", "methods", "rate", "headers"),
    "mcp": ("command", "url", "env", "args", "headers"),
}


class ToolResolver:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self.resolve = cache(self._resolve)

    def _resolve(self, entry: IndexEntry) -> AnyTool | None:
        """None if the tool has an error, which is then in the lookup's findings."""
        definition = self._lookup.use(entry)
        if definition.errors:
            return None
        settings = definition.settings
        base = DeclaredTool(
            name=entry.name,
            description=settings.description or "",
            span=definition.span,
            folder=self._lookup.workspace.absolute(definition.path).parent,
            timeout=settings.timeout,
            secrets=settings.secrets or (),
            outward=bool(settings.outward),
        )
        try:
            readers = {"script": self._script, "http": _http, "mcp": _mcp}
            return readers[_transport(settings)](base, definition)
        except DiagnosticError as error:
            self._lookup.add(error.finding)
            return None

    def _script(self, base: DeclaredTool, definition: Definition) -> AnyTool:
        settings = definition.settings
        if isinstance(settings.args, tuple):
            span, hint = settings.by_key["args"].span, "write one indented `name: what it is for` a line"
            raise DiagnosticError("bad-value", span, "a script's args: need descriptions", hint)
        if settings.reuse not in (None, 0, math.inf):
            message = "reuse: on a script is true or false, and takes no age"
            raise DiagnosticError("bad-value", settings.by_key["reuse"].span, message, "write reuse: true")
        if settings.reuse and settings.outward:
            span = settings.by_key["reuse"].key_span
            message = "reuse: is for look-ups, and an outward call is never made again anyway"
            raise DiagnosticError("conflicting-options", span, message, "remove reuse:")
        if settings.run:
            path = self._script_path(settings.run, definition)
            file, language = self._lookup.workspace.absolute(path), posixpath.splitext(path)[1][1:].lower()
            try:
                code = self._lookup.use_file(path)
            except DiagnosticError:
                code = None  # the file cannot be read as text, so it is taken for a compiled program
        elif definition.fence:
            file, code, language = None, definition.fence.code, definition.fence.language
        else:
            hint = "add run: with a script's file, a fenced code block, base: for an API or command: for MCP"
            raise DiagnosticError("incomplete-tool", base.span, "this tool has nothing to run", hint)
        return ScriptTool(
            **asdict(base),
            file=file,
            code=code,
            language=language,
            interpreter=settings.interpreter,
            parameters=settings.args or {"type": "object", "properties": {}},
            packages=settings.runtime or (),
            network=bool(settings.network),
            sandbox=settings.sandbox is not False,
            reuse=bool(settings.reuse),
        )

    def _script_path(self, run: str, definition: Definition) -> str:
        workspace, folder = self._lookup.workspace, posixpath.dirname(definition.path)
        scope = f"/{definition.path}".rpartition("/tools/")[0][1:]
        paths = [posixpath.normpath(posixpath.join(base, run)) for base in (folder, scope)]
        if path := next(filter(workspace.files.is_file, paths), None):
            return path
        if workspace.is_snapshot:  # a snapshot holds only text, so a compiled program is found on the disk
            return next((path for path in paths if workspace.absolute(path).is_file()), paths[0])
        message = f"there is no script {quoted(run)} in {folder}/"
        hint = "create it, or correct the name"
        if " " in run:
            hint = "run: names a file; for a command line, use a fenced code block"
        raise DiagnosticError("missing-script", definition.settings.by_key["run"].span, message, hint)


def _transport(settings: Settings) -> str:
    selected = (name for name, keys in _TRANSPORT_KEYS.items() if keys[0] in settings or keys[1] in settings)
    transport = settings.transport or next(selected, "script")
    for setting in settings.written:
        owners = [name for name, keys in _TRANSPORT_KEYS.items() if setting.key in keys]
        if owners and transport not in owners:
            message = f"{setting.key}: is for {' and '.join(owners)} tools, and this one is {transport}"
            hint = f"remove it, or add {_TRANSPORT_KEYS[owners[0]][0]}: and make this a tool of that kind"
            raise DiagnosticError("mixed-transport", setting.key_span, message, hint)
    return transport


def _http(base: DeclaredTool, definition: Definition) -> AnyTool:
    settings = definition.settings
    if settings.base is None:
        hint = "add base: with the address that its calls must stay under"
        raise DiagnosticError("incomplete-tool", base.span, "this HTTP tool has no address", hint)
    if "operations" in settings and not (settings.openapi and settings.operations):
        span, message = settings.by_key["operations"].key_span, "operations: has nothing to choose"
        hint = "list operations of the document that openapi: names"
        raise DiagnosticError("incomplete-tool", span, message, hint)
    return HttpTool(
        **asdict(base),
        base=settings.base,
        methods=("GET",) if settings.methods is None else settings.methods,
        headers=settings.headers or {},
        openapi=settings.openapi,
        operations=settings.operations or (),
        rate=settings.rate,
        guide=definition.body.text,
    )


def _mcp(base: DeclaredTool, definition: Definition) -> AnyTool:
    settings = definition.settings
    if ("command" in settings) == ("url" in settings):
        raise DiagnosticError("incomplete-tool", base.span, "an MCP tool needs either command: or url:")
    if isinstance(settings.args, dict):
        span, hint = settings.by_key["args"].span, "write them like [--port, 8080]"
        raise DiagnosticError("bad-value", span, "an MCP server's args: are a list", hint)
    return McpTool(
        **asdict(base),
        command=settings.command,
        args=settings.args or (),
        env=settings.env or {},
        url=settings.url,
        headers=settings.headers or {},
    )


def builtins_named(ref: Ref) -> tuple[str, ...]:
    """Letter case matters only here: `Read` is one tool and `read` is the group of three."""
    if ref.bracketed:
        return ()
    if ref.name in BUILTIN:
        return (ref.name,)
    group = ref.name if is_foreign(ref.span.path) else fold(ref.name)
    if group in GROUPS:
        return GROUPS[group]
    return (name,) if (name := _BUILTIN_BY_FOLD.get(fold(ref.name))) else ()


def _without_reading(tools: tuple[str, ...]) -> tuple[str, ...]:
    """Granting `write` grants reading too, but denying it, or asking before it, leaves reading alone."""
    return tuple(tool for tool in tools if tool not in GROUPS["read"])


class GrantsBuilder:
    """Applies an agent's `tools:` and `disallowed-tools:`. An unknown name grants nothing."""

    def __init__(self, lookup: Lookup, tools: ToolResolver, agent: Definition, folder: str | None) -> None:
        self._lookup = lookup
        self._tools = tools
        self._agent = agent
        self._folder = folder
        self._builtin: set[str] = set()
        self._declared: dict[str, AnyTool] = {}
        self._asked: set[str] = set()
        self._denied: set[str] = set()

    def build(self) -> Grants:
        for ref in self._agent.settings.tools or ():
            self._grant(ref)
        for definition in (self._lookup.defaults, self._agent):
            for ref in definition.settings.disallowed_tools or ():
                self._deny(ref)
                if ASK_USER in builtins_named(ref) and self._agent.settings.can_ask_user:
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
        if aliased := self._aliased(ref):
            self._builtin.update(aliased)
            names = _without_reading(aliased)
        elif names:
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

    def _aliased(self, ref: Ref) -> tuple[str, ...]:
        """The tools of `write` or `code`, unless the workspace has a tool of its own with that name."""
        if ref.name not in GROUP_ALIASES or ref.bracketed or is_foreign(ref.span.path):
            return ()
        is_own = self._lookup.find("tool", ref.name, self._folder)
        return () if is_own else GROUPS[GROUP_ALIASES[ref.name]]

    def _server_grant(self, ref: Ref) -> McpTool | None:
        """Claude Code's mcp__server is the whole server, and mcp__server__tool is that tool alone."""
        if not (parts := MCP_NAME.fullmatch(ref.name)):
            return None
        entry = self._lookup.find("tool", parts[1], self._folder)
        server = self._tools.resolve(entry) if entry else None
        if not isinstance(server, McpTool):
            return None
        if parts[2] in (None, "*"):
            return server
        if not isinstance(earlier := self._declared.get(server.name), McpTool):
            return replace(server, only=(parts[2],))
        return replace(server, only=(*earlier.only, parts[2])) if earlier.only else server

    def _deny(self, ref: Ref) -> None:
        name, parenthesis, _ = ref.name.partition("(")
        if parenthesis and (whole := builtins_named(replace(ref, name=name.strip()))):
            message = f"foldrun cannot deny part of a tool, so {quoted(ref.name)} denies all of {name}"
            self._lookup.report("partial-tool", ref.span, message, f"write {name}", "warning")
            self._denied.update(whole)
            return
        names = {*builtins_named(ref), *_without_reading(self._aliased(ref))}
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
            return True  # a name in AGENTS.md may be meant for another agent's server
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
