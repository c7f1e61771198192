import pytest

from support.model import Reply, call
from support.site import Site

POST = "import sys\nopen('state/sent', 'a').write(sys.argv[2] + ';')\nprint('POSTED')"
POST_PREVIOUS = (
    "import json, sys\nopen('state/sent', 'a').write(json.load(sys.stdin)['previous'][0]['result'] + ';')"
)


@pytest.fixture
def poster(project):
    project.script("post", POST, "outward: true\nargs: {text: What to post}")
    project.agent("poster", "tools: [post]")
    return "1. [[poster]]\n   verify: contains: GOOD\n   retry: 1\n"


def test_a_retry_gets_the_recorded_result_of_the_same_call(project, model, poster):
    model.on("poster", call("post", text="A"), "bad", call("post", text="A"), call("post", text="B"), "GOOD")
    project.run(poster)
    assert project.read("state/sent") == "A;B;" and model.requests[-1].tool_results == ["POSTED\n"] * 2


@pytest.mark.parametrize(("verb", "sent"), [("approve", "A;B;"), ("reject", "A;")])
def test_a_retry_that_would_send_something_else_asks(project, model, poster, verb, sent):
    model.on("poster", call("post", text="A"), "bad", call("post", text="B"), "GOOD")
    (gate,) = project.run(poster, code=3).record["waiting"]
    assert gate["kind"] == "outward" and '"B"' in gate["preview"]
    project.drive(verb, "last")
    assert project.read("state/sent") == sent


@pytest.mark.parametrize("trial", [["--test"], ["--sample", 1], ["--replay", "r.json"]])
def test_rerun_last_after_a_trial_does_not_repeat_the_real_runs_sends(project, trial):
    project.script("post", POST_PREVIOUS, "outward: true")
    project.write("storage/rows.csv", "n\nA\n")
    flow = "1. [[writer]]\n   each: rows of storage/rows.csv\n2. [[tool:post]]\n"
    real = project.run(flow, "--record", "r.json").record["id"]
    tried = project.run(None, *trial).record["id"]
    refused = project.cli("rerun", "last")
    assert refused.code == 2 and f"foldrun rerun {real}" in str(refused)
    project.drive("rerun", real)
    assert project.read("state/sent").count(";") == 1
    project.drive("rerun", tried)
    assert project.read("state/sent").count(";") == 2


def test_a_renamed_tool_asks_even_if_the_text_has_changed_too(project, model):
    project.script("post", POST_PREVIOUS, "outward: true")
    model.on("writer", "ONE", "TWO")
    project.run("1. [[writer]]\n2. [[tool:post]]\n")
    (project.root / "tools/post").rename(project.root / "tools/mail")
    project.flow("1. [[writer]] — better\n2. [[tool:mail]]\n")
    (gate,) = project.drive("rerun", "last", code=3).record["waiting"]
    assert "through post" in gate["question"] and project.read("state/sent") == "ONE;"


def test_dropping_new_after_a_run_with_nothing_new_sends_nothing_again(project):
    project.script("post", POST_PREVIOUS, "outward: true")
    project.write("storage/rows.csv", "n\nA\n")
    flow = "1. [[writer]]\n   each: new rows of storage/rows.csv\n2. [[tool:post]]\n   each: results\n"
    project.run(flow)
    project.run()
    project.flow(flow.replace("new ", ""))
    project.drive("rerun", "last")
    assert project.read("state/sent") == "RESULT-writer;"


def test_reruns_send_nothing_twice_and_ask_before_sending_anything_else(project, model):
    project.script("post", POST_PREVIOUS, "outward: true")
    model.on("writer", "ONE", "ONE", "TWO")
    project.run("1. [[writer]]\n2. [[tool:post]]\n")
    project.drive("rerun", "last", "--from", 1)
    assert project.read("state/sent") == "ONE;"
    assert "TWO" in project.drive("rerun", "last", "--from", 1, code=3).record["waiting"][0]["preview"]
    project.drive("approve", "last")
    project.run()
    assert project.read("state/sent") == "ONE;TWO;TWO;"


def test_a_call_that_failed_may_be_retried_but_one_that_was_cut_off_asks(project):
    project.script("post", "open('state/sent', 'a').write('x')\nraise SystemExit(1)", "outward: true")
    project.run("1. [[tool:post]]\n   retry: 1\n", code=1)
    assert project.read("state/sent") == "xx"
    project.script(
        "post", "import time\nopen('state/sent', 'w').write('y')\ntime.sleep(9)", "outward: true\ntimeout: 1"
    )
    assert "may or may not" in project.run(code=3).record["waiting"][0]["question"]
    assert project.drive("answer", "last", "IT-WENT").record["result"] == "IT-WENT"
    assert project.read("state/sent") == "y"


def test_a_gateway_timeout_leaves_the_outcome_unknown(project, model):
    with Site() as site:
        site.on("/pay", "", 504)
        front = f"description: Pays.\nbase: {site.url}\nmethods: [POST]\noutward: true"
        project.write("tools/bank.md", f"---\n{front}\n---\n")
        project.agent("payer", "tools: [bank]")
        model.on("payer", call("call_bank", method="POST", path="/pay"))
        assert "may or may not" in project.run("1. [[payer]]\n", code=3).record["waiting"][0]["question"]
        assert site.paths == ["/pay"]


@pytest.mark.parametrize("sender", ["3. [[tool:post]]", "3! [[tool:post]]", "3. [[flow:send]]"])
def test_nothing_is_sent_after_a_group_that_only_failed(project, model, sender):
    project.script("post", POST_PREVIOUS, "outward: true")
    project.flow("1. [[tool:post]]\n", "send")
    model.on("writer", Reply(status=400))
    ran = project.run(f"1. [[scout]]\n2? [[writer]]\n{sender}\n")
    assert ran.step("tool:post")["status"] == "skipped" and "nothing was sent" in ran.record["notes"][0]
    assert not (project.root / "state/sent").exists()


def test_an_item_whose_draft_failed_is_sent_once_a_rerun_has_written_it(project, model):
    project.script("post", POST_PREVIOUS, "outward: true")
    project.write("storage/rows.csv", "name\nAda\nBob\n")
    model.on("writer", lambda r: "TO-ADA" if "Ada" in r.conversation else Reply(status=400))
    project.run(
        "1. [[scout]]\n   each: rows of storage/rows.csv\n"
        "2? [[writer]]\n   each: results\n3. [[tool:post]]\n   each: results\n"
    )
    assert project.read("state/sent") == "TO-ADA;"
    model.on("writer", "TO-BOB")
    project.drive("rerun", "last")
    assert project.read("state/sent") == "TO-ADA;TO-BOB;"


def test_a_failure_beside_a_result_holds_nothing_back(project, model):
    project.script("post", POST_PREVIOUS, "outward: true")
    model.on("extra", Reply(status=400))
    project.run("1. [[writer]]\n1? [[extra]]\n2. [[tool:post]]\n")
    assert project.read("state/sent") == "RESULT-writer;"


def test_a_flow_that_always_runs_may_report_the_failure(project, model):
    project.script("post", "open('state/sent', 'a').write('REPORTED')", "outward: true")
    project.flow("1. [[tool:post]]\n", "report")
    model.on("writer", Reply(status=400))
    project.run("1? [[writer]]\n2. [[flow:report]]\n   always: true\n")
    assert project.read("state/sent") == "REPORTED"
