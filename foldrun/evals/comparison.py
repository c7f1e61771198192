"""Compares two sets of results case by case, and tests whether the difference is within chance."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import comb
from pathlib import Path

from foldrun.evals import labels
from foldrun.evals.results import CaseResult, Change, Comparison, Side, total
from foldrun.journal.stored import digest
from foldrun.system.files import file_version
from foldrun.workspace.names import fold
from foldrun.workspace.parsing.assertions import FIELD, argument_of
from foldrun.workspace.parsing.definitions import EvalCase
from foldrun.workspace.plan import Flow

SIGNIFICANCE = 0.05
_NEGLIGIBLE = 1e-16  # dropping totals less likely than this keeps thousands of cases quick


def case_digests(case: EvalCase, flow: Flow, root: Path) -> tuple[str, str]:
    """A result's `digest` and `meaning`. Neither changes when the case's columns or lines move."""
    files = {fold(name) for name, schema in flow.inputs.items() if schema.get("type") == "file"}
    inputs = [
        (fold(each.key), file_version(root / each.value) if fold(each.key) in files else each.value)
        for each in case.inputs
    ]
    given = sorted(((fold(each.key), each.value) for each in case.given), key=lambda pair: pair[0])
    expect = [(check.key, argument_of(check)) for check in case.expect]
    meant = [(fold(key), labels.meaning(label) if key.startswith(FIELD) else label) for key, label in expect]
    asked = [case.task and case.task.text, sorted(inputs), given]
    return digest(ascii([*asked, sorted(expect)]), 8), digest(ascii([*asked, sorted(meant)]), 8)


def _is_edited(pair: Change) -> bool:
    before, after = pair.before, pair.after
    if before.digest == after.digest:
        return False
    # A respelt label normally means the same, but a text field is compared exactly. So if the same reply now
    # gets a different verdict, the case counts as edited.
    spelling_decided = before.reply == after.reply and before.status != after.status
    return before.meaning != after.meaning or spelling_decided


def compare(
    before: Mapping[str, CaseResult], after: Mapping[str, CaseResult], sides: tuple[str, str]
) -> Comparison:
    pairs = [Change(name, before[name], case) for name, case in after.items() if name in before]
    same = [pair for pair in pairs if not _is_edited(pair)]
    judged = [pair for pair in same if pair.before.verdicts and pair.after.verdicts]
    fixed = [pair for pair in judged if pair.before.failures and not pair.after.failures]
    broken = [pair for pair in judged if pair.after.failures and not pair.before.failures]
    p_value, surplus = exact_test((pair.before, pair.after) for pair in judged)
    return Comparison(
        fixed=[pair.name for pair in fixed],
        broken=[pair.name for pair in broken],
        added=[name for name in after if name not in before],
        removed=[name for name in before if name not in after],
        edited=[pair.name for pair in pairs if _is_edited(pair)],
        errors=[pair.name for pair in same if not (pair.before.verdicts and pair.after.verdicts)],
        compared=len(judged),
        before=_side(sides[0], [pair.before for pair in judged]),
        after=_side(sides[1], [pair.after for pair in judged]),
        p_value=p_value,
        within_chance=p_value >= SIGNIFICANCE,
        conclusion=_conclusion(p_value, surplus) if judged else "No case could be compared.",
        changes=broken + fixed,
    )


def exact_test(pairs: Iterable[tuple[CaseResult, CaseResult]]) -> tuple[float, float]:
    """The two-sided p-value, and how many more runs passed on the second side than chance would give it.

    If the sides are alike, each case's passes fall among its runs at random, whichever side those are on.
    This is the exact Cochran-Mantel-Haenszel test, which with one run a side is McNemar's exact test.
    """
    chances, seen, expected = {0: 1.0}, 0, 0.0  # the chance of each total of passes on the second side
    for before, after in pairs:
        passes, failures = before.passes + after.passes, before.failures + after.failures
        if not (passes and failures):
            continue
        drawn, ways = after.verdicts, comb(passes + failures, after.verdicts)
        seen, expected = seen + after.passes, expected + drawn * passes / (passes + failures)
        sums: defaultdict[int, float] = defaultdict(float)
        for count in range(max(0, drawn - failures), min(drawn, passes) + 1):
            share = comb(passes, count) * comb(failures, drawn - count) / ways
            for so_far, chance in chances.items():
                sums[so_far + count] += chance * share
        chances = {count: chance for count, chance in sums.items() if chance > _NEGLIGIBLE}
    distance = abs(seen - expected) - 1e-7  # less a margin for rounding
    as_far = sum(chance for count, chance in chances.items() if abs(count - expected) >= distance)
    return min(1.0, round(as_far, 12)), round(seen - expected, 6)


def _conclusion(p_value: float, surplus: float) -> str:
    if not surplus:
        return "Both sides pass as often."
    figure = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    if p_value >= SIGNIFICANCE:
        return f"The difference is within chance ({figure}). More cases or --repeat would tell more."
    return f"It is now {'better' if surplus > 0 else 'worse'} on these cases, by more than chance ({figure})."


def _side(label: str, cases: Sequence[CaseResult]) -> Side:
    def per_run(dollars: float | None, case: CaseResult) -> float | None:
        return None if dollars is None else dollars / case.verdicts

    whole = total(per_run(total([case.cost_usd, case.reused_usd]), case) for case in cases)
    judges = total(per_run(case.judges_usd, case) for case in cases)
    seconds = round(sum(case.seconds / case.runs for case in cases), 3)
    return Side(
        label=label,
        passes=sum(case.passes for case in cases),
        runs=sum(case.verdicts for case in cases),
        # Every case weighs the same, so sides with unequal numbers of runs still compare.
        pass_rate=sum(case.passes / case.verdicts for case in cases) / len(cases) if cases else None,
        cost_usd=None if whole is None or judges is None else max(0.0, round(whole - judges, 10)),
        judges_usd=judges,
        seconds=None if any(case.reused for case in cases) else seconds,
    )
