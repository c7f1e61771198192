"""A worktree shields the real repository, which still gets the run's branch."""

import asyncio
from pathlib import Path

import pytest

from foldrun.system.paths import Access
from foldrun.system.sandbox.coding_cli import cli_rules
from foldrun.system.step_environment import StepEnvironment
from support.shell import git, needs_sandbox, sh
from support.step_envs import put, run_folder, step_env_in

TOKEN = "dummy-token-0123456789"
COMMIT = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m"
CONFINED = [False, pytest.param(True, marks=needs_sandbox)]


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path, "home/.profile").parent))
    root = put(tmp_path, "desk/app.py", "committed").parent
    for command in ("init -b main", "add .", "commit -m start", "branch feature", "tag v1"):
        git(root, command)
    put(root, "app.py", "stashed")
    git(root, "stash")
    return root


class Work:
    def __init__(self, root):
        self.run, self.notes = run_folder(root), []
        self.run.warn = self.notes.append
        self.tree = asyncio.run(self.run.worktree(".", ""))
        self.step_env = StepEnvironment(self.run, "worker", None, workdir=self.tree.path)

    def do(self, command, confined=False):
        ran = sh(self.step_env, command, confined)
        asyncio.run(self.run.copy_branch(self.tree))
        return ran


def subjects(root):
    return git(root, "log --format=%s foldrun/r1").split()


@pytest.mark.parametrize("confined", CONFINED)
@pytest.mark.parametrize(
    "command",
    [
        "git branch -D feature && git tag -d v1 && git stash clear && git gc -q --prune=now",
        f"{COMMIT} mine && git update-ref refs/heads/main HEAD",
        "rm -rf $(git rev-parse --git-common-dir)/{objects,refs}/*; true",
    ],
)
def test_the_real_history_is_untouched(repo, command, confined):
    before = git(repo, "rev-parse main feature v1 stash")
    assert (ran := Work(repo).do(command, confined)).code == 0, ran
    assert git(repo, "rev-parse main feature v1 stash") == before
    assert git(repo, "show stash:app.py") == "stashed"
    git(repo, "fsck")


@needs_sandbox
def test_the_borrowed_objects_are_read_only(repo):
    assert "Read-only" in Work(repo).do(f"rm -r {repo}/.git/objects/??", True).stderr
    git(repo, "fsck")


@pytest.mark.parametrize("confined", CONFINED)
def test_the_branch_follows_an_amend_and_a_branch_of_the_agents_own(repo, confined):
    work = Work(repo)
    work.do(f"git diff main && {COMMIT} one", confined)
    work.do(f"{COMMIT} better --amend", confined)
    assert subjects(repo) == ["better", "start"]
    work.do(f"git checkout -b fix && {COMMIT} two", confined)
    work.do("git checkout feature", confined)
    assert (subjects(repo), work.notes) == (["two", "better", "start"], [])


def test_a_persons_commit_on_the_branch_is_not_overwritten(repo):
    work = Work(repo)
    for command in ("checkout foldrun/r1", "commit --allow-empty -m theirs", "checkout main"):
        git(repo, command)
    work.do(f"{COMMIT} ours")
    assert subjects(repo) == ["theirs", "start"]
    assert str(work.tree.path) in work.notes[0]


@pytest.mark.parametrize("confined", CONFINED)
def test_the_repositorys_hooks_settings_and_ignores_hold(repo, confined):
    put(repo, ".git/hooks/pre-commit", "#!/bin/sh\necho HOOK; exit 1").chmod(0o755)
    put(repo, ".git/info/exclude", "scratch")
    git(repo, "config team.name blue")
    ran = Work(repo).do(f"touch scratch; git status -s; git config team.name; {COMMIT} one", confined)
    assert (ran.stdout, ran.stderr) == ("blue\n", "HOOK\n")


def test_a_script_can_push_with_the_repositorys_credentials(repo, tmp_path):
    git(tmp_path, "init --bare remote")
    git(repo, f"remote add origin {tmp_path / 'remote'}")
    git(repo, f"config http.extraheader {TOKEN}")
    ran = Work(repo).do(f"{COMMIT} one && git push -q origin HEAD && git config http.extraheader")
    assert ran.stdout == "[masked secret]\n"
    assert subjects(tmp_path / "remote") == ["one", "start"]
    assert not any(TOKEN.encode() in f.read_bytes() for f in repo.glob(".foldrun/**/*") if f.is_file())


@needs_sandbox
@pytest.mark.parametrize("worktree", [False, True])
def test_a_confined_command_sees_gits_config_without_its_tokens(repo, worktree):
    git(repo, f"remote add origin https://me:{TOKEN}@example.com/a.git")
    git(repo, f"config url.https://{TOKEN}@example.com/.insteadOf https://example.com/")
    git(repo, "config team.name blue")
    step_env = Work(repo).step_env if worktree else step_env_in(repo, workdir=Path("."))
    shown = sh(step_env, f"(git config --list; cat {repo}/.git/config) | tr a-z A-Z").stdout
    assert "TEAM.NAME=BLUE" in shown
    assert TOKEN.upper() not in shown


def test_a_shallow_clone_gets_its_branch(repo, tmp_path):
    git(repo, "commit --allow-empty -m second")
    git(tmp_path, f"clone --depth 1 file://{repo} shallow")
    Work(tmp_path / "shallow").do(f"{COMMIT} one")
    assert subjects(tmp_path / "shallow") == ["one", "second"]


def test_a_coding_cli_may_commit_but_not_write_the_real_repository(repo):
    work = Work(repo)
    rules, own = dict(cli_rules(work.step_env)), work.tree.checkout.with_name("run.git")
    assert rules[own] is Access.WRITE
    assert rules[own / "config"] is rules[repo / ".git/objects"] is Access.READ


@pytest.mark.parametrize("confined", CONFINED)
def test_a_committed_token_is_masked_in_what_git_shows(repo, confined):
    put(repo, ".npmrc", f"_authToken={TOKEN}")
    git(repo, "add .npmrc")
    git(repo, "commit -m token")
    (repo / ".npmrc").unlink()
    assert Work(repo).do("git show HEAD:.npmrc", confined).stdout.strip().endswith("[masked secret]")
