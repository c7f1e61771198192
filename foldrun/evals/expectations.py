"""Compares a finished run with what its case expects."""

import json
from collections.abc import Iterable, Iterator, Sequence

from foldrun.engine.job import Failed
from foldrun.evals.results import CaseProblem
from foldrun.journal.events import Checked
from foldrun.journal.records import RunRecord
from foldrun.journal.stored import StepRow
from foldrun.messages import Json
from foldrun.workspace.names import fold
from foldrun.workspace.parsing.assertions import FIELD, RESULT_CHECKS, argument_of
from foldrun.workspace.parsing.definitions import EvalCase
from foldrun.workspace.plan import Flow
from foldrun.workspace.resolving import eval_names

_NO_VERDICT = "the judge gave no verdict"
_NOT_JSON = object()


def of_steps(case: EvalCase, flow: Flow, run: RunRecord, ran: list[str]) -> Iterator[CaseProblem]:
    reasons = (run.error, *(step.error for step in run.steps))
    if unjudged := next((reason for reason in reasons if reason and _NO_VERDICT in reason), None):
        yield CaseProblem("a verdict from a step's judge", unjudged, case.span.line, error=True)
        return
    completed, failed = run.status == "completed", run.status == "failed"
    ending = "the run completed" if completed else f"it {'' if failed else 'is '}{run.status}: {run.error}"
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
            if not (text.strip() == check.value.strip() or (data is not None and _equals(data, check.value))):
                yield CaseProblem(expected, text or "no result", line)
        elif check.key.startswith(FIELD):
            value = _parsed(text) if data is None else data
            if got := _field_mismatch(value, check.key.removeprefix(FIELD), check.value):
                yield CaseProblem(expected, f"{got}, in: {text}" if got.startswith("no ") else got, line)
        elif check.key in RESULT_CHECKS:
            if isinstance(verdict := next(remaining), Failed):
                yield CaseProblem(expected, verdict.reason, line, error=True)
            elif not verdict.passed:
                reads_text = check.key in ("contains", "not-contains", "matches")
                yield CaseProblem(expected, (text or "no result") if reads_text else verdict.reason, line)


def outage(failed: Iterable[StepRow], flow: Flow) -> str | None:
    """Why an agent got no reply, as when its provider is down or has no key. That tests nothing."""
    agents = eval_names.agent_names(flow)
    for row in failed:
        could_not_start = row.state.cause == "paused" and not row.state.kind and row.record.agent in agents
        if row.state.kind == "provider" or could_not_start:
            return f"{row.record.agent}: {row.record.error}"
    return None


def _field_mismatch(value: Json, name: str, wanted: str) -> str | None:
    if value is _NOT_JSON:
        return "no JSON"
    for part in [name] if isinstance(value, dict) and name in value else name.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return "no such field"
    return None if _equals(value, wanted) else json.dumps(value, ensure_ascii=False)


def _equals(value: Json, wanted: str) -> bool:
    if isinstance(value, str):
        return value.strip() == wanted.strip()
    # A spreadsheet saves true as TRUE.
    return _same(value, _parsed(wanted.lower() if isinstance(value, bool) else wanted))


def _same(left: Json, right: Json) -> bool:
    """Like ==, but true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_same, left, right))
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def _parsed(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _NOT_JSON
