"""A run's events as a trace that people can read."""

from collections.abc import Iterator

from msgspec.json import decode

from foldrun.journal.records import LogEntry
from foldrun.journal.store import Journal
from foldrun.journal.stored import Answered, Decision, Event, Failure, Heard, Opening, Ran, Returned, Said

PLAIN_KINDS = ("note", "retry", "summary")


def trace(journal: Journal, run_id: str, step: str | None = None) -> Iterator[LogEntry]:
    """Every entry in the order it happened. `step` keeps those whose key holds that text."""
    run = journal.number(run_id)
    for event in journal.events(run):
        if step is None or step in event.step:
            for kind, text, detail in entries_of(journal, run, event):
                yield LogEntry(event.at, event.step, kind, text, detail)


def conversation(journal: Journal, run_id: str, key: str) -> Iterator[LogEntry]:
    """The entries of exactly that step."""
    run = journal.number(run_id)
    for event in journal.events_of_step(run, key):
        yield from (LogEntry(event.at, key, *entry) for entry in entries_of(journal, run, event))


def entries_of(journal: Journal, run: int, event: Event) -> Iterator[tuple[str, str, str]]:
    if event.kind in PLAIN_KINDS:
        yield event.kind, decode(event.data, type=str), ""
    elif event.kind == "failed":
        yield "failed", decode(event.data, type=Failure).reason, ""
    elif event.kind == "heard":
        yield "steering", decode(event.data, type=Heard).text, ""
    elif event.kind == "doing":
        tool, _, detail = decode(event.data, type=str).partition(" ")
        yield "call", detail, tool
    elif event.kind == "asked":
        yield "gate", decode(event.data, type=str), ""
    elif event.kind == "gate":
        decision = decode(event.data, type=Decision)
        yield "gate", decision.words, " by ".join(filter(None, [decision.verdict, decision.author]))
    elif event.kind == "system":
        opening = decode(journal.text(run, decode(event.data, type=str)), type=Opening)
        yield "system", opening.system, ", ".join(tool.name for tool in opening.tools)
    elif event.kind == "prompt":
        said = decode(event.data, type=Said)
        yield "prompt", f"{journal.text(run, said.shared)}\n\n{said.text}" if said.shared else said.text, ""
    elif event.kind == "reply":
        answered = decode(event.data, type=Answered)
        usage, message = answered.reply.usage, answered.reply.message
        tokens = f", {usage.input:,} in, {usage.output:,} out" if usage else ""
        yield "reply", message.text, answered.model + tokens
        yield from (("call", call.arguments, call.name) for call in message.calls)
    elif event.kind == "result":
        result = decode(event.data, type=Returned).result
        yield "result", result.text, "error" if result.is_error else ""
    elif event.kind in ("script", "check"):
        ran = decode(event.data, type=Ran)
        kind = "result" if event.kind == "script" else "check"
        yield kind, ran.reason or ran.output, "passed" if ran.passed else "failed"
