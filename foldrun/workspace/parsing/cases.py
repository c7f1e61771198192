"""An eval's body: its cases. Any line that might be an assertion is either read as one or reported."""

from collections.abc import Iterator

from msgspec import Struct

from foldrun.diagnostics import Diagnostic, Span
from foldrun.patterns import lazy_pattern
from foldrun.workspace import values
from foldrun.workspace.keys import Setting
from foldrun.workspace.names import fold, quoted, suggest, within_edits
from foldrun.workspace.parsing import markdown
from foldrun.workspace.parsing.assertions import (
    ASSERTIONS,
    STEP_CHECKS,
    assertion_named,
    never_checked,
    read_assertion,
)
from foldrun.workspace.parsing.definitions import EvalCase
from foldrun.workspace.parsing.markdown import GAP, Line
from foldrun.workspace.text import DiagnosticError, SourceText

_KEY_LINE = lazy_pattern(
    r"[\s\0]*+(?P<bullet>(?:[-*+•]|[0-9]{1,3}[.)])\s++|-(?=\w))?(?:\*\*|__|`|\[\[|[\"'])?"
    r"(?P<key>\w[\w .-]{0,80}?)(?:\*\*|__|`|\]\]|[\"'])? ?[:：](?!//)(?:\*\*(?=\s|$))?"
)
_BULLET = lazy_pattern(r"\s*+(?:[-*+•]|[0-9]{1,3}[.)])\s")
_SPACES = " \t\xa0"
_PARTS = ("task", "inputs", "given", "expect")
_HEADING = lazy_pattern(r" ?##[ \t]+(?=\S)")
_ASIDE = lazy_pattern(r"#{1,6}\s|([-*_])(?: *\1){2,}$")


