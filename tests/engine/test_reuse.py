"""`reuse:` saves the cost of replies that earlier runs paid for, and never makes an answer stale."""

import asyncio
import json
import re
from contextlib import closing
from itertools import count

import pytest

import foldrun
from foldrun.drivers import run_service
from foldrun.journal.earlier_runs import EarlierRuns
from foldrun.journal.records import Savings
from foldrun.journal.store import Journal
from foldrun.runs.prune import prune
from foldrun.runs.request import RunRequest
from support.model import Reply, call
from support.project import KEY, MODELS
from support.site import Site

EACH = "   each: rows of storage/leads.csv\n"
SCORE = f"1. [[scorer]] — score\n{EACH}"
DAY = 86_400


class Job:
    """Runs the flow `main` in this process, and tells which calls each run paid for."""

    def __init__(self, project):
        self.project, self.model = project, project.model
        self.leads("A", "B")

    def leads(self, *names):
        self.project.write("storage/leads.csv", "name\n" + "".join(f"LEAD-{name}\n" for name in names))

    def flow(self, steps, reuse="true"):
        self.project.flow(f"---\nreuse: {reuse}\n---\n{steps}")

    def run(self, status="completed", flow="main", **options):
        self.model.requests.clear()
        self.record = foldrun.run(flow, root=self.project.root, **options)
        assert self.record.status == status, self.record.error
        return self.paid()

    def rerun(self, redo_from=None):
        self.model.requests.clear()
        service = run_service(self.project.root, lambda _: None)
        asyncio.run(service.rerun("last", RunRequest(target=""), redo_from))
        return self.paid()

    def paid(self):
        return sorted(f"{request.agent} {lead_in(request)}".strip() for request in self.model.requests)

    def results(self):
        return [step.result for step in self.record.steps]

    def wait(self, days):
        """Moves all that has been recorded into the past."""
        with closing(Journal(self.project.root)) as journal:
            for seq, data in list(journal.db.rows("SELECT seq, data FROM events WHERE kind = 'reply'")):
                if reused := (reply := json.loads(data)).get("reused"):
                    reused[-1] -= days * DAY
                sql = "UPDATE events SET at = at - ?, data = ? WHERE seq = ?"
                journal.db.change(sql, days * DAY, json.dumps(reply), seq)
            sql = "UPDATE runs SET started_at = started_at - ?, ended_at = ended_at - ?"
            journal.db.change(sql, days * DAY, days * DAY)


def lead_in(request):
    own = re.findall(r"LEAD-(\w+)", request.conversation)
    return own[0] if len(set(own)) == 1 else ""


def numbered():
    """A model that never says the same thing twice."""
    numbers = count(1)
    return lambda request: f"SAMPLE-{next(numbers)}"


