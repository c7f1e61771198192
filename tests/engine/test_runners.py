"""The engine's side of a coding CLI, on a made-up one that is added as one file."""

import json
import os
import sys
import time

import pytest

from support.media import image, pdf

ROW = """
    import json
    from foldrun.messages import Usage
    from foldrun.runners.base import CommandLine, Runner
    from foldrun.runners.output import CliReport, CloseStdin, SessionOpened, ToolCalled, WriteStdin

    class Reader:
        def __init__(self, call):
            self.last = {}
        def line(self, line):
            self.last |= (said := json.loads(line) if line.startswith("{") else {})
            kinds = {"session": SessionOpened, "tool": ToolCalled, "text": lambda _: CloseStdin()}
            return [kinds[key](value) for key, value in said.items() if key in kinds]
        def steer(self, text):
            return WriteStdin(json.dumps(text) + "\\n")
        def steered(self):
            pass
        def report(self, code, stderr, files):
            error = None if "text" in self.last else stderr or "no result"
            known = {key: self.last.get(key) for key in ("session", "cost")}
            return CliReport(text=self.last.get("text", ""), error=error, usage=Usage(10, 5), **known)

    def command(call):
        keys = ("prompt", "system", "tools", "session", "fork", "new_session")
        given = {key: getattr(call, key) for key in keys}
        return CommandLine(argv=("toy",), stdin=json.dumps(given) + "\\n", interactive=True)

    RUNNER = Runner(
        name="toy", program="toy", install="build it", command=command, reader=Reader,
        slash="${plugin}-{command}", cannot_enforce=lambda tools: None,
        resumes=True, forks=True, steers=True, reports_work=True, reports_cost=True,
    )
    """
PROGRAM = """
import json, os, pathlib, sys, time
call = json.loads(input()) | {"pid": os.getpid(), "env": sorted(os.environ)}
home = pathlib.Path.home()
with open(home / "calls", "a") as log:
    print(json.dumps(call), file=log)
script = json.loads((home / "script").read_text())
act = script[min(len((home / "calls").read_text().splitlines()), len(script)) - 1]
say = lambda **said: print(json.dumps(said), flush=True)
say(session=call["session"] if call["session"] and not call["fork"] else call["new_session"])
if act == "<garbage>":
    print("\\xff not json"), print("OWN-WORDS", file=sys.stderr), sys.exit(0)
while act in ("<hang>", "<busy>"):
    act == "<busy>" and say(tool="Read")
    time.sleep(0.02)
say(text=json.loads(input()) if act == "<listen>" else act, cost=0.5)
"""


class Toy:
    def __init__(self, project):
        self.home = project.home
        project.write("../plug/toy.py", ROW)
        extend = (
            f"import foldrun.runners\nfoldrun.runners.__path__.append({str(project.root.parent / 'plug')!r})"
        )
        project.write("../site/sitecustomize.py", extend)
        self.program = project.write("../bin/toy", f"#!{sys.executable}\n{PROGRAM}")
        self.program.chmod(0o755)
        project.env["PYTHONPATH"] += f"{os.pathsep}{project.root.parent / 'site'}"
        project.env["PATH"] = f"{self.program.parent}{os.pathsep}{os.defpath}"
        project.write("AGENTS.md", "House rules.\n")
        for name in ("coder", "reviewer"):
            project.agent(name, "runner: toy\ntools: [Read]")

    def says(self, *acts):
        (self.home / "script").write_text(json.dumps(acts))

    @property
    def calls(self):
        log = self.home / "calls"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def wait_for_a_call(self):
        deadline = time.monotonic() + 20
        while not self.calls:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def toy(project):
    return Toy(project)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_loop_resumes_a_session_a_continue_forks_it_and_a_replay_runs_nothing(project, toy):
    toy.says("DRAFT-1", "TOO-LONG", "DRAFT-2", "OK", "not json", "[1]")
    flow = "1. [[coder]] — /dev:fix it now\n2. [[reviewer]]\n   loop: 1\n   until: OK\n"
    flow += "3. [[reviewer]]\n   continue: coder\n   output: json\n"
    run = project.run(flow, "--task", "THE-TASK", "--record", "../r.json")
    first, _, second, _, forked, repaired = toy.calls
    assert first["prompt"].startswith("$dev-fix it now") and "THE-TASK" in first["prompt"]
    assert all(words in first["system"] for words in ("You are coder", "Your peers: reviewer", "House rules"))
    assert (second["session"], second["fork"], "TOO-LONG" in second["prompt"]) == (
        first["new_session"],
        False,
        True,
    )
    assert (forked["session"], forked["fork"]) == (first["new_session"], True)
    assert (repaired["session"], repaired["prompt"][:12]) == (forked["new_session"], "Not accepted")
    assert run.record["cost_usd"] == 3 and "TEST_KEY" not in first["env"]
    assert project.drive("rerun", "last").record["cost_usd"] == 0
    toy.program.unlink()
    assert project.run(None, "--task", "THE-TASK", "--replay", "../r.json").record["result"] == "[1]"
    missing = project.cli("run", "main")
    assert missing.code == 2 and "toy is not on PATH" in missing.err and len(toy.calls) == 6


