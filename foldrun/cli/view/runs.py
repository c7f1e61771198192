"""The summary after a run, the tables of `runs` and `status`, and the trace of `logs`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from shlex import quote

from foldrun.cli.view import Screen, hanging, harmless, one_line, spaced
from foldrun.cli.view.estimates import projection_details
from foldrun.journal.records import Decided, LogEntry, RunSummary, Waiting
from foldrun.runs.control import BulkDecision, Verb, covered_by_all, may_resend
from foldrun.runs.formatting import (
    Spend,
    cost_phrase,
    counts_phrase,
    dollars,
    local_time,
    pauses_phrase,
    plural,
    savings_phrase,
    short_count,
    token_phrase,
    took,
)
from foldrun.runs.read import FullRecord
from foldrun.runs.status import StatusNode, StatusTree

_LISTED = 10  # the most files, gates or failed items to list
_SAMPLE_GATES = 3  # shown when there are too many to list
_LABEL_WIDTH = 9
_NUMERIC = ("TIME", "TOKENS", "COST")
_WORTH_HIDING = 60  # fewer characters take less room than the line that says they are hidden
# By kind of gate: its noun, what it waits for, and the commands that decide it.
_GATES = {
    "approve": ("approval", "waits for approval", ["approve {}", "reject {}"]),
    "outward": (
        "possible resend",
        "wants to make an outward call",
        ["approve {}", "reject {}", "answer {} TEXT"],
    ),
    "ask": ("question", "has a question", ["answer {} TEXT"]),
    "event": ("event", "waits for an event", ["send {} TEXT"]),
    "wait": ("timed wait", "waits", []),
    "pause": ("pause", "waits to be resumed", []),
    "batch": ("batch job", "waits for a batch", []),
}
_TRACE_COLOURS = {
    **dict.fromkeys(("system", "prompt", "file", "input"), "blue"),
    **dict.fromkeys(("call", "result"), "magenta"),
    **dict.fromkeys(("retry", "gate", "steering"), "yellow"),
    "reply": "green",
    "failed": "red",
}


def print_summary(run: RunSummary) -> None:
    screen = Screen(err=True)
    screen.print("", _headline(run, screen), *_details(run, screen))


def print_notes(run: RunSummary) -> None:
    """For `--quiet`, which hides progress but must not hide that something was dropped or stood in for."""
    Screen(err=True).print(*(f"note: {one_line(note, 2000)}" for note in run.notes))


def print_result(text: str) -> None:
    screen = Screen(err=False)
    if not screen.is_terminal:
        # As bytes, so that neither the locale nor newline translation changes what a program reads.
        screen.stream.flush()
        screen.stream.buffer.writelines(
            [text.encode("utf-8", "replace"), b"" if text.endswith("\n") else b"\n"]
        )
        screen.stream.flush()
    elif text:
        screen.print(harmless(text).removesuffix("\n"))


def _headline(run: RunSummary, screen: Screen) -> str:
    name = one_line(run.flow) + (f" (a sample of {run.sample:,})" if run.sample else "")
    title = screen.tint(f"{name} {run.status}", run.status, bold=True)
    tokens = token_phrase(run.tokens) if run.tokens.input or run.tokens.output else ""
    facts = screen.facts([took(run), tokens, cost_phrase(run.cost_usd)])
    return f"{screen.mark(run.status)} {title}  {facts}"


def _details(run: RunSummary, screen: Screen) -> Iterator[str]:
    for label, value in _labelled_details(run):
        text = hanging(value, _LABEL_WIDTH + 3)
        is_command = value.startswith("foldrun ")
        yield f"  {screen.dim(label.ljust(_LABEL_WIDTH))} {screen.bold(text) if is_command else text}"


def _labelled_details(run: RunSummary) -> Iterator[tuple[str, str]]:
    if run.error:
        yield "cause", run.error
    if saved := savings_phrase(run.saved):
        yield "saved", saved
    for note in run.notes:
        yield "note", note
    if run.projection:
        yield from projection_details(run.projection)
    for message in run.steering:
        if message.outcome == "not-delivered":
            yield "note", f"{message.agent} never heard the steering from {message.author}"
        elif message.outcome == "held" and run.status in ("failed", "stopped"):
            yield "note", f"the steering from {message.author} to {message.agent} is held for a resume"
    if run.delivered:
        files = [one_line(path, 500) for path in run.delivered[:_LISTED]]
        if more := len(run.delivered) - len(files):
            files.append(f"and {plural(more, 'more file')}")
        yield "outputs", "\n".join(files)
    if run.status == "failed" and run.outputs and any(Path(run.outputs).glob("*")):
        yield "so far", one_line(f"what it wrote to outputs/ is in {run.outputs}", 1000)
    for gate in run.waiting[: _SAMPLE_GATES if len(run.waiting) > _LISTED else None]:
        yield from _gate_details(gate, run)
    if any(gate.kind == "batch" for gate in run.waiting):
        yield "then", f"foldrun resume {run.id} --wait"
    if len(run.waiting) > 1:
        yield from _all_gates_details(run)
    yield "trace", f"foldrun logs {run.id}"
    if run.resumable and not run.waiting and run.status not in ("completed", "running"):
        yield "go on", f"foldrun resume {run.id}"


def _gate_details(gate: Waiting, run: RunSummary) -> Iterator[tuple[str, str]]:
    _, waits_for, commands = _GATES[gate.kind]
    if gate.kind == "batch":
        yield "waiting", f"{gate.agent} {waits_for}: {gate.preview}"
        return
    until = f" until {local_time(gate.due_at, '%Y-%m-%d %H:%M:%S %Z')}" if gate.due_at else ""
    yield "waiting", f"{gate.agent} {waits_for}{until}"
    if gate.question:
        yield "question", gate.question
    if gate.preview:
        head, hidden = _head(gate.preview.strip(), lines=12, characters=2000)
        rest = f"\n[{plural(hidden, 'more character')}: foldrun status {run.id} --json]" if hidden else ""
        yield "preview", head + rest
    which = f" --gate {quote(gate.id)}" if len(run.waiting) > 1 else ""
    for command in commands:
        yield command.split()[0], f"foldrun {command.format(run.id)}{which}"
    if not commands:
        yield "then", f"foldrun resume {run.id}"


def _all_gates_details(run: RunSummary) -> Iterator[tuple[str, str]]:
    yield "in all", _kinds_phrase(run.waiting)
    if len(run.waiting) > _LISTED:
        yield "list", f"foldrun status {run.id} --json"
    if len(covered_by_all(run.waiting, "approve")) > 1:
        yield "at once", f"foldrun approve {run.id} --all\nfoldrun reject {run.id} --all"
        yield "", "--except GATE... leaves some waiting"


def _kinds_phrase(gates: Sequence[Waiting]) -> str:
    nouns = Counter(_GATES["outward" if may_resend(gate) else gate.kind][0] for gate in gates)
    return ", ".join(plural(count, noun) for noun, count in nouns.items())


def print_bulk_decision(verb: Verb, done: BulkDecision) -> None:
    expired = sum(decision.verdict == "expired" for decision in done.decisions)
    past, count = "approved" if verb == "approve" else "rejected", len(done.decisions) - expired
    resends = verb == "approve" and all(map(may_resend, done.gates))
    lines = [f"{past} {plural(count, 'possible resend' if resends else 'gate')}"]
    if expired:
        lines.append(f"{plural(expired, 'gate')} had already expired")
    if done.excepted:
        lines.append(f"left by --except: {plural(len(done.excepted), 'gate')}")
    if done.left:
        lines.append(f"left waiting: {_kinds_phrase(done.left)}")
    if any(map(may_resend, done.left)):
        lines.append("--all approves what may be sent twice only when nothing else waits")
    Screen(err=True).print(*lines)


def _head(text: str, *, lines: int, characters: int) -> tuple[str, int]:
    """The start of the text, and how many characters follow it."""
    head = "\n".join(text[:characters].split("\n")[:lines])
    return head, len(text) - len(head)


def print_runs(runs: Sequence[RunSummary]) -> None:
    screen = Screen(err=False)
    if not runs:
        screen.print("No runs yet. Start one with: foldrun run NAME")
        return
    rows = [list(map(screen.dim, ("RUN", "FLOW", "STATUS", "STARTED", *_NUMERIC)))]
    for run in runs:
        status, started = screen.tint(run.status, run.status), local_time(run.started_at)
        flow = one_line(run.flow, 40) + (" (sample)" if run.sample else "")
        rows.append([one_line(run.id), flow, status, started, took(run), *_spent(Spend.of(run))])
    screen.print(*screen.table(rows, len(_NUMERIC)))


def print_status(run: FullRecord) -> None:
    screen = Screen(err=False)
    paused = f"; not counting {pauses_phrase(run.pauses)}" if run.pauses else ""
    screen.print(
        _headline(run, screen), f"  run {one_line(run.id)}, started {local_time(run.started_at)}{paused}", ""
    )
    if run.steps:
        outline = list(StatusTree(run).outline())
        titles = list(map(screen.dim, ("GROUP", "STEP", "STATUS", "MODEL", *_NUMERIC)))
        header, *lines = screen.table(
            [titles, *(_step_row(*each, screen) for each in outline)], len(_NUMERIC)
        )
        screen.print(header)
        for line, (depth, node) in zip(lines, outline, strict=True):
            margin = " " * (len("GROUP  ") + 2 * depth + 2)
            screen.print(line, *(margin + screen.dim(one_line(text, 300)) for text in _remarks(node) if text))
        screen.print("")
    screen.print(*_decision_lines(run.decisions, screen), *_details(run, screen))


def _decision_lines(decisions: Sequence[Decided], screen: Screen) -> Iterator[str]:
    label = f"  {screen.dim('decided'.ljust(_LABEL_WIDTH))} "
    for each in sorted(decisions, key=lambda each: each.at or 0)[-_LISTED:]:
        who, when = each.author and f"by {each.author}", f"at {local_time(each.at)}" if each.at else ""
        said = " ".join(filter(None, [each.step, each.verdict, who, when]))
        yield label + one_line(f"{said}: {each.words}" if each.words else said, 300)
    if len(decisions) > _LISTED:
        yield f"{label}and {len(decisions) - _LISTED:,} earlier; --json lists them all"


def _step_row(depth: int, node: StatusNode, screen: Screen) -> list[str]:
    tone = "waiting" if node.tolerated else node.status
    name, status = "  " * depth + one_line(node.name, 60), screen.tint(node.label, tone)
    model = next((each.record.model for each in [node, *node.items] if each.record.model), "")
    return [str(node.record.group), name, status, one_line(model, 32), took(node), *_spent(node.spend)]


def _remarks(node: StatusNode) -> Iterator[str | None]:
    """The lines under a step's row."""
    step = node.record
    yield from (step.error, step.note)
    if node.tolerated:
        yield "the run went on"
    if step.attempts > 1:
        yield f"{step.attempts} attempts"
    if step.picks is not None:
        yield f"picked {', '.join(step.picks) or 'nobody'}"
    yield counts_phrase(node.counts)
    failed = [item.takeover or item for item in node.items if item.status == "failed"]
    yield from (f"{item.key}: {item.record.error}" for item in failed[:_LISTED])
    if len(failed) > _LISTED:
        yield f"and {len(failed) - _LISTED:,} more failures; --json lists them all"


def _spent(spend: Spend) -> list[str]:
    return [short_count(spend.input + spend.output), dollars(spend.cost)] if spend.facts() else ["", ""]


def print_entries(entries: Iterable[LogEntry], *, full: bool) -> None:
    """Print each entry as it is read, since a trace may be too long to hold in memory."""
    screen = Screen(err=False)
    for entry in entries:
        at, step = screen.dim(local_time(entry.at, "%H:%M:%S")), screen.bold(one_line(entry.step))
        kind = screen.paint(one_line(entry.kind), _TRACE_COLOURS.get(entry.kind, "cyan"))
        lines = [spaced(at, step, kind, screen.dim(one_line(entry.detail)))]
        head, hidden = _head(text := entry.text.rstrip(), lines=6, characters=480)
        if not full and hidden >= _WORTH_HIDING:
            more = screen.dim(f"[{plural(hidden, 'more character')}; --full shows them]")
            lines += [hanging(head.rstrip(), 4), more]
        elif text:
            lines.append(hanging(text, 4))
        screen.print("\n    ".join(lines))
