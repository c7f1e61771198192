"""The pages on writing flows: steps, gates and steering."""

import threading

import pytest
from manual.stand_ins import asked_about, naming, needs_jq, sender

from support.model import Reply, call
from support.shell import git, needs_sandbox

manual = pytest.mark.manual
FLOWS = "docs/flows.md"


@manual(FLOWS, "[[optimist]]")
def test_a_first_flow(page, model):
    model.on("skeptic", Reply(status=400))
    assert page.run("", "--input", "topic=rain").record["result"] == "RESULT-editor"
    first, last = model.requests[0], model.requests[-1]
    assert "rain" in first.text and "300" in first.text
    assert (first.model, last.model) == ("m-fast", "m-max") and "RESULT-optimist" in last.text


@manual(FLOWS, "stop-if: SPAM")
def test_routing(page, project, model):
    page.flow()
    routes = {"SPAM": [], "BUG\nURGENT": ["debugger", "pager"], "QUESTION": ["writer"], "Unsure": ["triager"]}
    for verdict, agents in routes.items():
        model.requests.clear()
        model.on("classifier", verdict)
        project.run()
        assert sorted(model.order[1:]) == agents


@needs_jq
@manual(FLOWS, "when: run:")
def test_deciding_by_a_command(page, project, model):
    model.on("reader", '{"total": 34}', '{"total": 14300}')
    assert page.run().step("checker")["status"] == "skipped"
    assert project.run(code=3).step("checker")["status"] == "waiting"


@manual(FLOWS, "until: APPROVED")
def test_a_loop(page, model):
    model.on("editor", "Too long.", "APPROVED")
    page.run()
    assert model.order == ["writer", "editor"] * 2 and "Too long." in model.of("writer")[1].text


@manual(FLOWS, "max: 5000")
def test_a_fan_out(page, model, leads):
    model.on("scorer", naming("Acme", "Bolt"))
    page.run()
    assert asked_about(model, "editor", "about Acme", "about Bolt") == ["about Acme about Bolt"]


@manual(FLOWS, "key: company")
def test_an_item_with_a_key(page, project, model, leads):
    page.run()
    assert asked_about(model, "scorer", "Acme", "Bolt") == ["Acme", "Bolt"]
    project.write("storage/leads.csv", "company,size\nBolt,1\nBolt,2\n")
    refused = project.cli("run", "main")
    assert refused.code != 0 and "`key: company` repeats" in refused.err and len(model.requests) == 2


@manual(FLOWS, "[[extractor]]")
def test_json(page, model):
    model.on("extractor", "{}", '{"leads": ["Acme", "Bolt"]}')
    page.run()
    assert len(model.of("extractor")) == 2
    assert asked_about(model, "checker", "Acme", "Bolt") == ["Acme", "Bolt"]


@manual(FLOWS, "on-fail: senior-writer")
def test_checks_and_retries(page, project, model):
    project.agent("senior-writer")
    model.on("senior-writer", "It costs $34.")
    model.on(None, "PASS")
    assert page.run().record["result"] == "It costs $34."
    assert model.order == ["writer", "writer", "senior-writer", None]


@manual(FLOWS, "always: true")
def test_a_step_that_always_runs(page, project, model):
    project.script("tidy", "print('tidied')")
    model.on("worker", Reply(status=400))
    assert page.run(code=1).step("tool:tidy")["status"] == "completed"


@manual(FLOWS, "delegate:")
def test_delegation(page, project, model):
    project.agent("enricher")
    project.agent("emailer")
    model.on("triager", "emailer: write to them")
    page.run()
    assert model.order == ["triager", "emailer", "writer"] and "RESULT-emailer" in model.requests[-1].text


@manual(FLOWS, "continue: reader")
def test_continuing_a_conversation(page, model):
    page.run()
    assert model.of("lawyer")[0].texts("assistant") == ["RESULT-reader"]
    [summary] = [request for request in model.requests if "keep every figure" in request.text]
    assert "RESULT-reader" in summary.text
    assert "RESULT-reader" not in model.of("accountant")[-1].texts("assistant")


@manual("docs/gates.md", "[[tool:post]]")
def test_a_gate_that_sends_work_back(page, project, model):
    sent = sender(project, "post")
    model.on("writer", "first", "second")
    page.run(code=3)
    project.drive("reject", "last", "--note", "Shorter.", code=3)
    assert sent() == [] and "Shorter." in model.requests[1].text
    project.drive("approve", "last")
    assert sent() == ["second"]


@manual("docs/gates.md", "--except")
def test_many_gates_at_once(page, project, model):
    sent = sender(project, "send")
    model.on("writer", naming("Acme", "Bolt", "Cord"))
    project.write("storage/leads.csv", "company\nAcme\nBolt\nCord\n")
    project.run(
        "1. [[writer]]\n   each: rows of storage/leads.csv\n2! [[tool:send]]\n   each: results\n", code=3
    )
    page.sh("approve last --all")
    assert sent() == ["about Acme", "about Bolt", "about Cord"]
    project.write("storage/sent.txt", "")
    _, bolt, cord = sorted(project.run(code=3).record["waiting"], key=lambda gate: gate["step"])
    page.swap("3f9a1c07b2e4", bolt["id"])
    page.swap("8d02c6e15a7b", cord["id"])
    page.sh("--except", code=3)
    page.sh("reject last")
    assert sent() == ["about Acme"]
    assert sorted(each["words"] for each in project.status()["decisions"]) == ["", *["Out of season"] * 2]


@manual("docs/steering.md", "foldrun steer")
def test_steering_from_a_terminal(page, project, model):
    model.on("scout", Reply("found", hold=(steered := threading.Event())))
    project.flow("1. [[scout]]\n2. [[writer]]\n")
    running = project.start("run", "main")
    model.wait_for("scout")
    assert "root/writer" in page.sh("steer last").out
    page.sh("steer last writer")
    steered.set()
    assert project.finish(running).code == 0
    assert "Put the breaking change first." in model.of("writer")[0].text


@manual("docs/steering.md", "steer: editor")
def test_steering_from_a_step(page, model):
    page.run()
    assert "RESULT-researcher" in model.of("editor")[0].text


@needs_sandbox
@manual("docs/confinement.md", "worktree: true")
def test_a_worktree(page, project, model):
    project.agent("coder", "tools: [bash]")
    page.flow()
    for command in ("init", "add .", "commit -m start"):
        git(project.root, command)
    model.on("coder", call("Bash", command="echo new > app.py && git add -A && git commit -m mended"), "done")
    project.run()
    assert "mended" in git(project.root, "log --all") and not (project.root / "app.py").exists()


@needs_sandbox
@manual("docs/confinement.md", "notSecret")
def test_a_key_file_that_is_no_secret(page, project, model):
    project.write("tests/certs/server.pem", "-----BEGIN PRIVATE KEY-----\n" + "q7zk2" * 9 + "\n")
    project.agent("coder", "tools: [bash]\nworkdir: .")
    for command in ("init", "add .", "commit -m start"):
        git(project.root, command)

    def can_read():
        model.on("coder", call("Bash", command="tr a-z A-Z < tests/certs/server.pem"), "done")
        project.run("1. [[coder]]\n")
        return "Q7ZK2" in model.requests[-1].tool_results[0]

    assert not can_read()
    page.sh("git config")
    assert can_read()
