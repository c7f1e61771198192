import signal
import threading

import pytest

from support.model import Reply, call
from support.project import DOLLARS_PER_CALL


def dollars(calls):
    return f"{calls * DOLLARS_PER_CALL:.4f}"


def test_a_budget_holds_under_fan_out_and_can_be_raised(project, model):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(30)))
    model.on("worker", Reply("ok", delay=0.05))
    flow = "1? [[worker]]\n   each: rows of storage/rows.csv\n   tolerate: 100%\n   retry: 2\n"
    assert "--budget" in project.run(flow, "--budget", dollars(10), code=1).record["error"]
    assert len(model.requests) == 10
    project.drive("resume", "last", code=1)
    assert len(model.requests) == 10
    run = project.drive("resume", "last", "--budget", 1)
    assert len(model.requests) == 30 and run.record["cost_usd"] == pytest.approx(30 * DOLLARS_PER_CALL)


def test_an_agents_budget_counts_its_consults_and_the_step_goes_on_at_its_turn(project, model):
    project.agent("expert")
    project.agent("writer", f"agents: [expert]\nbudget: {dollars(2)}")
    model.on("writer", Reply(calls=[("consult_expert", {"question": "?"})] * 3), "done")
    project.run("1. [[writer]]\n   retry: 3\n", code=1)
    assert model.order == ["writer", "expert"]
    project.drive("resume", "last", "--budget", 1)
    assert model.order == ["writer", *["expert"] * 3, "writer"]


def test_a_nested_flows_budget_is_remembered_across_a_park(project, model):
    project.flow(f"---\nbudget: {dollars(1)}\n---\n1. [[first]]\n2! [[second]]\n", "inner")
    project.run("1. [[scout]]\n2. [[flow:inner]]\n", code=3)
    assert "flow:inner has spent" in project.drive("approve", "last", code=1).record["error"]
    assert model.order == ["scout", "first"]


def test_a_budget_needs_a_price_and_an_unreported_cost_is_not_free(project, model):
    project.flow("1. [[worker]]\n")
    project.provider(prices=None)
    refused = project.cli("run", "main", "--budget", 1)
    assert refused.code == 2 and "price" in refused.err and not model.requests
    assert project.run().record["cost_usd"] is None
    project.provider()
    model.on("worker", Reply(calls=call("nothing").calls, usage=None))
    assert "budget" in project.run(None, "--budget", 0.01, code=1).record["error"]


def test_cheap_calls_of_another_step_or_a_first_item_do_not_open_the_budget(project, model):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(100)))
    model.on("small", Reply("ok", usage=(1, 1)))
    model.on("big", Reply("ok", usage=(1, 1)), Reply("ok", usage=(10, 16_000), delay=0.2))
    run = project.run("1. [[small]]\n2. [[big]]\n   each: rows of storage/rows.csv\n", "--budget", 1, code=1)
    assert run.record["cost_usd"] < 2


def test_cheap_tool_calls_do_not_open_the_budget_to_the_dear_answers_after_them(project, model):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(100)))
    look = Reply(calls=call("open_document", name="storage/").calls, usage=(1, 1))
    model.on("writer", lambda r: Reply("ok", usage=(10, 8000), delay=0.05) if r.tool_results else look)
    run = project.run("1. [[writer]]\n   each: rows of storage/rows.csv\n", "--budget", 1, code=1)
    assert 1 <= run.record["cost_usd"] < 1.13


def test_with_a_stated_output_limit_only_one_call_can_overshoot(project, model):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(150)))
    project.agent("writer", "max-output-tokens: 8000")
    model.on("writer", *[Reply("ok", usage=(1, 1))] * 50, Reply("ok", usage=(10, 8000), delay=0.05))
    run = project.run("1. [[writer]]\n   each: rows of storage/rows.csv\n", "--budget", 1, code=1)
    assert 1 <= run.record["cost_usd"] < 1.13


def test_a_roomy_budget_soon_lets_a_fan_out_run_wide(project, model):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(120)))
    model.on("worker", Reply("ok", delay=0.2))
    project.run("1. [[worker]]\n   each: rows of storage/rows.csv\n", "--budget", 1)
    assert model.peak() >= 20


@pytest.mark.parametrize("owner", ["run", "flow", "agent"])
@pytest.mark.parametrize(
    "lost",
    [Reply("slow", delay=1), Reply("half", broken=True), Reply(calls=call("nothing").calls, usage=None)],
    ids=["timed out", "broke off", "no usage"],
)
def test_a_call_with_no_known_cost_stays_charged_as_its_worst_case(project, model, owner, lost):
    limit = {name: "budget: 0.1\n" * (name == owner) for name in ("run", "flow", "agent")}
    project.agent("worker", limit["agent"])
    project.flow(f"---\n{limit['flow']}---\n1. [[worker]]\n   timeout: 0.5s\n   retry: 9\n", "inner")
    model.on("worker", lost)
    assert "budget" in project.run(f"---\n{limit['run']}---\n1. [[flow:inner]]\n", code=1).record["error"]
    project.drive("resume", "last", code=1)
    assert len(model.requests) == 1


def test_a_broken_stream_counts_the_usage_that_it_reported_and_says_so(project, model):
    project.provider("anthropic")
    model.on("worker", Reply("half", broken=True), "whole")
    record = project.run("1. [[worker]]\n").record
    assert record["tokens"] == {"input": 2000, "output": 100, "cached": 0}
    assert record["cost_usd"] > 2 * DOLLARS_PER_CALL
    assert "the most that it can have been billed" in record["notes"][0]


@pytest.mark.parametrize(
    ("how", "owner"), [("SIGKILL", "run"), ("SIGKILL", "agent"), ("SIGINT", "run"), ("stop", "flow")]
)
def test_a_call_in_flight_when_the_run_ends_is_charged_once(project, model, how, owner):
    limit = {name: "budget: 0.1\n" * (name == owner) for name in ("run", "flow", "agent")}
    project.agent("worker", limit["agent"])
    project.flow(f"---\n{limit['flow']}---\n1. [[worker]]\n", "inner")
    project.flow(f"---\n{limit['run']}---\n1. [[flow:inner]]\n")
    model.on("worker", Reply(hold=threading.Event()), "done")
    process = project.start("run", "main")
    model.wait_for("worker")
    if how == "stop":
        project.cli("stop", "last")
    else:
        process.send_signal(getattr(signal, how))
    project.finish(process)
    spent = project.drive("resume", "last", code=1).record
    assert "budget" in spent["error"] and len(model.requests) == 1
    assert spent["cost_usd"] == pytest.approx(16_384 * 15 / 1e6, abs=0.001)
    done = project.drive("resume", "last", "--budget", 1).record
    assert done["cost_usd"] == pytest.approx(spent["cost_usd"] + DOLLARS_PER_CALL)


def test_a_call_that_was_answered_or_refused_is_not_charged_on_a_resume(project, model):
    model.on("worker", call("nothing"), Reply(status=400), "done")
    project.run("1. [[worker]]\n", "--budget", 1, code=1)
    assert project.drive("resume", "last").record["cost_usd"] == pytest.approx(2 * DOLLARS_PER_CALL)
