"""Finding a flow's steps among its prose."""

import re

from foldrun.diagnostics import Diagnostic
from foldrun.workspace import markdown
from foldrun.workspace.definitions import Ref, StepDefinition, StepKind, Stray
from foldrun.workspace.markdown import Block
from foldrun.workspace.source import Source
from foldrun.workspace.step_body import StepBody, indent_of

_SPACE = r"(?:[^\S\n]|[\0\u200b])*+"
_STEP = re.compile(
    rf"^{_SPACE}(?P<number>[0-9]{{1,9}})(?P<marks>\\?[.)] ?[?!]{{0,2}}|[?!]{{1,2}}[.)]?){_SPACE}"
    rf"(?P<emphasis>[*_`]{{0,3}})(?P<link>\[\[(?P<name>[^\[\]\n]++)\]\])(?P=emphasis)"
    rf"{_SPACE}(?:(?:[\u2010-\u2015\u2212:]|-++(?=\s|$)|-(?!-)){_SPACE})?",
    re.M,
)
_NUMBER = re.compile(r"[^0-9]*+[0-9][0-9.]*+(?:[a-z](?=[.)]))?(?P<marks>[^\w\[]*+)")
_BRACKETED = re.compile(r"\\?\[(?:\\?\[)?\s*+([^\[\]\\]{1,100}+)")
_WORD = re.compile(r"(?:(?:flow|tool|agent):)?[\w-]+")
_BEFORE_DASH = re.compile(r"([\w :-]{1,60}?)[*_`]*(?: ?[—–]| -+ |: |$)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*+m")  # in text saved from a terminal, where it would hide a step
_KINDS: dict[str, StepKind] = {"agent": "agent", "flow": "flow", "tool": "tool"}


def split_target(written: str) -> tuple[StepKind | None, str]:
    """`flow:weekly` as its kind and its name."""
    prefix, colon, name = written.partition(":")
    kind = _KINDS.get(prefix.strip().lower()) if colon else None
    return kind, (name if kind else written).strip()


def read_steps(
    source: Source, start: int, findings: list[Diagnostic]
) -> tuple[tuple[StepDefinition, ...], tuple[Stray, ...]]:
    text, comments = markdown.without_comments(source.text, start)
    text = _COLOUR.sub(lambda code: markdown.GAP * len(code[0]), text)
    blocks = markdown.blocks(text, start, ["fence", "numbered"])
    fences = {block.start: block for block in blocks if block.kind == "fence"}
    for block in (*comments, *fences.values()):
        findings += _swallowed(source, block)
    numbered = [(block, _STEP.match(text, block.start)) for block in blocks if block.kind == "numbered"]
    heads = [(block, head) for block, head in numbered if head]
    limits = [*(block.start for block, _ in heads[1:]), len(text)]
    steps = []
    sublists: set[int] = set()
    for (block, head), limit in zip(heads, limits, strict=False):
        kind, name = split_target(head["name"].partition("|")[0])
        body = StepBody(source, text, kind or "agent", findings)
        body.read(block, head.end(), limit, fences)
        sublists |= body.indented_lines
        steps.append(
            StepDefinition(
                span=source.span(head.start("number"), block.end),
                group=int(head["number"]),
                optional="?" in head["marks"],
                gated="!" in head["marks"],
                kind=kind or "agent",
                target=Ref(name, source.span(*head.span("link")), bracketed=True),
                instruction=markdown.prose(source, body.instruction),
                options=body.options.settings(),
            )
        )
    strays = (_stray(source, text, block, block.start in sublists) for block, head in numbered if not head)
    return tuple(steps), tuple(filter(None, strays))


def _swallowed(source: Source, block: Block) -> list[Diagnostic]:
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


def _stray(source: Source, text: str, block: Block, indented: bool) -> Stray | None:
    line = text[block.start : block.end].replace(markdown.GAP, "")
    number = _NUMBER.match(line)
    assert number is not None
    rest = line[number.end() :].strip()
    span = source.span(block.start, block.end)
    if link := _BRACKETED.match(rest):
        names = (link[1].strip(), *_WORD.findall(link[1])[:1])
        return Stray(span, names, "linked" if rest.replace("\\", "").startswith("[[") else "bare", indented)
    if not re.match(r"\s*[0-9]+[.)?!]", line) or not number["marks"]:
        return None
    if mention := re.search(r"\[\[([^\[\]]{1,100}+)\]\]", rest):
        first = _WORD.findall(rest[:100])[:1]
        return Stray(span, (*first, mention[1]), "mention", indented)
    phrase, word = _BEFORE_DASH.match(rest), _WORD.match(rest)
    names = (*([phrase[1]] if phrase else []), *([word[0]] if word else []))
    dashed = word and re.match(r" ?[—–]| -+ ", rest[word.end() :])
    return Stray(span, names, "dashed" if dashed else "bare", indented)
