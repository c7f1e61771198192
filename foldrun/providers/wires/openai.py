"""OpenAI's Chat Completions, which most other servers speak too."""

from msgspec.structs import asdict

from foldrun.messages import (
    Assistant,
    Attachment,
    Json,
    ModelRequest,
    Reply,
    Stop,
    ToolCall,
    ToolResult,
    Usage,
)
from foldrun.providers import wires
from foldrun.providers.errors import Fault, fault_from
from foldrun.providers.wires import JsonObject, RequestOptions, Wire

STOPS: dict[str, Stop] = {
    "stop": "done",
    "eos": "done",
    "end_turn": "done",
    "tool_calls": "tools",
    "length": "truncated",
    "model_length": "truncated",
    "content_filter": "refused",
}
# Finish reasons that are worth a retry. They are matched as suffixes, since Gemini puts words before them.
FAILURES = ("error", "insufficient_system_resource", "malformed_function_call")
TEXT_FIELDS = ("content", "refusal", "reasoning_content")


def body(request: ModelRequest, options: RequestOptions) -> JsonObject:
    fields: JsonObject = {"model": request.model, "stream": True}
    if options.asks_usage:
        fields["stream_options"] = {"include_usage": True}
    functions = [{"type": "function", "function": asdict(tool)} for tool in request.tools]
    if tools := wires.with_search(functions, options):
        fields["tools"] = tools
    fields["messages"] = _conversation(request, options)
    fields |= wires.cache_fields(request, options)
    if tools and request.tools_refused:
        fields["tool_choice"] = "none"
    if options.output_cap:
        fields[options.chat_cap_field] = options.output_cap
    if options.effort:
        fields["reasoning_effort"] = options.effort
    if options.schema is not None:
        schema = {"name": "result", "strict": True, "schema": options.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def _conversation(request: ModelRequest, options: RequestOptions) -> list[JsonObject]:
    turns: list[JsonObject] = [{"role": "system", "content": request.system}] if request.system else []
    # The text parts that get a cache marker.
    cached = [_parts(turn)[0] for turn in turns if options.cache]
    # A tool message holds only text, so the files from tool results are collected here, and sent after the
    # turn's last result.
    files: list[JsonObject] = []
    for message in request.messages:
        if isinstance(message, ToolResult):
            text, attachments = wires.result_parts(message, options)
            turns.append(
                {"role": "tool", "tool_call_id": message.call_id, "content": wires.mark_error(text, message)}
            )
            for attachment in attachments:
                files += [
                    {"type": "text", "text": f"From the tool result, {attachment.name}:"},
                    _file(attachment),
                ]
            continue
        if files:
            _add_user(turns, files, options)
            files = []
        if isinstance(message, Assistant):
            turns.append(
                _with_demanded_fields(
                    message.raw if options.replays(message) else _assistant(message), options
                )
            )
        elif message.attachments or (message.shared and options.cache):
            shared = [{"type": "text", "text": message.shared}] if message.shared else []
            if shared:  # only the latest shared text gets a cache marker, since their number is limited
                cached[1:] = shared
            own = [*map(_file, message.attachments), {"type": "text", "text": message.text}]
            _add_user(turns, [*shared, *own], options)
        else:
            _add_user(turns, wires.prompt_text(message), options)
    if files:
        _add_user(turns, files, options)
    if options.cache:
        if wires.may_go_on(request) and turns[-1]["role"] != "assistant" and turns[-1]["content"]:
            cached.append(_parts(turns[-1])[-1])
        for part in cached:
            part.update(options.cache.part)
    return turns


def _parts(turn: JsonObject) -> list[JsonObject]:
    """The turn's content, which is first made a list if it is plain text."""
    if isinstance(turn["content"], str):
        turn["content"] = [{"type": "text", "text": turn["content"]}]
    parts: list[JsonObject] = turn["content"]
    return parts


def _add_user(turns: list[JsonObject], content: str | list[JsonObject], options: RequestOptions) -> None:
    """Adds a user turn, or extends the last one, since some chat templates refuse two in a row."""
    turn, last_role = {"role": "user", "content": content}, turns[-1]["role"] if turns else None
    if last_role == "tool" and options.chat.after_results:
        turns.append({"role": "assistant", "content": options.chat.after_results})
    if last_role != "user":
        turns.append(turn)
    elif isinstance(turns[-1]["content"], str) and isinstance(content, str):
        turns[-1]["content"] += f"\n\n{content}"
    else:
        _parts(turns[-1]).extend(_parts(turn))


def _with_demanded_fields(turn: JsonObject, options: RequestOptions) -> JsonObject:
    turn = turn | {field: value for field, value in options.chat.turn_fields.items() if field not in turn}
    if options.chat.call_fields and (calls := turn.get("tool_calls")):
        turn["tool_calls"] = [options.chat.call_fields | calls[0], *calls[1:]]
    return turn


def _assistant(turn: Assistant) -> JsonObject:
    if not turn.calls:
        return {"role": "assistant", "content": turn.text}
    calls = []
    for call in turn.calls:
        function = {"name": call.name, "arguments": wires.valid_arguments(call.arguments)}
        calls.append({"id": call.id, "type": "function", "function": function})
    return {"role": "assistant", "content": turn.text or None, "tool_calls": calls}


def _file(attachment: Attachment) -> JsonObject:
    url = wires.data_url(attachment)
    if attachment.media_type == "application/pdf":
        return {"type": "file", "file": {"filename": attachment.name, "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


class _PartialCall:
    def __init__(self, call_id: str | None) -> None:
        self.id = call_id
        self.name = ""
        self.arguments: list[str] = []
        self.extra: Json = None  # where Gemini puts its thought signature


class ChatReader:
    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {field: [] for field in TEXT_FIELDS}
        self._details: list[JsonObject] = []
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}
        self._reason: str | None = None
        self._usage: JsonObject | None = None
        self._service_tier = ""

    def event(self, event: JsonObject) -> bool:
        if event is wires.DONE and (self._calls or any(self._pieces["content"])):
            self._reason = self._reason or "stop"  # some servers never send a finish reason
        if event.get("error"):
            raise fault_from(event)
        self._usage = event.get("usage") or self._usage
        self._service_tier = event.get("service_tier") or self._service_tier
        if choices := event.get("choices"):
            choice = choices[0]
            if choice.get("error"):
                raise fault_from(choice)
            self._reason = choice.get("finish_reason") or self._reason
            if delta := choice.get("delta"):
                self._take(delta)
        return False  # usage follows the finish reason, so only [DONE] ends the stream

    def whole(self, body: JsonObject) -> None:
        self.event(body)
        message = body["choices"][0]["message"]
        calls = [{**call, "index": index} for index, call in enumerate(message.get("tool_calls") or ())]
        self._take({**message, "tool_calls": calls})
        self.event(wires.DONE)

    def _take(self, delta: JsonObject) -> None:
        for field, value in delta.items():
            if value is None:
                continue
            if field in self._pieces:
                text = value if isinstance(value, str) else "".join(part.get("text", "") for part in value)
                self._pieces[field].append(text)
            elif field == "tool_calls":
                for piece in value:
                    self._take_call(piece)
            elif field == "reasoning_details":
                for detail in value:
                    self._take_detail(detail)

    def _take_call(self, piece: JsonObject) -> None:
        function = piece.get("function") or {}
        call = self._call_for(piece.get("id"), piece.get("index"), function.get("name"))
        call.name = call.name or function.get("name") or ""
        call.extra = piece.get("extra_content") or call.extra
        if arguments := function.get("arguments"):
            call.arguments.append(
                arguments if isinstance(arguments, str) else wires.arguments_text(arguments)
            )

    def _call_for(self, call_id: str | None, index: int | None, name: str | None) -> _PartialCall:
        """The call that a streamed piece belongs to. Servers reuse indexes, or leave out indexes or ids."""
        call = self._by_index.get(index)
        if call_id and not (call and call.id in (call_id, None)):
            starts_anew = name and index is not None
            call = None if starts_anew else next((c for c in self._calls if c.id == call_id), None)
        elif not call_id and name and call and call.name and wires.arguments_object("".join(call.arguments)):
            call = None  # a name that follows complete arguments starts another call
        elif not call_id and not name and not call and self._calls:
            call = self._calls[-1]
        if call is None:
            call = _PartialCall(call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        self._by_index[index] = call
        return call

    def _take_detail(self, detail: JsonObject) -> None:
        """OpenRouter streams a reasoning block in pieces, and wants it back whole."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        last = self._details[-1] if self._details else {}
        if field and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            joined = (last.get(field) or "") + (detail.get(field) or "")
            last.update({key: value for key, value in detail.items() if value}, **{field: joined})
        else:
            self._details.append(detail)

    def usage(self) -> Usage | None:
        usage = self._usage
        if not usage or usage.get("prompt_tokens") is None:
            return None
        prompt, details = int(usage["prompt_tokens"]), usage.get("prompt_tokens_details") or {}
        # Gemini counts reasoning tokens only in `total_tokens`, but bills them as output.
        output = max(int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - prompt)
        read = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
        write = details.get("cache_write_tokens") or 0
        tier, searches = str(self._service_tier), wires.searches_in(usage)
        return Usage(prompt, output, int(read), int(write), tier, searches, _charged(usage))

    def reply(self, origin: str) -> Reply | None:
        if self._reason is None:
            return None
        if self._reason.lower().endswith(FAILURES):
            raise Fault("down", f"the reply ended with {self._reason!r}")
        text, refusal = ("".join(self._pieces[field]) for field in ("content", "refusal"))
        calls: dict[str, ToolCall] = {}
        for call in self._calls:
            call_id = call.id if call.id and call.id not in calls else wires.new_call_id()
            calls[call_id] = ToolCall(call_id, call.name, wires.arguments_text("".join(call.arguments)))
        turn = Assistant(text or refusal, tuple(calls.values()))
        if raw := self._raw(turn):
            turn = Assistant(turn.text, turn.calls, raw, origin)
        stop = "refused" if refusal else STOPS.get(self._reason.lower())
        return Reply(turn, wires.stop_for(stop, turn), self.usage())

    def _raw(self, turn: Assistant) -> JsonObject | None:
        reasoning = self._pieces["reasoning_content"]
        if not (reasoning or self._details or any(call.extra for call in self._calls)):
            return None
        raw = _assistant(turn)
        if reasoning:
            raw["reasoning_content"] = "".join(reasoning)
        if self._details:
            raw["reasoning_details"] = self._details
        for sent, call in zip(raw.get("tool_calls", ()), self._calls, strict=True):
            if call.extra:
                sent["extra_content"] = call.extra
        return raw


def _charged(usage: JsonObject) -> float | None:
    """With the user's own vendor key, `cost` is only the router's fee, and the vendor bills the rest."""
    parts = [usage.get("cost")]
    if usage.get("is_byok"):
        parts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    amounts = [part for part in parts if isinstance(part, int | float) and part >= 0]
    return float(sum(amounts)) if amounts == parts else None


WIRE = Wire("/chat/completions", body, ChatReader)
