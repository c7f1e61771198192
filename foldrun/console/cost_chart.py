"""A flow's cost for each of the last days or weeks, as the bars of a chart."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from msgspec import Struct

from foldrun.journal.run_search import RunSearch, Totals

PERIODS = {"day": (1, 30), "week": (7, 26)}  # the days in one period, and how many periods are shown
LOWEST_BAR = 2  # percent of the chart's height, so that a small cost does not look like zero


class CostBar(Struct):
    first: date
    last: date
    totals: Totals
    height: float  # percent of the height of the most expensive period's bar


def cost_bars(search: RunSearch, period: str, zone: ZoneInfo, now: float) -> list[CostBar]:
    """Oldest first. A run's whole cost counts on the day that it started, and a week starts on Monday."""
    days, count = PERIODS[period]
    today = datetime.fromtimestamp(now, zone).date()
    latest = today - timedelta(days=today.weekday() % days)
    firsts = [latest - timedelta(days=days * back) for back in reversed(range(count))]
    totals = search.by_period([datetime.combine(day, time(), zone).timestamp() for day in firsts])
    dearest = max(each.cost_usd for each in totals)
    return [
        CostBar(
            first,
            first + timedelta(days=days - 1),
            each,
            round(max(100 * each.cost_usd / dearest, LOWEST_BAR), 1) if each.cost_usd else 0,
        )
        for first, each in zip(firsts, totals, strict=True)
    ]
