"""Drives a run in the foreground: shows its progress, asks about its gates, and reports how it ended."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

from foldrun.cli.common import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_PARKED, open_journal, print_json
from foldrun.cli.gate_prompt import GatePrompt
from foldrun.cli.view import Screen
from foldrun.cli.view.progress import ProgressTracker
from foldrun.cli.view.runs import print_notes, print_result, print_summary
from foldrun.drivers import run_service
from foldrun.journal.records import Progress, RunBegan, Watcher
from foldrun.journal.store import Journal
from foldrun.runs.read import record, summary
from foldrun.runs.service import RunService

EXIT_CODES = {"completed": 0, "running": 0, "parked": EXIT_PARKED, "interrupted": EXIT_INTERRUPTED}
Action = Callable[[RunService], Awaitable[str]]  # returns the run's id


def drive(
    root: Path, action: Action, quiet: bool, as_json: bool, held: Collection[str] = (), *, wait: bool = False
) -> NoReturn:
    """`held` has the ids of gates that the person has chosen to leave, so is not asked about."""
    run_id = watch(root, action, quiet)
    journal = open_journal()
    on_terminal = bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()
    prompt = GatePrompt(journal, run_id, held)
    while True:
        if on_terminal and prompt.ask():
            watch(journal.root, lambda service: service.carry_on(run_id), quiet)
            continue
        may_wait = (wait or on_terminal) and not prompt.was_interrupted
        if not (may_wait and _waited_for_batch(journal, run_id, quiet)):
            break
    run = summary(journal, run_id)
    if as_json:
        print_json(record(journal, run_id))
    elif run.status == "completed" and run.result:
        print_result(run.result)
    if not quiet or run.sample or run.status != "completed":
        print_summary(run)
    else:
        print_notes(run)
    sys.exit(EXIT_CODES.get(run.status, EXIT_FAILED))


def _waited_for_batch(journal: Journal, run_id: str, quiet: bool) -> bool:
    """False if the run waits for none, or after a Ctrl-C, which leaves it parked."""
    run = summary(journal, run_id)
    if run.status == "interrupted" or not any(entry.kind == "batch" for entry in run.waiting):
        return False
    try:
        watch(journal.root, lambda service: service.wait_for_batch(run_id), quiet)
    except KeyboardInterrupt:
        return False
    return True


def watch(root: Path, action: Action, quiet: bool) -> str:
    """Carry out the action, and return its run's id even if it is interrupted."""
    began: list[str] = []
    with watching(quiet=quiet) as view:

        def on_progress(progress: Progress) -> None:
            if isinstance(progress, RunBegan):
                began.append(progress.id)
            view(progress)

        try:
            with redirect_stdout(sys.stderr):  # stdout is for the result, whatever a program prints
                return asyncio.run(_until_signalled(action, run_service(root, on_progress)))
        except (KeyboardInterrupt, asyncio.CancelledError):
            if not began:
                raise KeyboardInterrupt from None
            return began[0]


async def _until_signalled(action: Action, service: RunService) -> str:
    """Make SIGTERM and SIGHUP cancel the action, as asyncio does for Ctrl-C."""
    task = asyncio.current_task()
    assert task is not None
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP on purpose
            with suppress(NotImplementedError):  # on Windows
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await action(service)


def watching(*, quiet: bool = False) -> AbstractContextManager[Watcher]:
    """Show progress on stderr: a live view on a terminal, plain lines anywhere else."""
    if quiet:
        return nullcontext(lambda event: None)
    screen = Screen(err=True)
    if screen.can_redraw:
        from foldrun.cli.view.live import live_view

        return live_view(screen)

    def print_line(line: str) -> None:
        with suppress(OSError):  # a reader that has left, such as `head`, must not end a paid run
            screen.print(line)

    return closing(ProgressTracker(screen, print_line, narrate=True))
