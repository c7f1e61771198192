"""The tries of all callers of one model: they share a limiter and an allowance of retries."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from foldrun.messages import Reply
from foldrun.providers.errors import Fault
from foldrun.providers.limiter import Limiter
from foldrun.providers.retry import LONGEST_WAIT, REST_SECONDS, delay_after

ALLOWANCE = 64  # retries after server errors, among all callers, between one reply and the next
MOST_EXCUSED = 50  # ends a request that is refused for its size while others are served


class Call:
    """One caller's way through its tries."""

    def __init__(self) -> None:
        self.tries = self.retries = self.excused = 0
        self.crowded = False  # whether its last try could have met others at the server
        self.replies_seen = 0


class Traffic:
    def __init__(self, width: int, retries: int) -> None:
        self.limiter = Limiter(width)
        self._retries = retries
        self._callers = self._replies = 0
        self._spent = 0  # of the allowance
        self._lone_refusals = 0  # busy answers in a row, with one call at a time
        self._scout: Call | None = None  # retries for everybody once the allowance is spent
        self._given_up_until = 0.0  # after a scout has failed
        self._news = asyncio.Event()

    def enter(self) -> Call:
        self._callers += 1
        call = Call()
        call.replies_seen = self._replies
        return call

    def leave(self, call: Call, *, answered: bool) -> None:
        self._callers -= 1
        if answered and not self._callers:
            self.limiter.reopen()  # the crowd that was too much has gone
        if call is self._scout:
            self._recall_scout()

    async def send(self, call: Call, attempt: Callable[[], Awaitable[Reply]]) -> Reply:
        """One try, when its turn has come. Raises Fault."""
        if refusal := await self.limiter.acquire():
            final = Fault(refusal.kind, refusal.words, status=refusal.status)
            final.retryable = False
            raise final
        wave, limit = self.limiter.wave, self.limiter.limit
        call.tries += 1
        try:
            reply = await attempt()
        except Fault as fault:
            call.crowded = limit > 1 and self._callers > 1
            if fault.kind == "busy":
                self._slow_down(call, fault, wave)
            raise
        else:
            self._replies += 1
            self._spent, self._lone_refusals, self._given_up_until = 0, 0, 0
            self.limiter.grow()
            if self._scout:
                self._recall_scout()
            return reply
        finally:
            self.limiter.release()

    async def delay(self, call: Call, fault: Fault) -> float | None:
        """Seconds to wait before the next try, or None to give up."""
        others_served, call.replies_seen = call.replies_seen < self._replies, self._replies
        if fault.kind == "busy" and (call.crowded or others_served) and call.excused < MOST_EXCUSED:
            # The price of finding the server's limit is not charged to whoever happened to meet it.
            call.excused += 1
            return delay_after(fault, 0, self._retries)
        delay = delay_after(fault, call.retries, self._retries)
        call.retries += 1
        if delay is None:
            if call is self._scout:
                self._given_up_until = monotonic() + REST_SECONDS
            return None
        return delay if fault.kind == "busy" or await self._allowed(call) else None

    def _slow_down(self, call: Call, fault: Fault, wave: int) -> None:
        wait = fault.wait if fault.wait and fault.wait <= LONGEST_WAIT else 0
        self.limiter.shrink(wave, self._callers, wait)
        if self._callers > 1 and not call.crowded and fault.retryable:
            # Down to one at a time, the whole queue backs off and gives up as one caller would.
            delay = delay_after(fault, self._lone_refusals, self._retries)
            self._lone_refusals += 1
            if delay is None and self._retries:
                self.limiter.turn_away(fault)
            wait = max(wait, delay or 0)
        if wait:
            self.limiter.pause(wait)

    async def _allowed(self, call: Call) -> bool:
        while self._spent >= ALLOWANCE and self._callers > 1 and call is not self._scout:
            if monotonic() < self._given_up_until:
                return False
            if self._scout:
                await self._news.wait()
            else:
                self._scout = call
        self._spent += 1
        return True

    def _recall_scout(self) -> None:
        self._scout = None
        self._news.set()
        self._news = asyncio.Event()
