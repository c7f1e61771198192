"""What an eval found. `--json` prints these values as they are."""

from typing import Literal

from msgspec import Struct

Status = Literal["passed", "failed", "error"]


class Problem(Struct, frozen=True):
    expected: str
    got: str
    line: int
    error: bool = False  # there is no verdict either way


class CaseResult(Struct, frozen=True, kw_only=True):
    name: str
    line: int
    status: Status
    problems: list[Problem]
    run: str | None = None
    seconds: float = 0.0
    cost_usd: float | None = 0.0


class EvalResult(Struct, frozen=True, kw_only=True):
    name: str
    path: str
    target: str
    cases: list[CaseResult]


class Branch(Struct, frozen=True, order=True):
    path: str
    line: int
    what: str


class Report(Struct, frozen=True, kw_only=True):
    passed: int
    failed: int
    errors: int
    seconds: float
    evals: list[EvalResult]
    unreached: list[Branch]
