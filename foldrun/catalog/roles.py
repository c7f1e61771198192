"""The candidates that a profile binds a role to."""

from foldrun.catalog.tiers import EFFORTS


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
