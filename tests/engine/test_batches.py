"""Fan-outs that go through a provider's batch API. The commands run in this process, with no waits."""

import asyncio
import base64
import json
import re
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from foldrun import api
from foldrun.cli import foldrun
from foldrun.engine.batches import collect, submit
from foldrun.journal import queries, run_log
from foldrun.journal.store import Journal
from foldrun.providers import batches as apis
from foldrun.providers.batches import anthropic, openai
from foldrun.runs import batches as waits
from foldrun.runs.prune import prune
from support.batches import EXPIRES, Batch, BatchModel
from support.media import image
from support.model import WIRES, Reply, call
from support.project import DOLLARS_PER_CALL, KEY, MODELS, Outcome
from support.served import Served

NAMES = [f"n{number}" for number in range(1, 9)]
EACH = "1. [[scorer]]\n   each: rows of storage/leads.csv\n"
BATCHED = f"{EACH}   batch: true\n"
every_wire = pytest.mark.parametrize("wire", WIRES)
both_apis = pytest.mark.parametrize("wire", ["anthropic", "openai"])


@pytest.fixture
def model():
    with BatchModel() as server:
        server.on("scorer", lambda request: f"SCORE-{lead_in(request)}")
        yield server


@pytest.fixture
def project(project, monkeypatch):
    def cli(*args):
        ran = CliRunner().invoke(foldrun, ["-C", str(project.root), *map(str, args)], catch_exceptions=False)
        return Outcome(ran.exit_code, ran.stdout, ran.stderr)

    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setattr(waits, "FIRST_POLL_SECONDS", 0.001)
    monkeypatch.setattr(submit, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(collect, "CANCEL_POLL_SECONDS", 0.001)
    monkeypatch.setattr(apis, "LISTING_SECONDS", 0)
    project.cli = cli
    leads(project, NAMES)
    return project


def leads(project, names):
    project.write("storage/leads.csv", "name\n" + "".join(f"LEAD-{name}\n" for name in names))


def lead_in(request):
    return re.search(r"LEAD-(\w+)", request.conversation)[1]


def asked(model, agent="scorer"):
    return sorted(lead_in(request) for request in model.of(agent))


def results(run, agent="scorer"):
    return [step["result"] for step in run.steps(agent)]


def scripted(model, **scripts):
    """Each named lead gets its replies in turn, and then its score."""
    left = {name: iter(script) for name, script in scripts.items()}
    model.on("scorer", lambda r: next(left.get(lead_in(r), iter(())), f"SCORE-{lead_in(r)}"))


SCORES = [f"SCORE-{name}" for name in NAMES]


@every_wire
def test_a_batch_parks_the_run_and_halves_its_price(project, model, wire):
    project.provider(wire)
    model.ends = False
    parked = project.run(f"{BATCHED}   parallel: 2\n", code=3)
    [waiting] = parked.record["waiting"]
    assert (waiting["kind"], waiting["agent"], waiting["id"]) == ("batch", "scorer", *model.batches)
    assert "--wait" in parked.err
    project.drive("resume", "last", code=3)
    model.ends = True
    run = project.drive("resume", "last")
    assert results(run) == SCORES and model.sizes == [7] and not model.files
    assert run.record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL * 4.5)
    for field, shares in (("cost_usd", [1] + [0.5] * 7), ("batch_saved_usd", [0] + [0.5] * 7)):
        assert [step[field] / DOLLARS_PER_CALL for step in run.steps("scorer")] == pytest.approx(shares)


def test_a_bad_request_fails_before_any_batch(project, model):
    model.on("scorer", Reply("no such model", status=400))
    assert "no such model" in project.run(BATCHED, code=1).record["error"]
    assert not model.batches


