"""When a call of a model may go out or be tried again: backoff, and limits that all its callers share."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from random import uniform
from time import monotonic

from foldrun.messages import Reply
from foldrun.providers.errors import Fault

DEFAULT_RETRIES = 6
LONGEST_BACKOFF = 30
LONGEST_WAIT = 600  # seconds; if a provider asks for a longer wait, the call fails and can be resumed later
COOLDOWN_SECONDS = 60  # how long a provider that stayed down is left alone before it is tried again
# For this long after a pause, fewer calls go out at once than the number that the provider refused.
CAUTION_SECONDS = 5
# The retries after server errors that all callers may make together, until one of them gets a reply.
SHARED_RETRIES = 64
# A "busy" error that other calls caused does not count as a retry, up to this many times. Without the cap, a
# request that is always refused for its size would be retried for as long as other calls succeed.
MOST_FREE_RETRIES = 50


def delay_after(fault: Fault, retries_made: int, retries: int) -> float | None:
    """Seconds to wait before the next try, or None to give up."""
    if not fault.retryable or retries_made >= retries:
        return None
    if fault.wait is not None:
        # Wait at least as long as the provider asked, plus a random part, so that a fan-out's calls do not
        # all retry at once.
        return fault.wait * uniform(1, 1.1) if fault.wait <= LONGEST_WAIT else None
    return min(_first_delay(fault) * 2.0 ** min(retries_made, 16), LONGEST_BACKOFF) * uniform(0.75, 1)


def _first_delay(fault: Fault) -> float:
    if not fault.reached:
        return 0.1  # an address that answers nothing is usually a mistake, which should be reported soon
    if fault.per_minute:
        return 2  # seconds; the default retries then last until the per-minute limit resets
    return 0.5 if fault.kind == "busy" else 0.25


class Limiter:
    """A first-come semaphore whose limit halves after a busy answer, and grows again with replies."""

    def __init__(self, ceiling: int) -> None:
        self.ceiling = self.limit = ceiling
        # Counts how often the limit was halved, so that calls which are refused together halve it only once.
        self.generation = 0
        self._active = 0
        self._waiting: deque[asyncio.Future[Fault | None]] = deque()
        self._pause: asyncio.TimerHandle | None = None
        self._refused_width, self._cautious_until = 0, 0.0
        self._replies, self._growth = 0, 1

    async def acquire(self) -> Fault | None:
        """Takes a slot, or gives the fault that `fail_waiting` was called with."""
        if self._active < self.limit and not self._waiting and not self._pause:
            self._active += 1
            return None
        slot = asyncio.get_running_loop().create_future()
        self._waiting.append(slot)
        try:
            fault: Fault | None = await slot
        except asyncio.CancelledError:
            if not slot.cancelled() and slot.result() is None:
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

    def shrink(self, generation: int, callers: int, wait: float) -> None:
        if generation == self.generation:
            self.generation += 1
            self._refused_width = min(self.limit, callers)
            self._cautious_until = monotonic() + wait + CAUTION_SECONDS
            self.limit = max(1, self._refused_width // 2)
            self._replies, self._growth = 0, 1

    def grow(self) -> None:
        """Count a reply. After `limit` of them, add twice as many slots as were added the time before."""
        self._replies += 1
        if self.limit < self.ceiling and self._replies >= self.limit:
            cautious = monotonic() < self._cautious_until
            most = max(self.limit, self._refused_width - 1) if cautious else self.ceiling
            self.limit = min(self.limit + self._growth, most)
            self._replies, self._growth = 0, 1 if self.limit == most else 2 * self._growth

    def pause(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        if self._pause:
            until = max(until, self._pause.when())
            self._pause.cancel()
        self._pause = loop.call_at(until, self._resume)

    def fail_waiting(self, fault: Fault) -> None:
        while self._waiting:
            if not (slot := self._waiting.popleft()).done():
                slot.set_result(fault)

    def _resume(self) -> None:
        self._pause = None
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._active < self.limit and not self._pause:
            if not (slot := self._waiting.popleft()).done():
                self._active += 1
                slot.set_result(None)


class CallTries:
    """One call's count of its tries."""

    def __init__(self, replies_seen: int) -> None:
        self.tries = self.retries = self.free_retries = 0
        self.overlapped = False  # whether its last try may have been at the server together with others
        self.replies_seen = replies_seen


