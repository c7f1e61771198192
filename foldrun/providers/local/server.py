"""`provider: local`: an ordinary endpoint, whose server is a child process that starts at the first call."""

import asyncio
import os
import re
import secrets
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path

import msgspec

from foldrun.diagnostics import UserError, missing_extra
from foldrun.messages import Usage
from foldrun.providers import local
from foldrun.providers.credential import Credential
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.target import Target
from foldrun.providers.transport import Transport
from foldrun.system.processes import ChildProcess, child_process

# -P keeps a workspace's own numpy.py or gguf.py from being imported.
WORKER = (sys.executable, "-P", "-m", "foldrun.providers.local.worker")
# llama.cpp starts a line with a time and a level; the first error is the cause, the rest follow from it.
LOGGED_ERROR = re.compile(r"^[\d.]+ E (?:\w+: )?(.+)", re.MULTILINE)


class LocalServer:
    """A llama.cpp server on loopback. Its process also downloads the model, so stopping it ends that too."""

    def __init__(self, model: str, on_download: local.OnDownload) -> None:
        self.model = model
        self.token = secrets.token_urlsafe(32)
        self._on_download = on_download
        self._starting = asyncio.Lock()
        self._running = AsyncExitStack()
        self._worker: ChildProcess | None = None
        self._base_url = ""
        self._failure: UserError | None = None

    async def start(self) -> str:
        """The base URL, once the model answers. A server that has died is started again."""
        earlier_failure = self._failure
        async with self._starting:
            # Callers that waited during a failed start share its error, rather than each starting again.
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure
            if self._worker is None or self._worker.is_over:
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
        self._worker = None
        await self._running.aclose()

    async def _launch(self) -> str:
        worker = self._worker = await self._running.enter_async_context(
            child_process(WORKER, Path(), os.environ)
        )
        # The worker's stdin is left open, since the worker takes its closing to mean that foldrun has exited.
        worker.write(msgspec.json.encode(local.ServeModel(self.model, self.token)).decode() + "\n")
        while not worker.is_over:
            for line in await worker.lines(60):
                match msgspec.json.decode(line, type=local.WorkerMessage):
                    case local.Downloading(label, done, total):
                        self._on_download(label, done, total)
                    case local.Listening(address):
                        return f"{address}/v1"
                    case local.StartFailed(message, hint):
                        await self.stop()  # the log is complete only once the process has ended
                        cause = LOGGED_ERROR.search(worker.stderr)
                        raise UserError(f"{message}: {cause[1].strip()}" if cause else message, hint)
        await self.stop()
        ending = f"ended by signal {-worker.code}" if worker.code < 0 else f"exit code {worker.code}"
        last_line = worker.stderr.strip().rpartition("\n")[2]
        raise UserError(
            f"the local model {self.model} stopped while starting: {last_line or ending}",
            "check that the file is a whole GGUF model and that it fits in memory, or choose a smaller one",
        )


class EmbeddedEndpoint(Endpoint):
    def __init__(
        self, target: Target, credential: Credential, server_for: Callable[[str], LocalServer]
    ) -> None:
        super().__init__(target, credential)
        self.label = f"local (the embedded model), {target.why}"
        self.concurrency = target.settings.concurrency or local.CONCURRENCY
        self._models = target.settings.models or {"default": local.DEFAULT_MODEL}
        self._server_for = server_for
        self._transports: dict[str, Transport] = {}

    def require_installed(self) -> None:
        if not all(map(find_spec, local.EXTRA_MODULES)):
            missing = missing_extra("local", f"the embedded model, chosen {self._target.why},")
            hint = f"{missing.hint}; or use a provider by its key, such as ANTHROPIC_API_KEY"
            raise UserError(missing.message, hint)

    def widen(self, width: int) -> None:
        """The embedded server has a fixed number of slots."""

    def cost(self, model_id: str, usage: Usage | None) -> float | None:
        """A free model costs nothing even when the usage is unknown."""
        return super().cost(model_id, usage or Usage())

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def _server(self, model_id: str) -> tuple[Transport, dict[str, str]]:
        server = self._server_for(model_id)
        base_url = await server.start()
        if base_url not in self._transports:
            # There is no read timeout: a CPU can take very long over a long prompt, and a server that dies is
            # noticed anyway.
            self._transports[base_url] = Transport(base_url, None, use_proxy=False)
        return self._transports[base_url], self._target.headers | {"authorization": f"Bearer {server.token}"}