def test_tool_turns_consults_repairs_judges_and_later_steps_make_further_batches(project, model):
    project.write("storage/rates.txt", "RATES")
    project.agent("expert")
    project.agent("scorer", "tools: [read]\nagents: [expert]")
    turns = [call("Read", file_path="storage/rates.txt"), call("consult_expert", question="?"), "no JSON"]
    scripted(model, **{name: [*turns, json.dumps({"of": name})] for name in NAMES})
    model.on(None, "PASS")
    flow = f"{EACH}   output: json\n   verify: judge: it scores\n"
    flow += "2. [[drafter]]\n   each: results\n3. [[editor]]\n"
    run = project.run(flow, "--batch", "--wait")
    assert [step["data"] for step in run.steps("scorer")] == [{"of": name} for name in NAMES]
    # The first item is a turn ahead, so its judge, on another model, has a batch of its own.
    assert len(model.requests) == 8 * 7 + 1 and len(model.batches) == 7 + 1
    assert [r.agent for r in model.requests if r not in model.batched] == ["scorer", "drafter", "editor"]


def test_an_unclear_marker_is_asked_about_in_the_next_batch(project, model):
    scripted(model, n3=["I would not call this HOT, or would I", "HOT"], n5=["HOT"])
    run = project.run(f"{BATCHED}2. [[drafter]]\n   each: results\n   when: HOT\n", "--wait")
    assert model.sizes == [7, 1] and asked(model, "drafter") == ["n3", "n5"]
    assert run.record["status"] == "completed"


def test_a_step_can_opt_out_of_its_flows_batches(project, model):
    project.run(f"---\nbatch: true\n---\n{EACH}2. [[drafter]]\n   each: results\n   batch: false\n", "--wait")
    assert {request.agent for request in model.batched} == {"scorer"} and len(model.of("drafter")) == 8


def test_a_folds_shares_are_batched_and_its_last_call_is_not(project, model):
    run = project.run(f"{EACH}2. [[editor]]\n   fold: 2\n   batch: true\n", "--wait")
    assert model.sizes == [3, 2] and len(model.of("editor")) == 7 and run.record["result"] == "RESULT-editor"


@every_wire
def test_only_what_expired_or_met_a_server_error_is_sent_again(project, model, wire):
    project.provider(wire)
    scripted(model, n2=[Reply(status=EXPIRES)], n3=[Reply(status=500)], n4=[Reply("too odd", status=400)])
    project.run(f"{BATCHED}   tolerate: 1\n", code=3)
    project.drive("resume", "last", code=3)
    run = project.drive("resume", "last")
    assert model.sizes == [7, 2] and results(run) == [*SCORES[:3], None, *SCORES[4:]]
    assert "too odd" in run.steps("scorer")[3]["error"]
    assert run.record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL * 4)


def test_a_call_that_keeps_failing_is_given_up_until_the_run_is_resumed(project, model):
    scripted(model, n2=[Reply(status=EXPIRES)] * 3)
    assert "in 3 batches" in project.run(BATCHED, "--wait", code=1).record["error"]
    assert results(project.drive("resume", "last", "--wait")) == SCORES and model.sizes == [7, 1, 1, 1]


def test_one_resume_sends_again_all_that_a_batch_refused(project, model):
    leads(project, names := [f"n{number}" for number in range(60)])
    scripted(model, **{name: [Reply(status=400)] for name in names[1:]})
    project.run(BATCHED, "--wait", code=1)
    project.drive("resume", "last", "--wait")
    assert model.sizes == [59, 59]


def test_failures_between_parked_items_are_not_failures_in_a_row(project, model):
    leads(project, names := [f"n{number}" for number in range(50)])
    scripted(model, **{name: [Reply(status=400)] for name in names[1::2]})
    project.run(f"{EACH}   tolerate: 25\n2. [[drafter]]\n   each: results\n", "--batch", "--wait")
    assert model.sizes == [49, 24]


def test_a_fan_out_past_its_tolerance_sends_no_further_batch(project, model):
    scripted(model, n7=[Reply(status=400)], n8=[Reply(status=400)])
    project.run(f"{EACH}   tolerate: 1\n2. [[drafter]]\n   each: results\n", "--batch", "--wait", code=1)
    assert model.sizes == [7]


def test_an_option_that_the_batch_refuses_is_dropped(project, model):
    project.provider(params={}, name="openai", models={"default": "gpt-6-luna"})
    model.on(
        "scorer",
        lambda r: (
            Reply("bad reasoning_effort", status=400)
            if "reasoning_effort" in r.body and r in model.batched
            else "ok"
        ),
    )
    assert results(project.run(f"{BATCHED}   effort: low\n", "--wait")) == ["ok"] * 8
    assert model.sizes == [7, 7]


