"""The lines that findings point at, fit for a public log: whatever may be a key is starred out."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from msgspec.structs import replace

from foldrun.check.rules.secrets import pasted_keys
from foldrun.diagnostics import Diagnostic
from foldrun.workspace.parsing import frontmatter
from foldrun.workspace.parsing.frontmatter import credentials
from foldrun.workspace.resolving.layout import WorkspaceFiles
from foldrun.workspace.text import DiagnosticError, SourceText

# Patterns for secrets to hide in the source lines that are shown with a finding. They match more than the
# pasted-key rule does: hiding a harmless word costs little, and a key in broken YAML must be hidden too.
_NAMED = re.compile(
    r"(?:token|secret|password|passwd|cookie|credential|authorization|auth|jwt|api ?key|[-_]key)"
    r"""["']?(?:[ \t]*+[:=]|(?<=token)(?= \S++$))(?:[ \t]*+(?:[|>][-+]?)?\n(?=[ \t]++\S++$))?[ \t]*+"""
    r"""["']?(?:(?:bearer|basic|token) ++)?+(?![\[{$])"""
    r"""(?P<key>(?<=["'])[^\n"'$]++|[^\s"',}]++)""",
    re.I | re.M,
)
_UNNAMED = (
    re.compile(r"""\bBearer ++(?!\$)(?P<key>[^\s"',}]{8,}+)"""),
    re.compile(r"://(?:[^\s/@:]*+:)?+(?!\$)(?P<key>[^\s/@]++)@"),
    re.compile(r"""(?i)key["']?: *+["']?(?=[\w+/=.~-]{0,200}[0-9])(?P<key>[\w+/=.~-]{12,}+)"""),
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+_-]{20,}+")
_RANDOM = re.compile(r"[0-9][A-Za-z]++[0-9]++[A-Za-z]++[0-9]")
_STARS = re.compile(r"\*+")
# A message may quote only the start of a secret, so messages are searched for this many of its first
# characters.
_PREFIX_LENGTH = 6
_MOST_KEYS_A_LINE = 20


class Excerpts:
    def __init__(self, root: Path) -> None:
        self._files = WorkspaceFiles(root)
        self._lines: dict[str, tuple[list[str], list[str]]] = {}
        self._keys: dict[tuple[str, int], list[str]] = {}

    def line(self, finding: Diagnostic) -> str:
        """The finding's line, with stars that keep each column in place. Empty if there is none to show."""
        span = finding.span
        line = self._written_and_shown(finding)[1]
        start, end = span.column - 1, span.end_column - 1
        if finding.rule == "pasted-key":
            return _starred(line, [(start, end)])
        # The unknown key may be a misspelt `token:`, so its value is hidden.
        if finding.rule == "unknown-key" and finding.severity == "error":
            value = re.compile(r"""["']?:\s*([^,}]*)""").match(line, end)
            return _starred(line, [value.span(1)]) if value else line
        return line

    def without_keys(self, finding: Diagnostic) -> Diagnostic:
        """The finding, with any key from its line removed from its message and its hint."""
        place = (finding.span.path, finding.span.line)
        if place not in self._keys:
            written, shown = self._written_and_shown(finding)
            hidden = (written[stars.start() : stars.end()] for stars in _STARS.finditer(shown))
            self._keys[place] = [key for key in hidden if key.strip("*")][:_MOST_KEYS_A_LINE]
        message, hint = (_without_keys(self._keys[place], text) for text in (finding.message, finding.hint))
        return replace(finding, message=message, hint=hint)

    def _written_and_shown(self, finding: Diagnostic) -> tuple[str, str]:
        path, number = finding.span.path, finding.span.line
        # No line is shown, since searching so large a file for secrets is slow.
        if finding.rule == "too-large":
            return "", ""
        if path not in self._lines:
            text = ""
            if not os.path.basename(path).startswith(".env"):  # every line of a .env file may be a secret
                with suppress(DiagnosticError):
                    text = self._files.read(path)
            shown = _starred(text, sorted(_key_offsets(SourceText(path, text))))
            self._lines[path] = (text.split("\n"), [line.rstrip() for line in shown.split("\n")])
        written, safe = self._lines[path]
        return (written[number - 1], safe[number - 1]) if 0 < number <= len(safe) else ("", "")


def _key_offsets(source: SourceText) -> Iterator[tuple[int, int]]:
    text = source.text
    for pattern in (_NAMED, *_UNNAMED):
        yield from (found.span("key") for found in pattern.finditer(text))
    yield from (word.span() for word in _LONG_WORD.finditer(text) if _RANDOM.search(word[0]))
    if spans := [finding.span for finding in pasted_keys(source)]:
        origins = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=-1))
        yield from ((origins[s.line - 1] + s.column, origins[s.line - 1] + s.end_column) for s in spans)
    if "provider" in text.lower():
        with suppress(DiagnosticError):
            yield from credentials(frontmatter.entries(source, frontmatter.locate(source), str.islower))


def _starred(text: str, offsets: list[tuple[int, int]]) -> str:
    parts, at = [], 0
    for start, end in offsets:
        start, end = max(start, at), max(end, at)
        parts += [text[at:start], re.sub(r"[^\n]", "*", text[start:end])]
        at = end
    return "".join(parts) + text[at:]


def _without_keys(keys: list[str], text: str) -> str:
    for key in keys:
        key = key.strip("\"'")
        if len(key) >= _PREFIX_LENGTH and key[:_PREFIX_LENGTH] in text:
            quotation = re.escape(key[:_PREFIX_LENGTH])
            text = re.sub(rf"""{re.escape(key)}|{quotation}[^\s'"]*?(?=\.\.\.)""", "***", text)
    return text
