"""A flow's body: its numbered steps, and the instruction and options under each."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import Diagnostic, Severity, Span
from foldrun.patterns import lazy_pattern
from foldrun.workspace import keys, values
from foldrun.workspace.names import StepKind, fold, link_name, quoted, split_target
from foldrun.workspace.parsing import markdown, step_slips
from foldrun.workspace.parsing.definitions import StepDefinition, StrayLine
from foldrun.workspace.parsing.frontmatter import SettingsReader, unenforced_key
from foldrun.workspace.parsing.markdown import GAP, Block, Line, indent_of
from foldrun.workspace.text import DiagnosticError, SourceText
from foldrun.workspace.values import Ref
from foldrun.workspace.yaml_nodes import Node, Scalar, compose

_SPACE = r"(?:[^\S\n]|[\0\u200b])*+"
_STEP = lazy_pattern(
    rf"^{_SPACE}(?P<number>[0-9]{{1,9}})(?P<marks>\\?[.)] ?[?!]{{0,2}}|[?!]{{1,2}}[.)]?){_SPACE}"
    rf"(?P<emphasis>[*_`]{{0,3}})(?P<link>\[\[(?P<name>[^\[\]\n]++)\]\])(?P=emphasis)"
    rf"{_SPACE}(?:(?:[\u2010-\u2015\u2212:]|-++(?=\s|$)|-(?!-)){_SPACE})?",
    re.M,
)
_NUMBER = lazy_pattern(r"[^0-9]*+[0-9][0-9.]*+(?:[a-z](?=[.)]))?(?P<marks>[^\w\[]*+)")
_BRACKETED = lazy_pattern(r"\\?\[(?:\\?\[)?\s*+([^\[\]\\]{1,100}+)")
_WORD = lazy_pattern(r"(?:(?:flow|tool|agent):)?[\w-]+")
_BEFORE_DASH = lazy_pattern(r"([\w :-]{1,60}?)[*_`]*(?: ?[—–]| -+ |: |$)")
# Colour codes, which text saved from a terminal has, and which would keep a step from being recognised.
_COLOUR = lazy_pattern(r"\x1b\[[0-9;]*+m")
_OPTION = lazy_pattern(
    r"[\s\0]*+(?:[-*+•]\s++)?(?P<open>\*\*|__|`)?"
    r"(?P<key>[A-Za-z][\w\u2010\u2011-]{0,24}+(?: [A-Za-z]{1,10}){0,2})"
    r"(?P<close>\*\*|__|`)?(?:\s*+(?P<sign>[:：=])|\s(?=\S+$)|(?<=\selse)$)"
)
_BREAK = lazy_pattern(r"#{1,6}\s|([-*_])(?: *\1){2,}\s*$|</?(?:details|summary|div|section)\b")
_BULLET = lazy_pattern(r"\s*[-*+]\s+")
# Frontmatter keys that people mistake for step options.
_MISPLACED = ("budget", "tools", "disallowed-tools", "skills", "workdir", "worktree", "network", "provider")
_OPEN_VALUES = ("", "|", "|-", ">", ">-")  # the value is on the lines below
# Without one of these options a step would run unchecked, or when it should not. So it is an error to write
# one where it belongs to no step.
_DECIDING = (
    "approve",
    "ask",
    "wait",
    "verify",
    "case",
    "when",
    "else",
    "stop-if",
    "skip-if",
    "until",
    "each",
)
_DATA = lazy_pattern(r"true|false|\$?[0-9.]+ ?\w{0,3}|\[.*\]|\{.*")


def read_steps(
    source: SourceText, start: int, findings: list[Diagnostic], stored: bool
) -> tuple[tuple[StepDefinition, ...], tuple[StrayLine, ...]]:
    text, comments = markdown.without_comments(source.text, start)
    text = _COLOUR.sub(lambda code: GAP * len(code[0]), text)
    blocks = markdown.blocks(text, start, ["fence", "numbered"])
    fences = {block.start: block for block in blocks if block.kind == "fence"}
    for block in (*comments, *fences.values()):
        findings += _hidden_step(source, block)
    numbered = [(block, _STEP.match(text, block.start)) for block in blocks if block.kind == "numbered"]
    heads = [(block, head) for block, head in numbered if head]
    limits = [*(block.start for block, _ in heads[1:]), len(text)]
    steps = []
    sublists: set[int] = set()
    unnumbered: list[StrayLine] = []
    for (block, head), limit in zip(heads, limits, strict=False):
        kind, name = split_target(link_name(head["name"]))
        body = _StepBody(source, text, kind or "agent", findings, stored)
        body.read(block, head.end(), limit, fences)
        sublists |= body.indented_lines
        if not stored:
            findings += step_slips.on_first_line(source, text, head.end("link"), block.end)
            unnumbered += step_slips.unnumbered(source, text, head.end("link"), block.end)
        steps.append(
            StepDefinition(
                span=source.span(head.start("number"), block.end),
                group=int(head["number"]),
                optional="?" in head["marks"],
                gated="!" in head["marks"],
                kind=kind or "agent",
                target=Ref(name, source.span(*head.span("link")), bracketed=True),
                instruction=markdown.prose(source, body.instruction),
                options=keys.Settings.of(body.options.written),
            )
        )
    strays = (_stray(source, text, block, block.start in sublists) for block, head in numbered if not head)
    return tuple(steps), (*filter(None, strays), *unnumbered)


def _hidden_step(source: SourceText, block: Block) -> list[Diagnostic]:
    """An error if the block hides a step only because its end was forgotten."""
    text = source.text
    depth = indent_of(text[block.start : block.start + 100]) if block.kind == "fence" else 0
    if block.closed and not depth:
        return []
    for head in _STEP.finditer(text, block.start, block.end):
        if not block.closed or indent_of(head[0]) < depth:
            line = source.span(head.start(), head.end()).line
            what, closer = ("code block", "```") if block.kind == "fence" else ("comment", "-->")
            message = f"this {what} is still open at the step on line {line}, and hides it"
            span = source.span(block.start, block.end)
            return [Diagnostic("unclosed-block", span, message, f"close it with {closer}")]
    return []


def _stray(source: SourceText, text: str, block: Block, indented: bool) -> StrayLine | None:
    line = text[block.start : block.end].replace(GAP, "")
    number = _NUMBER.match(line)
    assert number is not None
    rest = line[number.end() :].strip()
    span = source.span(block.start, block.end)
    if link := _BRACKETED.match(rest):
        names: tuple[str, ...] = (link[1].strip(), *_WORD.findall(link[1])[:1])
        is_linked = rest.replace("\\", "").startswith("[[")
        return StrayLine(span, names, "linked" if is_linked else "bare", indented)
    if not re.match(r"\s*[0-9]+[.)?!]", line) or not number["marks"]:
        return None
    if mention := re.search(r"\[\[([^\[\]]{1,100}+)\]\]", rest):
        first = _WORD.findall(rest[:100])[:1]
        return StrayLine(span, (*first, mention[1]), "mention", indented)
    phrase, word = _BEFORE_DASH.match(rest), _WORD.match(rest)
    names = tuple(filter(None, (phrase and phrase[1], word and word[0])))
    dashed = word and re.match(r" ?[—–]| -+ ", rest[word.end() :])
    return StrayLine(span, names, "dashed" if dashed else "bare", indented)


class _OptionLine(Struct, frozen=True):
    """A line with the look of `key: value`."""

    written: str
    key_span: Span
    sign: str | None
    value: Scalar


class _StepBody:
    """Sorts the lines under one step into its options and the rest of its instruction."""

    def __init__(
        self, source: SourceText, text: str, kind: StepKind, findings: list[Diagnostic], stored: bool
    ) -> None:
        self._source = source
        self._text = text  # with comments blanked
        self._place = keys.STEP_PLACES[kind]
        self._findings = findings
        self._stored = stored
        self._lines: list[Line] = []  # those still to read, last first
        self._margin: int | None = None
        self.instruction: list[markdown.Piece] = []
        self.options = SettingsReader(findings)
        self.indented_lines: set[int] = set()

    def read(self, head: Block, instruction_start: int, limit: int, fences: Mapping[int, Block]) -> None:
        if first := self._text[instruction_start : head.end].rstrip(GAP + " \t"):
            self.instruction.append((instruction_start, first))
        depth = indent_of(self._text[head.start : head.end])
        lines = markdown.split_lines(self._text, head.end + 1, limit, fences, " \t")
        self._lines = [line for line in lines if line.text][::-1]
        while self._lines:
            line = self._lines[-1]
            if line.indent <= depth and (line.after_blank or _BREAK.match(line.text.lstrip())):
                break
            self._lines.pop()
            if line.indent > depth:
                self.indented_lines.add(line.start)
            option = self._as_option(line)
            if option is None or not self._take(option, line):
                self._continue_instruction(line)
        for line in reversed(self._lines):
            self._warn_if_detached(line)

    def _continue_instruction(self, line: Line) -> None:
        if self._margin is None:
            self._margin = markdown.margin_of(line.text)
        if line.after_blank and self.instruction:
            self.instruction.append((line.start, ""))
        self.instruction += markdown.dedented(line.pieces(), self._margin)

    def _as_option(self, line: Line) -> _OptionLine | None:
        if line.fenced or not (match := _OPTION.match(line.text)):
            return None
        start, end = match.end(), len(line.text)
        if (emphasis := match["open"]) and not match["close"]:  # **key:** value, or `key: value`
            if line.text.startswith(emphasis, start):
                start += len(emphasis)
            elif line.text.endswith(emphasis):
                end -= len(emphasis)
        key_span = self._source.span(line.start + match.start("key"), line.start + match.end("key"))
        value = self._scalar(line.start + start, line.start + end)
        return _OptionLine(match["key"], key_span, match["sign"], value)

    def _scalar(self, start: int, end: int) -> Scalar:
        written = self._text[start:end]
        start += len(written) - len(written.lstrip())
        text = values.unquote(written.replace(GAP, "").strip())
        return Scalar(self._source.span(start, end), text, start=start, end=end)

    def _take(self, option: _OptionLine, line: Line) -> bool:
        """Record the line and return True if it is an option, even a faulty one; else it is instruction."""
        key = keys.key_named(option.written)
        if self._stored and self._was_prose(key, option):
            return False
        is_option = key is not None and "agent-step" in key.places
        if option.sign not in (":", "："):
            return key is not None and is_option and self._lacks_colon(key, option)
        if not self._stored and (slip := step_slips.in_check(option.written, option.value, option.key_span)):
            self._findings.append(slip)
            return True
        if key is None and self._is_near_miss(option, line):
            return True
        if key is None or not is_option:
            self._report_if_meant_as_option(key, option, line)
            return False
        nodes = self._values(key, option, line)
        if self._place not in key.places:
            why = "a tool step calls no model" if self._place == "tool-step" else "a flow is not one agent"
            self._report("misplaced-key", option, f"{key.name}: cannot apply here: {why}", "remove it")
            return True
        for node in nodes:
            self.options.add(key, option.key_span, node)
        if key.name == "verify" and option.value.text not in _OPEN_VALUES and not self._stored:
            self._report_second_line(line)
        return True

    def _report_second_line(self, check: Line) -> None:
        """A line that continues a one-line `verify:` would join the instruction, and not be run."""
        if not self._lines:
            return
        below = self._lines[-1]
        goes_on = below.indent == check.indent and below.text.lstrip().startswith(("and ", "or ", "but "))
        if below.indent <= check.indent and not goes_on:
            return
        option = self._as_option(below)
        if option and option.sign == ":" and keys.key_named(option.written):
            return
        span = self._source.span(_after_bullet(below), below.end)
        message = "this line is no part of the verify: above it, so it is only words in the instruction"
        hint = "give it a verify: of its own, or join the two lines; if it is for the agent, move it up"
        self._findings.append(Diagnostic("detached-option", span, message, hint))

    def _was_prose(self, key: keys.Key[Any] | None, option: _OptionLine) -> bool:
        """A stored flow had no errors, so a faulty option is prose from before the option existed."""
        if key is None or self._place not in key.places or option.sign not in (":", "："):
            return True
        return not (key.name == "schema" or option.value.text in _OPEN_VALUES or _is_valid(key, option.value))

    def _report_if_meant_as_option(self, key: keys.Key[Any] | None, option: _OptionLine, line: Line) -> None:
        message = f"{option.written}: is not a step option, so it is only words in the instruction"
        if key and key.name in _MISPLACED and option.written[0].islower() and _is_valid(key, option.value):
            severity: Severity = "error" if key.name in keys.RESTRICTING_KEYS else "warning"
            self._report("misplaced-key", option, message, f"put it {keys.where(key)}", severity)
        elif not self._looks_like_option(option, line):
            return
        elif fold(option.written) in keys.UNENFORCED_KEYS:
            self._findings.append(unenforced_key(option.written, option.key_span, "error"))
        else:
            hint = "remove it, or start it with a capital if it is meant for the agent"
            self._report("unknown-option", option, message, hint, "warning")

    def _looks_like_option(self, option: _OptionLine, line: Line) -> bool:
        """A lower-case word and a short value. Sentences, addresses and lists of fields have colons too."""
        name, value = option.written, option.value.text
        is_nested = self._margin is not None and markdown.margin_of(line.text) > self._margin
        if not name[0].islower() or " " in name or is_nested or value.startswith("//"):
            return False
        if not value:
            below = self._lines[-1] if self._lines else line
            opens_block = below.indent > line.indent and self._as_option(below) is not None
            return opens_block or fold(name) in keys.UNENFORCED_KEYS
        if _DATA.fullmatch(value):
            return True
        return not _BULLET.match(line.text) and (len(value.split()) <= 3 or not name.isalpha())

    def _lacks_colon(self, key: keys.Key[Any], option: _OptionLine) -> bool:
        if option.written == "else" and not option.value.text:
            option = replace(option, value=Scalar(option.key_span, "true"))
        # A line with no colon, such as "ask them", is taken for an instruction if its key would accept any
        # text as a value. No instruction reads "stop-if spam" or "when BUG".
        is_unlike_words = "-" in option.written or (key.type is keys.MARKER and option.value.text.isupper())
        takes_any_text = _is_valid(key, Scalar(option.value.span, "anything"))
        is_prose = option.sign is None and takes_any_text and not is_unlike_words
        if is_prose or not option.written.islower() or not _is_valid(key, option.value):
            return False
        hint = f"write {key.name}: and the value"
        self._report("misspelt-option", option, f"{key.name} needs a colon", hint)
        self.options.add(key, option.key_span, None)
        return True

    def _is_near_miss(self, option: _OptionLine, line: Line) -> bool:
        meant = keys.near_miss(option.written, "agent-step")
        # A capitalised line with an invalid value, such as "Outputs: a table and a chart", is prose.
        if meant is None or (option.written[0].isupper() and not _is_valid(meant, option.value)):
            return False
        hint = f"did you mean {meant.name}:? If this is part of the instruction, reword it"
        self._report("misspelt-option", option, f"{quoted(option.written)} is not an option", hint)
        if not option.value.text:
            self._block(line)
        self.options.add(meant, option.key_span, None)
        return True

    def _block(self, line: Line) -> list[Line]:
        """Take the lines that belong to the option on `line`."""
        block: list[Line] = []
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

    def _values(self, key: keys.Key[Any], option: _OptionLine, line: Line) -> list[Node | None]:
        value = option.value
        is_open = value.text in _OPEN_VALUES
        if key.name == "schema" and (is_open or value.text.startswith("{")):
            complete = not is_open and value.text.count("{") <= value.text.count("}")
            return [self._schema(value, [] if complete else self._block(line), is_open)]
        if key.name == "else" and not value.text:
            return [Scalar(option.key_span, "true")]
        if not is_open or not (block := self._block(line)):
            return [value]
        if block[0].fenced:
            start, end = _inside(block[0])
            return [Scalar(value.span, self._text[start:end])]
        if key.repeats and not value.text:
            return [self._scalar(_after_bullet(item), item.end) for item in block]
        texts = (self._text[_after_bullet(item) : item.end].strip() for item in block)
        joiner = " " if value.text.startswith(">") else "\n"
        return [Scalar(value.span, joiner.join(texts).replace(GAP, ""))]

    def _schema(self, value: Scalar, block: list[Line], is_open: bool) -> Node | None:
        if not block:
            if is_open:
                return value
            start = self._text.find("{", value.start, value.end)
            end = max(self._text.rfind("}", start, value.end) + 1, start + len(value.text))
        elif block[0].fenced:
            start, end = _inside(block[0])
        else:
            start, end = block[0].start if is_open else value.start, block[-1].end
        text = re.sub(r"(?m)^[\t\xa0 ]+|\0", lambda blank: " " * len(blank[0]), self._text[start:end])
        try:
            return compose(self._source, text, start)
        except DiagnosticError as mistake:
            self._findings.append(mistake.finding)
            return None

    def _warn_if_detached(self, line: Line) -> None:
        option = self._as_option(line)
        if option is None or option.sign != ":" or not option.written.islower():
            return
        key = keys.key_named(option.written)
        if key and self._place in key.places and _is_valid(key, option.value):
            message = f"{key.name}: belongs to no step, so it has no effect"
            severity: Severity = "error" if key.name in _DECIDING else "warning"
            self._report("detached-option", option, message, "indent it directly under its step", severity)

    def _report(
        self, rule: str, option: _OptionLine, message: str, hint: str, severity: Severity = "error"
    ) -> None:
        self._findings.append(Diagnostic(rule, option.key_span, message, hint, severity))


def _is_valid(key: keys.Key[Any], value: Scalar) -> bool:
    try:
        key.type.read(value)
    except DiagnosticError:
        return False
    return True


def _inside(fence: Line) -> tuple[int, int]:
    first, last = fence.text.find("\n") + 1, fence.text.rfind("\n")
    return fence.start + first, fence.start + max(first, last)


def _after_bullet(line: Line) -> int:
    bullet = _BULLET.match(line.text)
    return line.start + (bullet.end() if bullet else 0)
