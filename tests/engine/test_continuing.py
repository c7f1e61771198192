import json

import pytest

from support.model import WIRES, Reply, call

OVERFLOW = Reply("prompt is too long", status=400)


@pytest.fixture
def reader(project, model):
    project.write("storage/big.txt", "EXPENSIVE " + "x" * 6000)
    project.agent("reader", "tools: [read]")
    return Reply(calls=call("Read", file_path="storage/big.txt").calls, reasoning="PRIVATE-THOUGHT")


@pytest.mark.parametrize("wire", WIRES)
def test_reasoning_goes_back_only_under_the_prompt_that_it_was_made_for(project, model, reader, wire):
    project.provider(wire)
    model.on("reader", reader, "read it")
    project.run(
        "1. [[reader]]\n2. [[reader]] — SAME\n   continue: true\n2. [[other]] — FORK\n   continue: reader\n"
    )
    same, fork = model.of("reader")[2], model.of("other")[0]
    assert "EXPENSIVE" in same.conversation and "FORK" not in same.conversation
    assert "EXPENSIVE" in fork.conversation and "SAME" not in fork.conversation
    assert ["PRIVATE-THOUGHT" in json.dumps(request.body) for request in (same, fork)] == [True, False]


def test_a_loop_keeps_one_conversation_going(project, model):
    model.on("writer", "ONE", "TWO", "THREE")
    model.on("editor", "NO", "NO", "OK")
    project.run("1. [[writer]]\n   continue: true\n2. [[editor]]\n   loop: 2\n   until: OK\n")
    assert [len(request.body["messages"]) - 1 for request in model.of("writer")] == [1, 3, 5]


def test_a_fan_out_pays_for_one_summary(project, model, reader):
    model.on("reader", reader, "a\nb\nc")
    model.on(None, "THE-SUMMARY")
    project.run(
        "1. [[reader]]\n2. [[worker]]\n   each: lines\n   continue: reader\n   compact: keep the PRICES\n"
    )
    (summarising,) = model.of(None)
    assert "EXPENSIVE" in summarising.conversation and "PRICES" in summarising.system
    assert [("THE-SUMMARY" in r.conversation, "EXPENSIVE" in r.conversation) for r in model.of("worker")] == [
        (True, False)
    ] * 3


def test_an_overflow_is_compacted_in_pieces_that_fit_and_survives_a_resume(project, model, reader):
    model.on("reader", reader, OVERFLOW, Reply("down", status=401), "done")
    model.on(None, lambda r: OVERFLOW if len(r.conversation) > 4000 else "PIECE")
    project.run("1. [[reader]] — THE-ORDERS\n", code=1)
    run = project.drive("resume", "last")
    last = model.requests[-1].conversation
    assert "THE-ORDERS" in last and last.count("PIECE") == 2 and "EXPENSIVE" not in last
    assert len(model.of(None)) == 3 and "compacted" in run.record["notes"][0]


def test_a_first_prompt_that_does_not_fit_is_an_error_not_a_cut(project, model):
    model.on("writer", OVERFLOW)
    assert "too long" in project.run("1. [[writer]]\n", code=1).record["error"] and len(model.requests) == 1


@pytest.mark.parametrize(
    ("wire", "turn"), [("anthropic", Reply(reasoning="PAUSED", stop="pause_turn")), ("openai", Reply("\n"))]
)
def test_a_continued_conversation_has_the_turns_that_the_first_had(project, model, reader, wire, turn):
    project.provider(wire)
    model.on("reader", reader, turn, "read it", "done")
    project.run("1. [[reader]]\n2. [[reader]]\n   continue: true\n")
    first, continued = (request.body["messages"] for request in model.of("reader")[2:])
    assert [message["role"] for message in continued[: len(first)]] == [message["role"] for message in first]
    assert ("PAUSED" in json.dumps(continued)) == (wire == "anthropic")
