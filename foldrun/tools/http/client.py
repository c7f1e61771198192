"""Sends the calls of one HTTP tool: only below its base, with its headers, and at its rate."""

import asyncio
import json
import re
import socket
import time
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from urllib.parse import parse_qsl, quote, unquote, urlencode
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.secrets import Secrets
from foldrun.tools.base import CutOff, Output, text_or_json
from foldrun.tools.http import responses
from foldrun.workspace.plan import HttpTool

Pairs = Sequence[tuple[str, str]]
_DECODINGS = 4  # how often a path is percent-decoded, since each gateway may decode it once more
_HINT = "give a path below the API's base, such as /items/7"
READ_METHODS = ("GET", "HEAD")
_REDIRECTS = 10
_SHOWN_HEADERS = ("location", "link", "retry-after")
_DOCUMENT_LIMIT = 50_000_000  # bytes
_ERROR_LIMIT = 2_000  # characters of an error's body
# A call may have no timeout, so TCP keep-alive is what notices a server that has gone.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, option), value)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPALIVE", 20), ("TCP_KEEPINTVL", 20))
    if hasattr(socket, option)
]


class ApiBase:
    """The addresses that a tool may call: those below its base, however a server decodes them."""

    def __init__(self, base: str) -> None:
        try:
            self.base = httpx.URL(base.strip()).copy_with(fragment=None)
        except (httpx.InvalidURL, ValueError):
            self.base = httpx.URL()
        if self.base.scheme not in ("http", "https") or not self.base.host:
            raise UserError("the tool's base: is not an http or https address")
        self._prefix, self._query = _split(self.base)
        self._fixed = {name for name, _ in parse_qsl(self._query, keep_blank_values=True)}

    def url(self, path: str, query: Pairs = ()) -> httpx.URL:
        """`path` starts at the base, or is a whole address under it, such as the link to a next page."""
        path = path.strip()
        if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://|[/\\]{2}", path):
            if (below := self.below(path)) is None:
                raise UserError("that address is outside this API", _HINT)
            path = below
        path, _, written = path.partition("?")
        if _may_climb(path):
            raise UserError("a path may not hold . or .. segments or control characters", _HINT)
        pairs = [*parse_qsl(written, keep_blank_values=True), *query]
        if any(name == "_method" for name, _ in pairs):
            raise UserError("_method is refused: many servers take it as the request's method")
        added = urlencode([pair for pair in pairs if pair[0] not in self._fixed], quote_via=quote)
        path = quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", path), safe="/%!$&'()*+,;=:@")
        path = f"{self._prefix.rstrip('/')}/{path.removeprefix('/')}" if path else self._prefix
        search = "&".join(filter(None, [self._query, added]))
        return self.base.copy_with(raw_path=(f"{path}?{search}" if search else path).encode())

    def below(self, address: str) -> str | None:
        """The path and query from the base to a whole address; None if it is not under the base."""
        try:
            url = httpx.URL(address)
            same = (url.scheme, url.host, url.port) == (self.base.scheme, self.base.host, self.base.port)
        except (httpx.InvalidURL, ValueError):
            return None
        (path, query), prefix = _split(url), self._prefix.rstrip("/")
        if not same or url.userinfo not in (b"", self.base.userinfo):
            return None
        if not f"{path}/".startswith(f"{prefix}/") or _may_climb(path) or path.startswith(f"{prefix}//"):
            return None
        return f"{path.removeprefix(prefix)}?{query}"


def _split(url: httpx.URL) -> tuple[str, str]:
    path, _, query = url.raw_path.decode().partition("?")
    return path, query


def _may_climb(path: str) -> bool:
    """Whether some server could read the path as leading above the base."""
    for _ in range(_DECODINGS):
        path = unicodedata.normalize("NFKC", unquote(path))
    if unquote(path) != path or re.search(r"[\x00-\x1f\x7f]", path):
        return True
    # Some servers take a backslash for a slash, or drop what follows a semicolon.
    return any(re.fullmatch(r" *\.[. ]*", segment) for segment in re.split(r"[/\\;?#]", path))


