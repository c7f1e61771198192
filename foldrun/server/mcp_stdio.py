"""Serves a workspace's flows to one MCP client on stdin and stdout, and drives the runs that it starts."""

import asyncio
import signal
import sys
import time
from collections import Counter
from collections.abc import Collection, Coroutine
from contextlib import ExitStack, closing, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged

from foldrun.diagnostics import UserError
from foldrun.drivers import run_service
from foldrun.journal.control import is_driven
from foldrun.journal.records import FanOutBegan, Progress, RunBegan, StepChanged
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.runs import control, read
from foldrun.runs.background import flow_plan, save_uploads
from foldrun.runs.request import RunRequest
from foldrun.server import mcp_tools
from foldrun.triggers.flow_files import flow_files
from foldrun.workspace.names import quoted
from foldrun.workspace.resolving.index import Workspace

PROGRESS_SECONDS = 0.25
HEARTBEAT_SECONDS = 10  # some clients give up on a call that reports nothing for a while
REREAD_FILES_SECONDS = 1
Context = ServerRequestContext[Any, Any]


async def serve(root: Path, only: Collection[str]) -> None:
    with closing(Journal(root)) as journal:
        await _FlowServer(journal, only).serve()


class _Progress:
    """A run's watcher. It keeps the latest line about each step, so a large fan-out cannot flood a client."""

    def __init__(self) -> None:
        self.run_id = ""
        self._lines: dict[str, str] = {}
        self._fan_outs: dict[str, FanOutBegan] = {}
        self._ended: Counter[str] = Counter()
        self._count, self._sent_at = 0, time.monotonic()

    def __call__(self, progress: Progress) -> None:
        match progress:
            case RunBegan():
                self.run_id, self._lines[""] = progress.id, f"run {progress.id} has started"
            case FanOutBegan():
                self._fan_outs[progress.key], self._ended[progress.key] = progress, progress.done
            case StepChanged(step, None):
                self._lines[step.key] = f"{step.agent}: {step.status}"
            case StepChanged(step, str(key), True) if began := self._fan_outs.get(key):
                self._ended[key] += step.status in ("completed", "failed", "skipped")
                self._lines[key] = (
                    f"{began.agent}: {min(self._ended[key], began.total)} of {began.total} items"
                )

    async def report(self, session: ServerSession) -> None:
        lines, self._lines = list(self._lines.values()), {}
        if not lines and time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
            lines = ["still at work"]
        for line in lines:
            self._count, self._sent_at = self._count + 1, time.monotonic()
            await session.report_progress(self._count, message=line)


