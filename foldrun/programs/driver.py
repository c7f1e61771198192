"""Runs a program's function against the journal."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from foldrun.check import checked_defaults
from foldrun.diagnostics import Diagnostic, Span
from foldrun.engine.job import Done, Frame
from foldrun.engine.run import Run
from foldrun.engine.steps.attempts import abandon
from foldrun.journal.database import JournalError
from foldrun.journal.store import Journal
from foldrun.journal.stored import RunSpec, encode
from foldrun.programs.calls import ProgramCalls
from foldrun.programs.context import Context
from foldrun.programs.definition import Program, load
from foldrun.programs.errors import own_traceback
from foldrun.programs.shapes import as_json
from foldrun.runs.execute import Driver, DriverResult
from foldrun.runs.request import RunRequest
from foldrun.workspace.plan import Flow, Plan

# The time allowed for the program's `finally` blocks. One that calls an agent would wait for ever.
CLEANUP_SECONDS = 2


class ProgramDriver(Driver):
    _program: Program[..., object]

    def plan(self, root: Path, request: RunRequest) -> tuple[Plan, list[Diagnostic]]:
        program = self._program = load(request.target)
        span = Span(str(program.file))
        flow = Flow(
            name=program.name, span=span, description=program.description, groups=(), inputs=program.inputs()
        )
        return checked_defaults(root, program.target, flow), []

    def plan_again(
        self, journal: Journal, run_id: str, spec: RunSpec, *, retry: bool
    ) -> tuple[Plan, list[str]]:
        plan, _ = self.plan(journal.root, RunRequest(target=spec.target))
        return plan, ["using today's program and agents"]

    async def drive(self, run: Run, frame: Frame) -> DriverResult:
        # A program's agents see only its prompts, not the run's task or inputs.
        calls = ProgramCalls(run, replace(frame, task=None, inputs={}))
        main = calls.main = asyncio.create_task(self._call(run, calls))
        parking = asyncio.create_task(calls.until_parked())
        try:
            await asyncio.wait([main, parking], return_when=asyncio.FIRST_COMPLETED)
            calls.ended = True
            outcome = main.result() if main.done() else DriverResult()
            if outcome.error:
                # Calls in flight are billed anyway, so wait until their replies are recorded for a resume to
                # use.
                await calls.until_idle()
            elif outcome.result:
                abandon(run, None, "was still at work when the program returned")
            return outcome
        finally:
            calls.ended = True
            tasks = [main, parking, *calls.tasks]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=CLEANUP_SECONDS)

    async def _call(self, run: Run, calls: ProgramCalls) -> DriverResult:
        try:
            arguments = self._program.arguments(run.spec.inputs, run.folder.path / "inputs")
            value = await self._program(Context(calls), **arguments)
            if value is None or isinstance(value, str):
                return DriverResult(result=Done(run.mask(value or "")))
            return DriverResult(result=Done(run.mask(encode(as_json(value)))))
        except JournalError:
            raise
        except (Exception, SystemExit) as error:
            return DriverResult(error=run.mask(own_traceback(error)))