def test_a_conversation_that_overflows_in_a_batch_is_compacted(project, model):
    project.agent("scorer", "tools: [read]")
    scripted(model, n2=[call("Read", file_path="storage/leads.csv"), Reply("prompt is too long", status=400)])
    assert results(project.run(BATCHED, "--wait")) == SCORES and model.sizes == [7, 1, 1]


def test_waiting_for_the_first_call_is_not_a_steps_own_time(project, model):
    scripted(model, n1=[Reply(delay=5)], n2=[Reply("SCORE-n2", delay=0.05)])
    run = project.run(f"{BATCHED}   timeout: 0.5s\n   tolerate: 1\n", "--wait")
    assert results(run) == [None, *SCORES[1:]] and model.sizes == [6]


@pytest.mark.parametrize(("vendor", "wire"), [(anthropic.Api, "anthropic"), (openai.Api, "openai")])
def test_a_queue_is_split_by_the_apis_limits(project, model, monkeypatch, vendor, wire):
    project.provider(wire)
    monkeypatch.setattr(vendor, "most_calls", 3)
    assert len(project.run(BATCHED, code=3).record["waiting"]) == 3
    assert results(project.drive("resume", "last")) == SCORES and model.sizes == [3, 3, 1]
    monkeypatch.setattr(vendor, "most_bytes", 1)
    assert len(project.run(code=3).record["waiting"]) == 7


@pytest.mark.parametrize(("wire", "sizes"), [("anthropic", [14]), ("openai", [7, 7])])
def test_two_models_share_a_batch_where_the_api_allows(project, model, wire, sizes):
    project.provider(wire)
    project.run(f"{EACH}{EACH.replace('scorer', 'drafter')}   model: fast\n", "--batch", "--wait")
    assert model.sizes == sizes


def test_a_batch_over_the_accounts_queue_goes_in_halves(project, model):
    model.queue_limit = 3
    assert results(project.run(BATCHED, "--wait")) == SCORES
    assert model.sizes == [7, 3, 3, 1] and asked(model) == NAMES and not model.files


@both_apis
@pytest.mark.parametrize("mishaps", [["lose"], [500], [429, 503]])
def test_a_failed_or_unacknowledged_submission_makes_one_batch(project, model, wire, mishaps):
    project.provider(wire)
    model.mishaps["create"] = list(mishaps)
    assert results(project.run(BATCHED, "--wait")) == SCORES
    assert model.sizes == [7] and not model.files


def test_a_strangers_batch_of_the_same_size_is_neither_taken_nor_cancelled(project, model):
    project.provider("anthropic")
    model.ends, model.mishaps["create"] = False, [500]
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "hello"}]}
    for name, size in (("a", 7), ("b", 1), ("c", 1)):
        model.batches[name] = Batch(name, "/v1/messages", {}, {f"x-{n}": body for n in range(size)})
    project.run(BATCHED, code=3)
    assert project.cli("stop", "last").code == 0
    assert [batch.cancelled for batch in model.batches.values()] == [False] * 3
    model.ends = True
    assert results(project.drive("resume", "last", "--wait")) == SCORES and asked(model) == NAMES


@both_apis
def test_results_that_break_off_are_read_again_and_paid_for_once(project, model, wire):
    project.provider(wire)
    model.mishaps = {"status": [503], "results": ["short", 500]}
    run = project.run(BATCHED, "--wait")
    assert results(run) == SCORES and model.sizes == [7]
    assert run.record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL * 4.5)


def test_a_batch_that_the_provider_does_not_know_is_not_sent_again_until_it_is_given_up(project, model):
    project.run(BATCHED, code=3)
    model.batches.clear()
    assert "could not be looked up" in project.drive("resume", "last", code=3).err and not model.batches
    assert "foldrun stop" in project.cli("resume", "last", "--wait").err
    assert project.cli("stop", "last").code == 0
    assert results(project.drive("resume", "last", "--wait")) == SCORES


