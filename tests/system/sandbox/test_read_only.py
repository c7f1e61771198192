"""A test run's unconfined processes cannot write the real workspace, and notice nothing else."""

import asyncio
import socket
import sys
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace

import pytest

from foldrun.diagnostics import Span, UserError
from foldrun.runs.preflight import require_workplaces
from foldrun.system import sandbox
from foldrun.system.run_folder import RunFolder
from foldrun.system.secrets import Secrets
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.mcp.connection import McpServer
from foldrun.workspace.plan import McpTool
from foldrun.workspace.resolving import load_plan
from support.shell import needs_sandbox, sh
from support.step_envs import put

SERVER = Path(__file__).parents[2] / "support/mcp_server.py"
REAL = ("node_modules/a", ".venv/a", "venv/a", "state/a")


@pytest.fixture
def step_env(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path, "home/a", "").parent))
    root = tmp_path / "desk"
    for path in REAL:
        put(root, path, "old")
    run = RunFolder(root, "r1", library=None, secrets=Secrets(root), date="2027-01-04", inputs={}, test=True)
    return StepEnvironment(run, "a", None)


@needs_sandbox
def test_only_the_real_workspace_is_read_only(step_env, tmp_path):
    root = step_env.run_folder.root
    refused = [*(f"$FOLDRUN_WORKSPACE/{path}" for path in REAL[:3]), f"{root}/state/a", f"{root}/new"]
    allowed = ["state/a", "outputs/a", f"{tmp_path}/ledger", f"{tmp_path}/home/a"]
    ran = sh(step_env, f"for p in {' '.join(refused + allowed)}; do echo new > $p && echo $p; done", False)
    assert ran.stdout.split() == allowed
    assert {(root / path).read_text() for path in REAL} == {"old"}
    assert (tmp_path / "ledger").read_text() == "new\n"


@needs_sandbox
def test_the_environment_stdin_and_network_are_kept(step_env):
    printed = asyncio.run(step_env.run(["env", "-0"])).stdout
    assert dict(pair.split("=", 1) for pair in printed.split("\0")[:-1]) == step_env.environment(())[0]
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}); print(input())"
        assert asyncio.run(step_env.run([sys.executable, "-c", code], stdin="hi")).stdout == "hi\n"


@needs_sandbox
@pytest.mark.parametrize(("command", "code"), [("true", 0), ("exit 143", 143), ("kill $$", -15)])
def test_exit_codes_and_signals_are_kept(step_env, command, code):
    assert sh(step_env, command, confined=False).code == code


@needs_sandbox
def test_a_process_that_times_out_may_tidy_up(step_env, monkeypatch):
    monkeypatch.setattr("foldrun.system.processes._GRACE", 10)
    command = "trap 'sleep 0.1; echo tidied; exit 7' TERM; sleep 60 & wait"
    ran = asyncio.run(step_env.shell(command, timeout=1.5))
    assert (ran.timed_out, ran.code, ran.stdout) == (True, 7, "tidied\n")


@needs_sandbox
def test_a_missing_program_is_named(step_env):
    with pytest.raises(UserError, match="cannot start no-such-program: No such file"):
        asyncio.run(step_env.run(["no-such-program"]))


@needs_sandbox
def test_an_mcp_server_cannot_write_the_real_workspace(step_env):
    run = step_env.run_folder
    start = f"echo new > {run.root}/state/a; echo new > state/a; exec {sys.executable} {SERVER}"
    tool = McpTool(
        name="s", description="", span=Span("tools/s.md"), folder=run.root, command="sh", args=("-c", start)
    )

    async def call():
        async with aclosing(McpServer(tool, run)) as server:
            return await server.call("a_b", {})

    assert asyncio.run(call()).content[0].text == "a_b"
    assert (run.root / "state/a").read_text() == "old"
    assert run.located(run.root / "state/a").read_text() == "new\n"


@pytest.mark.parametrize(
    "step", ["[[tool:script]]", "[[served]]", "[[plain]]\n   verify: true", "[[tool:sends]]", "[[plain]]"]
)
def test_with_no_sandbox_a_test_run_that_starts_a_process_is_refused(project, monkeypatch, step):
    monkeypatch.setattr(sandbox, "_problem", lambda: ("none", "get one"))
    project.script("script", "print(1)")
    project.script("sends", "print(1)", "outward: true")
    project.write("tools/server.md", "---\ndescription: Serves.\ncommand: sh\n---\n")
    project.agent("served", "tools: [server]")

    def is_refused(front, test):
        project.flow(f"{front}1. {step}\n")
        try:
            require_workplaces(load_plan(project.root, "main")[0], SimpleNamespace(test=test))
        except UserError:
            return True
        return False

    assert is_refused("", test=True) == (step not in ("[[tool:sends]]", "[[plain]]"))
    assert not is_refused("", test=False)
    assert not is_refused("---\nsandbox: off\n---\n", test=True)


def test_with_no_sandbox_the_first_process_draws_one_note(step_env, monkeypatch):
    monkeypatch.setattr(sandbox, "_problem", lambda: ("none", "get one"))
    notes = []
    step_env.run_folder.warn = notes.append
    step_env.writable("state/a")
    assert notes == []
    assert [sh(step_env, "echo hi", confined=False).stdout for _ in "12"] == ["hi\n"] * 2
    assert len(notes) == 1 and "can change real files" in notes[0]
