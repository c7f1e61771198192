"""Tells whether a reply may rest on a provider's web search, whose results go out of date."""

import re
from functools import cache

from foldrun.messages import Assistant, ModelRequest, Reply
from foldrun.providers.target import Target

# Some models search without being offered a tool, such as `sonar`, `gpt-4o-search-preview`, `groq/compound`
# and OpenRouter's `:online`. So do requests with a field such as `web_search_options` or `plugins`.
_ALWAYS = re.compile(r"(?<![a-z])(?:search|sonar|online|compound|plugins)|deep-?research", re.I)
_BLOCKS = ("server_tool_use", "web_search_tool_result", "web_search_call")


def searched(target: Target, model_id: str, request: ModelRequest, reply: Reply) -> bool:
    if (reply.usage and reply.usage.searches) or _always(f"{model_id} {target.settings.params}"):
        return True
    if not (request.web_search and target.preset.search_tool(target.format)):
        return False
    # Chat Completions has no standard way to say that a search was made.
    turns = (turn for turn in (*request.messages, reply.message) if isinstance(turn, Assistant))
    return target.format == "openai" or any(map(_holds_search, turns))


@cache
def _always(model_and_params: str) -> bool:
    return bool(_ALWAYS.search(model_and_params))


def _holds_search(turn: Assistant) -> bool:
    return isinstance(turn.raw, list) and any(block.get("type") in _BLOCKS for block in turn.raw)
