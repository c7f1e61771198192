"""A person's files survive an agent's `Write` and `Edit`, and a test run."""

import pytest

from support.model import call
from support.shell import git, needs_sandbox


def write(text):
    return call("Write", file_path="storage/leads.csv", content=text)


def kept(project):
    return sorted(file.read_text() for file in project.root.glob(".foldrun/replaced/*/leads.csv"))


def test_write_keeps_each_version_of_a_persons_and_none_of_its_own(project, model):
    project.agent("writer", "tools: [files]")
    edit = call("Edit", file_path="storage/leads.csv", old_string="1", new_string="2")
    model.on("writer", *[write("a1"), edit, write("b"), "done"] * 3)
    project.write("storage/leads.csv", "first")
    (note,) = project.run("1. [[writer]]\n").record["notes"]
    assert note.endswith(str(next(project.root.glob(".foldrun/replaced/*/leads.csv"))))
    assert not project.run().record["notes"]
    assert model.requests[1].conversation == model.requests[5].conversation
    project.write("storage/leads.csv", "second")
    project.run()
    assert kept(project) == ["first", "second"]


@pytest.mark.parametrize("front", ["", "workdir: ."])
def test_edit_keeps_a_persons_version_unless_the_file_is_the_workdirs(project, model, front):
    project.agent("writer", f"tools: [files]\n{front}")
    paths = ["storage/leads.csv", *(["src/leads.csv"] if front else [])]
    for path in paths:
        project.write(path, f"mine in {path}")
    edits = [call("Edit", file_path=path, old_string="mine", new_string="its") for path in paths]
    model.on("writer", *edits, write("new"), "done")
    assert len(project.run("1. [[writer]]\n").record["notes"]) == 1
    assert [project.read(path) for path in paths] == ["new", "its in src/leads.csv"][: len(paths)]
    assert kept(project) == ["mine in storage/leads.csv"]


@needs_sandbox
def test_what_the_agents_command_made_of_its_file_is_its_own(project, model):
    project.agent("writer", "tools: [files, bash]")
    model.on("writer", write("a"), call("Bash", command="echo b >> storage/leads.csv"), write("c"), "done")
    project.run("1. [[writer]]\n")
    assert (project.root / "storage/leads.csv").read_text() == "c"
    assert kept(project) == []


@pytest.mark.parametrize("path", ["data/deep/ledger.csv", "ledger.csv", ".env", "linked/ledger.csv"])
def test_a_script_in_a_test_run_changes_only_copies(project, tmp_path, path):
    (tmp_path / "elsewhere").mkdir()
    (project.root / "linked").symlink_to(tmp_path / "elsewhere")
    project.write(path, "A=real\n")
    script = f"echo B=test >> workspace/{path}; cat $FOLDRUN_WORKSPACE/{path}"
    project.write("tools/t.md", f"---\ndescription: Adds.\n---\n```sh\n{script}\n```\n")
    assert project.run("1. [[tool:t]]\n", "--test").record["result"].split() == ["A=real", "B=test"]
    assert (project.root / path).read_text() == "A=real\n"
    assert not any(file.is_file() for file in project.root.glob(".foldrun/runs/*/test/**/.env"))


def test_uncommitted_work_is_not_said_to_be_on_the_branch(project, model):
    project.agent("writer", "tools: [files]\nworkdir: .\nworktree: true")
    for command in ("init", "add agents", "commit -m start"):
        git(project.root, command)
    model.on("writer", call("Write", file_path="app.py", content="x"), "done")
    run = project.run("1. [[writer]]\n")
    step = run.step("writer")
    assert "app.py" not in git(project.root, f"ls-tree {step['branch']}")
    assert run.record["notes"] == [
        f"the work is in {step['worktree']}; only what was committed is on the branch {step['branch']}"
    ]
