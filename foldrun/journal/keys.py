"""A step's key, which names it in the record and the journal. Only this file knows how a key is spelt.

writer                 the step          writer@2            its second round
analyst#7              its seventh item  writer+rescuer      the agent that took it over
boss>worker, >worker~2 a step it picked  flow:review/writer  a step of the flow that it called
flow:review^2/writer   the same, in the caller's second attempt
writer%2#3             the third share in the second level of its fold
"""

import re
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

_PART = re.compile(
    r"(?P<step>.*?)(?:@(?P<round>\d+))?(?:%(?P<level>\d+))?(?:#(?P<item>\d+))?"
    r"(?P<others>[+>].*?)?(?:\^(?P<attempt>\d+))?",
    re.S,
)
_ITEM = re.compile(r"#\d+")
_OUTERMOST_ITEM = re.compile(r"[^#]*#\d+(?=[/^+]|$)")


class Part(Struct, frozen=True):
    """One level of a key."""

    step: str  # the step's id in its flow
    round: int = 1
    item: int | None = None
    others: str = ""  # the key's `+rescuer` and `>worker` suffixes, as text
    attempt: int = 1
    level: int = 0  # the level in a fold, or 0 outside one

    @property
    def is_takeover(self) -> bool:
        return self.others.startswith("+")

    @property
    def is_pick(self) -> bool:
        return ">" in self.others

    @property
    def picked(self) -> str:
        """`boss>worker`, the same in every round and whoever took either of them over."""
        return f"{self.step}>{self.others.partition('>')[2].partition('+')[0]}"

    def __str__(self) -> str:
        round_ = f"@{self.round}" if self.round > 1 else ""
        item = (f"%{self.level}" if self.level else "") + (f"#{self.item}" if self.item else "")
        return f"{self.step}{round_}{item}{self.others}{f'^{self.attempt}' if self.attempt > 1 else ''}"


class StepKey(str):
    """A key is a string, so it sorts, hashes and is stored as text. The empty key is the run's top."""

    __slots__ = ()

    def inner(self, step: str) -> "StepKey":
        """A step of the flow that this key called."""
        return StepKey(f"{self}/{step}" if self else step)

    def in_round(self, number: int) -> "StepKey":
        return StepKey(f"{self}@{number}") if number > 1 else self

    def in_attempt(self, number: int) -> "StepKey":
        return StepKey(f"{self}^{number}") if number > 1 else self

    def in_level(self, number: int) -> "StepKey":
        return StepKey(f"{self}%{number}")

    def for_item(self, index: int) -> "StepKey":
        return StepKey(f"{self}#{index}")

    def taken_over_by(self, step: str) -> "StepKey":
        return StepKey(f"{self}+{step}")

    def picking(self, step: str, times: int = 1) -> "StepKey":
        return StepKey(f"{self}>{step}~{times}" if times > 1 else f"{self}>{step}")

    @property
    def parts(self) -> tuple[Part, ...]:
        """Outermost first."""
        return tuple(map(_parse, self.split("/"))) if self else ()

    @property
    def last(self) -> Part:
        return _parse(self.rpartition("/")[2])

    @property
    def caller(self) -> "StepKey":
        """The step that called this one's flow, or the empty key."""
        if "/" not in self:
            return StepKey()
        *outer, part = self.parts[:-1]
        return join(*outer, Part(part.step, part.round, part.item, part.others))

    @property
    def fan_out(self) -> "StepKey | None":
        """The outermost fan-out that this step is part of."""
        outer, mark, _ = self.partition("#")
        return StepKey(outer) if mark else None

    @property
    def caller_attempt(self) -> int:
        """Which of its caller's attempts it belongs to."""
        return StepKey(self.rpartition("/")[0]).last.attempt

    @property
    def item_of(self) -> "StepKey | None":
        """The fan-out that it is itself an item of. `boss#7>worker` is an item of `boss>worker`."""
        outer, slash, last = self.rpartition("/")
        return StepKey(outer + slash + StepKey(last).without_items) if "#" in last else None

    @property
    def taken_over(self) -> "StepKey | None":
        """The step that it took over, if it is itself a takeover."""
        step, mark, rest = self.rpartition("+")
        return StepKey(step) if mark and "/" not in rest and ">" not in rest else None

    @property
    def without_attempts(self) -> "StepKey":
        return join(*(replace(part, attempt=1) for part in self.parts))

    @property
    def without_rounds(self) -> "StepKey":
        """The same for every round and attempt of a step."""
        return join(*(Part(part.step, item=part.item, others=part.others) for part in self.parts))

    @property
    def without_items(self) -> "StepKey":
        """The same for every item of a step."""
        return StepKey(_ITEM.sub("", self))

    @property
    def declared(self) -> "StepKey":
        """The step as the flow files declare it: the same for its rounds, items, takeovers and picks."""
        return _declared(self.without_items)

    @property
    def inner_prefixes(self) -> tuple[str, ...]:
        """How the keys of the steps in its nested flow begin, in any attempt."""
        return f"{self}/", f"{self}^"

    @property
    def item_prefix(self) -> str:
        """How the keys of its items, and of all that is nested in them, begin."""
        return f"{self}#"

    def contains(self, other: str) -> bool:
        """Whether `other` is one of its items, or a step in its nested flow."""
        return other.startswith((*self.inner_prefixes, self.item_prefix))


def outermost_item(key: str) -> str | None:
    """The item that the step is, lies in or took over. A step that an item picked is no part of it."""
    found = _OUTERMOST_ITEM.match(key)
    return found[0] if found else None


def join(*parts: Part) -> StepKey:
    return StepKey("/".join(map(str, parts)))


@lru_cache(256)
def _declared(key: StepKey) -> StepKey:
    return join(*(Part(part.step) for part in key.parts))


@lru_cache(4096)
def _parse(text: str) -> Part:
    found = _PART.fullmatch(text)
    assert found  # every group but the first is optional, and that one takes anything
    step, round_, level, item, others, attempt = found.groups("")
    return Part(step, int(round_ or 1), int(item or 0) or None, others, int(attempt or 1), int(level or 0))
