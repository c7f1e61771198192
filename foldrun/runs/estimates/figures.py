"""The sums that an estimate carries, and the statistics that take them from some items to all."""

from collections.abc import Iterable, Sequence
from math import inf, sqrt
from statistics import StatisticsError, correlation, fmean, linear_regression, stdev

from msgspec import Struct
from msgspec.structs import astuple

GUESS = 0.25  # how far off, as a share, a cost may be that was worked out from bytes and not measured


class Figures(Struct, frozen=True):
    """Dollars are at list price."""

    cost: float = 0
    margin: float = 0  # the cost is likely within this much either way; infinite if that is not known
    upside: float = 0  # and this much more, if a list that was taken to stay as it is grows with the items
    downside: float = 0  # or this much less, if one that was taken to grow does not
    unpriced: float = 0  # calls whose cost is not known
    calls: float = 0
    batchable: float = 0  # the part of the cost that a batch API could take
    batched: float = 0  # the part of that whose steps ask for it
    answered: float = 0  # the part of the cost that earlier runs have replies for
    reused: float = 0  # the part of that whose steps ask for them
    sent_to: float = 0  # items
    low_sent_to: float = 0
    high_sent_to: float = 0

    def times(self, factor: float) -> "Figures":
        return Figures(*(value * factor if factor else 0 for value in astuple(self)))


def added(figures: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*map(astuple, figures), strict=True)))


def margin_of_mean(values: Sequence[float], whole: float, *, are_among: bool) -> float:
    """Half of the 95% interval for the mean of `whole` items. `are_among` if these are some of those."""
    count = len(values)
    if not whole or (are_among and count >= whole):
        return 0
    if count < 2:
        return inf
    free = count - 1
    student = 1.96 + 2.37 / free + 3.2 / free**2 + 5.2 / free**4  # within 1% of Student's t
    return student * stdev(values) * sqrt(1 / count + (-1 if are_among else 1) / whole)


def sent_to_range(items: Sequence[Figures], whole: float, *, are_among: bool) -> tuple[float, float]:
    """Of `whole` items like these. What none of n items did, up to 3 in n of the others may still do."""
    counts, unseen = [item.sent_to for item in items], max(0, whole - len(items)) if are_among else whole
    margin = max(whole * margin_of_mean(counts, whole, are_among=are_among), 3 * unseen / len(items))
    low, high = fmean(i.low_sent_to for i in items), fmean(i.high_sent_to for i in items)
    return max(0, whole * low - margin), min(
        whole * high + margin, whole * max(1, *(i.high_sent_to for i in items))
    )


def slope_of(sizes: Sequence[int], costs: Sequence[float]) -> float | None:
    """Dollars for each byte of an item, if the items' sizes explain most of how their costs differ."""
    try:
        is_clear = len(sizes) >= 5 and correlation(sizes, costs) > 0.8
    except StatisticsError:  # one of them does not vary
        return None
    return linear_regression(sizes, costs).slope if is_clear else None


def relative_margin(values: Sequence[float], whole: float, *, are_among: bool) -> float:
    return margin_of_mean(values, whole, are_among=are_among) / mean if (mean := fmean(values)) else 0
