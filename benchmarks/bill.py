"""What one recurring job costs on foldrun, DocETL and Curator, on a simulated provider. Linux only.

uv run python benchmarks/bill.py [--tickets N] [--peers FOLDER] [CONTENDER ...]

Tickets are sorted, and the urgent fifth get a drafted reply. The job runs three times: on the first tickets,
with a tenth more at the top of the file, and then with a changed prompt for the drafts.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from harness import FOLDRUN, HERE, timed, write
from metered_provider import PRICES, Meter, Provider
from platformdirs import user_cache_path
from uv import find_uv_bin

PEERS = {"docetl": "docetl==0.3.0", "curator": "bespokelabs-curator==0.1.31"}
# What each of foldrun's rows puts at the top of the flow.
SETTINGS = {
    "foldrun": "reuse: true\nbatch: true",
    "foldrun, only reuse": "reuse: true",
    "foldrun, only batch": "batch: true",
    "foldrun, neither": "reuse: false",
}
VOCABULARY = ("box", "bank", "size", "lost", "price", "stock", "coupon", "return", "damage", "courier")
STEPS = """\
1. [[sorter]] — Sort this ticket.
   each: rows of storage/tickets.csv
   schema: {sorted}
2. [[drafter]] — Draft the reply.
   each: results
   when: HIGH
   schema: {drafted}
   save: outputs/replies.csv
"""


def filler(seed, words):
    return " ".join(random.Random(seed).choices(VOCABULARY, k=words))


def answer(prompt):
    number = int(re.search(r"TK(\d+)", prompt)[1])
    if edition := re.search(r"style guide, edition (\d)", prompt):
        return {"reply": f"TK{number}/{edition[1]} {filler(number, 120)}"}
    return {"topic": VOCABULARY[number % 9], "priority": "LOW" if number % 5 else "HIGH"}


class Day:
    """The job's inputs on one of its three runs."""

    def __init__(self, count, edition):
        self.tickets = {f"TK{number}": filler(f"ticket {number}", 100) for number in range(count, 0, -1)}
        self.rubric = f"Give the ticket a topic and a priority, by this rubric.\n{filler('rubric', 1200)}"
        self.guide = f"Answer the ticket by the style guide, edition {edition}.\n{filler('guide', 1200)}"
        self.urgent = [name for name in self.tickets if int(name[2:]) % 5 == 0]
        self.replies = {name: f"{name}/{edition}" for name in self.urgent}

    def files(self):
        """Every contender reads the same files, which are laid out as a foldrun workspace."""
        rows = "".join(f"{name},{text}\n" for name, text in self.tickets.items())
        return {
            "storage/tickets.csv": f"id,text\n{rows}",
            "agents/sorter/agent.md": self.rubric,
            "agents/drafter/agent.md": self.guide,
        }


def floor(days):
    """The bare prompts, each asked once, in a batch."""
    meter, asked = Meter(answer), set()
    for day in days:
        meter.empty_cache()
        calls = [(day.rubric, name) for name in day.tickets] + [(day.guide, name) for name in day.urgent]
        for system, name in (call for call in calls if call not in asked):
            messages = [{"content": system}, {"content": f"Ticket {name}: {day.tickets[name]}"}]
            meter.complete({"model": "m", "messages": messages}, batched=True)
        asked.update(calls)
    return meter


def schema(*fields):
    properties = {field: {"type": "string"} for field in fields}
    return json.dumps(
        {"type": "object", "properties": properties, "required": fields, "additionalProperties": False}
    )


def workspace(url, settings):
    provider = {"name": "openai", "format": "openai", "base_url": url, "token": "none"}
    provider |= {"models": {"default": "gpt-4o-mini"}, "prices": {"gpt-4o-mini": PRICES}}
    steps = STEPS.format(sorted=schema("topic", "priority"), drafted=schema("reply"))
    return {
        "AGENTS.md": f"---\nprovider: {json.dumps(provider)}\n---\n",
        "flows/tickets.md": f"---\n{settings}\n---\n{steps}",
    }


def measure(name, days, peers, home):
    """The meter, the dollars of each run, and the CPU seconds of them all."""
    meter, totals, cpu = Meter(answer), [0.0], 0.0
    with Provider(meter) as provider, tempfile.TemporaryDirectory(dir=home) as temporary:
        folder, command = Path(temporary), [FOLDRUN, "run", "tickets", "--wait"]
        if name in PEERS:
            command = [peers / name / "bin/python", HERE / f"peers/{name}_bill.py", provider.url]
        else:
            write(folder, workspace(provider.url, SETTINGS[name]))
        for day in days:
            write(folder, day.files() | {"outputs/.keep": ""})
            (folder / "outputs/replies.csv").unlink(missing_ok=True)
            meter.empty_cache()  # a provider keeps a prefix for minutes, and these runs are days apart
            cpu += timed(command, folder, folder).cpu
            totals.append(meter.dollars)
            with open(folder / "outputs/replies.csv", encoding="utf-8-sig", newline="") as file:
                replies = {row["id"]: row["reply"].split()[0] for row in csv.DictReader(file) if row["reply"]}
            if replies != day.replies:
                sys.exit(f"{name} wrote the wrong replies")
        provider.shutdown()
    return meter, [after - before for before, after in pairwise(totals)], cpu


def install(name, folder):
    uv = find_uv_bin()
    if not (folder / name).exists():
        subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder / name], check=True)
    python = folder / name / "bin/python"
    subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "-p", python, PEERS[name]], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=[*SETTINGS, *PEERS], metavar="CONTENDER")
    parser.add_argument("--tickets", type=int, default=1000)
    parser.add_argument("--peers", type=Path, default=user_cache_path("foldrun") / "benchmarks")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        for name in PEERS.keys() & arguments.contenders:
            install(name, arguments.peers)
        # The peers may try to report to their makers, so all that follows can reach only loopback.
        again = [sys.executable, *sys.argv, "--isolated"]
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *again])
    more = arguments.tickets * 11 // 10
    days = [Day(arguments.tickets, 1), Day(more, 1), Day(more, 2)]
    least = floor(days)
    print("| | Dollars | For each run | Times the floor | Calls | CPU, s |\n" + "|---" * 6 + "|")
    print(f"| the floor | {least.dollars:.3f} | | 1 | {least.calls:,} | |", flush=True)
    home = user_cache_path("foldrun", ensure_exists=True)  # /tmp may be in memory, where a sync is free
    for name in arguments.contenders:
        meter, runs, cpu = measure(name, days, arguments.peers.absolute(), home)
        each, times = " + ".join(f"{dollars:.3f}" for dollars in runs), meter.dollars / least.dollars
        print(
            f"| {name} | {meter.dollars:.3f} | {each} | {times:.2f} | {meter.calls:,} | {cpu:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
