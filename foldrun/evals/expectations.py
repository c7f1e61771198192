"""Compares a finished run with what its case expects."""

import json
from collections.abc import Iterable, Iterator, Sequence

from foldrun.engine.job import Failed
from foldrun.evals import labels
from foldrun.evals.results import CaseProblem
from foldrun.journal.events import Checked
from foldrun.journal.records import RunRecord
from foldrun.journal.stored import StepRow
from foldrun.messages import Json
from foldrun.workspace.keys import Setting
from foldrun.workspace.names import fold
from foldrun.workspace.parsing.assertions import FIELD, RESULT_CHECKS, argument_of
from foldrun.workspace.parsing.definitions import EvalCase
from foldrun.workspace.plan import Flow
from foldrun.workspace.resolving import eval_names

NO_VERDICT = "the judge gave no verdict"


def of_steps(case: EvalCase, flow: Flow, run: RunRecord, ran: list[str]) -> Iterator[CaseProblem]:
    reasons = (run.error, *(step.error for step in run.steps))
    if unjudged := next((reason for reason in reasons if reason and NO_VERDICT in reason), None):
        yield CaseProblem("a verdict from a step's judge", unjudged, case.span.line, error=True)
        return
    completed, failed = run.status == "completed", run.status == "failed"
    status = "it failed" if failed else f"it is {run.status}"
    ending = "the run completed" if completed else f"{status}: {run.error}"
    if not completed and not any(check.key == "fails" for check in case.expect):
        yield CaseProblem("the run completes", ending, case.span.line, error=not failed)
    names = eval_names.ran_names(flow)
    for check in case.expect:
        expected, line = f"{check.key}: {check.value}", check.key_span.line
        if check.key == "fails" and not (failed and check.value in (run.error or "")):
            yield CaseProblem(expected, ending, line)
        elif check.key in ("ran", "not-ran") and (names[fold(check.value)] in ran) != (check.key == "ran"):
            yield CaseProblem(expected, f"these ran: {', '.join(ran)}" if ran else "nothing ran", line)


def of_result(
    case: EvalCase, text: str, data: Json, verdicts: Sequence[Checked | Failed]
) -> Iterator[CaseProblem]:
    """`verdicts` are those of the case's RESULT_CHECKS, in order."""
    remaining = iter(verdicts)
    for check in case.expect:
        expected, line = f"{check.key}: {argument_of(check)}", check.key_span.line
        if check.key == "equals":
            if labels.matches(text, check.value):
                continue
            if data is None:
                yield CaseProblem(expected, text or "no result", line)
            else:
                yield from _of_value(data, check, text or "no result")
        elif check.key.startswith(FIELD):
            whole = labels.parsed(text) if data is None else data
            if whole is labels.MISSING:
                yield CaseProblem(expected, f"no JSON, in: {text}", line)
            elif (value := labels.field_of(whole, check.key.removeprefix(FIELD))) is labels.MISSING:
                yield CaseProblem(expected, f"no such field, in: {text}", line)
            elif not labels.lists_all(value, check.value):
                yield from _of_value(value, check, json.dumps(value, ensure_ascii=False))
        elif check.key in RESULT_CHECKS:
            if isinstance(verdict := next(remaining), Failed):
                yield CaseProblem(expected, verdict.reason, line, error=True)
            elif not verdict.passed:
                reads_text = check.key in ("contains", "not-contains", "matches")
                yield CaseProblem(expected, (text or "no result") if reads_text else verdict.reason, line)


def _of_value(value: Json, check: Setting, shown: str) -> Iterator[CaseProblem]:
    expected, line = f"{check.key}: {check.value}", check.key_span.line
    if not labels.matches(value, check.value):
        yield CaseProblem(expected, shown, line)
    elif not isinstance(value, str) and len(readings := labels.readings(check.value)) > 1:
        either = " or ".join(f"{number:.15g}" for number in readings)
        doubt = f"{shown}, but {check.value} could mean {either}: write the one that you mean"
        yield CaseProblem(expected, doubt, line, error=True)


def outage(failed: Iterable[StepRow], flow: Flow) -> str | None:
    """Why an agent got no reply, as when its provider is down or has no key. That tests nothing."""
    agents = eval_names.agent_names(flow)
    for row in failed:
        could_not_start = row.state.cause == "paused" and not row.state.kind and row.record.agent in agents
        if row.state.kind == "provider" or could_not_start:
            return f"{row.record.agent}: {row.record.error}"
    return None
