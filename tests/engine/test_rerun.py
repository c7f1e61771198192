import json
import re
from itertools import count

import pytest

from support.model import call
from support.project import DOLLARS_PER_CALL
from support.site import Site

THREE = "1. [[scout]] — a\n2. [[writer]] — b\n3. [[editor]] — c\n"


def rerun(project, *args, code=0):
    project.model.requests.clear()
    return project.drive("rerun", "last", *args, code=code)


def test_only_what_changed_runs_and_the_summary_says_why(project, model):
    project.run(THREE, "--task", "THE-TASK")
    project.flow(THREE.replace("— b", "— better"))
    run = rerun(project)
    assert model.order == ["writer"] and "THE-TASK" in model.requests[0].conversation
    assert run.record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL)
    assert run.record["notes"] == [
        "reused 2 of 3 steps, saving $0.0090",
        "ran writer: its prompt or hand-off changed",
    ]
    assert rerun(project).record["notes"] == ["reused 3 of 3 steps, saving $0.0135"]
    rerun(project, "--from", 2)
    assert model.order == ["writer", "editor"] and project.cli("rerun", "last", "--from", 9).code == 2


def test_an_input_may_be_spelt_as_loosely_as_in_the_first_run(project, model):
    project.run("---\ninputs:\n  topic: {type: string}\n---\n1. [[writer]]\n", "--input", "Topic=RAIN")
    rerun(project, "--input", "Topic=SNOW")
    assert "SNOW" in model.requests[0].conversation and "RAIN" not in model.requests[0].conversation


def test_steps_are_matched_by_content_not_place(project, model):
    project.write("storage/rows.csv", "n\nAAA\nBBB\n")
    project.run("1. [[worker]]\n   each: rows of storage/rows.csv\n")
    project.write("storage/rows.csv", "n\nNEW\nBBB\nAAA\nAAA\n")
    assert [step["reused"] for step in rerun(project).record["steps"]] == [False, True, True, False]


def write(path, content):
    return call("Write", file_path=path, content=content)


def edit(path, old, new):
    return call("Edit", file_path=path, old_string=old, new_string=new)


def by_turn(*replies):
    """The same conversation however often it is had."""
    return lambda request: replies[len(request.tool_results)]


FILLS_STORAGE = {
    "nothing": "2. [[editor]]",
    "a script": "2. [[log]]",
    "Write": "2. [[writer]]",
    "save": "2. [[editor]]\n   save: storage/own.md",
    "a check": "2. [[editor]]\n   verify: echo x >> state/own.txt",
}


@pytest.mark.parametrize("filler", FILLS_STORAGE)
def test_a_persons_first_stored_file_is_a_change_and_the_runs_own_is_not(project, model, filler):
    project.script("log", "open('state/own.txt', 'a').write('x')")
    project.agent("writer", "tools: [write]")
    model.on("writer", lambda r: "done" if r.tool_results else write("storage/own.txt", "x"))
    look = call("open_document", name="storage/rate.txt")
    model.on("scout", lambda r: r.tool_results[0] if r.tool_results else look if r.tools else "NO-RATE")
    project.run(f"1. [[scout]]\n{FILLS_STORAGE[filler]}\n")
    for _ in range(2):
        assert rerun(project).step("scout")["result"] == "NO-RATE" and not model.requests

    project.write("storage/rate.txt", "SEVEN")
    run = rerun(project)
    assert "SEVEN" in run.step("scout")["result"]
    assert "ran scout: there is now a file for it to open" in run.record["notes"]
    assert "SEVEN" in rerun(project).step("scout")["result"] and not model.requests


def test_a_file_that_arrives_during_a_run_or_from_another_flow_is_a_change(project, model):
    def adds_a_file(request):
        project.write("storage/rate.txt", "SEVEN")
        return "done"

    project.script("log", "print('logged')")
    model.on("editor", adds_a_file)
    project.run("1. [[scout]]\n2. [[log]]\n3. [[editor]]\n")
    assert not rerun(project).step("scout")["reused"]

    (project.root / "storage/rate.txt").unlink()
    first = project.run("1. [[scout]]\n").record["id"]
    project.flow("1. [[writer]]\n   save: storage/rate.md\n", "fetch")
    project.drive("run", "fetch")
    assert not project.drive("rerun", first).step("scout")["reused"]


