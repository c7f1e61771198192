"""Limits the size of the files that steps hold at once, whatever the width of a fan-out."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

BYTES_AT_ONCE = 40_000_000  # a request takes several times its files' size while it is being sent


class MemoryLimit:
    def __init__(self) -> None:
        self._held = self._uncollected = 0
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        """Wait in line until there is room. One step may always start, however large its files are."""
        async with self._queue:
            while self._held and self._held + size > BYTES_AT_ONCE:
                self._freed.clear()
                await self._freed.wait()
            self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()
            # Parsers and tracebacks keep a file's bytes in reference cycles. Python's collector counts
            # objects and not bytes, so it would free them too late.
            self._uncollected += size
            if self._uncollected > BYTES_AT_ONCE:
                self._uncollected = 0
                gc.collect()
