import pytest

from support.batches import BatchModel
from support.metered import ROWS, flow, tickets
from support.project import DOLLARS_PER_CALL

BATCHED = flow(f"1. [[a]]|{ROWS}|batch: true")


@pytest.fixture
def model():
    with BatchModel() as server:
        yield server


def test_batched_calls_count_at_list_price(project, sqlite_only):
    tickets(project, range(10, 20), lambda _: 5)
    assert project.run(BATCHED, "--wait").record["cost_usd"] < 6 * DOLLARS_PER_CALL
    likely = project.drive("plan", "main").record["likely"]
    figures = [likely[name] for name in ("cost_usd", "batch_saves_usd", "net_usd")]
    assert figures == pytest.approx([n * DOLLARS_PER_CALL for n in (10, 5, 5)])


def test_a_sample_of_a_batched_flow_answers_at_once(project):
    tickets(project, range(10, 20), lambda _: 5)
    whole = project.run(BATCHED, "--sample", 4).record["projection"]
    assert [whole["cost_usd"], whole["net_usd"]] == pytest.approx([n * DOLLARS_PER_CALL for n in (10, 5)])
    assert project.run(None, "--sample", 4, "--batch", code=3).record["projection"] is None
