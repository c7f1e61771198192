"""The words that name a model tier, and the levels of effort."""

from typing import Literal

Tier = Literal["fast", "default", "max"]

TIERS: dict[str, Tier] = {
    "fast": "fast",
    "haiku": "fast",
    "small": "fast",
    "cheap": "fast",
    "default": "default",
    "sonnet": "default",
    "max": "max",
    "opus": "max",
    "large": "max",
    "best": "max",
}

SIZES = ("small", "large", "heavy")  # of workers; a step that names none is small
EFFORTS = ("low", "medium", "high", "xhigh", "max")  # from least to most


def tier_of(word: str) -> Tier | None:
    """None for a role or a model id."""
    return TIERS.get(word.strip().lower())
