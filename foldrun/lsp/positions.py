"""Between foldrun's columns, which count characters from 1, and the editor's, which count code units."""

import re

from lsprotocol.types import Position, Range
from pygls.workspace import PositionCodec

from foldrun.diagnostics import Span

BOM = "\ufeff"


class Text:
    def __init__(self, text: str, codec: PositionCodec) -> None:
        # Not splitlines(), which also breaks at a form feed or U+2028, as no editor does.
        self.lines = re.split(r"\r\n|\r|\n", text.removeprefix(BOM))
        self._units = codec.client_num_units
        self._bom = self._units(BOM) if text.startswith(BOM) else 0

    def line(self, number: int) -> str:
        return self.lines[number - 1] if number <= len(self.lines) else ""

    def at(self, span: Span) -> str:
        return self.line(span.line)[span.column - 1 : span.end_column - 1]

    def range(self, span: Span) -> Range:
        return Range(self._position(span.line, span.column), self._position(span.line, span.end_column))

    def cursor(self, path: str, position: Position) -> Span:
        left = position.character - (self._bom if position.line == 0 else 0)
        column = 1
        for character in self.line(position.line + 1):
            left -= self._units(character)
            if left < 0:
                break
            column += 1
        return Span(path, position.line + 1, column, column)

    def _position(self, line: int, column: int) -> Position:
        before = self._units(self.line(line)[: max(column - 1, 0)])
        return Position(line - 1, before + (self._bom if line == 1 else 0))


def touches(span: Span, cursor: Span) -> bool:
    return span.line == cursor.line and span.column <= cursor.column <= span.end_column
