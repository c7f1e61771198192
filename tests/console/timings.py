"""Times the page of a wide run: `PYTHONPATH=tests python tests/console/timings.py 10000`."""

import shutil
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from support.model import Model
from support.project import Project


def report(name, action):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    print(f"{name}: median {median(times):.2f} s, slowest {max(times):.2f} s")


with TemporaryDirectory() as folder, Model() as model, Project(Path(folder), model) as project:
    project.write("storage/rows.csv", "name\n" + "".join(f"row {n}\n" for n in range(int(sys.argv[1]))))
    project.flow("1. [[worker]]\n   each: rows of storage/rows.csv\n2! [[editor]]\n")
    run = project.finish(project.start("run", "main", "--json"), seconds=600).record["id"]
    server = project.start("serve", "--port", 0)
    link = next(line.split()[-1] for line in server.stdout if "/sign-in" in line)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(link)
        address = f"{page.url}console/runs/{run}"
        report("the run's page", lambda: page.goto(address))
        report("100 instances", lambda: page.goto(f"{address}/instances?key=worker"))
        report("a conversation", lambda: page.goto(f"{address}/step?key=worker%237"))
    report("status --html", lambda: project.cli("status", "--html", "run.html"))
    print(f"the file has {len(project.read('run.html')):,} characters")
