"""Times foldrun alone on a small and a ten times larger job of each kind. Prints a markdown table.

uv run python benchmarks/scaling.py [WORD ...]     only the rows that hold one of the words
"""

import os
import shlex
import sys
import tempfile
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from harness import FOLDRUN, model, timed, workspace, write
from platformdirs import user_cache_path

RUN = [FOLDRUN, "run", "bench"]


def job(kind, size, time, *, served=None, files=None, before=None, command=RUN, exits=(0, 0), **settings):
    """`exits` has the exit codes of `before` and of `command`."""
    with (
        model(**(served or {}), tool_turns=size if kind == "tools" else 0) as url,
        tempfile.TemporaryDirectory(dir=user_cache_path("foldrun", ensure_exists=True)) as folder,
    ):
        write(Path(folder), workspace(url, kind, size, **settings) | (files or {}))
        if before:
            time(before, folder, expect=exits[0])
        return time(command, folder, expect=exits[1])


def trickle(size, time):
    return job("chain", 1, time, served={"chunks": size, "trickle": True})


def in_flight(size, time):
    command = ["sh", "-c", f"ulimit -n 1024 && exec {shlex.join(RUN)}"]
    return job("fan-out", 3 * size, time, served={"latency": 0.2}, width=size, command=command)


def skills(size, time):
    files = {f"skills/s{n}/SKILL.md": f"---\ndescription: Method {n}.\n---\nSteps.\n" for n in range(size)}
    return job("fan-out", 1_000, time, files=files)


def pdfs(size, time):
    """The model is slow enough that as many calls are in flight as foldrun allows."""
    from pypdf import PdfWriter

    def with_files(command, folder, **options):
        for number in range(size):
            writer = PdfWriter()
            writer.add_blank_page(595, 842)
            writer.add_attachment("scan", os.urandom(1_000_000))
            writer.write(Path(folder, "storage", f"{number}.pdf"))
        return time(command, folder, **options)

    flow = "1. [[editor]] — Read it.\n   each: files in storage/*.pdf\n"
    return job("fan-out", 1, with_files, served={"latency": 1}, files={"flows/bench.md": flow})


def parked(size, time):
    flow = "1. [[editor]]\n   each: rows of storage/parts.csv\n2! [[editor]]\n"
    resume = [FOLDRUN, "resume", "last"]
    return job(
        "fan-out", size, time, files={"flows/bench.md": flow}, before=RUN, command=resume, exits=(3, 3)
    )


def gates(size, time):
    """Each item waits at a gate of its own, and makes one model call once it is approved."""
    files = {
        "flows/bench.md": "1. [[flow:part]]\n   each: rows of storage/parts.csv\n",
        "flows/part.md": "1! [[editor]] — Do this part.\n",
    }
    approve = [FOLDRUN, "approve", "last", "--all"]
    return job("fan-out", size, time, files=files, before=RUN, exits=(3, 0), command=approve)


def nothing_new(size, time):
    files = {"flows/bench.md": "1. [[editor]] — Do this part.\n   each: new rows of storage/parts.csv\n"}
    return job("fan-out", size, time, files=files, before=[*RUN, "--mark-seen"])


def rows_then(steps, size, time):
    """A fan-out over the rows, and then `steps`."""
    files = {
        "flows/bench.md": f"1. [[editor]] — Do this part.\n   each: rows of storage/parts.csv\n{steps}",
        "tools/count/tool.md": "---\ndescription: Counts the rows.\nrun: count.py\n---\n",
        "tools/count/count.py": f"import json, sys\nassert len(json.load(sys.stdin)['previous']) == {size}\n"
        "print('All there.')\n",
    }
    return job("fan-out", size, time, files=files)


SECOND_STEP = "2. [[editor]] — Check this part.\n   each: results\n"


def program(body, size, time):
    head = "import asyncio\nfrom foldrun import program\n@program\nasync def bench(ctx):\n"
    files = {"bench.py": head + body.format(size=size)}
    return job("chain", 1, time, files=files, command=[FOLDRUN, "run", "bench.py"])


