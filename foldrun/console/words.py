"""Plain words for what the record spells in its own short way: steps' keys, statuses and advice."""

import re

from foldrun.journal.keys import Part, StepKey
from foldrun.runs.request import SERVER_ORIGIN

_STATUSES = {"parked": "waiting", "not-delivered": "not delivered"}
_KINDS = {"tool": "tool", "flow": "flow", "each": "pipeline"}
_PREFIXES = re.compile(r"^(?:(?:tool|flow|each):)+")
_OTHER = re.compile(r"([+>])([^+>]*)")
_KIND_IN_ERROR = re.compile(r"(^|step \d+ \(|\): (?=\S+ has spent ))(?:(?:tool|flow|each):)+(?=\w)")
_BUDGET_COMMAND = re.compile(r"(?:; to raise it)?: foldrun resume \w+ --budget (?:DOLLARS|[\d.]+)")


def error_in_words(error: str) -> str:
    """A stored error may end in the command that mends it, for which the page has a button.

    It also names a step by its key, such as `tool:post`, which the page calls "post".
    """
    error = _KIND_IN_ERROR.sub(r"\1", error)
    return _BUDGET_COMMAND.sub("", error).replace("`foldrun rerun` lists", "a rerun lists")


def starter_in_words(origin: str) -> str:
    name = origin.removeprefix(SERVER_ORIGIN)
    return "another flow" if name == "after" else name


def status_in_words(status: str) -> str:
    return _STATUSES.get(status, status)


def step_in_words(key: str) -> str:
    """`flow:review/tool:post@2` is "review / post, round 2"."""
    return " / ".join(map(_part_in_words, StepKey(key).parts))


def kind_of_step(key: str) -> str:
    """Empty for an agent's step."""
    part = StepKey(key).last
    prefix, colon, _ = part.step.partition(":")
    return _KINDS.get(prefix, "") if colon and not part.others else ""


def _part_in_words(part: Part) -> str:
    name, facts = _name(part.step), list[str]()
    for mark, other in _OTHER.findall(part.others):
        facts.insert(0, f"taking over from {name}" if mark == "+" else f"picked by {name}")
        name = _name(other)
    if part.round > 1:
        facts.append(f"round {part.round}")
    if part.level:
        facts.append(f"fold level {part.level}")
    if part.item:
        facts.append(f"{'share' if part.level else 'item'} {part.item:,}")
    if part.attempt > 1:
        facts.append(f"attempt {part.attempt}")
    return ", ".join([name, *facts])


def _name(step_id: str) -> str:
    name, _, repeat = _PREFIXES.sub("", step_id).partition("~")
    return f"{name} ({repeat})" if repeat else name
