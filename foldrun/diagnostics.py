"""What is wrong, where, and what to do about it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Severity = Literal["error", "warning", "note"]


class Span(Struct, frozen=True, order=True):
    """A stretch of one line. Lines and columns count characters from 1; `end_column` is exclusive."""

    path: str  # from the workspace root, with forward slashes
    line: int = 1
    column: int = 1
    end_column: int = 1


class Diagnostic(Struct, frozen=True):
    rule: str
    span: Span
    message: str
    hint: str = ""
    severity: Severity = "error"


class UserError(Exception):
    """Something the user can fix. Front ends show the message and the hint, never a traceback."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} ({self.hint})" if self.hint else self.message


class CheckFailed(UserError):
    """The files that a command needs have errors."""

    def __init__(self, target: str, findings: Sequence[Diagnostic]) -> None:
        super().__init__(f"{target} has errors, so nothing was run")
        self.findings = findings


def missing_extra(extra: str, needed_by: str = "this command") -> UserError:
    return UserError(
        f"{needed_by} needs foldrun's `{extra}` extra",
        f"in a clone of foldrun, run `pip install '.[{extra}]'` or `uv tool install '.[{extra}]'`",
    )
