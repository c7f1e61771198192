"""The endpoints of one process, and the connections and servers behind them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.catalog.settings import ProviderSettings
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.target import resolve, stated_keys

if TYPE_CHECKING:
    from foldrun.providers.local.server import LocalServer

UNSET = ProviderSettings()


class Providers:
    def __init__(
        self,
        variable: Callable[[str], str | None],
        protect: Callable[[str], None],
        on_download: Callable[[str, int, int], None],
        root: Path = Path(),
    ) -> None:
        """`variable` looks a name up, and `protect` is told every key that must be masked."""
        self._root = root
        self._variable, self._protect, self._on_download = variable, protect, on_download
        self._endpoints: list[tuple[ProviderSettings, Endpoint]] = []  # settings cannot be hashed
        self._servers: dict[str, LocalServer] = {}

    def endpoint(self, settings: ProviderSettings | None) -> Endpoint:
        """Does no I/O. Equal settings share one endpoint; unusable ones raise UserError."""
        settings = replace(settings or UNSET, fallback=None)
        for known, endpoint in self._endpoints:
            if known == settings:
                return endpoint
        target = resolve(settings, self._variable)
        for secret in target.secrets:
            self._protect(secret)
        if target.settings.name == "local":
            from foldrun.providers.embedded import EmbeddedEndpoint

            endpoint = EmbeddedEndpoint(target, self._serve)
        else:
            endpoint = Endpoint(target)
        self._endpoints.append((settings, endpoint))
        return endpoint

    def withhold_keys(self, settings: ProviderSettings) -> None:
        """Protect the keys of a provider and its fallbacks, whether or not they will be called."""
        for key in filter(None, stated_keys(settings, self._variable)):
            self._protect(key)
        if settings.fallback:
            self.withhold_keys(settings.fallback)

    async def aclose(self) -> None:
        for _, endpoint in self._endpoints:
            await endpoint.aclose()
        while self._servers:
            await self._servers.popitem()[1].stop()

    async def _serve(self, model_id: str) -> tuple[str, str]:
        if model_id not in self._servers:
            from foldrun.providers.local.server import LocalServer

            file = self._root / model_id
            model = str(file) if os.path.isfile(file) else model_id
            self._servers[model_id] = LocalServer(model, self._on_download)
            self._protect(self._servers[model_id].token)
        server = self._servers[model_id]
        return await server.start(), server.token
