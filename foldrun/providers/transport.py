"""HTTP. No other module of the providers knows which client library is used."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import ConnectError, ConnectTimeoutError, PyreqwestError
from pyreqwest.response import Response as LibraryResponse

from foldrun.providers.errors import Fault

CONNECT_TIMEOUT = timedelta(seconds=10)
KEEPALIVE = timedelta(seconds=20)
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
PROXY_VARIABLES = ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")


class Response:
    def __init__(self, response: LibraryResponse) -> None:
        self.status = response.status
        self.header = response.get_header
        self._body = response.body_reader

    async def read(self) -> bytes | None:
        """The next bytes to arrive, or None at the end."""
        try:
            chunk = await self._body.read_chunk()
        except PyreqwestError as error:
            raise _fault(error) from None
        return None if chunk is None else chunk.to_bytes()

    async def read_all(self) -> bytes:
        return (await self._body.bytes()).to_bytes()


class Transport:
    """Posts to one URL over connections that are kept open. A reply may take any time."""

    def __init__(self, url: str, headers: Mapping[str, str], *, use_proxy: bool = True) -> None:
        self._url, self._headers, self._use_proxy = url, headers, use_proxy
        self._client: Client | None = None

    @asynccontextmanager
    async def post(self, body: bytes) -> AsyncIterator[Response]:
        try:
            self._client = self._client or self._build_client()
            # Unbuffered, or a connection that breaks just after a whole reply would take the reply with it.
            request = self._client.post(self._url).body_bytes(body).streamed_read_buffer_limit(0)
            async with request.build_streamed() as response:
                yield Response(response)
        except PyreqwestError as error:
            raise _fault(error) from None

    async def aclose(self) -> None:
        if client := self._client:
            self._client = None
            await client.close()

    def _build_client(self) -> Client:
        builder = (
            ClientBuilder()
            .user_agent("foldrun")
            .default_headers(self._headers)
            .follow_redirects(False)  # a redirect could carry the key to another host
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_keepalive(KEEPALIVE)
            .tcp_keepalive_interval(KEEPALIVE)
            .tcp_keepalive_retries(4)
        )
        if not self._use_proxy:
            builder = builder.no_proxy()
        proxied = self._use_proxy and any(map(os.environ.get, PROXY_VARIABLES))
        if self._url.startswith("http:") and not proxied:
            # This client never speaks TLS. Saying so skips the system's certificates,
            # which are slow to load and missing from small containers.
            return builder.danger_accept_invalid_certs(True).build()
        if variable := next(filter(os.environ.get, CA_VARIABLES), None):
            try:
                builder = builder.add_root_certificate_pem(Path(os.environ[variable]).read_bytes())
            except (OSError, ValueError) as error:
                words = f"the certificates in {variable} cannot be read: {error}"
                raise Fault("rejected", words, reached=False) from None
        return builder.build()


def _fault(error: PyreqwestError) -> Fault:
    causes = (getattr(error, "details", None) or {}).get("causes")
    words = causes[-1]["message"] if causes else error.message
    if isinstance(error, ValueError) or "certificate" in words.lower():
        return Fault("rejected", words, reached=False)
    if isinstance(error, ConnectError | ConnectTimeoutError):
        return Fault("down", words, reached=False)
    return Fault("down", f"the connection broke: {words}")
