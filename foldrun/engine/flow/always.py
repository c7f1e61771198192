"""Runs the steps with `always:`, once the flow has ended."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from foldrun.engine.flow.host import Host, Visit, run_together
from foldrun.engine.job import FlowEnding, Job
from foldrun.engine.run import Run
from foldrun.journal.records import RunStatus


async def run_always(
    run: Run, host: Host, jobs: Sequence[Job], status: RunStatus | None, error: str | None
) -> Visit:
    if run.skips_always:
        return []
    if status is None:
        status = run.cancelled_as if run.interrupted else "failed"
        error = None if run.interrupted else "the flow was cut short"
    frame = jobs[0].frame
    budgets = tuple(each for each in frame.budgets if not (each.is_spent or each.key in run.report.exhausted))
    ending = FlowEnding(status, error, f"{run.log.id} {run.endings} {status} {frame.key}")
    frame = replace(frame, budgets=budgets, ending=ending)
    # The files that `always:` steps write are tracked only outside a fan-out, since other items write to
    # outputs/ at the same time.
    before = None if frame.item else _outputs(run)
    # The steps run in a new task, because the current task may have been cancelled.
    task = asyncio.create_task(run_together(host, [replace(job, frame=frame) for job in jobs]))
    run.always_tasks.add(task)
    try:
        return await task
    finally:
        run.always_tasks.discard(task)
        if before is not None:
            run.always_outputs.update(
                file for file, state in _outputs(run).items() if before.get(file) != state
            )


def _outputs(run: Run) -> dict[Path, tuple[int, ...]]:
    states = ((file, file.lstat()) for file in run.folder.outputs.rglob("*") if not file.is_dir())
    return {file: (state.st_ino, state.st_size, state.st_mtime_ns) for file, state in states}