class _KeyLine(Struct, frozen=True):
    """A `key: value` line and the lines that belong to it."""

    key: str
    key_span: Span
    indent: int
    bulleted: bool
    rest: Line  # what follows the colon
    below: list[Line]

    @property
    def is_open(self) -> bool:
        """Whether the whole value stands on the lines below."""
        return self.rest.text in ("", "|", "|-", "|+", ">", ">-")

    @property
    def is_fenced(self) -> bool:
        return any(line.fenced for line in self.below)

    @property
    def text(self) -> str:
        joiner = " " if self.rest.text in (">", ">-") else "\n"
        return joiner.join(text for _, text in self.pieces()).replace(GAP, "")

    def pieces(self) -> list[markdown.Piece]:
        """The lines of the value, without their common margin or enclosing quotes or fence."""
        filled = [index for index, line in enumerate(self.below) if line.text]
        if not filled:
            text = values.unquote(self.rest.text)
            return [(self.rest.start + (len(self.rest.text) - len(text)) // 2, text)]
        below = self.below[filled[0] if self.is_open else 0 : filled[-1] + 1]
        pieces = [piece for line in below for piece in line.pieces()]
        if not self.rest.text and len(below) == 1 and below[0].fenced:
            pieces = pieces[1:-1]
        margin = min((markdown.margin_of(text) for _, text in pieces if text.strip()), default=0)
        return [*(() if self.is_open else self.rest.pieces()), *markdown.dedented(pieces, margin)]


class CaseReader:
    def __init__(self, source: SourceText, findings: list[Diagnostic]) -> None:
        self._source = source
        self._findings = findings

    def read(self, start: int, *, has_table: bool) -> tuple[EvalCase, ...]:
        preamble: list[Line] = []
        sections: list[tuple[Line, list[Line]]] = []
        for line in self._lines(start):
            if heading := _HEADING.match(line.text):
                sections.append((Line(line.start + heading.end(), line.text[heading.end() :]), []))
            else:
                (sections[-1][1] if sections else preamble).append(line)
        entries = (entry for entry in map(self._as_key_line, preamble) if entry and entry.key.islower())
        if lost := next((e for e in entries if fold(e.key) in _PARTS or assertion_named(e.key)), None):
            self._report(lost.key_span, f"{lost.key}: belongs to no case", "put a `## heading` above it")
        elif not (sections or has_table):
            hint = "start each with a `## heading`, or name a table with `cases: rows of PATH`"
            self._report(Span(self._source.path), "the eval has no cases", hint, "empty-case")
        cases: dict[str, EvalCase] = {}
        for case in (self._case(heading, lines) for heading, lines in sections):
            if cases.setdefault(case.name, case) is not case:
                self._report(case.span, f"two cases are named {quoted(case.name)}", "rename one")
        return tuple(cases.values())

    def _lines(self, start: int) -> Iterator[Line]:
        text, comments = markdown.without_comments(self._source.text, start)
        fences = {fence.start: fence for fence in markdown.blocks(text, start, ["fence"])}
        for block in (*comments, *fences.values()):
            if not block.closed:
                message = f"this {block.kind} is never closed, so it hides the rest of the file"
                self._report(self._source.span(block.start, block.end), message, "close it")
        return markdown.split_lines(text, start, len(text), fences, _SPACES)

    def _as_key_line(self, line: Line) -> _KeyLine | None:
        if line.fenced or not (match := _KEY_LINE.match(line.text)):
            return None
        rest = line.text[match.end() :].lstrip(GAP + _SPACES)
        span = self._source.span(line.start + match.start("key"), line.start + match.end("key"))
        value = Line(line.end - len(rest), rest, markdown.indent_of(rest))
        return _KeyLine(match["key"], span, line.indent, bool(match["bullet"]), value, [])

    def _case(self, heading: Line, lines: list[Line]) -> EvalCase:
        span, before = self._span(heading), len(self._findings)
        parts = self._parts(lines)
        expect = [check for entry in self._entries(parts.get("expect")) for check in self._assertions(entry)]
        if not expect and len(self._findings) == before:
            hint = "add expect: with an entry such as `- contains: word`"
            self._report(span, "the case asserts nothing", hint, "empty-case")
        for check in never_checked(expect):
            message = f"a run that fails has no result for {check.key}: to check"
            self._report(check.key_span, message, "remove it, or fails:")
        return EvalCase(
            name=heading.text.replace(GAP, ""),
            span=span,
            task=markdown.prose(self._source, parts["task"].pieces()) if "task" in parts else None,
            inputs=tuple(self._setting(entry) for entry in self._entries(parts.get("inputs"))),
            given=tuple(map(self._given, self._entries(parts.get("given")))),
            expect=tuple(expect),
        )

    def _parts(self, lines: list[Line]) -> dict[str, _KeyLine]:
        """A case's task:, inputs:, given: and expect:, each with the lines under it."""
        parts: dict[str, _KeyLine] = {}
        current: _KeyLine | None = None
        for line in lines:
            entry = self._as_key_line(line)
            is_key = entry and (current is None or _is_beside(entry, current))
            if entry and is_key and (key := fold(entry.key)) in _PARTS:
                current = entry
                if parts.setdefault(key, entry) is not entry:
                    hint = "merge them, or start a `## case`"
                    self._report(entry.key_span, f"the case has {key}: twice", hint)
            elif entry and is_key and self._is_wrong_key(entry, current):
                current = entry
            elif current:
                current.below.append(line)
        return parts

    def _is_wrong_key(self, entry: _KeyLine, current: _KeyLine | None) -> bool:
        word = fold(entry.key)
        near = [key for key in _PARTS if within_edits(word, key, 1 if len(key) < 6 else 2)]
        under = fold(current.key) if current else None
        if under not in (None, "task") and (entry.rest.text or not near):
            return False  # the line is an entry of the list above, and is checked with that list
        if near:
            hint = f"did you mean {near[0]}:? If this is text, indent it"
        elif assertion_named(entry.key) and entry.key.islower():
            hint = "put it under expect:"
        elif entry.key.islower() and " " not in entry.key and not entry.bulleted:
            hint = "the keys are task, inputs, given and expect. If this is text, indent it"
        else:
            return False
        self._report(entry.key_span, f"{quoted(entry.key)} is not a key of a case", hint)
        return True

    def _entries(self, part: _KeyLine | None) -> list[_KeyLine]:
        if part is None:
            return []
        entries: list[_KeyLine] = []
        last: _KeyLine | None = None
        for line in [part.rest, *part.below] if part.rest.text else part.below:
            entry = self._as_key_line(line)
            starts_paragraph = line.after_blank and not line.fenced and not _BULLET.match(line.text)
            # A paragraph, heading or rule at the case's own indent is the author's note, and ends an entry.
            is_aside = line.indent <= part.indent and (starts_paragraph or _ASIDE.match(line.text))
            if last and _continues(last, line, entry, fold(part.key)) and not (is_aside and line.text):
                last.below.append(line)
            elif entry and (not is_aside or entry.key.islower() or assertion_named(entry.key)):
                entries.append(entry)
                last = entry
            elif is_aside:
                last = None
            elif line.text:
                message = f"this is not an entry of {fold(part.key)}:"
                hint = "write `- name: value`, and indent further lines of a value"
                self._report(self._span(line), message, hint)
        return entries

    def _given(self, entry: _KeyLine) -> Setting:
        filled = [line for line in entry.below if line.text]
        if not entry.rest.text and filled and _BULLET.match(filled[0].text):
            hint = f"for one reply write `{entry.key}: |`; for several, give each its own `- {entry.key}:`"
            self._report(entry.key_span, "this list could be one reply or several", hint)
        elif not entry.rest.text and not filled:
            hint = 'for an empty reply, write ""'
            self._report(entry.key_span, f"{quoted(entry.key)} is given nothing", hint)
        return self._setting(entry)

    def _assertions(self, entry: _KeyLine) -> list[Setting]:
        word, text = assertion_named(entry.key), entry.text
        if word is None:
            hint = suggest(entry.key, ASSERTIONS, f"use {', '.join(ASSERTIONS)}", "{}:")
            self._report(entry.key_span, f"{quoted(entry.key)} is not an assertion", hint)
        elif not (text or entry.rest.text):
            self._report(entry.key_span, f"{word}: has nothing after it", "say what to look for")
        elif word not in STEP_CHECKS and not entry.rest.text and _BULLET.match(text) and not entry.is_fenced:
            hint = f"repeat {word}:, or write `{word}: |`"
            self._report(entry.key_span, "this list could be one text or several", hint)
        else:
            try:
                return read_assertion(word, entry.key_span, text, self._span(entry.rest))
            except DiagnosticError as error:
                self._findings.append(error.finding)
        return []

    def _setting(self, entry: _KeyLine) -> Setting:
        return Setting(entry.key, entry.key_span, entry.text, self._span(entry.rest))

    def _span(self, line: Line) -> Span:
        return self._source.span(line.start, line.end)

    def _report(self, span: Span, message: str, hint: str, rule: str = "bad-case") -> None:
        self._findings.append(Diagnostic(rule, span, message, hint))


def _is_beside(entry: _KeyLine, part: _KeyLine) -> bool:
    """Whether the line is another key of the case, rather than something under `part`."""
    if fold(entry.key) in ("given", "expect") and not entry.rest.text:
        return entry.indent <= part.indent + 1 or (not part.is_open and fold(part.key) == "task")
    return entry.indent <= part.indent and (part.bulleted or not entry.bulleted)


def _continues(entry: _KeyLine, line: Line, next_entry: _KeyLine | None, part: str) -> bool:
    """Whether the line is more of the entry's value."""
    if not line.text or line.fenced or line.text.lstrip()[0] in "}]":
        return True
    if next_entry and not entry.is_open:
        # A wrongly indented entry starts a new one, or its assertion would silently become text.
        if part == "expect" and (next_entry.bulleted or assertion_named(next_entry.key)):
            return False
        if next_entry.bulleted:
            return line.indent > entry.indent + 1
    return line.indent > entry.indent
