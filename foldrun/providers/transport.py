"""HTTP to one provider, by way of the proxy and the certificates that the environment names."""

import os
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import TypeAlias
from urllib.parse import urlsplit

from foldrun.providers.curl import Connections, RequestBody, Transfer, UnreadableCertificates, Untrusted
from foldrun.providers.errors import Fault

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR")

HttpResponse: TypeAlias = Transfer


class Transport:
    """Sends requests to one server over connections that are kept open.

    A reply may take any time, but is given up after `patience` seconds without a byte.
    """

    def __init__(self, base_url: str, patience: float | None, *, use_proxy: bool = True) -> None:
        self.base_url, self._patience = base_url, patience
        self._proxy = proxy_for(base_url) if use_proxy else ""
        # The sources of CA certificates: each variable that is set, then "" for the system's. They are tried
        # in turn and not merged, since libcurl would then load them all again for each connection.
        self._trusted = [*filter(os.environ.get, CA_VARIABLES), ""]
        self._connections: Connections | None = None

    def get(self, url: str, headers: Mapping[str, str]) -> AbstractAsyncContextManager[HttpResponse]:
        return self.request("GET", url, headers)

    def post(
        self, url: str, headers: Mapping[str, str], body: bytes
    ) -> AbstractAsyncContextManager[HttpResponse]:
        return self.request("POST", url, headers, body)

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: RequestBody = b""
    ) -> AsyncIterator[HttpResponse]:
        """Raises Fault, as reading the response does."""
        connections = self._connections = self._connections or Connections(self._proxy)
        refusals: list[Fault] = []
        for variable in tuple(self._trusted):
            authorities = os.environ.get(variable) if variable else None
            with closing(
                connections.start(
                    method, url, headers, body, authorities=authorities, patience=self._patience
                )
            ) as response:
                try:
                    await response.begun()
                except Untrusted as fault:
                    refusals.append(fault)
                    continue
                except UnreadableCertificates as fault:
                    words = f"the certificates in {variable or 'the system'} cannot be read: {fault.words}"
                    refusals.append(Fault("rejected", words, reached=False))
                    continue
                if refusals:
                    self._trusted.sort(key=variable.__ne__)
                yield response
                return
        raise refusals[0]

    async def aclose(self) -> None:
        connections, self._connections = self._connections, None
        if connections:
            await connections.aclose()


def proxy_for(url: str) -> str:
    """Empty for none. libcurl would choose one itself, but it ignores HTTP_PROXY in capitals."""
    scheme = urlsplit(url).scheme
    names = (f"{scheme.upper()}_PROXY", f"{scheme}_proxy", "ALL_PROXY", "all_proxy")
    proxy = next(filter(None, map(os.environ.get, names)), "")
    return "" if bypasses_proxy(url) else proxy or _system_proxy(url)


def _system_proxy(url: str) -> str:
    """The proxy in the settings of macOS or Windows."""
    if sys.platform not in ("darwin", "win32"):
        return ""
    from urllib.request import getproxies, proxy_bypass

    address = urlsplit(url)
    proxy = getproxies().get(address.scheme, "")
    return proxy if proxy and not proxy_bypass(address.hostname or "") else ""


def bypasses_proxy(url: str) -> bool:
    """Reads the forms of NO_PROXY that the vendors' SDKs take and libcurl does not: `*`, and a port."""
    address = urlsplit(url)
    host = f"[{address.hostname}]" if address.netloc.startswith("[") else address.hostname
    port = address.port or (443 if address.scheme == "https" else 80)
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    entries = [entry.strip().removeprefix(f"{address.scheme}://") for entry in listed.lower().split(",")]
    domains = tuple(f".{entry.lstrip('*.')}" for entry in entries if entry)
    return "*" in entries or f".{host}".endswith(domains) or f".{host}:{port}".endswith(domains)
