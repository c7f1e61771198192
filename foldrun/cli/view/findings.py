"""Errors, and findings as a compiler prints them: the message, the place, the line underlined, the fix."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from foldrun.check.excerpts import Excerpts
from foldrun.cli.view import ELLIPSIS, Screen, cells, clip, hanging, harmless, one_line
from foldrun.diagnostics import Diagnostic, Span, UserError
from foldrun.runs.formatting import plural

_EXCERPT_WIDTH = 110


def print_error(error: UserError) -> None:
    screen = Screen(err=True)
    screen.print(f"{screen.tint('error:', 'error', bold=True)} {hanging(error.message, len('error: '))}")
    if error.hint:
        screen.print(f"{screen.tint('hint:', 'note', bold=True)} {hanging(error.hint, len('hint: '))}")


def print_findings(findings: Sequence[Diagnostic], root: Path, *, err: bool) -> None:
    screen = Screen(err=err)
    excerpts = Excerpts(root)
    for finding in findings:
        screen.print(*_finding_lines(excerpts.without_keys(finding), excerpts.line(finding), screen), "")
    counts = Counter(finding.severity for finding in findings)
    totals = [
        screen.tint(plural(counts[severity], severity), severity, bold=True)
        for severity in ("error", "warning", "note")
        if counts[severity]
    ]
    screen.print(", ".join(totals) or screen.tint("No problems found.", "completed"))


def _finding_lines(finding: Diagnostic, line: str, screen: Screen) -> Iterator[str]:
    span, severity = finding.span, finding.severity
    gutter = " " * len(str(span.line))
    title = screen.tint(f"{severity}[{finding.rule}]", severity, bold=True)
    yield f"{title}: {screen.bold(hanging(finding.message, 2))}"
    yield f"{gutter}{screen.paint('-->', 'blue')} {one_line(span.path, 1000)}:{span.line}:{span.column}"
    if line:
        width = min(_EXCERPT_WIDTH, max((screen.width or 1000) - len(gutter) - 3, 30))
        before, marked, after = _excerpt(line, span, width, screen)
        bar = screen.paint(f"{gutter} |", "blue")
        yield bar
        yield f"{screen.paint(f'{span.line} |', 'blue')} {before}{marked}{after}"
        yield f"{bar} {' ' * cells(before)}{screen.tint('^' * max(cells(marked), 1), severity, bold=True)}"
    if finding.hint:
        label = screen.paint("= hint:", "cyan")
        yield f"{gutter} {label} {hanging(finding.hint, len(gutter) + len(' = hint: '))}"


def _excerpt(line: str, span: Span, width: int, screen: Screen) -> tuple[str, str, str]:
    """The text before, in and after the span, as it will be shown, within `width` cells."""
    start = max(span.column - 1, 0)
    end = max(span.end_column - 1, start)
    reach = width + 1  # one more character than fits, so that a long line is always marked as truncated
    before, marked, after = (
        screen.encodable(harmless(part)).replace("\t", "    ")
        for part in (line[max(start - reach, 0) : start], line[start:end][:reach], line[end : end + reach])
    )
    if cells(before + marked + after) <= width:
        return before, marked, after
    lead = max(width // 3, width - cells(marked + after))
    before = clip(before[::-1], lead)[::-1]
    marked = clip(marked, width - cells(before) - (len(ELLIPSIS) if after else 0))
    return before, marked, clip(after, width - cells(before + marked))
