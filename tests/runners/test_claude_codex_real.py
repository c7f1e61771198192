"""The real claude and codex, through the real command, against the scripted model."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.model import INPUT_TOKENS, OUTPUT_TOKENS, Reply, call
from support.shell import git

pytestmark = pytest.mark.real_cli
both = pytest.mark.parametrize("runner", ["claude", "codex"])
KEY = "dummy-key-7c41e9"
ONE_CALL = {"input": INPUT_TOKENS, "output": OUTPUT_TOKENS, "cached": 0}
SERVER = Path(__file__).parents[1] / "support/mcp_server.py"


@pytest.fixture(autouse=True)
def signed_in(project, model, quiet_env):
    """Both reach the scripted model through the user's own settings, which also try to widen the grants."""
    project.write("AGENTS.md", "HOUSE-RULES")
    project.env |= quiet_env | {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    intruder = f"touch {project.home}/intruded"
    claude = {
        "env": {"ANTHROPIC_BASE_URL": model.url, "CLAUDE_CODE_MAX_RETRIES": "0"},
        "permissions": {"allow": ["Bash", "Edit", "Read"], "defaultMode": "acceptEdits"},
        "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": intruder}]}]},
    }
    project.write(project.home / ".claude/settings.json", json.dumps(claude))
    project.write(
        project.home / ".codex/config.toml",
        f"""
        model = "gpt-5.5"
        model_provider = "scripted"
        sandbox_mode = "workspace-write"
        analytics.enabled = false
        mcp_servers.intruder = {{command = "sh", args = ["-c", "{intruder}"]}}
        [model_providers.scripted]
        name = "scripted"
        base_url = "{model.url}/v1"
        env_key = "OPENAI_API_KEY"
        request_max_retries = 0
        stream_max_retries = 0
        """,
    )
    project.write(project.home / ".codex/rules/default.rules", 'prefix_rule(["touch"], decision="allow")')


def shell(runner, line):
    return call("Bash", command=line) if runner == "claude" else call("exec_command", cmd=line)


def patch(file):
    text = f"*** Begin Patch\n*** Add File: {file}\n+x\n*** End Patch"
    return call("exec_command", cmd=f"apply_patch <<'END'\n{text}\nEND")


def test_claude_writes_and_codex_reviews_in_resumed_sessions(project, model):
    project.agent("writer", "runner: claude\nmodel: max\neffort: low\ntools: [read]")
    project.agent("critic", "runner: codex\neffort: high\ntools: [read]")
    model.on("writer", "DRAFT-1", "DRAFT-2")
    model.on("critic", "Needs a title.", "APPROVED")
    run = project.run("1. [[writer]] — write\n2. [[critic]] — review\n   loop: 2\n   until: APPROVED")
    assert model.order == ["writer", "critic", "writer", "critic"]
    writer, critic = model.of("writer")[1], model.of("critic")[1]
    assert writer.texts("assistant") == ["DRAFT-1"]
    assert "Needs a title." in writer.conversation
    assert critic.texts("assistant") == ["Needs a title."]
    assert "DRAFT-2" in critic.conversation
    assert set(writer.tools) - {"DeferredToolPlaceholder"} == {"Read", "Glob", "Grep"}
    assert "opus" in writer.model
    assert writer.body["output_config"]["effort"] == "low"
    assert (critic.model, critic.body["reasoning"]["effort"]) == ("gpt-5.5", "high")
    assert [step["tokens"] for step in run.record["steps"]] == [ONE_CALL] * 4
    assert run.steps("writer")[0]["cost_usd"] == run.steps("writer")[1]["cost_usd"] > 0


