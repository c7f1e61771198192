"""Telling a table's data from its units, totals, footers and repeated headers.

A row is left out only when its shape and its words both say so. Any row left out or in doubt is noted.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from math import isclose

from foldrun.diagnostics import UserError
from foldrun.tables.cells import Notes, Row, column_kinds, excerpt, has_words_for_values, is_number, kind_of
from foldrun.tables.header import SAMPLE_ROWS, all_words, same_names, usual_names

_MOST_FOOTER_ROWS = 10
_TOTAL = (
    r"(?:(?:grand|sub)[ -]?)?totals?|totaa?le?|total g[eé]n[eé]ral|sum|average|summe|zwischensumme"
    r"|gesamt(?:summe|ergebnis)?|suma|summa|soma|razem|celkem|toplam|итого|всего"
    r"|合计|总计|小计|合計|総計|小計|합계|총계|소계"
)
_IS_TOTAL = re.compile(rf"(?:{_TOTAL}) ?[:：]?", re.I)
_ONLY_A_TOTAL = re.compile(r"sub|grand|zwischen|小|소", re.I)  # labels that no firm or product has
_SAYS_TOTAL = re.compile(rf"(?:{_TOTAL})(?!\w).{{0,40}}|.{{0,40}} (?:sub)?total:?", re.I)
_FOOTER = re.compile(
    r"(?:(?:report )?(?:generated|exported|printed|created|downloaded)"
    r"(?: (?:on|at)\b.*\d| by\b| from\b|:| \d)"
    r"|(?:source|notes?):|page \d++(?! (?!of )[a-z])|\(?\d+ (?:rows?|records?)\b|end of (?:report|file|list)"
    r"|©|copyright )",
    re.I,
)
_UNIT = re.compile(
    r"[(\[].{1,20}[)\]]|[-–—]+|(?:in )?(?:[$€£¥%#]|°[CF]?|USD|EUR|GBP|CHF|[kmc]?[gm][²³]?|m?[sl]|h|min"
    r"|k?Wh?|pcs|units?|days|years|hours|people|count)(?:/\w+)?"
)
_IN_DOUBT = "kept {{rows}} as data, though it may be {}"
_ANOTHER_HEADER = _IN_DOUBT.format("the header of another table")


class DataRows:
    """The rows under a header. `rows` reads them anew each time."""

    def __init__(self, rows: Callable[[], Iterator[Row]], header: Sequence[str], notes: Notes) -> None:
        self._rows, self._header, self._notes = rows, header, notes
        self._sample = sample = list(islice(rows(), SAMPLE_ROWS))
        self._kinds = column_kinds(sample[1:] or sample)
        self._is_wide = 2 * sum(row.filled > 1 for row in sample) >= len(sample)
        self._has_gaps = sum(row.after_gap for row in sample[1:]) > 2
        self._first = next(at for at, name in enumerate(header) if name.strip())  # the first named column
        self._width = max(at for at, name in enumerate(header, 1) if name.strip())
        self._names = {name.strip().casefold() for name in header} - {""}
        self._spellings = self._names | {name for name in header if name.strip()}
        # A second table may outnumber the first, so the rows above the first gap have kinds of their own.
        top = sample[:1] + _up_to_gap(sample[1:])
        self._top_kinds = column_kinds(top) if len(top) < max(len(sample), 2) else self._kinds

    def __iter__(self) -> Iterator[Row]:
        held: deque[Row] = deque()  # the latest rows, which may turn out to be the footer
        for at, row in enumerate(self._rows()):
            may_be_header = (
                not self._spellings.isdisjoint(row.cells)
                or row.at(self._first).lstrip("\ufeff").casefold() in self._names
            )
            if may_be_header and self._repeats_header(row):
                self._notes.add("left out {rows}, where the header is repeated", row)
            elif row.cells[0].lstrip()[:3] in ("---", "===") and not "".join(row.cells).strip("-=+ "):
                self._notes.add("left out {rows}, as a ruled line", row)
            elif at > 0 or not self._is_units(row):
                held.append(row)
                if len(held) > _MOST_FOOTER_ROWS and self._is_data(earlier := held.popleft(), held):
                    yield earlier
        last = list(held)
        endings = []
        while len(last) > 1 and (ending := self._ending(last[-1], any(row.after_gap for row in last[1:]))):
            endings.append((ending, last.pop()))
        for at, row in enumerate(last):
            if self._is_data(row, last[at + 1 :], is_last=0 < at == len(last) - 1):
                yield row
        for ending, row in reversed(endings):
            self._notes.add(f"left out {{rows}}, as {ending}", row)

    def _repeats_header(self, row: Row) -> bool:
        """Raises UserError if the names are in another order, since the rows below would swap fields."""
        if row.at(self._first) and same_names(row, self._header):
            return True
        shared = len(self._names & {value.lstrip("\ufeff").casefold() for value in row.values})
        if shared == row.filled == len(self._names) > 1:
            raise UserError(
                f"{self._notes.unit} {row.line} ({excerpt(row)}) repeats the header in another order",
                "put the columns of both parts in one order, or give each part a file of its own",
            )
        if shared > 1 and 2 * shared >= row.filled:
            self._notes.add(_ANOTHER_HEADER, row)
        return False

    def _is_units(self, row: Row) -> bool:
        """Whether the first row holds the columns' units. If it only may, that is noted."""
        if len(self._sample) < 2:
            return False
        all_units = all(_UNIT.fullmatch(value) for value in row.values)
        unlike_data = has_words_for_values(row, self._kinds)
        unlabelled = self._kinds and not row.at(self._first) and self._sample[1].at(self._first)
        if all_units and (unlike_data or unlabelled):
            self._notes.add("left out {rows}, as the units of the columns", row)
            return True
        if unlike_data or usual_names(row) == row.filled:
            self._notes.add(_IN_DOUBT.format("units, or the real header under a title"), row)
        return False

    def _ending(self, row: Row, below_gap: bool) -> str | None:
        """What a row at the end of the table is, if it is not data."""
        first, *rest = row.values
        if _IS_TOTAL.fullmatch(first) and rest and all(map(is_number, rest)):
            return "a total" if _ONLY_A_TOTAL.match(first) or self._may_sum_up(row) else None
        is_text = not rest or row.spaced or (first.endswith(":") and len(rest) == 1)
        is_apart = below_gap and not self._has_gaps
        if is_text and _FOOTER.match(first) and (self._is_wide or is_apart):
            return "a footer"
        is_sentence = not rest and len(first.split()) > 3
        return "a footer" if is_apart and self._is_wide and is_sentence else None

    def _may_sum_up(self, total: Row) -> bool:
        """False if none of its numbers is the sum, the mean or the count of the numbers above it."""
        for column in (at for at in range(len(total.cells)) if is_number(total.at(at))):
            added, count = 0.0, 0
            for row in takewhile(lambda row: row.line < total.line, self._rows()):
                if is_number(row.at(column)) and not _SAYS_TOTAL.fullmatch(row.values[0]):
                    added, count = added + _amount(row.at(column)), count + 1
            stated = _amount(total.at(column))
            # The margin allows for values that were rounded after they were added up.
            if count in (0, stated) or any(isclose(stated, n, rel_tol=0.02) for n in (added, added / count)):
                return True
        return False

    def _is_data(self, row: Row, below: Sequence[Row], is_last: bool = False) -> bool:
        """False only for a subtotal. Any other row that looks unlike data is kept, and noted."""
        first = row.at(0) or row.values[0]
        if row.after_gap and self._may_start_table(row, _up_to_gap(below)):
            self._notes.add(_ANOTHER_HEADER, row)
        elif _SAYS_TOTAL.fullmatch(first) and (is_last or all(map(is_number, row.values[1:]))):
            if re.fullmatch(r"sub[ -]?total:?", first, re.I) and row.filled > 1:
                self._notes.add("left out {rows}, as a total", row)
                return False
            self._notes.add(_IN_DOUBT.format("a total"), row)
        elif (is_last or row.after_gap or not any(row.cells[1:])) and self._stands_out(row, is_last):
            self._notes.add(_IN_DOUBT.format("a heading or a footer"), row)
        elif is_last and self._adds_up(row):
            self._notes.add(_IN_DOUBT.format("a total"), row)
        elif row.after_gap and usual_names(row) == row.filled > 1:
            self._notes.add(_ANOTHER_HEADER, row)
        elif len(row.cells) < self._width:
            self._notes.add(self._why_short(row, below), row)
        elif "\n" in "".join(row.cells) and self._holds_rows(row):
            self._notes.add(_IN_DOUBT.format("several rows that a stray quote has joined"), row)
        return True

    def _may_start_table(self, row: Row, below: list[Row]) -> bool:
        """Whether a row under a gap may be a header. Raises UserError if the rows below show that it is."""
        if not below or row.filled < 2 or row.line == self._sample[0].line:
            return False
        if not all_words(row):
            return has_words_for_values(row, self._top_kinds)
        kinds = column_kinds(below)
        if has_words_for_values(row, kinds) and not kinds.items() <= self._top_kinds.items():
            raise UserError(
                f"another table seems to start on {self._notes.unit} {row.line} ({excerpt(row)})",
                "give each table a file or a sheet of its own; if that row is data, delete the gap above it",
            )
        return not self._has_gaps or has_words_for_values(row, self._top_kinds | kinds)

    def _why_short(self, row: Row, below: Sequence[Row]) -> str:
        """Some programs leave out a row's empty last cells, so a short row is kept."""
        if not below:
            return _IN_DOUBT.format("cut off: it has fewer values than the header")
        if len(row.cells) + len(below[0].cells) == self._width + 1 and len(below[0].cells) < self._width:
            return _IN_DOUBT.format("one row with the next, split by a line break that is not in quotes")
        return "found fewer values than columns on {rows}, and left the last columns empty"

    def _holds_rows(self, row: Row) -> bool:
        """Whether a value's inner lines are split as rows are. Prose has a space after a comma."""
        if not (joins := len(self._header) - 1):
            return False
        for lines in filter(None, (cell.splitlines()[1:] for cell in row.cells)):
            for delimiter in ",;\t|":
                counts = [len(re.findall(rf"[{delimiter}](?! )", line)) for line in lines]
                # The last of several lines is not compared, since the stray quote may close part of the way
                # along it.
                if all(count == joins for count in counts[:-1] or counts):
                    return True
        return False

    def _stands_out(self, row: Row, is_last: bool) -> bool:
        """Whether the row is shaped like a heading or a footer."""
        is_apart = row.after_gap and not self._has_gaps
        first = row.values[0]
        if row.filled == 1 and self._is_wide and not kind_of(first):
            return is_apart or is_last or len(row.cells) == 1 or len(self._header) > 2 or " " in first
        if is_last and (_FOOTER.match(first) or first.endswith(":") or (is_apart and not self._is_wide)):
            return True
        return (is_apart or (is_last and row.spaced)) and has_words_for_values(row, self._kinds)

    def _adds_up(self, last: Row) -> bool:
        """Whether a number in the last row is the sum of those above it, and that is unlikely by chance."""
        unlabelled = all(map(is_number, last.values)) and not last.at(0) and self._sample[0].at(0)
        if len(self._sample) < (3 if unlabelled else 4):
            return False
        for column in self._kinds:
            if (total := _amount(last.at(column))) > (0 if unlabelled else 9):
                above = 0.0
                for row in self._rows():
                    if row.line == last.line or above > 2 * total:
                        break
                    above += _amount(row.at(column))
                if abs(above - total) < 0.011:
                    return True
        return False


def _up_to_gap(rows: Sequence[Row]) -> list[Row]:
    return list(takewhile(lambda row: not row.after_gap, rows))


def _amount(value: str) -> float:
    """The cell's number, precise enough to spot a sum. A point or comma before three digits groups them."""
    with suppress(ValueError):
        if is_number(value):
            value = re.sub(r"^\(|−", "-", value)  # accounts put a negative amount in brackets
            return float(re.sub(r"[^\d.,-]|(?<!\b0)[.,](?=\d{3}(?!\d))", "", value).replace(",", "."))
    return 0