@both_apis
def test_a_server_with_no_batch_api_is_called_directly(project, model, wire):
    project.provider(wire)
    model.mishaps["create"] = [404]
    run = project.run(BATCHED)
    assert results(run) == SCORES and not model.batches and not model.files
    assert any("no batch API" in note for note in run.record["notes"])


def test_a_preset_with_no_batch_api_is_warned_of_and_called_directly(project, model):
    project.provider(name="groq")
    assert any("no batch API" in note for note in project.run(BATCHED).record["notes"]) and not model.batches
    assert "no-batch-api" in project.cli("check").out


def test_check_warns_of_a_batch_with_no_fan_out(project):
    project.flow("1. [[scorer]]\n   batch: true\n")
    assert "nothing-to-batch" in project.cli("check").out
    project.flow(BATCHED)
    assert "batch" not in project.cli("check").out


def test_a_refused_batch_fails_the_step_and_a_resume_sends_it(project, model):
    model.mishaps["create"] = [400]
    assert "the batch was not taken" in project.run(BATCHED, code=1).record["error"] and not model.files
    assert results(project.drive("resume", "last", "--wait")) == SCORES


@both_apis
def test_stop_cancels_and_keeps_what_was_paid_for(project, model, wire):
    project.provider(wire)
    model.ends, model.done_before_cancel = False, 3
    project.run(f"{BATCHED}2. [[closer]]\n   always: true\n", code=3)
    stopped = project.drive("stop", "last").record
    assert (stopped["status"], stopped["waiting"]) == ("stopped", [])
    assert stopped["cost_usd"] == pytest.approx(DOLLARS_PER_CALL * (2 + 3 / 2)) and not model.files
    model.ends = True
    assert results(project.drive("resume", "last", "--wait")) == SCORES
    assert model.sizes == [7, 4] and asked(model) == NAMES


def test_a_second_stop_collects_a_slow_cancellation_and_repeats_no_always_step(project, model):
    model.ends, model.done_before_cancel = False, 3
    project.run(f"{BATCHED}2. [[closer]]\n   always: true\n", code=3)
    model.mishaps["status"] = [None, None, 503]
    assert "has not ended" in project.drive("stop", "last").record["notes"][-1]
    assert project.drive("stop", "last").record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL * (2 + 3 / 2))
    assert len(model.of("closer")) == 1


def assert_costs(record, direct, batched):
    cost = pytest.approx(DOLLARS_PER_CALL * (direct + batched / 2))
    assert record["cost_usd"] == cost and sum(step["cost_usd"] for step in record["steps"]) == cost
    assert record["saved"]["batch"] == pytest.approx(DOLLARS_PER_CALL * batched / 2)


def test_a_stopped_runs_steps_have_what_their_batch_cost(project, model):
    model.ends, model.done_before_cancel = False, 3
    project.run(BATCHED, code=3)
    assert_costs(project.drive("stop", "last").record, 1, 3)
    model.ends = True
    assert_costs(project.drive("resume", "last", "--wait").record, 1, 7)


@pytest.fixture
def failed(project, model, monkeypatch):
    """A run that failed while its batch was still being cancelled, which has since ended."""
    monkeypatch.setattr(collect, "CANCEL_SECONDS", 0)
    model.ends, model.cancels, model.done_before_cancel = False, False, 3
    project.flow("1! [[editor]]\n", "other")
    project.run(f"{BATCHED}1. [[flow:other]]\n", code=3)
    record = project.drive("reject", "last", code=1).record
    assert "7 of its calls are in a batch that has not ended" in record["notes"][-1] and model.files
    model.cancels = True
    return record


@pytest.mark.parametrize("by", ["stop", "run", "serve"])
def test_a_batch_that_outlasts_a_failed_run_is_collected(project, model, failed, by):
    files = set(model.files)
    if by == "serve":
        with Served(project):
            deadline = time.monotonic() + 30
            while not project.drive("status", failed["id"]).record["saved"]["batch"]:
                assert time.monotonic() < deadline
    else:
        project.cli(by, failed["id"] if by == "stop" else "main")
    record = project.drive("status", failed["id"]).record
    assert_costs(record, 1, 3)
    assert [record[key] for key in ("status", "error", "ended_at", "notes")] == [
        *(failed[key] for key in ("status", "error", "ended_at")),
        failed["notes"][:-1],
    ]
    assert not files & model.files.keys() and len(model.files) == (by == "run")