ASKS_IN_TURN = """
    text = "Plan."
    for _ in range({size}):
        text = await (await ctx.spawn("editor")).ask(text)
"""
ASKS_AT_ONCE = """
    editors = [await ctx.spawn("editor") for _ in range({size})]
    await asyncio.gather(*(editor.ask(f"Do part {{n}}.") for n, editor in enumerate(editors)))
"""


def after_a_run(*words, before=RUN):
    return partial(job, "fan-out", before=before, command=[FOLDRUN, *words])


def on_a_chain(*words):
    return partial(job, "chain", command=[FOLDRUN, *words])


ON_A_TERMINAL = [sys.executable, "-c", f"import os, pty; exit(os.waitstatus_to_exitcode(pty.spawn({RUN})))"]
JOBS = {
    "fan-out on Chat Completions, items": (1_000, partial(job, "fan-out")),
    "fan-out on Messages, items": (1_000, partial(job, "fan-out", wire="anthropic")),
    "fan-out on Responses, items": (1_000, partial(job, "fan-out", wire="responses")),
    "fan-out under the live view, items": (1_000, partial(job, "fan-out", command=ON_A_TERMINAL)),
    "a large CSV, rows": (10_000, partial(job, "fan-out")),
    "PDFs of 1 MB, files": (200, pdfs),
    "two steps and `save:` as CSV, rows": (
        10_000,
        partial(rows_then, f"{SECOND_STEP}   save: outputs/a.csv\n"),
    ),
    "two steps and `save:` as a workbook, rows": (
        10_000,
        partial(rows_then, f"{SECOND_STEP}   save: outputs/a.xlsx\n"),
    ),
    "two steps, then a tool step, rows": (1_000, partial(rows_then, f"{SECOND_STEP}3. [[tool:count]]\n")),
    "`fold: 50`, replies": (1_000, partial(rows_then, "2. [[editor]] — Merge.\n   fold: 50\n")),
    "nothing new, seen rows": (10_000, nothing_new),
    "a trickling stream, chunks": (200, trickle),
    "three waves under `ulimit -n 1024`, in flight": (100, in_flight),
    "chain with the default hand-off, steps": (100, partial(job, "chain", context="recent")),
    "one conversation, tool turns": (50, partial(job, "tools")),
    "fan-out of 1,000, skills": (50, skills),
    "a program's asks in turn, agents": (100, partial(program, ASKS_IN_TURN)),
    "a program's asks at once, agents": (1_000, partial(program, ASKS_AT_ONCE)),
    "`--help`, steps": (100, on_a_chain("--help")),
    "`check`, steps": (100, on_a_chain("check")),
    "`plan`, steps": (100, on_a_chain("plan", "bench")),
    "`status`, items": (1_000, after_a_run("status")),
    "`status --json`, items": (1_000, after_a_run("status", "--json")),
    "`logs`, items": (1_000, after_a_run("logs")),
    "`resume`, items": (1_000, parked),
    "`approve --all`, gates": (1_000, gates),
    "`rerun`, items": (1_000, after_a_run("rerun", "last")),
    "`--replay`, items": (
        1_000,
        after_a_run("run", "bench", "--replay", "r", before=[*RUN, "--record", "r"]),
    ),
}


def print_row(name, time):
    size, measure = JOBS[name]
    small, large = measure(size, time), measure(10 * size, time)
    cells = " | ".join(f"{taken.wall:.2f} / {taken.cpu:.2f}" for taken in (small, large))
    print(f"| {name} | {size:,} | {cells} | {large.megabytes:.0f} |", flush=True)


def main(words):
    print("| Job | Size | Wall / CPU, s | At 10 times the size | Peak MB |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as home:
        time = partial(timed, home=home)
        job("chain", 1, time)  # warms the caches
        for name in JOBS:
            if not words or any(word in name for word in words):
                # A command's peak memory starts at its parent's, which an earlier job may have raised.
                process = get_context("fork").Process(target=print_row, args=(name, time))
                process.start()
                process.join()
                if process.exitcode:
                    sys.exit(process.exitcode)


if __name__ == "__main__":
    main(sys.argv[1:])
