"""A run as server-sent events. Each reader pulls from the journal at its own pace, so none holds up a run."""

import asyncio
import re
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import contextmanager, suppress

from msgspec.json import encode
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from foldrun.console.hidden_task import without_task
from foldrun.diagnostics import UserError
from foldrun.journal import queries, tokens
from foldrun.journal.database import JournalError
from foldrun.journal.records import LogEntry
from foldrun.journal.store import Journal
from foldrun.runs.background import BackgroundRuns
from foldrun.runs.read import entries_of, summary
from foldrun.server.auth import token_of

EVENTS_PER_READ = 200
POLL_SECONDS = 0.05
# A killed process changes nothing in the journal, so even an unchanged run is read this often.
REREAD_SECONDS = 2
SEND_TIMEOUT_SECONDS = 60


def open_stream(request: Request, run_id: str, *, hide_task: bool) -> Response:
    last = request.headers.get("last-event-id") or request.query_params.get("after") or "0.0"
    if not (found := re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,9})", last)):
        raise UserError("Last-Event-ID is not an id that this stream gave")
    last_id = int(found[1]), int(found[2])
    reader = _StreamReader(
        request.app.state.background, run_id, token_of(request), last_id, hide_task=hide_task
    )
    return EventSourceResponse(_follow(reader, request.app.state.notifier), send_timeout=SEND_TIMEOUT_SECONDS)


class ChangeNotifier:
    """Wakes each stream when its run changes, with one query for all of them."""

    def __init__(self, background: BackgroundRuns) -> None:
        self._background = background
        self._subscribers: dict[asyncio.Event, int] = {}

    @contextmanager
    def subscribe(self, run: int) -> Iterator[asyncio.Event]:
        self._subscribers[changed := asyncio.Event()] = run
        try:
            yield changed
        finally:
            del self._subscribers[changed]

    async def poll_forever(self) -> None:
        before: dict[int, Hashable] = {}
        while True:
            await asyncio.sleep(POLL_SECONDS)
            runs = set(self._subscribers.values())
            with suppress(JournalError):  # each stream gets the same error when it next reads
                now = await asyncio.to_thread(self._fingerprints, runs) if runs else {}
                for changed, run in self._subscribers.items():
                    if now.get(run) != before.get(run):
                        changed.set()
                before = now

    def _fingerprints(self, runs: set[int]) -> dict[int, Hashable]:
        return queries.fingerprints(self._background.journal(), runs)


class _StreamReader:
    """Gives what one client has not seen of a run, a bounded part at a time."""

    def __init__(
        self,
        background: BackgroundRuns,
        run_id: str,
        token: str,
        last_id: tuple[int, int],
        *,
        hide_task: bool,
    ) -> None:
        self._background, self._id, self._token, self._last_id = background, run_id, token, last_id
        self._hide_task = hide_task
        self.run = background.journal().number(run_id)
        self._next_seq = last_id[0]
        self._statuses: dict[str, str] = {}
        self._changed: list[str] = []
        self._last_summary = b""
        self.is_behind = self.has_ended = False

    def read(self) -> bytes:
        journal = self._background.journal()
        if tokens.authenticate(journal, self._token) is None:
            self.has_ended = True
            return b""
        # The status is read first, so that if the run has ended, the reads below miss nothing.
        run = summary(journal, self._id)
        self.is_behind = False
        frames = list(self._trace(journal))
        if not self.is_behind:
            frames += self._steps(journal)
        if not self.is_behind:
            if (now := encode(run)) != self._last_summary:
                self._last_summary = now
                frames.append(_frame("run", now))
            if run.status not in ("running", "parked"):
                self.has_ended = True
                frames.append(_frame("end", encode({"status": run.status})))
        return b"".join(frames)

    def _trace(self, journal: Journal) -> Iterator[bytes]:
        events = list(journal.events(self.run, self._next_seq - 1, EVENTS_PER_READ))
        self.is_behind = len(events) == EVENTS_PER_READ
        for event in events:
            self._next_seq = event.seq + 1
            for index, entry in enumerate(entries_of(journal, self.run, event)):
                if (event.seq, index) > self._last_id:
                    line = LogEntry(event.at, event.step, *entry)
                    data = encode(without_task(line) if self._hide_task else line)
                    yield f"id: {event.seq}.{index}\n".encode() + _frame("trace", data)

    def _steps(self, journal: Journal) -> Iterator[bytes]:
        # The steps that an earlier query found changed are sent first. Others may change meanwhile, so
        # `is_behind` causes another query afterwards.
        self.is_behind = bool(self._changed)
        if not self._changed:
            steps = reversed(queries.step_statuses(journal, self.run).items())
            self._changed = [key for key, status in steps if self._statuses.get(key) != status]
        for _ in range(min(EVENTS_PER_READ, len(self._changed))):
            if row := journal.step(self.run, self._changed.pop()):
                self._statuses[row.record.key] = row.record.status
                yield _frame("step", encode(row.record))
        self.is_behind |= bool(self._changed)


async def _follow(reader: _StreamReader, notifier: ChangeNotifier) -> AsyncIterator[bytes]:
    with notifier.subscribe(reader.run) as changed, suppress(UserError):  # the run may be pruned meanwhile
        while True:
            changed.clear()
            if frames := await asyncio.to_thread(reader.read):
                yield frames
            if reader.has_ended:
                return
            if not reader.is_behind:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), REREAD_SECONDS)


def _frame(name: str, data: bytes) -> bytes:
    """JSON escapes line breaks, so no text in `data` can forge another event."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
