"""The rows of a JSON or JSON Lines file. Their values keep their types."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.tables.cells import Notes
from foldrun.tables.text_file import TextFile

_SPACE = re.compile(r"[\s\ufeff]*")
_FENCED = re.compile(r"\s*```\w*(\n.*)```\s*", re.S)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def json_lines(text: TextFile) -> Iterator[Json]:
    is_empty = True
    for number, line in enumerate(text.lines(), 1):
        if line.startswith("```"):
            continue
        for value in _values(line.rstrip(), number):
            is_empty = False
            yield _row(value, f"line {number}")
    if is_empty:
        raise UserError("it is empty", "give it a JSON object on each line")


def json_rows(text: TextFile, notes: Notes) -> Iterator[Json]:
    """The rows of a file that holds an array, an object with one array, or objects one after another."""
    whole = text.whole()
    values = list(_values(fenced[1] if (fenced := _FENCED.fullmatch(whole)) else whole, 1))
    if not values:
        raise UserError("it is empty", "give it an array of objects")
    if len(values) == 1:
        values = values[0] if isinstance(values[0], list) else _only_array(values[0], notes)
    return (_row(value, f"row {number}") for number, value in enumerate(values, 1))


def _only_array(value: Json, notes: Notes) -> list[Json]:
    fields = value if isinstance(value, dict) else {}
    arrays = [name for name, field in fields.items() if isinstance(field, list)]
    if len(arrays) != 1:
        found = f"{len(arrays)} arrays ({', '.join(arrays)})" if arrays else "no array"
        raise UserError(f"it has {found}", "make it one array of objects, or an object with one such array")
    if others := [name for name in fields if name not in arrays]:
        notes.add(f"read the array {arrays[0]}, and left out {', '.join(others)} beside it")
    return list(fields[arrays[0]])


def _row(value: Json, place: str) -> Json:
    if value is None or isinstance(value, list):
        what = "null" if value is None else "an array"
        raise UserError(f"{place} is {what}", 'write each row as an object, such as {"name": "Acme"}')
    return value


def _values(text: str, first_line: int) -> Iterator[Json]:
    at = 0
    while (space := _SPACE.match(text, at)) and (start := space.end()) < len(text):
        try:
            value, at = _DECODER.raw_decode(text, start)
            if _SURROGATE.search(text, start, at):
                # Encoding raises ValueError for a lone surrogate, which could not be stored as UTF-8.
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            hint = "JSON takes double quotes, and no comments or trailing commas"
            raise UserError(f"{place} is not JSON: {error.msg}", hint) from None
        except (ValueError, RecursionError) as error:
            line = first_line + text.count("\n", 0, start)
            raise UserError(f"the JSON that starts on line {line} cannot be used: {error}") from None
        yield value


def _object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON can hold")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
