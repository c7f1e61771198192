"""A model's command loses no file, branch or stash of a person's, and no script runs beside it."""

import asyncio
from pathlib import Path

import pytest

from foldrun.system.spare_copies import SpareCopies
from foldrun.system.step_environment import StepEnvironment
from support.shell import git, needs_sandbox, sh
from support.step_envs import put, run_folder, step_env_in


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path, "home/.profile").parent))
    put(tmp_path, "desk/.foldrun/.gitignore", "*")
    return put(tmp_path, "desk/app.py", "committed").parent


@pytest.fixture
def repo(root):
    put(root, ".gitignore", "*.db\nbuild/\n")
    for command in ("init -b main", "add .", "commit -m start", "commit --allow-empty -m mine", "tag v1"):
        git(root, command)
    git(root, "branch feature")
    for text in ("older", "newer"):
        put(root, "app.py", text)
        git(root, "stash")
    return root


def by_model(root, command, run_id="r1", confined=False, **options):
    """Runs the command as `Bash` does, and gives its result and the user's notes."""
    run, notes = run_folder(root, run_id), []
    run.warn = notes.append
    step_env = StepEnvironment(run, "worker", None, **options)
    return asyncio.run(step_env.shell(command, confined=confined, by_model=True)), notes


def kept(root):
    return sorted(file.read_text() for file in root.glob(".foldrun/replaced/**/*") if file.is_file())


@pytest.mark.parametrize("confined", [False, pytest.param(True, marks=needs_sandbox)])
@pytest.mark.parametrize(
    "command", ["echo x > storage/a/b.csv", "rm -r storage/a", "sed -i s/m/n/ storage/a/*"]
)
def test_a_persons_version_is_kept(root, command, confined):
    put(root, "storage/a/b.csv", "mine")
    ran, (note,) = by_model(root, command, confined=confined)
    assert (ran.code, ran.stderr) == (0, "")
    assert Path(note.split()[-1]).read_text() == "mine"


def test_nothing_is_kept_of_an_agents_versions_or_of_keys(root):
    put(root, "storage/a", "first")
    put(root, "storage/prod.env", "A=made-up")
    by_model(root, "touch storage/a")
    assert kept(root) == []
    for number in "123":
        by_model(root, f"echo {number} | tee storage/a storage/new storage/prod.env", f"r{number}")
    put(root, "storage/a", "second")
    by_model(root, "rm storage/*")
    assert kept(root) == ["first", "second"]
    assert not list(root.glob(".foldrun/spare/*/*"))


def test_what_a_killed_command_replaced_is_kept_by_the_next(root):
    put(root, "storage/a", "mine")
    killed = SpareCopies(root / "storage", run_folder(root), is_workdir=False, but=())
    killed.take()
    killed._lock.close()
    put(root, "storage/a", "new")
    assert "killed command" in by_model(root, "true")[1][0]
    assert kept(root) == ["mine"]


def test_in_a_repository_only_what_git_lacks_is_kept(repo):
    for path in ("app.py", "notes.txt", "local.db", "build/out"):
        put(repo, path, path)
    by_model(repo, "git reset -q --hard; git clean -qfdx -e .foldrun; rm .gitignore", workdir=Path("."))
    assert kept(repo) == ["app.py", "local.db", "notes.txt"]


@needs_sandbox
@pytest.mark.parametrize(
    "command",
    [
        "git branch -D feature",
        "git branch -f feature HEAD~",
        "git commit --amend --allow-empty -m theirs",
        "git tag -d v1",
        "git stash clear",
        "rm -rf .git/*",
        "git branch -D feature; git stash clear; git reflog expire --expire=now --all; git gc --prune=now",
    ],
)
def test_a_persons_history_is_put_back(repo, command):
    def history():
        return git(repo, "for-each-ref"), git(repo, "stash list -p"), git(repo, "log -p main")

    before = history()
    ran, notes = by_model(repo, command, confined=True, workdir=Path("."))
    assert ran.code and "was put back" in ran.stderr and "was put back" in notes[-1]
    assert history() == before


@needs_sandbox
def test_the_runs_own_commits_branches_and_stashes_are_its_to_rewrite(repo):
    for command in (  # each as after a resume
        "echo 1 > app.py; git commit -qam one; git branch draft; echo 2 > app.py; git stash -q",
        "git stash pop -q; git commit -qa --amend -m two; git branch -D draft",
    ):
        ran, notes = by_model(repo, command, confined=True, workdir=Path("."))
        assert (ran.code, notes) == (0, [])
    assert git(repo, "log --format=%s").split() == ["two", "mine", "start"]
    assert git(repo, "stash list").count("\n") == 2
    git(repo, "branch -D feature")
    assert by_model(repo, "true", confined=True, workdir=Path("."))[1] == []


@needs_sandbox
def test_a_file_that_gits_config_includes_is_read_only(repo):
    put(repo, "team.gitconfig", "# team\n")
    git(repo, "config include.path ../team.gitconfig")
    assert sh(step_env_in(repo, workdir=Path(".")), "echo '# new' >> team.gitconfig").code
    assert (repo / "team.gitconfig").read_text() == "# team\n"


@needs_sandbox
@pytest.mark.parametrize("script_is_first", [True, False])
def test_a_script_never_meets_a_link_of_a_command_in_another_run(root, tmp_path, script_is_first):
    outside = put(tmp_path, "outside", "mine")
    script = "touch state/began; sleep 0.2; echo new > storage/log", False
    command = f"touch state/began; ln -sf {outside} storage/log; sleep 0.4", True

    async def start(run_id, text, confined):
        return await StepEnvironment(run_folder(root, run_id), "a", None).shell(text, confined=confined)

    async def both(first, second):
        running = asyncio.create_task(start("r1", *first))
        while not ((root / "state/began").exists() or running.done()):
            await asyncio.sleep(0.01)
        await start("r2", *second)
        assert running.done()

    asyncio.run(both(script, command) if script_is_first else both(command, script))
    assert outside.read_text() == "mine"


@needs_sandbox
@pytest.mark.parametrize("folder", ["node_modules", ".git/logs"])
def test_a_link_out_of_a_workdir_is_removed_wherever_it_is(repo, tmp_path, folder):
    ran = sh(step_env_in(repo, workdir=Path(".")), f"mkdir -p {folder}; ln -s {tmp_path}/home {folder}/x")
    assert "was removed" in ran.stderr
    assert not (repo / folder / "x").is_symlink()
