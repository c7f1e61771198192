"""An estimate in words: under a sample's summary, and in `foldrun plan`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from foldrun.cli.view import one_line
from foldrun.journal.records import Estimate
from foldrun.runs.formatting import dollars, duration, plural

if TYPE_CHECKING:
    from foldrun.runs.estimates.likely import Likely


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
        yield "sends", f"to {_sent_to(whole)}"
    for note in whole.notes:
        yield "note", one_line(note, 1000)


def likely_lines(likely: "Likely", *, fans_out: bool) -> Iterator[str]:
    if likely.runs:
        yield f"Likely cost  {cost_range(likely)}, from {plural(len(likely.runs), 'earlier run')}"
    else:
        yield f"Likely cost  not known, with no earlier run to go by{'; try `run --sample 20`' * fans_out}"
        price = "" if likely.prompts_usd is None else f", or {dollars(likely.prompts_usd)}"
        if likely.prompt_tokens:
            yield f"Prompts      about {plural(likely.prompt_tokens, 'token')}{price}, before any reply"
    if saved := savings(likely):
        yield f"Saving       {saved}"
    if likely.sends:
        known = [] if likely.sent_to is None else [_sent_to(likely)]
        if likely.sent_to_at_most is not None:
            known.append(f"at most {plural(likely.sent_to_at_most, 'item')}")
        yield f"Sends        to {', and '.join(known) or 'an unknown number of items'}"


def cost_range(estimate: Estimate) -> str:
    if estimate.cost_usd is None:
        return "cost unknown"
    low, high = dollars(estimate.low_usd), dollars(estimate.high_usd)
    return f"about {dollars(estimate.cost_usd)}" + f" ({low} to {high})" * (low != high)


def _sent_to(estimate: Estimate) -> str:
    low, high = estimate.low_sent_to or 0, estimate.high_sent_to or 0
    return f"about {plural(estimate.sent_to or 0, 'item')}" + f" ({low:,} to {high:,})" * (low != high)


def savings(estimate: Estimate) -> str:
    reuse, batch = estimate.reuse_saves_usd, estimate.batch_saves_usd
    facts = [reuse and f"reuse would save {dollars(reuse)}", batch and f"a batch would save {dollars(batch)}"]
    if estimate.net_usd != estimate.cost_usd:
        facts.append(f"as the flow is set, it would cost about {dollars(estimate.net_usd)}")
    return "; ".join(fact for fact in facts if fact)
