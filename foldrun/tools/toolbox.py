"""Turns an agent's grants into the tools that it is offered."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from foldrun.diagnostics import UserError
from foldrun.system.bench import Bench
from foldrun.tools.base import Tool
from foldrun.tools.documents import SPEC, Held, files_below, folders_to_open, open_document
from foldrun.tools.script import script_tool
from foldrun.workspace.plan import Agent, AnyTool, Document, HttpTool, ScriptTool


class Toolbox:
    """One for each run. It owns whatever its tools keep open between calls."""

    def __init__(self) -> None:
        self._connections = AsyncExitStack()
        self._stocked: set[Bench] = set()

    async def tools_for(
        self, agent: Agent, bench: Bench, documents: Sequence[Document], held: Held | None
    ) -> list[Tool]:
        tools = [_builtin(name, agent) for name in agent.grants.builtin if name != SPEC.name]
        for declared in agent.grants.declared:
            tools += await self._declared(declared, bench)
        removed = SPEC.name in agent.grants.denied or any(tool.spec.name == SPEC.name for tool in tools)
        if not removed and (documents or held or SPEC.name in agent.grants.builtin or self._has_files(bench)):
            tools.append(open_document(bench, documents, held))
        return tools

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def _declared(self, tool: AnyTool, bench: Bench) -> list[Tool]:
        if isinstance(tool, ScriptTool):
            return [script_tool(tool, bench)]
        kind = "an HTTP API" if isinstance(tool, HttpTool) else "an MCP server"
        raise UserError(f"the tool {tool.name} is {kind}, which foldrun cannot call yet", "use a script tool")

    def _has_files(self, bench: Bench) -> bool:
        # Only a yes is kept: a later step may find what an earlier one wrote.
        if bench not in self._stocked and any(any(files_below(f)) for f in folders_to_open(bench.policy)):
            self._stocked.add(bench)
        return bench in self._stocked


def _builtin(name: str, agent: Agent) -> Tool:
    raise UserError(
        f"{agent.name} is granted the built-in tool {name}, which foldrun cannot run yet",
        f"remove it from tools: in {agent.span.path}, or use a script tool",
    )