def test_garbage_and_a_hang_fail_the_step_and_leave_no_process(project, toy):
    toy.says("<garbage>", "<hang>")
    assert "OWN-WORDS" in project.run("1. [[coder]]\n", code=1).record["error"]
    assert "timed out" in project.run("1. [[coder]]\n   timeout: 1\n", code=1).record["error"]
    assert not any(is_alive(call["pid"]) for call in toy.calls)


def test_a_soft_limit_ends_the_turn_and_asks_for_a_report_without_tools(project, toy):
    toy.says("<busy>", "SO-FAR")
    step = project.run("1. [[coder]]\n   max-tool-calls: 3\n", code=1).step("coder")
    first, last = toy.calls
    assert (step["result"], last["tools"], last["session"]) == ("SO-FAR", [], first["new_session"])


def test_a_budget_stops_the_next_turn(project, toy):
    toy.says("done")
    assert "budget" in project.run("1. [[coder]]\n2. [[reviewer]]\n", "--budget", 0.4, code=1).record["error"]
    assert len(toy.calls) == 1


def test_a_turn_that_is_stopped_uses_up_its_budget(project, toy):
    toy.says("<hang>", "done")
    project.flow("1. [[coder]]\n")
    process = project.start("run", "main", "--budget", 1)
    toy.wait_for_a_call()
    project.drive("stop", "last")
    project.finish(process)
    assert "budget" in project.drive("resume", "last", code=1).record["error"]
    assert project.drive("resume", "last", "--budget", 2).record["result"] == "done"


def test_it_is_steered_in_mid_turn_and_resumed_in_its_session(project, toy):
    toy.says("<hang>", "<listen>")
    project.flow("1. [[coder]]\n")
    process = project.start("run", "main")
    toy.wait_for_a_call()
    project.drive("stop", "last")
    project.finish(process)
    process = project.start("resume", "last", "--json")
    while len(toy.calls) < 2:
        time.sleep(0.02)
    project.cli("steer", "last", "coder", "TURN-LEFT")
    record = project.finish(process).record
    assert "TURN-LEFT" in record["result"] and record["steering"][0]["outcome"] == "heard"
    assert toy.calls[1]["session"] == toy.calls[0]["new_session"] and "interrupted" in toy.calls[1]["prompt"]


def test_a_program_forks_the_users_own_session(project, toy):
    toy.says("one", "two")
    project.write(
        "p.py",
        """
        from foldrun import Agent, program
        @program
        async def main(ctx):
            twin = await ctx.spawn(Agent("twin", runner="toy", session=ctx.host_session))
            return [await twin.ask("a"), await twin.ask("b")]
        """,
    )
    project.drive("run", "p.py", "--host-session", "MINE")
    first, second = toy.calls
    assert (first["session"], first["fork"]) == ("MINE", True)
    assert (second["session"], second["prompt"]) == (first["new_session"], "b")


def test_a_rerun_reuses_a_cli_only_if_it_cannot_write_and_its_files_are_the_same(project, toy):
    toy.says(*["ok"] * 5)
    project.agent("coder", "runner: toy\ntools: [Read, Write]")
    project.write("app/code.py", "ONE")
    project.run("---\nworkdir: app\n---\n1. [[reviewer]]\n1. [[coder]]\n")
    assert [step["reused"] for step in project.drive("rerun", "last").record["steps"]] == [True, False]
    project.write("app/code.py", "TWO")
    assert [step["reused"] for step in project.drive("rerun", "last").record["steps"]] == [False, False]


def test_a_cli_gets_a_files_text_and_opens_a_picture_itself_if_it_may(project, toy):
    toy.says("done")
    project.write("storage/in/a.pdf", pdf(text="TOTAL"))
    project.write("storage/in/b.png", image())
    project.run("1. [[coder]]\n   each: files in storage/in\n   parallel: 1\n")
    text, picture = (call["prompt"] for call in toy.calls)
    assert "TOTAL 1" in text and "storage/in/b.png (image/png) is not shown here. Open it" in picture
    project.agent("coder", "runner: toy")
    assert "b.png is an image, which toy without" in project.run(code=1).record["error"]
