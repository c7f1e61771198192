"""The server's round: read the files, fire what is due, start what is queued, wake what waits."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from foldrun.journal.store import Journal
from foldrun.server.hub import Hub
from foldrun.server.triggers import causes, firing
from foldrun.server.triggers.catalogue import Flows, catalogue_of
from foldrun.server.triggers.starting import start_queued
from foldrun.server.triggers.waking import Alarms

ROUND_SECONDS = 0.25
FILES_SECONDS = 1
BROKEN_FLOW_SECONDS = 5
TIDY_SECONDS = 3600
log = logging.getLogger("foldrun.triggers")


async def keep_watch(hub: Hub) -> None:
    faults = Faults()
    while True:
        with faults.survived("opening the journal"), closing(Journal(hub.root)) as journal:
            watch = Watch(hub, journal)
            while True:
                await watch.round(time.time())
                await asyncio.sleep(ROUND_SECONDS)
        await asyncio.sleep(FILES_SECONDS)


class Faults:
    def __init__(self) -> None:
        self._last: dict[str, str] = {}

    @contextmanager
    def survived(self, doing: str) -> Iterator[None]:
        """A fault that comes back every round is told once."""
        try:
            yield
        except Exception as error:
            if self._last.get(doing) != repr(error):
                log.warning("foldrun: %s failed, and will be tried again: %r", doing, error)
            self._last[doing] = repr(error)
        else:
            self._last.pop(doing, None)


class Watch:
    """`journal` must be a connection that nothing else uses."""

    def __init__(self, hub: Hub, journal: Journal) -> None:
        self._hub, self._journal = hub, journal
        self._alarms, self._survived = Alarms(journal), Faults().survived
        self._flows: Flows | None = None
        self._read_at = self._tidied_at = 0.0
        self._held_at: dict[str, float] = {}

    async def round(self, now: float) -> None:
        with self._survived("reading the flows"):
            await self._read_files(now)
        with self._survived("looking for runs to wake"):
            for run_id in self._alarms.due(now):
                with self._survived(f"waking run {run_id}"):
                    self._hub.carry_on(run_id)
        if (flows := self._flows) is not None:
            with self._survived("firing schedules"):
                causes.fire_ticks(self._journal, flows, now)
            with self._survived("following runs that ended"):
                causes.fire_endings(self._journal, flows, now)
            with self._survived("reading the queue"):
                await self._start_queued(flows, now)
        if _has_passed(TIDY_SECONDS, self._tidied_at, now):
            self._tidied_at = now
            with self._survived("forgetting old fires"):
                firing.forget_old(self._journal, now)

    async def _read_files(self, now: float) -> None:
        if _has_passed(FILES_SECONDS, self._read_at, now):
            self._read_at = now
            flows = await asyncio.to_thread(catalogue_of(self._hub.root).current)
            if flows is not self._flows:
                causes.register(self._journal, flows, now)
                self._flows = flows

    async def _start_queued(self, flows: Flows, now: float) -> None:
        for (flow,) in list(
            self._journal.db.rows("SELECT DISTINCT flow FROM fires WHERE outcome = 'queued'")
        ):
            if _has_passed(BROKEN_FLOW_SECONDS, self._held_at.get(flow, 0), now):
                self._held_at[flow] = now
                with self._survived(f"starting {flow!r}"):
                    if await start_queued(self._hub, self._journal, flows, flow):
                        del self._held_at[flow]


def _has_passed(seconds: float, since: float, now: float) -> bool:
    return abs(now - since) >= seconds  # the clock may have been set back
