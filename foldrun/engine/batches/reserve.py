"""Cuts the queued calls to what their budgets cover.

A batch cannot be stopped when its replies prove dear, so each call sets aside the most that it can cost.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from foldrun.engine.batches.calls import Batches
from foldrun.engine.batches.spool import QueuedCall
from foldrun.engine.budget import TOLERANCE, Budget
from foldrun.journal.events import Unanswered
from foldrun.journal.keys import StepKey

# The most consecutive batches that calls are split into to fit a budget. Each batch may take a day.
MOST_IN_TURN = 3


def cut_to_budgets(batches: Batches) -> None:
    """The calls that are cut are queued again by the walk after the next batch."""
    queues = batches.spool.queues.values()
    by_budget: defaultdict[Budget, list[QueuedCall]] = defaultdict(list)
    for queued in (queued for queue in queues for queued in queue):
        for budget in queued.budgets:
            by_budget[budget].append(queued)
    cut: set[int] = set()
    for budget, calls in by_budget.items():
        spent = budget.spent_by_all()
        if _fits_in_turn(calls, budget.limit - spent):
            covered = _covered(calls, 0, budget.limit - spent - budget.held, may_exceed=not budget.held)
        else:
            covered = 0
            # If an open batch has reserved part of the budget, the calls wait: it may leave enough unspent.
            if not budget.held:
                _refuse(batches, budget, calls, spent)
        cut.update(map(id, calls[covered:]))
    if cut:
        for queue in queues:
            queue[:] = [queued for queued in queue if id(queued) not in cut]


def _covered(calls: Sequence[QueuedCall], start: int, room: float, *, may_exceed: bool = True) -> int:
    """Where a batch from `start` ends. As with direct calls, one call alone may take more than is left."""
    end = start
    least = start + 1 if may_exceed and room > TOLERANCE else start
    while end < len(calls) and (room := room - calls[end].call.worst) >= -TOLERANCE:
        end += 1
    return min(max(end, least), len(calls))


def _fits_in_turn(calls: Sequence[QueuedCall], room: float) -> bool:
    start = 0
    for _ in range(MOST_IN_TURN):
        end = _covered(calls, start, room)
        start, room = end, room - sum(queued.likely for queued in calls[start:end])
    return start == len(calls)


def _refuse(batches: Batches, budget: Budget, calls: Sequence[QueuedCall], spent: float) -> None:
    worst = sum(queued.call.worst for queued in calls)
    low, high = 0, math.ceil((spent + worst) * 100) + 1  # cents
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _fits_in_turn(calls, middle / 100 - spent) else (middle, high)
    reason = (
        f"{budget.owner} has a budget of ${budget.limit:g}, but a batch sets aside the most that its calls "
        f"can cost, which is ${worst:,.2f} for these {len(calls):,}. None was sent. It needs "
        f"${high / 100:.2f} to send them in {MOST_IN_TURN} batches or fewer: foldrun resume "
        f"{batches.run.log.id} --budget {high / 100:.2f}; or lower `max-output-tokens:` and rerun"
    )
    first_of_each_step = {StepKey(queued.call.step).without_items: queued for queued in reversed(calls)}
    for queued in first_of_each_step.values():
        batches.record_unanswered(queued.call, Unanswered("budget", reason, budget=budget.key))
    batches.walks_again = True
