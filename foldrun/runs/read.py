"""Reads a run from the journal: its summary, its full record, and its events as a trace for people."""

import re
import time
from collections.abc import Iterator
from types import MappingProxyType
from typing import Literal

from msgspec.structs import asdict, replace

from foldrun.journal import control, events
from foldrun.journal.batches import leftovers_note, waiting_batches
from foldrun.journal.control import is_driven
from foldrun.journal.decisions import decisions_of, stall_of
from foldrun.journal.events import Items, Outcome
from foldrun.journal.keys import StepKey
from foldrun.journal.records import LogEntry, RunRecord, RunSummary, Steering, StepRecord
from foldrun.journal.store import Journal
from foldrun.journal.stored import StepRow, StepState, decode
from foldrun.journal.tally import Tally
from foldrun.messages import TEXT, Usage

NOT_ENDED = ("running", "parked", "interrupted")
_OTHER_SPEAKERS = re.compile(r"(?:^|/)(?:(?P<judge>verify\d+)|(?P<consult>consult)|(?P<summariser>s[01]*))$")


class FullRecord(RunRecord, dict=True):
    """The record, and what came of its failures. The JSON leaves that out."""

    # These have no type annotations, since msgspec would then make them fields and put them in the JSON.
    verdicts = MappingProxyType[str, str]({})  # how each fan-out with a failed item ended
    gone_past = frozenset[str]()  # the failed steps that the run continued past
    weights = MappingProxyType[str, int]({})  # by key: how many similar steps were merged into this one


def summary(journal: Journal, run_id: str) -> RunSummary:
    return _with_live_state(journal, journal.summary(run_id))


def summaries(journal: Journal, limit: int | None = None) -> list[RunSummary]:
    return [_with_live_state(journal, run) for run in journal.summaries(limit)]


def record(journal: Journal, run_id: str, tally: Tally | None = None) -> FullRecord:
    """With a `tally`, items are merged: the counts, costs and times are right, but an item may be missing."""
    run = summary(journal, run_id)
    number = journal.number(run_id)
    is_over = run.status == "completed"
    rows, weights = tally.read(journal, is_over=is_over) if tally else (list(journal.steps(number)), {})
    if not (is_over or tally):
        rows = sorted([*rows, *_items_not_started(journal, number, rows)], key=lambda row: row.position)
    steps = [row.record for row in rows]
    if run.status != "running":
        for step in steps:
            if step.status == "running" or (step.status == "waiting" and not run.waiting):
                step.status, step.note = "pending", "it was under way when the run ended"
    full = FullRecord(**asdict(run), steps=[*steps, *_not_reached(journal, run, steps)])
    full.decisions, full.weights = decisions_of(journal, number), MappingProxyType(weights)
    with_failures = {row.fan_out for row in rows if row.fan_out and row.record.status == "failed"}
    outcomes = {key: journal.last_event(number, key, Outcome) for key in with_failures}
    full.verdicts = MappingProxyType({k: o.status for k, o in outcomes.items() if o and o.status != "parked"})
    if run.status != "completed":
        failed = {row.fan_out or row.record.key for row in rows if row.record.status == "failed"}
        full.gone_past = frozenset(key for key in failed if journal.last_event(number, key, events.Settled))
    return full


def _with_live_state(journal: Journal, run: RunSummary) -> RunSummary:
    # A killed process cannot record that it ended, but it does release the run's lock.
    if run.status == "running" and not is_driven(journal.folder, run.id):
        # The run may have ended normally between reading its status and testing its lock.
        run = journal.summary(run.id)
        if run.status == "running":
            run.status, run.resumable = "interrupted", True
    number, may_go_on = journal.number(run.id), run.status in NOT_ENDED
    if may_go_on:
        run.waiting = [*control.waiting_gates(journal.db, number), *waiting_batches(journal, number)]
    else:
        run.notes = [*run.notes, *leftovers_note(journal, run.id)]
    if run.status in ("parked", "interrupted"):
        run.error = stall_of(journal, run.id) or run.error
    run.steering = [
        _steering(entry, may_go_on=may_go_on or run.resumable)
        for entry in control.posted_messages(journal.db, number)
    ]
    return run


def _steering(posted: control.PostedMessage, *, may_go_on: bool) -> Steering:
    message = posted.message
    unheard: Literal["held", "not-delivered"] = "held" if may_go_on else "not-delivered"
    return Steering(
        id=message.id,
        agent=message.slot,
        author=message.author,
        at=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(message.at)),
        text=message.text,
        outcome=unheard if posted.audience is None else "heard",
    )


