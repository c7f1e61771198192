"""The rows that have never been run, against output in the shapes that their documents give."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.messages import Usage
from foldrun.runners import runner_named
from foldrun.runners.base import CliCall

NAMES = ("omp", "openclaw", "hermes", "dsh", "agy", "grok", "fm")
CALL = CliCall(
    prompt="--yolo", system="", cwd=Path("w"), scratch=Path("s"), sessions=Path("k"), new_session="n"
)


def report(name, *printed, code=0, stderr="", file=None):
    reader = runner_named(name).reader(CALL)
    for each in printed:
        for line in (each if isinstance(each, str) else json.dumps(each)).splitlines():
            reader.line(line)
    return reader.report(code, stderr, lambda path: file and json.dumps(file))


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_never_an_option(name):
    command = runner_named(name).command(CALL)
    assert "--yolo" not in command.argv
    assert command.stdin == "--yolo" or " --yolo" in command.argv


@pytest.mark.parametrize("name", NAMES)
def test_silence_and_crashes_are_failures(name):
    assert report(name).error
    assert "boom" in report(name, "{half", code=1, stderr="boom").error


@pytest.mark.parametrize("name", ["omp", "openclaw", "hermes", "dsh", "grok"])
def test_garbage_is_no_reply(name):
    assert "<html>" in report(name, "<html>").error
    assert "[[[" in report(name, "[" * 100_000).error


def test_hermes_fails_though_it_exits_0():
    assert report("hermes", "HTTP 401", file={"failed": True}).error == "HTTP 401"
    done = report("hermes", "a\n\nb", file={"failed": False, "input_tokens": 5, "output_tokens": 2})
    assert (done.text, done.error, done.usage) == ("a\n\nb", None, Usage(5, 2))


def test_openclaw_is_read_past_a_notice():
    result = {"ok": True, "final": "hi", "usage": {"input": 3, "output": 1, "cacheRead": 4}, "costUsd": 0.5}
    done = report("openclaw", "an update is out", json.dumps(result, indent=2))
    assert (done.text, done.error, done.usage, done.cost) == ("hi", None, Usage(7, 1, 4), 0.5)
    assert report("openclaw", {"ok": False, "error": {"message": "401"}}, code=1).error == "401"


def test_dsh_adds_up_its_steps_and_fails_with_its_turn():
    step = {"type": "status", "phase": "step_end", "usage": {"inputTokens": 3, "outputTokens": 1}}
    done = report("dsh", {"type": "session", "sessionId": "s"}, step, step, {"type": "final", "text": "hi"})
    assert (done.text, done.error, done.session, done.usage) == ("hi", None, "s", Usage(6, 2))
    end = {"type": "status", "phase": "turn_end", "reason": {"kind": "error", "error": {"message": "no key"}}}
    assert report("dsh", end, {"type": "final", "text": ""}).error == "no key"


def test_grok_fails_when_it_cancels_its_turn():
    done = report("grok", {"text": "hi", "stopReason": "EndTurn", "sessionId": "s"})
    assert (done.text, done.error, done.session) == ("hi", None, "s")
    assert "cancelled" in report("grok", {"text": "I will edit", "stopReason": "Cancelled"}).error


def test_dsh_does_not_drop_a_model_in_silence():
    with pytest.raises(UserError, match="big-1"):
        runner_named("dsh").command(replace(CALL, model="big-1"))
