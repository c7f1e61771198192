import asyncio
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from foldrun.diagnostics import Span, UserError
from foldrun.tools.call import call_tool
from foldrun.tools.mcp.connection import McpServer
from foldrun.tools.mcp.tools import mcp_tools, safe_names
from foldrun.workspace.plan import McpTool
from support.model import call
from support.step_envs import put, step_env_in

SERVER = Path(__file__).parents[2] / "support/mcp_server.py"
TOKEN = "tok-8c1d55e0a7"


def use(root, body=None, **keys):
    """Connect in one task, run `body(ask, tools)`, and close in another."""
    put(root, "tools/small/server.py", SERVER.read_text())
    put(root, ".env", f"TOKEN={TOKEN}\nOPENAI_API_KEY=provider-key-1234\nUNDECLARED=1\n")
    keys = {"command": sys.executable, "args": ("server.py",)} | keys
    tool = McpTool(name="small", description="", span=Span("t.md"), folder=root / "tools/small", **keys)
    step_env = step_env_in(root)

    async def main():
        async with AsyncExitStack() as stack:
            server = McpServer(tool, step_env.run_folder)
            stack.push_async_callback(server.aclose)
            listed = await asyncio.create_task(mcp_tools(tool, server))
            tools = {each.spec.name: each for each in listed}
            return await body(lambda name: call_tool(tools[name], "{}", step_env), tools)

    return asyncio.run(main())


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_tools_results_and_environment_over_stdio(tmp_path, capfd):
    async def body(ask, tools):
        assert list(tools) == ["about", "a_b_2", "a_b", "mixed", "refuse", "die", "hang", "nap"]
        assert [name for name, tool in tools.items() if tool.read_only] == ["about"]
        assert {(tool.source, tool.outward) for tool in tools.values()} == {("small", True)}
        assert [(await ask(name)).text for name in ("a_b_2", "a_b")] == ["a.b", "a_b"]
        assert (await ask("refuse")).is_error
        return await ask("mixed"), json.loads((await ask("about")).text)

    env = {"AUTH": "Bearer ${TOKEN}", "KEY": "${OPENAI_API_KEY}"}
    args = ("server.py", "storage/new.db", ".")
    mixed, about = use(tmp_path, body, env=env, secrets=("TOKEN", "OPENAI_API_KEY"), args=args, outward=True)
    assert [attachment.media_type for attachment in mixed.attachments] == ["image/gif"]
    for part in ("hello", "3 bytes of audio/wav", "note://1:\na note", "[more](note://2)", '{"count": 2}'):
        assert part in mixed.text
    assert (about["argv"], about["cwd"]) == (["storage/new.db", "."], str(tmp_path))
    assert (about["env"]["AUTH"], about["env"]["TOKEN"]) == ("Bearer [masked secret]", "[masked secret]")
    assert not {"KEY", "OPENAI_API_KEY", "UNDECLARED", "PYTEST_CURRENT_TEST"} & about["env"].keys()
    assert capfd.readouterr() == ("", "")
    eventually(lambda: all(map(ended, about["pids"])))


def test_a_server_that_dies_or_hangs_is_started_again(tmp_path):
    async def body(ask, tools):
        return await ask("die"), await ask("hang"), await ask("a_b")

    died, hung, fine = use(tmp_path, body, secrets=("TOKEN",), timeout=0.7)
    assert died.is_error
    assert "exited with 3" in died.text
    assert "bad token [masked secret]" in died.text
    assert hung.is_error
    assert "timed out after 0.7s" in hung.text
    assert (fine.text, fine.is_error) == ("a_b", False)
    eventually(lambda: all(map(ended, json.loads((tmp_path / "hanging").read_text()))))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"command": "no-such-server"}, "no-such-server: No such file"),
        ({"command": "sh -c 'exit 5'", "args": ()}, "exited with 5"),
        (
            {"command": "sh", "args": ("-c", "echo refused $TOKEN >&2; exit 4"), "secrets": ("TOKEN",)},
            r"exited with 4; it said: refused \[masked secret\]$",
        ),
        ({"command": "cat", "args": ("/dev/zero",)}, "more than 32 MB"),
        ({"env": {"A": "${UNSET}"}}, "UNSET is not set"),
        ({"args": ("${OPENAI_API_KEY}",)}, "provider's key"),
    ],
)
def test_a_server_that_cannot_start_names_the_cause(tmp_path, keys, cause):
    with pytest.raises(UserError, match=f"small cannot start: .*{cause}"):
        use(tmp_path, **keys)


