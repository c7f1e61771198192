"""Drives a server's runs on a thread and an event loop of their own, so that they never delay a request."""

import asyncio
import base64
import hashlib
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

import msgspec
from anyio.to_thread import run_sync
from msgspec import Meta, Struct

from foldrun.diagnostics import CheckFailed, UserError
from foldrun.journal import queries
from foldrun.journal.control import AlreadyDriven, run_lock
from foldrun.journal.records import Progress, RunBegan, Watcher
from foldrun.journal.store import Journal
from foldrun.messages import Json
from foldrun.runs import notifications, read
from foldrun.runs.control import Conflict
from foldrun.runs.request import SERVER_ORIGIN, RunRequest, new_run_id
from foldrun.runs.service import RunService
from foldrun.workspace.names import fold
from foldrun.workspace.plan import Plan
from foldrun.workspace.resolving import draft_plan, warnings_or_refusal
from foldrun.workspace.resolving.agents import AgentResolver
from foldrun.workspace.resolving.index import Lookup, Workspace

Action = Callable[[RunService], Awaitable[str]]
Dollars = Annotated[float, Meta(gt=0, description="US dollars")]
BATCH_RETRY_SECONDS = 300  # the wait after a failed look-up of a batch, such as with a refused API key
ERROR_LOGGED = 300  # the most characters of a run's error that are logged
log = logging.getLogger("foldrun.runs")


class ShuttingDown(UserError):
    pass


class NoSuchFlow(UserError):
    pass


class Upload(Struct, forbid_unknown_fields=True):
    """The value of a `type: file` input."""

    content: str
    encoding: Literal["utf-8", "base64"] = "utf-8"


class NewRun(Struct, forbid_unknown_fields=True):
    flow: Annotated[str, Meta(min_length=1, max_length=255)]
    task: str | None = None
    inputs: dict[str, Any] = {}
    profile: str | None = None
    budget: Dollars | None = None
    test: bool = False
    sample: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    fresh: bool = False
    batch: bool = False


class Rerun(Struct, forbid_unknown_fields=True):
    budget: Dollars | None = None
    test: Annotated[bool | None, Meta(description="By default, as the earlier run was")] = None


