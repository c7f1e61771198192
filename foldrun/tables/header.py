"""Finding a table's header among its first rows, and naming its columns."""

import re
from collections import Counter
from collections.abc import Sequence

from foldrun.diagnostics import UserError
from foldrun.tables.cells import Notes, Row, column_kinds, excerpt, has_words_for_values, is_number, kind_of

SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 10
_NAME_THEM = "name the columns under the step, as in `columns: name, email`"
# Common column names. They identify a header row when the values under it are words too.
_USUAL_NAMES = re.compile(
    r"id|key|name|first|last|title|text|task|note|comment|description|summary|subject|body|message|question"
    r"|answer|topic|item|product|sku|code|type|category|status|label|tag|value|amount|price|cost|count|qty"
    r"|quantity|number|score|size|age|date|company|firm|customer|client|contact|lead|team|user|role|industry"
    r"|email|mail|phone|url|link|website|address|city|town|zip|country|region|file|path|input|prompt|query"
    r"|keyword|word|result|colou?r|firma|stadt|ort|betrag|datum|nom|ville|nombre|empresa|ciudad"
    r"|nome|naam|vorname|nachname|anrede|prénom|apellido|correo|cognome"
    r"|имя|название|город|姓名|名称|公司|名前|氏名|会社名|이름"
)
# What a server sends in place of a file, and a failed download saves under the file's name.
_SERVER_ERROR = re.compile(
    r"error(?::| \d).*|(?:.*\W)?(?:(?:access|permission) denied|forbidden|unauthori[sz]ed|not found"
    r"|bad (?:request|gateway)|too many requests|limit exceeded|(?:service|temporarily) unavailable"
    r"|server error|gateway time-?out|(?:session|token|link) (?:has )?expired)(?:[.,:!].*)?",
    re.I,
)


def find_header(rows: list[Row], notes: Notes) -> int:
    """The header's position among a table's first rows. Raises UserError if it is missing or ambiguous."""
    at = header_position(rows)
    if at + 1 < len(rows) and _is_above_header(rows[at], rows[at + 1], rows[at + 2 :]):
        at += 1
    header, below = rows[at], rows[at + 1 :]
    may_be_prose = len(header.cells) == 1 or not (below or usual_names(header))
    if may_be_prose and _SERVER_ERROR.fullmatch(header.values[0][:200]):
        raise UserError(
            f"it seems to be an error message, not a table: {excerpt(header)}",
            f"export or download it again; if it is a table, {_NAME_THEM}",
        )
    if value := _value_in(header, below):
        raise UserError(
            f"it seems to have no header: {notes.unit} {header.line} holds the value {value!r}",
            f"add a header, or {_NAME_THEM}; if that row is the header, repeat its names there",
        )
    _refuse_ambiguous_header(header, below, notes.unit)
    for title in rows[:at]:
        notes.add("left out {rows}, above the header", title)
    if not _is_plainly_header(header, below):
        notes.add(f"took {{rows}} as the header; if it is data, {_NAME_THEM}", header)
    return at


def header_position(rows: list[Row]) -> int:
    """The first row that can be a header with only titles above it; else the top row."""
    for at, header in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        below = rows[at + 1 :]
        if header.extent < 2 or any(_is_title(header, row) for row in below[: _MOST_TITLE_ROWS - 1]):
            continue
        is_centred = header.filled == 1 and not header.at(0)
        if is_centred and below and below[0].filled > 1 and all_words(below[0]):
            continue  # a title over the middle of the table
        is_table = header.after_gap or 2 * sum(row.extent > 1 for row in below) > len(below)
        if not below and at == 1:
            is_table = header.after_gap or len(rows[0].cells) > 1
        has_names = any(re.search(r"[^\W\d]", cell) for cell in header.cells) or not header.at(0)
        return at if is_table and has_names else 0
    return 0


def all_words(row: Row) -> bool:
    return all(re.search(r"[^\W\d]", value) and not kind_of(value) for value in row.values)


def usual_names(row: Row) -> int:
    """How many of its cells are a usual name of a column, as "Email", "First Name" and "order_id" are."""

    def is_usual(word: str) -> bool:
        return bool(_USUAL_NAMES.fullmatch(word) or _USUAL_NAMES.fullmatch(word.removesuffix("s")))

    return sum(
        all(map(is_usual, value.casefold().rpartition("_")[2].split() or [""])) for value in row.values
    )


def _are_periods(row: Row) -> bool:
    """Whether its values are a run of years or dates, as over the columns of a report."""
    values = [value for value in row.values if kind_of(value)]
    if {kind_of(value) for value in values} == {"year"}:
        return len(values) > 1 and abs(int(values[-1]) - int(values[0])) == len(values) - 1
    return len(values) > 1 and all(kind_of(value) == "date" for value in values)


