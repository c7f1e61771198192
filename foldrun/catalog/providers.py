"""A `provider:` block as the user wrote it, and the presets that fill in what it leaves out."""

import re
from collections.abc import Mapping
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from foldrun.catalog import read_table
from foldrun.catalog.models import Tier, family_of, tier_of
from foldrun.messages import Json

Format = Literal["anthropic", "openai", "responses"]
Auth = Literal["bearer", "x-api-key", "api-key"]  # `authorization: Bearer`, or the header of that name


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
    token_command: str | None = None
    auth: Auth | None = None
    models: dict[str, str] = {}
    prices: dict[str, Price] = {}
    concurrency: int | None = None
    retries: int | None = None
    media: tuple[str, ...] | None = None
    params: dict[str, Json] = {}
    headers: dict[str, str] = {}
    fallback: "ProviderSettings | None" = None


class CacheMarkers(Struct, frozen=True, forbid_unknown_fields=True):
    """How a provider is told what to cache, on the formats that have no one way to say it."""

    models: str  # a pattern for the ids of the models that accept these markers
    part: dict[str, Json]  # the fields of a text part at which a cached prefix ends
    single_turn: dict[str, Json] = {}  # fields added to a request that is unlikely to have a next turn


class ChatHabits(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a server departs from Chat Completions."""

    takes_stream_options: bool = True
    # Fields that the server requires in each assistant turn, and in the first tool call of a turn. They are
    # added where they are missing, as in a turn that another provider wrote.
    turn_fields: dict[str, Json] = {}
    call_fields: dict[str, Json] = {}
    # Some servers refuse a user message straight after a tool result. This text is then sent between the two,
    # as an assistant message.
    after_results: str = ""


class Preset(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults describe a server that nothing is known about."""

    base_url: str | None = None
    base_url_variable: str | None = None
    # For a cloud provider, whose address depends on the customer or the region.
    base_url_template: str | None = None
    host_pattern: str | None = None
    host_aliases: dict[str, str] = {}  # the hosts that do not follow the template
    known_by_host: bool = True  # False where the same host serves other APIs, so the preset must be named
    format: Format = "openai"
    # A URL path to use instead of the format's usual one. The model's id replaces `{model}` in it, and is not
    # sent in the body.
    path: str | None = None
    params: dict[str, Json] = {}
    key_variables: tuple[str, ...] = ()
    token_command: str | None = None
    auth: Auth = "bearer"
    headers: dict[str, str] = {}
    header_variables: dict[str, str] = {}  # for each header, the variable whose value is sent if it is set
    hints: dict[str, str] = {}  # for words in the provider's error message, the hint to show the user
    cache: CacheMarkers | None = None
    chat: ChatHabits = ChatHabits()
    # The tool-call ids that the provider accepts. Any other id is replaced by nine hexadecimal digits, so the
    # pattern must match those.
    call_id_pattern: str = ".+"
    models: dict[str, str] = {}
    chat_cap_field: str = "max_tokens"
    output_cap: int | None = None
    media: tuple[Literal["image", "pdf"], ...] = ("image", "pdf")
    schemas: Literal["none", "strict", "any"] = "none"  # which JSON Schemas it can enforce
    web_search: dict[str, str] | None = None  # the provider's web search tool, as a request lists it
    search_fee: float = 0  # US dollars for one search
    only_streams: bool = False  # its `path` gives only streamed replies
    # The server silently drops the part of a prompt that does not fit the context window, and reports only
    # the tokens that it kept.
    cuts_prompts: bool = False
    priced_as: str | None = None  # the provider's id in the price tables
    states_cost: bool = False  # each reply states its cost in US dollars, which is more exact than a table
    self_hosted: bool = False
    batches: bool = False  # it serves its format's batch API

    def search_tool(self, format: Format | None) -> dict[str, str] | None:
        return self.web_search if format in (None, self.format) else None

    def models_at(self, url: str, stated: dict[str, str]) -> dict[str, str]:
        """The models by tier. On a server other than the preset's, stated models replace the preset's."""
        if self.owns(url):
            return self.models | stated
        return stated or self.models

    def owns(self, url: str) -> bool:
        """Whether `url` is this provider's own, so that its key may be sent there."""
        try:
            given, own = urlsplit(url.strip().lower()), urlsplit(self.base_url or "")
        except ValueError:
            return False
        if self.base_url:
            return (given.scheme, given.netloc) == (own.scheme, own.netloc)
        return given.scheme == "https" and bool(
            self.host_pattern and re.fullmatch(self.host_pattern, given.netloc)
        )


PRESETS = read_table("presets.yaml", dict[str, Preset])
PROVIDER_NAMES = (*PRESETS, "auto")
# The variables that hold providers' API keys, which no tool is given. Only each preset's first variable is
# listed, since other services use its other names too.
KEY_VARIABLES = tuple(preset.key_variables[0] for preset in PRESETS.values() if preset.key_variables)
CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
BATCH_PRICE = 0.5  # the share of a call's token price that is paid in a batch
NEAREST_TIERS: dict[Tier, tuple[Tier, ...]] = {
    "fast": ("fast", "default", "max"),
    "default": ("default", "fast", "max"),
    "max": ("max", "default", "fast"),
}


def preset_name(settings: ProviderSettings) -> str | None:
    """The preset that the settings name, or else the hosted one whose address they give."""
    name = (settings.name or "").strip().lower()
    if name in PRESETS:
        return name
    if not settings.base_url:
        return None
    for name, preset in PRESETS.items():
        if preset.known_by_host and not preset.self_hosted and preset.owns(settings.base_url):
            return name
    return None


def preset_of(settings: ProviderSettings) -> Preset:
    return PRESETS.get(preset_name(settings) or "", Preset())


def models_of(settings: ProviderSettings) -> dict[str, str]:
    """The provider's model for each tier, as far as that is known without reading variables."""
    preset = preset_of(settings)
    return preset.models_at(settings.base_url or preset.base_url or "", settings.models)


def has_web_search(settings: ProviderSettings | None) -> bool:
    """True too when the provider is left to whichever key is set, which only a run can tell."""
    settings = settings or ProviderSettings()
    if name := preset_name(settings):
        return PRESETS[name].search_tool(settings.format) is not None
    return not settings.base_url


def has_batch_api(settings: ProviderSettings | None) -> bool:
    """A server with no preset is taken to have its format's, as is a provider that only a run can tell."""
    name = preset_name(settings or ProviderSettings())
    return PRESETS[name].batches if name else True


def model_for(models: Mapping[str, str], word: str) -> str | None:
    """The id for a tier, or for the nearest tier that has one. A word that is no tier is an id already."""
    tier = tier_of(word)
    if tier is None:
        return word
    by_tier = {tier_of(key): model for key, model in models.items()}
    return next((by_tier[near] for near in NEAREST_TIERS[tier] if by_tier.get(near)), None)


def stated_cap_field(params: Mapping[str, Json]) -> str | None:
    return next((field for field in CAP_FIELDS if isinstance(params.get(field), int)), None)


def output_cap(preset: Preset, params: Mapping[str, Json], model_id: str) -> int | None:
    """The most tokens that a reply may have. None leaves that to the server."""
    if field := stated_cap_field(params):
        return int(params[field])
    # A self-hosted server's context window may be far below the vendor's output cap for the same model, so
    # that cap is not applied to it.
    return preset.output_cap or (None if preset.self_hosted else family_of(model_id).output_cap)
