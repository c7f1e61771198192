import json
import subprocess
import textwrap
import threading

import pytest

from support.model import Reply, call, mark
from support.project import DOLLARS_PER_CALL


def write(project, body, arguments="", top=""):
    project.agent("writer", "tools: [read]")
    head = "import asyncio, dataclasses, pathlib\nimport foldrun\nfrom foldrun import Agent, program\n"
    body = textwrap.indent(textwrap.dedent(body), "    ")
    project.write(
        "p.py", f"{head}{textwrap.dedent(top)}\n@program\nasync def main(ctx, {arguments}):\n{body}\n"
    )


def run(project, body, *args, code=0, **parts):
    write(project, body, **parts)
    return project.drive("run", "p.py", *args, code=code)


def test_arguments_come_from_the_signature_and_are_checked_first(project, model):
    project.write("note.txt", "ATTACHED")
    arguments = "note: pathlib.Path, sizes: list[int], rounds: int = 2"
    write(
        project,
        "print('noise')\nawait ctx.spawn('writer')\nreturn [note.read_text(), sizes, rounds]",
        arguments,
    )
    assert project.cli("run", "p.py", "--input", "note=note.txt", "--input", 'sizes=["x"]').code == 2
    outcome = project.cli("run", "p.py", "--input", "note=note.txt", "--input", "sizes=[1]")
    assert json.loads(outcome.out) == ["ATTACHED", [1], 2]
    described = project.cli("describe", "p.py").record
    assert described["arguments"]["required"] == ["note", "sizes"]
    assert described["agents"][0]["name"] == "writer"


def test_describe_takes_a_flow(project):
    project.flow("---\ninputs:\n  topic: {type: string}\n---\n1. [[writer]]\n")
    described = project.cli("describe", "main").record
    assert (described["kind"], described["arguments"]["required"]) == ("flow", ["topic"])


def test_a_program_needs_no_workspace(project):
    (project.home / "alone.py").write_text(
        "from foldrun import program\n@program\nasync def f(ctx):\n    await ctx.pause()\n    return 'on'"
    )
    assert project.cli("run", "alone.py", cwd=project.home).code == 3
    assert project.cli("resume", "last", cwd=project.home).out == "on\n"


def test_a_conversation_goes_on_forks_and_compacts(project, model):
    model.on(None, "THE-SUMMARY")
    outcome = run(
        project,
        """
        writer = await ctx.spawn("writer", parent=ctx.group("ticket 1"), append_system_prompt="EXTRA")
        await writer.ask("FIRST " + "x" * 500)
        copy = await writer.fork(model="max")
        await copy.ask("FORKED")
        sizes = await writer.compact()
        await writer.ask("SECOND")
        return [sizes.before > 500, sizes.after, [agent.name for agent in ctx.agents]]
        """,
    )
    assert json.loads(outcome.record["result"]) == [True, 11, ["writer", "writer-2"]]
    _, forked, second = model.of("writer")
    assert "FIRST" in forked.conversation
    assert forked.model == "m-max"
    assert "EXTRA" in forked.system
    assert [word in second.conversation for word in ("FIRST", "FORKED", "THE-SUMMARY")] == [
        False,
        False,
        True,
    ]
    keys = ["ticket 1", *(f"ticket 1/writer{tail}" for tail in ("", "/writer-2", "@2", "@3"))]
    assert [step["key"] for step in outcome.record["steps"]] == keys
    assert "\n1          writer-2" in project.cli("status").out


def test_each_failure_is_its_own_exception_and_the_agent_stays_usable(project, model):
    answers = {
        "LIMIT": call("Glob", pattern="*"),
        "SLOW": Reply(delay=3),
        "SHAPE": "no",
        "EMPTY": "",
        "DOWN": Reply(status=400),
    }

    def reply(request):
        last = json.dumps(request.body["messages"][-1])
        return (
            "REPORT"
            if "limit" in last
            else "no"
            if "Not accepted" in last
            else next((r for k, r in answers.items() if k in last), "fine")
        )

    model.on("writer", reply)
    outcome = run(
        project,
        """
        writer, seen = await ctx.spawn("writer"), []
        asks = {"LIMIT": {"max_turns": 1}, "SLOW": {"timeout": 0.3}, "SHAPE": {"output": int}}
        asks |= {"EMPTY": {}, "DOWN": {}}
        for prompt, options in asks.items():
            try:
                await writer.ask(prompt, **options)
            except foldrun.CallFailed as failure:
                seen.append([type(failure).__name__, failure.report])
        await ctx.pause()
        return [seen, await writer.ask("Last.")]
        """,
        code=3,
    )
    assert outcome.record["waiting"][0]["kind"] == "pause"
    asked = len(model.requests)
    seen, last = json.loads(project.drive("resume", "last").record["result"])
    names = ["LimitReached", "TimedOut", "InvalidOutput", "UnusableReply", "ProviderFailed"]
    assert ([name for name, _ in seen], seen[0][1], last) == (names, "REPORT", "fine")
    assert len(model.requests) == asked + 1
    assert "REPORT" in model.requests[-1].conversation


