"""The cells of a CSV, a TSV or a markdown table, with the delimiter detected."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, pairwise

from foldrun.diagnostics import UserError
from foldrun.tables.cells import Grid, Row, rows_of
from foldrun.tables.header import SAMPLE_ROWS, header_position, usual_names
from foldrun.tables.text_file import LONGEST_ROW, TextFile
from foldrun.tables.write import unguarded

_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
_ONE_COLUMN = "\x1f"  # a control character as the delimiter, so that no line is split
_SEP_LINE = re.compile(r'"?sep=([^\n"])"?[,;\t]*\n', re.I)
_FENCE = re.compile(r"```\w*\s*")
_MARKDOWN_RULE = re.compile(r"(?=.*\|)\|? *:?-+:? *(?:\| *:?-+:? *)*\|?\s*")


def delimited_grid(text: TextFile, width: int = 0, tabs: bool = False) -> Grid:
    """`width` is the number of columns, if the step names them. With `tabs`, any tab is the delimiter."""
    top = list(islice(text.lines(), 20))
    if re.match(r"\s*<(?:!doctype|html|\?xml)", "".join(top), re.I):
        raise UserError("it is a web page or XML, not a table", "export or download it again, as CSV")
    if any("|" in above and _MARKDOWN_RULE.fullmatch(line) for above, line in pairwise(top)):
        return Grid(lambda: rows_of(_markdown(text)), delimiter="|")
    if declared := _SEP_LINE.match(top[0] if top else ""):
        delimiter = declared[1]
    elif tabs and any("\t" in line for line in top):
        delimiter = "\t"
    elif width == 1:
        delimiter = _ONE_COLUMN
    else:
        delimiter = _delimiter(text, width)
    sample = _sample(text, delimiter)
    spaced = bool(sample) and sample[0 if width else header_position(sample)].spaced
    return Grid(lambda: rows_of(_cells(text, delimiter, spaced)), delimiter=delimiter)


def _lines(text: TextFile) -> Iterator[str]:
    """The file's lines, without a `sep=` line or the code fence that a chat puts round a table.

    An empty line stands for the first of these, so that line numbers stay right.
    """
    lines = text.lines()
    first = next(lines, "")
    fenced = _FENCE.fullmatch(first)
    yield "\n" if fenced or _SEP_LINE.match(first) else first
    if not fenced:
        yield from lines
        return
    held: list[str] = []  # the latest line with text, which may be the closing fence, and the blanks after it
    for line in lines:
        if line.strip():
            yield from held
            held.clear()
        held.append(line)
    yield from held[1:] if held and _FENCE.fullmatch(held[0]) else held


def _cells(
    text: TextFile, delimiter: str, spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    reader = csv.reader(_lines(text), delimiter=delimiter, strict=strict, skipinitialspace=spaced)
    # `save:` writes a byte order mark, and puts an apostrophe before each cell that Excel would run as a
    # formula. In a file with that mark, the apostrophes are removed again.
    for_excel = text.codec == "utf-8-sig"
    line = 1
    try:
        for cells in reader:
            if for_excel:
                cells = [unguarded(cell) for cell in cells]
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "goes on after its closing quote" if "expected after" in str(error) else "is never closed"
        hint = 'put quotes around the whole value, and double each quote inside it: "a ""b"" c"'
        if strict:
            raise UserError(f"line {line}: a value that opens with a quote {cause}", hint) from None


def _sample(text: TextFile, delimiter: str) -> list[Row]:
    """The first rows. Bad quotes are read loosely here, and reported once the delimiter is known."""
    return list(islice(rows_of(_cells(text, delimiter, strict=False)), SAMPLE_ROWS))


def _delimiter(text: TextFile, width: int) -> str:
    """The delimiter that makes the most rows as wide as the header; in a tie, the one with more columns."""
    fits, tops = {}, {}
    for delimiter in _DELIMITERS:
        if not (rows := _sample(text, delimiter)):
            return delimiter
        at = 0 if width else header_position(rows)
        if delimiter == "|" and at and not usual_names(rows[at]):
            continue  # more likely one column of text such as "Home | Acme"
        if any(len(row.cells) > 1 for row in (rows if width else rows[at : at + 1])):
            wanted = width or len(rows[at].cells)
            fits[delimiter] = (sum(len(row.cells) == wanted for row in rows[at:]), wanted)
            tops[delimiter] = rows[: at + 1]
    if not fits:
        return _ONE_COLUMN
    best = max(fits, key=fits.__getitem__)
    rivals = [delimiter for delimiter in fits if delimiter != best and fits[delimiter] == fits[best]]
    if rivals and best != "\t":
        raise UserError(
            f"its columns could be split at {_DELIMITERS[best]} or at {_DELIMITERS[rivals[0]]}",
            f"add a first line that says which, such as sep={best}",
        )
    # The lines "company" and "Acme, Inc" could be one column, or a title above a header of two.
    *titles, header = tops[best]
    if titles and header.spaced and not header.after_gap:
        raise UserError(
            f"the header could be line {titles[0].line} or line {header.line}",
            f"if line {titles[0].line} is a title, delete it; "
            f"if it is the header, put quotes around values with {best!r}",
        )
    return best


def _markdown(text: TextFile) -> Iterator[tuple[int, list[str]]]:
    ruled = False
    for number, line in enumerate(_lines(text), 1):
        if not ruled and _MARKDOWN_RULE.fullmatch(line):
            ruled = True
            continue
        cells = re.findall(r"((?:\\.?|[^\\|])*+)(?:\||$)", line.strip().removeprefix("|"))[:-1]
        yield number, [re.sub(r"\\([\\|<])|<br ?/?>", lambda m: m[1] or "\n", cell.strip()) for cell in cells]
