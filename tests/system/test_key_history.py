"""Key files that git holds, now or in its history, are out of a confined command's reach."""

import asyncio
from pathlib import Path

import pytest

from foldrun.diagnostics import UserError
from foldrun.system.sandbox.coding_cli import refuse_keys_in_git
from foldrun.system.step_environment import StepEnvironment
from support.shell import git, needs_sandbox, sh
from support.step_envs import put, run_folder, step_env_in

OLD, NEW = "q7zk2" * 9, "w4pj8" * 9
KEY_FILES = {
    "web/.npmrc": "//example.com/:_authToken={}\n",
    "web/prod.env": "API_TOKEN={}\n",
    ".env": "OTHER_TOKEN={}\n",
    ".aws/credentials": "aws_secret_access_key = {}\n",
    "deploy/server.pem": "-----BEGIN PRIVATE KEY-----\n{}\n",
}
# Upper case gets past the masks.
READ_ALL = (
    f"(cat {' '.join(KEY_FILES)}; git log -p --all; git cat-file --batch-all-objects --batch) | tr a-z A-Z"
)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path, "home/.profile").parent))
    root = put(tmp_path, "desk/app.py", "plain code").parent
    put(root, ".foldrun/.gitignore", "*")
    git(root, "init -b main")
    for secret in (OLD, NEW):
        git(root, "gc -q")  # the old versions are packed, and the new ones loose
        for path, text in KEY_FILES.items():
            put(root, path, text.format(secret))
        git(root, "add .")
        git(root, "commit -m keys")
    return root


def step_env_of(repo, worktree, run_id="r1"):
    run = run_folder(repo, run_id)
    return StepEnvironment(
        run, "a", None, workdir=asyncio.run(run.worktree(".", "")).path if worktree else repo
    )


@needs_sandbox
@pytest.mark.parametrize("worktree", [False, True])
def test_no_version_can_be_read_and_git_still_works(repo, worktree):
    for run_id in ("r1", "r2"):
        step_env = step_env_of(repo, worktree, run_id)
        shown = sh(step_env, READ_ALL).stdout
        assert "PLAIN CODE" in shown
        assert OLD.upper() not in shown and NEW.upper() not in shown
        ran = sh(step_env, f"git diff --quiet HEAD && date > {run_id} && git add -A && git commit -qm more")
        assert (ran.code, ran.stderr) == (0, "")
        assert git(step_env.cwd, "show --name-only --format=").split() == [run_id]
    git(repo, "fsck --full")
    assert NEW in git(repo, "show HEAD:web/prod.env")
    assert {line[0] for line in git(repo, "ls-files -t").splitlines()} == {"H"}


def test_a_value_that_is_only_in_history_is_masked_for_a_script(repo):
    shown = sh(step_env_in(repo, workdir=Path(".")), "git log -p", confined=False).stdout
    assert "+API_TOKEN=[masked secret]" in shown
    assert OLD not in shown


@needs_sandbox
def test_a_file_that_is_declared_harmless_can_be_read(repo):
    git(repo, "config --add foldrun.notSecret deploy/*")
    shown = sh(step_env_of(repo, True), READ_ALL).stdout
    assert shown.startswith(f"-----BEGIN PRIVATE KEY-----\n{NEW.upper()}") and OLD.upper() in shown
    assert "API_TOKEN" not in shown


@needs_sandbox
def test_a_template_is_whole_though_a_key_file_equals_it(repo):
    put(repo, "a.env", "A=\n")
    put(repo, "b/.env.example", "A=\n")
    git(repo, "add .")
    assert sh(step_env_of(repo, False), "git show :b/.env.example").stdout == "A=\n"


def test_a_coding_cli_that_could_read_keys_in_git_is_refused(repo):
    def start(worktree, has_shell, run_id="r1"):
        asyncio.run(refuse_keys_in_git(step_env_of(repo, worktree, run_id), "codex", has_shell=has_shell))

    start(False, has_shell=False)
    with pytest.raises(UserError, match=r"history holds the key file .* foldrun\.notSecret"):
        start(True, has_shell=True)
    git(repo, "config --add foldrun.notSecret *")
    git(repo, f"remote add origin https://me:{NEW}@example.com/a.git")
    start(True, has_shell=True, run_id="r2")
    with pytest.raises(UserError, match=r"holds a credential.*worktree: true"):
        start(False, has_shell=False)