def test_a_run_is_not_pruned_before_its_batch_is_collected(project, failed):
    with closing(Journal(project.root)) as journal:
        assert "still has its batch" in prune(journal, -1).kept[0].reason
        project.cli("stop", "last")
        assert prune(journal, -1).removed == [failed["id"]]


def test_only_a_stop_gives_up_a_leftover_batch(project, model, failed):
    model.batches.clear()
    project.run(code=3)
    assert "has not ended" in project.drive("status", failed["id"]).record["notes"][-1]
    assert "was given up" in " ".join(project.drive("stop", failed["id"]).record["notes"])


@pytest.mark.parametrize("outages", [1, 2])
def test_files_that_could_not_be_deleted_are_deleted_later(project, model, outages):
    model.mishaps["delete"] = [503] * outages
    notes = project.run(BATCHED, "--wait").record["notes"]
    assert bool(model.files) == any("batch's files" in note for note in notes) == (outages == 2)
    project.cli("stop", "last")
    assert not model.files and project.drive("status", "last").record["status"] == "completed"


def test_the_run_after_a_stopped_one_reuses_what_its_batch_answered(project, model):
    model.ends, model.done_before_cancel = False, 3
    project.run(BATCHED.replace("rows", "new rows"), code=3)
    project.drive("stop", "last")
    model.ends = True
    assert results(project.run(None, "--wait")) == SCORES and asked(model) == NAMES


@pytest.mark.parametrize(("reuse", "again"), [("true", ["run", "main"]), ("false", ["rerun", "last"])])
def test_a_reply_that_was_never_judged_is_kept_and_fails_only_one_run(project, model, reuse, again):
    scripted(model, n2=["no score"])
    model.ends, model.done_before_cancel = False, 3
    project.run(f"---\nreuse: {reuse}\n---\n{BATCHED}   verify: contains: SCORE\n", code=3)
    project.drive("stop", "last")
    model.ends = True
    project.drive(*again, "--wait", code=1)
    assert results(project.drive(*again, "--wait")) == SCORES and asked(model) == sorted([*NAMES, "n2"])


def test_new_rows_stay_with_the_batch_of_a_run_that_crashed(project, model):
    run_id = project.run(BATCHED.replace("rows", "new rows"), code=3).record["id"]
    with closing(Journal(project.root)) as journal:
        journal.take_over(run_id)
    assert f"foldrun resume {run_id}" in project.run(None, "--wait").err
    assert results(project.drive("resume", run_id, "--wait")) == SCORES and asked(model) == NAMES


def test_a_batch_whose_price_was_removed_counts_against_the_budget(project, model):
    run_id = project.run(BATCHED, "--budget", "5", code=3).record["id"]
    project.provider(models={"default": "other"}, prices={"other": {"input": 3, "output": 15}})
    assert project.drive("resume", "last").record["cost_usd"] is None
    with closing(Journal(project.root)) as journal:
        assert journal.spent(journal.number(run_id)) >= DOLLARS_PER_CALL * 4.5


def test_a_batch_is_cut_to_what_the_budget_covers(project, model):
    """Each call sets aside about 0.0075, and costs 0.00225."""
    run = project.run(f"{BATCHED}   max-output-tokens: 1000\n", "--budget", "0.04", "--wait")
    assert results(run) == SCORES and model.sizes == [4, 3]


def test_a_budget_for_more_than_three_batches_in_turn_fails_first_and_names_enough(project, model):
    error = project.run(BATCHED, "--budget", "0.05", code=1).record["error"]
    assert not model.batches and len(model.requests) == 1
    needed = re.search(r"--budget ([\d.]+)", error)[1]
    project.drive("resume", "last", "--budget", float(needed) - 0.01, code=1)
    assert results(project.drive("resume", "last", "--budget", needed, "--wait")) == SCORES
    assert len(model.batches) == 3


