"""`WebFetch`: a public page as markdown."""

import asyncio
import re
import socket
import ssl
import warnings
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, ip_address, ip_network
from typing import Any
from urllib.parse import urljoin
from urllib.request import getproxies

import httpx
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, spec, text
from foldrun.tools.http import responses

Resolver = Callable[[str], Awaitable[list[str]]]
_CONNECT_SECONDS = 10  # for each address, so that a dead one leaves time for the next
_REDIRECTS = 10
_HTML_LIMIT = 2_000_000  # bytes; limited because extracting a page's text cannot be interrupted
_SPEC = spec(
    "WebFetch",
    "Gets a public web page as markdown. Text and JSON come as they are, images and PDFs as attachments.",
    {"url": text("An http or https address")},
)
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Addresses to refuse although they may look public: ranges that some Python versions call global, and Azure's
# host service.
_NOT_PUBLIC = ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")


def is_public(address: str) -> bool:
    """Takes an address as a resolver gives it. Anything else is not public."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if ip in _NAT64:  # a NAT64 address holds an IPv4 address, which is the one to check
        ip = IPv4Address(int(ip) & 0xFFFF_FFFF)
    if ip.version == 6 and ip not in _GLOBAL_UNICAST:
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in ip_network(each) for each in _NOT_PUBLIC)


async def look_up(host: str) -> list[str]:
    """The host's addresses. The system's resolver also reads spellings such as 0x7f.1 as an address."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def fetch_tool(
    step_env: StepEnvironment,
    *,
    resolve: Resolver = look_up,
    allowed: Callable[[str], bool] = is_public,
    seconds: float = 60,
) -> Tool:
    async def checked_addresses(url: httpx.URL) -> list[str]:
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65_536:
            raise UserError("only http and https addresses can be fetched")
        if url.userinfo:
            raise UserError("an address with a user name or password is refused")
        try:
            addresses = await resolve(url.raw_host.decode())
        except socket.gaierror as error:
            raise UserError(f"cannot find the host {url.host}: {error.strerror}", _proxy_hint()) from None
        if not addresses or not all(map(allowed, addresses)):
            raise UserError(f"{url.host} is refused: it is private, loopback or otherwise not public")
        return addresses

    async def fetch(url: httpx.URL) -> Output:
        for _ in range(_REDIRECTS + 1):
            response, body = await _get(url, await checked_addresses(url))
            if body is not None:
                return await _output(url, body, step_env)
            if not response.has_redirect_location:
                return Output(f"{url} answered {responses.status_line(response)}", is_error=True)
            url = url.join(response.headers["location"])
        raise UserError(f"the page redirects more than {_REDIRECTS} times")

    async def run(arguments: dict[str, Json]) -> Output:
        given = arguments["url"].strip()
        has_scheme = re.match(r"[A-Za-z][A-Za-z0-9+.-]*:(?!\d+(/|$))", given)
        try:
            async with asyncio.timeout(seconds):
                return await fetch(httpx.URL(given if has_scheme else f"https://{given.lstrip('/')}"))
        except TimeoutError:
            raise UserError(f"the page did not arrive within {seconds:g} s") from None
        except (httpx.InvalidURL, ValueError) as error:
            raise UserError(f"that is not a web address: {error}") from None
        except httpx.HTTPError as error:
            raise UserError(f"cannot fetch the page: {responses.cause(error)}", _proxy_hint()) from None

    return Tool(spec=_SPEC, run=run, read_only=True, definition=lambda: _SPEC.name)


async def _get(url: httpx.URL, addresses: list[str]) -> tuple[httpx.Response, responses.ResponseBody | None]:
    """Connects to a checked address and never through a proxy, so that the name is not resolved again."""
    request = httpx.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers=responses.HEADERS | {"host": url.netloc.decode()},
        extensions={"sni_hostname": url.raw_host.decode(), "timeout": {"connect": _CONNECT_SECONDS}},
    )
    verify = _certificates() if url.scheme == "https" else False  # loading certificates is slow
    async with httpx.AsyncHTTPTransport(verify=verify) as transport:
        try:
            response = await transport.handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            if len(addresses) == 1:
                raise
            return await _get(url, addresses[1:])
        try:
            return response, await responses.read_body(response) if response.is_success else None
        finally:
            await response.aclose()


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _proxy_hint() -> str:
    return "WebFetch does not use the proxy that is set" if getproxies().keys() - {"no"} else ""


async def _output(url: httpx.URL, body: responses.ResponseBody, step_env: StepEnvironment) -> Output:
    if body.media_type not in ("text/html", "application/xhtml+xml"):
        output = responses.as_output(body, url.path.rpartition("/")[2] or url.host, step_env.secrets)
        return output if output.text else Output("(the page is empty)")
    body = replace(body, data=body.data[:_HTML_LIMIT], cut=body.cut or len(body.data) > _HTML_LIMIT)
    markdown = await asyncio.to_thread(_markdown, body, str(url))
    return Output(responses.cut_note(body) + (markdown or "(the page has no text; it may need JavaScript)"))


def _markdown(body: responses.ResponseBody, url: str) -> str | None:
    # trafilatura's own downloader, which is never used here, warns at import that it lacks SOCKS.
    warnings.filterwarnings("ignore", message="SOCKS support in urllib3")
    import trafilatura

    # trafilatura is given text, since it would inflate bytes that look compressed, with no bound.
    declared = re.search(rb"""<meta[^>]{0,200}charset=["']?([\w-]+)""", body.data[:4096], re.IGNORECASE)
    html = body.text(declared[1].decode() if declared else "utf-8-sig")
    if "<html" not in html[:4096].lower():
        html = f"<html>{html}</html>"
    page: str | None = trafilatura.extract(
        html, url=url, output_format="markdown", include_links=True, favor_recall=True
    )
    # On an index page the links are the content, and extraction drops them as navigation.
    if "](" not in (page or "") and (links := _links(trafilatura.load_html(html), url)):
        return f"{page or ''}\n\nLinks on the page:\n{links}".strip()
    return page


def _links(tree: Any, url: str) -> str:
    if tree is None:
        return ""
    labels: dict[str, str] = {}
    for anchor in tree.iterfind(".//a[@href]"):
        with suppress(ValueError):
            target, label = urljoin(url, anchor.get("href").strip()), " ".join(anchor.text_content().split())
            if label and target.startswith(("http://", "https://")) and not target.startswith(f"{url}#"):
                labels.setdefault(target, label)
    return "\n".join(f"- [{label}]({target})" for target, label in labels.items())