def test_typed_results(project, model):
    pytest.importorskip("pydantic")
    model.on("writer", '{"n": 3}')
    top = "import pydantic\n@dataclasses.dataclass\nclass A:\n    n: int\n"
    top += "class B(pydantic.BaseModel):\n    n: int\n"
    body = "w = await ctx.spawn('writer')\n"
    body += "return [repr(await w.ask('?', output=t)) for t in (A, B, {'type': 'object'})]"
    assert json.loads(run(project, body, top=top).record["result"]) == ["A(n=3)", "B(n=3)", "{'n': 3}"]


def test_a_program_that_raises_shows_its_own_frames_and_is_resumed_as_edited(project, model):
    asks = "w = await ctx.spawn('writer')\nawait w.ask('ONE')\nawait w.ask('{}')\nawait w.ask('THREE')\n"
    error = run(project, asks.format("TWO") + "1 / 0", code=1).record["error"]
    assert error.startswith("ZeroDivisionError")
    assert "p.py:" in error
    assert "programs/" not in error
    write(project, asks.format("CHANGED") + "return 'mended'")
    assert project.drive("resume", "last").record["result"] == "mended"
    assert len(model.requests) == 5
    assert "TWO" not in model.requests[-1].conversation
    assert "asks writer something different" in project.cli("logs").out


def test_results_match_their_calls_whatever_order_they_finish_in(project, model):
    numbers = iter(range(100))
    model.on("writer", lambda r: Reply(f"R{next(numbers)}", delay=0.2 if "slow" in r.conversation else 0))
    body = """
        async def branch(speed):
            await (await ctx.spawn("writer")).ask(speed)
            return await (await ctx.spawn("writer")).ask("the same")
        results = await asyncio.gather(branch("slow"), branch("quick"))
        await ctx.ask_user("Go on?", context=str(results))
        return str(results)
        """
    (gate,) = run(project, body, code=3).record["waiting"]
    assert project.drive("answer", "last", "yes").record["result"] == gate["preview"] == "['R3', 'R2']"
    assert len(model.requests) == 4


def test_several_questions_are_answered_at_once_and_work_in_flight_is_kept(project, model):
    model.on("writer", Reply("KEPT", delay=0.3))
    body = """
        writer = await ctx.spawn("writer")
        questions = ctx.ask_user("A?", key="a"), ctx.ask_user("B?", key="b")
        return await asyncio.gather(*questions, writer.ask("work"))
        """
    assert len(run(project, body, code=3).record["waiting"]) == 2
    assert project.cli("resume", "last", "--answers", '{"a": "1", "c": "2"}').code == 2
    assert len(project.status()["waiting"]) == 2
    result = project.drive("resume", "last", "--answers", '{"a": "one", "b": 2}').record["result"]
    assert json.loads(result) == ["one", "2", "KEPT"]
    assert len(model.requests) == 1


def test_once_acts_once_across_a_crash_and_a_rerun_and_not_in_a_test(project):
    top = """
        import os
        def send():
            open("sent", "a").write("x")
            if os.path.exists("crash"):
                os._exit(9)
            return {"id": 7}
        """
    write(project, "await ctx.once('mail', send)\nreturn await ctx.once('mail', send)", top=top)
    project.drive("run", "p.py", "--test")
    project.drive("run", "p.py")
    assert project.drive("rerun", "last").record["result"] == '{"id":7}'
    assert project.read("sent") == "x"
    project.write("crash", "")
    assert project.cli("run", "p.py").code == 9
    project.drive("resume", "last", code=3)
    assert project.drive("answer", "last", "went").record["result"] == "went"
    assert project.read("sent") == "xx"


def test_a_flow_inside_a_program_keeps_its_gates_and_the_budget(project, model):
    project.flow("---\ninputs:\n  topic: {type: string}\n---\n1. [[scout]]\n2! [[editor]]\n")
    body = "return await ctx.flow('main', 'THE-TASK', inputs={'topic': 'RAIN'})"
    run(project, body, "--budget", DOLLARS_PER_CALL, code=3)
    assert all(word in model.requests[0].conversation for word in ("THE-TASK", "RAIN"))
    assert "budget" in project.drive("approve", "last", code=1).record["error"]
    assert project.drive("resume", "last", "--budget", 1).record["result"] == "RESULT-editor"


