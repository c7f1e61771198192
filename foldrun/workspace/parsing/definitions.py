"""What a file says, with the place of every part. No name in it has been looked up yet."""

from typing import Literal

from msgspec import Struct

from foldrun.diagnostics import Diagnostic, Span
from foldrun.workspace.keys import Setting, Settings
from foldrun.workspace.names import DefinitionKind, StepKind
from foldrun.workspace.values import Ref


class Link(Struct, frozen=True):
    """A [[link]] in prose."""

    name: str
    span: Span
    start: int  # offsets in the text of its Prose, brackets included
    end: int
    in_code: bool = False


class Prose(Struct, frozen=True):
    text: str = ""
    links: tuple[Link, ...] = ()


class StepDefinition(Struct, frozen=True, kw_only=True):
    span: Span  # its whole first line
    group: int
    target: Ref
    kind: StepKind = "agent"
    optional: bool = False  # marked with ?
    gated: bool = False  # marked with !
    instruction: Prose = Prose()
    options: Settings = Settings()


class StrayLine(Struct, frozen=True):
    """A numbered line or a link that is no step. It is reported if one of its names is defined."""

    span: Span
    names: tuple[str, ...]
    form: Literal["bare", "dashed", "linked", "mention", "unnumbered"]
    indented: bool  # it stands under a step, and is part of that step's instruction


class EvalCase(Struct, frozen=True, kw_only=True):
    name: str
    span: Span
    task: Prose | None
    inputs: tuple[Setting, ...]
    given: tuple[Setting, ...]
    # One setting for each assertion. Its value is text, or a parsed check for one such as `contains:`.
    expect: tuple[Setting, ...]


class CodeBlock(Struct, frozen=True):
    language: str
    code: str


class Definition(Struct, frozen=True, kw_only=True):
    kind: DefinitionKind
    path: str
    text: str = ""
    settings: Settings = Settings()
    body: Prose = Prose()
    steps: tuple[StepDefinition, ...] = ()  # a flow's, in file order
    strays: tuple[StrayLine, ...] = ()
    cases: tuple[EvalCase, ...] = ()
    fence: CodeBlock | None = None  # a tool's first code block
    # The start and end offsets of API keys that are written out in a provider's settings. They are removed
    # from the copy of the file that a run stores.
    credentials: tuple[tuple[int, int], ...] = ()
    findings: tuple[Diagnostic, ...] = ()
    broken: bool = False  # the file or its frontmatter could not be read at all

    @property
    def span(self) -> Span:
        return Span(self.path)

    @property
    def groups(self) -> list[tuple[int, list[StepDefinition]]]:
        """Each number in order, with the steps that have it."""
        by_number: dict[int, list[StepDefinition]] = {}
        for step in self.steps:
            by_number.setdefault(step.group, []).append(step)
        return sorted(by_number.items())

    @property
    def errors(self) -> list[Diagnostic]:
        return [finding for finding in self.findings if finding.severity == "error"]


def is_foreign(path: str) -> bool:
    """Whether the file may have been written for another program, and so is read leniently."""
    return "/.claude/" in f"/{path}" or "/.agents/" in f"/{path}"
