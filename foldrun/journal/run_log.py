"""How a run's owner writes to the journal: it queues rows, and a thread commits them in batches."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import count

from msgspec.structs import replace

from foldrun.journal.database import Database, JournalError, Row, Statement
from foldrun.journal.events import B, Body, Event
from foldrun.journal.keys import StepKey
from foldrun.journal.records import RunStatus
from foldrun.journal.store import ADD_TEXT, Journal
from foldrun.journal.stored import Ending, StepRow, digest, encode
from foldrun.messages import Usage

RECENT_STEPS = 4096
RESULT_PART = 2**20  # characters
# A write that nobody waits for, such as "this step began", joins the next commit or is committed this soon.
LAZY_SECONDS = 0.015
MOST_QUEUED_ROWS = 2000
# Under load (BUSY_STEPS steps running and BUSY_REPLIES replies within BUSY_SECONDS), commits are delayed so
# that several replies share one disk sync. At a lower rate the delay would only slow the steps.
BUSY_STEPS, BUSY_REPLIES, BUSY_SECONDS = 16, 50, 0.25
LONGEST_SPACING_SECONDS = 0.025

_TOTALS = (
    "UPDATE runs SET cost = cost + ?, unpriced = unpriced + ?, input = input + ?, output = output + ?, "
    "cached = cached + ? WHERE n = ? AND fence = ?"
)
_EVENT = "INSERT INTO events (run, step, key, kind, at, data, request, original) VALUES {}"
_STEP = (
    "INSERT INTO steps VALUES {} ON CONFLICT (run, key) DO UPDATE SET "
    "position = excluded.position, status = excluded.status, record = excluded.record, state = excluded.state"
)


class PendingCommit:
    """The rows that go into one transaction, and what they add to the run's totals."""

    def __init__(self, opened_at: float) -> None:
        self.opened_at = opened_at
        self.events: list[Row] = []
        self.steps: dict[str, StepRow] = {}
        self.step_rows: list[Row] = []
        self.statements: list[Statement] = []
        self.inserts: list[tuple[str, Sequence[Row]]] = []
        self.waiters: list[asyncio.Future[None]] = []
        self.cost = 0.0
        self.unpriced = self.input = self.output = self.cached = 0

    def sealed(self, run: int) -> "PendingCommit":
        """Encodes each step once, however often it was saved, before another thread takes the batch."""
        self.step_rows = [
            (run, key, row.position, row.fan_out, row.record.agent, row.record.status, *_encoded(row))
            for key, row in self.steps.items()
        ]
        return self


def _encoded(row: StepRow) -> tuple[str, str]:
    return encode(row.record), encode(row.state)


