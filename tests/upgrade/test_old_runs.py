"""Runs that the release with journal format 1 left behind."""

import html
import re
from contextlib import closing

import pytest
from upgrade.stores import SENDERS, restore, sent, stored

from foldrun.journal.store import Journal
from foldrun.runs.listing import RunListing


@pytest.fixture
def runs(project):
    return restore(project)


def as_far_as(old, new):
    """`new` without the keys that were added after `old` was written."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def words(text):
    return " ".join(text.split())


def test_a_finished_run_has_the_same_record(project, runs):
    old = stored(project, "status.json")
    assert as_far_as(old, project.status(runs["finished"])) == old


def test_a_finished_run_is_found_by_its_id_and_who_started_it(project, runs):
    with closing(Journal(project.root)) as journal:
        query = {"q": runs["finished"], "by": "command line"}
        assert [run.id for run in RunListing(journal, query).runs(50)] == [runs["finished"]]


def test_a_finished_run_has_the_same_trace(project, runs):
    old = stored(project, "logs.json")
    new = [entry for entry in project.drive("logs", runs["finished"]).record if entry["kind"] != "continues"]
    # The release called every model's text a reply, whoever gave it.
    others = [entry for entry in new if entry["kind"] in ("judge", "consult", "summariser")]
    assert ("consult", "RESULT-expert") in [(entry["kind"], entry["text"]) for entry in others]
    for entry in others:
        entry["kind"] = "reply"
    assert as_far_as(old, new) == old
    printed = words(project.cli("logs", runs["finished"], "--full").out)
    assert [entry for entry in old if words(entry["text"]) not in printed] == []


def test_a_finished_run_makes_a_whole_page(project, runs):
    assert project.cli("status", runs["finished"], "--html", "run.html").code == 0
    page = words(html.unescape(re.sub("<[^>]+>", " ", project.read("run.html"))))
    old = stored(project, "status.json")
    texts = [step[key] or "" for step in old["steps"] for key in ("result", "error")]
    texts += [*old["notes"], old["steering"][0]["text"], "Tea costs 34.", "RESULT-expert", "THE-SUMMARY"]
    assert [text for text in texts if words(text) not in page] == []


def test_a_fan_out_that_missed_its_csv_has_a_readable_trace(project, runs):
    logs = project.cli("logs", runs["missing-csv"])
    assert logs.code == 0, str(logs)
    assert "RESULT-writer" in logs.out
    assert "there is no CSV file at storage/missing.csv" in logs.out


@pytest.mark.parametrize(("case", "calls"), [("gate", 1), ("gated-rows", 2)])
def test_a_run_parked_at_a_gate_goes_on(project, model, runs, case, calls):
    project.drive("approve", runs[case], "--note", "THE-NOTE")
    assert model.order == ["closer"] * calls
    assert all("THE-NOTE" in r.conversation and "RESULT-writer" in r.conversation for r in model.requests)


def test_a_run_parked_at_a_call_makes_it_once_approved(project, model, runs):
    assert "POSTED hello" in project.drive("approve", runs["asking"]).record["result"]
    assert model.order == ["careful"]
    assert sent(project) == ["hello"]


@pytest.mark.parametrize(
    ("flow", "text", "calls"), [("send-once", "RESULT-writer", []), ("send-agent", "hello", ["poster"])]
)
class TestAnOutwardCallThatWasCutOff:
    def test_is_made_again_once_approved(self, project, model, runs, flow, text, calls):
        assert f"POSTED {text}" in project.drive("approve", runs[f"{flow}, in doubt"]).record["result"]
        assert model.order == calls
        assert sent(project) == [text]

    def test_takes_an_answer_as_its_result(self, project, model, runs, flow, text, calls):
        assert project.drive("answer", runs[f"{flow}, in doubt"], "IT-WENT").record["result"] == "IT-WENT"
        assert model.order == calls
        assert sent(project) == []

    def test_is_asked_about_on_a_resume(self, project, model, runs, flow, text, calls):
        (gate,) = project.drive("resume", runs[f"{flow}, killed"], code=3).record["waiting"]
        assert gate["kind"] == "outward"
        assert "may or may not" in gate["question"]
        assert text in gate["preview"]
        assert project.drive("answer", runs[f"{flow}, killed"], "IT-WENT").record["result"] == "IT-WENT"
        assert model.order == calls
        assert sent(project) == []


def test_a_run_that_failed_in_mid_conversation_goes_on_at_that_turn(project, model, runs):
    project.write("storage/facts.txt", "changed")
    assert project.drive("resume", runs["conversation"]).record["result"] == "Ada\nBob\nCy"
    (request,) = model.requests
    read, counted, consulted = request.tool_results
    assert "Tea costs 34." in read
    assert counted.strip() == "2"
    assert "RESULT-expert" in consulted
    assert not (project.root / "state/counted").exists()


def test_a_parked_program_goes_on(project, model, runs):
    project.drive("resume", runs["parked.py"], "--answers", '{"ship": "yes"}')
    (request,) = model.requests
    assert request.texts("assistant") == ["RESULT-writer"]
    assert "They said yes." in request.conversation


@pytest.mark.parametrize("pruned", ["", ", pruned"], ids=["kept", "pruned"])
class TestARerun:
    @pytest.mark.parametrize("sender", SENDERS)
    def test_sends_nothing_again(self, project, runs, sender, pruned):
        before = project.status(runs[sender + pruned])["result"]
        assert project.drive("rerun", runs[sender + pruned]).record["result"] == before
        assert sent(project) == []

    @pytest.mark.parametrize("sender", ["send-once", "send-agent", "send-agent-rows"])
    def test_that_asks_the_model_again_sends_nothing_again(self, project, model, runs, sender, pruned):
        assert "POSTED" in project.drive("rerun", runs[sender + pruned], "--from", 1).record["result"]
        assert model.requests
        assert sent(project) == []

    @pytest.mark.parametrize("sender", ["send-rows", "send-nested", "send-agent-rows", "send.py"])
    def test_with_a_new_first_row_sends_only_that(self, project, runs, sender, pruned):
        project.write("storage/rows.csv", "name\nZoe\nAda\nBob\n")
        result = project.drive("rerun", runs[sender + pruned]).record["result"]
        assert re.findall(r"POSTED (\w+)", result) == ["Zoe", "Ada", "Bob"]
        assert sent(project) == ["Zoe"]