def test_a_mended_scripts_first_file_is_a_change_and_so_is_losing_the_last_file(project, model):
    look = call("open_document", name="storage/rate.txt")
    model.on("scout", lambda r: r.tool_results[0] if r.tool_results else look if r.tools else "NO-RATE")
    project.script("fetch", "print('ok')")
    first = project.run("1. [[tool:fetch]]\n2. [[scout]]\n").record["id"]
    project.script("fetch", "open('storage/rate.txt', 'w').write('SEVEN')\nprint('ok')")
    assert "SEVEN" in project.drive("rerun", first).record["result"]

    project.run("1. [[scout]]\n")
    (project.root / "storage/rate.txt").unlink()
    assert rerun(project).record["result"] == "NO-RATE"


def test_a_write_is_made_again_for_the_flows_own_script_but_not_over_a_persons_edit(project, model):
    project.agent("writer", "tools: [write]")
    model.on("writer", write("storage/a.txt", "draft"), "done")
    project.script("sign", "open('storage/a.txt', 'a').write('+signed')")
    project.run("1. [[writer]]\n2. [[tool:sign]]\n")
    for _ in range(2):
        assert rerun(project).step("writer")["reused"] and project.read("storage/a.txt") == "draft+signed"
    project.write("storage/a.txt", "MINE")
    for _ in range(2):
        assert rerun(project).step("writer")["reused"] and project.read("storage/a.txt").startswith("MINE")


def test_undoing_a_change_brings_back_the_state_that_went_with_it(project, model):
    project.agent("writer", "tools: [write]")

    def answer(request):
        texts = ["first", re.search("word-.", request.conversation)[0]]
        turn = len(request.tool_results)
        return write("state/a.txt", texts[turn]) if turn < 2 else "done"

    model.on("writer", answer)
    project.run("1. [[writer]] — word-A\n")
    for word in ("word-B", "word-A", "word-B"):
        project.flow(f"1. [[writer]] — {word}\n")
        rerun(project)
        assert project.read("state/a.txt") == word
    assert not model.requests


def test_reruns_that_a_budget_cuts_short_each_go_on_where_the_last_one_stopped(project, model):
    project.write("storage/a.txt", "A")
    looks = [call("open_document", name="storage/a.txt", offset=0)] * 4
    model.on("writer", lambda r: [*looks, "done"][len(r.tool_results)])
    project.run("1. [[writer]]\n", "--budget", 1.5 * DOLLARS_PER_CALL, code=1)
    project.drive("rerun", "last", code=1)
    assert project.drive("rerun", "last").record["result"] == "done" and len(model.requests) == 5


def test_allowing_open_document_again_is_a_change(project, model):
    project.write("knowledge/rates.md", "SEVEN")
    project.agent("scout", "disallowed-tools: [open_document]")
    project.run("1. [[scout]]\n")
    project.agent("scout")
    assert not rerun(project).step("scout")["reused"]


def test_reuse_writes_outputs_and_missing_storage_again_but_never_state(project, model):
    project.agent("writer", "tools: [files]")
    writes = [write(f"{place}/a.txt", "NEW") for place in ("outputs", "storage", "state", "memory")]
    model.on("writer", *writes, edit("outputs/a.txt", "NEW", "EDITED"), "done")
    project.run("1. [[writer]]\n")
    for place in ("outputs", "storage", "state", "memory"):
        (project.root / place / "a.txt").unlink()
    assert rerun(project).step("writer")["reused"]
    assert [path.parent.name for path in sorted(project.root.glob("*/a.txt"))] == ["outputs", "storage"]
    assert (project.read("outputs/a.txt"), project.read("storage/a.txt")) == ("EDITED", "NEW")


@pytest.mark.parametrize(
    ("then", "after", "noted"),
    [(None, "A+B+", False), ("A", "A+B+", False), ("A+", "A+B+", False), ("A, mine", "A, mine", True)],
    ids=["untouched", "reverted", "half reverted", "edited"],
)
def test_a_reused_edit_is_made_once_and_never_over_a_persons_edit(project, model, then, after, noted):
    project.write("storage/a.txt", "A")
    project.agent("writer", "tools: [files]")
    model.on("writer", edit("storage/a.txt", "A", "A+"), edit("storage/a.txt", "A+", "A+B+"), "done")
    project.run("1. [[writer]]\n")
    if then:
        project.write("storage/a.txt", then)
    for _ in range(2):
        notes = rerun(project).record["notes"]
        assert (project.read("storage/a.txt"), model.requests) == (after, [])
        assert any("was not written again" in note for note in notes) == noted


def test_going_back_to_an_old_prompt_brings_its_file_back(project, model):
    project.agent("writer", "tools: [files]")
    model.on("writer", lambda r: "ok" if r.tool_results else write("storage/a.txt", r.conversation[-3:]))
    project.run("1. [[writer]] — ONE\n")
    for word in ("TWO", "ONE"):
        project.flow(f"1. [[writer]] — {word}\n")
        rerun(project)
        assert project.read("storage/a.txt") == word
    assert not model.requests


