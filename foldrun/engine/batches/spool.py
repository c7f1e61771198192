"""The calls that wait to be sent. Their bodies may not fit in memory, so they go in a nameless file."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from msgspec import Struct

from foldrun.engine.budget import Budget
from foldrun.journal.batches import BatchedCall
from foldrun.providers.batches import BatchApi, LargeBody
from foldrun.providers.endpoint import Endpoint

PART_BYTES = 256 * 1024


class QueuedCall(Struct, gc=False):
    call: BatchedCall
    agent: str
    budgets: tuple[Budget, ...]
    likely: float  # the call's likely cost, in dollars
    offset: int = 0
    size: int = 0


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder, self._end = folder, 0
        # By endpoint, and by model where a batch takes only one.
        self.queues: defaultdict[tuple[Endpoint, str], list[QueuedCall]] = defaultdict(list)

    @cached_property
    def _file(self) -> IO[bytes]:
        return TemporaryFile(dir=self._folder)

    def add(self, endpoint: Endpoint, queued: QueuedCall, body: bytes) -> None:
        queued.offset, queued.size = self._end, self._file.write(body)
        self._end += queued.size
        self.queues[endpoint, "" if endpoint.batch_api.mixes_models else queued.call.model].append(queued)

    def drop(self, is_dropped: Callable[[str], bool]) -> bool:
        """Takes out the calls of those steps, and says whether there were any."""
        before = sum(map(len, self.queues.values()))
        for queue in self.queues.values():
            queue[:] = [queued for queued in queue if not is_dropped(queued.call.step)]
        return sum(map(len, self.queues.values())) < before

    def lines(self, api: BatchApi, token: str, calls: list[QueuedCall]) -> LargeBody:
        """A call's id is the token and its place in the list."""

        def parts() -> Iterator[bytes]:
            part = bytearray()
            for index, queued in enumerate(calls):
                self._file.seek(queued.offset)
                part += api.separator if index else b""
                part += api.line(f"{token}-{index}", self._file.read(queued.size))
                if len(part) >= PART_BYTES or index == len(calls) - 1:
                    yield bytes(part)
                    part.clear()

        framing = sum(len(api.line(f"{token}-{index}", b"")) for index in range(len(calls)))
        size = framing + sum(queued.size for queued in calls) + len(api.separator) * (len(calls) - 1)
        return LargeBody(size, parts)

    def close(self) -> None:
        self.queues.clear()
        if self._end:
            self._file.close()
