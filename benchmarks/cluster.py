"""Times a fan-out on a cluster. Needs `temporal` on PATH and PostgreSQL's server. Prints a markdown table.

uv run python benchmarks/cluster.py [spread] [wide]
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import HERE, model, requests_served, workspace, write

sys.path.append(str(HERE.parent / "tests"))
from support.postgres import Postgres
from support.temporal import Temporal

FOLDRUN = [sys.executable, "-m", "foldrun"]
JOBS = {  # items, the model's seconds, workers
    "spread": [(1_200, 1.0, 1), (1_200, 1.0, 3)],
    "wide": [(50_000, 0.0, 3)],
}
CALLS = 20


def start_workers(count, root, env, stack):
    logs = [root.parent / f"worker-{number}.log" for number in range(count)]
    workers = []
    for log in logs:
        with log.open("w") as output:
            command = [*FOLDRUN, "worker", "--calls", str(CALLS)]
            workers.append(stack.enter_context(subprocess.Popen(command, cwd=root, env=env, stderr=output)))
        stack.callback(workers[-1].kill)
    for worker, log in zip(workers, logs, strict=True):
        while "ready" not in log.read_text():
            if worker.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)


def measure(items, latency, workers):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(model(latency))
        postgres = stack.enter_context(Postgres(folder / "postgres"))
        temporal = Temporal(folder / "temporal")
        temporal.start()
        stack.callback(temporal.stop)
        root = folder / "workspace"
        flow = {"flows/bench.md": "1. [[editor]] — Do this part.\n   each: rows of storage/parts.csv\n"}
        write(root, workspace(url, "fan-out", items) | flow)
        # No variable of the caller's but PATH, so that no real key can be used.
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(HERE.parent),
            "FOLDRUN_TEMPORAL": temporal.address,
            "FOLDRUN_JOURNAL": postgres.new_database(),
        }
        start_workers(workers, root, env, stack)
        began = time.perf_counter()
        run = subprocess.run([*FOLDRUN, "run", "bench"], cwd=root, env=env, capture_output=True, text=True)
        wall = time.perf_counter() - began
        if run.returncode:
            sys.exit(run.stderr[-2000:])
        events = [len(history.events) for history in temporal.histories()]
        return f"{wall:.1f}", requests_served(url), len(events), max(events)


def main():
    print("| Items | Model, s | Workers | Wall, s | Model calls | Workflows | Most events in one |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or JOBS:
        for job in JOBS[name]:
            print("|", " | ".join(map(str, (*job, *measure(*job)))), "|", flush=True)


if __name__ == "__main__":
    main()
