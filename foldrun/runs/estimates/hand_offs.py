"""How much a step would be handed in the whole run, and what that makes of a fold."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from foldrun.engine.steps.handoff import EARLIER_CHARACTERS, LONGEST_LABEL
from foldrun.journal.keys import StepKey
from foldrun.runs.estimates.measure import Listing, Node
from foldrun.workspace.plan import Fold, HandoffScope, Step, ToolStep

TAGS = 40  # the bytes of markup around each reply in a hand-off


class HandOffSize(Struct, frozen=True):
    """What a step hands on, in bytes: as seen in the run that was measured, and in the whole run."""

    step: str = ""  # its id; empty for several steps together
    seen_size: float = 0
    size: float = 0
    seen_replies: float = 0
    replies: float = 0
    growth: float = 1  # the number of items that it holds in the whole run, divided by the number seen
    doubt: float = 0  # the relative uncertainty of `size`
    # The uncertainty of `growth`: the true value lies between `growth * may_shrink` and `growth * may_grow`.
    may_grow: float = 1
    may_shrink: float = 1
    answered: float = 0  # the share of it that a run could take from earlier runs


History: TypeAlias = tuple[tuple[HandOffSize, ...], ...]  # by group, oldest first


def as_one_reply(step: str, outputs: Sequence[HandOffSize]) -> HandOffSize:
    return replace(_together(outputs), step=step, seen_replies=1, replies=1)


def latest_output(history: History, keys: Sequence[str]) -> HandOffSize | None:
    """What those steps handed on, in the latest group that has any of them."""
    steps = _ids(keys)
    found = ([output for output in group if output.step in steps] for group in reversed(history))
    return next((_together(outputs) for outputs in found if outputs), None)


def _ids(keys: Sequence[str]) -> set[str]:
    return {StepKey(key).last.step for key in keys}


def _together(outputs: Sequence[HandOffSize]) -> HandOffSize:
    seen = sum(output.seen_size for output in outputs)
    return HandOffSize(
        seen_size=seen,
        size=sum(output.size for output in outputs),
        seen_replies=sum(output.seen_replies for output in outputs),
        replies=sum(output.replies for output in outputs),
        growth=sum(output.growth * output.seen_size for output in outputs) / seen if seen else 1,
        doubt=max((output.doubt for output in outputs), default=0),
        may_grow=max((output.may_grow for output in outputs), default=1),
        may_shrink=min((output.may_shrink for output in outputs), default=1),
        answered=min((output.answered for output in outputs), default=0),
    )


def without(history: History, sources: Sequence[str]) -> History:
    """A fan-out's items are not handed the replies that they came from."""
    steps = _ids(sources)
    return tuple(tuple(output for output in group if output.step not in steps) for group in history)


def handed(history: History, context: HandoffScope) -> HandOffSize:
    """The previous group whole, and the earlier ones as `context:` has it."""
    previous = _together(history[-1] if history else ())
    # Earlier groups that are the same in the whole run add nothing to what was measured.
    if context == "previous" or all(out.size == out.seen_size for group in history[:-1] for out in group):
        return previous
    earlier = [_together(group) for group in reversed(history[:-1])]

    def fitting(sizes: list[float]) -> float:
        total = 0.0
        for size in sizes:
            if context != "all" and total + size > EARLIER_CHARACTERS:
                break
            total += size
        return total

    return HandOffSize(
        seen_size=previous.seen_size + fitting([group.seen_size for group in earlier]),
        size=previous.size + fitting([group.size for group in earlier]),
        growth=previous.growth,
        doubt=max(group.doubt for group in [previous, *earlier]),
        may_grow=previous.may_grow,
        may_shrink=previous.may_shrink,
    )


def reply_of(step: Step, node: Node, given: HandOffSize) -> HandOffSize:
    """A script is taken to pass on what it is handed, and a model to write as much however long that is."""
    same = HandOffSize(step.id, seen_size=node.reply, size=node.reply, seen_replies=1, replies=1)
    if step.each:
        return same
    if not isinstance(step, ToolStep) or not given.growth:
        return replace(same, may_grow=max(1, given.growth * given.may_grow))
    return replace(
        same,
        size=node.reply * given.growth,
        growth=given.growth,
        doubt=given.doubt if given.growth != 1 else 0,
        may_grow=max(given.may_grow, 1 / given.growth),
        may_shrink=min(given.may_shrink, 1 / given.growth),
    )


def label_size(listing: Listing, longer: float, *, is_row: bool) -> float:
    """What goes with each item's reply: a pipeline's row has the whole item, and a reply its start."""
    lengths = (max(0, len(value) + (0 if listing.files else longer)) for value in listing.values)
    return TAGS + fmean(lengths if is_row else (min(length, LONGEST_LABEL) for length in lengths))


class FoldWork(Struct):
    calls: int = 1
    material: float = 0  # the bytes that all its calls are given
    waves: int = 1  # how many sets of parallel calls run one after another


def fold_work(given: HandOffSize, fold: Fold, node: Node, width: int) -> tuple[FoldWork, FoldWork]:
    """As seen, and in the whole run. If one call took it all, a part is taken to be as long as that reply."""
    part = TAGS + fmean(node.part_replies or [node.reply])

    def work(replies: float, size: float) -> FoldWork:
        done, before = FoldWork(material=size), replies + size
        while True:
            shares = ceil(replies / fold.size if fold.size else size / (node.window or size or 1))
            # Stop when one call can take everything, or when another level would not reduce the number of
            # calls.
            if not 1 < shares < before:
                return done
            replies, size, before = shares, shares * part, shares
            done.calls += shares
            done.material += size
            done.waves += ceil(shares / width)

    return work(given.seen_replies, given.seen_size), work(given.replies, given.size)
