"""The endpoints of one run, and which of them have failed, so that another candidate is asked instead."""

import os
from collections import Counter
from collections.abc import Callable
from math import inf
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.catalog.providers import ProviderSettings
from foldrun.providers.choice import Variables
from foldrun.providers.credential import Credential
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.errors import ProviderError
from foldrun.providers.retry import COOLDOWN_SECONDS
from foldrun.providers.target import resolve, stated_keys

if TYPE_CHECKING:
    from foldrun.providers.local.server import LocalServer

# After this many refusals in a row of its key or credit, a provider is not asked even as a last resort.
MOST_REFUSALS = 8
OutageScope = tuple[Endpoint, str | None]  # the model, or None for every model


class Providers:
    def __init__(
        self,
        variables: Variables,
        protect: Callable[[str], None],
        on_download: Callable[[str, int, int], None],
        root: Path = Path(),
    ) -> None:
        """`protect` is told every key that must be masked."""
        self._variables, self._protect, self._on_download, self._root = variables, protect, on_download, root
        self._endpoints: list[tuple[ProviderSettings, Endpoint]] = []  # settings cannot be hashed
        self._servers: dict[str, LocalServer] = {}

    def endpoint(self, settings: ProviderSettings | None) -> Endpoint:
        """Does no I/O. Equal settings share one endpoint; unusable ones raise UserError."""
        settings = replace(settings or ProviderSettings(), fallback=None)
        for known, endpoint in self._endpoints:
            if known == settings:
                return endpoint
        target = resolve(settings, self._variables)
        for secret in target.secrets:
            self._protect(secret)
        credential = Credential(target, self._protect, self._root)
        if target.is_embedded:
            from foldrun.providers.local.server import EmbeddedEndpoint

            endpoint = EmbeddedEndpoint(target, credential, self._local_server)
        else:
            endpoint = Endpoint(target, credential)
        self._endpoints.append((settings, endpoint))
        return endpoint

    def withhold_keys(self, settings: ProviderSettings) -> None:
        """Protect the keys of a provider and its fallbacks, whether or not they will be called."""
        for key in filter(None, stated_keys(settings, self._variables)):
            self._protect(key)
        if settings.fallback:
            self.withhold_keys(settings.fallback)

    async def aclose(self) -> None:
        for _, endpoint in self._endpoints:
            await endpoint.aclose()
        while self._servers:
            await self._servers.popitem()[1].stop()

    def _local_server(self, model_id: str) -> "LocalServer":
        """Endpoints with different settings share a model's server, so that the model is loaded once."""
        if model_id not in self._servers:
            from foldrun.providers.local.server import LocalServer

            file = self._root / model_id
            model = str(file) if os.path.isfile(file) else model_id
            self._servers[model_id] = LocalServer(model, self._on_download)
            self._protect(self._servers[model_id].token)
        return self._servers[model_id]


class Outages:
    """A refused key or an exhausted quota lasts for the run; any other failure lasts for a cooldown."""

    def __init__(self) -> None:
        self._outages: dict[OutageScope, tuple[ProviderError, float]] = {}  # why, and until when
        self._refusals: Counter[Endpoint] = Counter()

    def is_up(self, endpoint: Endpoint, model: str) -> bool:
        return all(self._outages[scope][1] <= monotonic() for scope in self._scopes(endpoint, model))

    def known_error(self, endpoint: Endpoint, model: str, *, last_resort: bool) -> ProviderError | None:
        """The error that rules the model out for now. After a cooldown, one caller may try it again."""
        for scope in self._scopes(endpoint, model):
            cause, until = self._outages[scope]
            if until <= monotonic():
                self._outages[scope] = cause, monotonic() + COOLDOWN_SECONDS
            elif not last_resort or self._refusals[endpoint] >= MOST_REFUSALS:
                return cause
        return None

    def failed(self, endpoint: Endpoint, model: str, error: ProviderError) -> None:
        scope = (endpoint, None if error.every_model else model)
        if error.kind in ("auth", "quota"):
            self._outages[scope] = error, inf
            self._refusals[endpoint] += error.every_model
        elif scope not in self._outages or self._outages[scope][1] < inf:
            self._outages[scope] = error, monotonic() + COOLDOWN_SECONDS

    def answered(self, endpoint: Endpoint, model: str) -> None:
        for scope in self._scopes(endpoint, model):
            self._refusals[endpoint] = 0
            # A refused API key or spent quota stays on record, since this successful call may have been sent
            # before the refusal.
            if self._outages[scope][1] < inf:
                del self._outages[scope]

    def _scopes(self, endpoint: Endpoint, model: str) -> list[OutageScope]:
        return [scope for scope in ((endpoint, None), (endpoint, model)) if scope in self._outages]