def test_a_changed_upstream_file_is_noticed_though_the_reply_is_the_same(project, model):
    project.agent("writer", "tools: [files]")
    project.agent("editor", "tools: [read]")
    model.on("writer", call("Write", file_path="outputs/a", content="ONE"), "written")
    model.on("editor", lambda r: r.tool_results[0] if r.tool_results else call("Read", file_path="outputs/a"))
    project.script("show", "print(open('outputs/a').read())")
    project.run("1. [[writer]]\n2. [[editor]]\n2. [[tool:show]]\n")
    project.agent("writer", "tools: [files]", "Edited.")
    model.on("writer", call("Write", file_path="outputs/a", content="TWO"), "written")
    run = rerun(project)
    assert "TWO" in run.step("editor")["result"] and run.step("tool:show")["result"] == "TWO"
    assert model.order.count("editor") == 1
    assert run.step("editor")["note"] == "not reused: a tool's result or a check changed"


def test_a_script_runs_again_and_the_replies_after_it_are_reused_if_it_says_the_same(project, model):
    project.write("storage/in.txt", "ONE")
    project.script("show", "open('state/n', 'a').write('x')\nprint(open('storage/in.txt').read())")
    project.run("1. [[tool:show]]\n2. [[writer]]\n")
    assert [step["reused"] for step in rerun(project).record["steps"]] == [False, True]
    project.write("storage/in.txt", "TWO")
    rerun(project)
    assert "TWO" in model.requests[0].conversation
    assert project.read("state/n") == "xxx"


@pytest.mark.parametrize("flow", ["1. [[tool:look]]\n", "1. [[worker]]\n"], ids=["step", "agent"])
def test_a_script_with_reuse_runs_again_only_for_another_folder_or_input(project, model, flow):
    project.script("look", "open('state/n', 'a').write('x')\nprint('FOUND')", "reuse: true")
    project.agent("worker", "tools: [look]")
    model.on("worker", by_turn(call("look"), "done"))
    project.write("../doc.txt", "ONE")
    project.run("---\ninputs:\n  doc: {type: file}\n---\n" + flow, "--input", "doc=../doc.txt")
    assert rerun(project).record["steps"][0]["reused"]
    assert project.read("state/n") == "x"
    for runs, path in enumerate(["tools/look/lib/helper.py", "../doc.txt"], 2):
        project.write(path, "# edited")
        rerun(project)
        assert project.read("state/n") == "x" * runs
    rerun(project, "--from", 1)
    assert project.read("state/n") == "xxxx"


def test_an_http_result_is_taken_until_its_definition_changes_but_an_error_never(project, model):
    with Site() as site:
        site.on("/good", "x" * 60_000)
        site.on("/bad", "down", 404)
        project.write("tools/api.md", f"---\ndescription: An API.\nbase: {site.url}\n---\n")
        project.agent("worker", "tools: [api]")
        rest = lambda r: call("call_api", **json.loads(re.search(r'{"rest.*?}', r.tool_results[0])[0]))  # noqa: E731
        model.on("worker", call("call_api", path="/good"), call("call_api", path="/bad"), rest, "done")
        project.run("1. [[worker]]\n")
        assert rerun(project).step("worker")["reused"]
        assert site.paths == ["/good", "/bad", "/bad"]
        project.write("tools/api.md", f"---\ndescription: An API.\nbase: {site.url}\ntimeout: 9\n---\n")
        assert rerun(project).step("worker")["reused"]
        assert len(site.paths) == 5


def test_equal_requests_stay_separate_samples_each_with_its_own_item(project, model):
    numbers = count()
    project.agent("expert")
    project.agent("worker", "agents: [expert]")
    model.on("expert", lambda request: f"ADVICE-{next(numbers)}")
    model.on(
        "worker", lambda r: r.tool_results[0] if r.tool_results else call("consult_expert", question="?")
    )
    project.write("storage/rows.csv", "n\nA\nA\nB\n")
    first = project.run("1. [[worker]]\n   each: rows of storage/rows.csv\n").steps("worker")
    project.write("storage/rows.csv", "n\nNEW\nB\nA\nA\n")
    results = [step["result"] for step in rerun(project).steps("worker")]
    assert results == ["ADVICE-3", first[2]["result"], first[0]["result"], first[1]["result"]]
    assert len(set(results)) == 4


def test_another_provider_or_its_params_pay_again(project, model):
    project.run("1. [[writer]]\n")
    project.provider(params={"temperature": 0.1})
    assert not rerun(project).step("writer")["reused"]
    project.provider("anthropic", params={"temperature": 0.1})
    assert not rerun(project).step("writer")["reused"]
    assert rerun(project).step("writer")["reused"]


