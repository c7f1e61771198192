"""The cells of a sheet of an .xlsx workbook, as text."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.parsers.expat import ExpatError, ParserCreate
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from foldrun.diagnostics import UserError
from foldrun.tables.cells import Grid, Notes, rows_of

MOST_UNPACKED = 250_000_000  # bytes
_LAST_COLUMN = 16_384
MOST_CELLS = 10_000_000  # in the rectangle that the values span, since calamine allocates all of it
_AS_CSV = "save the sheet as CSV"
_PERCENT_FORMATS = {"9": "0%", "10": "0.00%"}  # built in, so a workbook does not list them
_DAMAGED = (BadZipFile, CalamineError, ExpatError, ParseError, ZlibError, EOFError, LookupError, ValueError)


def sheet_grid(file: Path, wanted: str | None, notes: Notes) -> Grid:
    try:
        with ZipFile(file) as archive:
            if (size := sum(part.file_size for part in archive.infolist())) > MOST_UNPACKED:
                limit = f"the limit is {MOST_UNPACKED / 1e6:g} MB"
                raise UserError(f"it unpacks to {size / 1e6:,.0f} MB, and {limit}", _AS_CSV)
            name, scan = _chosen(archive, wanted, notes)
        if scan.rows * scan.columns > MOST_CELLS:
            raise UserError(
                f"its values span {scan.rows:,} rows and {scan.columns:,} columns, over {MOST_CELLS:,} cells",
                f"delete any stray cell far from the table, or {_AS_CSV}",
            )
        if scan.uncalculated:
            raise UserError(
                f"the formula in {scan.uncalculated} has no stored result",
                "open the workbook in a spreadsheet program and save it",
            )
        with file.open("rb") as source, CalamineWorkbook.from_filelike(source) as book:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except (*_DAMAGED, RuntimeError) as error:
        raise UserError(f"it is not a readable .xlsx workbook: {error}", "save it again as .xlsx") from None
    left = sheet.start[1] if sheet.start else 0
    columns = {column - left - 1 for column in scan.hidden_columns}
    grid = Grid(lambda: rows_of(_cells(sheet, scan)), "row", hidden=scan.hidden, hidden_columns=columns)
    notes.unit = grid.unit
    return grid


class _SheetScan:
    """What calamine does not tell of a sheet: its size before it is loaded, its formats, what is hidden."""

    def __init__(self, archive: ZipFile, part: str, formats: dict[str, str]) -> None:
        self.rows = self.columns = self._row = self._column = 0
        self.uncalculated = ""
        self.hidden: set[int] = set()
        self.hidden_columns: set[int] = set()  # counted from 1
        self.formats: dict[int, dict[int, str]] = {}  # number formats by column and row, counted from 1
        self._styles = formats
        self._cell: dict[str, str] = {}  # the attributes of the cell that is being read
        self._lacks_result = False  # the cell has a formula, and so far no result
        self._tag = ""
        parser = ParserCreate()
        parser.StartElementHandler, parser.CharacterDataHandler = self._start, self._text
        with archive.open(part) as source:
            parser.ParseFile(source)
        self._start("row", {})  # a cell is judged when the next element starts, so this judges the last one

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._tag = tag = tag.rpartition(":")[2]
        if self._lacks_result and tag in ("c", "row"):
            self.uncalculated = self.uncalculated or self._cell.get("r", f"row {self._row}")
        if tag == "c":
            self._cell, self._column = attributes, self._column + 1
            if place := attributes.get("r"):
                letters, self._column = place.rstrip("0123456789"), 0
                self._row = int(place[len(letters) :])
                for letter in letters.upper():
                    self._column = self._column * 26 + ord(letter) - 64
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
            if attributes.get("hidden") in ("1", "true"):
                self.hidden.add(self._row)
        elif tag in ("v", "is", "f"):
            self.rows, self.columns = max(self.rows, self._row), max(self.columns, self._column)
            # A formula that gives text may have an empty result, so it is not reported as uncalculated.
            is_text = self._cell.get("t") in ("str", "inlineStr")
            self._lacks_result = (self._lacks_result or tag == "f") and not is_text
            if code := self._styles.get(self._cell.get("s", "")):
                self.formats.setdefault(self._column, {})[self._row] = code
        elif tag == "col" and (attributes.get("hidden") in ("1", "true") or attributes.get("width") == "0"):
            first, last = max(int(attributes["min"]), 1), min(int(attributes["max"]), _LAST_COLUMN)
            self.hidden_columns.update(range(first, last + 1))
        elif tag == "extLst":
            # This section's formulas belong to validation rules. Treating them as text keeps them from being
            # reported as uncalculated.
            self._cell = {"t": "str"}

    def _text(self, _: str) -> None:
        self._lacks_result = self._lacks_result and self._tag != "v"


def _elements(archive: ZipFile, part: str, path: str) -> list[Element]:
    return fromstring(archive.read(part)).findall(path) if part in archive.namelist() else []


def _chosen(archive: ZipFile, wanted: str | None, notes: Notes) -> tuple[str, _SheetScan]:
    """The sheet of that name, or else the first one that is visible and has values."""
    links = {e.get("Id"): e.attrib["Target"] for e in _elements(archive, "xl/_rels/workbook.xml.rels", "*")}
    parts, visible = {}, []
    for sheet in _elements(archive, "xl/workbook.xml", "{*}sheets/*"):
        link = next((value for key, value in sheet.items() if key.endswith("}id")), "")
        name = sheet.attrib["name"]
        parts[name] = posixpath.normpath(posixpath.join("/xl", links[link]))[1:]
        if sheet.get("state", "visible") == "visible":
            visible.append(name)
    if not parts:
        raise UserError("it is not an .xlsx workbook", "save it as .xlsx or CSV")
    names = visible if wanted is None else [n for n in parts if n.strip().casefold() == wanted.casefold()]
    if not names:
        lacking = f"sheet named {wanted!r}" if wanted else "visible sheet"
        raise UserError(f"it has no {lacking}", f"its sheets are {', '.join(parts)}")
    formats = _formats(archive)
    for at, name in enumerate(names, 1):
        if (scan := _SheetScan(archive, parts[name], formats)).rows:
            if others := [other for other in names[at:] if _has_values(archive, parts[other])]:
                # A one-column sheet before a wider sheet may be the table or only a cover page, so the user
                # must choose.
                if scan.columns == 1 and _SheetScan(archive, parts[others[0]], {}).columns > 1:
                    hint = f"end the path in #{name} or #{others[0]}"
                    raise UserError(f"the table could be on the sheet {name} or {others[0]}", hint)
                notes.add(
                    f"read the sheet {name} and not {', '.join(others)}; to choose, end the path in #{name}"
                )
            return name, scan
    raise UserError("it is empty", "give it a header and rows")


def _has_values(archive: ZipFile, part: str) -> bool:
    with archive.open(part) as source:
        return re.search(rb"<(?:\w+:)?(?:v|is)>", source.read(1 << 20)) is not None


def _formats(archive: ZipFile) -> dict[str, str]:
    """By style, the number formats that change what a number says: percentages, and digits such as 00000."""
    listed = _elements(archive, "xl/styles.xml", "{*}numFmts/*")
    codes = _PERCENT_FORMATS | {each.get("numFmtId", ""): each.get("formatCode", "") for each in listed}
    formats = {}
    for style, each in enumerate(_elements(archive, "xl/styles.xml", "{*}cellXfs/*")):
        code = codes.get(each.get("numFmtId", ""), "").partition(";")[0]
        if "%" in re.sub(r'"[^"]*"|[\\_*].', "", code):
            formats[str(style)] = "%"
        elif re.fullmatch(r"0[0 -]*0", digits := re.sub(r'[\\"]', "", code)):
            formats[str(style)] = digits
    return formats


def _cells(sheet: CalamineSheet, scan: _SheetScan) -> Iterator[tuple[int, list[str]]]:
    if sheet.start is None:
        return
    left = sheet.start[1]
    # A cell that is merged downwards shows its value beside each of those rows.
    merged = {(top + 1, column - left): end + 1 for (top, column), (end, _) in sheet.merged_cell_ranges or ()}
    tops = {top for top, _ in merged}
    carried: dict[int, tuple[int, str]] = {}
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for line, values in enumerate(rows, 1):
        cells = [_shown(v, scan.formats.get(at, {}).get(line)) for at, v in enumerate(values, left + 1)]
        if any(cells):
            for column, (end, value) in carried.items():
                if line <= end:
                    cells[column] = value
        if line in tops:
            carried |= {at: (merged[line, at], cell) for at, cell in enumerate(cells) if (line, at) in merged}
        yield line, cells


def _shown(value: object, code: str | None) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, code)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value.value if isinstance(value, CellError) else str(value)


def _number(value: float, code: str | None) -> str:
    """The number as text, rounded to the fifteen digits that a sheet keeps, so that 0.1 + 0.2 is 0.3."""
    number = Decimal(int(value) if abs(value) < 2**53 and value == int(value) else f"{value:.15g}")
    if code == "%":
        return f"{(number * 100).normalize():f}%"
    text = f"{number:f}"
    if code and text.isdigit() and len(text) <= code.count("0"):
        digits = iter(text.zfill(code.count("0")))
        return re.sub("0", lambda _: next(digits), code)
    return text
