"""A run's trace, printed as it is read."""

from collections.abc import Iterable

from foldrun.cli.view.screen import Screen
from foldrun.cli.view.text import hanging, one_line
from foldrun.journal.records import LogEntry
from foldrun.runs.figures import local_time, plural

_SHORT_LINES = 6
_SHORT_CHARACTERS = 480
_WORTH_HIDING = 60  # any less would be shorter than the line that says it is hidden
_INDENT = 4
_COLOURS = {
    "system": "blue",
    "prompt": "blue",
    "reply": "green",
    "call": "magenta",
    "result": "magenta",
    "retry": "yellow",
    "gate": "yellow",
    "steering": "yellow",
    "failed": "red",
}


def print_entries(entries: Iterable[LogEntry], *, full: bool) -> None:
    screen = Screen(err=False)
    for entry in entries:
        screen.print(_heading(entry, screen), *_body(entry.text.rstrip(), screen, full=full))


def _heading(entry: LogEntry, screen: Screen) -> str:
    parts = [
        screen.paint(local_time(entry.at, "%H:%M:%S"), dim=True),
        screen.paint(one_line(entry.step), bold=True),
        screen.paint(one_line(entry.kind), _COLOURS.get(entry.kind, "cyan")),
        screen.paint(one_line(entry.detail), dim=True),
    ]
    return "  ".join(filter(None, parts))


def _body(text: str, screen: Screen, *, full: bool) -> list[str]:
    if not text:
        return []
    margin = " " * _INDENT
    head = "\n".join(text[:_SHORT_CHARACTERS].split("\n")[:_SHORT_LINES])
    hidden = len(text) - len(head)
    if full or hidden < _WORTH_HIDING:
        return [margin + hanging(text, _INDENT)]
    more = f"[{plural(hidden, 'more character')}; --full shows them]"
    return [margin + hanging(head.rstrip(), _INDENT), margin + screen.paint(more, dim=True)]
