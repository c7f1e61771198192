"""The parts of markdown that foldrun acts on: fences, comments, lines and links."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

from msgspec import Struct

from foldrun.workspace.names import link_name
from foldrun.workspace.parsing.definitions import CodeBlock, Link, Prose
from foldrun.workspace.text import SourceText

# Replaces each character of a comment, so that no position moves. Decoded text never holds it.
GAP = "\0"

_LINK = re.compile(r"\[\[ *+([\w./][^\[\]\n|#]{0,200}+)(?:[|#][^\[\]\n]{0,200}+)?\]\]")
_CODE = re.compile(r"```(?s:.*?)(?:```|\Z)|`[^`\n]*+`")
_DIRECTIVE = re.compile(r"<!--\s*foldrun\s*:", re.I)
_COMMENT_OR_CODE = re.compile(r"`[^`\n]*+`|<!--")
# Only these Markdown blocks are recognised. With the full rules, a step after <details> would be read as
# HTML, and an indented step as code.
_OPENERS = {
    "fence": r"^[ \t]*+(?P<marker>`{3,}+(?=[^`\n]*$)|~{3,}+).*",
    "comments": r"^.*?<!--",
    "numbered": r"^(?:[^\S\n]|[\0\u200b>#*_+-])*+(?i:step ?)?[0-9].*",
}

Piece: TypeAlias = tuple[int, str]  # text from the source, with its offset there


class Block(Struct, frozen=True):
    kind: Literal["fence", "comment", "numbered"]
    start: int
    end: int  # before the newline of its last line
    closed: bool = True


class Line(Struct, frozen=True):
    """A line, or a whole fenced block. A blank line has no text."""

    start: int
    text: str
    indent: int = 0
    fenced: bool = False
    after_blank: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def pieces(self) -> Iterator[Piece]:
        at = self.start
        for text in self.text.split("\n"):
            yield at, text
            at += len(text) + 1


def blocks(text: str, start: int, rules: list[str]) -> list[Block]:
    """Where two rules take the same line, the earlier one wins."""
    openers = re.compile("|".join(f"(?P<{rule}>{_OPENERS[rule]})" for rule in rules), re.M)
    last_closer = text.rfind("-->")
    found: list[Block] = []
    while opener := openers.search(text, start):
        if opener.lastgroup == "fence":
            found.append(_fence(text, opener))
        elif opener.lastgroup == "numbered":
            found.append(Block("numbered", opener.start(), opener.end()))
        else:
            found += _comments(text, opener.start(), last_closer)
        start = _next_line(text, max(opener.end(), found[-1].end if found else 0))
    return found


def _fence(text: str, opener: re.Match[str]) -> Block:
    marker = opener["marker"]
    pattern = re.compile(rf"^[ \t]*+{marker[0]}{{{len(marker)},}}+[ \t]*$", re.M)
    closer = pattern.search(text, opener.end())
    return Block("fence", opener.start(), closer.end() if closer else len(text), closer is not None)


def _comments(text: str, line_start: int, last_closer: int) -> Iterator[Block]:
    """Those that open on this line, or on the line where the one before closes."""
    at, line_end = line_start, _next_line(text, line_start)
    while opener := _COMMENT_OR_CODE.search(text, at, line_end):
        at = opener.end()
        if opener[0] != "<!--":
            continue
        if at - 2 > last_closer:
            # A <!-- that is never closed starts a comment only at the start of a line. Elsewhere it is text.
            if not text[line_start : opener.start()].strip():
                yield Block("comment", opener.start(), len(text), closed=False)
            return
        at = text.index("-->", at - 2) + 3
        yield Block("comment", opener.start(), at)
        if at >= line_end:
            line_end = _next_line(text, at)


def _next_line(text: str, at: int) -> int:
    return text.find("\n", at) + 1 or len(text)


def without_comments(text: str, start: int) -> tuple[str, list[Block]]:
    """The text with GAP in place of each comment, and the comments."""
    if "<!--" not in text:
        return text, []
    comments = [block for block in blocks(text, start, ["fence", "comments"]) if block.kind == "comment"]
    parts, at = [], 0
    for comment in comments:
        lines = text[comment.start : comment.end].split("\n")
        parts += [text[at : comment.start], "\n".join(GAP * len(line) for line in lines)]
        at = comment.end
    return "".join(parts) + text[at:], comments


def first_fence(text: str, start: int) -> CodeBlock | None:
    fence = next((b for b in blocks(text, start, ["fence", "comments"]) if b.kind == "fence"), None)
    if fence is None:
        return None
    opener, *lines = text[fence.start : fence.end].split("\n")
    language = next(iter(opener.strip().lstrip("`~").split()), "")
    code = "".join(f"{line}\n" for line in (lines[:-1] if fence.closed else lines))
    return CodeBlock(language.lower(), textwrap.dedent(code) if opener[0] in " \t" else code)


def split_lines(text: str, at: int, limit: int, fences: Mapping[int, Block], spaces: str) -> Iterator[Line]:
    """The lines up to `limit`, without trailing `spaces`. A line that holds only a comment is left out."""
    after_blank = False
    while at < limit:
        end = fences[at].end if at in fences else text.find("\n", at, limit)
        written = text[at : limit if end < 0 else end]
        if written.replace(GAP, "").strip():
            line = written.rstrip(GAP + spaces)
            yield Line(at, line, indent_of(line), at in fences, after_blank)
            after_blank = False
        elif GAP not in written:
            yield Line(at, "")
            after_blank = True
        at += len(written) + 1


def indent_of(line: str) -> int:
    return len(line[: margin_of(line)].expandtabs(4))


def margin_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def dedented(pieces: Iterable[Piece], margin: int) -> Iterator[Piece]:
    for at, text in pieces:
        cut = min(margin, margin_of(text))
        yield at + cut, text[cut:]


def prose(source: SourceText, pieces: Iterable[Piece]) -> Prose:
    """The pieces joined as lines, with the links in them."""
    texts: list[str] = []
    links: list[Link] = []
    length = 0
    for offset, piece in pieces:
        gaps = counted = 0
        for link, in_code in _links(piece):
            gaps += piece.count(GAP, counted, link.start())
            counted = link.start()
            span = source.span(offset + link.start(), offset + link.end())
            shift = length - gaps
            links.append(Link(link_name(link[1]), span, link.start() + shift, link.end() + shift, in_code))
        texts.append(piece.replace(GAP, ""))
        length += len(texts[-1]) + 1
    return Prose("\n".join(texts).rstrip(), tuple(links))


def _links(text: str) -> Iterator[tuple[re.Match[str], bool]]:
    if "[[" not in text:
        return
    codes = _CODE.finditer(text)
    code = next(codes, None)
    for link in _LINK.finditer(text):
        while code and code.end() <= link.start():
            code = next(codes, None)
        if GAP not in link[0]:
            yield link, code is not None and code.start() < link.start()


def directives(text: str) -> list[Block]:
    """The `<!-- foldrun: ... -->` comments outside code. The checker reads them, and no model sees them."""
    if not _DIRECTIVE.search(text):
        return []
    _, comments = without_comments(text, 0)
    return [comment for comment in comments if comment.closed and _DIRECTIVE.match(text, comment.start)]


def without_directives(text: str) -> str:
    parts, at = [], 0
    for comment in directives(text):
        before = text[at : comment.start].rstrip(" \t")
        has_own_line = before[-1:] in ("", "\n") and text.startswith("\n", comment.end)
        parts.append(before)
        at = comment.end + 1 if has_own_line else comment.end
    return ("".join(parts) + text[at:]).strip() if parts else text
