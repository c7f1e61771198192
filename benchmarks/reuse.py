"""Times a run that reuses all its replies, as the journal grows to a million earlier ones.

uv run python benchmarks/reuse.py
"""

import tempfile
from contextlib import closing
from pathlib import Path

from harness import FOLDRUN, model, requests_served, timed, workspace, write
from platformdirs import user_cache_path

from foldrun.journal.store import Journal

ITEMS = 1_000
FLOW = "---\nreuse: true\n---\n1. [[editor]] — Do this part.\n   each: rows of storage/parts.csv\n"
# How a made-up earlier run's reply is indexed: as the same request again, or as one that never comes back.
HISTORIES = {
    "the same items in every run": "request",
    "other items in every run": "substr(request, 1, 20) || (1000 + n) || substr(request, 25)",
}


def add_runs(journal, count, entry):
    """Copies the first run's replies and steps into `count` more runs."""
    db, last = journal.db, journal.db.value("SELECT max(n) FROM runs")

    def work():
        for number in range(count):
            db.change(
                "INSERT INTO runs (id, flow, status, test, listed, lineage, started_at) "
                "SELECT ?, flow, status, test, listed, ?, started_at FROM runs WHERE n = 1",
                *[f"{last + number:012x}"] * 2,
            )
        db.change(
            "INSERT INTO events (run, step, key, kind, at, data, request, original) "
            f"SELECT n, step, key, kind, at, data, {entry}, seq FROM runs CROSS JOIN events "
            "WHERE n > ? AND run = 1 AND kind = 'reply' ORDER BY n, seq",
            last,
        )
        db.change(
            "INSERT INTO steps SELECT n, key, position, fan_out, agent, steps.status, record, state "
            "FROM runs CROSS JOIN steps WHERE n > ? AND run = 1",
            last,
        )

    db.atomically(work)


def measure(url, entry, root):
    write(root, workspace(url, "fan-out", ITEMS) | {"flows/bench.md": FLOW})
    timed([FOLDRUN, "run", "bench"], root, root)
    assert requests_served(url) == ITEMS
    for more in (0, 100, 900):
        with closing(Journal(root)) as journal:
            add_runs(journal, more, entry)
        best = min(timed([FOLDRUN, "run", "bench"], root, root) for _ in range(3))
        assert requests_served(url) == 0
        yield f"{best.wall:.2f} / {best.cpu:.2f}"


def main():
    print("| Earlier replies are for | 1,000 | 100,000 | 1,000,000 |\n" + "|---" * 4 + "|")
    with model() as url:
        for name, entry in HISTORIES.items():
            with tempfile.TemporaryDirectory(dir=user_cache_path("foldrun", ensure_exists=True)) as folder:
                print(f"| {name} | {' | '.join(measure(url, entry, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
