"""What the walker asks of whatever runs its steps."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from foldrun.engine.job import Failed, GateResult, Job
from foldrun.engine.markers import Presence
from foldrun.journal.events import Outcome, ResultRef
from foldrun.journal.records import RunStatus

Visit = list[tuple[Job, Outcome]]


class Host(Protocol):
    async def run(self, job: Job) -> Outcome:
        """Run a step, or a whole fan-out. Asked again after a resume, it gives what was recorded."""
        ...

    async def pass_gates(self, job: Job) -> GateResult: ...

    async def skip(self, job: Job, reason: str) -> None: ...

    def warn(self, text: str) -> None:
        """Say something in the live view and the closing summary."""
        ...

    def holds_back(self, job: Job) -> bool:
        """Whether the step must not run after a group that only failed."""
        ...

    async def find_markers(
        self, refs: Sequence[ResultRef], markers: Sequence[str]
    ) -> dict[str, Presence]: ...

    async def run_condition(self, job: Job, option: str) -> bool | Failed:
        """Whether the command of the step's `case:` or `when:` says yes."""
        ...

    async def run_always(self, jobs: Sequence[Job], status: RunStatus | None, error: str | None) -> Visit:
        """Run one group's `always:` steps. With no status, the flow was cancelled."""
        ...

    async def settle(self, job: Job, ref: ResultRef) -> None:
        """The flow goes on past this failure, so a resume must leave it as it is."""
        ...


async def run_together(host: Host, jobs: Sequence[Job]) -> Visit:
    if len(jobs) == 1:
        return [(jobs[0], await host.run(jobs[0]))]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(host.run(job)) for job in jobs]
    return [(job, task.result()) for job, task in zip(jobs, tasks, strict=True)]
