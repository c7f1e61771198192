"""Rules for flows: markers, branches, numbers, fan-outs and the inputs of nested flows."""

import re
from collections.abc import Iterator
from itertools import pairwise

from foldrun.diagnostics import Diagnostic
from foldrun.patterns import lazy_pattern
from foldrun.workspace.names import quoted
from foldrun.workspace.parsing.definitions import Definition, StepDefinition
from foldrun.workspace.plan import FlowStep, Verify, with_inner_steps
from foldrun.workspace.schemas import required_inputs

# Matches a condition that is written as an expression, such as `score > 7`, where a marker is expected. It is
# narrow, because `NOT SPAM`, `VERDICT: PASS` and `<done>` are valid markers.
_TEST = lazy_pattern(
    r"""
    \s(?:[<>]=?|!?=+|=~|[≤≥≠])\s | \w(?:==|[!<>]=)["'\w] | [<>≤≥]=?\s*[-$]?\d(?![\w ]*<)  # score > 7
    | \w\s(?:above|below|over|under|exceeds|(?:more|less|fewer|greater)\sthan|at\s(?:least|most))\s\$?\d
    | ^(?i:rows\s+of)\s | ^(?:if|unless|exists)\s | [./]\w+\s(?:exists|is\s(?:not\s)?empty)$
    | ^(?:run|contains|not-contains|matches|file|judge): | \scontains\s
    | \{\{ | \$[{(.] | && | \|\| | ^/.+/$  # templates, shell and patterns
    | ^(?:not\s|!)[A-Z_-]+$ | ^[A-Z_-]+(?:(?:\s(?:or|and|OR)\s|\s?[,|]\s?)[A-Z_-]+)+$  # several markers
    | ^\w+(?:\s?[,|，、]\s?\w+)+$ | \w\s+\#\s  # the same in any script, and a comment
    | ^\[[^\[\]]*,[^\[\]]*\]$ | ^[A-Z_]{3,}(?:\s?/\s?[A-Z_]{3,})+$  # a YAML list, and BUG/CRASH
    """,
    re.X,
)
# A lone jq command, with its options and one quoted filter.
_JQ = lazy_pattern(r"""(?:run:\s*)?jq(?P<options>(?:\s+-[\w-]+)*)\s+(?P<filter>'[^']*'|"[^"]*")""")
_COMMAND_HINTS = {
    "case": "case: run: COMMAND",
    "when": "when: run: COMMAND",
    "until": "verify: COMMAND",
    "stop-if": "stop-if: run: COMMAND",
    "skip-if": "skip-if: run: COMMAND",
}


def of_steps(definition: Definition, defaults: Definition) -> Iterator[Diagnostic]:
    yield from _tests_for_markers(definition)
    yield from _selects_without_status(definition)
    yield from _duplicate_cases(definition)
    yield from _all_numbered_one(definition)
    yield from _renumbered_list(definition)
    # A misspelt option may be meant as `max:`. It is already reported, so the fan-out is not also reported as
    # unbounded.
    has_misspelling = any(finding.rule == "misspelt-option" for finding in definition.findings)
    if not ("budget" in definition.settings or "budget" in defaults.settings or has_misspelling):
        yield from _unbounded_fan_outs(definition)


def _tests_for_markers(definition: Definition) -> Iterator[Diagnostic]:
    for option in (option for step in definition.steps for option in step.options.written):
        if option.key not in _COMMAND_HINTS or not isinstance(option.value, str):
            continue
        is_command = option.key != "until" and option.value.startswith("run:")
        if not is_command and _TEST.search(option.value[:200]):
            message = f"{option.key}: looks for one marker as text, and cannot test {quoted(option.value)}"
            hint = f"have the reply give a word such as HIGH, or use {_COMMAND_HINTS[option.key]}"
            yield Diagnostic("not-a-marker", option.span, message, hint)


def _selects_without_status(definition: Definition) -> Iterator[Diagnostic]:
    for option in (option for step in definition.steps for option in step.options.written):
        text = option.value if option.key in _COMMAND_HINTS else None
        if isinstance(option.value, Verify) and option.value.kind == "command":
            text = option.value.argument
        if not (isinstance(text, str) and (jq := _JQ.fullmatch(text.strip()))):
            continue
        sets_status = re.search(r"\s(?:-\w*e|--exit-status)", jq["options"]) or "error" in jq["filter"]
        if "select(" in jq["filter"] and not sets_status:
            message = f"{option.key}: jq exits with 0 even when it selects nothing, which counts as yes"
            yield Diagnostic("jq-without-e", option.span, message, "write jq -e")


