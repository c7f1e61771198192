"""The lines under a step: its options, and the rest of its instruction."""

import re
from collections.abc import Mapping

from msgspec import Struct

from foldrun.diagnostics import Diagnostic, Severity, Span
from foldrun.workspace import keys, values
from foldrun.workspace.definitions import StepKind
from foldrun.workspace.markdown import GAP, Block
from foldrun.workspace.names import quoted
from foldrun.workspace.nodes import Node, Scalar, compose
from foldrun.workspace.settings import SettingsReader
from foldrun.workspace.source import Mistake, Source

_OPTION = re.compile(
    r"[\s\0]*+(?:[-*+•]\s++)?(?P<open>\*\*|__|`)?(?P<key>[A-Za-z][\w-]{0,24}+(?: [A-Za-z]{1,10}){0,2})"
    r"(?P<close>\*\*|__|`)?(?:\s*+(?P<sign>[:：=])|\s(?=\S+$))"
)
_BREAK = re.compile(r"#{1,6}\s|([-*_])(?: *\1){2,}\s*$|</?(?:details|summary|div|section)\b")
_BULLET = re.compile(r"\s*[-*+]\s+")
_PLACES: dict[StepKind, keys.Place] = {"agent": "agent-step", "flow": "flow-step", "tool": "tool-step"}
_MISPLACED = ("budget", "tools", "disallowed-tools", "skills", "workdir", "worktree", "network", "provider")


class _Line(Struct, frozen=True):
    """A line, or a whole fenced block."""

    start: int
    text: str
    indent: int
    after_blank: bool
    fenced: bool


class _Option(Struct, frozen=True):
    """A line with the look of `key: value`."""

    written: str
    key_span: Span
    sign: str | None
    value: Scalar


def indent_of(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))


