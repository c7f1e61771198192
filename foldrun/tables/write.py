"""Writes rows to a file, one at a time, in the format that its suffix names."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from foldrun.diagnostics import UserError
from foldrun.messages import Json

_Rows = Iterator[Sequence[Json]]

# Text that a spreadsheet would run as a formula, and that is therefore saved with an apostrophe before it.
# Text that already starts with apostrophes gets one too, so that `unguarded` can always remove exactly one.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+@]|\s*-(?!\d+(?:[.,]\d+)*\Z))")
# In locales where Excel splits at semicolons, quotes protect only a line's first cell. Later in the line, a
# formula could start after any semicolon or line break, so those places get an apostrophe too. A "- " that
# starts a list item gets none, since such lists are common in models' replies.
_FORMULA_AHEAD = r"""(?=['"]*(?:[=+@]|-(?! )))"""
_INNER_FORMULA = re.compile(rf"[;\r\n]{_FORMULA_AHEAD}")
_INNER_GUARD = re.compile(rf"(?<=[;\r\n])'{_FORMULA_AHEAD}")
_EXCEL_ROWS = 1_048_576
_EXCEL_COLUMNS = 16_384
_EXCEL_CHARACTERS = 32_767
_EXCEL_INTEGERS = 10**15  # from here on, Excel turns the last digits to zeros
_OTHER_FORMAT = "save it as .csv or .jsonl, which have no such limit"


def write_table(file: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Json]]) -> None:
    writer = _WRITERS.get(file.suffix.lower())
    if writer is None:
        hint = f"end its name in one of {', '.join(SUFFIXES)}"
        raise UserError(f"cannot save a table as {file.name}", hint)
    writer(file, columns, ([row.get(column) for column in columns] for row in rows))


def _open(file: Path) -> TextIO:
    return file.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def cell_text(value: Json) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else _json(value)


def _guarded(value: Json) -> str:
    """A number such as -1e5 starts like a formula, so only text gets an apostrophe before it."""
    if ";" in (text := cell_text(value)) or "\n" in text or "\r" in text:  # far quicker than the pattern
        text = _INNER_FORMULA.sub(lambda found: f"{found[0]}'", text)
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(value) else text


def unguarded(cell: str) -> str:
    """Removes the apostrophes that `_guarded` added to keep a spreadsheet from running the cell."""
    if "'" not in cell:
        return cell
    cell = _INNER_GUARD.sub("", cell)
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def _write_csv(file: Path, columns: Sequence[str], rows: _Rows) -> None:
    # Without the byte order mark, Excel reads the file in the system's code page.
    with _open(file) as out:
        out.write("\ufeff")
        # A row with a semicolon or tab is quoted, or Excel could split there and run the rest as a formula.
        plain, quoted = csv.writer(out), csv.writer(out, quoting=csv.QUOTE_ALL)
        for row in chain([columns], rows):
            cells = list(map(_guarded, row))
            (quoted if any(";" in cell or "\t" in cell for cell in cells) else plain).writerow(cells)


def _write_jsonl(file: Path, columns: Sequence[str], rows: _Rows) -> None:
    with _open(file) as out:
        out.writelines(_json(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def _write_json(file: Path, columns: Sequence[str], rows: _Rows) -> None:
    with _open(file) as out:
        out.write("[")
        for at, row in enumerate(rows):
            out.write((",\n  " if at else "\n  ") + _json(dict(zip(columns, row, strict=True))))
        out.write("\n]\n")


def _write_markdown(file: Path, columns: Sequence[str], rows: _Rows) -> None:
    with _open(file) as out:
        for row in chain([columns, ["---"] * len(columns)], rows):
            cells = (re.sub(r"[\\|<]", r"\\\g<0>", cell_text(value)) for value in row)
            out.write(re.sub(r"\r\n?|\n", "<br>", f"| {' | '.join(cells)} |") + "\n")


def _write_xlsx(file: Path, columns: Sequence[str], rows: _Rows) -> None:
    from xlsxwriter import Workbook  # type: ignore[import-untyped]

    if len(columns) > _EXCEL_COLUMNS:
        raise UserError(f"a sheet holds {_EXCEL_COLUMNS:,} columns, not {len(columns):,}", _OTHER_FORMAT)
    with (
        TemporaryDirectory() as scratch,
        file.open("wb") as out,
        Workbook(out, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}) as book,
    ):
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        bold, digits = book.add_format({"bold": True}), book.add_format({"num_format": "0"})
        for at, row in enumerate(chain([columns], rows)):
            if at == _EXCEL_ROWS:
                raise UserError(f"a sheet holds {_EXCEL_ROWS - 1:,} rows under its header", _OTHER_FORMAT)
            for column, value in enumerate(row):
                if isinstance(value, bool):
                    sheet.write_boolean(at, column, value)
                elif isinstance(value, int) and abs(value) < _EXCEL_INTEGERS:
                    sheet.write_number(at, column, value, digits)
                elif isinstance(value, float) and abs(value) < 1e308:
                    sheet.write_number(at, column, value)
                elif text := _fitting(cell_text(value), at, columns[column]):
                    sheet.write_string(at, column, text, None if at else bold)


def _fitting(text: str, row: int, column: str) -> str:
    length = len(text.encode("utf-16-le", "surrogatepass")) // 2
    if length > _EXCEL_CHARACTERS:
        raise UserError(
            f"{column[:60]!r} in row {row + 1} has {length:,} characters, "
            f"and a cell of a sheet holds {_EXCEL_CHARACTERS:,}",
            _OTHER_FORMAT,
        )
    return text


_WRITERS: dict[str, Callable[[Path, Sequence[str], _Rows], None]] = {
    ".csv": _write_csv,
    ".xlsx": _write_xlsx,
    ".jsonl": _write_jsonl,
    ".json": _write_json,
    ".md": _write_markdown,
}
SUFFIXES = tuple(_WRITERS)
