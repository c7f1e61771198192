"""The `<!-- foldrun: ignore RULE reason -->` comments, which silence warnings and notes."""

from collections.abc import Iterator

from foldrun.check.rules import frontmatter_end
from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.parsing.markdown import directives
from foldrun.workspace.text import SourceText


def apply_ignores(source: SourceText, findings: list[Diagnostic]) -> list[Diagnostic]:
    """One file's findings without the silenced ones, and with one for each comment that is wrong."""
    comments = list(_comments(source))
    if not comments:
        return findings
    frontmatter_lines = max(1, source.text.count("\n", 0, frontmatter_end(source)))

    def place(finding: Diagnostic) -> tuple[str, int]:
        # An ignore comment cannot be written inside YAML. So findings in the frontmatter, or about the whole
        # file, get line 0, which a comment anywhere in the file covers.
        return finding.rule, finding.span.line if finding.span.line > frontmatter_lines else 0

    errors = {place(finding) for finding in findings if _is_certain(finding)}
    silenced: set[tuple[str, int]] = set()
    mistakes = []
    for span, words, lines in comments:
        rule = words[1].strip("`:,") if len(words) > 1 and words[0].lower() == "ignore" else None
        places = {(rule, line) for line in (0, *lines)} if rule else set()
        if problem := _problem(rule, not errors.isdisjoint(places)):
            mistakes.append(Diagnostic("bad-ignore", span, *problem, "warning"))
        silenced |= places
    return [*(f for f in findings if _is_certain(f) or place(f) not in silenced), *mistakes]


def _is_certain(finding: Diagnostic) -> bool:
    """No comment silences an error, except `pasted-key`, which can only guess from how a text looks."""
    return finding.severity == "error" and finding.rule != "pasted-key"


def _comments(source: SourceText) -> Iterator[tuple[Span, list[str], tuple[int, int]]]:
    """Each comment's span, words and the lines it covers. A stack of comments covers the line below it."""
    text, following, below = source.text, 0, 0
    for comment in reversed(directives(text)):
        span = source.span(comment.start, comment.end)
        next_line = source.span(comment.end - 1, comment.end).line + 1
        below = below if next_line == following else next_line
        stands_alone = not text[comment.start - span.column + 1 : comment.start].strip()
        following = span.line if stands_alone else 0
        words = text[comment.start : comment.end - len("-->")].partition(":")[2].split()
        yield span, words, (span.line, below if stands_alone else span.line)


def _problem(rule: str | None, covers_an_error: bool) -> tuple[str, str] | None:
    # Imported here, since only a file with an ignore comment needs the list of rules.
    from foldrun.check.catalogue import RULES, SOMETIMES_MILDER

    if rule is None:
        return "this comment silences nothing", "write <!-- foldrun: ignore RULE reason -->"
    if rule not in RULES:
        hint = suggest(rule, RULES, "a rule's name is shown with each finding")
        return f"no rule is named {quoted(rule)}, so this silences nothing", hint
    if covers_an_error or (RULES[rule].severity == "error" and rule not in SOMETIMES_MILDER):
        return f"{rule} is an error, which no comment silences", "mend the error and remove the comment"
    return None
