"""Adds up what a step's model calls used, cost and saved."""

from foldrun.journal.events import Answered, Lost
from foldrun.journal.records import Tokens
from foldrun.journal.stored import StepRow


def clear_totals(row: StepRow) -> None:
    row.record.tokens = Tokens()
    row.record.cost_usd = row.record.batch_saved_usd = row.state.worth = row.state.cache_saved = 0.0


def add_call(row: StepRow, call: Answered | Lost) -> None:
    record, state = row.record, row.state
    if usage := call.usage if isinstance(call, Lost) else call.reply.usage:
        record.tokens.input += usage.input
        record.tokens.output += usage.output
        record.tokens.cached += usage.cache_read
    if record.cost_usd is not None:
        record.cost_usd = None if call.cost is None else round(record.cost_usd + call.cost, 10)
    if isinstance(call, Lost):
        return
    if call.reused and state.worth is not None:
        state.worth = None if call.reused.cost is None else state.worth + call.reused.cost
    if call.cost:
        state.cache_saved += call.cache_saved
        record.batch_saved_usd = round(record.batch_saved_usd + call.batch_saved, 10)
