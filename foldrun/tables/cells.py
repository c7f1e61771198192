"""A row of cells, what kind of value a cell holds, and the notes that name rows."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from textwrap import shorten

from msgspec import Struct

MOST_NAMED = 5  # the most rows or words that one note lists
_CURRENCY = r"(?:[$€£¥₹₩₽]|R\$|USD|EUR|GBP|CHF)"
_KINDS = re.compile(
    r"(?P<year>(?:19|20)\d\d)"
    r"|(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{2,4}(?:[T ][\d:.+Z-]+)?|\d\d?:\d\d(?::\d\d)?)"
    rf"|(?P<number>[-−+(]?{_CURRENCY}? ?[-−]?\.?\d[\d.,'’\s()-]{{0,30}}"
    rf"(?:[eE][-+]?\d+)?(?:%|{_CURRENCY})?\)?)"
    r"|(?P<email>[^\s@]+@[^\s@]+\.\w+)"
    r"|(?P<address>(?:https?://|www\.)\S+|[a-z\d-]+\.(?:com|org|net|io))"
    r"|(?P<truth>(?i:true|false))"
)
_NO_VALUE = re.compile(r"|[-–—?]+|n\.?/?a\.?|nan|null|none|unknown|tb[cd]|#.*", re.I)


class Row(Struct, frozen=True):
    line: int
    cells: list[str]
    after_gap: bool  # an empty row is above it

    @property
    def values(self) -> list[str]:
        return [value for cell in self.cells if (value := cell.strip())]

    @property
    def filled(self) -> int:
        return len(self.values)

    @property
    def extent(self) -> int:
        """The number of columns up to its last value."""
        return max(column for column, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def spaced(self) -> bool:
        """Whether a space follows each delimiter, as in a sentence."""
        return self.filled > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)

    def at(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""


class Grid(Struct, frozen=True):
    """The rows of a file or a sheet that are not empty, read anew each time."""

    rows: Callable[[], Iterator[Row]]
    unit: str = "line"  # the word for a row in messages: "line", or "row" for a sheet
    delimiter: str = ""
    hidden: Container[int] = ()  # the rows that a sheet does not show
    hidden_columns: Container[int] = ()  # counted from 0, as a row's cells are


def rows_of(lines: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    after_gap = False
    for line, cells in lines:
        if has_values := any(map(str.strip, cells)):
            yield Row(line, cells, after_gap)
        after_gap = not has_values


def kind_of(value: str) -> str | None:
    """The kind of value, such as "date", or None for words. Codes keep their letters: INV-007 gives INV-9."""
    if len(value) > 200:
        return None
    if found := _KINDS.fullmatch(value):
        return found.lastgroup
    return re.sub(r"\d+", "9", value) if re.fullmatch(r"[A-Za-z]+[-_]?\d{2,}", value) else None


def is_number(value: str) -> bool:
    return kind_of(value) in ("number", "year")


def column_kinds(rows: list[Row]) -> dict[int, str]:
    """The columns in which most values are of one kind, and not words."""
    kinds = {}
    for column in range(max((len(row.cells) for row in rows), default=0)):
        found = Counter(kind_of(row.at(column)) for row in rows if not _NO_VALUE.fullmatch(row.at(column)))
        if found["number"]:
            found["number"] += found.pop("year", 0)
        kind, count = found.most_common(1)[0] if found else (None, 0)
        if kind and 2 * count > found.total():
            kinds[column] = kind
    return kinds


def has_words_for_values(row: Row, kinds: dict[int, str]) -> bool:
    """Whether it has only words in the columns of numbers, dates and the like, as a header would."""
    values = [(row.at(at), kind) for at, kind in kinds.items() if not _NO_VALUE.fullmatch(row.at(at))]
    # A value with a column's pattern of letters and digits is data too: INV-7 is too short to count as a code
    # by itself, but counts as one in a column of values like INV-10.
    return bool(values) and not any(kind_of(v) or re.sub(r"\d+", "9", v) == kind for v, kind in values)


class Notes:
    """The rows that were left out or are in doubt, gathered by what is said of them."""

    def __init__(self) -> None:
        self.unit = "line"
        self._rows: dict[str, list[str]] = {}
        self._counts: Counter[str] = Counter()

    def add(self, sentence: str, row: Row | None = None) -> None:
        """The rows that share a sentence are listed in place of its `{rows}`."""
        named = self._rows.setdefault(sentence, [])
        self._counts[sentence] += 1
        if row and len(named) < MOST_NAMED:
            named.append(f"{self.unit} {row.line} ({excerpt(row)})")

    def __iter__(self) -> Iterator[str]:
        for sentence, named in self._rows.items():
            listed = ", ".join(named)
            if more := self._counts[sentence] - len(named):
                listed += f" and {more:,} more"
            yield sentence.replace("{rows}", listed)


def excerpt(row: Row) -> str:
    """The start of a row, for a message. It is cut between words, since half a secret would not be masked."""
    return shorten(", ".join(row.values), 60, placeholder="…", break_on_hyphens=False)
