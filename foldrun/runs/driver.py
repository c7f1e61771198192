"""Drives one run, from its start or from where it was left, until it ends."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.json import decode

from foldrun.agent.context import Run
from foldrun.agent.models import Models
from foldrun.check import checked_plan
from foldrun.diagnostics import UserError
from foldrun.flow.walker import walk
from foldrun.journal.effects import RunLog
from foldrun.journal.ownership import owning
from foldrun.journal.progress import Download, Notice, RunBegan, Watcher
from foldrun.journal.records import RunStatus
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, RunSpec, Slot, encode
from foldrun.messages import Json
from foldrun.providers.registry import Providers
from foldrun.runs import survey
from foldrun.runs.host import LocalHost
from foldrun.runs.snapshot import reload_plan
from foldrun.steps.job import Frame
from foldrun.steps.results import result_of
from foldrun.system.run_folder import RunFolder
from foldrun.system.secrets import Secrets
from foldrun.workspace.inputs import bind_inputs
from foldrun.workspace.plan import Plan
from foldrun.workspace.survey import models_used


class Order(Struct, frozen=True, kw_only=True):
    """What someone asks to have run."""

    target: str
    task: str | None = None
    inputs: Mapping[str, Json] = {}
    typed: bool = False  # the inputs are JSON values already, not text from a command line
    provider: str | None = None
    test: bool = False


async def start(root: Path, order: Order, watch: Watcher) -> str:
    """Check the order, run it, and return the run's id. Whatever is refused leaves no run behind."""
    plan, _ = checked_plan(root, order.target, provider=order.provider)
    survey.refuse_unsupported(plan, order.test)
    inputs = bind_inputs(plan.flow.inputs, order.inputs, typed=order.typed)
    files = {n: Path(v) for n, v in inputs.items() if v and plan.flow.inputs.get(n, {}).get("type") == "file"}
    spec = RunSpec(
        target=plan.target,
        date=time.strftime("%Y-%m-%d"),
        task=order.task,
        inputs=inputs | {name: f"inputs/{name}" for name in files},
        provider=order.provider,
        test=order.test,
        outline=[Slot(step.id, step.name, step.group) for group in plan.flow.groups for step in group.steps],
    )
    drive = Drive(os.urandom(6).hex(), plan, spec, watch)
    spec.task = spec.task and drive.secrets.mask(spec.task)
    spec.inputs.update(decode(drive.secrets.mask(encode(spec.inputs))))
    with closing(Journal(root)) as journal, owning(journal.folder, drive.id):
        for name, file in files.items():
            drive.folder.add_input(name, file)
        journal.create(drive.id, plan.flow.name, spec, plan.sources)
        await drive.run(journal)
    return drive.id


async def resume(root: Path, name: str, watch: Watcher, *, provider: str | None = None) -> str:
    with closing(Journal(root)) as journal, owning(journal.folder, run_id := journal.find(name)):
        before = journal.summary(run_id)
        if before.status == "completed":
            watch(Notice(f"run {run_id} had already completed"))
            return run_id
        if before.status != "running" and not before.resumable:
            raise UserError(f"run {run_id} cannot be resumed: {before.error}", "start a new run")
        spec = journal.spec(run_id)
        spec.provider = provider or spec.provider
        plan, said = reload_plan(journal, root, run_id, spec)
        drive = Drive(run_id, plan, spec, watch)
        journal.save_setup(run_id, spec, plan.sources)
        journal.take_over(run_id)
        await drive.run(journal, said, retries_failures=True)
    return run_id


class Drive:
    """Making one finds every missing key and model, so it comes before the journal is touched."""

    def __init__(self, run_id: str, plan: Plan, spec: RunSpec, watch: Watcher) -> None:
        self.id, self._plan, self._spec, self._watch = run_id, plan, spec, watch
        self.secrets = Secrets(plan.root)
        self.secrets.declare(survey.secrets_used(plan.flow))
        providers = Providers(
            self.secrets.get, self.secrets.withhold, lambda *state: watch(Download(*state)), plan.root
        )
        self._models = Models(providers, plan, spec.provider)
        labels = [self._models.resolve(choice).endpoint.label for choice in models_used(plan.flow)]
        self._provider = "; ".join(dict.fromkeys(labels))
        if missing := survey.missing_workdirs(plan):
            raise UserError(
                f"the workdir {missing[0]} is not a folder", "it is a path from the workspace's root"
            )
        if survey.needs_sandbox(plan.flow):
            from foldrun.system.sandbox import require_sandbox

            require_sandbox()
        self.folder = RunFolder(
            plan.root,
            run_id,
            library=plan.library,
            secrets=self.secrets,
            date=spec.date,
            inputs=spec.inputs,
            test=spec.test,
            confine_scripts=survey.scripts_are_confined(plan.flow),
        )

    async def run(
        self, journal: Journal, said: tuple[str, ...] = (), *, retries_failures: bool = False
    ) -> None:
        log = RunLog(journal, self.id)
        run = Run(self._plan, self._spec, log, self.folder, self._models, self._watch)
        run.retries_failures = retries_failures
        self._watch(RunBegan(self.id, self._plan.flow.name, self._provider, log.resumed))
        for text in said:
            self._watch(Notice(text))
        status: RunStatus = "interrupted"
        ending = Ending()
        try:
            status, ending = await _walk_to_the_end(run)
        except ExceptionGroup as group:
            raise _first_cause(group) from None
        finally:
            ending.notes = list(run.notes)
            try:
                log.end(status, ending)
            finally:
                await asyncio.gather(run.toolbox.aclose(), self._models.providers.aclose())


async def _walk_to_the_end(run: Run) -> tuple[RunStatus, Ending]:
    walked = await walk(run.plan.flow, LocalHost(run), Frame(), None)
    if walked.error:
        return "failed", Ending(error=walked.error)
    result = (await result_of(run.log, walked.result)).text
    try:
        delivery = run.folder.deliver()
    except (UserError, OSError) as error:
        return "failed", Ending(result=result, error=f"the outputs could not be copied: {error}")
    run.notes.update(dict.fromkeys(delivery.notes))
    if run.spec.test:
        run.notes[f"a test run: nothing was sent, and what it wrote is in {run.folder.path}"] = None
    return "completed", Ending(result=result, delivered=delivery.copied)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
