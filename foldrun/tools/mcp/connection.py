"""Keeps one MCP server connected for a run, and connects again after it dies or hangs."""

import asyncio
import logging
from contextlib import suppress

from mcp import ClientSession, MCPError, types
from mcp.client.oauth import AuthorizationRequiredError

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.run_folder import RunFolder
from foldrun.tools.base import CutOff
from foldrun.tools.mcp import has_own_credentials
from foldrun.tools.mcp.messages import repair_results
from foldrun.tools.mcp.oauth import login_hint
from foldrun.tools.mcp.transports import HttpTransport, StdioTransport
from foldrun.workspace.plan import McpTool

START_SECONDS = 60.0  # npx and uvx may download the server first
LEAST_START_SECONDS = 20.0  # a shorter `timeout:` is meant for calls, not for starting
_CLOSE_SECONDS = 2.0

# The SDK logs what servers send, unmasked, and with no handler Python prints that to the terminal.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
    logging.getLogger(_name).propagate = False


class McpServer:
    def __init__(self, tool: McpTool, run: RunFolder) -> None:
        self._tool, self._run, self.secrets = tool, run, run.secrets
        self._connections: list[_Connection] = []
        self._listed: dict[str, types.Tool] = {}

    @property
    def changed(self) -> bool:
        """Whether `tools` may now give another list than it last did."""
        latest = self._connections[-1] if self._connections else None
        return bool(latest and latest.tools and (latest.changed or latest.tools is not self._listed))

    async def tools(self) -> dict[str, types.Tool]:
        connection = await self._connected()
        await connection.refresh()
        self._listed = connection.tools
        return self._listed

    async def call(self, name: str, arguments: dict[str, Json]) -> types.CallToolResult:
        connection = await self._connected()
        if not self._tool.url:
            self._run.remove_stray_links()
        return await connection.call(name, arguments)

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
    """One session. It has its own task, since an SDK context must be left by the task that entered it."""

    def __init__(self, tool: McpTool, run: RunFolder) -> None:
        self._tool, self._secrets = tool, run.secrets
        self._transport = HttpTransport(tool, run) if tool.url else StdioTransport(tool, run)
        self._session: ClientSession | None = None
        self._error: BaseException | None = None
        self._settled = asyncio.Event()  # it has started, or has failed to
        self._closing = asyncio.Event()
        self._retired = False  # it takes no new calls, and closes once those under way have ended
        self._calls = 0
        self.tools: dict[str, types.Tool] = {}
        self.changed = False  # the server's tools may no longer be `tools`
        timeout = tool.timeout
        self._start_seconds = START_SECONDS if timeout is None else max(timeout, LEAST_START_SECONDS)
        self.task = asyncio.create_task(self._run_session())
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def usable(self) -> bool:
        return not (self._retired or self.task.done() or self._transport.gone)

    async def started(self) -> None:
        await self._settled.wait()
        if self._session is None:
            raise self._failure("cannot start", self._error)

    async def refresh(self) -> None:
        """A server that cannot list its tools again keeps those that it had."""
        if self.changed and self._session:
            self.changed = False
            with suppress(Exception):
                async with asyncio.timeout(self._start_seconds):
                    self.tools = await _list_tools(self._session)

    async def call(self, name: str, arguments: dict[str, Json]) -> types.CallToolResult:
        assert self._session
        self._calls += 1
        try:
            async with asyncio.timeout(self._tool.timeout):
                return await self._session.call_tool(name, arguments)
        except asyncio.CancelledError:
            # The step timed out, so its retry gets a new session in case this one hangs.
            self._retired = True
            raise
        except TimeoutError:
            self._retired = True
            raise CutOff(
                f"{name} timed out after {self._tool.timeout:g}s on the MCP server {self._tool.name}",
                "the next call starts a new session",
            ) from None
        except Exception as error:  # the SDK raises many kinds for what a server may send
            lost = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
            self._retired |= lost or self._transport.forgot_session
            unread = isinstance(error, ValueError) or getattr(error, "code", None) == types.PARSE_ERROR
            failure = self._failure(f"failed in {name}", self._error or error)
            if lost or unread:  # the server may have acted
                raise CutOff(failure.message, failure.hint) from error
            raise failure from error
        finally:
            self._calls -= 1
            # In the newer protocol only subscribers are told when the tools change. foldrun does not
            # subscribe, so it lists the tools again after each call.
            newer = self._session.discover_result
            self.changed |= bool(newer and newer.capabilities.tools and newer.capabilities.tools.list_changed)
            # Other steps share the connection, so it closes only once their calls have ended.
            if self._retired and not self._calls:
                self.close()

    def close(self) -> None:
        if not self._closing.is_set():
            self._retired = True
            self._closing.set()
            grace = _CLOSE_SECONDS if self._session else 0
            asyncio.get_running_loop().call_later(grace, self.task.cancel)

    async def _run_session(self) -> None:
        try:
            async with (
                self._transport.streams() as (read, write),
                # Results are not validated: a call that took effect must not look failed because its result
                # does not match a schema.
                ClientSession(
                    read,
                    write,
                    validate_tool_results=False,
                    middleware=[repair_results],
                    message_handler=self._on_message,
                ) as session,
            ):
                try:
                    async with asyncio.timeout(self._start_seconds):
                        self.tools = await _handshake(session)
                except TimeoutError:
                    raise UserError(f"no answer to the handshake in {self._start_seconds:g}s") from None
                self._session = session
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._error = error

    async def _on_message(self, message: object) -> None:
        self.changed |= isinstance(message, types.ToolListChangedNotification)

    def _failure(self, what: str, error: BaseException | None) -> UserError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = (str(error) or type(error).__name__) if error else "the run ended"
        cause = self._transport.explain(self._secrets.mask(cause)[:1000])
        refused = isinstance(error, AuthorizationRequiredError) or self._transport.unauthorized
        hint = login_hint(self._tool) if refused and not has_own_credentials(self._tool) else ""
        return UserError(f"the MCP server {self._tool.name} {what}: {cause}", hint)


async def _handshake(session: ClientSession) -> dict[str, types.Tool]:
    # The older handshake goes first, since older servers may ignore the newer one or exit on it.
    try:
        await session.initialize()
    except MCPError as refusal:
        try:
            await session.discover()
        except MCPError:
            raise refusal from None
    return await _list_tools(session)


async def _list_tools(session: ClientSession) -> dict[str, types.Tool]:
    page = await session.list_tools()
    tools = {entry.name: entry for entry in page.tools}
    seen = set()
    while (cursor := page.next_cursor) and cursor not in seen:
        seen.add(cursor)
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        tools.update((entry.name, entry) for entry in page.tools)
    return tools
