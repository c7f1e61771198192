"""A run's progress on a terminal. Events only update a tracker; a thread draws it a few times a second."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from threading import Event, Lock, Thread

from rich.console import Console
from rich.live import Live
from rich.text import Text

from foldrun.cli.view import Screen, cells, one_line, spaced
from foldrun.cli.view.progress import DownloadProgress, FanOutProgress, ProgressTracker, RunningStep
from foldrun.journal.records import BatchChanged, Progress, Watcher
from foldrun.runs.formatting import duration, plural

_FRAMES_PER_SECOND = 8
_MAX_ROWS = 12
_MAX_NAME = 32


@contextmanager
def live_view(screen: Screen) -> Iterator[Watcher]:
    unprinted: list[str] = []
    tracker, lock, closed = ProgressTracker(screen, unprinted.append, narrate=False), Lock(), Event()
    console = Console(file=screen.stream, force_terminal=True, force_interactive=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def watch(event: Progress) -> None:
        with lock:
            tracker(event)

    def draw() -> None:
        with lock:
            picture, permanent = "\n".join(frame(tracker, *console.size)), "\n".join(unprinted)
            unprinted.clear()
        # The only escapes left in these lines are foldrun's own colours, and a Text is never read as markup.
        text = Text.from_ansi(screen.encodable(picture), no_wrap=True, overflow="crop")
        live.update(text.append("\n"), refresh=True)
        if permanent:
            console.print(Text.from_ansi(screen.encodable(permanent)), soft_wrap=True)

    def draw_until_closed() -> None:
        with suppress(OSError), live:  # the run goes on if its terminal is closed
            console.show_cursor()  # rich hides it, and it would stay hidden after Ctrl-Z or a kill
            while not closed.wait(1 / _FRAMES_PER_SECOND):
                draw()
            draw()

    thread = Thread(target=draw_until_closed, name="foldrun-view", daemon=True)
    thread.start()
    try:
        yield watch
    finally:
        with lock:
            tracker.close()
        closed.set()
        thread.join()


def frame(tracker: ProgressTracker, width: int, height: int) -> list[str]:
    """The lines that are redrawn: one for each download, batch, fan-out or step at work, then the totals."""
    screen, now = tracker.screen, tracker.clock()
    groups = (
        tracker.downloads.items(),
        tracker.batches.items(),
        tracker.fan_outs.items(),
        tracker.steps.items(),
    )
    shown: list[tuple[str, object]] = list(islice(chain(*groups), max(1, min(_MAX_ROWS, height - 4))))
    names = [one_line(key, min(_MAX_NAME, max(width // 3, 8))) for key, _ in shown]
    name_width = max(map(cells, names), default=0)
    spinner = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏" if screen.has_unicode else "|/-\\"
    mark = screen.tint(spinner[int(now * _FRAMES_PER_SECOND) % len(spinner)], "running")
    lines = []
    for name, (_, work) in zip(names, shown, strict=True):
        padding = " " * (name_width - cells(name))
        lines.append(
            f"{mark} {screen.bold(name)}{padding}  {_details(work, screen, now, width - name_width - 4)}"
        )
    if hidden := sum(map(len, groups)) - len(shown):
        lines.append(screen.dim(f"  and {hidden:,} more running"))
    done = f"{plural(tracker.steps_done, 'step')} done" if tracker.steps_done else ""
    totals = [f"total {duration(now - tracker.began_at)}", *tracker.spend.facts(), done]
    return [*lines, f"  {_fit(totals, screen, width - 2)}"]


def _details(work: object, screen: Screen, now: float, width: int) -> str:
    if isinstance(work, DownloadProgress):
        return f"{_bar(work.latest.done, work.latest.total, screen, min(24, width // 3))} {work.amount()}"
    if isinstance(work, BatchChanged):
        bar = _bar(work.done, work.total, screen, min(24, width // 6))
        facts = [f"{work.done:,}/{work.total:,}", duration(now - work.sent_at), "Ctrl-C leaves it to go on"]
        return f"{bar} {_fit(facts, screen, width - min(24, width // 6) - 1)}"
    if isinstance(work, FanOutProgress):
        bar_width = min(24, width // 6)
        head = f"{_bar(work.done, work.total, screen, bar_width)} {work.count()}"
        width -= bar_width + len(work.count()) + 3
        if failures := work.failures():
            head += f" {screen.tint(failures, 'failed')}"
            width -= len(failures) + 1
        pace = work.pace(now)[::-1] or [duration(now - work.began_at)]
        return f"{head}  {_fit(pace + work.spend.facts(), screen, width)}"
    assert isinstance(work, RunningStep)
    attempt = f"attempt {work.attempts}" if work.attempts > 1 else ""
    facts = [duration(now - work.began_at), attempt, one_line(work.model, 28), *work.spend.facts()]
    activity = one_line(work.activity, max(width // 3, 8))
    return spaced(_fit(facts, screen, width - cells(activity) - 2 if activity else width), activity)


def _bar(done: int, total: int, screen: Screen, width: int) -> str:
    full, empty = "━─" if screen.has_unicode else "#-"
    filled = width * done // total if total else 0
    return screen.tint(full * filled, "running") + screen.dim(empty * (width - filled))


def _fit(facts: list[str], screen: Screen, width: int) -> str:
    """Drop facts from the end until the rest fit, since a number that is cut short would mislead."""
    while facts and cells(screen.facts(facts)) > width:
        facts = facts[:-1]
    return screen.dim(screen.facts(facts))
