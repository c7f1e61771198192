"""Reading a model's reply: its picks, its JSON value, and the reasoning that is no part of it."""

import re
from collections.abc import Sequence

import msgspec

from foldrun.engine.job import Done, Failed
from foldrun.messages import Json
from foldrun.patterns import lazy_pattern
from foldrun.workspace.names import fold
from foldrun.workspace.plan import MOST_PICKS
from foldrun.workspace.schemas import schema_errors

_PICK = lazy_pattern(
    r"[\s>#]*(?:[-*+•]\s+|\d+[.)]\s+)?[*_`\[@]*(\w[\w .-]{0,79}?)[*_`\]]*\s*:(?:[*_`]+(?=\s))?\s*(\S.*)"
)
_OWN_TAG = lazy_pattern(
    r"<(?=\s*(?:/\s*(?:reply|gate|steering)\b|(?:reply|steering)\s+from|failure\s+of|gate\s+before))", re.I
)
ERRORS_SHOWN = 10
_FENCE = lazy_pattern(r"^[ \t]*(?:[^`\n]*[ \t])?(`{3,}|~{3,})[ \t]*([\w-]*)", re.MULTILINE)


def read_picks(reply: str, allowed: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The (agent, instruction) pairs that end a reply, and what was ignored."""
    names = {fold(name): name for name in allowed}
    picks: list[tuple[str, str]] = []
    ignored: list[str] = []
    for name, instruction in _closing_lines(reply, names):
        if fold(name) not in names:
            ignored.append(f"{name} (not in its set)")
        elif len(picks) == MOST_PICKS:
            ignored.append(f"{name} (more than {MOST_PICKS} picks)")
        else:
            picks.append((names[fold(name)], instruction))
    return picks, ignored


def _closing_lines(reply: str, names: dict[str, str]) -> list[tuple[str, str]]:
    """The last run of `name: text` lines. An indented line continues the one above it."""
    found: list[tuple[str, str]] = []
    below: list[str] = []
    for line in reversed(reply.splitlines()):
        if not line.strip() or line.lstrip().startswith("```"):
            continue
        match = _PICK.fullmatch(line.rstrip())
        indented = line[0].isspace()
        if match and (fold(match[1]) in names or not (indented or " " in match[1])):
            found.append((match[1], "\n".join([match[2], *reversed(below)])))
            below.clear()
        elif indented:
            below.append(line.strip())
        else:
            break
    return found[::-1]


def read_value(text: str, schema: dict[str, Json] | None) -> Done | Failed:
    try:
        value = _parse(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return Failed(f"the reply is not valid JSON: {error}", report=text, kind="output")
    if schema is not None and (errors := schema_errors(schema, value)):
        shown = "; ".join(errors[:ERRORS_SHOWN])
        return Failed(f"the JSON does not fit the schema: {shown}", report=text, kind="output")
    return Done(text, value)


def _parse(text: str) -> Json:
    # Try the whole reply first, since a code fence may be only text inside one of its JSON strings.
    try:
        return msgspec.json.decode(text.strip().removeprefix("\ufeff"))
    except msgspec.DecodeError:
        if not (fences := _json_fences(text)):
            raise
        return msgspec.json.decode(fences[-1])


def has_several_values(text: str) -> bool:
    """Whether the reply has fences of JSON that differ in more than their spacing."""
    if "```" not in text and "~~~" not in text:
        return False
    fences = (fence for fence in _json_fences(text) if isinstance(read_value(fence, None), Done))
    return len({"".join(fence.split()) for fence in fences}) > 1


def _json_fences(text: str) -> list[str]:
    """The `json` fences, or else those that name no language."""
    found: dict[str, list[str]] = {}
    at = 0
    while opening := _FENCE.search(text, at):
        # The closing fence must end its line. A JSON string cannot contain a raw line break, so backticks
        # inside one are never mistaken for it.
        closing = re.compile(re.escape(opening[1]) + r"[ \t\r]*$", re.MULTILINE).search(text, opening.end())
        inside = text[opening.end() : closing.start() if closing else None]
        found.setdefault(opening[2].lower(), []).append(inside)
        at = closing.end() if closing else len(text)
    return found.get("json", found.get("", []))


def without_thinking(text: str) -> str:
    """Open models put their reasoning in a `<think>` block at the start of the reply."""
    if _opens_unmarked_thinking(text):
        return text.partition("</think>")[2].lstrip()
    while text.lstrip().startswith("<think>"):
        text = text.partition("</think>")[2].lstrip()
    return text


def _opens_unmarked_thinking(text: str) -> bool:
    """DeepSeek-R1's chat template puts `<think>` in the prompt, so the reply has only the closing tag.

    A reply that is about the tag has it inside a line or a code fence, after a colon, or after `<think>`.
    """
    before, tag, after = text.partition("</think>")
    if not tag or before.rpartition("\n")[2] or after.partition("\n")[0].strip():
        return False
    is_fenced = before.count("```") % 2 or before.count("~~~") % 2
    return not (is_fenced or "<think>" in before or before.rstrip().endswith((":", "：")))


def defused(text: str) -> str:
    """Breaks the tags that foldrun puts round replies and people's words, so that no reply can forge one."""
    return _OWN_TAG.sub(r"<\\", text) if "<" in text else text
