"""A file's text: decoding it, positions in it, and the error that points at one."""

import re
from bisect import bisect_right
from functools import cached_property
from pathlib import Path

from foldrun.diagnostics import Diagnostic, Span, UserError
from foldrun.encoding import SAVE_AS, WESTERN, Guess, as_text, guess

# A definition that is not UTF-8 is read as Windows-1252 if at most this many different letters suggest
# another encoding. With more, it is refused.
_FEW_LETTERS = 2


def decode(data: bytes) -> str:
    """Text that a model will be paid to read. Refused if its encoding can only be guessed."""
    if not (found := guess(data)).sure:
        raise _only_guessed(found)
    return as_text(data, found.codec)


def decode_definition(data: bytes) -> str:
    """As `decode`, but a weak guess gives way to Windows-1252."""
    if (found := guess(data)).letters > _FEW_LETTERS:
        raise _only_guessed(found)
    return as_text(data, found.codec if found.sure else WESTERN)


def _only_guessed(found: Guess) -> UserError:
    message = f"the text is not UTF-8, and its encoding can only be guessed: perhaps {found.name}"
    return UserError(message, SAVE_AS)


def read_text(path: Path) -> str:
    """A definition, a script or a file of settings."""
    try:
        return decode_definition(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UserError as error:
        raise UserError(f"{path}: {error.message}", error.hint) from None


class SourceText:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]

    def span(self, start: int, end: int) -> Span:
        """The line and columns of these offsets, cut off at the end of the first line."""
        starts = self._line_starts
        line = bisect_right(starts, start)
        line_end = starts[line] - 1 if line < len(starts) else len(self.text)
        origin = starts[line - 1] - 1
        return Span(self.path, line, start - origin, max(start, min(end, line_end)) - origin)


class DiagnosticError(Exception):
    """Stops the reading of one value or one file. Whoever catches it keeps the finding and goes on."""

    def __init__(self, rule: str, span: Span, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.finding = Diagnostic(rule, span, message, hint)
