"""What an eval keeps between runs, in a file of its own that `prune` leaves alone."""

from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foldrun.evals.results import CaseResult, Setup
from foldrun.journal.stored import decode, digest, encode
from foldrun.system.files import write_text

_RUNS_KEPT = 8  # runs kept for each sample, so that replies can be reused after undoing a recent edit
# The share of cases that may end in an error instead of a verdict before the eval counts as an outage. It is
# not zero, since a large eval always has a few errors.
_MOST_LOST = 0.1


class Kept(Struct, frozen=True, kw_only=True):
    setup: Setup = Setup()
    cases: list[CaseResult] = []  # the results from the last time that the eval ran to the end
    runs: dict[str, dict[int, list[str]]] = {}  # their ids by case and sample, newest first


class EvalHistory:
    def __init__(self, folder: Path, eval_path: str) -> None:
        self._file = folder / "evals" / f"{digest(eval_path.encode(errors='replace'), 8)}.json"
        self.last = self._read()
        self._new_runs: list[tuple[str, int, str]] = []

    def runs_of(self, case: str, sample: int) -> list[str]:
        """A sample reuses only its own earlier runs, so that no reply stands for two samples."""
        return self.last.runs.get(case, {}).get(sample, [])

    def add_run(self, case: str, sample: int, run_id: str) -> None:
        self._new_runs.append((case, sample, run_id))

    def is_outage(self, cases: list[CaseResult]) -> bool:
        """Whether these results have too many errors to replace the previous ones."""
        judged = {case.name for case in self.last.cases if case.verdicts}
        unjudged = [case.name for case in cases if not case.verdicts]
        return len(unjudged) == len(cases) or len(judged.intersection(unjudged)) > _MOST_LOST * len(cases)

    def save(self, cases: list[CaseResult] | None, setup: Setup) -> None:
        """`cases` is None if the eval did not run to its end."""
        kept = self._read()  # again, since another command may have run this eval meanwhile
        runs = {name: dict(samples) for name, samples in kept.runs.items()}
        for case, sample, run_id in self._new_runs:
            samples = runs.setdefault(case, {})
            samples[sample] = [run_id, *samples.get(sample, ())][:_RUNS_KEPT]
        if cases is not None and not self.is_outage(cases):
            kept = Kept(setup=setup, cases=cases)
        write_text(self._file, encode(replace(kept, runs=runs)))

    def _read(self) -> Kept:
        try:
            return decode(self._file.read_text(encoding="utf-8"), Kept)
        except (FileNotFoundError, UnicodeError, msgspec.DecodeError):
            return Kept()  # a damaged file counts as none, and is replaced
