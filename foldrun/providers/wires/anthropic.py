"""Anthropic's Messages API."""

import re
from collections import defaultdict
from itertools import groupby

from foldrun.messages import (
    Assistant,
    Attachment,
    ModelRequest,
    Reply,
    Stop,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from foldrun.providers import wires
from foldrun.providers.errors import Fault, fault_from
from foldrun.providers.wires import JsonObject, RequestOptions, Wire

CACHED = {"cache_control": {"type": "ephemeral"}}
SEARCH_BLOCKS = ("server_tool_use", "web_search_tool_result")
UNSAFE_IN_ID = re.compile(r"[^A-Za-z0-9_-]")
STOPS: dict[str, Stop] = {
    "end_turn": "done",
    "stop_sequence": "done",
    "tool_use": "tools",
    "pause_turn": "paused",
    "max_tokens": "truncated",
    "refusal": "refused",
}
DELTA_FIELDS = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}


def body(request: ModelRequest, options: RequestOptions) -> JsonObject:
    """Uses all four cache markers: on the tools, the system prompt, the shared text and the last turn."""
    cap = options.output_cap or wires.DEFAULT_OUTPUT_CAP
    fields: JsonObject = {"model": request.model, "stream": True, "max_tokens": cap}
    functions: list[JsonObject] = [
        {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools
    ]
    if tools := wires.with_search(functions, options):
        fields["tools"] = [*tools[:-1], tools[-1] | CACHED]
    if request.system.strip():
        fields["system"] = [{"type": "text", "text": request.system, **CACHED}]
    fields["messages"] = _conversation(request, options)
    if tools and request.tools_refused:
        fields["tool_choice"] = {"type": "none"}
    if options.effort:
        fields["output_config"] = {"effort": options.effort}
    if options.schema is not None:
        fields.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": options.schema}
    return fields


def _conversation(request: ModelRequest, options: RequestOptions) -> list[JsonObject]:
    turns: list[JsonObject] = []
    shared: JsonObject = {}
    # The API may refuse tool_use and tool_result blocks in a request that lists no tools, so such a request
    # sends them as plain text.
    as_text = not request.tools
    for message in request.messages:
        if isinstance(message, User):
            role, blocks = "user", _text(message.shared)
            shared = blocks[0] if blocks else shared
            blocks += [*map(_file, message.attachments), *_text(message.text)]
        elif isinstance(message, ToolResult):
            role, blocks = "user", _result(message, options, as_text)
        else:
            role, blocks = "assistant", _assistant(message, options, as_text)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    shared.update(CACHED)
    if turns and turns[-1]["role"] == "user" and wires.may_go_on(request):
        turns[-1]["content"][-1].update(CACHED)
    return turns


def _text(text: str) -> list[JsonObject]:
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def _assistant(turn: Assistant, options: RequestOptions, as_text: bool) -> list[JsonObject]:
    blocks = _text(turn.text)
    if as_text and turn.calls:
        return blocks + _text("\n".join(f"[Called {call.name} with {call.arguments}]" for call in turn.calls))
    # A search's blocks may be refused in a request that does not list the search tool.
    if options.replays(turn) and (
        options.search_tool or not any(b["type"] in SEARCH_BLOCKS for b in turn.raw)
    ):
        return list(turn.raw)
    for call in turn.calls:
        given = wires.arguments_object(call.arguments)
        blocks.append({"type": "tool_use", "id": _safe_id(call.id), "name": call.name, "input": given})
    return blocks


def _result(result: ToolResult, options: RequestOptions, as_text: bool) -> list[JsonObject]:
    text, attachments = wires.result_parts(result, options)
    files = [_file(attachment) for attachment in attachments]
    if as_text:
        return _text(f"[Tool result]\n{wires.mark_error(text, result)}") + files
    block: JsonObject = {"type": "tool_result", "tool_use_id": _safe_id(result.call_id)}
    if files:  # the API refuses `is_error` on a result that holds anything but text
        text = wires.mark_error(text, result)
    elif result.is_error:
        block["is_error"] = True
    block["content"] = _text(text) + files or _text("(no output)")
    return [block]


def _safe_id(call_id: str) -> str:
    """An id that another provider issued may hold characters that this API refuses."""
    return UNSAFE_IN_ID.sub("_", call_id)


def _file(attachment: Attachment) -> JsonObject:
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.base64}
    return {"type": "document" if attachment.media_type == "application/pdf" else "image", "source": source}