class Writer:
    """Batches are committed in order, so once one write is durable, every earlier one is too."""

    def __init__(self, db: Database, run: int, fence: int) -> None:
        self._db, self._run, self._fence = db, run, fence
        self.guard: Statement | None = None  # a commit fails unless this changes a row
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "journal")
        self._open: PendingCommit | None = None
        self._committing: PendingCommit | None = None
        self._timer: asyncio.Handle | None = None
        self._failure: BaseException | None = None
        self._last_start = self._spacing = 0.0
        self._replied_at: deque[float] = deque(maxlen=BUSY_REPLIES)
        self._is_closed = False

    def batch(self) -> PendingCommit:
        if self._open is None:
            self._open = PendingCommit(self._loop.time())
            self._schedule()
        return self._open

    def pace(self, steps_at_work: int, seconds_a_call: float) -> None:
        """Call this at each reply. A busy run's commits are spaced out, so that replies share a sync."""
        times = self._replied_at
        times.append(self._loop.time())
        is_quick = len(times) == BUSY_REPLIES and times[-1] - times[0] < BUSY_SECONDS
        is_busy = is_quick and steps_at_work >= BUSY_STEPS
        self._spacing = min(seconds_a_call / 8, LONGEST_SPACING_SECONDS) if is_busy else 0

    async def durable(self) -> None:
        """Return once everything queued so far is on disk."""
        if self._failure:
            raise self._failure
        batch = self._open or self._committing
        if batch is None:
            return
        batch.waiters.append(waiter := self._loop.create_future())
        if len(batch.waiters) == 1:
            self._schedule()
        await waiter

    async def keep_up(self) -> None:
        """For work that never waits, whose rows would otherwise pile up in memory uncommitted."""
        if self._open and len(self._open.events) + len(self._open.steps) >= MOST_QUEUED_ROWS:
            await self.durable()

    def close(self) -> None:
        """Commit what is left. This blocks, so that a second Ctrl-C cannot cancel it halfway."""
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        batch, self._open = self._open, None
        try:
            if batch:
                self._thread.submit(self._commit, batch.sealed(self._run)).result()
        finally:
            self._thread.shutdown()
            self._db.close()

    def _schedule(self) -> None:
        """Set when the open batch is committed. It waits at least a turn of the loop, so others can join."""
        if self._committing or not self._open or self._is_closed:
            return
        if self._timer:
            self._timer.cancel()
        wanted = self._open.opened_at + (0 if self._open.waiters else LAZY_SECONDS)
        if (due := max(wanted, self._last_start + self._spacing)) > self._loop.time():
            self._timer = self._loop.call_at(due, self._start)
        else:
            self._timer = self._loop.call_soon(self._start)

    def _start(self) -> None:
        assert self._open is not None
        self._last_start = self._loop.time()
        self._committing, self._open, self._timer = self._open.sealed(self._run), None, None
        commit = self._loop.run_in_executor(self._thread, self._commit, self._committing)
        commit.add_done_callback(self._done)

    def _done(self, commit: "asyncio.Future[None]") -> None:
        assert self._committing is not None
        waiters, self._committing = self._committing.waiters, None
        failure = commit.exception()
        for waiter in waiters:
            if waiter.done():
                continue
            if failure:
                waiter.set_exception(failure)
            else:
                waiter.set_result(None)
        self._schedule()

    def _commit(self, batch: PendingCommit) -> None:
        if self._failure:
            # Committing a batch after a failed one would leave a gap in the journal.
            raise self._failure
        try:
            self._db.atomically(lambda: self._write(batch))
        except Exception as failure:
            self._failure = failure
            raise

    def _write(self, batch: PendingCommit) -> None:
        totals = (batch.cost, batch.unpriced, batch.input, batch.output, batch.cached)
        # This update comes first because it locks the run's row.
        owned = self._db.change(_TOTALS, *totals, self._run, self._fence)
        if not owned or (self.guard and not self._db.run(self.guard)):
            raise JournalError("another process has taken this run over")
        self._db.insert(_EVENT, batch.events)
        self._db.insert(_STEP, batch.step_rows)
        for statement in batch.statements:
            self._db.run(statement)
        for sql, rows in batch.inserts:
            self._db.insert(sql, rows)


