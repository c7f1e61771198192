"""What the wire formats share. Each module here is named after its `format:`, and has a WIRE.

A wire turns a conversation into a request body, and the server's events into a reply. It does no I/O.
"""

import os
from collections.abc import Callable
from typing import Protocol

import msgspec
from msgspec import Struct

from foldrun.catalog.providers import CacheMarkers, ChatHabits
from foldrun.messages import Assistant, Attachment, Json, ModelRequest, Reply, Stop, ToolResult, Usage, User

JsonObject = dict[str, Json]
DEFAULT_OUTPUT_CAP = 16_384
DONE: JsonObject = {}  # stands for the event `[DONE]`, which is no JSON


class RequestOptions(Struct, frozen=True, kw_only=True):
    """The settings of one request, limited to what its endpoint and model accept."""

    origin: str | None  # turns with this origin are sent back raw, with their reasoning; None sends none
    effort: str | None = None
    schema: JsonObject | None = None
    output_cap: int | None  # None leaves it to the server, where the API format allows that
    chat_cap_field: str
    asks_usage: bool
    asks_reasoning: bool = True  # ask for the encrypted reasoning; only in the Responses API
    cache: CacheMarkers | None
    chat: ChatHabits
    media_types: frozenset[str]
    search_tool: JsonObject | None = None

    def replays(self, turn: Assistant) -> bool:
        return turn.raw is not None and turn.origin == self.origin


class ReplyReader(Protocol):
    """Gathers one reply. Each method raises Fault if the provider reports an error."""

    def event(self, event: JsonObject) -> bool:
        """Take a streamed event, and say whether it was the last."""

    def whole(self, body: JsonObject) -> None:
        """Take a reply that was not streamed."""

    def usage(self) -> Usage | None:
        """What has been reported so far. Its output is 0 until the provider has given the final count."""

    def reply(self, origin: str) -> Reply | None:
        """None if the provider never said that the reply was over."""


class Wire(Struct, frozen=True):
    path: str
    body: Callable[[ModelRequest, RequestOptions], JsonObject]
    reader: Callable[[], ReplyReader]


def with_search(tools: list[JsonObject], options: RequestOptions) -> list[JsonObject]:
    return [*tools, options.search_tool] if options.search_tool else tools


def may_go_on(request: ModelRequest) -> bool:
    """Whether another turn is likely. A cache write costs extra, so only then is the prompt's end cached."""
    return bool(request.tools) or any(isinstance(message, Assistant) for message in request.messages)


def cache_fields(request: ModelRequest, options: RequestOptions) -> JsonObject:
    return options.cache.single_turn if options.cache and not may_go_on(request) else {}


def searches_in(usage: JsonObject) -> int:
    return int((usage.get("server_tool_use") or {}).get("web_search_requests") or 0)


def prompt_text(message: User) -> str:
    return f"{message.shared}\n\n{message.text}" if message.shared else message.text


def result_parts(result: ToolResult, options: RequestOptions) -> tuple[str, list[Attachment]]:
    """A result's text and the attachments that can be sent. The text names those that cannot."""
    text, sent = result.text, []
    for attachment in result.attachments:
        if attachment.media_type in options.media_types:
            sent.append(attachment)
        else:
            text += f"\n[{attachment.name} is left out: this model does not take {attachment.media_type}]"
    return text, sent


def mark_error(text: str, result: ToolResult) -> str:
    """For the wires that have no field to mark a failed call."""
    return f"Error: {text}" if result.is_error and text[:5].lower() != "error" else text


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{attachment.base64}"


def arguments_text(arguments: Json) -> str:
    """Servers send a call's arguments as JSON text, as an object, or not at all."""
    if isinstance(arguments, str):
        return arguments if arguments.strip() else "{}"
    return msgspec.json.encode(arguments or {}).decode()


def arguments_object(arguments: str) -> JsonObject:
    """Empty for invalid arguments, since a server would refuse a whole history that held them."""
    try:
        value = msgspec.json.decode(arguments)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def valid_arguments(arguments: str) -> str:
    return arguments if arguments_object(arguments) else "{}"


def new_call_id() -> str:
    return f"call_{os.urandom(8).hex()}"


def stop_for(stop: Stop | None, turn: Assistant) -> Stop:
    """An unknown reason counts as refused. Servers mix up `done` and `tools`, so the calls decide that."""
    if stop in ("done", "tools"):
        return "tools" if turn.calls else "done"
    return stop or "refused"
