"""The layout of an eval's body: headings, the keys under each, and the entries of a list."""

import re
from collections.abc import Iterator

from msgspec import Struct

from foldrun.diagnostics import Diagnostic
from foldrun.workspace import markdown
from foldrun.workspace.markdown import GAP
from foldrun.workspace.source import Source
from foldrun.workspace.step_body import indent_of
from foldrun.workspace.values import unquote

_KEYED = re.compile(
    r"[\s\0]*+(?P<bullet>(?:[-*+•]|[0-9]{1,3}[.)])\s++|-(?=\w))?(?:\*\*|__|`|\[\[|[\"'])?"
    r"(?P<key>\w[\w .-]{0,80}?)(?:\*\*|__|`|\]\]|[\"'])? ?[:：](?!//)(?:\*\*(?=\s|$))?"
)
BULLET = re.compile(r"\s*+(?:[-*+•]|[0-9]{1,3}[.)])\s")
BLOCK_SIGNS = ("|", "|-", "|+", ">", ">-")


class Line(Struct, frozen=True):
    """A line, or a whole fenced block. A blank line has no text."""

    start: int
    text: str
    fenced: bool = False

    @property
    def indent(self) -> int:
        return indent_of(self.text)

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Keyed(Struct, frozen=True):
    """A `key: value` line and the lines that belong to it."""

    key: str
    key_start: int
    indent: int
    bulleted: bool
    rest: Line
    below: list[Line]

    @property
    def is_open(self) -> bool:
        return self.rest.text in ("", *BLOCK_SIGNS)


def lines_of(source: Source, start: int, findings: list[Diagnostic]) -> Iterator[Line]:
    """Comments are left out."""
    text, comments = markdown.without_comments(source.text, start)
    fences = {fence.start: fence for fence in markdown.blocks(text, start, ["fence"])}
    for block in (*comments, *fences.values()):
        if not block.closed:
            message = f"this {block.kind} is never closed, so it hides the rest of the file"
            findings.append(Diagnostic("bad-case", source.span(block.start, block.end), message, "close it"))
    while start < len(text):
        end = fences[start].end if start in fences else text.find("\n", start)
        end = len(text) if end < 0 else end
        line = text[start:end].rstrip(GAP + " \t\xa0")
        if line.replace(GAP, "").strip():
            yield Line(start, line, start in fences)
        elif GAP not in text[start:end]:
            yield Line(start, "")
        start = end + 1


def keyed(line: Line) -> Keyed | None:
    match = None if line.fenced else _KEYED.match(line.text)
    if match is None:
        return None
    rest = line.text[match.end() :].lstrip(GAP + " \t\xa0")
    value = Line(line.end - len(rest), rest)
    return Keyed(match["key"], line.start + match.start("key"), line.indent, bool(match["bullet"]), value, [])


def pieces_of(entry: Keyed) -> list[tuple[int, str]]:
    """Each line of the value with its offset, less the common margin and whatever encloses it."""
    filled = [index for index, line in enumerate(entry.below) if line.text]
    below = entry.below[filled[0] if entry.is_open else 0 : filled[-1] + 1] if filled else []
    if not below:
        text = unquote(entry.rest.text)
        return [(entry.rest.start + (len(entry.rest.text) - len(text)) // 2, text)]
    pieces: list[tuple[int, str]] = []
    for line in below:
        at = line.start
        for text in line.text.split("\n"):
            pieces.append((at, text))
            at += len(text) + 1
    if not entry.rest.text and len(below) == 1 and below[0].fenced:
        pieces = pieces[1:-1]
    margin = min((len(text) - len(text.lstrip()) for _, text in pieces if text.strip()), default=0)
    pieces = [(at + min(margin, len(text)), text[margin:]) for at, text in pieces]
    return pieces if entry.is_open else [(entry.rest.start, entry.rest.text), *pieces]


def text_of(entry: Keyed) -> str:
    joiner = " " if entry.rest.text in (">", ">-") else "\n"
    return joiner.join(text for _, text in pieces_of(entry)).replace(GAP, "")
