"""The data rows of a table in any format that `rows of` takes."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from foldrun.diagnostics import UserError
from foldrun.encoding import codec_named
from foldrun.messages import Json
from foldrun.tables.body import DataRows
from foldrun.tables.cells import Grid, Notes, Row, column_kinds, has_words_for_values
from foldrun.tables.delimited import delimited_grid
from foldrun.tables.header import SAMPLE_ROWS, column_names, find_header, header_position, same_names
from foldrun.tables.json_rows import json_lines, json_rows
from foldrun.tables.text_file import TextFile

MOST_BYTES = 250_000_000
MOST_JSON_BYTES = 50_000_000  # lower, because a JSON file is read into memory whole
_STARTS_AS_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[{"\]])')
_DECOMPOSED = re.compile(r".[\u0300-\u036f\u1161-\u11c2\u3099\u309a]+")


def read_rows(
    path: str | os.PathLike[str],
    *,
    note: Callable[[str], object],
    sheet: str | None = None,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    name: str | None = None,
) -> Iterator[Json]:
    """Yields each data row. A bad row raises UserError only when it is reached, so read all before acting.

    After the last row, `note` is called with each sentence about rows that were left out or are in doubt.
    `name` stands for the file in messages, and its suffix gives the format.
    """
    file, notes = Path(path), Notes()
    name = name or file.name
    try:
        codec = codec_named(encoding) if encoding else None
        if encoding and not codec:
            raise UserError(f"there is no encoding named {encoding}")
        yield from _rows(file, Path(name).suffix.lower(), sheet, columns, codec, notes)
    except UserError as error:
        raise UserError(f"{name}: {error.message}", error.hint) from None
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None
    for text in notes:
        note(f"{name}: {text}")


def _rows(
    file: Path, suffix: str, sheet: str | None, columns: Sequence[str], codec: str | None, notes: Notes
) -> Iterator[Json]:
    _refuse_over(file, MOST_BYTES, "split it")
    with file.open("rb") as source:
        start = source.read(1024)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError("it is an .xls workbook, or has a password", "save it as .xlsx with no password")
    if start.startswith(b"PK\x03\x04"):
        from foldrun.tables.workbook import sheet_grid

        return _records(sheet_grid(file, sheet, notes), columns, notes)
    if start and (sheet or suffix == ".xlsx"):
        raise UserError("it is not an .xlsx workbook", "save it as one, or name it for what it is")
    text = TextFile(file, codec, notes)
    is_json = suffix == ".json" or _STARTS_AS_JSON.match(start.decode(text.codec, "ignore"))
    if not (is_json or suffix in (".jsonl", ".ndjson")):
        return _records(delimited_grid(text, len(columns), tabs=suffix == ".tsv"), columns, notes)
    if columns:
        raise UserError("it is JSON, whose rows name their own fields", "remove `columns:`")
    if suffix in (".jsonl", ".ndjson") and not start.lstrip().startswith(b"["):
        return json_lines(text)
    _refuse_over(file, MOST_JSON_BYTES, "save it as .jsonl, with a row on each line")
    return json_rows(text, notes)


def _refuse_over(file: Path, limit: int, hint: str) -> None:
    if (size := file.stat().st_size) > limit:
        raise UserError(f"it is {size / 1e6:,.1f} MB, and the limit is {limit / 1e6:g} MB", hint)


def _records(grid: Grid, columns: Sequence[str], notes: Notes) -> Iterator[dict[str, str]]:
    top = list(islice(grid.rows(), SAMPLE_ROWS))
    if not top:
        raise UserError("it is empty", "give it a header and rows; a header alone skips the step")
    skipped = _above_data(top, columns, notes) if columns else find_header(top, notes) + 1
    header = list(columns or map(_tidy, top[skipped - 1].cells))
    width, header_line = len(header), top[skipped - 1].line

    def below() -> Iterator[Row]:
        return islice(grid.rows(), skipped, None)

    unnamed = {column for column, name in enumerate(header) if not name.strip()}
    used = {at for row in below() for at in unnamed if row.at(at)} if unnamed else set()
    names = column_names(header, used)
    if hidden := [name for column, name in names.items() if column in grid.hidden_columns]:
        notes.add(f"read the hidden {'column' if len(hidden) == 1 else 'columns'} {', '.join(hidden)} too")
    for row in DataRows(below, header, notes):
        # A hidden row is an error: the filter may select the wanted rows or be left on by mistake, and a
        # wrong guess either way does harm.
        if row.line in grid.hidden:
            raise UserError(
                f"row {row.line} is hidden or filtered out, so it is unclear whether it is wanted",
                "show every row, or copy the rows that you want to a sheet of their own",
            )
        if len(row.cells) > width and row.extent > width:
            names_in = "`columns:` names" if columns else f"the header on {grid.unit} {header_line} has"
            hint = "name the extra column"
            if grid.delimiter:
                hint = f"put quotes around a value that holds {grid.delimiter!r}, or {hint}"
            raise UserError(f"{grid.unit} {row.line} has {row.extent} values, but {names_in} {width}", hint)
        cells = row.cells if len(row.cells) >= width else row.cells + [""] * (width - len(row.cells))
        is_plain = (text := "".join(cells)).isascii() and "\n" not in text
        tidy: Callable[[str], str] = str.strip if is_plain else _tidy  # the same result, sooner
        yield {name: tidy(cells[column]) for column, name in names.items()}


def _above_data(top: list[Row], columns: Sequence[str], notes: Notes) -> int:
    """How many rows to skip under `columns:`: none, unless the file has a header with just those names."""
    for at in (0, header_position(top)):
        if same_names(top[at], columns):
            for title in top[:at]:
                notes.add("left out {rows}, above the header", title)
            return at + 1
    if has_words_for_values(top[0], column_kinds(top[1:])):
        notes.add("kept {rows} as data; if it is a header, remove `columns:`", top[0])
    if (widest := max(len(row.cells) for row in top)) < len(columns):
        raise UserError(f"`columns:` names {len(columns)} columns, but it has {widest}")
    return 0


def _tidy(cell: str) -> str:
    """Joins each accent to its letter, and strips the cell unless it has several lines and so an indent."""
    cell = cell if "\n" in cell else cell.strip()
    return cell if cell.isascii() else _DECOMPOSED.sub(lambda found: normalize("NFC", found[0]), cell)