def _items_not_started(journal: Journal, run: int, rows: list[StepRow]) -> Iterator[StepRow]:
    started = {row.record.key for row in rows}
    for key, first in {row.fan_out: row for row in reversed(rows) if row.fan_out}.items():
        items, like = journal.last_event(run, key, Items), first.record
        blank = StepRecord(key="", agent=like.agent, group=like.group, round=like.round, status="pending")
        for index, item in enumerate(items.values if items else (), 1):
            if (item_key := StepKey(key).for_item(index)) not in started:
                position = f"{first.position.rpartition('.')[0]}.{index:07}"
                yield StepRow(replace(blank, key=str(item_key), item=item), StepState(), position, key)


def _not_reached(journal: Journal, run: RunSummary, steps: list[StepRecord]) -> list[StepRecord]:
    if run.status == "completed":
        return []
    keys = {StepKey(step.key).fan_out or StepKey(step.key) for step in steps}
    reached = {key.parts[0].step for key in keys}
    return [
        StepRecord(key=step.id, agent=step.agent, group=step.group, status="pending")
        for step in journal.spec(run.id).outline
        if step.id not in reached
    ]


def trace(journal: Journal, run_id: str, step: str | None = None) -> Iterator[LogEntry]:
    """Every entry in the order it happened. `step` keeps those whose key holds that text."""
    run = journal.number(run_id)
    for event in journal.events(run):
        if step is None or step in event.step:
            yield from (LogEntry(event.at, event.step, *entry) for entry in entries_of(journal, run, event))


def conversation(journal: Journal, run_id: str, key: str) -> Iterator[LogEntry]:
    """The entries of exactly that step."""
    run = journal.number(run_id)
    for event in journal.events_of_step(run, key):
        yield from (LogEntry(event.at, key, *entry) for entry in entries_of(journal, run, event))


def entries_of(journal: Journal, run: int, event: events.Event) -> Iterator[tuple[str, str, str]]:
    """Each entry's kind, text and detail."""
    match event.body:
        case events.Note(text) | events.Retry(text) | events.Summary(text) | events.Failure(text):
            yield event.kind, text, ""
        case events.Heard(text):
            yield "steering", text, ""
        case events.Doing(text):
            tool, _, detail = text.partition(" ")
            yield "call", detail, tool
        case events.Asked(text):
            yield "gate", text, ""
        case events.Decision(verdict, words, author):
            yield "gate", words, " by ".join(filter(None, [verdict, author]))
        case events.Opened(name):
            opening = decode(journal.text(run, name), events.Opening)
            yield "system", opening.system, ", ".join(tool.name for tool in opening.tools)
        case events.Origin(step):
            yield "continues", "", str(step)
        case events.Fed(shared, text, size):
            detail = f"the first part of {size:,} bytes" if size else ""
            yield "input", journal.text(run, shared) + text, detail
        case events.Attached(files):
            for file in files:
                # A replay stores no files.
                text = journal.file(file.digest, b"").decode() if file.media_type == TEXT else ""
                yield "file", text, f"{file.name}, {file.media_type}, {file.digest[:12]}"
        case events.Said(text, shared):
            yield "prompt", f"{journal.text(run, shared)}\n\n{text}" if shared else text, ""
        case events.Answered(reply, model) as answered:
            usage_note = ", reused" if answered.reused else _tokens(reply.usage)
            yield _speaker(event.key), reply.message.text, model + usage_note
            yield from (("call", call.arguments, call.name) for call in reply.message.calls)
        case events.Lost(usage):
            yield "note", f"a model call gave no reply, but counts as billed{_tokens(usage)}", ""
        case events.Unanswered(kind, words):
            yield "note", f"a call for a batch has no reply: {words or kind}", ""
        case events.Returned(result):
            yield "result", result.text, "error" if result.is_error else ""
        case events.Ran(passed, output, reason):
            yield "result", reason or output, "passed" if passed else "failed"
        case events.Checked(passed, output, reason):
            yield "check", reason or output, "passed" if passed else "failed"


def _speaker(effect: str) -> str:
    """A step also pays for replies that are not its agent's. The effect's key tells whose one is."""
    found = _OTHER_SPEAKERS.search(effect)
    return (found and found.lastgroup) or "reply"


def _tokens(usage: Usage | None) -> str:
    return f", {usage.input:,} in, {usage.output:,} out" if usage else ""
