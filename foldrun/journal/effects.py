"""The journal as the owner of a run uses it: look a result up, or get it and record it."""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import TypeVar

from msgspec.json import decode

from foldrun.journal.records import RunStatus
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, Event, StepRow, encode
from foldrun.journal.writer import Writer
from foldrun.messages import Usage

T = TypeVar("T")
RECENT_STEPS = 4096


def digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()


class RunLog:
    def __init__(self, journal: Journal, run_id: str) -> None:
        self.journal, self.id = journal, run_id
        self.number = journal.number(run_id)
        fence = journal.fence(run_id)
        self.resumed = fence > 1
        self.writer = Writer(journal.connect(), self.number, fence)
        self._recent: dict[str, StepRow] = {}
        # Each instance of a fan-out brings the same long texts, which need hashing only once.
        self.keep = lru_cache(64)(self._keep)

    def step(self, key: str) -> "StepLog":
        return StepLog(self, key, self.journal.events_of_step(self.number, key) if self.resumed else [])

    def saved(self, key: str) -> StepRow | None:
        """The step as an earlier drive of this run left it."""
        return self.journal.step(self.number, key) if self.resumed else None

    def save(self, row: StepRow) -> None:
        record = row.record
        self.writer.batch().steps[record.key] = (
            *(self.number, record.key, row.position, row.fan_out),
            *(record.status, encode(record), encode(row.state)),
        )
        if row.fan_out is None:
            if len(self._recent) >= RECENT_STEPS:
                self._recent.clear()
            self._recent[record.key] = row

    def forget(self, key: str) -> None:
        """Drop the row that stood for a whole fan-out, now that it has instances."""
        if self.resumed:
            sql = "DELETE FROM steps WHERE run = ? AND key = ?"
            self.writer.batch().statements.append((sql, (self.number, key)))

    async def rows(self, key: str, *, fanned: bool) -> Iterator[StepRow]:
        """The step `key`, or each instance of the fan-out `key` in item order."""
        if not fanned and key in self._recent:
            return iter([self._recent[key]])
        await self.writer.durable()
        if fanned:
            return self.journal.instances(self.number, key)
        return filter(None, [self.journal.step(self.number, key)])

    def charge(self, usage: Usage | None, cost: float | None) -> None:
        batch = self.writer.batch()
        batch.cost += cost or 0
        batch.unpriced += cost is None
        if usage:
            batch.input += usage.input
            batch.output += usage.output
            batch.cached += usage.cache_read

    def text(self, name: str) -> str:
        return self.journal.text(self.number, name)

    def end(self, status: RunStatus, ending: Ending) -> None:
        sql = "UPDATE runs SET status = ?, ended_at = ?, ending = ? WHERE n = ?"
        self.writer.batch().statements.append((sql, (status, time.time(), encode(ending), self.number)))
        self.writer.close()

    def _keep(self, text: str) -> str:
        """Store `text` once, and return the name that events refer to it by."""
        name = digest(text)
        sql = "INSERT INTO texts VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        self.writer.batch().statements.append((sql, (self.number, name, text)))
        return name


class StepLog:
    """The effects of one step, each under a key that is the same whenever the step is walked again."""

    __slots__ = ("_recorded", "key", "run")

    def __init__(self, run: RunLog, key: str, events: list[Event]) -> None:
        self.run, self.key = run, key
        self._recorded = {event.key: event for event in events if event.key}

    def has(self, key: str) -> bool:
        return key in self._recorded

    def get(self, key: str, shape: type[T]) -> T | None:
        event = self._recorded.get(key)
        return decode(event.data, type=shape) if event else None

    def of_kind(self, kind: str, shape: type[T]) -> list[T]:
        return [decode(event.data, type=shape) for event in self._recorded.values() if event.kind == kind]

    def write(self, key: str, kind: str, value: object) -> None:
        """Queue an event. One with no key is only for people to read."""
        self.run.writer.batch().events.append(
            (self.run.number, self.key, key, kind, time.time(), encode(value))
        )

    async def commit(self, key: str, kind: str, value: object) -> None:
        self.write(key, kind, value)
        await self.run.writer.durable()

    async def effect(self, key: str, kind: str, shape: type[T], perform: Callable[[], Awaitable[T]]) -> T:
        """The recorded result, or a new one that is on disk before anything can act on it."""
        if (recorded := self.get(key, shape)) is not None:
            return recorded
        value = await perform()
        await self.commit(key, kind, value)
        return value
