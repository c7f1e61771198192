"""The report of `foldrun eval`, for a terminal and as a page."""

from collections.abc import Iterator

from foldrun.cli.view import Screen, hanging, one_line
from foldrun.evals.results import CaseResult, Comparison, EvalReport, Side
from foldrun.runs.formatting import cost_phrase, dollars, duration, plural

_MARKS = {"passed": ("pass ", "green"), "failed": ("FAIL ", "red"), "error": ("ERROR", "yellow")}
_CHARACTERS_SHOWN = 600
_NAMES_SHOWN = 10
_PASSES_SHOWN = 100  # an eval with more cases lists no passing ones, so that failures stand out


def print_report(report: EvalReport) -> None:
    screen = Screen(err=False)
    for suite in report.evals:
        screen.print(screen.bold(one_line(f"{suite.path} ({suite.target})")))
        for case in suite.cases:
            if case.problems or len(suite.cases) <= _PASSES_SHOWN:
                screen.print(*_case_lines(screen, suite.path, case))
    if report.unreached:
        screen.print("", "No case reached:")
    for branch in report.unreached:
        screen.print(f"  {one_line(branch.path)}:{branch.line}  {one_line(branch.what)}")
    if report.against:
        screen.print(*_comparison_lines(screen, report.against))
    screen.print("", *(f"note: {one_line(note, 400)}" for note in report.notes), _summary(report))


def report_page(report: EvalReport) -> str:
    from foldrun.console import render_saved

    against = report.against
    tables = {"figures": _figures(against), "left_out": _left_out(against)} if against else {}
    return render_saved(
        "eval", ("console.css", "eval.css"), report=report, summary=_summary(report), **tables
    )


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(round(share * 1000, 6)) / 10:g}%"


def _summary(report: EvalReport) -> str:
    counts = f"{report.passed:,} passed, {report.failed:,} failed, {plural(report.errors, 'error')}"
    cases = [case for suite in report.evals for case in suite.cases]
    parts = [f"{counts} in {report.seconds:.1f}s."]
    if any(case.runs > 1 for case in cases):
        varied = plural(sum(case.varies for case in cases), "case")
        parts.append(f"{percent(report.pass_rate)} of the runs passed, and {varied} varied.")
    if report.cost_usd != 0 or report.reused_usd:
        saved = f", and reuse saved {dollars(report.reused_usd)}" if report.reused_usd else ""
        paid = "The cost is unknown" if report.cost_usd is None else f"It cost {dollars(report.cost_usd)}"
        parts.append(f"{paid}{saved}.")
    if not report.unreached:
        parts.append("Every step and branch was reached.")
    return " ".join(parts)


def _case_lines(screen: Screen, path: str, case: CaseResult) -> Iterator[str]:
    yield f"  {screen.paint(*_MARKS[case.status])} {one_line(case.name)}{_score(case)}"
    for problem in case.problems:
        yield f"        {one_line(path)}:{problem.line}"
        yield f"          expected  {_excerpt(problem.expected, 20)}"
        yield f"          got       {_excerpt(problem.got, 20)}"
    if case.problems and case.run:
        yield f"        see: foldrun logs {case.run}"


def _comparison_lines(screen: Screen, against: Comparison) -> Iterator[str]:
    fixed, broken = len(against.fixed), len(against.broken)
    yield ""
    yield screen.bold(f"Against {one_line(against.before.label)}: {fixed:,} fixed, {broken:,} broken")
    for change in against.changes:
        mark = ("BROKE", "red") if change.after.failures else ("fixed", "green")
        yield f"  {screen.paint(*mark)} {one_line(change.name)}"
        for when, case in (("before", change.before), ("now   ", change.after)):
            yield f"          {when}    {_excerpt(case.reply or '', 20)}{_score(case)}"
    for reason, names in _left_out(against):
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        yield f"  not compared, {reason}: {', '.join(one_line(n, 60) for n in names[:_NAMES_SHOWN])}{more}"
    if rows := [[one_line(cell) for cell in row] for row in _figures(against)]:
        yield from ("", *(f"  {line}" for line in screen.table(rows, numeric=len(rows[0]) - 1)))
    yield from ("", f"  {against.conclusion}")


def _figures(against: Comparison) -> list[list[str]]:
    """A heading, then a row for each side."""
    if not against.compared:
        return []

    def row(side: Side) -> list[str]:
        rate = f"{percent(side.pass_rate or 0)} ({side.passes:,} of {side.runs:,})"
        took = "reused" if side.seconds is None else duration(side.seconds)
        return [side.label, rate, cost_phrase(side.cost_usd), took, dollars(side.judges_usd)]

    heading = [plural(against.compared, "case"), "pass rate", "cost", "time", "judges"]
    rows = [heading, row(against.before), row(against.after)]
    has_judges = against.before.judges_usd != 0 or against.after.judges_usd != 0
    return rows if has_judges else [cells[:-1] for cells in rows]


def _left_out(against: Comparison) -> list[tuple[str, list[str]]]:
    lists = {"new": against.added, "removed": against.removed, "edited": against.edited}
    return [(why, names) for why, names in (lists | {"errors": against.errors}).items() if names]


def _score(case: CaseResult) -> str:
    return f"  ({case.score})" if case.score else ""


def _excerpt(text: str, indent: int) -> str:
    more = len(text) - _CHARACTERS_SHOWN
    return hanging(text[:_CHARACTERS_SHOWN] + (f"... ({more:,} more characters)" if more > 0 else ""), indent)
