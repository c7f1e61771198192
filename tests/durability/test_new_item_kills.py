"""A run over new items, killed before and after each of its commits, and followed by a new run."""

import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from durability.ordeal import EVERY_COMMIT, KILLED, NEVER, chosen, fingerprint

from support.model import Model
from support.project import Outcome, Project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher adopts orphans as Linux does")
# One item at a time, so that every run makes the same commits.
FLOW = """
1. [[drafter]]
   each: new rows of storage/leads.csv
   key: name
   parallel: 1
2. [[tool:mail]]
   each: results
   parallel: 1
   timeout: 1m
   save: outputs/mails.csv
3. [[tool:post]]
"""
SCRIPTS = {"mail": """grep -o 'Ann\\|Bob' | head -1 >> state/sent""", "post": "echo post >> state/sent"}


@pytest.fixture
def project(tmp_path):
    with Model() as model, Project(tmp_path, model) as project:
        model.on("drafter", fingerprint)
        project.write("storage/leads.csv", "name,town\nAnn,Graz\nBob,Lyon\n")
        for name, code in SCRIPTS.items():
            project.write(f"tools/{name}.md", f"---\noutward: true\n---\n```sh\n{code}\nprintf ok\n```\n")
        project.flow(FLOW)
        yield project


def sent(project):
    return project.read("state/sent").split()


def drive(project, launcher, moment, after_a_kill):
    """Carries the job on as its owner would, until a run finds nothing new. Returns what happened."""
    tally, happened, command = project.home / "moments", Counter(), ["run", "main"]
    for folder in (".foldrun", "outputs"):
        shutil.rmtree(project.root / folder, ignore_errors=True)
    project.write("state/sent", "")
    project.model.requests.clear()
    tally.write_bytes(b"")
    while True:
        order = {"args": [*command, "--json"], "moment": moment, "seconds": None, "tally": str(tally)}
        print(json.dumps(order), file=launcher.stdin, flush=True)
        outcome = Outcome(*json.loads(launcher.stdout.readline()))
        if outcome.code == KILLED:
            happened["kills"] += 1
            command = after_a_kill
        elif outcome.code == 3:
            gate = outcome.record["waiting"][0]
            assert "cut off" in gate["question"], f"moment {moment}: {gate}"
            what = "post" if gate["agent"] == "tool:post" else "Ann" if "Ann" in gate["preview"] else "Bob"
            command = ["answer", "last", "ok"] if what in sent(project) else ["approve", "last"]
        else:
            assert outcome.code == 0 or "no runs yet" in outcome.out + outcome.err, (
                f"moment {moment}: {outcome}"
            )
            if not outcome.code and "nothing new" in " ".join(outcome.record["notes"]):
                return happened
            happened["moments"], command = happened["moments"] or tally.stat().st_size, ["run", "main"]


@pytest.mark.parametrize("after_a_kill", [["run", "main"], ["resume", "last"]], ids=["run", "resume"])
def test_a_kill_at_every_commit_loses_no_item_and_repeats_no_send(project, after_a_kill):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, Path(__file__).with_name("launcher.py")]
    with subprocess.Popen(command, cwd=project.root, env=project.env, **pipes) as launcher:
        moments, calls = drive(project, launcher, NEVER, after_a_kill)["moments"], Counter()
        for moment in chosen(range(1, moments + 1), after_a_kill[0]):
            assert drive(project, launcher, moment, after_a_kill)["kills"] == 1, f"moment {moment}"
            assert sorted(sent(project)) == ["Ann", "Bob", "post"], f"moment {moment}"
            rows = csv.DictReader(project.read("outputs/mails.csv").lstrip("\ufeff").splitlines())
            saved = [(row["name"], row["status"]) for row in rows]
            assert saved == [("Ann", "completed"), ("Bob", "completed")], f"moment {moment}"
            calls[len(project.model.requests)] += 1
    # A call is made again only if the kill falls between its reply and that reply's commit.
    assert calls.keys() <= {2, 3} and calls[3] in ({2} if EVERY_COMMIT else {0, 1, 2})
