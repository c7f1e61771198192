"""Times the pages of a wide run: `PYTHONPATH=tests python tests/console/timings.py 10000`.

One item is really run, and its row in the journal is copied for the others.
"""

import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from foldrun.journal.store import Journal
from foldrun.journal.stored import encode
from support.browser import launch, sign_in
from support.model import Model
from support.project import Project


def report(name, action):
    times = []
    for attempt in range(5):
        start = time.perf_counter()
        action(attempt)
        times.append(time.perf_counter() - start)
    print(f"{name}: first {times[0]:.2f} s, median {median(times):.2f} s")


def widen(journal, count):
    (first,) = journal.instances(1, "worker")
    rows = []
    for n in range(2, count + 1):
        item, data = {"name": f"row {n}", "size": str(n * 7919 % count)}, {"score": n % 97, "why": "a reason"}
        record = replace(first.record, key=f"worker#{n}", item=item, data=data, result=encode(data))
        position = f"{first.position.rpartition('.')[0]}.{n:07}"
        rows.append((1, record.key, position, "worker", "worker", "completed", encode(record), "{}"))
    journal.db.atomically(lambda: journal.db.insert("INSERT INTO steps VALUES {}", rows))


with TemporaryDirectory() as folder, Model() as model, Project(Path(folder), model) as project:
    project.write("storage/rows.csv", "name,size\nrow 1,1\n")
    model.on("worker", '{"score": 1, "why": "a reason"}')
    flow = "1. [[worker]]\n   each: rows of storage/rows.csv\n   output: json\n2! [[editor]]\n"
    run = project.run(flow, code=3).record["id"]
    with closing(Journal(project.root)) as journal:
        widen(journal, int(sys.argv[1]))
    server = project.start("serve", "--port", 0)
    link = next(line.split()[-1] for line in server.stdout if "/sign-in" in line)
    with sync_playwright() as playwright:
        page = launch(playwright, "chromium").new_page()
        sign_in(page, link)
        address = f"{page.url}console/runs/{run}"
        table = f"{address}/steps/worker"
        report("the run's page", lambda _: page.goto(address))
        report("a page of the table", lambda n: page.goto(f"{table}?start={n * 100}"))
        report("a new order", lambda n: page.goto(f'{table}?sort={"-" * (n % 2)}["","size"]'))
        report("an item's page", lambda _: page.goto(f"{table}%231"))
    report("status --html", lambda _: project.cli("status", "--html", "run.html"))
    print(f"the file has {len(project.read('run.html')):,} characters")
