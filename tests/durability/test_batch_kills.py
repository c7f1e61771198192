"""A batched run, killed before and after each of its commits."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from durability.ordeal import EVERY_COMMIT, KILLED, NEVER, chosen, fingerprint, without_times

from support.batches import BatchModel
from support.model import Reply
from support.project import Outcome, Project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher adopts orphans as Linux does")
# One item at a time, so that every run makes the same commits. The last one's tool turn needs a second batch.
FLOW = """
1. [[analyst]]
   each: rows of storage/regions.csv
   parallel: 1
   batch: true
"""


def reply_to(request):
    if "west" in request.conversation and not request.tool_results:
        return Reply(fingerprint(request), calls=[("Read", {"file_path": "storage/rates.txt"})])
    return fingerprint(request)


@pytest.fixture
def model():
    with BatchModel() as server:
        server.on("analyst", reply_to)
        yield server


@pytest.fixture
def project(tmp_path, model):
    with Project(tmp_path, model) as project:
        project.write("storage/regions.csv", "region\nnorth\nsouth\nwest\n")
        project.write("storage/rates.txt", "RATES")
        project.agent("analyst", "tools: [read]")
        project.flow(FLOW)
        yield project


def drive(project, launcher, moment):
    """A new run's last record, and how often it was killed."""
    model, tally, kills = project.model, project.home / "moments", 0
    shutil.rmtree(project.root / ".foldrun", ignore_errors=True)
    for state in (model.requests, model.batched, model.batches):
        state.clear()
    tally.write_bytes(b"")
    command = ["run", "main"]
    while True:
        order = {"args": [*command, "--json"], "moment": moment, "seconds": None, "tally": str(tally)}
        print(json.dumps(order), file=launcher.stdin, flush=True)
        outcome = Outcome(*json.loads(launcher.stdout.readline()))
        if outcome.code == 0:
            return without_times(outcome.record), kills
        kills += outcome.code == KILLED
        has_no_run = "no runs yet" in outcome.out + outcome.err
        assert outcome.code in (KILLED, 3) or has_no_run, f"moment {moment}: {outcome}"
        command = ["run", "main"] if has_no_run else ["resume", "last"]


@pytest.mark.parametrize("wire", ["anthropic", "openai"])
def test_a_kill_at_every_commit_gives_the_same_record_and_pays_once(project, model, wire):
    project.provider(wire)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, Path(__file__).with_name("launcher.py")]
    with subprocess.Popen(command, cwd=project.root, env=project.env, **pipes) as launcher:
        unbroken, _ = drive(project, launcher, NEVER)
        batched = sorted(map(fingerprint, model.batched))
        assert model.sizes == [2, 1] and len(model.requests) == 4
        direct_calls = Counter()
        moments = range(1, (project.home / "moments").stat().st_size + 1)
        for moment in chosen(moments, wire):
            assert drive(project, launcher, moment) == (unbroken, 1), f"killed at moment {moment}"
            assert sorted(map(fingerprint, model.batched)) == batched, f"killed at moment {moment}"
            assert model.sizes == [2, 1] and not model.files, f"killed at moment {moment}"
            direct_calls[len(model.requests) - len(model.batched)] += 1
    # As in any run, a direct call is made again if the kill falls between its reply and that reply's commit.
    assert direct_calls.keys() <= {1, 2} and direct_calls[2] in ({1} if EVERY_COMMIT else {0, 1})
