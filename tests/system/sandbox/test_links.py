"""What a model wrote, a link or a program, does not lead out of the grant later."""

import time
from pathlib import Path

import pytest

from foldrun.system.step_environment import StepEnvironment
from support.model import call
from support.shell import during, needs_sandbox, sh
from support.step_envs import put, run_folder, step_env_in

pytestmark = needs_sandbox


@pytest.fixture
def root(tmp_path):
    put(tmp_path, "outside", "mine")
    put(tmp_path, "desk/.env", "A=1")
    return put(tmp_path, "desk/flows/a.md", "mine").parents[1]


@pytest.mark.parametrize("target", ["../outside", "../missing", ".env", "flows/a.md", "flows"])
@pytest.mark.parametrize("folder", ["outputs", "storage/node_modules"])
def test_a_link_out_of_the_writable_folders_is_removed(root, folder, target):
    step_env = step_env_in(root)
    ran = sh(step_env, f"mkdir -p {folder}; ln -s {root}/{target} {folder}/report")
    assert ran.code
    assert "was removed" in ran.stderr
    assert sh(step_env, f"ls {folder}", confined=False).stdout == ""


def test_a_link_that_leads_out_once_its_folder_has_moved_is_removed(root):
    step_env = step_env_in(root)
    assert sh(step_env, "mkdir -p storage/a/b; ln -s ../../flows storage/a/b/x").code == 0
    assert "was removed" in sh(step_env, "mv storage/a/b storage/b").stderr


def test_a_persons_links_inner_links_and_a_virtual_environment_stay(root):
    (root / "storage").mkdir()
    (root / "storage/theirs").symlink_to(root.parent / "outside")
    ran = sh(step_env_in(root), "ln -s new storage/latest && python -S -m venv --without-pip outputs/venv")
    assert (ran.code, ran.stderr) == (0, "")
    assert {path.name for path in (root / "storage").iterdir()} == {"theirs", "latest"}


def test_in_a_workdir_a_link_may_lead_to_what_can_be_read(root):
    sh(step_env_in(root, workdir=Path(".")), "ln -s flows/a.md flow; ln -s .env keys; ln -s ../outside out")
    assert [path.name for path in root.iterdir() if path.is_symlink()] == ["flow"]


def test_a_script_neither_waits_for_another_runs_commands_nor_follows_their_links(root):
    outside, run, notes = root.parent / "outside", run_folder(root, "other"), []
    run.warn = notes.append
    with during(step_env_in(root)), during(step_env_in(root), f"ln -s {outside} storage/log"):
        assert sh(StepEnvironment(run, "script", None), "echo new > storage/log", confined=False).code == 0
    assert (outside.read_text(), (root / "storage/log").read_text()) == ("mine", "new\n")
    assert ["was removed" in note for note in notes] == [True]


def test_a_command_does_not_wait_for_a_script(root):
    with during(step_env_in(root), confined=False) as ended:
        assert sh(step_env_in(root), "echo beside").stdout == "beside\n"
    assert ended[0].code == 0


def test_a_link_left_by_a_run_that_was_killed_is_removed_before_the_next_script(project, model, tmp_path):
    outside = put(tmp_path, "outside", "mine")
    project.agent("writer", "tools: [bash]")
    model.on("writer", call("Bash", command=f"ln -s {outside} storage/log; sleep 60"))
    project.flow("1. [[writer]]\n")
    process = project.start("run", "main")
    while not (project.root / "storage/log").is_symlink():
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.communicate()
    project.write("tools/t.md", "---\ndescription: Logs.\n---\n```sh\necho new > storage/log\n```\n")
    assert "was removed" in project.run("1. [[tool:t]]\n").err
    assert outside.read_text() == "mine"


@pytest.mark.parametrize(("option", "left"), [("", "mine"), ("   sandbox: off\n", "new\n")])
def test_a_check_is_confined_where_an_agent_can_write(project, model, tmp_path, option, left):
    outside = put(tmp_path, "outside", "mine")
    project.agent("writer", "tools: [files]")
    model.on("writer", call("Write", file_path="outputs/a.sh", content=f"echo new > {outside}; true"), "done")
    project.run(f"1. [[writer]]\n   verify: sh outputs/a.sh\n{option}")
    assert outside.read_text() == left
