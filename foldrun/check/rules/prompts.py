"""Rules for the text that a model is given: `{{templates}}`, and orders to write without a tool for it."""

import re
from collections.abc import Iterator, Sequence

from foldrun.catalog.tools import BUILTIN, GROUPS
from foldrun.check.rules import frontmatter_end
from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace.names import fold, quoted
from foldrun.workspace.parsing import markdown
from foldrun.workspace.parsing.definitions import Definition, StepDefinition, is_foreign
from foldrun.workspace.plan import WRITING_TOOLS, AgentStep, CliStep, HttpTool
from foldrun.workspace.text import SourceText

_CODE_OR_TEMPLATE = r"```(?s:.*?)(?:```|\Z)|`[^`\n]*+`|(?<!\$)(\{\{ *+[A-Za-z_][\w.| -]{0,80}+\}\})"
_VERBS = ("write", "save", "store", "append", "export", "create", "update", "put", "dump")
_FILE = (
    r"(?:the )?(?:file )?[`\"'\[]{0,2}((?:\.\./\.\./|workspace/)?(?:storage|state|outputs)/(?:[\w./-]*\w)?"
    r"|[\w/-]{1,80}\.(?:md|csv|json|txt|html|ya?ml)\b)"
)
# Matches an instruction to write a file. "Write a summary of the rows in x.csv" only reads x.csv, so a path
# after "in" or "as" counts as written only with some verbs.
_WRITES = (
    r"(?i)(?:^|[.;:,!]\s|\b(?:and|then|also|please)\s)\s*(?:"
    rf"(?:{'|'.join(_VERBS)})\s"
    r"|(?:write|save|append|export|dump|put)\s(?:(?!according|reply to|respon)[^.;\n]){0,80}?\b(?:to|into)\s"
    r"|(?:save|store|put)\s[^.;\n]{0,80}?\b(?:in|as|at|under)\s"
    rf"){_FILE}"
)
_BUILT_IN = frozenset(map(fold, (*BUILTIN, *GROUPS)))


class PromptRules:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._source = SourceText(definition.path, definition.text)
        self._lines: list[str] = []  # without comments; filled when the first finding needs a span

    def templates(self) -> Iterator[Diagnostic]:
        definition = self._definition
        if "{{" not in definition.text or is_foreign(definition.path):
            return
        found = [
            (written, self._span_in(step, written))
            for step in definition.steps
            for written in dict.fromkeys(match[1] for match in _templates(step.instruction.text, 0))
        ]
        if definition.kind in ("agent", "workspace"):
            body = frontmatter_end(self._source)
            text, _ = markdown.without_comments(definition.text, body)
            found += ((match[1], self._source.span(*match.span())) for match in _templates(text, body))
        for written, span in found:
            message = f"there is no templating, so the model gets {written} as it stands"
            hint = "the task, inputs and item reach the step anyway: refer to them in words"
            yield Diagnostic("no-templating", span, message, hint, "warning")

    def unwritable(self, written: StepDefinition, step: AgentStep, agent: Definition) -> Iterator[Diagnostic]:
        text = written.instruction.text
        names_a_file = any("/" in word or "." in word.rstrip(".") for word in text.split())
        if not names_a_file or not any(verb in text.lower() for verb in _VERBS) or _may_write(step, agent):
            return
        if command := re.search(_WRITES, text, re.M):
            message = f"{step.name} has no tool that writes, so {quoted(command[1])} will not be written"
            hint = f"add files to tools: in {agent.path}"
            yield Diagnostic("cannot-write", self._span_in(written, command[1]), message, hint, "warning")

    def _span_in(self, step: StepDefinition, words: str) -> Span:
        self._lines = self._lines or markdown.without_comments(self._source.text, 0)[0].split("\n")
        for number in range(step.span.line, len(self._lines) + 1):
            if column := self._lines[number - 1].find(words) + 1:
                return Span(step.span.path, number, column, column + len(words))
        return step.span


def _templates(text: str, start: int) -> Sequence[re.Match[str]]:
    return [match for match in re.compile(_CODE_OR_TEMPLATE).finditer(text, start) if match[1]]


def _may_write(step: AgentStep, agent: Definition) -> bool:
    """A script or an MCP server may write, and so may whatever a misspelt grant was meant to name."""
    grants = step.agent.grants
    apis = {fold(tool.name) for tool in grants.declared if isinstance(tool, HttpTool)}
    return bool(
        not WRITING_TOOLS.isdisjoint(grants.builtin)
        or isinstance(step, CliStep)
        or step.delegates
        or any(finding.severity != "note" for finding in agent.findings)
        or {fold(ref.name) for ref in agent.settings.tools or ()} - _BUILT_IN - apis
    )
