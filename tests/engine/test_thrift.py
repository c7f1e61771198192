"""What keeps the model's bill and the start-up small. Timings are in benchmarks/, not here."""

import json
import subprocess
import sys

import pytest

from support.model import WIRES, Reply, call, mark

HEAVY = {
    "asyncio",
    "httpx",
    "pycurl",
    "rich",
    "jinja2",
    "jsonschema",
    "genai_prices",
    "mcp",
    "mistune",
    "sqlite3",
    "uv",
}


def imported_by(project, *args):
    command = [sys.executable, "-X", "importtime", "-m", "foldrun", *args]
    ran = subprocess.run(
        command, cwd=project.root, env=project.env, capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.stderr.splitlines()}


def test_commands_import_only_what_they_need(project, model, sqlite_only):
    project.write("storage/a.txt", "text")
    project.agent("writer", "tools: [Read]")
    project.flow("1. [[writer]]\n")
    model.on("writer", call("Read", file_path="storage/a.txt"), "done")
    assert imported_by(project, "--help") & (HEAVY | {"yaml"}) == set()
    assert imported_by(project, "check") & HEAVY == set()
    assert imported_by(project, "run", "main") & HEAVY == {"asyncio", "pycurl", "sqlite3"}
    assert imported_by(project, "status", "--json") & (HEAVY | {"yaml"}) == {"sqlite3"}
    assert imported_by(project, "status") & (HEAVY | {"yaml"}) == {"rich", "sqlite3"}


def test_the_engine_adds_few_words_to_a_plain_step(project, model):
    project.run("1. [[scout]] — LOOK\n2. [[writer]] — WRITE\n", "--task", "TASK")
    text = model.requests[1].system + model.requests[1].conversation
    for theirs in ("HOUSE-RULES", mark("writer"), "RESULT-scout", "WRITE", "TASK"):
        text = text.replace(theirs, "")
    assert len(text.encode()) < 150  # a token is never less than a byte


@pytest.mark.parametrize("wire", WIRES)
def test_instances_differ_only_in_their_item(project, model, wire):
    project.provider(wire)
    project.write("storage/rows.csv", "n\nAAA\nBBB\nCCC\n")
    project.run("1. [[scout]]\n2. [[worker]] — WORK\n   each: rows of storage/rows.csv\n")
    bodies = {
        json.dumps(r.body).replace(item, "")
        for r in model.of("worker")
        for item in ("AAA", "BBB", "CCC")
        if item in r.conversation
    }
    assert len(bodies) == 1 and model.of("worker")[0].conversation.endswith('"}')
    if wire == "anthropic":
        shared, item = model.of("worker")[0].body["messages"][0]["content"]
        assert "WORK" in shared["text"] and "cache_control" in shared and "Your item" in item["text"]


@pytest.mark.parametrize("wire", WIRES)
def test_each_turn_begins_with_the_last(project, model, wire):
    project.provider(wire)
    project.agent("worker", "tools: [read]")
    model.on("worker", *[call("Glob", pattern="*")] * 3, Reply("done", cached=900))
    assert "900 cached" in project.run("1. [[worker]]\n").err

    def parts(request):
        text = json.dumps(request.body).replace(', "cache_control": {"type": "ephemeral"}', "")
        body = json.loads(text)
        return body, body.pop("messages", None) or body.pop("input")

    for earlier, later in zip(model.requests, model.requests[1:], strict=False):
        (settings, messages), (later_settings, later_messages) = parts(earlier), parts(later)
        assert (settings, messages) == (later_settings, later_messages[: len(messages)])


@pytest.mark.parametrize(("shared", "alone"), [(20_000, True), (100, False)])
def test_one_instance_warms_the_cache_only_for_a_long_prefix(project, model, shared, alone):
    project.write("storage/rows.csv", "n\n1\n2\n3\n4\n")
    model.on("scout", "x" * shared)
    peak = 3 if alone else 4
    model.on("worker", Reply("first", delay=0.1, peak=0 if alone else peak), Reply("rest", peak=peak))
    project.run("1. [[scout]]\n2. [[worker]]\n   each: rows of storage/rows.csv\n")
    first, *rest = model.of("worker")
    assert all(request.started >= first.ended for request in rest) == alone and model.peak() >= 3


@pytest.mark.parametrize("later", [False, True], ids=["fan-out", "later in a pipeline"])
def test_the_first_paid_call_warms_the_cache_when_earlier_items_are_reused(project, model, later):
    project.agent("worker", body="A long brief. " * 1000)
    project.write("storage/rows.csv", "n\n1\n")
    each = "   each: rows of storage/rows.csv\n"
    steps = f"1. [[scout]]\n{each}2. [[worker]]\n   each: results\n" if later else f"1. [[worker]]\n{each}"
    project.run(flow := f"---\nreuse: true\n---\n{steps}")
    model.requests.clear()
    project.write("storage/rows.csv", "n\n1\n2\n3\n4\n5\n")
    model.on("worker", Reply("first", delay=0.1), Reply("rest", peak=3))
    project.run(flow)
    first, *rest = model.of("worker")
    assert len(rest) == 3 and all(request.started >= first.ended for request in rest)


def test_a_flow_for_each_item_puts_what_its_items_share_first_and_names_the_item_once(project, model):
    project.provider("anthropic")
    project.write("storage/rows.csv", "n\nAAA\nBBB\n")
    model.on("drafter", lambda request: f"DRAFT-{len(model.of('drafter'))}")
    project.flow("1. [[drafter]]\n2. [[critic]]\n3. [[editor]] — polish it\n", "inner")
    project.run(
        "1. [[scout]]\n2. [[flow:inner]] — be kind\n   each: rows of storage/rows.csv\n   parallel: 1\n"
    )
    (shared, own), (same, _) = (request.body["messages"][0]["content"] for request in model.of("editor"))
    assert shared == same
    assert "cache_control" in shared
    assert all(words in shared["text"] for words in ("RESULT-scout", "be kind", "polish it"))
    assert (own["text"].count("AAA"), own["text"].count("DRAFT-1")) == (1, 1)
