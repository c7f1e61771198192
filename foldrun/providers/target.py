"""Turns a `provider:` block into an address, a format and headers, or says what is missing."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, urlsplit, urlunsplit
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from foldrun.catalog.providers import PRESETS, Auth, Format, Preset, ProviderSettings
from foldrun.diagnostics import UserError
from foldrun.providers.choice import MissingKey, Variables, choose
from foldrun.workspace.names import VARIABLE

GATEWAY_VERSION = "2023-06-01"  # the version of Anthropic's Messages API that every server accepts


class Target(Struct, frozen=True, kw_only=True):
    name: str
    why: str  # how it came to be chosen
    settings: ProviderSettings  # `name` is the preset's, if there is one
    preset: Preset
    format: Format
    base_url: str  # empty for the embedded model, whose address is known only once it has started
    headers: dict[str, str]  # every header but the one that carries the API key
    key: str | None
    token_command: str | None
    auth: tuple[Auth, ...]  # the ways to send the key, in the order in which they are tried
    key_source: str | None  # where the key came from, in words; None if no key is sent
    secrets: tuple[str, ...]

    @property
    def is_embedded(self) -> bool:
        return self.settings.name == "local"

    def url(self, base_url: str, wire_path: str, model_id: str) -> str:
        path = self.preset.path.format(model=quote(model_id, safe="@")) if self.preset.path else wire_path
        return request_url(base_url, path)

    def origin(self, model_id: str) -> str:
        """Names the server and model that a reply came from, since its reasoning is valid only there."""
        address = urlsplit(self.base_url)
        # A gateway may serve several vendors under different URL paths, so the path is part of the origin. It
        # may be private, so only its checksum is kept.
        path = crc32(address.path.rstrip("/").removesuffix("/v1").encode(errors="replace"))
        return f"{self.format} {address.netloc or self.name}{f'/{path:x}' if path else ''} {model_id}"


def resolve(settings: ProviderSettings, variables: Variables) -> Target:
    choice = choose(settings, variables)
    name, base_url = choice.name, choice.base_url
    preset = PRESETS[name] if name else Preset()
    format, is_own = settings.format or preset.format, preset.owns(base_url) or name == "local"
    key, command, source = None, settings.token_command, None
    if settings.token:
        found = VARIABLE.search(settings.token)
        key = variables.expand(settings.token, "token")
        source = found[1] if found else "the provider's `token:`"
    elif choice.key:
        key, source = choice.key.value, str(choice.key)
    elif command := command or (preset.token_command if is_own else None):
        source = "what `token-command:` prints"
    return Target(
        name=name or (settings.name if settings.name != "auto" else None) or urlsplit(base_url).netloc,
        why=choice.why,
        settings=replace(settings, name=name),
        preset=preset,
        format=format,
        base_url=base_url,
        headers=_headers(settings, format, preset, is_own, variables),
        key=key and _checked_header(key, f"the key in {source}"),
        token_command=command,
        auth=_auth(settings, format, preset, is_own_key=is_own and choice.key is not None),
        key_source=source,
        secrets=tuple(dict.fromkeys(filter(None, [key, *stated_keys(settings, variables)]))),
    )


def stated_keys(settings: ProviderSettings, variables: Variables) -> Iterator[str]:
    """The secrets in `token:` and `headers:`, as far as their variables are set."""
    with suppress(MissingKey):
        yield variables.expand(settings.token or "", "token")
    for header, template in settings.headers.items():
        yield from (found.value for found in map(variables.find, VARIABLE.findall(template)) if found)
        if re.search(r"authorization|key|token|secret", header, re.IGNORECASE):
            with suppress(MissingKey):
                yield from variables.expand(template, header).split()[-1:]


def _auth(
    settings: ProviderSettings, format: Format, preset: Preset, *, is_own_key: bool
) -> tuple[Auth, ...]:
    """The headers to try the key in, one at a time: gateways differ, and Bedrock refuses two at once."""
    if settings.auth:
        return (settings.auth,)
    if is_own_key:
        return (preset.auth,)
    usual = "x-api-key" if format == "anthropic" else preset.auth
    is_bearer = settings.token_command or (preset.format == format and preset.auth == "bearer")
    order: tuple[Auth, ...] = ("bearer", usual) if is_bearer else (usual, "bearer")
    return tuple(dict.fromkeys(order))


def _headers(
    settings: ProviderSettings, format: Format, preset: Preset, is_own: bool, variables: Variables
) -> dict[str, str]:
    headers = {"content-type": "application/json"}
    if format == "anthropic":
        headers["anthropic-version"] = GATEWAY_VERSION
    if is_own:
        headers |= preset.headers
    for header, variable in preset.header_variables.items():
        if found := variables.find(variable):
            headers[header] = _checked_header(found.value, variable)
    for header, template in settings.headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", header, re.ASCII):
            raise UserError(f"{header!r} is not a header name", "correct it under the provider's `headers:`")
        what = f"header {header}"
        headers[header.lower()] = _checked_header(variables.expand(template, what), f"the {what}")
    return headers


def _checked_header(value: str, what: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise UserError(
            f"{what} holds a line break or a character that is not ASCII", "copy it again, as plain text"
        )
    return value


@lru_cache(256)
def request_url(base_url: str, path: str) -> str:
    """Neither a `/v1` nor the whole path is doubled, and a query stays at the end."""
    parts = urlsplit(base_url)
    start = parts.path.rstrip("/").removesuffix(path)
    if path.startswith("/v1/"):
        start = start.removesuffix("/v1")
    return urlunsplit(parts._replace(path=start + path))