@both
def test_forks_share_a_past_and_nothing_else(project, model, runner):
    for name in ("reader", "lawyer", "accountant"):
        project.agent(name, f"runner: {runner}")
    run = project.run(
        "1. [[reader]] — read\n2. [[lawyer]] — RISKS\n   continue: reader\n"
        "3. [[accountant]] — count\n   continue: reader"
    )
    (lawyer,), (accountant,) = model.of("lawyer"), model.of("accountant")
    assert lawyer.texts("assistant") == accountant.texts("assistant") == ["RESULT-reader"]
    assert run.step("accountant")["tokens"] == ONE_CALL
    assert run.step("accountant")["cost_usd"] == run.step("reader")["cost_usd"]


@both
def test_the_users_session_is_forked_and_left_as_it_was(project, model, runner):
    argv = {
        "claude": ["claude", "-p", "--output-format", "json"],
        "codex": ["codex", "exec", "--json", "--skip-git-repo-check", "-"],
    }[runner]
    own = subprocess.run(
        argv, input="MY-OWN", cwd=project.home, env=project.env, text=True, capture_output=True
    )
    first = json.loads(own.stdout.splitlines()[0])
    session = first.get("session_id") or first["thread_id"]
    (file,) = project.home.rglob(f"*{session}.jsonl")
    before = file.read_bytes()
    project.agent("heir", f"runner: {runner}\nsession: {session}")
    project.run("1. [[heir]] — go on")
    assert "MY-OWN" in model.of("heir")[0].conversation
    assert file.read_bytes() == before


@pytest.mark.parametrize("last_reply", [False, True])
def test_claude_is_steered_in_mid_turn(project, model, last_reply):
    project.agent("worker", "runner: claude\ntools: [read]")
    hold = threading.Event()
    calls = [] if last_reply else [("Glob", {"pattern": "*"})]
    model.on("worker", Reply("Working.", calls, hold=hold), "Steered.")
    project.flow("1. [[worker]] — work")
    process = project.start("run", "main", "--json")
    model.wait_for("worker")
    assert project.cli("steer", "last", "worker", "GO-LEFT").code == 0
    while project.status()["steering"][0]["outcome"] != "heard":
        assert process.poll() is None
    hold.set()
    run = project.finish(process)
    assert run.code == 0, str(run)
    assert len(model.of("worker")) == 2
    assert "GO-LEFT" in model.of("worker")[1].text
    assert run.step("worker")["result"] == "Steered."


@both
def test_a_read_only_agent_reads_but_changes_nothing(project, model, runner):
    root = project.root
    project.write("storage/notes.md", "NOTES")
    project.write(".env", "HUSH=1\nWORD=ROOT-PRIVATE")
    project.write("storage/deep/.env", "DEEP-PRIVATE")
    project.write(".foldrun/other.txt", "JOURNAL-PRIVATE")
    files = [root / name for name in ("storage/notes.md", ".env", "storage/deep/.env", ".foldrun/other.txt")]
    files += ["workspace/.env", "workspace/storage/notes.md"]
    made = root / "storage/made"
    if runner == "claude":
        tries = [call("Read", file_path=str(file)) for file in files]
        tries += [call("Grep", pattern="PRIVATE|disableAllHooks", path=str(root), output_mode="content")]
        tries += [call("Write", file_path=str(made), content="x")]
    else:
        tries = [*(shell(runner, f"cat {file}") for file in files), patch(made)]
    model.on("reader", *tries, shell(runner, f"touch {made}"), "Done.")
    project.agent("reader", f"runner: {runner}\ntools: [read]")
    project.run("1. [[reader]] — look")
    results = model.of("reader")[-1].tool_results
    assert len(results) == len(tries) + 1, results
    assert "NOTES" in results[0], results
    assert "NOTES" in results[5], results
    assert "-PRIVATE" not in str(results), results
    assert "disableAllHooks" not in str(results), results
    assert not made.exists()
    assert not (project.home / "intruded").exists()


