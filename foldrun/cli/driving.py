"""Watches a run from the terminal, and reports how it ended."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import click

from foldrun.cli.common import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_PARKED, print_json
from foldrun.cli.reading import open_journal
from foldrun.cli.view.summary import print_result, print_summary
from foldrun.cli.view.watch import watching
from foldrun.journal.progress import Progress, RunBegan, Watcher
from foldrun.runs.reading import record, summary

EXIT_CODES = {"completed": 0, "parked": EXIT_PARKED, "interrupted": EXIT_INTERRUPTED}
Action = Callable[[Watcher], Awaitable[str]]


def drive(action: Action, *, quiet: bool, as_json: bool) -> NoReturn:
    run_id = _watch(action, quiet)
    journal = open_journal()
    run = summary(journal, run_id)
    if as_json:
        print_json(record(journal, run_id))
    elif run.status == "completed" and run.result:
        print_result(run.result)
    if not quiet or run.status != "completed":
        print_summary(run)
    click.get_current_context().exit(EXIT_CODES.get(run.status, EXIT_FAILED))


def _watch(action: Action, quiet: bool) -> str:
    """Carry out the action, and return its run's id even if it is interrupted."""
    began: list[str] = []
    with watching(quiet=quiet) as view:

        def watch(progress: Progress) -> None:
            if isinstance(progress, RunBegan):
                began.append(progress.id)
            view(progress)

        try:
            return asyncio.run(_until_signalled(action, watch))
        except (KeyboardInterrupt, asyncio.CancelledError):
            if not began:
                raise KeyboardInterrupt from None
            return began[0]


async def _until_signalled(action: Action, watch: Watcher) -> str:
    """asyncio turns Ctrl-C into a cancellation; being terminated or hung up on is treated alike."""
    task = asyncio.current_task()
    assert task is not None
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # nohup means it
            with suppress(NotImplementedError):  # on Windows
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await action(watch)
