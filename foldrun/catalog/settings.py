"""A `provider:` block as the user wrote it."""

from typing import Literal

from msgspec import Struct

from foldrun.messages import Json

Format = Literal["anthropic", "openai", "responses"]


class Price(Struct, frozen=True):
    """US dollars per million tokens."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None


class ProviderSettings(Struct, frozen=True, kw_only=True):
    """What is unset comes from the preset `name`. `${NAME}` is not yet expanded."""

    name: str | None = None
    base_url: str | None = None
    format: Format | None = None
    token: str | None = None
    models: dict[str, str] = {}
    prices: dict[str, Price] = {}
    concurrency: int | None = None
    retries: int | None = None
    params: dict[str, Json] = {}
    headers: dict[str, str] = {}
    fallback: "ProviderSettings | None" = None
