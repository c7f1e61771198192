"""An output stream, and what it can show."""

import os
import shutil
import sys
from collections.abc import Iterable

import click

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


class Screen:
    def __init__(self, *, err: bool) -> None:
        self.stream = sys.stderr if err else sys.stdout
        self.encoding = self.stream.encoding or "utf-8"
        self.is_terminal = self.stream.isatty()
        self.can_redraw = self.is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
        self.has_colour = self.can_redraw and not os.environ.get("NO_COLOR")
        self.has_unicode = self.can_redraw and self.encoding.lower().startswith("utf")
        self.width = shutil.get_terminal_size().columns if self.is_terminal and not err else None

    def paint(self, text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
        if not (self.has_colour and text):
            return text
        return click.style(text, fg=colour, bold=bold or None, dim=dim or None)

    def tint(self, text: str, status: str, *, bold: bool = False) -> str:
        return self.paint(text, _LOOKS[status][2], bold=bold)

    def mark(self, status: str) -> str:
        return self.tint(_LOOKS[status][0 if self.has_unicode else 1], status)

    def facts(self, facts: Iterable[str]) -> str:
        return (" · " if self.has_unicode else ", ").join(filter(None, facts))

    def encodable(self, text: str) -> str:
        return text.encode(self.encoding, "replace").decode(self.encoding)

    def print(self, *lines: str) -> None:
        self.stream.write(self.encodable("".join(f"{line}\n" for line in lines)))
        self.stream.flush()