def _is_title(row: Row, below: Row) -> bool:
    """Whether a row of several values, such as "Exported:,2027-01-02", is a title to a row below it."""
    if not all_words(below):
        return False
    labelled = row.values[0].endswith(":") and not below.values[0].endswith(":")
    is_sentence = row.spaced and not below.spaced and below.filled > 1
    if below.extent > row.extent:
        dated = row.extent == 2 and re.match(r"\s*\d", row.cells[1]) is not None
        return labelled or is_sentence or dated or (below.after_gap and usual_names(below) > usual_names(row))
    return below.after_gap and below.extent == row.extent and (labelled or is_sentence)


def _is_above_header(first: Row, second: Row, rest: list[Row]) -> bool:
    """Whether `first` is a title, such as "Report,Q3", or has the names of groups of columns."""
    if not rest or not all_words(second) or len(set(second.values)) < max(second.filled, first.filled):
        return False
    names = usual_names(second)
    is_header_itself = usual_names(first) and first.filled == second.filled and all_words(first)
    if is_header_itself or names <= usual_names(first):
        return False
    return (
        has_words_for_values(second, column_kinds(rest))
        or names == second.filled > 1
        or (second.filled > first.filled and 2 * names > second.filled)
    )


def _value_in(header: Row, below: list[Row]) -> str | None:
    """A cell of the supposed header that looks like data, such as a number above numbers, or None."""
    kinds = column_kinds(below)
    if not header.at(0) and header.values == [str(number) for number in range(header.filled)]:
        return None  # 0, 1, 2 are names here: pandas writes them for unnamed columns
    is_named = usual_names(header) or not header.at(0)
    for column, value in enumerate(map(str.strip, header.cells)):
        kind, under = kind_of(value), kinds.get(column)
        if kind == "year" and (_are_periods(header) or (under != "year" and is_named)):
            continue
        alike = kind == under or (is_number(value) and under in ("number", "year"))
        if kind and (alike or kind == "email" or not (below or usual_names(header) or _are_periods(header))):
            return value
    return None


def _refuse_ambiguous_header(header: Row, below: list[Row], unit: str) -> None:
    if not below:
        return
    first = below[0]
    if len(header.cells) == 1 and len(below) > 1:
        is_ambiguous = first.after_gap and not any(row.after_gap for row in below[1:])
        fix = "delete the gap under it"
    else:
        # Merged cells above the real header leave several columns without a name.
        names_more = first.filled >= header.filled + 2 and first.extent <= len(header.cells)
        is_ambiguous = names_more and all_words(first)
        fix = "name each of its columns"
    if is_ambiguous:
        raise UserError(
            f"the header could be {unit} {header.line} or {unit} {first.line}",
            f"if {unit} {header.line} ({excerpt(header)}) is a title, delete it; if it is the header, {fix}",
        )


def _is_plainly_header(header: Row, below: list[Row]) -> bool:
    if has_words_for_values(header, column_kinds(below)) or _are_periods(header):
        return True
    columns = [(header.at(at), [row.at(at) for row in below]) for at in range(len(header.cells))]
    if any(name and name in values for name, values in columns):
        return any(same_names(row, header.cells) for row in below)
    unlike_values = [
        name.islower() and (len(name) == 1 or not any(map(str.islower, values)))
        for name, values in columns
        if name
    ]
    # Data has words such as "Email" too, so one or two usual names among others count only in lower case.
    is_lower_case = any(unlike_values) and "".join(header.cells).islower()
    usual = usual_names(header)
    return all(unlike_values) or usual >= header.filled / (2 if is_lower_case or usual > 2 else 1)


def same_names(row: Row, names: Sequence[str]) -> bool:
    def folded(cells: Sequence[str]) -> list[str]:
        return [name for cell in cells if (name := cell.strip(" \t\ufeff").casefold())]

    return folded(row.cells) == folded(names)


def column_names(header: Sequence[str], used: set[int]) -> dict[int, str]:
    """A distinct name for each column, leaving out those with neither a name nor a value."""
    written = {name.strip() for name in header}
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    columns = {}
    for column, cell in enumerate(map(str.strip, header)):
        if not cell and column not in used:
            continue
        name = base = cell or f"column {column + 1}"
        while name in taken or (name != cell and name in written):
            repeats[base] += 1
            name = f"{base} {repeats[base] + 1}"
        taken.add(name)
        columns[column] = name
    return columns
