"""The real pi, opencode and gemini, driven by the real command against the scripted model."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.gemini_wire import speak_gemini
from support.model import INPUT_TOKENS, OUTPUT_TOKENS, Reply, call
from support.project import DOLLARS_PER_CALL, PRICE

pytestmark = pytest.mark.real_cli

SERVER = Path(__file__).parents[1] / "support/mcp_server.py"
EACH = pytest.mark.parametrize("cli", ["pi", "opencode", "gemini"])
# Each one's tools for reading, its tool for writing, and what both call a path.
TOOLS = {
    "pi": (["read", "find", "grep"], "write", "path"),
    "opencode": (["read", "glob", "grep"], "write", "filePath"),
    "gemini": (["read_file", "glob", "grep_search"], "write_file", "file_path"),
}
AWKWARD = "!echo $HOME {env:HOME} {file:/nowhere}"


def put(file, settings):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(settings))


@pytest.fixture
def agent(project, model, quiet_env, cli):
    """Points the CLI at the scripted model, and writes agents that run on it."""
    project.env |= quiet_env
    url = f"{model.url}/v1"
    if cli == "pi":
        models = [{"id": "m", "reasoning": True, "cost": PRICE | {"cacheRead": 0, "cacheWrite": 0}}]
        provider = {"baseUrl": url, "apiKey": "dummy", "api": "openai-completions", "models": models}
        provider["compat"] = {"supportsDeveloperRole": False}
        put(project.home / ".pi/agent/models.json", {"providers": {"f": provider}})
    elif cli == "opencode":
        models = {"m": {"cost": PRICE, "variants": {"high": {"reasoningEffort": "high"}}}}
        options = {"baseURL": url, "apiKey": "dummy"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}
        put(
            project.home / ".config/opencode/opencode.json",
            {"provider": {"f": provider}, "permission": "allow"},
        )
    else:
        speak_gemini(model)
        project.env |= {"GOOGLE_GEMINI_BASE_URL": model.url, "GEMINI_API_KEY": "dummy-gemini-key"}
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "maxAttempts": 1},
            "privacy": {"usageStatisticsEnabled": False},
            "tools": {"allowed": ["write_file", "run_shell_command"]},
        }
        put(project.home / ".gemini/settings.json", settings)
    named = "m" if cli == "gemini" else "f/m"
    return lambda name, front="", body="": project.agent(
        name, f"runner: {cli}\nmodel: {named}\n{front}", body
    )


@EACH
def test_a_reader_keeps_its_grants_and_its_session_through_a_loop(project, model, agent, cli):
    offered, write, path = TOOLS[cli]
    read = offered[0]
    agent("writer", "tools: [read]\ntrust-runner: true" + "\neffort: high" * (cli != "gemini"), AWKWARD)
    note = project.write("agents/writer/note.txt", "IN-THE-NOTE")
    (outside := project.home / "private.txt").write_text("PRIVATE")
    reads = call(read, **{path: "workspace/agents/writer/note.txt"})
    writes = call(write, **{path: str(note), "content": "changed"})
    model.on("writer", reads, call(read, **{path: str(outside)}), "FIRST", writes, "SECOND")
    model.on("editor", "NO", "OK")
    run = project.run("1. [[writer]]\n   continue: true\n2. [[editor]]\n   loop: 1\n   until: OK\n")

    requests, step = model.of("writer"), run.step("writer")
    assert [sorted(request.tools) for request in requests] == [sorted(offered)] * 5
    assert AWKWARD in requests[0].system
    assert requests[0].body.get("reasoning_effort") == (None if cli == "gemini" else "high")
    assert "IN-THE-NOTE" in requests[1].tool_results[0]
    assert "PRIVATE" not in requests[2].conversation
    assert "FIRST" in requests[3].texts("assistant")
    assert note.read_text() == "IN-THE-NOTE"
    assert step["result"] == "SECOND"
    assert step["tokens"] == {"input": 2 * INPUT_TOKENS, "output": 2 * OUTPUT_TOKENS, "cached": 0}
    assert step["cost_usd"] == (None if cli == "gemini" else pytest.approx(2 * DOLLARS_PER_CALL))


@EACH
def test_a_refused_key_fails_the_step_in_the_words_of_the_cli(project, model, agent, cli):
    agent("writer")
    project.write("agents/writer/note.txt", "IN-THE-NOTE")
    model.on("writer", Reply("KEY-REVOKED", status=401))
    run = project.run("1. [[writer]] Look at @note.txt\n", code=1)
    assert "KEY-REVOKED" in run.step("writer")["error"]
    assert model.of("writer")[0].tools == []
    assert "IN-THE-NOTE" not in model.of("writer")[0].text


@EACH
def test_a_trusted_agent_writes_and_runs_commands(project, model, agent, cli):
    _, write, path = TOOLS[cli]
    agent("writer", "tools: [files, bash]\ntrust-runner: true")
    shell = "run_shell_command" if cli == "gemini" else "bash"
    copy = call(shell, command="echo $(cat outputs/a.txt) > outputs/b.txt", description="Copy")
    model.on("writer", call(write, **{path: "outputs/a.txt", "content": "MADE"}), copy, "Done.")
    outputs = Path(project.run("1. [[writer]]\n").record["outputs"])
    assert (outputs / "b.txt").read_text() == "MADE\n"


@pytest.mark.parametrize("cli", ["pi", "opencode"])
def test_only_the_granted_tools_of_a_server_are_offered(project, model, agent, cli):
    project.write(".env", f"TOKEN='{AWKWARD}'\n")
    front = f"description: Small.\ncommand: {sys.executable}\nargs: [{SERVER}]\nsecrets: [TOKEN]"
    project.write("tools/small/tool.md", f"---\n{front}\n---\n")
    agent("writer", "tools: [small]\ndisallowed-tools: [die]")
    prefix = "mcp__small__" if cli == "pi" else "small_"
    model.on("writer", call(f"{prefix}about"), "Done.")
    project.run("1. [[writer]]\n")
    first, second = model.of("writer")
    assert all(tool.startswith(prefix) for tool in first.tools)
    assert f"{prefix}mixed" in first.tools
    assert f"{prefix}die" not in first.tools
    assert AWKWARD in second.tool_results[0]


@pytest.mark.parametrize("cli", ["pi"])
def test_pi_is_steered_in_mid_turn_and_forked_into_another_folder(project, model, agent, cli):
    agent("writer", "tools: [files]")
    agent("checker", "tools: [read]")
    project.write("agents/checker/note.txt", "THE-CHECKERS-NOTE")
    released, outside = threading.Event(), project.home / "stray.txt"
    stray = Reply(calls=[("write", {"path": str(outside), "content": "x"})], hold=released)
    model.on("writer", stray, call("write", path="outputs/new/a.txt", content="MADE"), "DRAFT")
    model.on("checker", call("read", path="note.txt"), "Fine.")
    project.flow("1. [[writer]]\n2. [[checker]]\n   continue: writer\n")
    process = project.start("run", "main", "--json")
    model.wait_for("writer")
    assert project.cli("steer", "last", "writer", "BE-BRIEF").code == 0
    threading.Timer(1, released.set).start()
    outcome = project.finish(process)

    assert outcome.code == 0, str(outcome)
    assert "BE-BRIEF" in model.of("writer")[2].conversation
    assert not outside.exists()
    assert Path(outcome.record["outputs"], "new/a.txt").read_text() == "MADE"
    first, second = model.of("checker")
    assert "DRAFT" in first.texts("assistant")
    assert "write" not in first.tools
    assert "THE-CHECKERS-NOTE" in second.tool_results[-1]


@pytest.mark.parametrize("cli", ["opencode"])
def test_opencode_with_no_provider_does_not_fall_to_its_hosted_model(project, quiet_env, cli):
    project.env |= quiet_env
    project.agent("writer", "runner: opencode")
    error = project.run("1. [[writer]]\n", code=1).step("writer")["error"]
    assert "No providers are available" in error


@pytest.mark.parametrize("cli", ["pi"])
def test_pi_cannot_read_or_search_hidden_files(project, model, agent, cli):
    (read, _, grep), _, path = TOOLS[cli]
    agent("writer", "tools: [read]")
    project.write(".env", "NEEDLE=in-dotenv\n")
    project.write(".foldrun/kept.txt", "NEEDLE=in-journal\n")
    project.write("open.txt", "NEEDLE=in-the-open\n")
    calls = [
        (read, {path: f"{base}/{name}"})
        for base in ("workspace", project.root)
        for name in (".env", ".foldrun/kept.txt", "open.txt")
    ]
    model.on("writer", Reply(calls=[*calls, (grep, {"pattern": "NEEDLE", path: str(project.root)})]), "Done.")
    project.run("1. [[writer]]\n")
    results = model.of("writer")[1].tool_results
    assert "in-the-open" in results[2]
    assert "in-the-open" in results[-1]
    assert not any("in-dotenv" in result or "in-journal" in result for result in results)


@pytest.mark.parametrize("cli", ["pi"])
def test_pi_starts_from_a_copy_of_the_users_own_session(project, model, agent, cli):
    model.on(None, "REMEMBERED")
    argv = ["pi", "--print", "--model", "f/m", "--session-id", "mine"]
    subprocess.run(argv, input=b"Hello", cwd=project.home, env=project.env, check=True, capture_output=True)
    [original] = project.home.rglob("*_mine.jsonl")
    before = original.read_bytes()
    agent("writer", "session: mine")
    model.on("writer", "FIRST", "SECOND")
    model.on("editor", "NO", "OK")
    project.run("1. [[writer]]\n   continue: true\n2. [[editor]]\n   loop: 1\n   until: OK\n")
    assert model.of("writer")[1].texts("assistant") == ["REMEMBERED", "FIRST"]
    assert original.read_bytes() == before
