"""What an eval keeps between runs, in a file of its own that `prune` leaves alone."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from foldrun.evals.results import CaseResult, Setup
from foldrun.journal.stored import decode, digest, encode
from foldrun.system.files import write_text

_RUNS_KEPT = 8  # of each sample, so that undoing a recent change costs nothing


class Kept(Struct, frozen=True, kw_only=True):
    setup: Setup = Setup()
    cases: list[CaseResult] = []  # from the last time that it ran to the end
    runs: dict[str, dict[int, list[str]]] = {}  # their ids by case and sample, newest first


class History:
    def __init__(self, folder: Path, eval_path: str) -> None:
        self._file = folder / "evals" / f"{digest(eval_path.encode(errors='replace'), 8)}.json"
        self.last = Kept()
        # A damaged file counts as none, and is replaced.
        with suppress(FileNotFoundError, UnicodeError, msgspec.DecodeError):
            self.last = decode(self._file.read_text(encoding="utf-8"), Kept)
        self._setup, self._cases = self.last.setup, self.last.cases
        self._runs = {name: dict(samples) for name, samples in self.last.runs.items()}

    def runs_of(self, case: str, sample: int) -> list[str]:
        """A sample reuses only its own earlier runs, so that no reply stands for two samples."""
        return self.last.runs.get(case, {}).get(sample, [])

    def add_run(self, case: str, sample: int, run_id: str) -> None:
        samples = self._runs.setdefault(case, {})
        samples[sample] = [run_id, *samples.get(sample, ())][:_RUNS_KEPT]

    def finish(self, cases: list[CaseResult], setup: Setup) -> None:
        """Results with no verdict at all, as in an outage, do not replace the previous ones."""
        if any(case.passes or case.failures for case in cases):
            self._setup, self._cases = setup, cases

    def save(self) -> None:
        write_text(self._file, encode(Kept(setup=self._setup, cases=self._cases, runs=self._runs)))