def test_a_direct_call_cannot_spend_what_a_batch_holds(project, model):
    project.flow("1! [[editor]]\n", "other")
    model.ends = False
    project.run(f"{BATCHED}   max-output-tokens: 1000\n1. [[flow:other]]\n", "--budget", "0.06", code=3)
    project.drive("approve", "last", code=3)
    assert not model.of("editor")
    model.ends = True
    assert project.drive("resume", "last").step("editor")["status"] == "completed"


def test_a_batch_is_no_gate(project, model):
    project.flow("1! [[editor]]\n", "other")
    model.ends = False
    parked = project.run(f"{BATCHED}1. [[flow:other]]\n", code=3).record
    assert [entry["kind"] for entry in parked["waiting"]] == ["approve", "batch"]
    assert [entry["kind"] for entry in project.drive("approve", "last", code=3).record["waiting"]] == [
        "batch"
    ]
    for command in (["approve"], ["reject", "--all"], ["answer", "yes"], ["rerun"]):
        refused = project.cli(command[0], "last", *command[1:])
        assert refused.code and "waits for a batch" in refused.err
    assert model.sizes == [7]


def test_a_rejection_cancels_the_batch_beside_it(project, model):
    project.flow("1! [[editor]]\n", "other")
    model.ends = False
    project.run(f"{BATCHED}1. [[flow:other]]\n", code=3)
    project.drive("reject", "last", code=1)
    assert [batch.cancelled for batch in model.batches.values()] == [True]


def test_steering_is_not_taken_for_heard_by_a_call_that_is_already_in_a_batch(project, model):
    model.ends = False
    project.run(BATCHED, code=3)
    project.cli("steer", "last", "scorer", "Be brief")
    project.drive("resume", "last", code=3)
    model.ends = True
    assert project.drive("resume", "last").record["steering"][0]["outcome"] == "not-delivered"


def test_later_runs_reuse_batched_replies_and_batch_only_the_rest(project, model):
    project.run(f"---\nreuse: true\n---\n{BATCHED}", "--wait")
    leads(project, ["a", "b", "c", *NAMES])
    project.run(None, "--wait")
    project.drive("rerun", "last")
    assert model.sizes == [7, 2] and asked(model) == ["a", "b", "c", *NAMES]


def test_the_savings_and_the_cost_add_up_to_the_full_price(project, model):
    project.provider(prices={MODELS["default"]: {"input": 10, "cache_read": 1, "output": 0}})
    model.on("scorer", Reply("ok", usage=(1000, 10), cached=500))
    first = project.run(f"---\nreuse: true\n---\n{BATCHED}", "--wait").record
    assert first["saved"] == {"reuse": 0, "cache": 0.036, "batch": 0.01925, "reused_steps": 0}
    assert first["cost_usd"] + 0.036 + 0.01925 == pytest.approx(8 * 0.01)
    leads(project, ["a", "b", "c", *NAMES])
    second = project.run(None, "--wait")
    assert second.record["saved"]["reuse"] == pytest.approx(first["cost_usd"])
    assert "by reuse of 8 steps, $0.0135 by the provider's cache, $0.0055 by batches" in second.err


def test_a_call_that_waits_in_a_batch_takes_no_reply_from_a_later_run(project, model):
    model.ends = False
    first = project.run(f"---\nreuse: true\n---\n{EACH}", "--batch", code=3).record["id"]
    project.run()
    project.drive("resume", first, code=3)
    model.ends = True
    record = project.drive("resume", first).record
    assert record["cost_usd"] == pytest.approx(DOLLARS_PER_CALL * (1 + 7 / 2))
    assert not any(step["reused"] for step in record["steps"])


def test_new_rows_that_wait_in_a_batch_are_not_offered_to_the_next_run(project, model):
    first = project.run(BATCHED.replace("rows of", "new rows of"), code=3).record["id"]
    project.run()
    project.drive("resume", first)
    project.run()
    assert asked(model) == NAMES


def test_a_batched_run_replays_and_a_test_run_does_not_wait(project, model):
    project.run(BATCHED, "--record", tape := project.home / "tape.json", "--wait")
    assert results(project.run(None, "--replay", tape)) == SCORES and len(model.requests) == 8
    assert results(project.run(None, "--test")) == SCORES and model.sizes == [7]


