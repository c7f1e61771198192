"""Calls that start together all miss a provider's prompt cache, so one goes ahead of the others."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager


class WarmUp:
    """Shared by the items of one step. Only paid calls pass here, since a reused reply warms nothing."""

    def __init__(self) -> None:
        self._has_begun, self._ended = False, asyncio.Event()

    @asynccontextmanager
    async def turn(self, off_the_clock: Callable[[], AbstractContextManager[None]]) -> AsyncIterator[None]:
        if self._has_begun and not self._ended.is_set():
            with off_the_clock():
                await self._ended.wait()
        self._has_begun = True
        try:
            yield
        finally:
            self._ended.set()
