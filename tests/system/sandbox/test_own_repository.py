"""A confined command in a person's own repository, while they work there too."""

from pathlib import Path

import pytest

from support.shell import during, git, needs_sandbox, sh
from support.step_envs import put, step_env_in

pytestmark = needs_sandbox


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path, "home/.profile").parent))
    put(tmp_path, "desk/.foldrun/.gitignore", "*")
    root = put(tmp_path, "desk/app.py", "committed").parent
    for command in ("init -b main", "add .", "commit -m start", "tag v1", "branch feature"):
        git(root, command)
    put(root, "app.py", "stashed")
    git(root, "stash")
    return root


def test_what_a_person_does_to_their_history_during_a_call_stands(repo):
    with during(step_env_in(repo, workdir=Path("."))) as ended:
        for command in ("commit --amend -m reworded", "branch -D feature", "tag -d v1", "stash clear"):
            git(repo, command)
    assert (ended[0].code, ended[0].stderr) == (0, "")
    assert git(repo, "log --all --format=%s%d") == "reworded (HEAD -> main)\n"


def test_a_command_may_rewrite_the_history_that_it_was_granted(repo):
    git(repo, "gc -q")
    command = "git commit -q --amend -m tidied && git branch -f feature && git gc -q"
    ran = sh(step_env_in(repo, workdir=Path(".")), f"export GIT_COMMITTER_{{NAME,EMAIL}}=a; {command}")
    assert (ran.code, ran.stderr) == (0, "")
    assert git(repo, "log --branches --format=%s") == "tidied\n"


def test_a_call_stores_no_copy_of_a_persons_files(repo):
    for path in ("storage/leads.csv", "notes.txt"):
        put(repo, path, "mine")
    assert sh(step_env_in(repo, workdir=Path(".")), "true").code == 0
    assert not [
        file for file in repo.glob(".foldrun/**/*") if file.is_file() and file.read_bytes() == b"mine"
    ]


def test_a_file_that_gits_config_includes_is_read_only(repo):
    put(repo, "team.gitconfig", "# team\n")
    git(repo, "config include.path ../team.gitconfig")
    assert sh(step_env_in(repo, workdir=Path(".")), "echo '# new' >> team.gitconfig").code
    assert (repo / "team.gitconfig").read_text() == "# team\n"


@pytest.mark.parametrize("folder", ["node_modules", ".git/logs"])
def test_a_link_out_of_a_workdir_is_removed_wherever_it_is(repo, tmp_path, folder):
    ran = sh(step_env_in(repo, workdir=Path(".")), f"mkdir -p {folder}; ln -s {tmp_path}/home {folder}/x")
    assert "was removed" in ran.stderr
    assert not (repo / folder / "x").is_symlink()
