"""Which providers and models have failed for good in this run, so that others are asked instead."""

from collections import Counter
from math import inf
from time import monotonic

from foldrun.providers.endpoint import Endpoint
from foldrun.providers.errors import ProviderError
from foldrun.providers.retry import REST_SECONDS

HOPELESS = 8  # refusals of the account in a row, after which it is not asked even as a last resort

Scope = tuple[Endpoint, str | None]  # None stands for every model


class Outages:
    def __init__(self) -> None:
        self._out: dict[Scope, tuple[ProviderError, float]] = {}  # why, and until when
        self._refusals: Counter[Endpoint] = Counter()

    def is_up(self, endpoint: Endpoint, model: str) -> bool:
        return all(self._out[scope][1] <= monotonic() for scope in self._scopes(endpoint, model))

    def bars(self, endpoint: Endpoint, model: str, *, last_resort: bool) -> ProviderError | None:
        """Why not to call it now. Once a rest is over, one caller is let through to find out."""
        for scope in self._scopes(endpoint, model):
            cause, until = self._out[scope]
            if until <= monotonic():
                self._out[scope] = cause, monotonic() + REST_SECONDS
            elif not last_resort or self._refusals[endpoint] >= HOPELESS:
                return cause
        return None

    def failed(self, endpoint: Endpoint, model: str, error: ProviderError) -> None:
        scope = (endpoint, None if error.every_model else model)
        if error.kind in ("auth", "quota"):
            self._out[scope] = error, inf
            self._refusals[endpoint] += error.every_model
        elif scope not in self._out or self._out[scope][1] < inf:
            self._out[scope] = error, monotonic() + REST_SECONDS

    def answered(self, endpoint: Endpoint, model: str) -> None:
        for scope in self._scopes(endpoint, model):
            self._refusals[endpoint] = 0
            if self._out[scope][1] < inf:  # a reply that was already on its way says nothing about credit
                del self._out[scope]

    def _scopes(self, endpoint: Endpoint, model: str) -> list[Scope]:
        return [scope for scope in ((endpoint, None), (endpoint, model)) if scope in self._out]