@every_wire
def test_files_go_with_their_calls(project, model, wire):
    project.provider(wire)
    for name in NAMES[:3]:
        project.write(f"storage/in/{name}.png", image(2, int(name[1])))
    model.on("scorer", "seen")
    project.run("1. [[scorer]]\n   each: files in storage/in\n   batch: true\n", "--wait")
    assert len(model.batched) == 2
    for request in model.batched:
        height = int(re.search(r"n(\d)\.png", request.conversation)[1])
        assert base64.b64encode(image(2, height)).decode() in json.dumps(request.body)


def test_a_secret_in_a_batched_reply_is_masked(project, model):
    scripted(model, n2=[f"it is {KEY}"])
    assert KEY not in project.run(BATCHED, "--wait").out


def test_the_saving_is_split_between_the_cache_and_the_batch(project, model):
    model.on("scorer", Reply("ok", cached=1000))
    project.provider(prices={"m-default": {"input": 3, "output": 15, "cache_read": 1}})
    record = project.run(BATCHED, "--wait").record
    assert record["cost_usd"] == pytest.approx(4.5 * 0.0025)
    assert record["saved"]["cache"] == pytest.approx(8 * 0.002)
    assert record["saved"]["batch"] == pytest.approx(3.5 * 0.0025)


@both_apis
def test_a_lost_batch_is_found_though_this_machines_clock_is_hours_ahead(project, model, monkeypatch, wire):
    project.provider(wire)
    ahead = SimpleNamespace(time=lambda: time.time() + 5 * 3600)
    for module in (submit, apis):
        monkeypatch.setattr(module, "time", ahead)
    model.mishaps["create"] = ["lose"]
    assert results(project.run(BATCHED, "--wait")) == SCORES and model.sizes == [7]


def test_a_stop_while_the_batch_is_being_sent_runs_the_always_steps_once(project, model, monkeypatch):
    create = openai.Api.create

    async def create_and_hang(vendor, *arguments):
        await create(vendor, *arguments)
        with closing(Journal(project.root)) as journal:
            journal.ask_to_stop(journal.find("last"))
        await asyncio.Event().wait()

    monkeypatch.setattr(openai.Api, "create", create_and_hang)
    model.ends = False
    assert project.run(f"{BATCHED}2. [[closer]]\n   always: true\n", code=1).record["status"] == "stopped"
    assert [batch.cancelled for batch in model.batches.values()] == [True] and not model.files
    assert len(model.of("closer")) == 1


def test_a_new_run_tells_of_one_that_was_never_collected(project):
    first = project.run(BATCHED, code=3).record["id"]
    assert f"foldrun resume {first}" in project.run(code=3).err


def test_prune_keeps_a_run_that_was_cut_off_with_a_batch_open(project):
    run_id = project.run(BATCHED, code=3).record["id"]
    with closing(Journal(project.root)) as journal:
        journal.take_over(run_id)
        assert queries.run_if_old(journal, run_id, time.time() + 1).is_parked


def test_python_can_wait_for_batches(project, model):
    project.flow(EACH)
    run = api.run("main", root=project.root, batch=True, wait=True)
    assert [step.result for step in run.steps] == SCORES and model.sizes == [7]


def test_a_long_result_is_stored_in_parts_and_read_whole(project, monkeypatch):
    whole = project.run(EACH).record["result"]
    monkeypatch.setattr(run_log, "RESULT_PART", 10)
    assert project.run().record["result"] == whole


def test_a_server_collects_batches_and_lists_none_as_a_gate(project, model):
    project.flow(EACH)
    model.ends = False
    with Served(project) as served:
        run = served.start(batch=True)
        assert [entry["kind"] for entry in served.until(run, "parked")["waiting"]] == ["batch"]
        assert served.get("/waiting").json() == []
        assert served.post(f"/runs/{run}/approve", {}).status_code == 409
        assert "7 calls in batch_" in served.get(f"/console/runs/{run}").text
        model.ends = True
        assert [step["result"] for step in served.until(run, "completed")["steps"]] == SCORES
