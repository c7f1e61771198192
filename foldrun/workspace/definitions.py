"""What a file says, with the place of every part. No name in it has been looked up yet."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from foldrun.diagnostics import Diagnostic, Span

Kind: TypeAlias = Literal["workspace", "agent", "flow", "tool", "skill", "eval"]
StepKind: TypeAlias = Literal["agent", "flow", "tool"]


class Ref(Struct, frozen=True):
    """A name as written, without its brackets."""

    name: str
    span: Span
    bracketed: bool = False
    ask: bool = False  # in `tools:`, as `- bash: ask`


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


class Setting(Struct, frozen=True):
    """A frontmatter key or a step option."""

    key: str  # as the table of keys spells it
    key_span: Span
    value: Any  # from the key's reader; None if it was empty or could not be read
    span: Span


class Settings(Struct, frozen=True):
    written: tuple[Setting, ...] = ()  # in file order
    by_key: dict[str, Setting] = {}

    @classmethod
    def of(cls, written: list[Setting]) -> "Settings":
        return cls(tuple(written), {setting.key: setting for setting in reversed(written)})

    def __contains__(self, key: str) -> bool:
        """True of an unreadable value too, so that one mistake is not reported as two."""
        return key in self.by_key

    def get(self, key: str, default: Any = None) -> Any:
        setting = self.by_key.get(key)
        return default if setting is None or setting.value is None else setting.value

    def every(self, key: str) -> list[Any]:
        return [s.value for s in self.written if s.key == key and s.value is not None]


class StepDefinition(Struct, frozen=True, kw_only=True):
    span: Span  # its whole first line
    group: int
    optional: bool
    gated: bool  # marked with !
    kind: StepKind
    target: Ref
    instruction: Prose
    options: Settings


class Stray(Struct, frozen=True):
    """A numbered line that is not a step. Whether it was meant as one depends on what it names."""

    span: Span
    names: tuple[str, ...]
    form: Literal["bare", "dashed", "linked", "mention"]
    indented: bool  # under a step, whose instruction it is then part of


class Case(Struct, frozen=True, kw_only=True):
    """One case of an eval."""

    name: str
    span: Span
    task: Prose | None
    inputs: tuple[Setting, ...]
    given: tuple[Setting, ...]
    expect: tuple[Setting, ...]  # a check of the result holds a Verify; the rest hold text


class Fence(Struct, frozen=True):
    language: str
    code: str


class Definition(Struct, frozen=True, kw_only=True):
    kind: Kind
    path: str
    text: str = ""
    settings: Settings = Settings()
    body: Prose = Prose()
    steps: tuple[StepDefinition, ...] = ()  # a flow's, in file order
    strays: tuple[Stray, ...] = ()
    cases: tuple[Case, ...] = ()  # an eval's
    fence: Fence | None = None  # a tool's first code block
    credentials: tuple[tuple[int, int], ...] = ()  # offsets of a provider's literal keys
    findings: tuple[Diagnostic, ...] = ()
    broken: bool = False  # the file or its frontmatter could not be read at all

    @property
    def span(self) -> Span:
        return Span(self.path)


def is_foreign(path: str) -> bool:
    """Whether the file may have been written for another program."""
    return "/.claude/" in f"/{path}" or "/.agents/" in f"/{path}"