class BackgroundRuns:
    """Any thread or loop may call it, but all calls of `submit` and `rerun` must come from one loop."""

    def __init__(self, root: Path, service_for: Callable[[Path, Watcher], RunService]) -> None:
        self.root, self._service_for = root, service_for
        self._per_thread = threading.local()
        self._tasks: set[asyncio.Task[None]] = set()
        self._submit_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._batch_waits: set[str] = set()  # the runs whose batches are being polled
        self._launching = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="runs", daemon=True)
        self._thread.start()

    def journal(self) -> Journal:
        """The calling thread's connection. Do not close it or hand it to another thread."""
        if not hasattr(self._per_thread, "journal"):
            self._per_thread.journal = Journal(self.root)
        journal: Journal = self._per_thread.journal
        return journal

    async def start(self, request: RunRequest) -> str:
        """Return the run's id as soon as the run is in the journal."""
        return await asyncio.wrap_future(self._launch(lambda service: service.start(request)))

    async def submit(self, wanted: NewRun, caller: str, idempotency_key: str | None) -> str:
        """Start a run for a remote caller, and return its id."""
        return await self._once(partial(self._start_flow, wanted, caller), wanted, caller, idempotency_key)

    async def rerun(
        self, parent: str, wanted: Rerun, caller: str, idempotency_key: str | None, *, is_retry: bool
    ) -> str:
        """Start a rerun for a remote caller, and return its id."""

        async def start(run_id: str) -> str:
            await asyncio.to_thread(self._require_free, parent)
            earlier = await run_sync(lambda: self.journal().spec(parent))
            # A test or replay made no outward calls, so its rerun is a test too unless the caller says
            # otherwise.
            test = bool(earlier.test or earlier.replay) if wanted.test is None else wanted.test
            changes = RunRequest(
                target="",
                id=run_id,
                origin=SERVER_ORIGIN + caller,
                budget=wanted.budget,
                test=test,
                sample=earlier.sample if test else None,
            )
            began = self._launch(lambda service: service.rerun(parent, changes, is_retry=is_retry))
            return await asyncio.wrap_future(began)

        return await self._once(start, [parent, is_retry, wanted], caller, idempotency_key)

    async def _once(
        self, start: Callable[[str], Awaitable[str]], wanted: object, caller: str, idempotency_key: str | None
    ) -> str:
        """The id is derived from the key and the journal holds each id once, so a key starts one run."""
        if not idempotency_key:
            return await start(new_run_id())
        run_id = _digest([caller, idempotency_key])[:12]
        async with self._submit_locks.setdefault(run_id, asyncio.Lock()):
            if not await run_sync(lambda: queries.exists(self.journal(), run_id)):
                try:
                    await start(run_id)
                except UserError:
                    # If the run exists, another server started it for the same request, which is no error.
                    if not queries.exists(self.journal(), run_id):
                        raise
            await run_sync(self._require_same_request, run_id, _digest(wanted))
        return run_id

    async def resume(self, run_id: str, changes: RunRequest) -> str:
        """Returns once the run is under way again."""
        await asyncio.to_thread(self._require_free, run_id)
        return await asyncio.wrap_future(self._launch(lambda service: service.resume(run_id, changes)))

    def carry_on(self, run_id: str) -> None:
        """Continue a run after a decision, unless a process owns it already."""
        self._launch_unawaited(run_id, partial(self._carry_on, run_id))

    def wait_for_batch(self, run_id: str) -> None:
        """Continue a run once one of its batches has ended. Asking again meanwhile does nothing."""
        if run_id not in self._batch_waits:
            self._batch_waits.add(run_id)
            self._launch_unawaited(run_id, partial(self._wait_for_batch, run_id))

    def collect_leftovers(self, run_id: str) -> None:
        self._launch_unawaited(run_id, lambda service: service.collect_leftovers(run_id))

    def finish_stopped(self, run_id: str) -> None:
        self._launch_unawaited(run_id, lambda service: service.finish_stopped(run_id))

    async def close(self) -> None:
        """Cancel the live runs, which leaves them `interrupted`."""
        with self._launching:
            if self._closed:
                return
            self._closed = True
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._interrupt(), self._loop))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start_flow(self, wanted: NewRun, caller: str, run_id: str) -> str:
        plan = await run_sync(lambda: flow_plan(Workspace(self.root), wanted.flow))
        with ExitStack() as cleanup:
            request = RunRequest(
                target=plan.target,
                id=run_id,
                origin=SERVER_ORIGIN + caller,
                task=wanted.task,
                inputs=await run_sync(save_uploads, plan, wanted.inputs, cleanup),
                typed=True,
                profile=wanted.profile,
                budget=wanted.budget,
                test=wanted.test,
                sample=wanted.sample,
                fresh=wanted.fresh,
                batch=wanted.batch,
            )
            return await self.start(request)

    def _require_same_request(self, run_id: str, digest: str) -> None:
        journal = self.journal()
        if journal.put_text_if_absent(journal.number(run_id), "request", digest) != digest:
            raise Conflict("this Idempotency-Key has been used for another request", "use a new key")

    async def _interrupt(self) -> None:
        await asyncio.sleep(0)  # let new tasks begin: one cancelled before that would never answer its caller
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _carry_on(self, run_id: str, service: RunService) -> str:
        try:
            await asyncio.to_thread(self._require_free, run_id)
        except AlreadyDriven:
            return run_id
        return await service.carry_on(run_id)

    async def _wait_for_batch(self, run_id: str, service: RunService) -> str:
        delay = BATCH_RETRY_SECONDS
        try:
            await service.wait_for_batch(run_id)
            delay = 0
        finally:
            self._loop.call_later(delay, self._batch_waits.discard, run_id)
        return run_id

    def _require_free(self, run_id: str) -> None:
        """Raises AlreadyDriven. It can block, so it must not run on the runs' event loop."""
        with run_lock(self.root / ".foldrun", run_id):
            pass

    def _launch_unawaited(self, run_id: str, action: Action) -> None:
        with suppress(ShuttingDown):
            self._launch(action, unawaited=run_id)

    def _launch(self, action: Action, *, unawaited: str = "") -> Future[str]:
        """Give the run's id as `unawaited` if nobody waits for the result, so that an error is logged."""
        began: Future[str] = Future()
        began.set_running_or_notify_cancel()  # so that a caller who disconnects cannot cancel it

        def spawn() -> None:
            task = self._loop.create_task(self._drive(action, began, unawaited))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        with self._launching:
            if self._closed:
                raise ShuttingDown("the server is shutting down")
            self._loop.call_soon_threadsafe(spawn)
        return began

    async def _drive(self, action: Action, began: Future[str], unawaited: str) -> None:
        has_worked = False

        def watch(progress: Progress) -> None:
            nonlocal has_worked
            if isinstance(progress, RunBegan) and not began.done():
                has_worked = True
                began.set_result(progress.id)

        try:
            run_id = await action(self._service_for(self.root, watch))
            if not began.done():
                began.set_result(run_id)
            if has_worked:
                self._log_if_scheduled(run_id)
        except Exception as error:
            if not unawaited and not began.done():
                began.set_exception(error)
            else:
                run_id = unawaited or began.result()
                log.error("run %s could not go on: %s", run_id, error)
                with suppress(UserError):  # the journal may be what failed, so this write may fail too
                    notifications.queue_stall(self.journal(), run_id, error)
        finally:
            if not began.done():
                began.set_exception(ShuttingDown("the server is shutting down"))

    def _log_if_scheduled(self, run_id: str) -> None:
        """A scheduled run has no caller to tell how it went."""
        with suppress(UserError):  # it may have been pruned already
            if self.journal().spec(run_id).origin == SERVER_ORIGIN + "schedule":
                run = read.summary(self.journal(), run_id)
                cause = f": {run.error[:ERROR_LOGGED]!r}" if run.error else ""
                log.info("%r: scheduled run %s %s%s", run.flow, run_id, run.status, cause)


def flow_plan(workspace: Workspace, name: str) -> Plan:
    lookup = Lookup(workspace)
    try:
        plan = draft_plan(lookup, AgentResolver(lookup), f"flow:{name}")
    except CheckFailed:
        raise
    except UserError as error:
        raise NoSuchFlow(error.message) from None
    warnings_or_refusal(lookup.findings, name)
    return plan


def save_uploads(plan: Plan, given: Mapping[str, Json], cleanup: ExitStack) -> dict[str, Json]:
    """Replace each file input by the path of a temporary copy, so a caller cannot name a local file."""
    files = {fold(name) for name, schema in plan.flow.inputs.items() if schema.get("type") == "file"}
    inputs = dict(given)
    for name in (name for name in given if fold(name) in files):
        try:
            upload = msgspec.convert(given[name], Upload)
            content = upload.content.encode()
            content = base64.b64decode(content, validate=True) if upload.encoding == "base64" else content
        except (ValueError, msgspec.ValidationError) as error:
            hint = 'send {"content": "…"}, with "encoding": "base64" if it is not text'
            raise UserError(f"input {name} takes a file's content: {error}", hint) from None
        folder = cleanup.enter_context(TemporaryDirectory(prefix="upload-", dir=plan.root / ".foldrun"))
        (file := Path(folder, "content")).write_bytes(content)
        inputs[name] = str(file)
    return inputs


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