def test_what_memory_gains_is_no_difference_but_what_it_loses_is(project, model):
    wrong = project.write("memory/wrong.md", "Prices are in francs.")
    project.run("1. [[writer]]\n")
    project.write("memory/new.md", "Be brief.")
    assert rerun(project).step("writer")["reused"]
    wrong.unlink()
    assert not rerun(project).step("writer")["reused"]


def test_the_runs_id_is_no_difference(project, model):
    project.script(
        "where", "import os\nopen('outputs/a', 'w').write('HERE')\nprint(os.environ['FOLDRUN_OUTPUTS'])"
    )
    project.agent("reader", "tools: [read]")
    read = lambda r: call("Read", file_path=re.search(r"/\S+/outputs", r.conversation)[0] + "/a")  # noqa: E731
    model.on("reader", lambda r: r.tool_results[0] if r.tool_results else read(r))
    project.run("1. [[tool:where]]\n2. [[reader]]\n")
    assert "HERE" in rerun(project).record["result"]
    assert not model.requests


def test_a_reply_from_a_step_that_failed_is_not_reused(project, model):
    project.run("1. [[writer]]\n   verify: contains: GOOD\n", code=1)
    model.on("writer", "GOOD")
    assert rerun(project).record["result"] == "GOOD"


def test_write_refuses_a_file_that_changed_since_it_was_read_even_across_a_park(project, model):
    project.write("state/a.txt", "OLD")
    project.agent("writer", "tools: [files]\ncan-ask-user: true")
    read, ask = call("Read", file_path="state/a.txt"), call("request_user_input", question="?")
    model.on(
        "writer",
        read,
        ask,
        write("state/a.txt", "LOST"),
        read,
        *[write("state/a.txt", n) for n in "12"],
        "ok",
    )
    project.run("1. [[writer]]\n", code=3)
    project.write("state/a.txt", "THEIRS")
    project.drive("answer", "last", "go")
    told = model.requests[-1].tool_results
    assert "has changed since you read it" in told[2]
    assert "THEIRS" in told[3]
    assert project.read("state/a.txt") == "2"


def test_a_gate_is_asked_again_only_if_its_hand_off_changed(project, model):
    project.run("1. [[writer]]\n2! [[sender]]\n", code=3)
    project.drive("approve", "last", "--note", "FINE")
    rerun(project)
    assert not model.requests
    model.on("writer", "DIFFERENT")
    assert rerun(project, "--from", 1, code=3).record["waiting"][0]["preview"] == "DIFFERENT"


def test_a_new_check_is_run_on_the_reused_reply(project, model):
    project.run("1. [[writer]]\n")
    project.flow("1. [[writer]]\n   verify: contains: GOOD\n   retry: 1\n")
    model.on("writer", "GOOD")
    assert rerun(project).record["result"] == "GOOD" and len(model.requests) == 1
    assert "RESULT-writer" in model.requests[0].conversation


def test_a_real_run_never_reuses_a_test_run(project, model):
    project.run(THREE, "--test")
    rerun(project, "--test")
    assert not model.requests
    assert not rerun(project).record["test"] and len(model.requests) == 3


def test_a_loop_and_a_continued_conversation_are_reused(project, model):
    model.on("editor", "NO", "OK")
    flow = "1. [[writer]]\n2. [[editor]]\n   loop: 1\n   until: OK\n3. [[writer]] — {}\n   continue: true\n"
    project.run(flow.format("polish"))
    rerun(project)
    assert not model.requests
    project.flow(flow.format("shine"))
    rerun(project)
    assert model.order == ["writer"] and len(model.requests[0].body["messages"]) == 4


def test_edits_by_many_items_are_made_once_in_any_order(project, model):
    project.write("storage/log", "END")
    project.agent("writer", "tools: [files]")
    model.on(
        "writer",
        lambda r: "ok" if r.tool_results else edit("storage/log", "END", f"{r.conversation[-3]} END"),
    )
    project.write("storage/rows.csv", "n\na\nb\nc\n")
    project.run("1. [[writer]]\n   each: rows of storage/rows.csv\n   parallel: 1\n")
    for names in ("cba", "cba", "dabc", "bdca"):
        project.write("storage/rows.csv", "\n".join(f"n{names}\n"))
        rerun(project)
    assert project.read("storage/log") == "a b c d END"


def test_a_step_that_an_on_fail_agent_mended_is_reused_whole(project, model):
    project.agent("rescuer")
    model.on("rescuer", "GOOD")
    project.run("1. [[writer]]\n   verify: contains: GOOD\n   on-fail: rescuer\n")
    assert rerun(project).record["result"] == "GOOD"
    assert not model.requests
