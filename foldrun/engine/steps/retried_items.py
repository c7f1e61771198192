"""A retry takes the items that the run before it took, so that it pays for and sends to nothing new."""

import asyncio

from msgspec.structs import replace

from foldrun.engine.job import Job
from foldrun.engine.run import Run, environment_of
from foldrun.engine.steps.files import listed_file
from foldrun.journal.events import Items


def items_before(run: Run, job: Job) -> Items | None:
    """None unless this run is a retry, and the run that it retries listed this fan-out's items."""
    if not run.spec.is_retry:
        return None
    journal = run.log.journal
    return journal.last_event(journal.number(run.spec.ancestors[0]), job.key, Items)


async def with_files_of_today(run: Run, job: Job, items: Items) -> Items:
    """A file may have been mended since, under the same name."""
    policy = (await environment_of(run, job)).policy
    files = await asyncio.to_thread(list, (listed_file(file.path, policy) for file in items.files))
    return replace(items, files=files)
