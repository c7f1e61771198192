"""A file's text, and positions in it."""

import re
from bisect import bisect_right
from functools import cached_property

from foldrun.diagnostics import Diagnostic, Span


class Source:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]

    def span(self, start: int, end: int) -> Span:
        """Where these offsets are, cut at the end of the first line."""
        starts = self._line_starts
        line = bisect_right(starts, start)
        line_end = starts[line] - 1 if line < len(starts) else len(self.text)
        origin = starts[line - 1] - 1
        return Span(self.path, line, start - origin, max(start, min(end, line_end)) - origin)


class Mistake(Exception):
    """Stops the reading of one value or one file. Whoever catches it keeps the finding and goes on."""

    def __init__(self, rule: str, span: Span, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.finding = Diagnostic(rule, span, message, hint)
