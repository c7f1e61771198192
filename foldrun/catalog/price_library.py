"""Answers from genai-prices, remembered on disk because importing it takes longer than a whole start-up."""

import os
from contextlib import suppress
from datetime import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from platformdirs import user_cache_path

from foldrun.catalog.settings import Price
from foldrun.catalog.tariff import Rate, Tariff

Answers = dict[str, Tariff | None]


def look_up(vendor: str | None, model_id: str) -> Tariff | None:
    """With no vendor, the library goes by the model's name."""
    file, key = _cache_file(), f"{vendor or ''}:{model_id}"
    answers: Answers = {}
    with suppress(OSError, ValueError, msgspec.DecodeError):
        answers = msgspec.json.decode(file.read_bytes(), type=Answers)
    if key not in answers:
        answers[key] = ask_library(vendor, model_id)
        with suppress(OSError):  # without the cache, the next run is only slower
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_bytes(msgspec.json.encode(answers))
            draft.replace(file)
    return answers[key]


def _cache_file() -> Path:
    # The version is read from a folder's name, since importlib.metadata is itself slow to import.
    spec = find_spec("genai_prices")
    packages = Path(spec.origin).parents[1] if spec and spec.origin else Path()
    release = max((found.stem for found in packages.glob("genai_prices-*.dist-info")), default="unknown")
    return user_cache_path("foldrun", appauthor=False) / "prices" / f"{release}.json"


def ask_library(vendor: str | None, model_id: str) -> Tariff | None:
    from genai_prices.data_snapshot import get_snapshot
    from genai_prices.types import ConditionalPrice

    try:
        _, model = get_snapshot().find_provider_model(model_id, None, vendor, None)
    except LookupError:
        return None
    listed = model.prices if isinstance(model.prices, list) else [ConditionalPrice(prices=model.prices)]
    rates = [_rate(entry.prices, entry.constraint) for entry in listed]
    by_the_token = tuple(rate for rate in rates if rate)
    return Tariff(by_the_token) if len(by_the_token) == len(rates) else None


def _rate(prices: Any, constraint: Any) -> Rate | None:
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
