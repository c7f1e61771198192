import asyncio
import os
import socket
import sys
from pathlib import Path

import pytest

from foldrun.diagnostics import UserError
from foldrun.system import sandbox
from foldrun.system.run_folder import RunFolder
from foldrun.system.secrets import Secrets
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.builtin.bash import bash_tool
from support.model import call
from support.shell import git, needs_sandbox, sh
from support.step_envs import put, run_folder, step_env_in


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path, "home/.ssh/id", "PRIVATE").parents[1]))
    root = tmp_path / "desk"
    for path in (".env", "src/.env.local", ".foldrun/journal.db", ".foldrun/runs/r0/outputs/a"):
        put(root, path, "# PRIVATE\n")
    for path in ("knowledge/a.md", "flows/a.md", "state/n", "src/app.py", "agents/worker/memory/a.md"):
        put(root, path, "old\n")
    put(root, ".foldrun/.gitignore", "*")
    return root


@pytest.fixture
def repo(root):
    for command in ("init -b main", "add knowledge flows state agents src/app.py", "commit -m start"):
        git(root, command)
    return root


def trial(root):
    return RunFolder(root, "r1", library=None, secrets=Secrets(root), date="2027-01-04", inputs={}, test=True)


@needs_sandbox
def test_writes_reach_only_the_writable_folders(root):
    paths = "storage/a ../../state/n outputs/a memory/b /tmp/a knowledge/a.md ../../flows/b x /usr/x /x"
    ran = sh(step_env_in(root), f"for p in {paths}; do echo new > $p && echo $p; done")
    assert ran.stdout.split() == paths.split()[:5]
    assert (root / "state/n").read_text() == (root / "agents/worker/memory/b").read_text() == "new\n"


@needs_sandbox
@pytest.mark.parametrize("workdir", [None, ".", "..", "src"])
def test_keys_the_journal_and_the_home_are_hidden(root, workdir):
    step_env = step_env_in(root, workdir=workdir and Path(workdir))
    ran = sh(step_env, f"grep -rh -e PRIVATE -e old {root.parent}; grep CapEff /proc/self/status")
    assert "old" in ran.stdout
    assert "PRIVATE" not in ran.stdout
    assert "0000000000000000" in ran.stdout