class MessagesReader:
    def __init__(self) -> None:
        self._blocks: dict[int, JsonObject] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: JsonObject = {}
        self._reason: str | None = None

    def event(self, event: JsonObject) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if field := DELTA_FIELDS.get(delta["type"]):
                self._pieces[event["index"], field].append(delta[field])
            elif delta["type"] == "citations_delta":
                block = self._blocks[event["index"]]
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "message_start":
            self._count(event["message"])
        elif kind == "message_delta":
            self._reason = event["delta"].get("stop_reason") or self._reason
            self._count(event)
        elif kind == "message_stop":
            self._reason = self._reason or "end_turn"
        elif kind == "error" or event.get("error"):
            raise fault_from(event)
        return kind == "message_stop"

    def whole(self, body: JsonObject) -> None:
        self._blocks = dict(enumerate(body["content"]))
        self._reason = body["stop_reason"]
        self._count(body)

    def _count(self, holder: JsonObject) -> None:
        """Counts are running totals, so a later one replaces an earlier one."""
        self._usage.update({name: n for name, n in (holder.get("usage") or {}).items() if n is not None})

    def usage(self) -> Usage | None:
        if "input_tokens" not in self._usage:
            return None
        read, write = (int(self._usage.get(f"cache_{kind}_input_tokens", 0)) for kind in ("read", "creation"))
        output = int(self._usage.get("output_tokens", 0)) if self._reason else 0
        tier = "fast" if self._usage.get("speed") == "fast" else str(self._usage.get("service_tier", ""))
        # This API's `input_tokens` leaves out the tokens that were read from or written to the cache.
        prompt = int(self._usage["input_tokens"]) + read + write
        return Usage(prompt, output, read, write, tier, wires.searches_in(self._usage))

    def reply(self, origin: str) -> Reply | None:
        if self._reason is None:
            return None
        if self._reason == "schema_enforcement_failed":
            raise Fault("rejected", "the reply ended with schema_enforcement_failed")
        if self._reason == "model_context_window_exceeded":  # a higher output cap would not help
            raise Fault("overflow", "the model's window filled up before the reply was finished")
        for (index, field), pieces in self._pieces.items():
            block = self._blocks[index]
            block[field] = (block.get(field) or "") + "".join(pieces)
        blocks = [block for _, block in sorted(self._blocks.items())]
        calls = []
        for block in blocks:
            if written := block.pop("partial_json", None):
                block["input"] = wires.arguments_object(written)
            if block["type"] == "tool_use":
                block["id"] = block.get("id") or wires.new_call_id()
                arguments = wires.arguments_text(written or block.get("input"))
                calls.append(ToolCall(block["id"], block["name"], arguments))
        turn = Assistant(_reply_text(blocks), tuple(calls))
        if any(block["type"] not in ("text", "tool_use") for block in blocks):
            raw = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
            turn = Assistant(turn.text, turn.calls, raw, origin)
        return Reply(turn, wires.stop_for(STOPS.get(self._reason), turn), self.usage())


def _reply_text(blocks: list[JsonObject]) -> str:
    """Citations split a sentence over blocks, but what follows a search starts a paragraph."""
    stretches = groupby(blocks, lambda block: block["type"] in SEARCH_BLOCKS)
    texts = ("".join(b["text"] for b in stretch if b["type"] == "text") for _, stretch in stretches)
    return "\n\n".join(filter(None, texts))


WIRE = Wire("/v1/messages", body, MessagesReader)
