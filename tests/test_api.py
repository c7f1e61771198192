"""The Python API, and which drivers a run imports."""

import subprocess
import sys

import pytest

import foldrun
from foldrun.journal.records import FanOutBegan
from support.project import KEY


def test_a_flow_runs_and_resumes_from_code(project, model, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    project.flow("---\ninputs:\n  words: {type: integer}\n---\n1! [[writer]]\n")
    events = []
    parked = foldrun.run("main", root=project.root, inputs={"words": 30}, on_event=events.append)
    assert (parked.status, events[0].id) == ("parked", parked.id)
    assert foldrun.resume(parked.id, {"writer": True}, root=project.root).steps[0].result == "RESULT-writer"
    with pytest.raises(foldrun.UserError, match="words"):
        foldrun.run("main", root=project.root, inputs={"words": "many"})


def test_a_resumed_fan_out_counts_the_items_that_it_had_skipped(project, model, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    project.write("storage/leads.csv", "company\nAcme\nBolt\nCord\n")
    model.on("sifter", lambda request: "Yes." if "Acme" in request.conversation else "SKIP")
    project.flow(
        "1. [[sifter]]\n   each: rows of storage/leads.csv\n   skip-if: SKIP\n"
        "2! [[writer]]\n   each: results\n"
    )
    parked, events = foldrun.run("main", root=project.root), []
    foldrun.resume(parked.id, {"writer": True}, root=project.root, on_event=events.append)
    assert [(event.done, event.total) for event in events if isinstance(event, FanOutBegan)] == [(2, 3)]


def test_a_program_runs_from_code(project):
    @foldrun.program
    async def double(ctx: foldrun.Context, n: int) -> int:
        return 2 * n

    assert foldrun.run(double, root=project.root, inputs={"n": 4}).result == "8"


def test_importing_foldrun_is_light():
    code = "import sys, typing; known = set(sys.modules); import foldrun; print(*set(sys.modules) - known)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) <= {
        "foldrun",
        "importlib",
        "importlib._bootstrap",
        "importlib._bootstrap_external",
    }


def test_every_export_resolves():
    assert all(getattr(foldrun, name) for names in foldrun._EXPORTS.values() for name in names.split())


def test_a_plain_run_imports_neither_programs_nor_the_cluster(project):
    project.flow("1. [[writer]]\n")
    command = [sys.executable, "-X", "importtime", "-m", "foldrun", "run", "main"]
    ran = subprocess.run(
        command, cwd=project.root, env=project.env, capture_output=True, text=True, check=True
    )
    assert "foldrun.drivers" in ran.stderr
    assert "foldrun.programs" not in ran.stderr
    assert "foldrun.cluster" not in ran.stderr
