"""The addresses that an HTTP tool may call: those under its base, however a server reads them."""

import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import parse_qsl, quote, unquote, urlencode

import httpx

from foldrun.diagnostics import UserError

Pairs = Sequence[tuple[str, str]]
_DECODINGS = 4  # each gateway on the way may decode a path once more
_HINT = "give a path below the API's base, such as /items/7"


class Scope:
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
    for _ in range(_DECODINGS):
        path = unicodedata.normalize("NFKC", unquote(path))
    if unquote(path) != path or re.search(r"[\x00-\x1f\x7f]", path):
        return True
    # Some servers take a backslash for a slash, or drop what follows a semicolon.
    return any(re.fullmatch(r" *\.[. ]*", segment) for segment in re.split(r"[/\\;?#]", path))
