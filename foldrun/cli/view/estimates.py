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
    yield "whole run", f"{_cost_range(whole)}, in {plural(whole.calls, 'model call')}"
    for step in whole.steps:
        items = "" if step.items is None else f" for {plural(step.items, 'item')}, from {step.measured:,}"
        yield "", f"{one_line(step.step)}: {dollars(step.cost_usd)}{items}"
    if whole.seconds is not None:
        time, slowest = duration(whole.seconds), duration(whole.high_seconds or whole.seconds)
        slower = f", or {slowest} if the provider takes no more calls at once than the sample made"
        yield "time", f"about {time}" if slowest == time else f"about {time}{slower}"
    if saved := _savings(whole):
        yield "saving", saved
    if whole.sent_to is not None:
        yield "sends", f"to {_sent_to(whole)}"
    for note in whole.notes:
        yield "note", one_line(note, 1000)


def likely_lines(likely: "Likely", *, fans_out: bool) -> Iterator[str]:
    if likely.runs:
        yield f"Likely cost  {_cost_range(likely)}, from {plural(len(likely.runs), 'earlier run')}"
    else:
        hint = "; try `run --sample 20`" if fans_out else ""
        yield f"Likely cost  not known, with no earlier run to go by{hint}"
        price = "" if likely.prompts_usd is None else f", or {dollars(likely.prompts_usd)}"
        if likely.prompt_tokens:
            yield f"Prompts      about {plural(likely.prompt_tokens, 'token')}{price}, before any reply"
    if saved := _savings(likely):
        yield f"Saving       {saved}"
    if likely.sends:
        known = [] if likely.sent_to is None else [_sent_to(likely)]
        if likely.sent_to_at_most is not None:
            known.append(f"at most {plural(likely.sent_to_at_most, 'item')}")
        yield f"Sends        to {', and '.join(known) or 'an unknown number of items'}"


def _cost_range(estimate: Estimate) -> str:
    if estimate.cost_usd is None:
        return "cost unknown"
    return _about(dollars(estimate.cost_usd), dollars(estimate.low_usd), dollars(estimate.high_usd))


def _sent_to(estimate: Estimate) -> str:
    low, high = estimate.low_sent_to or 0, estimate.high_sent_to or 0
    return _about(plural(estimate.sent_to or 0, "item"), f"{low:,}", f"{high:,}")


def _about(likely: str, low: str, high: str) -> str:
    return f"about {likely}" if low == high else f"about {likely} ({low} to {high})"


def _savings(estimate: Estimate) -> str:
    reuse, batch = estimate.reuse_saves_usd, estimate.batch_saves_usd
    facts = [reuse and f"reuse would save {dollars(reuse)}", batch and f"a batch would save {dollars(batch)}"]
    if estimate.net_usd != estimate.cost_usd:
        facts.append(f"as the flow is set, it would cost about {dollars(estimate.net_usd)}")
    return "; ".join(fact for fact in facts if fact)
