"""Keeps one MCP server connected for a run, and connects again after it dies or hangs."""

import asyncio
import logging

from mcp import ClientSession, MCPError, types

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.run_folder import RunFolder
from foldrun.tools.base import CutOff
from foldrun.tools.mcp_transports import Http, Stdio
from foldrun.workspace.plan import McpTool

START_SECONDS = 60.0  # npx and uvx may download the server first
LEAST_START_SECONDS = 20.0  # under a timeout: that was meant for calls
_CLOSE_SECONDS = 2.0

# The SDK logs what servers send, unmasked, and with no handler Python prints that to the terminal.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
    logging.getLogger(_name).propagate = False


class Server:
    def __init__(self, tool: McpTool, run: RunFolder) -> None:
        self._tool, self._run, self.secrets = tool, run, run.secrets
        self._connections: list[_Connection] = []

    async def tools(self) -> dict[str, types.Tool]:
        return (await self._connected()).tools

    async def call(self, name: str, arguments: dict[str, Json]) -> types.CallToolResult:
        return await (await self._connected()).call(name, arguments)

    async def aclose(self) -> None:
        for connection in self._connections:
            connection.close()
        await asyncio.gather(*(connection.task for connection in self._connections), return_exceptions=True)

    async def _connected(self) -> "_Connection":
        if not self._connections or not self._connections[-1].usable:
            self._connections = [old for old in self._connections if not old.task.done()]
            self._connections.append(_Connection(self._tool, self._run))
        connection = self._connections[-1]
        await connection.started()
        return connection


class _Connection:
    """Lives in a task of its own, since the SDK's contexts must be left by the task that entered them."""

    def __init__(self, tool: McpTool, run: RunFolder) -> None:
        self._tool, self._secrets = tool, run.secrets
        self._transport = Http(tool, run) if tool.url else Stdio(tool, run)
        self._session: ClientSession | None = None
        self._error: BaseException | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._retired, self._calls = False, 0
        self.tools: dict[str, types.Tool] = {}
        self.task = asyncio.create_task(self._hold())
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def usable(self) -> bool:
        return not (self._retired or self.task.done() or self._transport.gone)

    async def started(self) -> None:
        await self._settled.wait()
        if self._session is None:
            raise self._failure("cannot start", self._error)

    async def call(self, name: str, arguments: dict[str, Json]) -> types.CallToolResult:
        assert self._session
        self._calls += 1
        try:
            async with asyncio.timeout(self._tool.timeout):
                return await self._session.call_tool(name, arguments)
        except asyncio.CancelledError:
            self._retired = True  # a step's timeout: its retry must not queue behind the same hang
            raise
        except TimeoutError:
            self._retired = True
            raise CutOff(
                f"{name} timed out after {self._tool.timeout:g}s on the MCP server {self._tool.name}",
                "the next call starts a new session",
            ) from None
        except Exception as error:  # the SDK raises many kinds for what a server may send
            lost = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
            self._retired |= lost or self._transport.refused
            failure = self._failure(f"failed in {name}", self._error or error)
            raise (CutOff(failure.message, failure.hint) if lost else failure) from error
        finally:
            self._calls -= 1
            if self._retired and not self._calls:  # other steps' calls may still be answered
                self.close()

    def close(self) -> None:
        if not self._closing.is_set():
            self._retired = True
            self._closing.set()
            grace = _CLOSE_SECONDS if self._session else 0
            asyncio.get_running_loop().call_later(grace, self.task.cancel)

    async def _hold(self) -> None:
        timeout = self._tool.timeout
        seconds = START_SECONDS if timeout is None else max(timeout, LEAST_START_SECONDS)
        try:
            async with (
                self._transport.streams() as (read, write),
                # A call that took effect must not look failed because its result strays from a schema.
                ClientSession(read, write, validate_tool_results=False) as session,
            ):
                try:
                    async with asyncio.timeout(seconds):
                        self.tools = await _greet(session)
                except TimeoutError:
                    raise UserError(f"no answer to the handshake in {seconds:g}s") from None
                self._session = session
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._error = error

    def _failure(self, what: str, error: BaseException | None) -> UserError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = (str(error) or type(error).__name__) if error else "the run ended"
        cause = self._transport.explain(self._secrets.mask(cause)[:1000])
        return UserError(f"the MCP server {self._tool.name} {what}: {cause}")


async def _greet(session: ClientSession) -> dict[str, types.Tool]:
    # The older handshake goes first, since older servers may ignore the newer one or exit on it.
    try:
        await session.initialize()
    except MCPError as refusal:
        try:
            await session.discover()
        except MCPError:
            raise refusal from None
    page = await session.list_tools()
    tools = {entry.name: entry for entry in page.tools}
    seen = set()
    while (cursor := page.next_cursor) and cursor not in seen:
        seen.add(cursor)
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        tools.update((entry.name, entry) for entry in page.tools)
    return tools
