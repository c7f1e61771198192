"""The most tokens that a reply may have."""

from collections.abc import Mapping

from foldrun.catalog.models import traits_of
from foldrun.catalog.presets import Preset
from foldrun.messages import Json

CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def stated_cap_field(params: Mapping[str, Json]) -> str | None:
    return next((field for field in CAP_FIELDS if isinstance(params.get(field), int)), None)


def output_cap(preset: Preset, params: Mapping[str, Json], model_id: str) -> int | None:
    """None leaves it to the server."""
    if field := stated_cap_field(params):
        return int(params[field])
    # A self-hosted server knows its own window, which may be far below the vendor's cap.
    return preset.output_cap or (None if preset.self_hosted else traits_of(model_id).output_cap)