class _FlowServer:
    """Each request reads the files afresh, so it sees every edit."""

    def __init__(self, journal: Journal, only: Collection[str]) -> None:
        self._journal, self._root, self._only = journal, journal.root, only
        self._tasks: set[asyncio.Task[Any]] = set()
        self._changes = InMemorySubscriptionBus()
        # The client's session, set once it has listed the tools. It is told when the list changes.
        self._lister: ServerSession | None = None

    async def serve(self) -> None:
        server: Server[Any] = Server(
            "foldrun",
            version=version("foldrun"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._changes),
        )
        self._end_on_signals()
        announcer = asyncio.create_task(self._announce_edits())
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))
        try:
            # The MCP SDK moves the protocol off stdin and stdout to its own file descriptors, so a stray
            # print cannot corrupt it.
            async with stdio_server() as (incoming, outgoing):
                with redirect_stdout(sys.stderr):
                    await server.run(incoming, outgoing, options)
        except* BrokenPipeError:
            # The client has gone while it was being answered. The SDK's buffer for it fails once more when it
            # is freed, which Python 3.13 and later would print as a traceback.
            sys.unraisablehook = lambda _: None
        finally:
            announcer.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _list_tools(self, context: Context, _: object) -> types.ListToolsResult:
        self._lister = context.session
        tools = await asyncio.to_thread(mcp_tools.list_tools, Workspace(self._root), self._only)
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, context: Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if call.name == mcp_tools.READ_RUN.name:
                return self._read_run((call.arguments or {}).get("id"))
            run = read.summary(self._journal, await self._run_flow(context, call.name, call.arguments or {}))
        except UserError as error:
            return mcp_tools.refusal(error)
        return mcp_tools.run_result(run, is_error=run.status not in ("completed", "parked", "running"))

    def _read_run(self, name: object) -> types.CallToolResult:
        if not isinstance(name, str):
            raise UserError("give the run's id as `id`")
        run = read.summary(self._journal, self._journal.find(name))
        if self._only and run.flow not in self._only:
            raise NoSuchRun(f"no run of the flows that are served is named {quoted(name)}")
        return mcp_tools.run_result(run)

    async def _run_flow(self, context: Context, tool: str, arguments: dict[str, Any]) -> str:
        workspace, progress = Workspace(self._root), _Progress()
        if not (flow := mcp_tools.flows_by_tool(workspace, self._only).get(tool)):
            raise UserError(f"no tool is named {quoted(tool)}")
        plan = flow_plan(workspace, flow)
        task, inputs = mcp_tools.task_and_inputs(plan.flow, arguments)
        with ExitStack() as cleanup:
            inputs = save_uploads(plan, inputs, cleanup)
            request = RunRequest(
                target=plan.target, origin="MCP client", task=task, inputs=inputs, typed=True
            )
            # The run has its own asyncio task, so that it can still stop cleanly after the client cancels the
            # call.
            work = self._spawn(run_service(self._root, progress).start(request))
            try:
                # Once the run has ended or parked, its task only sends notifications, so the answer does not
                # wait for the task.
                while not work.done() and not (progress.run_id and self._is_at_rest(progress.run_id)):
                    await asyncio.wait([work], timeout=PROGRESS_SECONDS)
                    await progress.report(context.session)
            except asyncio.CancelledError:
                if progress.run_id:
                    self._spawn(self._stop(progress.run_id, work))
                else:
                    work.cancel()
                raise
        return str(work.result()) if work.done() and not work.cancelled() else progress.run_id

    def _is_at_rest(self, run_id: str) -> bool:
        return (
            not is_driven(self._journal.folder, run_id) and self._journal.summary(run_id).status != "running"
        )

    async def _stop(self, run_id: str, work: "asyncio.Task[Any]") -> None:
        if not work.done():
            self._journal.ask_to_stop(run_id)
            await asyncio.wait([work])
        # The run may have parked just before the request to stop. It is stopped too, since the client never
        # learns its id and so could not resume it.
        if self._journal.summary(run_id).status == "parked" and control.stop(self._journal, run_id):
            await run_service(self._root, lambda _: None).finish_stopped(run_id)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _announce_edits(self) -> None:
        files = flow_files(self._root)
        known = await asyncio.to_thread(files.current)
        while True:
            await asyncio.sleep(REREAD_FILES_SECONDS)
            if (current := await asyncio.to_thread(files.current)) is not known and self._lister:
                # Newer clients subscribe to changes, and older ones are told without asking.
                await self._changes.publish(ToolsListChanged())
                await self._lister.send_tool_list_changed()
            known = current

    def _end_on_signals(self) -> None:
        """Interrupt the runs, then die by the signal: a thread that reads stdin would keep Python alive."""

        def end(number: signal.Signals) -> None:
            signal.signal(number, signal.SIG_DFL)
            for task in self._tasks:
                task.cancel()
            ended = asyncio.gather(*self._tasks, return_exceptions=True)
            ended.add_done_callback(lambda _: signal.raise_signal(number))

        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            # Windows supports neither SIGHUP nor these handlers.
            with suppress(NotImplementedError, AttributeError):
                number = getattr(signal, name)
                asyncio.get_running_loop().add_signal_handler(number, end, number)
