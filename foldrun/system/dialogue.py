"""A process that is read line by line while it runs, and may be written to meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.system import process_groups

LONGEST_LINE = 32_000_000  # bytes
STDERR_KEPT = 20_000  # bytes, from the end
GRACE_SECONDS = 2


class Dialogue(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._partial, self._stderr = bytearray(), bytearray()
        self._news, self._exited, self._drained = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.overflowed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport
        process_groups.watch(transport.get_pid())

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr += data
            del self._stderr[:-STDERR_KEPT]
            return
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            self._lines += bytes(self._partial + whole).split(b"\n")
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > LONGEST_LINE:
            self._partial.clear()
            self.overflowed = True
        self._news.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._lines += [bytes(self._partial)] * bool(self._partial)
            self._drained.set()

    def process_exited(self) -> None:
        self._exited.set()
        self._news.set()

    @property
    def is_over(self) -> bool:
        return self._exited.is_set() or self.overflowed

    @property
    def code(self) -> int:
        return self._transport.get_returncode() or 0

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace")

    async def lines(self, patience: float) -> list[str]:
        """What it has printed since the last call, waiting that long at most for something."""
        if not self._lines and not self.is_over:
            await _within(patience, self._news)
        self._news.clear()
        lines, self._lines = self._lines, []
        return [line.decode(errors="replace").removesuffix("\r") for line in lines]

    def write(self, text: str) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(text.encode(errors="replace"))

    def close_stdin(self) -> None:
        self._stdin.close()

    async def end(self) -> None:
        """Leave nothing of it behind. It is given a moment to save its session first."""
        leader = self._transport.get_pid()
        try:
            if not self._exited.is_set():
                process_groups.ask_to_stop(leader)
                await _within(GRACE_SECONDS, self._exited)
        finally:
            process_groups.kill(leader)
            try:
                await self._exited.wait()
                await _within(GRACE_SECONDS, self._drained)
            finally:
                self._transport.close()

    @property
    def _stdin(self) -> asyncio.WriteTransport:
        pipe = self._transport.get_pipe_transport(0)
        assert isinstance(pipe, asyncio.WriteTransport)
        return pipe


@asynccontextmanager
async def dialogue(argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> AsyncIterator[Dialogue]:
    loop = asyncio.get_running_loop()
    starting = asyncio.ensure_future(
        loop.subprocess_exec(Dialogue, *argv, cwd=cwd, env=env, start_new_session=True)
    )
    try:
        # Shielded: cancelled halfway, asyncio would kill the process but not what it had started.
        _, process = await asyncio.shield(starting)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot start {argv[0]}: {error}") from error
    except asyncio.CancelledError:
        with suppress(OSError, ValueError):
            await (await starting)[1].end()
        raise
    try:
        yield process
    finally:
        await process.end()


async def _within(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