class CallQueue:
    """The calls of one model on one endpoint. They share a limiter, and their retries after server errors.

    Once the shared retries are spent, one caller goes on retrying as a probe, and the others wait for it.
    """

    def __init__(self, width: int, retries: int) -> None:
        self.limiter = Limiter(width)
        self._retries = retries
        self.callers = self._replies = self._shared_retries_spent = 0
        self._serial_refusals = 0  # busy answers in a row, with one call at a time
        self._probe: CallTries | None = None
        self._probe_ended = asyncio.Event()
        self._no_retries_until = 0.0  # when retries may start again, after the probe call has given up

    @contextmanager
    def join(self) -> Iterator[CallTries]:
        call = CallTries(self._replies)
        self.callers += 1
        try:
            yield call
            if self.callers == 1:  # the last caller has its reply, so the overload is over
                self.limiter.limit = self.limiter.ceiling
        finally:
            self.callers -= 1
            if call is self._probe:
                self._end_probe()

    async def send(self, call: CallTries, try_once: Callable[[], Awaitable[Reply]]) -> Reply:
        """One try, once the limiter allows it. Raises Fault."""
        if refusal := await self.limiter.acquire():
            final = Fault(refusal.kind, refusal.words, status=refusal.status)
            final.retryable = False
            raise final
        generation, limit = self.limiter.generation, self.limiter.limit
        call.tries += 1
        try:
            reply = await try_once()
        except Fault as fault:
            call.overlapped = limit > 1 and self.callers > 1
            if fault.kind == "busy":
                self._slow_down(call, fault, generation)
            raise
        else:
            self._replies += 1
            self._shared_retries_spent, self._serial_refusals, self._no_retries_until = 0, 0, 0
            self.limiter.grow()
            if self._probe:
                self._end_probe()
            return reply
        finally:
            self.limiter.release()

    async def delay(self, call: CallTries, fault: Fault) -> float | None:
        """Seconds to wait before the next try, or None to give up."""
        others_served, call.replies_seen = call.replies_seen < self._replies, self._replies
        others_to_blame = fault.kind == "busy" and (call.overlapped or others_served)
        if others_to_blame and call.free_retries < MOST_FREE_RETRIES:
            call.free_retries += 1
            return delay_after(fault, 0, self._retries)
        delay = delay_after(fault, call.retries, self._retries)
        call.retries += 1
        if delay is None:
            if call is self._probe:
                self._no_retries_until = monotonic() + COOLDOWN_SECONDS
            return None
        return delay if fault.kind == "busy" or await self._take_shared_retry(call) else None

    def _slow_down(self, call: CallTries, fault: Fault, generation: int) -> None:
        wait = fault.wait if fault.wait and fault.wait <= LONGEST_WAIT else 0
        self.limiter.shrink(generation, self.callers, wait)
        if self.callers > 1 and not call.overlapped and fault.retryable:
            # The provider is busy even with one call at a time. So all waiting calls share one backoff, and
            # fail together when its retries run out.
            delay = delay_after(fault, self._serial_refusals, self._retries)
            self._serial_refusals += 1
            if delay is None and self._retries:
                self.limiter.fail_waiting(fault)
            wait = max(wait, delay or 0)
        if wait:
            self.limiter.pause(wait)

    async def _take_shared_retry(self, call: CallTries) -> bool:
        while self._shared_retries_spent >= SHARED_RETRIES and self.callers > 1 and call is not self._probe:
            if monotonic() < self._no_retries_until:
                return False
            if self._probe:
                await self._probe_ended.wait()
            else:
                self._probe = call
        self._shared_retries_spent += 1
        return True

    def _end_probe(self) -> None:
        self._probe = None
        self._probe_ended.set()
        self._probe_ended = asyncio.Event()
