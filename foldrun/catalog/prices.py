"""What a model costs: as the user states it, else from prices.yaml, else from genai-prices.

Importing genai-prices takes about 80 ms and every run needs a price, so its answers are cached on disk.
They are kept as a `Tariff`, which is why the rates by prompt size, date and hour are applied here.
"""

import os
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from foldrun.catalog import read_table
from foldrun.catalog.providers import PRESETS, Price, ProviderSettings, preset_of
from foldrun.messages import Usage

FREE = Price(0, 0)
STANDARD_SERVICE = ("", "auto", "default", "standard", "on_demand")
CACHE_WRITE_PREMIUM = 1.25  # times the input price, at the providers that report cache writes


class Rate(Struct, frozen=True):
    # Prices by the prompt size in tokens above which they apply, starting at 0. A prompt over a size pays
    # that size's price for all its tokens.
    above: dict[int, Price]
    since: date | None = None
    hours: tuple[time, time] | None = None  # UTC

    def applies(self, now: datetime) -> bool:
        if self.hours:
            start, end = self.hours
            return start <= now.time() < end if start <= end else not end <= now.time() < start
        return self.since is None or self.since <= now.date()


class Tariff(Struct, frozen=True):
    """All the prices of one model."""

    rates: tuple[Rate, ...]  # if several rates apply to a call, the last one is used

    def price(self, prompt_tokens: int = 0, now: datetime | None = None) -> Price:
        rate = self.rates[0]
        for later in self.rates[1:]:
            if later.applies(now or datetime.now(UTC)):
                rate = later
        return rate.above[max((size for size in rate.above if size < prompt_tokens), default=0)]

    def cost(self, usage: Usage) -> float:
        price = self.price(usage.input)
        read = price.input if price.cache_read is None else price.cache_read
        write = price.input * CACHE_WRITE_PREMIUM if price.cache_write is None else price.cache_write
        fresh = max(0, usage.input - usage.cache_read - usage.cache_write)
        prompt = fresh * price.input + usage.cache_read * read + usage.cache_write * write
        return (prompt + usage.output * price.output) / 1e6


@cache
def own_prices() -> dict[str, dict[str, dict[int, Price]]]:
    return read_table("prices.yaml", dict[str, dict[str, dict[int, Price]]])


def tariff_of(settings: ProviderSettings | None, model_id: str, service_tier: str = "") -> Tariff | None:
    """None when the price is unknown. With no service tier, it is the one that `params:` asks for."""
    settings = settings or ProviderSettings()
    preset = preset_of(settings)
    if stated := settings.prices.get(model_id, FREE if preset is PRESETS["local"] else None):
        return Tariff((Rate({0: stated}),))
    if preset.self_hosted:
        return None  # a vendor's price for a model of the same name says nothing about this server
    service = str(service_tier or settings.params.get("speed") or settings.params.get("service_tier") or "")
    if service not in STANDARD_SERVICE and (tariff := ask_library(preset.priced_as, model_id, service)):
        return tariff
    for vendor, models in own_prices().items():
        if model_id in models and preset.priced_as in (vendor, None):
            return Tariff((Rate(models[model_id]),))
    return _ask_cache_then_library(preset.priced_as, model_id)


def window_of(settings: ProviderSettings, model_id: str) -> int | None:
    """The model's context window in tokens. A server that a team runs itself sets its own."""
    from genai_prices.data_snapshot import get_snapshot

    if (preset := preset_of(settings)).self_hosted or preset is PRESETS["local"]:
        return None
    with suppress(LookupError):
        return get_snapshot().find_provider_model(model_id, None, preset.priced_as, None)[1].context_window
    return None


def _ask_cache_then_library(vendor: str | None, model_id: str) -> Tariff | None:
    file, key = _cache_file(), f"{vendor or ''}:{model_id}"
    answers: dict[str, Tariff | None] = {}
    with suppress(OSError, ValueError, msgspec.DecodeError):
        answers = msgspec.json.decode(file.read_bytes(), type=dict[str, Tariff | None])
    if key not in answers:
        answers[key] = ask_library(vendor, model_id)
        with suppress(OSError):  # without the cache, the next run is only slower
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_bytes(msgspec.json.encode(answers))
            draft.replace(file)
    return answers[key]


def _cache_file() -> Path:
    from platformdirs import user_cache_path

    # The version is read from a folder's name, since importlib.metadata is itself slow to import.
    spec = find_spec("genai_prices")
    packages = Path(spec.origin).parents[1] if spec and spec.origin else Path()
    release = max((found.stem for found in packages.glob("genai_prices-*.dist-info")), default="unknown")
    return user_cache_path("foldrun", appauthor=False) / "prices" / f"{release}.json"


def ask_library(vendor: str | None, model_id: str, service_tier: str = "") -> Tariff | None:
    """With no vendor, the library goes by the model's name."""
    from genai_prices.data_snapshot import get_snapshot
    from genai_prices.types import ConditionalPrice

    try:
        _, model = get_snapshot().find_provider_model(model_id, None, vendor, None)
    except LookupError:
        return None
    prices = model.prices
    if service_tier:  # vendors have three names for the service tier, so all three are set
        context = dict.fromkeys(("service_tier", "speed", "processing"), service_tier)
        prices = model.get_prices(datetime.now(UTC), context)
    listed = prices if isinstance(prices, list) else [ConditionalPrice(prices=prices)]
    rates = [_rate(entry.prices, entry.constraint) for entry in listed]
    by_the_token = tuple(rate for rate in rates if rate)
    return Tariff(by_the_token) if len(by_the_token) == len(rates) else None


def _rate(prices: Any, constraint: Any) -> Rate | None:
    """None for a model that is not priced by the token."""
    fresh, output, read, write = (
        getattr(prices, f"{kind}_mtok", None) for kind in ("input", "output", "cache_read", "cache_write")
    )
    if fresh is None or output is None:
        return None
    columns = [_by_size(fresh if price is None else price) for price in (fresh, output, read, write)]
    above = {
        size: Price(*(column[max(start for start in column if start <= size)] for column in columns))
        for size in sorted(set().union(*columns))
    }
    hours: tuple[time, time] | None = None
    if hasattr(constraint, "start_time"):
        hours = constraint.start_time.replace(tzinfo=None), constraint.end_time.replace(tzinfo=None)
    return Rate(above, getattr(constraint, "start_date", None), hours)


def _by_size(price: Any) -> dict[int, float]:
    tiers = {tier.start: float(tier.price) for tier in getattr(price, "tiers", ())}
    return {0: float(getattr(price, "base", price)), **tiers}
