"""OpenAI's Responses API, with nothing stored on the server."""

from msgspec.structs import asdict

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
from foldrun.providers.errors import fault_from
from foldrun.providers.wires import JsonObject, RequestOptions, Wire

LAST_EVENTS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}
INCOMPLETE: dict[str, Stop] = {"max_output_tokens": "truncated", "content_filter": "refused"}


def body(request: ModelRequest, options: RequestOptions) -> JsonObject:
    fields: JsonObject = {"model": request.model, "stream": True, "store": False}
    if options.asks_reasoning:
        fields["include"] = ["reasoning.encrypted_content"]
    # Strict mode is the default, and would make every optional argument required.
    functions = [{"type": "function", **asdict(tool), "strict": False} for tool in request.tools]
    if tools := wires.with_search(functions, options):
        fields["tools"] = tools
    fields |= wires.cache_fields(request, options)
    fields["input"] = _conversation(request, options)
    if tools and request.tools_refused:
        fields["tool_choice"] = "none"
    if options.output_cap:
        fields["max_output_tokens"] = options.output_cap
    if options.effort:
        fields["reasoning"] = {"effort": options.effort}
    if options.schema is not None:
        schema = {"type": "json_schema", "name": "result", "strict": True, "schema": options.schema}
        fields["text"] = {"format": schema}
    return fields


def _conversation(request: ModelRequest, options: RequestOptions) -> list[JsonObject]:
    # The system prompt is sent as a message and not as `instructions`, since some models read that field
    # after the input, where it is never cached.
    items = [_cached("developer", request.system, options)] if request.system else []
    for message in request.messages:
        if isinstance(message, User):
            items += [_cached("user", message.shared, options)] if message.shared else []
            items.append({"role": "user", "content": _prompt(message)})
        elif isinstance(message, ToolResult):
            items.append(_result(message, options))
        else:
            items += message.raw if options.replays(message) else _assistant(message)
    return items


def _cached(role: str, text: str, options: RequestOptions) -> JsonObject:
    """A message of its own, since a cached prefix ends only at a message's end or at a marker."""
    content = [{"type": "input_text", "text": text, **options.cache.part}] if options.cache else text
    return {"role": role, "content": content}


def _prompt(message: User) -> str | list[JsonObject]:
    if not message.attachments:
        return message.text
    # Here, unlike in a tool's result, an image must state its `detail`.
    files = (
        part | {"detail": "auto"} if "image_url" in part else part for part in map(_file, message.attachments)
    )
    return [*files, {"type": "input_text", "text": message.text}]


def _assistant(turn: Assistant) -> list[JsonObject]:
    items: list[JsonObject] = []
    if turn.text:
        items.append({"type": "message", "role": "assistant", "content": turn.text})
    for call in turn.calls:
        arguments = wires.valid_arguments(call.arguments)
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments})
    return items


def _result(result: ToolResult, options: RequestOptions) -> JsonObject:
    text, attachments = wires.result_parts(result, options)
    text = wires.mark_error(text, result)
    output = [{"type": "input_text", "text": text}, *map(_file, attachments)] if attachments else text
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _file(attachment: Attachment) -> JsonObject:
    if attachment.media_type == "application/pdf":
        return {"type": "input_file", "filename": attachment.name, "file_data": wires.data_url(attachment)}
    return {"type": "input_image", "image_url": wires.data_url(attachment)}


class ResponsesReader:
    def __init__(self) -> None:
        self._usage: JsonObject | None = None
        self._service_tier = ""
        self._items: list[JsonObject] = []
        self._response: JsonObject | None = None

    def event(self, event: JsonObject) -> bool:
        kind = event.get("type")
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in LAST_EVENTS:
            self.whole({"status": LAST_EVENTS[kind], "output": [], **event["response"]})
            return True
        elif kind == "error" or event.get("error"):
            raise fault_from(event)
        return False

    def whole(self, body: JsonObject) -> None:
        self._usage, self._service_tier = body.get("usage"), str(body.get("service_tier") or "")
        if body["status"] == "failed":
            raise fault_from(body.get("error") or "the response failed")
        self._response = body

    def usage(self) -> Usage | None:
        usage = self._usage
        if not usage or usage.get("input_tokens") is None:
            return None
        details = usage.get("input_tokens_details") or {}
        read, write = (int(details.get(name) or 0) for name in ("cached_tokens", "cache_write_tokens"))
        items = self._items or (self._response or {}).get("output") or ()
        # Only searches are counted. The search tool can also open a page or look in one, but those actions
        # are free.
        actions = (item.get("action") or {} for item in items if item["type"] == "web_search_call")
        searches = sum(action.get("type", "search") == "search" for action in actions)
        prompt, output = int(usage["input_tokens"]), int(usage.get("output_tokens") or 0)
        return Usage(prompt, output, read, write, self._service_tier, searches)

    def reply(self, origin: str) -> Reply | None:
        response = self._response
        if response is None:
            return None
        items = self._items or response["output"] or []
        messages = [item for item in items if item["type"] == "message"]
        # Commentary is what a model says while it works; it is no part of the answer that follows.
        answers = [item for item in messages if item.get("phase") != "commentary"] or messages
        parts = [part for item in answers for part in item["content"]]
        calls = []
        for item in items:
            if item["type"] == "function_call":
                item["call_id"] = item.get("call_id") or wires.new_call_id()
                arguments = wires.arguments_text(item.get("arguments"))
                calls.append(ToolCall(item["call_id"], item["name"], arguments))
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        turn = Assistant(text, tuple(calls))
        if any(item["type"] not in ("message", "function_call") or item.get("phase") for item in items):
            turn = Assistant(turn.text, turn.calls, items, origin)
        stop = "refused" if any(part["type"] == "refusal" for part in parts) else _stop(response)
        return Reply(turn, wires.stop_for(stop, turn), self.usage())


def _stop(response: JsonObject) -> Stop | None:
    if response["status"] == "completed":
        return "done"
    return INCOMPLETE.get((response.get("incomplete_details") or {}).get("reason", ""))


WIRE = Wire("/responses", body, ResponsesReader)
