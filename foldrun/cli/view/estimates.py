"""An estimate in words: under a sample's summary, and in `foldrun plan`."""

from collections.abc import Iterator

from foldrun.cli.view import one_line
from foldrun.journal.records import Estimate
from foldrun.runs.formatting import dollars, duration, plural


def projection_details(whole: Estimate) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""
    yield "whole run", f"{cost_range(whole)}, in {plural(whole.calls, 'model call')}"
    for step in whole.steps:
        items = "" if step.items is None else f" for {plural(step.items, 'item')}, from {step.measured:,}"
        yield "", f"{one_line(step.step)}: {dollars(step.cost_usd)}{items}"
    if whole.seconds is not None:
        time, slowest = duration(whole.seconds), duration(whole.high_seconds or whole.seconds)
        slower = f", or {slowest} if the provider takes no more calls at once than the sample made"
        yield "time", f"about {time}{slower * (slowest != time)}"
    if saved := savings(whole):
        yield "saving", saved
    if whole.sent_to is not None:
        yield "sends", f"to about {plural(whole.sent_to, 'item')}"
    for note in whole.notes:
        yield "note", one_line(note, 1000)


def cost_range(estimate: Estimate) -> str:
    if estimate.cost_usd is None:
        return "cost unknown"
    low, high = dollars(estimate.low_usd), dollars(estimate.high_usd)
    return f"about {dollars(estimate.cost_usd)}" + f" ({low} to {high})" * (low != high)


def savings(estimate: Estimate) -> str:
    reuse, batch = estimate.reuse_saves_usd, estimate.batch_saves_usd
    facts = [reuse and f"reuse would save {dollars(reuse)}", batch and f"a batch would save {dollars(batch)}"]
    if estimate.net_usd != estimate.cost_usd:
        facts.append(f"as the flow is set, it would cost about {dollars(estimate.net_usd)}")
    return "; ".join(fact for fact in facts if fact)
