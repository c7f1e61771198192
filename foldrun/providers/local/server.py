"""Starts and stops the process that fetches and serves the embedded model."""

import asyncio
import re
import secrets
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import assert_never

import msgspec

from foldrun.diagnostics import UserError
from foldrun.providers.local.protocol import Downloading, Failed, Listening, Report, Serve

# -P keeps a workspace's own numpy.py or gguf.py from being imported.
WORKER = (sys.executable, "-P", "-m", "foldrun.providers.local.worker")
LOG_TAIL_BYTES = 8192
# llama.cpp starts a line with a time and a level; the first error is the cause, the rest follow from it.
LOGGED_ERROR = re.compile(r"^[\d.]+ E (?:\w+: )?(.+)", re.MULTILINE)


class LocalServer:
    """A llama.cpp server on loopback. Downloading happens in its process too, so cancelling ends that."""

    def __init__(self, model: str, on_download: Callable[[str, int, int], None]) -> None:
        self.model = model
        self.token = secrets.token_urlsafe(32)
        self._on_download = on_download
        self._starting = asyncio.Lock()
        self._worker: _Worker | None = None
        self._base_url = ""
        self._failure: UserError | None = None

    async def start(self) -> str:
        """The base URL, once the model answers. A server that has died is started again."""
        earlier_failure = self._failure
        async with self._starting:
            # Those who queued behind a failed start share its error rather than each trying in turn.
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure
            if self._worker is None or self._worker.has_exited:
                await self.stop()
                try:
                    self._base_url = await self._launch()
                except BaseException as error:
                    if isinstance(error, UserError):
                        self._failure = error
                    await self.stop()
                    raise
            return self._base_url

    async def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            await worker.end()

    async def _launch(self) -> str:
        worker = self._worker = await _Worker.spawn()
        worker.send(Serve(self.model, self.token))
        while report := await worker.receive():
            match report:
                case Downloading(label, done, total):
                    self._on_download(label, done, total)
                case Listening(address):
                    return f"{address}/v1"
                case Failed(message, hint):
                    cause = LOGGED_ERROR.search(await worker.end())
                    raise UserError(f"{message}: {cause[1].strip()}" if cause else message, hint)
                case _:
                    assert_never(report)
        last_words = (await worker.end()).strip().rpartition("\n")[2]
        raise UserError(
            f"the local model {self.model} stopped while starting: {last_words or worker.exit_reason}",
            "check that the file is a whole GGUF model and that it fits in memory, or choose a smaller one",
        )


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._log = asyncio.create_task(self._read_log())

    @classmethod
    async def spawn(cls) -> "_Worker":
        pipe = asyncio.subprocess.PIPE
        # A session of its own, or Ctrl-C would reach it first and look like a failed model call.
        return cls(
            await asyncio.create_subprocess_exec(
                *WORKER, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        )

    @property
    def has_exited(self) -> bool:
        return self._process.returncode is not None

    @property
    def exit_reason(self) -> str:
        code = self._process.returncode or 0
        return f"ended by signal {-code}" if code < 0 else f"exit code {code}"

    def send(self, request: Serve) -> None:
        # The pipe stays open: the worker takes its closing to mean that this process is gone.
        assert self._process.stdin is not None
        self._process.stdin.write(msgspec.json.encode(request) + b"\n")

    async def receive(self) -> Report | None:
        """The next report, or None once the process has exited."""
        assert self._process.stdout is not None
        line = await self._process.stdout.readline()
        if line.endswith(b"\n"):
            report: Report = msgspec.json.decode(line, type=Report)
            return report
        await self._process.wait()
        return None

    async def end(self) -> str:
        """Ends the process and returns the last of its log."""
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
        return await self._log

    async def _read_log(self) -> str:
        assert self._process.stderr is not None
        tail: deque[int] = deque(maxlen=LOG_TAIL_BYTES)
        while chunk := await self._process.stderr.read(LOG_TAIL_BYTES):
            tail.extend(chunk)
        return bytes(tail).decode(errors="replace")
