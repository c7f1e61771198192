"""Compares a JSON value with the label that a case expects, as people and spreadsheets write it."""

import json
import re
import unicodedata

from foldrun.messages import Json
from foldrun.workspace.names import BOOLEANS, fold

MISSING = object()
_SPREADSHEET_DIGITS = 15
# The whole part of a number, in groups of three or not. A leading zero makes it a code, such as 007.
_WHOLE = r"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{} '’][0-9]{{3}})+)?"
_BY_DECIMAL_MARK = {
    ".": re.compile(rf"[-+]?{_WHOLE.format(',')}(?:\.[0-9]+)?"),
    ",": re.compile(rf"[-+]?{_WHOLE.format('.')}(?:,[0-9]+)?"),
}


def parsed(text: str) -> Json:
    """The JSON value, or MISSING."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return MISSING


def field_of(value: Json, name: str) -> Json:
    """The value at a path such as `to.0.name`, or MISSING. A key may itself hold a dot."""
    if (whole := _member(value, name)) is not MISSING:
        return whole
    for part in name.split("."):
        value = _member(value, part)
    return value


def _member(value: Json, name: str) -> Json:
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    # A column headed `Field Due Date` means due_date, unless two keys could be meant.
    alike = [key for key in value if fold(key) == fold(name)]
    return value[alike[0]] if len(alike) == 1 else MISSING


def matches(value: Json, label: str) -> bool:
    if isinstance(value, str):
        # Text read from a table has composed accents (NFC) and a model's reply may not, so both are
        # normalised.
        return unicodedata.normalize("NFC", value.strip()) == unicodedata.normalize("NFC", label.strip())
    return any(_same(value, reading) for reading in readings(label))


def lists_all(value: Json, label: str) -> bool:
    """Whether the value is a list, and the label names each of its members once, in any order."""
    if not isinstance(value, list) or isinstance(parsed(label), list):
        return False
    names = label.split(";" if ";" in label else ",")
    if len(names) != len(value):
        return False
    for member in value:
        if (name := next((name for name in names if matches(member, name)), None)) is None:
            return False
        names.remove(name)
    return True


def readings(label: str) -> list[Json]:
    """What the label could mean for a value that is not text. `1,200` and `50%` each have two meanings."""
    if (value := parsed(label)) is not MISSING:
        return [value]
    word = unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-").strip().lower()
    if word == "null":
        return [None]
    if word in BOOLEANS:
        return [BOOLEANS[word]]
    if word.endswith("%"):
        return list(dict.fromkeys(each for number in _numbers(word[:-1]) for each in (number / 100, number)))
    return list(_numbers("".join(char for char in word if unicodedata.category(char) != "Sc")))


def _numbers(text: str) -> list[float]:
    found = []
    for mark, pattern in _BY_DECIMAL_MARK.items():
        if pattern.fullmatch(text.strip()):
            whole, _, fraction = text.partition(mark)
            if digits := re.sub("[^0-9]", "", whole) + fraction.strip():
                sign = -1 if "-" in whole else 1
                found.append(sign * float(f"{digits}e-{len(fraction.strip())}"))
    return list(dict.fromkeys(found))


def meaning(label: str) -> str:
    """The same for each spelling of one value, since a spreadsheet saves `true` as `TRUE` and 5.0 as 5."""
    values = readings(label)
    if len(values) != 1:
        return label
    is_whole = isinstance(values[0], float) and values[0].is_integer()
    return ascii(int(values[0]) if is_whole else values[0]) + " as JSON"


def _same(left: Json, right: Json) -> bool:
    """Like ==, but true is not 1, and fractions need agree only in the digits that a spreadsheet keeps."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_same, left, right))
    if isinstance(left, float) and isinstance(right, float):
        return f"{left + 0:.{_SPREADSHEET_DIGITS}g}" == f"{right + 0:.{_SPREADSHEET_DIGITS}g}"
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)
