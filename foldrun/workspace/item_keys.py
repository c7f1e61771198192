"""The `key:` of a fan-out: each item's value of it, and whether those tell the items apart."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.json import encode

from foldrun.diagnostics import UserError
from foldrun.messages import Json

if TYPE_CHECKING:
    from foldrun.workspace.plan import FanOut

NAMED = 5  # the most rows or items that one message lists


def check_keys(values: Sequence[Json], each: "FanOut") -> None:
    """Raises UserError unless `key:` tells every item from the others."""
    noun, name = "row" if each.over == "rows" else "item", ", ".join(each.key)
    numbers: defaultdict[object, list[int]] = defaultdict(list)
    for number, value in enumerate(values, 1):
        numbers[key_of(value, each.key)].append(number)
    counted = " (the first under the header is 1)" if noun == "row" else ""
    if lacking := numbers.pop(None, None):
        first = values[lacking[0] - 1]
        has = f"; it has {', '.join(first)}" if isinstance(first, dict) and not numbers else ""
        problem = f"`key: {name}` has no value in {_numbered(noun, lacking)}{counted}"
        raise UserError(problem, f"fill it in, or name another key. The first is {brief(first)}{has}")
    if repeated := [(key, found) for key, found in numbers.items() if len(found) > 1]:
        listed = "; ".join(f"{key} in {_numbered(noun, found)}" for key, found in repeated[:NAMED])
        more = f"; and {len(repeated) - NAMED:,} more" if len(repeated) > NAMED else ""
        hint = f"remove the repeats, or add a field to key: that tells those {noun}s apart"
        raise UserError(f"`key: {name}` repeats: {listed}{more}{counted}", hint)


def key_of(value: Json, key: Sequence[str]) -> str | None:
    fields = fields_of(value) if isinstance(value, dict) else {}
    found = [fields.get(name.casefold()) for name in key]
    texts = ["" if each is None else _text(each).strip().casefold() for each in found]
    return ", ".join(text if len(key) == 1 else repr(text) for text in texts) if all(texts) else None


def _numbered(noun: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - NAMED:,} more" if len(numbers) > NAMED else ""
    return f"{noun if len(numbers) == 1 else noun + 's'} {', '.join(map(str, numbers[:NAMED]))}{more}"


def brief(value: Json) -> str:
    text = " ".join(_text(value).split())
    return text if len(text) <= 200 else f"{text[:200]}…"


def fields_of(value: Json) -> Json:
    """An object's fields by their names in lower case, unless that would merge two of them."""
    if not isinstance(value, dict):
        return value
    lowered = {name.strip().casefold(): field for name, field in value.items()}
    return lowered if len(lowered) == len(value) else value


def _text(value: Json) -> str:
    return value if isinstance(value, str) else encode(value).decode()
