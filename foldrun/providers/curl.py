"""HTTP requests as libcurl's transfers, run by the event loop. No other module knows the client library."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from string import punctuation
from typing import TypeAlias
from urllib.parse import quote

import pycurl

from foldrun.providers.errors import Fault

CONNECT_SECONDS = 10
KEEPALIVE_SECONDS = 20
# libcurl's default limit shrinks as calls end, so it would close most connections that the next calls could
# reuse.
MOST_IDLE_CONNECTIONS = 10_000
MOST_UNREAD_BYTES = 2**20
POLL_SECONDS = 0.005
_EVERY_TRANSFER = {
    pycurl.USERAGENT: "foldrun",
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,  # so that a broken connection loses only one call
    pycurl.FOLLOWLOCATION: False,  # a redirect could carry the key to another host
    pycurl.ACCEPT_ENCODING: "",  # "" accepts every compression that libcurl can decode
    pycurl.NOSIGNAL: True,
    pycurl.CONNECTTIMEOUT: CONNECT_SECONDS,
    pycurl.TCP_KEEPALIVE: True,
    pycurl.TCP_KEEPIDLE: KEEPALIVE_SECONDS,
    pycurl.TCP_KEEPINTVL: KEEPALIVE_SECONDS,
}
_BAD_ADDRESS = (pycurl.E_URL_MALFORMAT, pycurl.E_UNSUPPORTED_PROTOCOL)

# A body too large to hold is a function that yields its parts, and needs a `content-length` header.
RequestBody: TypeAlias = bytes | Callable[[], Iterator[bytes]]


class Untrusted(Fault):
    """The server's certificate was refused, so nothing was sent."""


class UnreadableCertificates(Fault):
    pass


class Connections:
    """Connections that are kept open. `proxy` is empty for none."""

    def __init__(self, proxy: str) -> None:
        self._template = pycurl.Curl()
        for option, value in _EVERY_TRANSFER.items():
            self._template.setopt(option, value)
        self._template.setopt(pycurl.PROXY, proxy.encode())
        self._multi = pycurl.AsyncCurlMulti() if _can_watch_sockets() else _PolledMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, MOST_IDLE_CONNECTIONS)

    def start(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: RequestBody,
        *,
        authorities: str | None,
        patience: float | None,
    ) -> "Transfer":
        """`authorities` is a file or folder of certificates to trust, or None for the system's."""
        lines = _header_lines(headers)
        curl = self._template.duphandle()
        curl.setopt(pycurl.URL, quote(url, safe=punctuation))
        curl.setopt(pycurl.HTTPHEADER, lines)
        if callable(body):
            curl.setopt(pycurl.POST, True)
            curl.setopt(pycurl.POSTFIELDSIZE_LARGE, int(headers["content-length"]))
        elif body or method == "POST":
            curl.setopt(pycurl.POSTFIELDS, body)
        if method != "POST":
            curl.setopt(pycurl.CUSTOMREQUEST, method)
        if authorities:
            is_folder = os.path.isdir(authorities)
            curl.setopt(pycurl.CAPATH if is_folder else pycurl.CAINFO, os.fsencode(authorities))
            curl.setopt(pycurl.PROXY_CAPATH if is_folder else pycurl.PROXY_CAINFO, os.fsencode(authorities))
        return Transfer(self._multi, curl, patience, body() if callable(body) else None)

    async def aclose(self) -> None:
        await self._multi.aclose()
        self._template.close()


