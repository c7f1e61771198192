"""Terminal output: what a stream can show, and how other people's text is made safe and fitted to it.

rich is slow to import, so colours and widths, which a piped `foldrun run` needs, do without it.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING
from unicodedata import category, east_asian_width

import click

if TYPE_CHECKING:
    from rich.console import RenderableType

# By status or severity: a mark, the mark where there is only ASCII, and a colour.
_LOOKS = {
    "completed": ("✓", "+", "green"),
    "failed": ("✗", "x", "red"),
    "error": ("✗", "x", "red"),
    "running": ("▸", ">", "cyan"),
    "pending": ("·", ".", "bright_black"),
    "skipped": ("–", "-", "bright_black"),
    "waiting": ("?", "?", "yellow"),
    "parked": ("?", "?", "yellow"),
    "stopped": ("■", "#", "yellow"),
    "interrupted": ("■", "#", "yellow"),
    "warning": ("!", "!", "yellow"),
    "note": ("!", "!", "cyan"),
}
_COLOUR = r"\x1b\[[0-9;:]*m"
# Characters that are unsafe to print: C0 controls except tab and newline, DEL, C1 controls, line separators,
# bidirectional overrides and isolates, and lone surrogates.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_UNSAFE = re.compile(rf"{_COLOUR}|\r(?=\n)|({_CONTROL})")
ELLIPSIS = "..."


class Screen:
    def __init__(self, *, err: bool) -> None:
        self.stream = sys.stderr if err else sys.stdout
        self.encoding = self.stream.encoding or "utf-8"
        self.is_terminal = self.stream.isatty()
        self.can_redraw = self.is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
        self.has_colour = self.can_redraw and not os.environ.get("NO_COLOR")
        self.has_unicode = self.can_redraw and self.encoding.lower().startswith("utf")
        self.width = shutil.get_terminal_size().columns if self.is_terminal and not err else None

    def paint(self, text: str, colour: str | None = None, **styles: bool) -> str:
        return click.style(text, colour, None, **styles) if self.has_colour and text else text

    def bold(self, text: str) -> str:
        return self.paint(text, bold=True)

    def dim(self, text: str) -> str:
        return self.paint(text, dim=True)

    def tint(self, text: str, status: str, **styles: bool) -> str:
        return self.paint(text, _LOOKS[status][2], **styles)

    def mark(self, status: str) -> str:
        return self.tint(_LOOKS[status][0 if self.has_unicode else 1], status)

    def facts(self, facts: Iterable[str]) -> str:
        return (" · " if self.has_unicode else ", ").join(filter(None, facts))

    def table(self, rows: Sequence[Sequence[str]], numeric: int = 0) -> list[str]:
        """A line for each row of harmless, one-line cells. The last `numeric` columns align right."""
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for row in rows:
            table.add_row(*map(Text.from_ansi, row))  # a Text, unlike a str, is never read as markup
        for column in table.columns[len(table.columns) - numeric :]:
            column.justify = "right"
        return self.render(table)

    def render(self, renderable: "RenderableType") -> list[str]:
        """Lay it out with rich. Lines are never wrapped, so that they can be searched and copied."""
        from rich.console import Console

        console = Console(width=100_000, height=1, color_system="standard" if self.has_colour else None)
        with console.capture() as captured:
            console.print(renderable)
        return [line.rstrip() for line in captured.get().splitlines()]

    def encodable(self, text: str) -> str:
        return text.encode(self.encoding, "replace").decode(self.encoding)

    def print(self, *lines: str) -> None:
        self.stream.write(self.encodable("".join(f"{line}\n" for line in lines)))
        self.stream.flush()


def harmless(text: str) -> str:
    """Text that a terminal can only display: colours are dropped, other controls are spelled out."""
    return _UNSAFE.sub(lambda found: ascii(found[1])[1:-1] if found[1] else "", text)


def one_line(text: str, limit: int = 200) -> str:
    """Harmless text on one line of at most `limit` cells. The work does not grow with the text."""
    head = text[: limit * 8]
    rest = ELLIPSIS if len(head) < len(text) else ""
    return clip(" ".join(harmless(head).split()) + rest, limit)


def hanging(text: str, indent: int) -> str:
    """Harmless text whose later lines are indented, so that none can be mistaken for foldrun's own output."""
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


def spaced(*parts: str) -> str:
    """The parts that are not empty, two spaces apart."""
    return "  ".join(filter(None, parts))
