"""How a run ended and what to do next; its result; errors."""

from collections.abc import Iterator
from shlex import quote

from foldrun.cli.view.screen import Screen
from foldrun.cli.view.text import hanging, harmless, one_line
from foldrun.diagnostics import UserError
from foldrun.journal.records import RunSummary, Waiting
from foldrun.runs.figures import cost_phrase, local_time, plural, token_phrase, took

_FILES_SHOWN = 10
_GATES_SHOWN = 10
_PREVIEW_LINES = 12
_LABEL_WIDTH = 9
_VALUE_COLUMN = _LABEL_WIDTH + 3
_WAITS_FOR = {
    "approve": "waits for approval",
    "ask": "has a question",
    "event": "waits for an event",
    "wait": "waits",
    "pause": "waits to be resumed",
    "outward": "wants to make an outward call",
}


def print_summary(run: RunSummary) -> None:
    screen = Screen(err=True)
    screen.print("", headline(run, screen), *details(run, screen))


def print_result(text: str) -> None:
    screen = Screen(err=False)
    if not screen.is_terminal:
        # As bytes, so that neither the locale nor newline translation changes what a program reads.
        screen.stream.flush()
        screen.stream.buffer.write(text.removesuffix("\n").encode("utf-8", "replace") + b"\n")
        screen.stream.flush()
    elif text:
        screen.print(harmless(text).removesuffix("\n"))


def print_error(error: UserError) -> None:
    screen = Screen(err=True)
    screen.print(f"{screen.tint('error:', 'error', bold=True)} {hanging(error.message, len('error: '))}")
    if error.hint:
        screen.print(f"{screen.tint('hint:', 'note', bold=True)} {hanging(error.hint, len('hint: '))}")


def headline(run: RunSummary, screen: Screen) -> str:
    title = screen.tint(f"{one_line(run.flow)} {run.status}", run.status, bold=True)
    tokens = token_phrase(run.tokens) if run.tokens.input or run.tokens.output else ""
    return (
        f"{screen.mark(run.status)} {title}  {screen.facts([took(run), tokens, cost_phrase(run.cost_usd)])}"
    )


def details(run: RunSummary, screen: Screen) -> Iterator[str]:
    for label, value in _labelled(run):
        text = hanging(value, _VALUE_COLUMN)
        painted = screen.paint(text, bold=value.startswith("foldrun "))
        yield f"  {screen.paint(label.ljust(_LABEL_WIDTH), dim=True)} {painted}"


def _labelled(run: RunSummary) -> Iterator[tuple[str, str]]:
    if run.error:
        yield "cause", run.error
    for note in run.notes:
        yield "note", note
    for message in run.steering:
        if message.outcome == "not-delivered":
            yield "note", f"{message.agent} never heard the steering from {message.author}"
    if run.delivered:
        files = [one_line(path, 500) for path in run.delivered[:_FILES_SHOWN]]
        if more := len(run.delivered) - len(files):
            files.append(f"and {plural(more, 'more file')}")
        yield "outputs", "\n".join(files)
    if (more := len(run.waiting) - _GATES_SHOWN) > 0:
        yield "waiting", f"{more:,} more than these: foldrun status {run.id} --json"
    for waiting in run.waiting[:_GATES_SHOWN]:
        gate = f" --gate {quote(waiting.id)}" if len(run.waiting) > 1 else ""
        yield from _waiting(waiting, run.id, gate)
    yield "trace", f"foldrun logs {run.id}"
    if run.resumable and not run.waiting and run.status not in ("completed", "running"):
        yield "go on", f"foldrun resume {run.id}"


def _waiting(waiting: Waiting, run_id: str, gate: str) -> Iterator[tuple[str, str]]:
    until = f" until {local_time(waiting.due_at, '%Y-%m-%d %H:%M:%S %Z')}" if waiting.due_at else ""
    yield "waiting", f"{waiting.agent} {_WAITS_FOR.get(waiting.kind, 'waits')}{until}"
    if waiting.question:
        yield "question", waiting.question
    if waiting.preview:
        yield "preview", _preview(waiting.preview, run_id)
    match waiting.kind:
        case "ask":
            yield "answer", f"foldrun answer {run_id} TEXT{gate}"
        case "event":
            yield "send", f"foldrun send {run_id} TEXT{gate}"
        case "wait" | "pause":
            yield "then", f"foldrun resume {run_id}"
        case _:
            yield "approve", f"foldrun approve {run_id}{gate}"
            yield "reject", f"foldrun reject {run_id}{gate}"
    if waiting.kind == "outward":
        yield "answer", f"foldrun answer {run_id} TEXT{gate}"


def _preview(text: str, run_id: str) -> str:
    whole = text.strip()
    head = "\n".join(whole[:2000].split("\n")[:_PREVIEW_LINES])
    if head == whole:
        return whole
    rest = plural(len(whole) - len(head), "more character")
    return f"{head}\n[{rest}: foldrun status {run_id} --json]"
