"""Runs the cases in evals/ as test runs, and compares each run with what its case expects."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import product
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from foldrun.check import check_workspace, checked_plan
from foldrun.check.selection import is_own
from foldrun.diagnostics import UserError
from foldrun.evals import coverage
from foldrun.evals.case_run import Variant, run_case, with_model
from foldrun.evals.comparison import case_digests, compare
from foldrun.evals.history import EvalHistory
from foldrun.evals.results import (
    Branch,
    CaseResult,
    Comparison,
    EvalReport,
    EvalResult,
    Setup,
    combined,
    total,
)
from foldrun.journal.store import Journal
from foldrun.runs.request import new_run_id
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.parsing.definitions import EvalCase, Prose
from foldrun.workspace.resolving import warnings_or_refusal
from foldrun.workspace.resolving.documents import LinkResolver
from foldrun.workspace.resolving.eval_rows import table_cases
from foldrun.workspace.resolving.index import IndexEntry, Lookup, Workspace
from foldrun.workspace.resolving.routes import ModelRouter

_CASES_AT_ONCE = 8
LAST = "last"


class Options(Struct, frozen=True, kw_only=True):
    setup: Setup = Setup()
    against: str | None = None  # LAST, or a profile
    repeat: int = 1
    reuse: bool = False


class EvalFile(Struct, frozen=True, kw_only=True):
    entry: IndexEntry
    variants: list[Variant]  # the variant under test, then the one for `--against PROFILE`
    cases: list[EvalCase]  # with their tasks' links expanded
    digests: dict[str, tuple[str, str]]  # by case name: the two digests from `case_digests`
    notes: list[str]


def load(root: Path, name: str | None, options: Options) -> list[EvalFile]:
    """Every eval, or the named one. All are checked first, so that a mistake costs no model call."""
    workspace = Workspace(root)
    entries = _find(workspace, name)
    findings = [finding for entry in entries for finding in check_workspace(workspace, entry.path)]
    warnings_or_refusal(findings, name or "evals")
    links, files = LinkResolver(Lookup(workspace)), []
    for entry in entries:
        definition = workspace.definition("eval", entry.path)
        ref = definition.settings.flow or definition.settings.agent
        assert ref is not None  # the check above refuses an eval that names neither
        target = f"{'flow' if definition.settings.flow else 'agent'}:{ref.name}"
        variants = list(_variants(root, target, options))
        flow, notes = variants[0].plan.flow, list[str]()
        cases = [
            *(
                replace(case, task=case.task and Prose(links.expand(case.task, None)))
                for case in definition.cases
            ),
            *table_cases(root, definition, flow, notes.append),
        ]
        digests = {case.name: case_digests(case, flow, root) for case in cases}
        files.append(EvalFile(entry=entry, variants=variants, cases=cases, digests=digests, notes=notes))
    return files


def _variants(root: Path, target: str, options: Options) -> Iterator[Variant]:
    setups = [options.setup]
    if options.against not in (None, LAST):
        setups.append(Setup(provider=options.setup.provider, profile=options.against))
    for setup in setups:
        plan, _ = checked_plan(root, target, provider=setup.provider, profile=setup.profile)
        ModelRouter(plan, setup.provider, setup.profile)  # refuses an unknown name before any case runs
        yield Variant(with_model(plan, setup.model) if setup.model else plan, setup, options.setup.profile)


def _find(workspace: Workspace, name: str | None) -> list[IndexEntry]:
    own = [entry for entry in workspace.entries("eval") if is_own(workspace, entry.path)]
    if not own:
        raise UserError("this workspace has no evals", "start one with: foldrun new eval NAME")
    if name is None:
        return own
    named = workspace.find("eval", name)
    if found := [entry for entry in own if entry in named or entry.path == name.removeprefix("./")]:
        return found
    known = [entry.name for entry in own]
    hint = suggest(name, known, f"there are: {', '.join(known[:10])}")
    raise UserError(f"no eval is named {quoted(name)}", hint)


async def evaluate(root: Path, files: list[EvalFile], options: Options) -> EvalReport:
    began = time.monotonic()
    with closing(Journal(root)) as journal:
        suites = [_Suite(journal, file, options) for file in files]
        # Workers share one iterator, so that memory does not hold a task for every case.
        pending = ((suite, *run) for suite in suites for run in suite.runs())

        async def work() -> None:
            for suite, case, sample, side in pending:
                await suite.run(case, sample, side)

        try:
            await asyncio.gather(*(work() for _ in range(_CASES_AT_ONCE)))
        except BaseException:
            for suite in suites:
                suite.history.save(None, options.setup)  # so that `--reuse` finds what was paid for
            raise
    for suite in suites:
        suite.history.save(suite.results[0], options.setup)
    return _report(suites, options, round(time.monotonic() - began, 3))


class _Suite:
    """The runs of one eval's cases."""

    def __init__(self, journal: Journal, file: EvalFile, options: Options) -> None:
        self.file, self._journal, self._options = file, journal, options
        self.history = EvalHistory(journal.folder, file.entry.path)
        self.reached: set[Branch] = set()
        self._samples: defaultdict[tuple[str, int], dict[int, CaseResult]] = defaultdict(dict)

    def runs(self) -> Iterator[tuple[EvalCase, int, int]]:
        """The sides take turns, so that a slow spell at a provider falls on both."""
        return product(self.file.cases, range(self._options.repeat), range(len(self.file.variants)))

    async def run(self, case: EvalCase, sample: int, side: int) -> None:
        reuses = self.history.runs_of(case.name, sample) if self._options.reuse else []
        self.history.add_run(case.name, sample, run_id := new_run_id())
        result, branches = await run_case(self._journal, self.file.variants[side], case, run_id, reuses)
        self._samples[case.name, side][sample] = result
        if side == 0:
            self.reached.update(branches)

    @cached_property
    def results(self) -> list[list[CaseResult]]:
        """For each side, a result for each case. Ask only once every run has ended."""
        return [
            [
                combined([run for _, run in sorted(self._samples[name, side].items())], *digests)
                for name, digests in self.file.digests.items()
            ]
            for side in range(len(self.file.variants))
        ]


