"""The two ways to reach an MCP server: over HTTP, or as a child process."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectSendStream
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from foldrun.system.processes import STDOUT_LIMIT, ChildProcess, child_process, within
from foldrun.system.run_folder import RunFolder
from foldrun.tools.base import whole_characters
from foldrun.tools.mcp import expanded, server_argv, server_headers, server_variables
from foldrun.tools.mcp.messages import read_line
from foldrun.tools.mcp.oauth import stored_login
from foldrun.workspace.plan import McpTool

_GRACE = 0.5  # seconds for a server to exit, after its stdin closes and again after SIGTERM
_LOG_SHOWN = 600  # characters
# Seconds to wait for a valid answer after an unreadable one, which may have been only a log line.
ANSWER_GRACE = 2.0
_REQUEST_ID = re.compile(r'(?:^\{|"2\.0", ?)"id": ?(\d{1,18})')  # in an answer that is not valid JSON


class HttpTransport:
    gone = False  # an HTTP server is known to be gone only once a request fails

    def __init__(self, tool: McpTool, run: RunFolder) -> None:
        self._tool, self._secrets = tool, run.secrets
        self._status = 200  # the HTTP status of the latest POST

    @property
    def forgot_session(self) -> bool:
        """Servers answer 400 or 404 for a session that they no longer know, as after a restart."""
        return self._status in (400, 404)

    @property
    def unauthorized(self) -> bool:
        return self._status == 401

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        url = expanded(self._tool.url or "", self._secrets)
        headers = server_headers(self._tool, self._secrets)
        headers["accept-encoding"] = "identity"  # so that the bytes can be repaired before the SDK reads them
        auth = await stored_login(self._tool, self._secrets)
        hooks: dict[str, list[Any]] = {"response": [self._on_response]}
        async with (
            httpx2.AsyncClient(headers=headers, auth=auth, timeout=None, event_hooks=hooks) as http,
            streamable_http_client(url, http_client=http, max_sse_event_size=STDOUT_LIMIT) as streams,
        ):
            yield streams

    def explain(self, cause: str) -> str:
        status = f"HTTP {self._status} from " if self._status >= 400 else ""
        return f"{cause} ({status}{self._tool.url})"

    async def _on_response(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code
        scheme, _, token = response.request.headers.get("authorization", "").partition(" ")
        if scheme == "Bearer":
            self._secrets.protect(token)
        if isinstance(response.stream, httpx2.AsyncByteStream) and "content-encoding" not in response.headers:
            response.stream = _WholeCharacters(response.stream)


class _WholeCharacters(httpx2.AsyncByteStream):
    """A response body with lone surrogates replaced, since the SDK would refuse a whole message for one."""

    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = ""
        async for chunk in self._body:
            # A chunk may end inside an escaped surrogate pair, so a trailing escape waits for the next chunk.
            text = held + chunk.decode("latin-1")
            end = len(text.rstrip("\\u0123456789abcdefABCDEF")) if len(text) < STDOUT_LIMIT else len(text)
            held = text[end:]
            yield whole_characters(text[:end]).encode("latin-1")
        yield held.encode("latin-1")

    async def aclose(self) -> None:
        await self._body.aclose()


class StdioTransport:
    """Used in place of the SDK's stdio transport, which hides its process and so gives no way to end it."""

    forgot_session = unauthorized = False

    def __init__(self, tool: McpTool, run: RunFolder) -> None:
        self._tool, self._run = tool, run
        self._process: ChildProcess | None = None
        self._withheld: list[str] = []
        self._ending = ""  # how the server ended, unless foldrun closed it
        self._closed = False
        self._unanswered: set[types.RequestId] = set()

    @property
    def gone(self) -> bool:
        return bool(self._ending or (self._process and self._process.is_over))

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        own, self._withheld = server_variables(self._tool, self._run)
        # Steps share the server, so it gets nothing that belongs to one agent.
        env = {**self._run.environment, "FOLDRUN_AGENT": f"tool:{self._tool.name}", **own}
        argv, root = server_argv(self._tool, self._run), self._run.located(self._run.root)
        if self._run.guards_workspace:
            from foldrun.system.sandbox.read_only import read_only_argv

            argv = read_only_argv(self._run, argv, root, env)
        received, read = anyio.create_memory_object_stream[SessionMessage](float("inf"))
        write, unsent = anyio.create_memory_object_stream[SessionMessage]()
        with received, read, write, unsent:
            async with child_process(argv, root, env, grace=_GRACE) as process:
                self._process = process
                sending = asyncio.create_task(self._send(unsent, process))
                # Reading a task's exception keeps asyncio from printing it.
                sending.add_done_callback(lambda task: task.cancelled() or task.exception())
                receiving = asyncio.create_task(self._receive(process, received))
                try:
                    yield read, write
                finally:
                    self._closed = True
                    sending.cancel()
                    receiving.cancel()
                    process.close_stdin()
                    await within(_GRACE, process.exited)

    def explain(self, cause: str) -> str:
        if not self._process:
            return cause.removeprefix("cannot start ")  # the caller says that already
        if not (self._ending or self._closed):
            return cause
        log = self._process.masked_stderr(self._run.secrets).strip()[-_LOG_SHOWN:]
        return "; ".join(filter(None, [self._ending or cause, *self._withheld, log and f"it said: {log}"]))

    async def _send(self, unsent: AsyncIterator[SessionMessage], process: ChildProcess) -> None:
        async for item in unsent:
            if isinstance(item.message, types.JSONRPCRequest):
                self._unanswered.add(item.message.id)
            process.write(item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n")

    async def _receive(self, process: ChildProcess, received: MemoryObjectSendStream[SessionMessage]) -> None:
        while 1 in process.open_pipes and not process.is_over:
            self._pass_on(await process.lines(None), process, received)
        await within(_GRACE, process.over)
        if process.overflowed:
            ending = f"it sent a message of more than {STDOUT_LIMIT // 1_000_000} MB"
        elif process.exited.is_set():
            await process.end()  # ends the server's children, and reads what is still in the pipes
            ending = f"it exited with {process.code}"
        else:
            ending = "it closed its stdout"
        self._pass_on(await process.lines(0), process, received)
        self._ending = ending
        received.close()

    def _pass_on(
        self, lines: list[str], process: ChildProcess, received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        def deliver(message: types.JSONRPCMessage) -> None:
            if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                self._unanswered.discard(message.id or 0)
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                received.send_nowait(SessionMessage(message))

        def give_up(requests: Collection[types.RequestId], line: str) -> None:
            cause = f"its answer cannot be read: {self._run.secrets.mask(line)[:_LOG_SHOWN]}"
            error = types.ErrorData(code=types.PARSE_ERROR, message=cause)
            for request in self._unanswered.intersection(requests):
                deliver(types.JSONRPCError(jsonrpc="2.0", id=request, error=error))

        for line in lines:
            if not isinstance(message := read_line(line), str):
                deliver(message)
            elif message == "broken":
                # If no request id can be found in the unreadable answer, it may be meant for any waiting
                # request.
                requests = {int(found) for found in _REQUEST_ID.findall(line)} or self._unanswered.copy()
                asyncio.get_running_loop().call_later(ANSWER_GRACE, give_up, requests, line)
            else:  # a banner or a stray print counts as stderr
                process.pipe_data_received(2, f"{line}\n".encode())
