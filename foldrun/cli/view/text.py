"""Fitting other people's text to a terminal."""

import re
from unicodedata import category, east_asian_width

_COLOUR = r"\x1b\[[0-9;:]*m"
# C0 but tab and newline, DEL, C1, line separators, bidi overrides and isolates, lone surrogates.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_UNSAFE = re.compile(rf"{_COLOUR}|\r(?=\n)|({_CONTROL})")
ELLIPSIS = "..."


def harmless(text: str) -> str:
    """Text that a terminal can only display: colours are dropped, other controls are spelled out."""
    return _UNSAFE.sub(lambda found: ascii(found[1])[1:-1] if found[1] else "", text)


def one_line(text: str, limit: int = 200) -> str:
    """Harmless text on one line of at most `limit` cells. The work does not grow with the text."""
    head = text[: limit * 8]
    rest = ELLIPSIS if len(head) < len(text) else ""
    return clip(" ".join(harmless(head).split()) + rest, limit)


def hanging(text: str, indent: int) -> str:
    """Harmless text whose later lines are indented, so that none can pass for a line of ours."""
    first, *rest = harmless(text).strip("\n").split("\n")
    return "\n".join([first, *(" " * indent + line if line else "" for line in rest)])


def cells(text: str) -> int:
    """How many terminal columns harmless text takes."""
    return len(text) if text.isascii() else sum(map(_cells_of, text))


def _cells_of(character: str) -> int:
    if category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if east_asian_width(character) in "WF" else 1


def clip(text: str, limit: int) -> str:
    if cells(text) <= limit:
        return text
    room = limit - len(ELLIPSIS)
    end = 0
    while (room := room - _cells_of(text[end])) >= 0:
        end += 1
    return text[:end] + ELLIPSIS


def pad(text: str, width: int, *, right: bool = False) -> str:
    gap = " " * (width - cells(text))
    return gap + text if right else text + gap
