"""Rules for what files hold: the table of a `rows of` step, and the encoding of a definition."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foldrun.diagnostics import Diagnostic, Span, UserError
from foldrun.encoding import SAVE_AS, guess
from foldrun.workspace.item_keys import check_keys
from foldrun.workspace.parsing.definitions import Definition, StepDefinition
from foldrun.workspace.plan import FanOut

MOST_CHECKED = 200_000  # bytes; checking a larger table would slow the editor


def unreadable_table(root: Path, written: StepDefinition, each: FanOut) -> Iterator[Diagnostic]:
    """Only a warning, and none for a missing file, since an earlier step may write the table."""
    file = root / each.path_from_root
    with suppress(OSError, ValueError):
        if not file.resolve().is_relative_to(root.resolve() / "storage") or not file.is_file():
            return
        if file.stat().st_size > MOST_CHECKED:
            return
        from foldrun.tables.read import read_rows

        rows = read_rows(
            file,
            note=lambda _: None,
            sheet=each.sheet,
            columns=each.columns,
            encoding=each.encoding,
            name=each.path,
        )
        try:
            values = list(rows)
            if each.key:
                check_keys(values[: each.max], each)
        except UserError as error:
            span = written.options.by_key["each"].span
            yield Diagnostic("unreadable-table", span, error.message, error.hint, "warning")


def unsure_encoding(root: Path, definition: Definition) -> Iterator[Diagnostic]:
    if definition.text.isascii():
        return
    with suppress(OSError, UserError):
        if (found := guess((root / definition.path).read_bytes())).letters:
            message = f"the file is not UTF-8; it was read as windows-1252, but may be {found.name}"
            yield Diagnostic("unsure-encoding", Span(definition.path), message, SAVE_AS, "warning")
