"""A limit in dollars that holds however many calls are in flight."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

# Dollars of slack, since a sum of floats can miss a round limit by a rounding error.
TOLERANCE = 1e-9
# Each call reserves up to this many times its likely cost, since later items can cost far more than the first
# ones, and many are in flight before one finishes.
MARGIN = 8


class Budget:
    def __init__(self, key: str, owner: str, limit: float, spent: float) -> None:
        self.key, self.owner, self.limit, self.spent = key, owner, limit, spent
        self.scope = ""  # the key of the nested flow that this budget limits; empty for the run's budget
        self.held = 0.0  # dollars reserved for open batches
        self._in_flight, self._reserved = 0, 0.0
        self._changed = asyncio.Event()

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.limit - TOLERANCE

    async def reserve(self, estimate: Callable[[], float]) -> float | None:
        """Wait until there is room for a call, and return what was set aside. None if the budget is spent."""
        while not self.is_spent:
            if self.has_room(dollars := estimate(), self._in_flight, self._reserved):
                self._in_flight, self._reserved = self._in_flight + 1, self._reserved + dollars
                return dollars
            await self._changed.wait()
        return None

    def has_room(self, dollars: float, in_flight: int, reserved: float) -> bool:
        """One call at a time may always start, or a small budget would allow none."""
        fits = self.spent + self.held + reserved + dollars <= self.limit + TOLERANCE
        return not self.is_spent and (not in_flight or fits)

    def spent_by_all(self) -> float:
        """On a cluster this includes what the other workers have spent."""
        return self.spent

    def settle(self, cost: float, reserved: float | None = None) -> None:
        """Count a cost. `reserved` is what was set aside for a call that has now ended."""
        self.spent += cost
        if reserved is not None:
            self._in_flight, self._reserved = self._in_flight - 1, self._reserved - reserved
        self._changed.set()
        self._changed = asyncio.Event()


class CostRange(Struct, frozen=True):
    """What is known of a request's cost before it is sent."""

    prompt: float
    worst: float  # dollars for the prompt plus the longest reply allowed
    is_capped: bool = False  # the user set that length, so the worst case is not far-fetched


class CallEstimate:
    """What the next call of one step may cost, going by that step's own calls so far."""

    def __init__(self) -> None:
        self._answers, self._beyond_prompt, self._dearest = 0, 0.0, 0.0

    def of(self, price: CostRange) -> float:
        if price.is_capped:
            return max(price.worst, self._dearest)
        likely = max(self._dearest, price.prompt + self._beyond_prompt)
        # After n whole conversations, there is a 1 in n + 1 chance that the next has a dearer call than any
        # so far. So at least that fraction of the worst case is reserved, however cheap those calls were.
        return max(likely, min(price.worst, likely * MARGIN), price.worst / (self._answers + 1))

    def learn(self, price: CostRange, cost: float, *, is_last: bool) -> None:
        """`is_last` if the reply called no tool. A call of a tool says little of the answer's cost."""
        self._answers += is_last
        self._dearest = max(self._dearest, cost)
        self._beyond_prompt = max(self._beyond_prompt, cost - price.prompt)
