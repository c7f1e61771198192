"""Calls the provider layer directly, with no workspace or engine."""

import asyncio

from foldrun.catalog.settings import ProviderSettings
from foldrun.messages import ModelRequest, User
from foldrun.providers.registry import Providers

KEY = "test-key-0a1b2c3d4e"


def request(*messages, model="m", system="Be brief.", **fields):
    return ModelRequest(model=model, system=system, messages=messages or (User("Hello"),), **fields)


class Client:
    def __init__(self, url=None, wire=None, variables=None, **settings):
        self.protected, self.retries = [], []
        self.providers = Providers((variables or {}).get, self.protected.append, print)
        if url:
            settings = {"base_url": f"{url}/v1", "token": KEY} | settings
        self.endpoint = self.providers.endpoint(ProviderSettings(format=wire, **settings))

    async def complete(self, asked=None):
        return await self.endpoint.complete(asked or request(), lambda *retry: self.retries.append(retry))

    def run(self, work):
        async def then_close():
            try:
                return await work
            finally:
                await self.providers.aclose()

        return asyncio.run(then_close())

    def ask(self, *messages, **fields):
        return self.run(self.complete(request(*messages, **fields)))