class RunLog:
    """The rows and texts of one run, as its owner reads and queues them."""

    def __init__(self, journal: Journal, run_id: str) -> None:
        self.journal, self.id = journal, run_id
        self.number = journal.number(run_id)
        fence = journal.fence(run_id)
        self.resumed = fence > 1
        self.writer = Writer(journal.connect(only_writes=True), self.number, fence)
        self._recent: dict[str, StepRow] = {}
        self.results_found = count(1)  # counts those that came from a recording or an earlier run
        # Each instance of a fan-out brings the same long texts, which need hashing only once.
        self.keep = lru_cache(64)(self._keep)
        # Looks a text up by the name that `keep` returned.
        self.text = lru_cache(8)(partial(journal.text, self.number))

    def step(self, key: StepKey) -> "StepLog":
        return StepLog(self, key, self.journal.events_of_step(self.number, key) if self.resumed else [])

    def saved(self, key: str) -> StepRow | None:
        """The step as it was left before this resume, if it was ever attempted."""
        row = self.journal.step(self.number, key) if self.resumed else None
        return row if row and row.record.attempts else None

    def save(self, row: StepRow) -> None:
        record = row.record
        self.writer.batch().steps[record.key] = row
        if row.fan_out is None:
            if len(self._recent) >= RECENT_STEPS:
                self._recent.clear()
            self._recent[record.key] = row

    def forget(self, key: str) -> None:
        """Delete a fan-out's placeholder row, once its instances have rows of their own."""
        self.queue(("DELETE FROM steps WHERE run = ? AND key = ?", (self.number, key)))

    def queue(self, statement: Statement) -> None:
        self.writer.batch().statements.append(statement)

    def queue_rows(self, sql: str, rows: Sequence[Row]) -> None:
        self.writer.batch().inserts.append((sql, rows))

    async def rows(self, key: str, *, fanned: bool) -> Iterator[StepRow]:
        """The step `key`, or each instance of the fan-out `key` in item order."""
        if not fanned and key in self._recent:
            return iter([self._recent[key]])
        await self.writer.durable()
        if fanned:
            return self.journal.instances(self.number, key)
        return filter(None, [self.journal.step(self.number, key)])

    def charge(self, usage: Usage | None, cost: float | None, worst: float) -> None:
        batch = self.writer.batch()
        batch.cost += cost or worst
        batch.unpriced += cost is None
        if usage:
            batch.input += usage.input
            batch.output += usage.output
            batch.cached += usage.cache_read

    def keep_file(self, digest: str, data: bytes) -> None:
        """Runs share one copy, which is pruned with the last of them."""
        self.queue(("INSERT INTO file_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (self.number, digest)))
        self.queue(("INSERT INTO files VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, data)))

    def end(self, status: RunStatus, ending: Ending) -> None:
        # A long result, such as a large fan-out's, is stored in parts to keep peak memory low: the database
        # makes several copies of each value while writing it.
        if len(result := ending.result or "") > RESULT_PART:
            parts = [self._keep(result[at : at + RESULT_PART]) for at in range(0, len(result), RESULT_PART)]
            ending = replace(ending, result=None, result_parts=parts)
        sql = "UPDATE runs SET status = ?, ended_at = ?, ending = ? WHERE n = ?"
        self.queue((sql, (status, time.time(), encode(ending), self.number)))
        self.writer.close()

    def amend(self, ending: Ending) -> None:
        """For a run that has ended. Its status is left alone, since setting that fires `after:` triggers."""
        self.queue(("UPDATE runs SET ending = ? WHERE n = ?", (encode(ending), self.number)))

    def _keep(self, text: str) -> str:
        """Store `text` once, and return the name that events refer to it by."""
        name = digest(text)
        self.queue((ADD_TEXT, (self.number, name, text)))
        return name


class StepLog:
    """One step's events. It reads those from before this resume, and queues new ones."""

    __slots__ = ("_recorded", "key", "run")

    def __init__(self, run: RunLog, key: StepKey, events: Sequence[Event] = ()) -> None:
        self.run, self.key = run, key
        self._recorded = {event.key: event for event in events if event.key}

    def has(self, key: str) -> bool:
        return key in self._recorded

    def get(self, key: str, shape: type[B]) -> B | None:
        event = self._recorded.get(key)
        return event.read(shape) if event else None

    def all(self, shape: type[B], prefix: str = "") -> list[B]:
        events = (event for key, event in self._recorded.items() if key.startswith(prefix))
        return [body for event in events if (body := event.read(shape))]

    def bodies(self) -> Iterator[Body]:
        return (event.body for event in self._recorded.values())

    def write(self, key: str, body: Body, request: str | None = None, original: int | None = None) -> None:
        """`request` is the index entry under which a rerun finds it, and `original` the event it copies."""
        run = self.run
        row = (run.number, str(self.key), key, body.kind_name, time.time(), encode(body), request, original)
        run.writer.batch().events.append(row)

    async def commit(self, key: str, body: Body) -> None:
        self.write(key, body)
        await self.run.writer.durable()
