import pytest

from foldrun.messages import ModelRequest, User
from foldrun.providers.stream_choice import PROOF, StreamChoice
from support.model import Reply

FLOW = "1. [[scorer]] — score\n   each: rows of storage/rows.csv\n   parallel: 8\n"


@pytest.fixture(autouse=True)
def rows(project):
    project.write("storage/rows.csv", "id\n" + "".join(f"{n}\n" for n in range(PROOF * 3)))


@pytest.mark.parametrize("wire", ["openai", "anthropic", "responses"])
def test_quick_items_stop_streaming_and_are_read_and_priced_alike(project, model, wire):
    project.provider(wire)
    model.on("scorer", Reply("fine", delay=0.03))
    steps = project.run(FLOW).steps("scorer")
    whole = [request.body for request in model.requests if not request.body["stream"]]
    assert all(request.body["stream"] for request in model.requests[:PROOF])
    assert whole and not any("stream_options" in body for body in whole)
    assert len({(step["result"], step["cost_usd"]) for step in steps}) == 1


@pytest.mark.parametrize(
    "failure",
    [Reply("only stream mode is supported", status=400), Reply("x", broken=True), Reply(body=b"{}")],
)
def test_a_server_that_needs_streams_gets_them_again(project, model, failure):
    model.on("scorer", lambda request: Reply("fine", delay=0.03) if request.body["stream"] else failure)
    project.run(FLOW)
    assert [request.body["stream"] for request in model.requests].count(False) == 1


def test_one_slow_reply_keeps_its_own_step_streaming():
    choice = StreamChoice(always=False)
    quick, slow = (ModelRequest(model="m", system="", messages=[User("item", name)]) for name in "ab")
    for seconds in [60, *[1] * PROOF]:
        choice.replied(quick, 1)
        choice.replied(slow, seconds)
    assert [choice.streams(quick, 1), choice.streams(slow, 8), choice.streams(quick, 8)] == [
        True,
        True,
        False,
    ]