def test_a_silent_server_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr("foldrun.tools.mcp.connection.START_SECONDS", 0.2)
    with pytest.raises(UserError, match=r"no answer to the handshake in 0\.2s; it said: log in first"):
        use(tmp_path, command="sh", args=("-c", "echo log in first; cat >/dev/null; true"))


def test_http(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        process = subprocess.Popen([sys.executable, SERVER, "--http", str(descriptor)], pass_fds=[descriptor])

    async def body(ask, tools):
        with pytest.raises(TimeoutError):  # as a step's timeout does
            await asyncio.wait_for(ask("nap"), 0.1)
        return await ask("about"), await ask("die"), await ask("about")

    try:
        with pytest.raises(UserError, match="HTTP 404"):
            use(tmp_path, url=f"{url}/elsewhere")
        about, died, down = use(tmp_path, body, url=f"{url}/mcp", headers={"X-Key": "${TOKEN}"})
    finally:
        process.kill()
        process.wait()
    assert json.loads(about.text)["headers"]["x-key"] == "[masked secret]"
    assert died.is_error
    assert "failed in die" in died.text
    assert down.is_error
    assert "cannot start" in down.text
    assert url in down.text


def test_names_are_valid_and_distinct():
    names = safe_names(["é", "ü", "_", "", "x" * 70, "x" * 71, "x" * 64])
    assert list(names.values()) == ["__2", "__3", "_", "tool", "x" * 62 + "_2", "x" * 62 + "_3", "x" * 64]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_server_does_not_outlive_an_interrupted_run(project, model, how):
    project.write("tools/small.md", f"---\ndescription: Small.\ncommand: {sys.executable}\nargs: [s.py]\n---")
    project.write("s.py", SERVER.read_text())
    project.agent("worker", "tools: [small]")
    model.on("worker", call("hang"))
    process = project.start("run", "worker")
    hanging = project.root / "hanging"
    eventually(lambda: hanging.exists() and hanging.read_text())
    process.send_signal(how)
    outcome = project.finish(process)
    assert outcome.code == (130 if how == signal.SIGINT else -9)
    assert "starting with" not in outcome.err
    eventually(lambda: all(map(ended, json.loads(hanging.read_text()))))


def test_a_server_that_refuses_the_older_handshake_gets_the_newer(tmp_path):
    refusal = '{"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "no"}}'
    args = ("-c", f"read -r _; echo '{refusal}'; exec {sys.executable} {SERVER}")
    assert use(tmp_path, lambda ask, tools: ask("a_b"), command="sh", args=args).text == "a_b"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("command: sh\nargs: ['${OPENAI_API_KEY}']", "provider's key"),
        ("command: sh -c 'exit", "cannot be split into words: No closing quotation"),
    ],
    ids=["key", "quote"],
)
def test_a_step_goes_on_after_calling_a_server_whose_command_is_unusable(project, model, keys, cause):
    project.write("tools/small.md", f"---\ndescription: Small.\n{keys}\n---\n")
    project.agent("worker", "tools: [small]")
    model.on("worker", call("small"), "done")
    project.run("1. [[worker]] — work\n")
    assert cause in model.of("worker")[-1].tool_results[0]
    assert project.drive("rerun", "last").record["status"] == "completed"