class Transfer:
    """A request under way, and its response. It fails after `patience` seconds without a byte of the body."""

    def __init__(
        self,
        multi: "pycurl.AsyncCurlMulti | _PolledMulti",
        curl: pycurl.Curl,
        patience: float | None,
        parts: Iterator[bytes] | None,
    ) -> None:
        self._multi, self._curl, self._patience = multi, curl, patience
        self.status = 0
        self._head: list[bytes] = []
        self._unread = bytearray()
        self._was_sent = self._is_paused = self._is_silent = False
        self._waiter: asyncio.Future[None] | None = None
        self._unsent = memoryview(b"")
        self._body_error: Exception | None = None
        if parts is not None:
            curl.setopt(pycurl.READFUNCTION, partial(self._next_to_send, parts))
        curl.setopt(pycurl.PREREQFUNCTION, self._before_sending)
        curl.setopt(pycurl.HEADERFUNCTION, self._head.append)
        curl.setopt(pycurl.WRITEFUNCTION, self._received)
        self._end = multi.add_handle(curl)
        self._end.add_done_callback(self._wake)

    async def begun(self) -> None:
        """Wait until the status and headers are known."""
        await self._has_more()
        self.status = self._curl.getinfo(pycurl.RESPONSE_CODE)

    def header(self, name: str) -> str | None:
        start = f"{name.lower()}:".encode()
        for line in reversed(self._head):
            if line[: len(start)].lower() == start:
                return line[len(start) :].strip().decode("latin-1")
            if line.startswith(b"HTTP/"):  # earlier lines are a proxy's, or an interim response's
                break
        return None

    async def read(self) -> bytes | None:
        """All of the body that has come since the last read, or None at its end."""
        if not await self._has_more():
            return None
        part = bytes(self._unread)
        self._unread.clear()
        if self._is_paused and not self._end.done():
            self._is_paused = False
            self._curl.pause(pycurl.PAUSE_CONT)
        return part

    async def read_all(self) -> bytes:
        parts = []
        while (part := await self.read()) is not None:
            parts.append(part)
        return b"".join(parts)

    def close(self) -> None:
        if not self._end.done():
            self._multi.remove_handle(self._curl)
        elif not self._end.cancelled():
            # Reading the exception marks it as handled. Otherwise asyncio would log a failure that came after
            # the last read.
            self._end.exception()
        self._curl.close()

    async def _has_more(self) -> bool:
        while not (self._unread or self._end.done() or self._is_silent):
            loop = self._end.get_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(self._patience, self._give_up) if self._patience else None
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        if self._unread:
            return True
        if not self._end.done():
            raise Fault("down", f"it sent nothing for {self._patience:g} s", reached=self._was_sent)
        if self._end.cancelled():
            raise Fault("down", "the connection was closed", reached=self._was_sent)
        if error := self._end.exception():
            raise self._body_error or self._fault(*error.args)
        return False

    def _wake(self, _: object = None) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _give_up(self) -> None:
        self._is_silent = not self._unread
        self._wake()

    def _before_sending(self, *addresses: object) -> int:
        """libcurl sends a request again if a reused connection closes with no reply. That could pay twice."""
        is_repeat, self._was_sent = self._was_sent, True
        return pycurl.PREREQFUNC_ABORT if is_repeat else pycurl.PREREQFUNC_OK

    def _next_to_send(self, parts: Iterator[bytes], most: int) -> bytes | int:
        try:
            self._unsent = self._unsent or memoryview(next(filter(None, parts), b""))
        except Exception as error:
            # An exception cannot pass through libcurl's callback, so it is kept for later.
            self._body_error = error
            return pycurl.READFUNC_ABORT
        part, self._unsent = self._unsent[:most], self._unsent[most:]
        return bytes(part)

    def _received(self, data: bytes) -> int | None:
        if len(self._unread) >= MOST_UNREAD_BYTES:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE
        if data and not self._unread:
            # The reader is woken on the event loop's next pass. If the transfer has ended by then, the reader
            # gets the data and the end together, and need not wait twice.
            self._end.get_loop().call_soon(self._wake)
        self._unread += data
        return None

    def _fault(self, code: int, words: str = "") -> Fault:
        if self._was_sent:
            words = "it was closed with no reply" if code == pycurl.E_ABORTED_BY_CALLBACK else words
            return Fault("down", f"the connection broke: {words}")
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            return Untrusted("rejected", f"its certificate is not trusted: {words}", reached=False)
        if code == pycurl.E_SSL_CACERT_BADFILE:
            return UnreadableCertificates("rejected", words, reached=False)
        return Fault("rejected" if code in _BAD_ADDRESS else "down", words, reached=False)


def _header_lines(headers: Mapping[str, str]) -> list[bytes]:
    # libcurl sends a header with an empty value only if it is written `Name;`. The line `Expect:` stops it
    # from waiting for "100 Continue" before it sends a long body.
    lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
    if not "".join(lines).replace("\t", "").isprintable():
        raise Fault("rejected", "a header holds a line break or a control character", reached=False)
    return [*map(str.encode, lines), b"Expect:"]


def _can_watch_sockets() -> bool:
    return not isinstance(asyncio.get_running_loop(), getattr(asyncio, "ProactorEventLoop", ()))


class _PolledMulti:
    """Stands in for AsyncCurlMulti on Windows, whose event loop cannot watch sockets that it did not open."""

    def __init__(self) -> None:
        self._multi = pycurl.CurlMulti()
        self.setopt = self._multi.setopt
        self._ends: dict[pycurl.Curl, asyncio.Future[pycurl.Curl]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add_handle(self, curl: pycurl.Curl) -> "asyncio.Future[pycurl.Curl]":
        self._multi.add_handle(curl)
        end = self._ends[curl] = asyncio.get_running_loop().create_future()
        self._timer = self._timer or end.get_loop().call_later(0, self._poll)
        return end

    def remove_handle(self, curl: pycurl.Curl) -> None:
        self._multi.remove_handle(curl)
        self._ends.pop(curl).cancel()

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        for curl in list(self._ends):
            self.remove_handle(curl)
        self._multi.close()

    def _poll(self) -> None:
        self._multi.perform()
        _, succeeded, failed = self._multi.info_read()
        for curl in succeeded:
            self._ends[curl].set_result(curl)
            self.remove_handle(curl)
        for curl, code, words in failed:
            self._ends[curl].set_exception(pycurl.error(code, words))
            self.remove_handle(curl)
        self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll) if self._ends else None
