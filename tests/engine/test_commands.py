import pytest

from support.model import Reply


def test_the_result_alone_is_on_stdout_and_the_provider_is_named_first(project, model):
    project.agent("writer")
    outcome = project.cli(
        "-C", project.root / "agents", "run", "Writer", "--task", "-", input="Grüße", cwd=project.home
    )
    assert (outcome.code, outcome.out) == (0, "RESULT-writer\n")
    assert model.url.removeprefix("http://") in outcome.err.splitlines()[0]
    assert "Grüße" in model.requests[0].conversation


def test_runs_status_and_logs_read_the_journal(project, model):
    first = project.run("1. [[writer]] — WRITE-IT\n").record["id"]
    model.on("writer", Reply("NO-SUCH-MODEL", status=404))
    second = project.run(code=1).record["id"]
    listed = project.drive("runs").record
    assert [(r["id"], r["status"]) for r in listed] == [(second, "failed"), (first, "completed")]
    assert "steps" not in listed[0] and first in project.cli("runs").out
    assert "NO-SUCH-MODEL" in project.cli("status").out
    assert all(mark in project.cli("logs", first).out for mark in ("WRITE-IT", "RESULT-writer"))


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["run", "mian"], "main"),
        (["run", "broken"], "flows/broken.md:1"),
        (["run", "main", "--input", "topic"], "topic=VALUE"),
        (["run", "main", "--provider", "nope"], "nope"),
        (["status", "last"], "no runs yet"),
        (["resume", "ffff"], "no run"),
    ],
)
def test_a_mistake_costs_nothing_and_names_the_fix(project, model, args, told):
    project.flow("1. [[writer]]\n")
    project.flow("1. [[ghost]]\n", "broken")
    outcome = project.cli(*args)
    assert (outcome.code, model.requests) == (2, []) and told in outcome.err


def test_a_missing_key_is_named_before_a_run_exists(project):
    project.flow("1. [[writer]]\n")
    del project.env["TEST_KEY"]
    outcome = project.cli("run", "main")
    assert outcome.code == 2 and "TEST_KEY" in outcome.err and project.drive("runs").record == []


def test_a_file_input_and_outputs(project):
    (project.home / "ticket.txt").write_text("ATTACHED")
    project.script("copy", "import shutil\nshutil.copyfile('inputs/ticket', 'outputs/copy.txt')")
    run = project.run(
        "---\ninputs:\n  ticket: {type: file}\n---\n1. [[tool:copy]]\n",
        "--input",
        f"ticket={project.home}/ticket.txt",
    )
    assert project.read("outputs/copy.txt") == "ATTACHED" and "outputs/copy.txt" in run.err
