"""What evals found, as the values that `--json` prints and as JUnit XML."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from msgspec import Struct
from msgspec.structs import replace

Status: TypeAlias = Literal["passed", "failed", "error"]


class CaseProblem(Struct, frozen=True):
    expected: str
    got: str
    line: int
    error: bool = False  # true where the case could not be judged, as opposed to failing


class Setup(Struct, frozen=True, kw_only=True):
    """What the command line put in place of the files' own settings."""

    provider: str | None = None
    profile: str | None = None
    model: str | None = None

    def __str__(self) -> str:
        named = {"provider": self.provider, "profile": self.profile, "model": self.model}
        return ", ".join(f"{what} {name}" for what, name in named.items() if name)


class CaseResult(Struct, frozen=True, kw_only=True):
    """With `--repeat`, the figures add up over the case's runs, and the rest is from its worst run."""

    name: str
    line: int
    status: Status
    problems: list[CaseProblem]
    run: str | None = None
    reply: str | None = None
    seconds: float = 0.0
    cost_usd: float | None = 0.0  # what was paid; dollars are None where a price is not known
    reused_usd: float | None = 0.0  # what the reused replies cost when they were made
    judges_usd: float | None = 0.0  # the part of `cost_usd` and `reused_usd` spent on the judges of `expect:`
    runs: int = 1
    passes: int = 0
    failures: int = 0  # any other runs were errors
    varies: bool = False
    reused: bool = False  # whether any reply came from an earlier run
    digest: str = ""  # a digest of the case's inputs and expectations
    meaning: str = ""  # like `digest`, but unchanged if a field's expected label is only spelt differently

    @property
    def verdicts(self) -> int:
        return self.passes + self.failures

    @property
    def score(self) -> str:
        if self.runs == 1:
            return ""
        score = f"{self.passes} of {self.runs} passed"
        return f"{score}, varies" if self.varies else score


def total(dollars: Iterable[float | None]) -> float | None:
    amounts = list(dollars)
    known = [amount for amount in amounts if amount is not None]
    return round(sum(known), 10) if len(known) == len(amounts) else None


def combined(runs: Sequence[CaseResult], digest: str, meaning: str) -> CaseResult:
    passes, failures = sum(run.passes for run in runs), sum(run.failures for run in runs)
    return replace(
        min(runs, key=lambda run: ("failed", "error", "passed").index(run.status)),
        seconds=round(sum(run.seconds for run in runs), 3),
        cost_usd=total(run.cost_usd for run in runs),
        reused_usd=total(run.reused_usd for run in runs),
        judges_usd=total(run.judges_usd for run in runs),
        runs=len(runs),
        passes=passes,
        failures=failures,
        varies=bool(passes and failures),
        reused=any(run.reused for run in runs),
        digest=digest,
        meaning=meaning,
    )


class Side(Struct, frozen=True, kw_only=True):
    """One side of a comparison, over the cases that both sides have a verdict for."""

    label: str
    passes: int
    runs: int  # those with a verdict
    pass_rate: float | None
    # These are totals for one run of each case. Reused replies count at their original cost, so that the two
    # sides are comparable.
    cost_usd: float | None
    judges_usd: float | None
    # None if replies were reused, since the time would be misleadingly short.
    seconds: float | None


class Change(Struct, frozen=True):
    name: str
    before: CaseResult
    after: CaseResult


class Comparison(Struct, frozen=True, kw_only=True):
    fixed: list[str]
    broken: list[str]
    # The cases in these four lists are left out of the comparison:
    added: list[str]
    removed: list[str]
    edited: list[str]
    errors: list[str]
    compared: int
    before: Side
    after: Side
    p_value: float
    within_chance: bool
    conclusion: str
    changes: list[Change]  # the broken cases, then the fixed


class EvalResult(Struct, frozen=True, kw_only=True):
    name: str
    path: str
    target: str
    cases: list[CaseResult]


class Branch(Struct, frozen=True, order=True):
    path: str
    line: int
    what: str


class EvalReport(Struct, frozen=True, kw_only=True):
    passed: int
    failed: int
    errors: int
    seconds: float
    evals: list[EvalResult]
    unreached: list[Branch]
    pass_rate: float = 0.0  # the share of all runs that passed
    cost_usd: float | None = 0.0  # all that was paid, for judges and for `--against PROFILE` too
    reused_usd: float | None = 0.0
    notes: list[str] = []
    against: Comparison | None = None


# XML 1.0 cannot hold these characters, even escaped.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit(report: EvalReport) -> bytes:
    cases = [case for each in report.evals for case in each.cases]
    root = Element("testsuites", _counts(cases), name="foldrun")
    for each in report.evals:
        suite = SubElement(root, "testsuite", _counts(each.cases), name=each.name)
        for case in each.cases:
            place = {"classname": each.name, "file": each.path, "line": str(case.line)}
            test = SubElement(suite, "testcase", place, name=case.name, time=f"{case.seconds:.3f}")
            if case.problems:
                tag = "error" if case.status == "error" else "failure"
                problem = SubElement(test, tag, message=f"expected {case.problems[0].expected}")
                problem.text = "\n\n".join(f"expected {p.expected}\ngot {p.got}" for p in case.problems)
    indent(root)
    text = _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()


def _counts(cases: Sequence[CaseResult]) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": str(sum(case.status == "failed" for case in cases)),
        "errors": str(sum(case.status == "error" for case in cases)),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