def test_messages_wait_for_a_stopped_agent_and_steering_reaches_a_spawned_one(project, model):
    release = threading.Event()
    model.on("lead", Reply("first", hold=release), "second")
    body = f"""
        lead = await ctx.spawn(Agent("lead", {mark("lead")!r}, description="to decide"))
        writer = await ctx.spawn("writer")
        await lead.ask("Begin.")
        lead.stop()
        lead.send("FINDING", sender=writer)
        try:
            await lead.ask("Refused.")
        except foldrun.AgentStopped:
            lead.restart()
        return await lead.ask("End.")
        """
    write(project, body)
    process = project.start("run", "p.py", "--json")
    model.wait_for("lead")
    assert project.cli("steer", "last", "lead", "STEERED").code == 0
    release.set()
    assert [message["outcome"] for message in project.finish(process).record["steering"]] == ["heard"] * 2
    told = model.requests[1].conversation
    assert all(words in told for words in ("peer writer", "FINDING", "STEERED", "You are lead", "to decide"))


def test_fork_and_compact_are_refused_during_an_ask_and_a_dangling_ask_is_ended(project, model):
    model.on("writer", Reply(delay=5))
    body = """
        writer, refused = await ctx.spawn("writer"), 0
        asking = asyncio.create_task(writer.ask("slow"))
        await asyncio.sleep(0.05)
        for attempt in (writer.fork, writer.compact):
            try:
                await attempt()
            except foldrun.AgentBusy:
                refused += 1
        return refused
        """
    outcome = run(project, body)
    assert outcome.record["result"] == "2"
    assert "still at work" in outcome.step("writer")["error"]


def test_compact_includes_an_ask_that_was_waiting_for_its_turn(project, model):
    body = """
        writer = await ctx.spawn("writer")
        waiting = asyncio.create_task(writer.ask("SECOND"))
        await writer.ask("FIRST")
        await writer.compact()
        await waiting
        """
    run(project, body)
    assert len(model.requests) == 3 and "SECOND" in model.requests[-1].conversation


def test_a_fork_in_a_worktree_gets_its_own_branch_from_the_work_so_far(project):
    body = """
        coder = await ctx.spawn("writer", worktree=True)
        await coder.ask("one")
        (tree,) = pathlib.Path(".foldrun/runs").glob("*/worktrees/*/*writer*/")
        subprocess.run([*GIT, "commit", "--allow-empty", "-m", "THE-WORK"], cwd=tree)
        await (await coder.fork(name="rival")).ask("two")
        """
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    write(project, body, top=f"import subprocess\nGIT = {git}")
    for words in (["init"], ["add", "."], ["commit", "-m", "start"]):
        subprocess.run([*git, *words], cwd=project.root, env=project.env, check=True, capture_output=True)
    assert project.cli("run", "p.py").code == 0
    first, second = (step["branch"] for step in project.status()["steps"])
    log = subprocess.run(["git", "log", second], cwd=project.root, capture_output=True, text=True).stdout
    assert first != second
    assert "THE-WORK" in log


def test_decisions_are_validated_and_no_probability_is_invented(project, model):
    answers = {"team": ("access", 0.8), "urgency": (2, None), "again": (False, 0.6)}
    good = json.dumps({name: {"answer": a, "probability": p} for name, (a, p) in answers.items()})
    model.on(None, good.replace("access", "sales"), good)
    top = """
        class Backend:
            def __init__(self, answer): self.answer = answer
            async def decide(self, state, questions): return {"again": self.answer}
        """
    body = """
        again = foldrun.YesNo("Seen before?")
        team = foldrun.Choice("Who?", {"billing": "money", "access": "logins"})
        urgency = foldrun.Score("How urgent?", ["low", "mid", "high"])
        first = await ctx.decide("state", team=team, urgency=urgency, again=again)
        second = await ctx.decide("s", backend=Backend(foldrun.Answer(True, 0.9, "logprobs")), again=again)
        try:
            await ctx.decide("s", backend=Backend(foldrun.Answer(True, 0.9)), again=again)
        except foldrun.InvalidOutput:
            return [first, second]
        """
    first, second = json.loads(run(project, body, top=top).record["result"])
    assert project.status()["steps"][0]["key"] == "decide"
    assert first["team"] == {"value": "access", "probability": 0.8, "source": "stated"}
    assert first["urgency"] == {"value": 2, "probability": None, "source": None}
    assert second["again"]["source"] == "logprobs"
    assert len(model.requests) == 2
