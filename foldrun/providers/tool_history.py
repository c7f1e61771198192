"""Repairs the tool calls in a conversation, since a server would refuse every turn after a bad one.

The journal keeps what the model wrote. The same conversation is always repaired in the same way, so that
the provider's cache still hits.
"""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from copy import deepcopy
from hashlib import blake2b

from msgspec.structs import replace

from foldrun.messages import Assistant, Json, Message, ToolCall, ToolResult

NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
LONGEST_NAME = 64


def with_valid_calls(messages: Sequence[Message], id_pattern: str) -> list[Message]:
    """Each call gets a well-formed name, and an id of its own that matches the pattern."""
    repaired: list[Message] = []
    used: set[str] = set()
    # For each tool-call id that the model wrote, the ids sent in its place that still await their result.
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    for message in messages:
        if isinstance(message, Assistant) and message.calls:
            calls = []
            for call in message.calls:
                call_id = call.id
                while call_id in used or not re.fullmatch(id_pattern, call_id):
                    call_id = blake2b(f"{len(used)} {call_id!a}".encode()).hexdigest()[:9]
                used.add(call_id)
                unanswered[call.id].append(call_id)
                name = NOT_IN_A_NAME.sub("_", call.name)[:LONGEST_NAME] or "unnamed"
                calls.append(ToolCall(call_id, name, call.arguments))
            if tuple(calls) != message.calls:
                message = replace(message, calls=tuple(calls), raw=_raw_with(message.raw, calls))
        elif isinstance(message, ToolResult) and unanswered[message.call_id]:
            message = replace(message, call_id=unanswered[message.call_id].popleft())
        repaired.append(message)
    return repaired


def _raw_with(raw: Json, calls: list[ToolCall]) -> Json:
    """The provider's own form of a turn, with its reasoning untouched and these ids and names."""
    raw = deepcopy(raw)
    parts = raw.get("tool_calls", ()) if isinstance(raw, dict) else raw or ()
    written = (part for part in parts if part["type"] in ("function", "function_call", "tool_use"))
    for part, call in zip(written, calls, strict=False):
        part["call_id" if "call_id" in part else "id"] = call.id
        part.get("function", part)["name"] = call.name
    return raw