def _report(suites: list[_Suite], options: Options, seconds: float) -> EvalReport:
    files = [suite.file for suite in suites]
    evals = [
        EvalResult(
            name=file.entry.name,
            path=file.entry.path,
            target=file.variants[0].plan.target,
            cases=suite.results[0],
        )
        for suite, file in zip(suites, files, strict=True)
    ]
    cases = [case for each in evals for case in each.cases]
    counts = Counter(case.status for case in cases)
    branches = {branch for file in files for branch in coverage.all_branches(file.variants[0].plan.flow)}
    paid = [case for suite in suites for side in suite.results for case in side]
    return EvalReport(
        passed=counts["passed"],
        failed=counts["failed"],
        errors=counts["error"],
        seconds=seconds,
        evals=evals,
        unreached=sorted(branches.difference(*(suite.reached for suite in suites))),
        pass_rate=sum(case.passes for case in cases) / sum(case.runs for case in cases),
        cost_usd=total(case.cost_usd for case in paid),
        reused_usd=total(case.reused_usd for case in paid),
        notes=[note for suite in suites for note in _notes(suite, options)],
        against=_comparison(suites, options) if options.against else None,
    )


def _comparison(suites: list[_Suite], options: Options) -> Comparison:
    before: dict[str, CaseResult] = {}
    after: dict[str, CaseResult] = {}
    for suite in suites:
        prefix = f"{suite.file.entry.name}: " if len(suites) > 1 else ""
        baseline = suite.history.last.cases if options.against == LAST else suite.results[1]
        before |= {prefix + case.name: case for case in baseline}
        after |= {prefix + case.name: case for case in suite.results[0]}
    if options.against == LAST:
        setups = {str(suite.history.last.setup) for suite in suites if suite.history.last.cases}
        label = _label(LAST, " or ".join(sorted(filter(None, setups))))
    else:
        label = str(suites[0].file.variants[1].setup)
    return compare(before, after, (label, _label("now", str(options.setup))))


def _label(when: str, setup: str) -> str:
    return f"{when} ({setup})" if setup else when


def _notes(suite: _Suite, options: Options) -> Iterator[str]:
    yield from suite.file.notes
    last, path = suite.history.last, suite.file.entry.path
    if last.cases and suite.history.is_outage(suite.results[0]):
        yield f"{path} had too many errors, so its previous results stay as the last"
    if options.against != LAST:
        return
    has_judge = any(check.key == "judge" for case in suite.file.cases for check in case.expect)
    if not last.cases:
        yield f"{path} has no previous results to compare with"
    elif has_judge and replace(last.setup, model=None) != replace(options.setup, model=None):
        yield f"{path} last ran with another provider or profile, so another model may have judged it"
