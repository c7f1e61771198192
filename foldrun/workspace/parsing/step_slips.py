"""Slips in a step that would read as ordinary words, and so drop a gate, a check or a step in silence."""

import re
from collections.abc import Iterator

from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace.parsing.definitions import StrayLine
from foldrun.workspace.text import SourceText
from foldrun.workspace.yaml_nodes import Scalar

_CHECK = r"(?:contains|not-contains|matches|file|judge)"
# Matches a step option in the middle of a line, only in forms that cannot be ordinary prose. Text in
# backticks is skipped.
_INLINE_OPTION = re.compile(
    r"`[^`\n]*+`|(?<![\w-])(?P<key>approve(?=: *(?:true|yes)\b)|(?:stop-if|skip-if|on-fail)(?=: )"
    rf"|verify(?=: *{_CHECK}:)|each(?=: *(?:new )?(?:rows of|files in) ))"
)
_LINK = r"\[\[(?P<name>[^\[\]\n]++)\]\]"
_SECOND_LINK = re.compile(rf" *+(?:[,+&]|and) *+{_LINK}")
_BULLET_LINK = re.compile(rf"\n(?:[-*+] ++)?{_LINK} *+(?:[—–:]|-+ )")


def on_first_line(source: SourceText, text: str, start: int, end: int) -> Iterator[Diagnostic]:
    """`start` is the end of the step's link."""
    if text.startswith("!", start):
        hint = "put it after the number, as in 2! [[writer]]"
        yield Diagnostic("misspelt-option", source.span(start, start + 1), "a ! here is no gate", hint)
    for found in _INLINE_OPTION.finditer(text, start, end):
        if key := found["key"]:
            message = f"{key}: is on the step's own line, so it is only words in the instruction"
            hint = "move it to a line under the step, or put it in code ticks if it is meant for the agent"
            yield Diagnostic("detached-option", source.span(*found.span("key")), message, hint)


def unnumbered(source: SourceText, text: str, start: int, end: int) -> Iterator[StrayLine]:
    """A link straight after the step's own, or one that opens the next line as a step's would."""
    for found in filter(None, (_SECOND_LINK.match(text, start), _BULLET_LINK.match(text, end))):
        yield StrayLine(source.span(*found.span("name")), (found["name"],), "unnumbered", False)


def in_check(key: str, value: Scalar, key_span: Span) -> Diagnostic | None:
    """A `verify:` line that would check nothing."""
    if re.fullmatch(rf"verify {_CHECK}", key):
        return Diagnostic("misspelt-option", key_span, "verify needs a colon", f"write verify: {key[7:]}:")
    if key.lower() != "verify":
        return None
    if re.fullmatch(r"file +[^-|&;][^|&;]*", value.text):
        message = "this runs the `file` command, which passes even if the file is missing"
        return Diagnostic("bad-value", value.span, message, "write verify: file: PATH")
    if re.match(r"not-contains: *+[^\"'`“‘].*\s#\s", value.text):
        hint = "write a comment as <!-- … -->, or put quotes round the text"
        return Diagnostic("bad-value", value.span, "# starts no comment here, and would be looked for", hint)
    if re.fullmatch(r"not-contains: *+\[?\w++(?:, *+\w++)++\]?", value.text):
        hint = "give each word a verify: of its own, or put quotes round the text"
        return Diagnostic("bad-value", value.span, "this looks for the whole text, commas and all", hint)
    return None
