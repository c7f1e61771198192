"""Turns an agent's grants into the tools that it is offered."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from foldrun.diagnostics import Span, UserError
from foldrun.messages import Json, ToolSpec
from foldrun.system.files import file_version, folder_version
from foldrun.system.run_folder import RunFolder
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, unique_name
from foldrun.tools.builtin import builtin_tool
from foldrun.tools.builtin.open_document import SPEC, ReadHandoff, files_below, open_document
from foldrun.tools.schemas import for_providers
from foldrun.tools.script import script_tool
from foldrun.workspace.names import safe_tool_name
from foldrun.workspace.plan import Agent, AnyTool, Document, HttpTool, McpTool, ScriptTool
from foldrun.workspace.resolving.documents import memory_folder

if TYPE_CHECKING:
    from foldrun.tools.mcp.connection import McpServer


class Toolbox:
    """One for each run. It owns whatever its tools keep open between calls."""

    def __init__(self, *, offline: bool = False) -> None:
        """`offline` is for a replay, which connects to nothing and so cannot list a server's tools."""
        self._offline = offline
        # A declared tool is known by its span, which is the place of its file.
        self._definitions: dict[Span, str] = {}
        self._script_folder_version = cache(_script_folder_version)
        self._connections = AsyncExitStack()
        self._connected: dict[Span, asyncio.Task[list[Tool]]] = {}
        self._servers: dict[Span, McpServer] = {}
        self._granted: dict[tuple[StepEnvironment, Span, int], dict[str, Tool]] = {}
        self._with_files: set[StepEnvironment] = set()
        self._searched_at: dict[StepEnvironment, int] = {}  # RunFolder.changes at the last search for files

    async def tools_for(
        self,
        agent: Agent,
        step_env: StepEnvironment,
        documents: Sequence[Document],
        read_handoff: ReadHandoff | None,
    ) -> list[Tool]:
        self._forget_changed_lists(agent)
        granted = self._granted  # another step may replace the dict while this one waits for a server
        # The number of declared tools is part of the key, since a `fold:` step runs its partial rounds as the
        # same agent with fewer tools.
        key = (step_env, agent.span, len(agent.grants.declared))
        if key not in granted:
            granted[key] = await self._grant(agent, step_env)
        tools = granted[key]
        removed = SPEC.name in agent.grants.denied or SPEC.name in tools
        if not removed and (documents or read_handoff or self._has_files(step_env)):
            return [*tools.values(), open_document(step_env, documents, read_handoff)]
        return list(tools.values())

    def definition(self, tool: AnyTool, folder: RunFolder) -> str:
        """A digest of the tool's settings and of the files that its results depend on."""
        if tool.span not in self._definitions:
            settings = {k: v for k, v in asdict(tool).items() if k not in ("name", "span", "folder", "file")}
            if isinstance(tool, ScriptTool):
                owns_folder = Path(tool.span.path).name.casefold() == "tool.md"
                files = [
                    self._script_folder_version(tool.folder, owns_folder),
                    tool.file and file_version(tool.file),
                ]
            else:
                words = [tool.openapi or ""] if isinstance(tool, HttpTool) else _command_words(tool, folder)
                files = [file_version(base / word) for word in words for base in (tool.folder, folder.root)]
            self._definitions[tool.span] = sha256(ascii([settings, files]).encode()).hexdigest()
        return self._definitions[tool.span]

    async def aclose(self) -> None:
        for connecting in self._connected.values():
            connecting.cancel()
        await asyncio.gather(*self._connected.values(), return_exceptions=True)
        await self._connections.aclose()

    def _forget_changed_lists(self, agent: Agent) -> None:
        for tool in agent.grants.declared:
            server, listing = self._servers.get(tool.span), self._connected.get(tool.span)
            if server and listing and listing.done() and server.changed:
                del self._connected[tool.span]
                self._granted = {}

    async def _grant(self, agent: Agent, step_env: StepEnvironment) -> dict[str, Tool]:
        grants = agent.grants
        names = list(grants.builtin)
        if "remember" not in grants.denied and memory_folder(step_env.run_folder.root, agent.folder):
            names.append("remember")
        tools = {name: made for name in names if (made := builtin_tool(name, step_env))}
        for declared in grants.declared:
            for tool in await self._declared(declared, step_env):
                name = tool.spec.name
                if name in grants.denied or tool.listed_as in grants.denied:
                    continue
                # A script may replace a built-in. Any other clash of names is settled by a prefix.
                if name in tools and (tools[name].source or not isinstance(declared, ScriptTool)):
                    name = unique_name(safe_tool_name(f"{declared.name}_{name}"), set(tools))
                tools[name] = replace(tool, spec=replace(tool.spec, name=name))
        return tools

    async def _declared(self, tool: AnyTool, step_env: StepEnvironment) -> list[Tool]:
        if isinstance(tool, ScriptTool):
            made = [for_providers(script_tool(tool, step_env))]
        elif self._offline:
            made = []
        else:
            if tool.span not in self._connected:
                self._connected[tool.span] = asyncio.create_task(self._connect(tool, step_env))
            # Shielded: other steps share the connection, and this one may time out.
            made = await asyncio.shield(self._connected[tool.span])
        if not tool.outward and (not isinstance(tool, ScriptTool) or tool.reuse):
            definition = partial(self.definition, tool, step_env.run_folder)
            # An unavailable server's tool gets no `definition`: working that out needs the server's command,
            # which may be what is broken.
            made = [each if each.unavailable else replace(each, definition=definition) for each in made]
        if isinstance(tool, McpTool) and tool.only:
            made = [each for each in made if each.unavailable or _is_named(each, tool.only)]
        return [_for_test_run(each, tool) for each in made] if step_env.run_folder.test else made

    async def _connect(self, tool: HttpTool | McpTool, step_env: StepEnvironment) -> list[Tool]:
        try:
            if isinstance(tool, HttpTool):
                from foldrun.tools.http.tools import http_tools

                return await http_tools(tool, step_env, self._connections)
            from foldrun.tools.mcp.connection import McpServer
            from foldrun.tools.mcp.tools import mcp_tools

            if tool.span not in self._servers:
                self._servers[tool.span] = McpServer(tool, step_env.run_folder)
                self._connections.push_async_callback(self._servers[tool.span].aclose)
            return list(map(for_providers, await mcp_tools(tool, self._servers[tool.span])))
        except UserError as error:
            cause = step_env.secrets.mask(f"the tool {tool.name} is unavailable: {error}")
            return [_unavailable(tool, cause)]

    def _has_files(self, step_env: StepEnvironment) -> bool:
        """Whether open_document would find a file. It looks again only after a possible write."""
        writes = step_env.run_folder.changes
        if step_env not in self._with_files and self._searched_at.get(step_env) != writes:
            self._searched_at[step_env] = writes
            if any(any(files_below(folder)) for folder in step_env.folders_to_list()):
                self._with_files.add(step_env)
        return step_env in self._with_files