class ApiCall(Struct, frozen=True):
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
        self._rate_lock = asyncio.Lock()
        self._next_start = 0.0

    async def call(self, call: ApiCall) -> Output:
        if call.method not in self._tool.methods:
            raise UserError(f"{self._tool.name} allows only {', '.join(self._tool.methods)}")
        try:
            response, body = await self._within_base(call, responses.BODY_LIMIT)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise UserError(f"that call cannot be sent: {error}") from None
        output = responses.as_output(body, self._tool.name, self._secrets)
        names = response.headers if call.method == "HEAD" else _SHOWN_HEADERS
        lines = [responses.status_line(response)]
        lines += [f"{n}: {response.headers[n]}" for n in names if n in response.headers and n != "set-cookie"]
        if response.is_redirect:
            lines.append("The redirect was not followed.")
        text = "\n".join([*lines, "", output.text]).strip()
        # A 303 is how many servers say that a write has been done.
        if response.is_success or (response.status_code == 303 and call.method not in READ_METHODS):
            return replace(output, text=text)
        text = self._secrets.mask(text)
        if len(text) > _ERROR_LIMIT:
            text = f"{text[:_ERROR_LIMIT]}…"
        # 502 and 504 mean that a gateway gave up waiting, so the server behind it may have acted.
        return Output(text, is_error=True, unsure=response.status_code in (502, 504))

    async def document(self, address: str) -> bytes:
        """The OpenAPI document. The tool's headers go with the request only under the base."""
        address = self._secrets.expand(address)
        if self._base.below(address) is not None:
            response, body = await self._within_base(ApiCall("GET", address), _DOCUMENT_LIMIT)
        else:
            request = httpx.Request("GET", address, headers=responses.HEADERS)
            for _ in range(_REDIRECTS):
                response, body = await self._send(request, _DOCUMENT_LIMIT)
                if response.next_request is None:
                    break
                request = response.next_request
        if not response.is_success:
            raise UserError(f"its server answered {responses.status_line(response)}")
        if body.cut:
            raise UserError(f"it is over {_DOCUMENT_LIMIT:,} bytes")
        return body.data

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].aclose()

    async def _within_base(self, call: ApiCall, limit: int) -> tuple[httpx.Response, responses.ResponseBody]:
        url = self._base.url(call.path, call.query)
        headers = httpx.Headers(responses.HEADERS)
        if call.content is not None:
            headers["content-type"] = call.content_type
        headers.update(call.headers)
        headers.update(self._headers)
        for _ in range(_REDIRECTS):
            await self._wait_for_rate()
            # The request is not built by the client, so it gets neither the client's timeout nor cookies from
            # other calls.
            request = httpx.Request(call.method, url, headers=headers, content=call.content)
            response, body = await self._send(request, limit)
            repeatable = call.method in READ_METHODS or response.status_code in (307, 308)
            onward = response.next_request if repeatable else None
            if onward is None or (path := self._base.below(str(onward.url))) is None:
                break
            url = self._base.url(path)
        return response, body

    async def _send(
        self, request: httpx.Request, limit: int
    ) -> tuple[httpx.Response, responses.ResponseBody]:
        name, client = self._tool.name, self._client_for(request.url)
        doubt = "" if request.method in READ_METHODS else "the call may have taken effect"
        try:
            async with asyncio.timeout(self._tool.timeout):
                response = await client.send(request, stream=True)
                try:
                    return response, await responses.read_body(response, limit)
                finally:
                    await response.aclose()
        except TimeoutError:
            raise CutOff(f"{name} timed out after {self._tool.timeout:g} s", doubt) from None
        except httpx.ConnectError as error:
            raise UserError(f"cannot connect to {name}: {responses.cause(error)}") from None
        except (httpx.HTTPError, UserError) as error:
            words = error.message if isinstance(error, UserError) else responses.cause(error)
            raise CutOff(f"the call to {name} failed: {words}", doubt) from None

    async def _wait_for_rate(self) -> None:
        if self._tool.rate:
            async with self._rate_lock:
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
    def _base(self) -> ApiBase:
        return ApiBase(self._secrets.expand(self._tool.base))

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


def pairs_of(fields: dict[str, Json]) -> list[tuple[str, str]]:
    """A list repeats its name, an object nests as name[key], and null is left out."""
    pairs = []
    for name, value in fields.items():
        if isinstance(value, dict):
            pairs += pairs_of({f"{name}[{key}]": inner for key, inner in value.items()})
        elif value is not None:
            pairs += [(name, text_or_json(item)) for item in (value if isinstance(value, list) else [value])]
    return pairs


def content_of(body: Json, content_type: str) -> bytes:
    if content_type.startswith("multipart/"):
        raise UserError("foldrun cannot send a multipart body", "this call needs a script tool")
    if "x-www-form-urlencoded" in content_type and isinstance(body, dict):
        return urlencode(pairs_of(body), errors="replace").encode()
    text = json.dumps(body, ensure_ascii=False) if "json" in content_type else text_or_json(body)
    return text.encode(errors="replace")
