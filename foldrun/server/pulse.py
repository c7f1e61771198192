"""Tells event streams when their run has changed, with one query however many there are."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from foldrun.journal.database import JournalError, Row
from foldrun.server.hub import Hub

BEAT_SECONDS = 0.05
_SIGNS = """SELECT n, status, fence,
    (SELECT max(seq) FROM events WHERE run = n),
    (SELECT count(*) || ' ' || count(*) FILTER (WHERE status = 'running')
        || ' ' || count(*) FILTER (WHERE status = 'waiting')
        || ' ' || count(*) FILTER (WHERE status = 'completed') FROM steps WHERE run = n),
    (SELECT count(*) || ' ' || count(decision) FROM gates WHERE run = n),
    (SELECT count(*) || ' ' || count(audience) FROM messages WHERE run = n),
    (SELECT count(*) FROM tokens)
FROM runs WHERE n IN ({})"""


class Pulse:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._listeners: dict[asyncio.Event, int] = {}

    @contextmanager
    def listening(self, run: int) -> Iterator[asyncio.Event]:
        self._listeners[changed := asyncio.Event()] = run
        try:
            yield changed
        finally:
            del self._listeners[changed]

    async def keep(self) -> None:
        before: dict[int, Row] = {}
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            runs = list(set(self._listeners.values()))
            with suppress(JournalError):  # each stream's own next read reports it
                now = await asyncio.to_thread(self._signs, runs) if runs else {}
                for changed, run in self._listeners.items():
                    if now.get(run) != before.get(run):
                        changed.set()
                before = now

    def _signs(self, runs: list[int]) -> dict[int, Row]:
        sql = _SIGNS.format(", ".join(f"{run:d}" for run in runs))
        return {row[0]: row for row in self._hub.journal().db.rows(sql)}