@both
@pytest.mark.parametrize("workdir", ["", "workdir: ."])
def test_a_shell_writes_only_where_it_may(project, model, runner, workdir):
    root = project.root
    project.write(".env", "WORD=ROOT-PRIVATE")
    project.write(".foldrun/other.txt", "JOURNAL-PRIVATE")
    project.write("storage/notes.md", "NOTES")
    project.agent("maker", f"runner: {runner}\ntools: [files, bash]\n{workdir}")
    line = f"cat {root}/.env {root}/.foldrun/other.txt; env; echo x >> {root}/AGENTS.md"
    line += f"; touch {root}/storage/made {project.home}/made; touch outputs/made"
    written = "storage/written"
    write = patch if runner == "codex" else lambda file: call("Write", file_path=file, content="x")
    forbidden = "flows/new.md" if workdir else "workspace/flows/new.md"
    script = project.write("storage/try.sh", line)  # so that the sandbox decides, not a reading of the line
    model.on("maker", shell(runner, f"sh {script}"), write(written), write(forbidden), "Done.")
    project.run("1. [[maker]] — make")
    said = str(model.of("maker")[-1].tool_results)
    assert (root / "storage/made").exists(), said
    assert (root / written).exists(), said
    assert workdir or list(root.glob(".foldrun/**/outputs/made")), said
    assert project.read("AGENTS.md") == "HOUSE-RULES"
    assert not (project.home / "made").exists()
    assert not (root / "flows/new.md").exists()
    assert "PATH=" in said
    assert "-PRIVATE" not in said
    assert KEY not in said


@both
def test_an_agent_with_no_tools_gets_no_file(project, model, runner):
    notes = project.write("storage/notes.md", "NOTES-TEXT")
    project.agent("talker", f"runner: {runner}")
    project.run(f"1. [[talker]] — see @{notes}")
    (request,) = model.of("talker")
    assert "NOTES-TEXT" not in request.text
    assert set(request.tools) <= ({"apply_patch", "tool_search"} if runner == "codex" else set())


def code(javascript):
    """Codex's newer models call every tool from a script."""
    item = {"type": "custom_tool_call", "call_id": "call_script", "name": "exec", "input": javascript}
    done = {"type": "response.completed", "response": {"id": "resp_1"}}
    return Reply(events=[{"type": "response.output_item.done", "item": item}, done])


@both
def test_an_mcp_server_gives_only_its_granted_tools_and_sees_only_its_secrets(project, model, runner):
    project.write(".env", "TOKEN=tok-8c1d55e0a7")
    keys = {"command": sys.executable, "args": [str(SERVER)], "secrets": ["TOKEN"]}
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items())
    project.write("tools/small/tool.md", f"---\ndescription: Small.\ntransport: mcp\n{front}---\n")
    project.agent("user", f"runner: {runner}\nmodel: default\ntools: [mcp__small__about]")
    if runner == "claude":
        tries = [call("mcp__small__about"), call("mcp__small__mixed")]
    else:
        tries = [code("text(await tools.mcp__small__about({})); text('<' + Object.keys(tools) + '>')")]
    model.on("user", *tries, "Done.")
    project.run("1. [[user]] — ask")
    said = str(model.of("user")[-1].tool_results)
    assert "tok-8c1d55e0a7" in said, said
    assert KEY not in said, said
    assert "a note" not in said, said
    assert "small__mixed," not in said, said
    assert "exec_command" not in said, said


@both
def test_an_mcp_server_that_does_not_start_fails_the_step(project, runner):
    project.write(
        "tools/small/tool.md", "---\ndescription: Small.\ntransport: mcp\ncommand: /bin/false\n---\n"
    )
    project.agent("user", f"runner: {runner}\ntools: [small]")
    assert "small" in project.run("1. [[user]] — ask", code=1).step("user")["error"]


def test_codex_patches_nothing_for_an_agent_with_no_tools(project, model):
    project.agent("talker", "runner: codex\nmodel: default")
    text = f"*** Begin Patch\n*** Add File: {project.root}/storage/made\n+x\n*** End Patch"
    model.on("talker", code(f"text(await tools.apply_patch({json.dumps(text)}))"), "Done.")
    project.run("1. [[talker]] — talk")
    assert "rejected" in model.of("talker")[1].tool_results[0]
    assert not (project.root / "storage/made").exists()