@needs_sandbox
@pytest.mark.parametrize("network", [False, True])
def test_the_network_needs_a_grant(root, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        ran = asyncio.run(step_env_in(root).run([sys.executable, "-c", code], confined=True, network=network))
    assert (ran.code == 0) == network
    assert ("Refused" in ran.stderr) != network


@needs_sandbox
def test_a_toolchain_in_the_home_works_without_its_credentials(root, monkeypatch):
    put(Path.home(), ".kit/bin/kit", '#!/bin/sh\ncat "$HOME"/.kit/lib/x "$HOME"/.kit/token').chmod(0o755)
    put(Path.home(), ".kit/lib/x", "library")
    put(Path.home(), ".kit/token", "PRIVATE")
    monkeypatch.setenv("PATH", f"{Path.home()}/.kit/bin:{Path.home()}:{os.environ['PATH']}")
    assert sh(step_env_in(root), "kit").stdout == "library"


@needs_sandbox
def test_git_works_and_the_sandbox_leaves_nothing_in_a_commit(repo):
    step_env = step_env_in(repo, workdir=Path("."))
    command = "echo new | tee src/app.py outputs/a workspace/state/n && git add -A && git commit -m change"
    assert (ran := sh(step_env, command)).code == 0, ran
    assert git(repo, "show --name-only --format=").split() == ["src/app.py", "state/n"]
    assert (step_env.run_folder.outputs / "a").read_text() == "new\n"
    assert not {"outputs", "workspace", "evals", ".claude"} & set(os.listdir(repo))


@needs_sandbox
@pytest.mark.parametrize(
    "path", [".git/hooks/pre-commit", ".git/config", ".git/commondir", "AGENTS.md", "evals/a", "flows/a.md"]
)
def test_hooks_config_and_definitions_cannot_be_changed_or_made(repo, path):
    top = path.partition("/")[0]
    ran = sh(
        step_env_in(repo, workdir=Path(".")), f"mv {top} moved; mkdir -p $(dirname {path}); echo NEW > {path}"
    )
    assert ran.code
    assert not (repo / "moved").exists()
    assert not (repo / path).exists() or "NEW" not in (repo / path).read_text()


@needs_sandbox
def test_a_writable_folder_that_is_a_symlink_opens_nothing(root):
    (root / "memory").symlink_to(Path.home())
    ran = sh(step_env_in(root), "cat workspace/memory/.ssh/id; echo x > workspace/memory/x; echo ran")
    assert ran.stdout == "ran\n"
    assert not (Path.home() / "x").exists()


@needs_sandbox
@pytest.mark.parametrize("test", [False, True])
@pytest.mark.parametrize("workdir", [".", "src"])
def test_a_commit_in_a_worktree_leaves_the_checkout_alone(repo, workdir, test):
    run = trial(repo) if test else run_folder(repo)
    tree = asyncio.run(run.worktree(workdir, ""))
    ran = sh(
        StepEnvironment(run, "worker", None, workdir=tree.path),
        "echo x > b && git add -A && git commit -m change",
    )
    assert (ran.code, ran.stderr) == (0, "")
    assert git(tree.path, "show --name-only --format=").split() == [str(Path(workdir, "b"))]
    assert not (repo / workdir / "b").exists()
    assert (tree.branch in git(repo, "branch")) != test


@needs_sandbox
def test_bash_reports_failure_and_ends_what_it_started(root):
    run = bash_tool(step_env_in(root)).run
    output = asyncio.run(run({"command": "setsid flock storage/lock sleep 60 & sleep 0.1; exit 3"}))
    assert output.is_error
    assert "exited with 3" in output.text
    assert sh(step_env_in(root), "flock -n storage/lock true").code == 0
    assert "timed out" in asyncio.run(run({"command": "sleep 60", "timeout": 0.1})).text
    assert len(asyncio.run(run({"command": "yes"})).text) < 200_000


def test_without_a_sandbox_the_error_says_what_to_do(root, monkeypatch):
    monkeypatch.setattr(sandbox, "_problem", sandbox._problem.__wrapped__)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv(
        "PATH", str(put(root, "bin/bwrap", "#!/bin/sh\necho no namespaces >&2; exit 1").parent)
    )
    (root / "bin/bwrap").chmod(0o755)
    with pytest.raises(
        UserError, match=r"no namespaces.*install bubblewrap.*Ubuntu 24.04.*Docker.*sandbox: off"
    ):
        sandbox.require_sandbox()


@needs_sandbox
def test_the_sandbox_that_was_probed_is_used_though_it_is_not_on_path(root, monkeypatch):
    monkeypatch.setenv("PATH", str(root))
    assert asyncio.run(step_env_in(root).run(["/bin/echo", "hello"], confined=True)).stdout == "hello\n"


def test_a_worktree_is_made_once_for_each_key(repo):
    async def make():
        return await asyncio.gather(
            *(run_folder(repo).worktree(".", key) for key in ("", "", "2/a b", "2/a.b"))
        )

    first, same, *others = asyncio.run(make())
    assert first == same
    assert first.branch == "foldrun/r1"
    assert others[0].path != others[1].path
    put(first.path, "work")
    assert (asyncio.run(make())[0].path / "work").exists()


def test_a_worktree_needs_a_repository_with_a_commit(root):
    with pytest.raises(UserError, match="needs a git repository"):
        asyncio.run(run_folder(root).worktree(".", ""))
    git(root, "init")
    with pytest.raises(UserError, match="no commit"):
        asyncio.run(run_folder(root).worktree(".", ""))


def test_a_test_run_outside_a_repository_gets_a_worktree_of_a_snapshot(root):
    put(root, "app.py")
    put(root, ".env", "KEY=1")
    tree = asyncio.run(trial(root).worktree(".", ""))
    assert tree.from_snapshot
    assert (tree.path / "app.py").exists()
    assert (tree.path / ".git").exists()
    assert not any(path.exists() for path in (tree.path / ".env", tree.path / ".foldrun", root / ".git"))


@pytest.mark.parametrize("confined", [False, pytest.param(True, marks=needs_sandbox)])
def test_a_test_run_writes_to_copies_that_a_resume_keeps(root, confined):
    step_env = StepEnvironment(trial(root), "worker", root / "agents/worker")
    command = "echo $FOLDRUN_TEST | tee $FOLDRUN_WORKSPACE/state/n memory/a.md outputs/a"
    assert sh(step_env, f"{command}; cat knowledge/a.md ../../src/app.py", confined).stdout == "1\nold\nold\n"
    resumed = StepEnvironment(trial(root), "worker", root / "agents/worker")
    for path in ("state/n", "agents/worker/memory/a.md"):
        assert resumed.writable(f"workspace/{path}").read_text() == "1\n"
        assert (root / path).read_text() == "old\n"
    assert not trial(root).deliver().copied
    assert not (root / "storage").exists()
    with pytest.raises(UserError, match="out of an agent's reach"):
        resumed.readable("workspace/.env")


@pytest.mark.parametrize("confined", [False, pytest.param(True, marks=needs_sandbox)])
@pytest.mark.parametrize("workdir", [".", "src", "../linked"])
def test_a_test_run_commits_in_a_copy(repo, workdir, confined):
    git(repo, "worktree add ../linked")
    command = "echo x > b && git add b && git -c user.name=t -c user.email=t@example.com commit -m change"
    assert (
        ran := sh(StepEnvironment(trial(repo), "worker", None, workdir=Path(workdir)), command, confined)
    ).code == 0, ran
    assert not (repo / workdir / "b").exists()
    assert "change" not in git(repo, "log --all")


@needs_sandbox
@pytest.mark.parametrize(("committed", "worktree"), [(".env", True), (".env.test", False)])
def test_a_committed_env_file_does_not_stop_commits(repo, committed, worktree):
    put(repo, committed, "A=1\n")
    git(repo, f"add {committed}")
    git(repo, "commit -m settings")
    run = run_folder(repo)
    sh(StepEnvironment(run, "reader", None), "true")
    workdir = asyncio.run(run.worktree(".", "")).path if worktree else repo
    sh(
        StepEnvironment(run, "worker", None, workdir=workdir),
        "echo x > b && git add -A && git commit -m change",
    )
    assert git(workdir, "show --name-only --format=").split() == ["b"]


@needs_sandbox
@pytest.mark.parametrize("flags", [(), ("--test",)])
def test_the_manuals_flow_commits_on_a_branch(project, model, flags):
    manual = (Path(__file__).parents[3] / "docs/confinement.md").read_text(encoding="utf-8")
    project.agent("coder", "tools: [bash]")
    project.flow(manual.split("```markdown\n")[1].split("```")[0])
    for command in ("init", "add .", "commit -m start"):
        git(project.root, command)
    command = "echo new | tee app.py outputs/summary.md && git add -A && git commit -m mended"
    model.on("coder", call("Bash", command=command), "done")
    project.run(None, *flags)
    assert ("mended" in git(project.root, "log --all")) == (not flags)
    assert (project.root / "outputs/summary.md").exists() == (not flags)
    assert not (project.root / "app.py").exists()
