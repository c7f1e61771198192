"""Times foldrun beside its peers, in turns, and prints medians as a markdown table.

uv run python benchmarks/compare.py [--runs N] [WORKLOAD ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import FOLDRUN, HERE, Timing, model, requests_served, timed, workspace, write
from platformdirs import user_cache_path
from uv import find_uv_bin

PEERS = {
    "Agno": ("agno_flows.py", ["agno==3.1.10", "openai==3.77.0"]),
    "LangGraph + SQLite": (
        "langgraph_flows.py",
        ["langgraph==1.3.6", "langchain-openai==1.8.11", "langgraph-checkpoint-sqlite==3.2.0"],
    ),
}
# name: kind, size, the model's latency, the requests that it takes
WORKLOADS = {
    "one-step": ("chain", 1, 0, 1),
    "chain-100": ("chain", 100, 0, 100),
    "tools-50": ("tools", 50, 0, 51),
    "fan-out-1000": ("fan-out", 1_000, 0.2, 1_002),
    "fan-out-10000": ("fan-out", 10_000, 0.2, 10_002),
}


def peer_python(script, packages):
    environment = user_cache_path("foldrun") / "benchmarks" / Path(script).stem
    python, uv = environment / "bin/python", find_uv_bin()
    subprocess.run(
        [uv, "venv", "-q", "--allow-existing", "--python", sys.executable, environment], check=True
    )
    subprocess.run(
        [uv, "pip", "install", "-q", "--compile-bytecode", "--python", python, *packages], check=True
    )
    return python


def measure(name, pythons, runs, home):
    kind, size, latency, requests = WORKLOADS[name]
    timings = {contender: [] for contender in ("foldrun", *PEERS)}
    with model(latency, size if kind == "tools" else 0) as url:
        for _ in range(runs):
            for contender, taken in timings.items():
                command = [FOLDRUN, "run", "bench"]
                if contender in PEERS:
                    command = [
                        pythons[contender],
                        HERE / "peers" / PEERS[contender][0],
                        kind,
                        str(size),
                        f"{url}/v1",
                    ]
                with tempfile.TemporaryDirectory(dir=home) as folder:
                    write(Path(folder), workspace(url, kind, size))
                    taken.append(timed(command, folder, home))
                if (served := requests_served(url)) != requests:
                    sys.exit(f"{contender} made {served} requests on {name}, not {requests}")
    return [Timing(*map(median, zip(*taken, strict=True))) for taken in timings.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    pythons = {name: peer_python(*peer) for name, peer in PEERS.items()}
    print(f"| Workload | foldrun | {' | '.join(PEERS)} | Agno / foldrun, wall | CPU |")
    print("|---" * 6 + "|")
    # Not /tmp, which may be in memory and would make a synced write free.
    with tempfile.TemporaryDirectory(dir=user_cache_path("foldrun")) as home:
        measure("one-step", pythons, 1, home)  # warms the disk's caches
        for name in arguments.workloads:
            rows = measure(name, pythons, 1 if name.endswith("10000") else arguments.runs, home)
            cells = [f"{row.wall:.2f} / {row.cpu:.2f} s, {row.megabytes:.0f} MB" for row in rows]
            ratios = f"{rows[1].wall / rows[0].wall:.1f}x | {rows[1].cpu / rows[0].cpu:.1f}x"
            print(f"| {name} | {' | '.join(cells)} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
