"""Chooses the options that one model on one endpoint accepts, and drops those that it turns out to refuse."""

import re

from msgspec.structs import replace

from foldrun.catalog.models import EFFORTS, family_of
from foldrun.catalog.providers import CAP_FIELDS, output_cap, stated_cap_field
from foldrun.messages import Assistant, Json, ModelRequest
from foldrun.providers.errors import OVER_ALLOWANCE, Fault
from foldrun.providers.target import Target
from foldrun.providers.wires import JsonObject, RequestOptions

MEDIA_TYPES = {"image": ("image/png", "image/jpeg", "image/gif", "image/webp"), "pdf": ("application/pdf",)}
STRICT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "enum"}
ANNOTATIONS = {"description", "title"}
SMALLEST_CAP = 1024  # output tokens; under a lower cap a reply would be cut off, and still be paid for
BAD_REASONING = (
    r"signature|thinking.{0,40}block|encrypted.content|reasoning.(item|content|details)|'reasoning'"
)


def media_types(target: Target) -> frozenset[str]:
    kinds = target.preset.media if target.settings.media is None else target.settings.media
    return frozenset(media_type for kind in kinds for media_type in MEDIA_TYPES[kind])


class ModelOptions:
    def __init__(self, target: Target, model_id: str) -> None:
        preset, params, family = target.preset, target.settings.params, family_of(model_id)
        stated = stated_cap_field(params)
        self.origin = target.origin(model_id)
        # An output cap in `params:` is taken out here, so that it is sent under the field name that this API
        # format uses.
        self.params = preset.params | {field: value for field, value in params.items() if field != stated}
        self._cap_is_stated = stated is not None
        self._search_tool = preset.search_tool(target.format)
        self._efforts = family.efforts
        self._schemas = "none" if preset.schemas == "strict" and not family.strict_schemas else preset.schemas
        self.defaults = RequestOptions(
            origin=self.origin,
            output_cap=output_cap(preset, params, model_id),
            chat_cap_field=stated if stated == "max_completion_tokens" else preset.chat_cap_field,
            asks_usage=preset.chat.takes_stream_options and params.get("stream", True) is True,
            cache=preset.cache if preset.cache and re.search(preset.cache.models, model_id) else None,
            chat=preset.chat,
            media_types=media_types(target),
        )

    def for_request(self, request: ModelRequest) -> RequestOptions:
        options = self._for_model(request)
        return replace(options, output_cap=request.output_cap) if request.output_cap else options

    def _for_model(self, request: ModelRequest) -> RequestOptions:
        if request.web_search and self._search_tool:
            # Some vendors refuse a request with both web search and an enforced schema. So the schema is not
            # enforced here; the prompt still states it.
            return replace(self.defaults, effort=self._effort(request.effort), search_tool=self._search_tool)
        if request.effort is None and request.schema is None:
            return self.defaults
        enforced = self._schemas == "any" or (self._schemas == "strict" and _is_strict(request.schema))
        schema = request.schema if enforced else None
        return replace(self.defaults, effort=self._effort(request.effort), schema=schema)

    def _effort(self, wanted: str | None) -> str | None:
        """The highest effort that the model accepts, up to the one wanted. `minimal` may become `low`."""
        if wanted == "minimal" and wanted not in self._efforts:
            wanted = "low"
        allowed = EFFORTS[: EFFORTS.index(wanted) + 1] if wanted in EFFORTS else ()
        return next((level for level in reversed(allowed) if level in self._efforts), None)

    def after_refusal(
        self, request: ModelRequest, sent: RequestOptions, fault: Fault
    ) -> tuple[RequestOptions, str] | None:
        """If the fault blames an option that foldrun added: the options without it, and words for the user.

        An option is only ever lowered or dropped, so the retries cannot go on for ever.
        """
        words = fault.words.lower()
        if not self._cap_is_stated and (cap := _affordable_cap(words, sent.output_cap)):
            return replace(sent, output_cap=cap), f"for at most {cap:,} tokens"
        if fault.kind != "rejected" or not fault.reached:
            return None
        if sent.asks_reasoning and "encrypted content is not supported" in words:
            # Reasoning that is not encrypted cannot be sent back to a server that stores nothing.
            return self._remember(sent, asks_reasoning=False, origin=None), "without encrypted reasoning"
        if sent.cache and re.search(r"cache_control|prompt_cache", words):
            return self._remember(sent, cache=None), "without cache markers"
        replayed = any(isinstance(turn, Assistant) and sent.replays(turn) for turn in request.messages)
        if replayed and re.search(BAD_REASONING, words):
            return replace(sent, origin=None), "without its earlier reasoning"
        if sent.effort and re.search(
            r"effort|support (thinking|reasoning)|invalid (reasoning|think) value", words
        ):
            common = ("low", "medium", "high")
            self._efforts = () if sent.effort in common else tuple(e for e in self._efforts if e in common)
            effort = self._effort(sent.effort)
            return replace(sent, effort=effort), f"with {effort or 'no'} effort setting"
        if sent.schema is not None and re.search(r"schema|grammar|response_format", words):
            return replace(sent, schema=None), "with the schema in the prompt only"
        if sent.asks_usage and "stream_options" in words:
            return self._remember(sent, asks_usage=False), "without asking for token counts"
        if sent.output_cap and sent.chat_cap_field == "max_tokens" and "max_completion_tokens" in words:
            return self._remember(sent, chat_cap_field="max_completion_tokens"), "with max_completion_tokens"
        cap_is_stated = self._cap_is_stated or request.output_cap
        if sent.output_cap and not cap_is_stated and any(field in words for field in CAP_FIELDS):
            return self._remember(sent, output_cap=None), "with a lower output cap"
        return None

    def _remember(self, sent: RequestOptions, **changes: Json) -> RequestOptions:
        """The changed options. Later requests for this model start with the same changes."""
        self.defaults = replace(self.defaults, **changes)
        return replace(sent, **changes)