class StepBody:
    def __init__(self, source: Source, text: str, kind: StepKind, findings: list[Diagnostic]) -> None:
        self._source = source
        self._text = text  # with comments blanked
        self._place = _PLACES[kind]
        self._findings = findings
        self._lines: list[_Line] = []  # those still to read, last first
        self._margin: int | None = None
        self.instruction: list[tuple[int, str]] = []
        self.options = SettingsReader(findings)
        self.indented_lines: set[int] = set()

    def read(self, head: Block, instruction_start: int, limit: int, fences: Mapping[int, Block]) -> None:
        if first := self._text[instruction_start : head.end].rstrip(GAP + " \t"):
            self.instruction.append((instruction_start, first))
        depth = indent_of(self._text[head.start : head.end])
        self._lines = self._split(head.end + 1, limit, fences)[::-1]
        while self._lines:
            line = self._lines[-1]
            if line.indent <= depth and (line.after_blank or _BREAK.match(line.text.lstrip())):
                break
            self._lines.pop()
            if line.indent > depth:
                self.indented_lines.add(line.start)
            option = None if line.fenced else self._as_option(line)
            if option is None or not self._take(option, line):
                self._continue_instruction(line)
        for line in reversed(self._lines):
            self._warn_if_detached(line)

    def _split(self, at: int, limit: int, fences: Mapping[int, Block]) -> list[_Line]:
        lines, after_blank = [], False
        while at < limit:
            end = fences[at].end if at in fences else self._text.find("\n", at, limit)
            end = limit if end < 0 else end
            text = self._text[at:end].rstrip(GAP + " \t")
            if text.replace(GAP, "").strip():
                lines.append(_Line(at, text, indent_of(text), after_blank, at in fences))
                after_blank = False
            elif GAP not in self._text[at:end]:
                after_blank = True
            at = end + 1
        return lines

    def _continue_instruction(self, line: _Line) -> None:
        if self._margin is None:
            self._margin = len(line.text) - len(line.text.lstrip())
        if line.after_blank and self.instruction:
            self.instruction.append((line.start, ""))
        at = line.start
        for text in line.text.split("\n"):
            cut = min(self._margin, len(text) - len(text.lstrip()))
            self.instruction.append((at + cut, text[cut:]))
            at += len(text) + 1

    def _as_option(self, line: _Line) -> _Option | None:
        match = _OPTION.match(line.text)
        if match is None:
            return None
        start, end = match.end(), len(line.text)
        if (emphasis := match["open"]) and not match["close"]:  # **key:** value, or `key: value`
            if line.text.startswith(emphasis, start):
                start += len(emphasis)
            elif line.text.endswith(emphasis):
                end -= len(emphasis)
        key_span = self._source.span(line.start + match.start("key"), line.start + match.end("key"))
        value = self._scalar(line.start + start, line.start + end)
        return _Option(match["key"], key_span, match["sign"], value)

    def _scalar(self, start: int, end: int) -> Scalar:
        written = self._text[start:end]
        start += len(written) - len(written.lstrip())
        text = values.unquote(written.replace(GAP, "").strip())
        return Scalar(self._source.span(start, end), text, start=start, end=end)

    def _take(self, option: _Option, line: _Line) -> bool:
        """Whether the line is an option, sound or not, rather than part of the instruction."""
        key = keys.key_named(option.written)
        is_option = key is not None and "agent-step" in key.places
        if option.sign not in (":", "："):
            return key is not None and is_option and self._lacks_colon(key, option)
        if key is None:
            return self._is_near_miss(option, line)
        if not is_option:
            if key.name in _MISPLACED and option.written.islower() and _reads(key, option.value):
                message = f"{key.name}: is not a step option, so it is only words in the instruction"
                self._report("misplaced-key", option, message, f"put it {keys.where(key)}", "warning")
            return False
        nodes = self._values(key, option, line)
        if self._place not in key.places:
            why = "a tool step calls no model" if self._place == "tool-step" else "a flow is not one agent"
            self._report("misplaced-key", option, f"{key.name}: cannot apply here: {why}", "remove it")
            return True
        for node in nodes:
            self.options.add(key, option.key_span, node)
        return True

    def _lacks_colon(self, key: keys.Key, option: _Option) -> bool:
        takes_any_word = _reads(key, Scalar(option.value.span, "anything"))
        if (takes_any_word and option.sign is None) or not option.written.islower():
            return False
        if not _reads(key, option.value):
            return False
        self._report(
            "misspelt-option", option, f"{key.name} needs a colon", f"write {key.name}: and the value"
        )
        self.options.add(key, option.key_span, None)
        return True

    def _is_near_miss(self, option: _Option, line: _Line) -> bool:
        meant = keys.near_miss(option.written, "agent-step")
        # "Outputs: a table and a chart" is a sentence.
        if meant is None or (option.written[0].isupper() and not _reads(meant, option.value)):
            return False
        hint = f"did you mean {meant.name}:? If this is part of the instruction, reword it"
        self._report("misspelt-option", option, f"{quoted(option.written)} is not an option", hint)
        if not option.value.text:
            self._block(line)
        self.options.add(meant, option.key_span, None)
        return True

    def _block(self, line: _Line) -> list[_Line]:
        """Take the lines that belong to the option on `line`."""
        block: list[_Line] = []
        while self._lines:
            below = self._lines[-1]
            closes = below.text.lstrip()[0] in "}]" and not below.after_blank
            opens = below.fenced and not block and below.indent == line.indent
            if below.indent <= line.indent and not closes and not opens:
                break
            block.append(self._lines.pop())
            if below.fenced:
                break
        self.indented_lines.update(below.start for below in block)
        return block

    def _values(self, key: keys.Key, option: _Option, line: _Line) -> list[Node | None]:
        value = option.value
        is_open = value.text in ("", "|", "|-", ">", ">-")
        if key.name == "schema" and (is_open or value.text.startswith("{")):
            complete = not is_open and value.text.count("{") <= value.text.count("}")
            return [self._schema(value, [] if complete else self._block(line), is_open)]
        if not is_open or not (block := self._block(line)):
            return [value]
        if block[0].fenced:
            start, end = _inside(block[0])
            return [Scalar(value.span, self._text[start:end])]
        if key.repeats and not value.text:
            return [self._scalar(_after_bullet(item), item.start + len(item.text)) for item in block]
        texts = (self._text[_after_bullet(item) : item.start + len(item.text)].strip() for item in block)
        joiner = " " if value.text.startswith(">") else "\n"
        return [Scalar(value.span, joiner.join(texts).replace(GAP, ""))]

    def _schema(self, value: Scalar, block: list[_Line], is_open: bool) -> Node | None:
        if not block:
            start = self._text.find("{", value.start, value.end)
            if is_open:
                return value
            end = max(self._text.rfind("}", start, value.end) + 1, start + len(value.text))
        elif block[0].fenced:
            start, end = _inside(block[0])
        else:
            start, end = block[0].start if is_open else value.start, block[-1].start + len(block[-1].text)
        text = re.sub(r"(?m)^[\t\xa0 ]+|\0", lambda blank: " " * len(blank[0]), self._text[start:end])
        try:
            return compose(self._source, text, start)
        except Mistake as mistake:
            self._findings.append(mistake.finding)
            return None

    def _warn_if_detached(self, line: _Line) -> None:
        option = None if line.fenced else self._as_option(line)
        if option is None or option.sign != ":" or not option.written.islower():
            return
        key = keys.key_named(option.written)
        if key and self._place in key.places and _reads(key, option.value):
            message = f"{key.name}: belongs to no step, so it has no effect"
            hint = "indent it directly under its step"
            self._report(
                "detached-option", option, message, hint, "error" if key.name == "approve" else "warning"
            )

    def _report(
        self, rule: str, option: _Option, message: str, hint: str, severity: Severity = "error"
    ) -> None:
        self._findings.append(Diagnostic(rule, option.key_span, message, hint, severity))


def _reads(key: keys.Key, value: Scalar) -> bool:
    try:
        key.type.read(value)
    except Mistake:
        return False
    return True


def _inside(fence: _Line) -> tuple[int, int]:
    first, last = fence.text.find("\n") + 1, fence.text.rfind("\n")
    return fence.start + first, fence.start + max(first, last)


def _after_bullet(line: _Line) -> int:
    bullet = _BULLET.match(line.text)
    return line.start + (bullet.end() if bullet else 0)