def _all_numbered_one(definition: Definition) -> Iterator[Diagnostic]:
    steps = definition.steps
    # Steps with `case:` are alternative branches, so they share a number on purpose.
    is_routed = any("case" in step.options for step in steps)
    if len(steps) >= 3 and all(step.group == 1 for step in steps) and not is_routed:
        message = f"all {len(steps)} steps are numbered 1, so they run at once and none sees another's reply"
        hint = "number them 1. 2. 3.; if that is meant, add <!-- foldrun: ignore renumbered-list parallel -->"
        yield Diagnostic("renumbered-list", steps[0].span, message, hint, "warning")


def _duplicate_cases(definition: Definition) -> Iterator[Diagnostic]:
    first: dict[tuple[int, str], StepDefinition] = {}
    for step in definition.steps:
        marker = step.options.case
        if marker and (earlier := first.setdefault((step.group, marker), step)) is not step:
            message = (
                f"line {earlier.span.line} takes the case {quoted(marker)} first, so this step never runs"
            )
            hint = "change the marker, or use when: on both to run both"
            yield Diagnostic("duplicate-case", step.options.by_key["case"].span, message, hint, "warning")


def _renumbered_list(definition: Definition) -> Iterator[Diagnostic]:
    steps = definition.steps
    # This looks for branches that a Markdown formatter has renumbered, so it applies only if all steps are
    # numbered consecutively. A flow with `else:` is skipped: an `else:` apart from its `case:` is already an
    # error.
    if any(b.group != a.group + 1 for a, b in pairwise(steps)) or any("else" in s.options for s in steps):
        return
    reported = False
    for before, step in pairwise(steps):
        earlier, marker = before.options.case, step.options.case
        is_split_branch = earlier and marker and marker != earlier and marker not in before.instruction.text
        if is_split_branch and not reported:
            message = (
                f"this case is not in one group with the case above, so after step {before.group} "
                "it looks for its marker in that step's reply"
            )
            hint = f"number the branches alike ({before.group}.), and list flows/ in .prettierignore"
            yield Diagnostic("renumbered-list", step.span, message, hint, "warning")
        reported = bool(is_split_branch)


def _unbounded_fan_outs(definition: Definition) -> Iterator[Diagnostic]:
    """Reported only where a model's reply decides the number of items, and each item costs a call."""
    from_model = {"lines": True, "items": True}  # whether a model wrote what `each:` would split
    for _, steps in definition.groups:
        for step in steps:
            each = step.options.each
            if each and from_model.get(each.over) and "max" not in step.options and step.kind != "tool":
                span = step.options.by_key["each"].span
                message = "nothing limits this fan-out, so a reply decides how many calls are paid for"
                hint = "add max: with the most items to take, or give the flow a budget:"
                yield Diagnostic("unbounded-fan-out", span, message, hint, "warning")
        from_model["lines"] = any(step.kind != "tool" for step in steps)
        if giving_json := [s for s in steps if "schema" in s.options or s.options.output == "json"]:
            from_model["items"] = any(step.kind != "tool" for step in giving_json)


def missing_inputs(caller: Definition, written: StepDefinition, step: FlowStep) -> Iterator[Diagnostic]:
    """Nested flows at any depth get their inputs from the flow that was started, so it must declare them."""
    if caller.findings and caller.settings.inputs is None:
        return  # `inputs:` may be there, but misspelt or unreadable
    flows = [each.flow for each in with_inner_steps(step) if isinstance(each, FlowStep)]
    given = caller.settings.inputs or {}
    needed = (name for flow in flows for name in required_inputs(flow.inputs))
    if names := ", ".join(map(quoted, dict.fromkeys(name for name in needed if name not in given))):
        message = f"{step.name} needs input that this flow does not take: {names}"
        hint = "declare it under inputs: here, or give it a default there"
        yield Diagnostic("missing-input", written.target.span, message, hint)
