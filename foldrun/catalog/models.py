"""How files name a model (by tier, effort or candidate), and what each family of models accepts."""

import re
from functools import cache
from typing import Literal

from msgspec import Struct

from foldrun.catalog import read_table

Tier = Literal["fast", "default", "max"]

TIERS: dict[str, Tier] = {
    **dict.fromkeys(("fast", "haiku", "small", "cheap"), "fast"),
    **dict.fromkeys(("default", "sonnet"), "default"),
    **dict.fromkeys(("max", "opus", "large", "best"), "max"),
}
SIZES = ("small", "large", "heavy")  # the sizes of workers; a step that names none is small
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # from least to most


def tier_of(word: str) -> Tier | None:
    """None for a role or a model id."""
    return TIERS.get(word.strip().lower())


class ModelFamily(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults describe a model that nothing is known about."""

    pattern: str = ""
    efforts: tuple[str, ...] = EFFORTS[1:]
    output_cap: int | None = None
    strict_schemas: bool = False


@cache
def _families() -> list[ModelFamily]:
    return read_table("models.yaml", list[ModelFamily])


def family_of(model_id: str) -> ModelFamily:
    name = model_id.lower().replace(".", "-")
    return next((family for family in _families() if re.search(family.pattern, name)), ModelFamily())


def parse_candidate(text: str) -> tuple[str, str, str | None]:
    """Split `provider/model[:effort]`. The model may hold `/` and `:`, as in `ollama/qwen3:8b`.

    The provider is empty when the text names none.
    """
    provider, slash, model = text.strip().partition("/")
    if not slash:
        provider, model = "", provider
    stem, colon, suffix = model.rpartition(":")
    if colon and stem and suffix.lower() in EFFORTS:
        return provider, stem, suffix.lower()
    return provider, model, None
