"""How many calls of one model may be in flight: fewer after a busy answer, more again after replies."""

import asyncio
from collections import deque
from time import monotonic

from foldrun.providers.errors import Fault

CAUTION_SECONDS = 5  # for so long after a pause, the width that was refused is not tried again


class Limiter:
    """Callers are served in the order in which they came."""

    def __init__(self, ceiling: int) -> None:
        self.ceiling = self.limit = ceiling
        self.wave = 0  # calls that started under one limit; their refusals shrink it only once
        self._active = 0
        self._waiting: deque[asyncio.Future[Fault | None]] = deque()
        self._pause: asyncio.TimerHandle | None = None
        self._refused_width, self._cautious_until = 0, 0.0
        self._replies, self._growth = 0, 1

    async def acquire(self) -> Fault | None:
        """Takes a slot, or gives the fault with which the queue was turned away."""
        if self._active < self.limit and not self._waiting and not self._pause:
            self._active += 1
            return None
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            fault: Fault | None = await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.result() is None:
                self.release()
            raise
        return fault

    def release(self) -> None:
        self._active -= 1
        self._admit()

    def widen(self, ceiling: int) -> None:
        if ceiling > self.ceiling:
            self.limit = ceiling if self.limit == self.ceiling else self.limit
            self.ceiling = ceiling
            self._admit()

    def shrink(self, wave: int, callers: int, wait: float) -> None:
        if wave == self.wave:
            self.wave += 1
            self._refused_width = min(self.limit, callers)
            self._cautious_until = monotonic() + wait + CAUTION_SECONDS
            self.limit = max(1, self._refused_width // 2)
            self._replies, self._growth = 0, 1

    def grow(self) -> None:
        """Count a reply. Each full round of them adds twice as many slots as the round before."""
        self._replies += 1
        if self.limit < self.ceiling and self._replies >= self.limit:
            cautious = monotonic() < self._cautious_until
            most = max(self.limit, self._refused_width - 1) if cautious else self.ceiling
            self.limit = min(self.limit + self._growth, most)
            self._replies, self._growth = 0, 1 if self.limit == most else 2 * self._growth

    def reopen(self) -> None:
        self.limit = self.ceiling

    def pause(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        if self._pause:
            until = max(until, self._pause.when())
            self._pause.cancel()
        self._pause = loop.call_at(until, self._resume)

    def turn_away(self, fault: Fault) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(fault)

    def _resume(self) -> None:
        self._pause = None
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._active < self.limit and not self._pause:
            if not (turn := self._waiting.popleft()).done():
                self._active += 1
                turn.set_result(None)
