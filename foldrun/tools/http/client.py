"""The calls of one HTTP tool in one run: its connections, secrets and pace."""

import asyncio
import re
import socket
import time
from functools import cached_property
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.system.secrets import Secrets
from foldrun.tools.base import CutOff, Output
from foldrun.tools.http import bodies
from foldrun.tools.http.scope import Pairs, Scope
from foldrun.workspace.plan import HttpTool

READING = ("GET", "HEAD")
_REDIRECTS = 10
_SHOWN_HEADERS = ("location", "link", "retry-after")
_DOCUMENT_LIMIT = 50_000_000
# With no timeout, only these probes find a peer that has gone.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, option), value)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPALIVE", 20), ("TCP_KEEPINTVL", 20))
    if hasattr(socket, option)
]


class Call(Struct, frozen=True):
    method: str
    path: str
    query: Pairs = ()
    headers: dict[str, str] = {}
    content: bytes | None = None
    content_type: str = "application/json"


class ApiClient:
    def __init__(self, tool: HttpTool, secrets: Secrets) -> None:
        self._tool, self._secrets = tool, secrets
        self._clients: dict[tuple[str, bytes], httpx.AsyncClient] = {}
        self._turn = asyncio.Lock()
        self._next_start = 0.0

    async def call(self, call: Call) -> Output:
        if call.method not in self._tool.methods:
            raise UserError(f"{self._tool.name} allows only {', '.join(self._tool.methods)}")
        try:
            response, body = await self._within_base(call, bodies.BODY_LIMIT)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise UserError(f"that call cannot be sent: {error}") from None
        output = bodies.as_output(body, self._tool.name, self._secrets)
        names = response.headers if call.method == "HEAD" else _SHOWN_HEADERS
        lines = [bodies.status_line(response)]
        lines += [f"{n}: {response.headers[n]}" for n in names if n in response.headers and n != "set-cookie"]
        if response.is_redirect:
            lines.append("The redirect was not followed.")
        text = "\n".join([*lines, "", output.text]).strip()
        # A 303 is how many servers say that a write has been done.
        if response.is_success or (response.status_code == 303 and call.method not in READING):
            return replace(output, text=text)
        text = self._secrets.mask(text)
        return Output(text[: bodies.ERROR_LIMIT] + "…" * (len(text) > bodies.ERROR_LIMIT), is_error=True)

    async def document(self, address: str) -> bytes:
        """The OpenAPI document. The tool's headers go with the request only under the base."""
        address = self._secrets.expand(address)
        if self._scope.below(address) is not None:
            response, body = await self._within_base(Call("GET", address), _DOCUMENT_LIMIT)
        else:
            request = httpx.Request("GET", address, headers=bodies.HEADERS)
            for _ in range(_REDIRECTS):
                response, body = await self._send(request, _DOCUMENT_LIMIT)
                if response.next_request is None:
                    break
                request = response.next_request
        if not response.is_success:
            raise UserError(f"its server answered {bodies.status_line(response)}")
        if body.cut:
            raise UserError(f"it is over {_DOCUMENT_LIMIT:,} bytes")
        return body.data

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].aclose()

    async def _within_base(self, call: Call, limit: int) -> tuple[httpx.Response, bodies.Body]:
        url = self._scope.url(call.path, call.query)
        headers = httpx.Headers(bodies.HEADERS)
        if call.content is not None:
            headers["content-type"] = call.content_type
        headers.update(call.headers)
        headers.update(self._headers)
        for _ in range(_REDIRECTS):
            await self._wait_for_turn()
            # Built apart from the client, a request has no timeout and none of another call's cookies.
            request = httpx.Request(call.method, url, headers=headers, content=call.content)
            response, body = await self._send(request, limit)
            repeatable = call.method in READING or response.status_code in (307, 308)
            onward = response.next_request if repeatable else None
            if onward is None or (path := self._scope.below(str(onward.url))) is None:
                break
            url = self._scope.url(path)
        return response, body

    async def _send(self, request: httpx.Request, limit: int) -> tuple[httpx.Response, bodies.Body]:
        name, client = self._tool.name, self._client_for(request.url)
        doubt = "" if request.method in READING else "the call may have taken effect"
        try:
            async with asyncio.timeout(self._tool.timeout):
                response = await client.send(request, stream=True)
                try:
                    return response, await bodies.read_body(response, limit)
                finally:
                    await response.aclose()
        except TimeoutError:
            raise CutOff(f"{name} timed out after {self._tool.timeout:g} s", doubt) from None
        except httpx.ConnectError as error:
            raise UserError(f"cannot connect to {name}: {bodies.cause(error)}") from None
        except (httpx.HTTPError, UserError) as error:
            words = error.message if isinstance(error, UserError) else bodies.cause(error)
            raise CutOff(f"the call to {name} failed: {words}", doubt) from None

    async def _wait_for_turn(self) -> None:
        if self._tool.rate:
            async with self._turn:
                await asyncio.sleep(self._next_start - time.monotonic())
                self._next_start = time.monotonic() + 1 / self._tool.rate

    def _client_for(self, url: httpx.URL) -> httpx.AsyncClient:
        origin = url.scheme, url.netloc
        if origin not in self._clients:
            proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
            proxy = proxies.get(url.scheme) or proxies.get("all")
            try:
                transport = httpx.AsyncHTTPTransport(
                    verify=url.scheme != "http",  # loading certificates is slow, and this origin needs none
                    proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
                    limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
                    socket_options=_KEEPALIVE,
                )
            except (ImportError, ValueError, httpx.InvalidURL):
                raise UserError("the proxy variables name no usable http or https proxy") from None
            self._clients[origin] = httpx.AsyncClient(transport=transport, timeout=None)
        return self._clients[origin]

    @cached_property
    def _scope(self) -> Scope:
        return Scope(self._secrets.expand(self._tool.base))

    @cached_property
    def _headers(self) -> dict[str, str]:
        return {
            name: header_value(name, self._secrets.expand(template))
            for name, template in self._tool.headers.items()
        }


def header_value(name: str, value: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise UserError(f"{name!r} is not a header name")
    if not re.fullmatch(r"[ -~]*", value := value.strip()):
        raise UserError(f"the header {name} holds a line break or a character that is not ASCII")
    return value
