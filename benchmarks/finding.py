"""The console's lists among many runs: python benchmarks/finding.py [RUNS] [--postgres]"""

import random
import statistics
import sys
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from os import environ
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from foldrun.journal.run_labels import labels
from foldrun.journal.store import Journal
from foldrun.journal.stored import Ending, RunSpec, encode
from support.model import Model
from support.postgres import Postgres, ask
from support.project import Project
from support.served import Served

WORDS = "invoice refund shipping delay customer order label report weekly summary urgent account"
FLOWS = ["main"] * 20 + [f"flow-{number}" for number in range(20)]  # half of the runs are of one flow
STARTERS = ("schedule", "webhook", "ann", "bob")
DAYS = 60


def fill(journal, count):
    """Each run has a task of 300 characters, a result of 2 KB and a fire. The oldest is of a rare flow."""
    chance, now, runs, fires = random.Random(1), time.time(), [], []
    ending = encode(Ending(result="word " * 400))
    for number in range(count):
        run_id, flow = f"{chance.getrandbits(48):012x}", chance.choice(FLOWS) if number else "rare"
        task = f"ticket-{number}. " + " ".join(chance.choices(WORDS.split(), k=45))
        spec = RunSpec(target=flow, date="", origin=f"server: {chance.choice(STARTERS)}", task=task)
        status = chance.choices(("completed", "failed", "stopped"), (94, 5, 1))[0]
        at = now - DAYS * 86400 * (1 - number / count)
        labelled = labels(run_id, flow, spec)
        runs.append((run_id, flow, status, 0, 1, run_id, at, at + 9, chance.random() / 10, ending, *labelled))
        fires.append((flow, "webhook", now, "started", run_id, "[]"))
    columns = "id, flow, status, test, listed, lineage, started_at, ended_at, cost, ending"
    with journal.db.transaction():
        journal.db.insert(f"INSERT INTO runs ({columns}, origin, subject, words) VALUES {{}}", runs)
        journal.db.insert("INSERT INTO fires (flow, kind, at, outcome, run_id, chain) VALUES {}", fires)
    if journal.url:
        ask(journal.url, "VACUUM ANALYZE")  # as autovacuum would have done long before


def measure(served, count):
    narrow = served.new_token("narrow", "read", flows=["rare"])
    day = datetime.fromtimestamp(time.time() - DAYS * 86400 / 2, UTC).date()
    for name, path, token in [
        ("the first page", "/", ...),
        ("a page in the middle", f"/?before={count // 2}", ...),
        ("by flow", "/?flow=main", ...),
        ("by status", "/?status=stopped", ...),
        ("by who started it", "/?by=ann", ...),
        ("by day", f"/?since={day}&until={day}", ...),
        ("a common word", "/?q=refund", ...),
        ("a word of one old run", "/?q=ticket-7.", ...),
        ("a word of no run", "/?q=unheard", ...),
        ("every filter", f"/?flow=main&status=failed&by=ann&since={day}&q=urgent+order", ...),
        ("a token for one rare flow", "/", narrow),
        ("the page of a flow with half the runs", "/console/flows/main", ...),
        ("Waiting", "/console/waiting", ...),
        ("GET /runs", "/runs", ...),
        ("GET /runs, a word of one old run", "/runs?q=ticket-7.", ...),
        ("GET /totals", "/totals", ...),
        ("GET /fires, a token for one rare flow", "/fires", narrow),
    ]:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            served.get(path, token=token).raise_for_status()
            times.append(time.perf_counter() - began)
        print(f"{name}: median {statistics.median(times):.3f} s, slowest {max(times):.3f} s")


if __name__ == "__main__":
    count = int(next((word for word in sys.argv[1:] if word.isdigit()), 100_000))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        project = stack.enter_context(Project(folder, stack.enter_context(Model())))
        environ.pop("FOLDRUN_JOURNAL", None)
        if "--postgres" in sys.argv:
            url = stack.enter_context(Postgres(folder)).new_database()
            environ["FOLDRUN_JOURNAL"] = project.env["FOLDRUN_JOURNAL"] = url
        project.flow("---\ntrigger: webhook\n---\n1. [[writer]]\n")
        with closing(Journal(project.root)) as journal:
            fill(journal, count)
        measure(stack.enter_context(Served(project)), count)