@pytest.fixture
def job(project, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    return Job(project)


BOTH = ["scorer A", "scorer B"]


def test_only_new_items_and_plain_steps_are_paid_for(job, model):
    job.flow(f"{SCORE}2. [[drafter]]\n   each: results\n3. [[editor]]\n")
    job.run()
    job.leads("Z", "B", "A")
    assert job.run() == ["drafter Z", "editor", "scorer Z"]
    assert job.run() == ["editor"] and "Today is" in model.requests[0].system
    job.project.agent("drafter", body="Be brief.")
    assert job.run() == ["drafter A", "drafter B", "drafter Z", "editor"]
    assert "Today is" not in model.of("drafter")[0].system


def test_a_fold_is_a_plain_step(job):
    job.flow(f"{SCORE}2. [[editor]]\n   fold: 2\n")
    job.leads("A", "B", "C", "D")
    job.run()
    assert job.run() == ["editor"] * 3


def test_a_step_can_opt_out_or_in(job, model):
    job.flow(f"{SCORE}2. [[drafter]]\n   each: results\n   reuse: false\n")
    job.run()
    assert job.run() == ["drafter A", "drafter B"] and "Today is" in model.requests[0].system
    job.flow(f"{SCORE}   reuse: true\n2. [[drafter]]\n   each: results\n", reuse="false")
    assert job.run() == ["drafter A", "drafter B"]


def test_a_reply_that_was_told_the_date_is_not_reused(job):
    job.project.flow(SCORE)
    assert job.run() == job.run() == BOTH
    job.flow(SCORE)
    assert job.run() == BOTH


def test_another_flows_replies_are_not_reused(job):
    job.flow(SCORE)
    job.project.flow(f"---\nreuse: true\n---\n{SCORE}", name="other")
    assert job.run() == job.run(flow="other") == BOTH


def test_a_changed_model_is_paid_for(job):
    job.flow(SCORE)
    job.run()
    job.flow(f"{SCORE}   model: fast\n")
    assert job.run() == BOTH


def test_a_fallbacks_reply_is_paid_for_again_once_the_first_choice_is_back(job, model):
    spare = {"base_url": f"{model.url}/v1", "format": "openai", "models": {"default": "spare"}}
    job.project.provider(retries=0, fallback=spare)
    model.on("scorer", lambda request: "SPARE" if request.model == "spare" else Reply(status=503))
    job.flow(SCORE)
    job.run()
    assert job.results() == ["SPARE", "SPARE"]
    model.on("scorer", "FIRST")
    assert job.run() == BOTH and job.run() == [] and job.results() == ["FIRST", "FIRST"]


def test_nested_flows_delegates_and_takeovers_follow_the_calling_step(job, model):
    inner = (
        "1. [[boss]]\n   delegate: worker\n2. [[weak]]\n   verify: contains: rescuer\n   on-fail: rescuer\n"
    )
    job.project.flow(inner, name="inner")
    job.project.agent("worker")
    job.project.agent("rescuer")
    model.on("boss", "worker: go")
    job.leads("A")
    job.flow(f"1. [[flow:inner]]\n{EACH}")
    everyone = job.run()
    assert everyone == ["boss A", "rescuer A", "weak A", "worker A"] and job.run() == []
    job.project.flow(f"---\nreuse: true\n---\n{inner}", name="inner")
    job.flow(f"1. [[flow:inner]]\n{EACH}   reuse: false\n")
    assert job.run() == job.run() == everyone


def test_a_colleague_and_a_judge_are_reused_and_not_told_the_date(job, model):
    job.project.agent("expert")
    job.project.agent("scorer", "agents: [expert]")
    model.on("scorer", lambda r: "ok" if r.tool_results else call("consult_expert", question="Why?"))
    model.on(None, "PASS")
    job.flow(f"{SCORE}   verify: judge: It is fine.\n")
    assert len(job.run()) == 8 and not any("Today is" in request.text for request in model.requests)
    assert job.run() == []


def test_equal_requests_stay_separate_samples(job, model):
    model.on("scorer", numbered())
    job.leads("A", "A")
    job.flow(SCORE + SCORE)
    job.run()
    first = job.results()
    for _ in range(3):
        assert job.run() == [] and job.results() == first and len(set(first)) == 4


def test_fresh_replies_replace_the_old_ones(job, model):
    model.on("scorer", numbered())
    job.flow(SCORE)
    job.run()
    old = job.results()
    assert job.run(fresh=True) == BOTH and "Today is" not in model.requests[0].system
    new = job.results()
    assert job.run() == [] and job.results() == new != old


def test_a_reply_ages_from_when_it_was_paid_for(job):
    job.flow(SCORE, reuse="30d")
    job.run()
    job.wait(20)
    job.leads("A", "B", "C")
    assert job.run() == ["scorer C"]
    job.wait(11)
    assert job.run() == BOTH and job.run() == []


def test_pruning_keeps_the_replies_that_a_kept_run_used_and_their_age(job):
    job.flow(SCORE, reuse="30d")
    job.run()
    job.wait(20)
    job.leads("A")
    job.run()
    with closing(Journal(job.project.root)) as journal:
        assert len(prune(journal, 10 * DAY).removed) == 1
    job.leads("A", "B")
    assert job.run() == ["scorer B"]
    job.wait(11)
    assert job.run() == ["scorer A"]


class TestFailures:
    def test_a_failed_run_keeps_the_replies_that_passed(self, job, model):
        model.on("scorer", lambda r: "good" if lead_in(r) == "A" else "bad")
        job.flow(f"{SCORE}   verify: contains: good\n")
        job.run("failed")
        model.on("scorer", "good")
        assert job.run() == ["scorer B"]

    @pytest.mark.parametrize("step", ["scorer", "flow:inner"])
    def test_a_reused_reply_that_fails_a_check_does_not_come_back(self, job, model, step):
        job.project.flow("1. [[scorer]]\n", name="inner")
        job.flow(f"1. [[{step}]]\n{EACH}")
        job.run()
        model.on("scorer", "good")
        job.flow(f"1. [[{step}]]\n{EACH}   verify: contains: good\n")
        assert job.run("failed") == []
        assert job.run() == BOTH and job.run() == []

    def test_a_retry_is_reused_with_the_attempt_before_it(self, job, model):
        model.on("scorer", lambda r: "good" if "attempt failed" in r.conversation else "bad")
        job.flow(f"{SCORE}   verify: contains: good\n   retry: 1\n")
        assert len(job.run()) == 4
        assert job.run() == [] and job.results() == ["good", "good"]

    def test_a_later_steps_failure_costs_no_earlier_reply(self, job, model):
        job.flow(f"{SCORE}2. [[drafter]]\n   each: results\n   verify: contains: good\n")
        job.run("failed")
        model.on("drafter", "good")
        assert job.run() == ["drafter A", "drafter B"]

    def test_an_outage_does_not_discard_a_reply(self, job, model):
        job.project.agent("scorer", "tools: [read]")
        job.project.write("storage/rate.txt", "1")
        read = call("Read", file_path="storage/rate.txt")
        model.on("scorer", lambda r: "ok" if r.tool_results else read)
        job.flow(SCORE)
        job.run()
        job.project.write("storage/rate.txt", "2")
        model.on("scorer", Reply(status=400))
        job.run("failed")
        model.on("scorer", lambda r: "ok" if r.tool_results else read)
        assert job.run() == BOTH and all(request.tool_results for request in model.requests)


class TestNothingIsStale:
    def test_tools_are_called_again_and_a_changed_result_is_paid_for(self, job, model):
        with Site() as site:
            job.project.write("tools/crm.md", f"---\ndescription: Looks up.\nbase: {site.url}\n---\n")
            job.project.agent("scorer", "tools: [crm]")
            model.on(
                "scorer", lambda r: r.tool_results[0] if r.tool_results else call("call_crm", path="/rate")
            )
            job.flow(SCORE)
            job.run()
            assert job.run() == [] and site.paths == ["/rate"] * 4
            site.on("/rate", "CHANGED")
            assert job.run() == BOTH and all("CHANGED" in result for result in job.results())

    def test_a_new_run_sends_again(self, job, model):
        with Site() as site:
            front = f"description: Mails.\nbase: {site.url}\nmethods: [POST]\noutward: true"
            job.project.write("tools/mail.md", f"---\n{front}\n---\n")
            job.project.agent("scorer", "tools: [mail]")
            model.on(
                "scorer", lambda r: "ok" if r.tool_results else call("call_mail", method="POST", path="/send")
            )
            job.flow(SCORE)
            job.run()
            assert job.run() == [] and site.paths == ["/send"] * 4

    def test_a_new_run_asks_again(self, job):
        job.flow(f"{SCORE}2! [[drafter]]\n   each: results\n")
        job.run("parked")
        gates = {gate.id: True for gate in job.record.waiting}
        assert foldrun.resume("last", gates, root=job.project.root).status == "completed"
        assert job.run("parked") == [] and len(job.record.waiting) == 2

    def test_a_new_note_in_memory_is_paid_for(self, job):
        job.project.write("memory/first.md", "---\ndescription: One fact.\n---\nFact.\n")
        job.flow(SCORE)
        job.run()
        assert job.run() == []
        job.project.write("memory/second.md", "---\ndescription: A is a competitor.\n---\nFact.\n")
        assert job.run() == BOTH and job.run() == []

    def test_a_first_file_to_open_is_paid_for(self, job, model):
        (job.project.root / "storage/leads.csv").unlink()
        model.on("lister", "LEAD-A\nLEAD-B")
        job.flow("1. [[lister]]\n2. [[scorer]] — Use storage/rates.md if it is there.\n   each: lines\n")
        job.run()
        assert job.run() == ["lister"]
        job.project.write("storage/rates.md", "Rates.")
        assert job.run() == ["lister", *BOTH]

    def test_a_reply_that_searched_is_paid_for_with_the_turns_after_it(self, job, model):
        search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
        read = {"type": "tool_use", "id": "t", "name": "Read", "input": {"file_path": "storage/rate.txt"}}

        def answer(request):
            blocks = [search, read] if lead_in(request) == "A" else [read]
            whole = json.dumps({"content": blocks, "stop_reason": "tool_use"}).encode()
            return "ok" if request.tool_results else Reply(body=whole)

        job.project.write("storage/rate.txt", "1")
        job.project.provider("anthropic", name="anthropic")
        job.project.agent("scorer", "tools: [WebSearch, read]")
        model.on("scorer", answer)
        job.flow(SCORE)
        job.run()
        assert job.rerun() == []
        assert job.run() == ["scorer A", "scorer A"]

    @pytest.mark.parametrize(
        ("settings", "tools", "paid"),
        [
            ({"name": "groq"}, "tools: [WebSearch]", BOTH),
            ({"models": {"default": "sonar-pro"}}, "", BOTH),
            ({"params": {"web_search_options": {}}}, "", BOTH),
            ({"models": {"default": "NousResearch/Hermes"}}, "", []),
        ],
    )
    def test_a_search_that_may_go_unreported_counts(self, job, settings, tools, paid):
        job.project.provider(**settings)
        job.project.agent("scorer", tools)
        job.flow(SCORE)
        job.run()
        assert job.run() == paid


class TestOtherKindsOfRun:
    def test_a_test_run_takes_replies_and_leaves_none(self, job):
        job.flow(SCORE)
        assert job.run(test=True) == job.run() == BOTH
        assert job.run(test=True) == []

    def test_an_eval_neither_takes_nor_leaves_replies(self, job, model):
        job.flow(SCORE)
        cases = "## asked\nexpect:\n  - contains: RESULT\n\n## given\ngiven:\n  scorer: GIVEN\n"
        job.project.write("evals/main.md", f"---\nflow: main\n---\n{cases}expect:\n  - contains: GIVEN\n")
        job.run()
        model.requests.clear()
        assert (ran := job.project.cli("eval")).code == 0, ran
        assert job.paid() == BOTH
        assert job.run() == [] and job.results() == ["RESULT-scorer"] * 2

    def test_a_recording_holds_reused_replies_and_its_replay_leaves_none(self, job, model, tmp_path):
        model.on("scorer", numbered())
        job.flow(SCORE)
        job.run()
        assert job.run(record=tmp_path / "run.json") == []
        recorded = job.results()
        job.run(fresh=True)
        fresh = job.results()
        assert job.run(replay=tmp_path / "run.json") == [] and job.results() == recorded
        assert job.run() == [] and job.results() == fresh

    def test_a_rerun_reuses_too_except_from_a_group(self, job):
        job.flow(SCORE)
        job.run()
        job.leads("A")
        job.run()
        job.leads("A", "B")
        assert job.rerun() == [] and job.rerun(redo_from=1) == BOTH

    def test_the_rerun_of_a_fresh_run_is_fresh(self, job, model):
        job.flow(SCORE)
        job.run()
        model.on("scorer", lambda r: "ok" if lead_in(r) == "A" else Reply(status=400))
        job.run("failed", fresh=True)
        model.on("scorer", "ok")
        assert job.rerun() == ["scorer B"]


def test_a_look_up_reads_no_more_after_many_runs(job, monkeypatch):
    job.flow(SCORE)
    read, rows_of = [], EarlierRuns._rows
    monkeypatch.setattr(EarlierRuns, "_rows", lambda *args: read.extend(rows := rows_of(*args)) or rows)
    counts = []
    for _ in range(8):
        read.clear()
        job.run()
        counts.append(len(read))
    assert counts[2] == counts[-1] > 0


@pytest.mark.parametrize("value", ["30", "soon", "[true]"])
def test_an_age_needs_a_unit(job, value):
    job.flow(SCORE, reuse=value)
    with pytest.raises(foldrun.UserError) as refusal:
        job.run()
    assert "true, false or an age" in refusal.value.findings[0].message


def test_the_summary_splits_what_was_saved(job, model):
    job.project.provider(prices={MODELS["default"]: {"input": 10, "cache_read": 1, "output": 0}})
    model.on("scorer", Reply("ok", usage=(1000, 10), cached=500))
    job.flow(SCORE)
    job.run()
    assert job.record.saved == Savings(cache=0.009)
    job.leads("A", "B", "C")
    summary = job.project.cli("run", "main").err
    assert "$0.0110 by reuse of 2 steps, $0.0045 by the provider's cache\n" in summary


def test_a_saving_is_counted_once_across_a_resume(job, model):
    job.project.provider(prices={MODELS["default"]: {"input": 10, "cache_read": 1, "output": 0}})
    job.project.agent("scorer", "can-ask-user: true")
    ask = Reply(calls=[("request_user_input", {"question": "Sure?"})], usage=(1000, 10), cached=500)
    model.on("scorer", ask, "ok")
    job.project.flow("1. [[scorer]]\n2! [[editor]]\n")
    job.run("parked")
    for answer in ("yes", True):
        job.record = foldrun.resume("last", {job.record.waiting[0].id: answer}, root=job.project.root)
    assert (job.record.status, job.record.saved) == ("completed", Savings(cache=0.0045))


@pytest.mark.parametrize(
    ("flow", "lines"),
    [
        ("---\nreuse: true\n---\n1. [[a]]\n", [2]),
        (f"{SCORE}   max: 9\n2. [[a]]\n   reuse: 30d\n", [5]),
        (f"{SCORE}   max: 9\n   reuse: true\n2. [[a]]\n   each: results\n   reuse: true\n", []),
        ("1. [[a]]\n   reuse: false\n", []),
    ],
)
def test_check_warns_of_a_reuse_that_saves_nothing(job, flow, lines):
    job.project.flow(flow)
    found = job.project.cli("check").out
    assert [int(line) for line in re.findall(r"unused-reuse.*\n.*md:(\d+)", found)] == lines, found
