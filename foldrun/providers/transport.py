"""HTTP. No other module of the providers knows which client library is used."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import timedelta
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from msgspec import Struct
from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import ConnectError, ConnectTimeoutError, PyreqwestError, ReadTimeoutError
from pyreqwest.response import ResponseBodyReader

from foldrun.providers.errors import Fault

if TYPE_CHECKING:
    import httpx

CONNECT_SECONDS = 10
KEEPALIVE = timedelta(seconds=20)
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
PROXY_VARIABLES = ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")


class HttpResponse(Struct, frozen=True):
    status: int
    header: Callable[[str], str | None]
    read: Callable[[], Awaitable[bytes | None]]  # the next part of the body, or None at its end

    async def read_all(self) -> bytes:
        parts = []
        while (part := await self.read()) is not None:
            parts.append(part)
        return b"".join(parts)


class Transport:
    """Sends requests to one server over connections that are kept open.

    A reply may take any time, but is given up after `patience` seconds without a byte.
    """

    def __init__(self, base_url: str, patience: float | None, *, use_proxy: bool = True) -> None:
        self.base_url, self._patience = base_url, patience
        self._use_proxy = use_proxy and not bypasses_proxy(base_url)
        self._ca_variable = next(filter(os.environ.get, CA_VARIABLES), None)
        self._client: Client | None = None
        self._openssl_client: httpx.AsyncClient | None = None

    def get(self, url: str, headers: Mapping[str, str]) -> AbstractAsyncContextManager[HttpResponse]:
        return self._request("GET", url, headers, b"")

    def post(
        self, url: str, headers: Mapping[str, str], body: bytes
    ) -> AbstractAsyncContextManager[HttpResponse]:
        return self._request("POST", url, headers, body)

    @asynccontextmanager
    async def _request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[HttpResponse]:
        began = monotonic()
        if not self._openssl_client:
            try:
                self._client = self._client or self._build_client()
                # Unbuffered: a buffer is held until it is full or the body ends, which may be never.
                request = self._client.request(method, url).headers(headers).body_bytes(body)
                async with request.streamed_read_buffer_limit(0).build_streamed() as opened:
                    yield HttpResponse(
                        opened.status, opened.get_header, partial(self._read, opened.body_reader)
                    )
                return
            except PyreqwestError as error:
                # pyreqwest reports the wait for a reply's headers as a timeout of the connection.
                if isinstance(error, ConnectTimeoutError) and monotonic() - began >= (self._patience or inf):
                    raise self._broken("", silent=True) from None
                fault = self._fault(error)
                if fault.reached or not (self._ca_variable and "certificate" in fault.words.lower()):
                    raise fault from None
        async with self._request_by_openssl(method, url, headers, body) as response:
            yield response

    async def aclose(self) -> None:
        clients, self._client, self._openssl_client = (self._client, self._openssl_client), None, None
        if clients[0]:
            await clients[0].close()
        if clients[1]:
            await clients[1].aclose()

    async def _read(self, body: ResponseBodyReader) -> bytes | None:
        try:
            chunk = await body.read_chunk()
        except PyreqwestError as error:
            raise self._fault(error) from None
        return None if chunk is None else chunk.to_bytes()

    def _build_client(self) -> Client:
        builder = (
            ClientBuilder()
            .user_agent("foldrun")
            .follow_redirects(False)  # a redirect could carry the key to another host
            .connect_timeout(timedelta(seconds=CONNECT_SECONDS))
            .tcp_keepalive(KEEPALIVE)
            .tcp_keepalive_interval(KEEPALIVE)
            .tcp_keepalive_retries(4)
        )
        if self._patience:
            builder = builder.read_timeout(timedelta(seconds=self._patience))
        if not self._use_proxy:
            builder = builder.no_proxy()
        proxied = self._use_proxy and any(map(os.environ.get, PROXY_VARIABLES))
        if self.base_url.startswith("http:") and not proxied:
            # This client never speaks TLS. Saying so skips the system's certificates,
            # which are slow to load and missing from small containers.
            return builder.danger_accept_invalid_certs(True).build()
        if variable := self._ca_variable:
            try:
                builder = builder.add_root_certificate_pem(Path(os.environ[variable]).read_bytes())
            except (OSError, ValueError) as error:
                words = f"the certificates in {variable} cannot be read: {error}"
                raise Fault("rejected", words, reached=False) from None
        return builder.build()

    def _fault(self, error: PyreqwestError) -> Fault:
        causes = (getattr(error, "details", None) or {}).get("causes")
        words = causes[-1]["message"] if causes else error.message
        if isinstance(error, ValueError) or "certificate" in words.lower():
            return Fault("rejected", words, reached=False)
        if isinstance(error, ConnectError | ConnectTimeoutError):
            return Fault("down", words, reached=False)
        return self._broken(words, silent=isinstance(error, ReadTimeoutError))

    def _broken(self, words: str, *, silent: bool) -> Fault:
        if silent and self._patience:
            return Fault("down", f"it sent nothing for {self._patience:g} s")
        return Fault("down", f"the connection broke: {words}")

    @asynccontextmanager
    async def _request_by_openssl(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[HttpResponse]:
        """The fallback for self-signed certificates as `openssl req` makes them, which rustls refuses.

        They are marked as an authority's, and OpenSSL accepts that of a server.
        """
        import ssl

        import httpx

        def fault(error: Exception) -> Fault:
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | ssl.SSLError):
                return Fault("rejected" if "certificate" in str(error) else "down", str(error), reached=False)
            return self._broken(str(error), silent=isinstance(error, httpx.ReadTimeout))

        async def read() -> bytes | None:
            try:
                return await anext(parts, None)
            except httpx.HTTPError as error:
                raise fault(error) from None

        try:
            client = self._openssl_client = self._openssl_client or httpx.AsyncClient(
                headers={"user-agent": "foldrun"},
                verify=ssl.create_default_context(cafile=os.environ[self._ca_variable or ""]),
                timeout=httpx.Timeout(self._patience, connect=CONNECT_SECONDS),
                limits=httpx.Limits(max_connections=None),
                trust_env=self._use_proxy,
            )
            async with client.stream(method, url, headers=headers, content=body) as opened:
                parts = opened.aiter_bytes()
                yield HttpResponse(opened.status_code, opened.headers.get, read)
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise fault(error) from None


def bypasses_proxy(url: str) -> bool:
    """Reads the forms of NO_PROXY that the vendors' SDKs take and pyreqwest does not: `*`, and a port."""
    address = urlsplit(url)
    host = f"[{address.hostname}]" if address.netloc.startswith("[") else address.hostname
    port = address.port or (443 if address.scheme == "https" else 80)
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    entries = [entry.strip().removeprefix(f"{address.scheme}://") for entry in listed.lower().split(",")]
    domains = tuple(f".{entry.lstrip('*.')}" for entry in entries if entry)
    return "*" in entries or f".{host}".endswith(domains) or f".{host}:{port}".endswith(domains)
