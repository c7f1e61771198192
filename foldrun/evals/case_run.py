"""One run of one case."""

import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from foldrun.check.rules.evals import inputs_of
from foldrun.diagnostics import Diagnostic, UserError
from foldrun.engine.job import Done, Frame
from foldrun.engine.models import Models
from foldrun.engine.run import Run
from foldrun.engine.steps.verify import EXPECT
from foldrun.evals import coverage, expectations
from foldrun.evals.given import GivenReplies
from foldrun.evals.results import Branch, CaseProblem, CaseResult, Setup, Status, total
from foldrun.journal.earlier_runs import EarlierRuns, Recorded
from foldrun.journal.events import Answered, B
from foldrun.journal.keys import StepKey
from foldrun.journal.records import RunRecord
from foldrun.journal.store import Journal
from foldrun.runs.execute import Driver, DriverResult
from foldrun.runs.read import record
from foldrun.runs.request import RunRequest
from foldrun.runs.service import RunService
from foldrun.workspace.parsing.assertions import RESULT_CHECKS
from foldrun.workspace.parsing.definitions import EvalCase
from foldrun.workspace.plan import Agent, BaseStep, Colleague, Flow, Fold, Group, ModelChoice, Plan


class Variant(Struct, frozen=True):
    """The flow as one side of a comparison runs it."""

    plan: Plan
    setup: Setup
    judge_profile: str | None  # the same for both sides, or they would be graded by different models


def with_model(part: Any, model: str) -> Any:
    """That part of a plan, with every agent on the model. Judges keep theirs, as the yardstick."""
    if isinstance(part, ModelChoice):
        return replace(part, model=model)
    if isinstance(part, tuple):
        return tuple(with_model(each, model) for each in part)
    if isinstance(part, Plan | Flow | Group | BaseStep | Fold | Agent | Colleague):
        fields = {name: with_model(value, model) for name, value in asdict(part).items() if name != "judge"}
        return replace(part, **fields)
    return part


class _EarlierSamples(EarlierRuns):
    """Unlike a rerun, an eval also reuses the replies of a step that failed.

    Asking again only where the model did badly would raise the pass rate with nothing changed.
    """

    def find(
        self, digest: str, shape: type[B], step: StepKey, item_id: str, *, any_item: bool = True
    ) -> Iterator[Recorded[B]]:
        for found in super().find(digest, shape, step, item_id, any_item=any_item):
            yield replace(found, completed=not self._lacks_verdict(found)) if shape is Answered else found

    def _lacks_verdict(self, found: Recorded[B]) -> bool:
        """A judge that gave none must be asked again, or the case would stay an error."""
        row = self.journal.step(found.run, found.step)
        if found.step == EXPECT:
            return row is None or row.record.status != "completed"
        return row is not None and expectations.NO_VERDICT in (row.record.error or "")


class _CaseDriver(Driver):
    """Walks a plan that is already made, so that all cases test the same files and none reads them again."""

    def __init__(self, variant: Variant, reuses: Sequence[str]) -> None:
        self._variant, self._reuses = variant, reuses
        self.result: Done | None = None
        self.seconds = 0.0  # of the flow, without the assertions

    def plan(self, root: Path, request: RunRequest) -> tuple[Plan, list[Diagnostic]]:
        return self._variant.plan, []

    async def drive(self, run: Run, frame: Frame) -> DriverResult:
        run.earlier.runs = _EarlierSamples(run.log.journal, run.log.number, self._reuses)
        began = time.monotonic()
        ended = await super().drive(run, frame)
        self.result, self.seconds = ended.result, round(time.monotonic() - began, 3)
        # Only the judges of `expect:` are still to be called.
        resources, profile = run.resources, self._variant.judge_profile
        if profile != run.spec.profile:
            resources.models = Models(resources.models.providers, run.plan, run.spec.provider, profile)
        return ended


async def run_case(
    journal: Journal, variant: Variant, case: EvalCase, run_id: str, reuses: Sequence[str]
) -> tuple[CaseResult, list[Branch]]:
    """Its result, and the branches that it took. It may take the replies of the runs in `reuses`."""
    plan, line = variant.plan, case.span.line
    given, driver = GivenReplies(case.given, plan.flow), _CaseDriver(variant, reuses)
    try:
        request = RunRequest(
            id=run_id,
            target=plan.target,
            task=case.task.text if case.task else None,
            inputs=inputs_of(case, plan.flow, plan.root),
            test=True,
            provider=variant.setup.provider,
            profile=variant.setup.profile,
            stand_in=given,
            checks=tuple(check.value for check in case.expect if check.key in RESULT_CHECKS),
        )
        _, verdicts = await RunService(plan.root, given.watch, lambda _: driver).start_with_checks(request)
    except UserError as error:
        problem = CaseProblem("a run", "; ".join(filter(None, (error.message, error.hint))), line, error=True)
        return CaseResult(name=case.name, line=line, status="error", problems=[problem]), []
    run = record(journal, run_id)
    taken = list(coverage.taken_branches(plan.flow, run.steps))
    ran = list(dict.fromkeys([*(name for name, _ in taken), *sorted(given.asked)]))
    problems = list(expectations.of_steps(case, plan.flow, run, ran))
    if run.status == "completed" and driver.result:
        problems += expectations.of_result(case, run.result or "", driver.result.data, verdicts)
    if problems and (why := expectations.outage(journal.failed_steps(journal.number(run_id)), plan.flow)):
        problems = [CaseProblem("a reply from the model", why, line, error=True)]
    if not problems:
        # Delete the test run's copy of the workspace. Each copy includes the table of cases, so keeping one
        # for every case would make disk use grow with the square of their number.
        shutil.rmtree(journal.folder / "runs" / run_id / "test", ignore_errors=True)
    status = _status(problems)
    judges = journal.step(journal.number(run_id), EXPECT)
    return CaseResult(
        name=case.name,
        line=line,
        status=status,
        problems=problems,
        run=run.id,
        reply=_reply(run),
        seconds=driver.seconds,
        cost_usd=run.cost_usd,
        reused_usd=run.saved.reuse,
        judges_usd=total([judges.record.cost_usd, judges.state.worth]) if judges else 0.0,
        reused=any(step.reused for step in run.steps if step.key != EXPECT) or bool(run.saved.reuse),
        passes=int(status == "passed"),
        failures=int(status == "failed"),
    ), [branch for _, branch in taken]


def _status(problems: list[CaseProblem]) -> Status:
    if any(problem.error for problem in problems):
        return "error"
    return "failed" if problems else "passed"


def _reply(run: RunRecord) -> str | None:
    """The run's result, or why it has none, with the reply that was refused."""
    if run.status == "completed":
        return run.result
    refused = [step.result for step in run.steps if step.status == "failed" and step.result]
    return "\n".join([f"the run {run.status}: {run.error}", *refused[-1:]])