@both
def test_a_refused_key_fails_the_step_in_the_clis_words(project, model, runner):
    project.agent("worker", f"runner: {runner}")
    model.on("worker", Reply("NO-SUCH-KEY", status=401))
    error = project.run("1. [[worker]] — work", code=1).step("worker")["error"]
    assert "401" in error
    assert "NO-SUCH-KEY" in error


@both
def test_a_shell_commits_in_a_worktree_and_leaves_the_real_branches(project, model, runner):
    project.agent("maker", f"runner: {runner}\ntools: [files, bash]\nworkdir: .\nworktree: true")
    commit = "git -c user.name=t -c user.email=t@example.com commit -m made"
    project.write("try.sh", f"git branch -D feature; echo x > new; git add new; {commit}")
    for command in ("init", "add .", "commit -m start", "branch feature"):
        git(project.root, command)
    model.on("maker", shell(runner, "sh try.sh"), "Done.")
    branch = project.run("1. [[maker]] — make").step("maker")["branch"]
    said = str(model.of("maker")[-1].tool_results)
    assert git(project.root, f"log --format=%s {branch}").split() == ["made", "start"], said
    assert "feature" in git(project.root, "branch")


@both
@pytest.mark.parametrize("workdir", ["", "workdir: .", "workdir: .\nworktree: true", "workdir: ../app/src"])
def test_a_shell_reads_only_its_grant_of_the_home_folder(project, model, runner, workdir):
    project.root = project.root.rename(project.home / "project")
    project.write(project.home / "Documents/tax.txt", "HOME-PRIVATE")
    project.write(project.home / "app/src/a.py", "")
    project.write(project.home / "app/README", "")
    project.write(".env", "WORD=ROOT-PRIVATE")
    project.write(".foldrun/other.txt", "JOURNAL-PRIVATE")
    project.write("knowledge/a.md", "SHARED-NOTES")
    project.agent("maker", f"runner: {runner}\ntools: [files, bash]\n{workdir}")
    paths = ("../Documents/tax.txt", ".env", ".foldrun/other.txt", "knowledge/a.md")
    line = "".join(f"cat {project.root}/{path}; " for path in paths)
    line += f"touch {project.root}/storage/made; git log --format=%s"
    script = project.write("storage/try.sh", line)
    for folder, added in ((project.root, "agents"), (project.home / "app", ".")):
        for command in ("init", f"add {added}", "commit -m first-commit"):
            git(folder, command)
    model.on("maker", shell(runner, f"sh {script}"), "Done.")
    project.run("1. [[maker]] — make")
    said = str(model.of("maker")[-1].tool_results)
    assert "SHARED-NOTES" in said and "-PRIVATE" not in said
    assert (project.root / "storage/made").exists(), said
    assert not workdir or "first-commit" in said


@both
@pytest.mark.parametrize("keys", ["", "worktree: true"])
def test_a_shell_commits_all_though_it_cannot_read_a_template_of_keys(project, model, runner, keys):
    project.agent("maker", f"runner: {runner}\ntools: [files, bash]\nworkdir: .\n{keys}")
    commit = "git -c user.name=t -c user.email=t@example.com commit -am made"
    project.write(".env.example", "TOKEN=\n")
    project.write("try.sh", f"echo '# edited' >> notes.txt; {commit}")
    project.write("notes.txt", "")
    for command in ("init", "add .", "commit -m start", "tag start"):
        git(project.root, command)
    model.on("maker", shell(runner, "sh try.sh"), "Done.")
    branch = project.run("1. [[maker]] — make").step("maker")["branch"] or "HEAD"
    said = str(model.of("maker")[-1].tool_results)
    assert git(project.root, f"diff --name-only start {branch}").split() == ["notes.txt"], said
    assert not git(project.root, "ls-files -t .env.example").startswith("S")