def _affordable_cap(words: str, cap: int | None) -> int | None:
    """A lower output cap, where the cap in full is more than the account's credit or allowance covers."""
    if credit := re.search(r"can only afford (\d+)", words):
        room = min(int(credit[1]), cap or int(credit[1]))
    elif cap and (allowance := re.search(OVER_ALLOWANCE, words)) and int(allowance[2]) > cap:
        room = cap - max(0, int(allowance[2]) - int(allowance[1]))
    else:
        return None
    # Leave a tenth spare, since other calls draw on the same credit or token allowance.
    lower = room * 9 // 10
    return lower if lower >= SMALLEST_CAP else None


def merge_params(body: JsonObject, params: JsonObject) -> JsonObject:
    """Objects merge field by field, and null removes a field."""
    merged = dict(body)
    for field, value in params.items():
        if value is None:
            merged.pop(field, None)
        elif isinstance(value, dict):
            merged[field] = merge_params(merged[field] if isinstance(merged.get(field), dict) else {}, value)
        else:
            merged[field] = value
    return merged


def _is_strict(schema: Json, depth: int = 0) -> bool:
    """Whether the schema is within the subset that both Anthropic and OpenAI enforce."""
    if not isinstance(schema, dict) or depth > 4 or not schema.keys() <= STRICT_KEYWORDS | ANNOTATIONS:
        return False
    if schema.get("type") == "object":
        properties = schema.get("properties")
        return (
            isinstance(properties, dict)
            and schema.get("additionalProperties") is False
            and set(schema.get("required", ())) == properties.keys()
            and all(_is_strict(inner, depth + 1) for inner in properties.values())
        )
    if schema.get("type") == "array":
        return depth > 0 and _is_strict(schema.get("items"), depth + 1)
    return depth > 0 and schema.get("type") in ("string", "number", "integer", "boolean")