def _is_named(tool: Tool, names: Sequence[str]) -> bool:
    """A name that is not ASCII must match as written, since such names look alike once made safe."""
    return tool.listed_as in names or tool.spec.name in map(safe_tool_name, filter(str.isascii, names))


def _script_folder_version(folder: Path, owns_folder: bool) -> str:
    """A tool in a single file shares its folder with other tools, so their files are left out."""

    def is_another_tool(path: Path) -> bool:
        return not owns_folder and (path.suffix.casefold() == ".md" or (path / "tool.md").exists())

    return folder_version(folder, is_another_tool)


def _command_words(tool: McpTool, folder: RunFolder) -> list[str]:
    """The words of a server's command that may name a file, such as the value in --config=a.json."""
    from foldrun.tools.mcp import server_argv

    argv = server_argv(tool, folder) if tool.command else []
    return [word.rpartition("=")[2] for word in argv if "\0" not in word]


def _unavailable(tool: AnyTool, cause: str) -> Tool:
    """A tool that only reports the cause, so that the model learns it and the step goes on."""

    async def run(arguments: dict[str, Json]) -> Output:
        return Output(cause, is_error=True)

    spec = ToolSpec(safe_tool_name(tool.name), cause, {"type": "object", "properties": {}})
    return Tool(spec=spec, run=run, read_only=True, source=tool.name, unavailable=True)


def _for_test_run(tool: Tool, declared: AnyTool) -> Tool:
    """In a test run, a call that could change the world outside is described and not made."""

    async def run(arguments: dict[str, Json]) -> Output:
        if not tool.outward and (isinstance(declared, ScriptTool) or tool.reads(arguments)):
            return await tool.run(arguments)
        return Output(not_made(tool.spec.name, json.dumps(arguments, ensure_ascii=False)))

    return replace(tool, run=run, outward=False)


def not_made(name: str, given: str) -> str:
    return f"Test run: {name} was not called. It would have been given:\n{given}"
