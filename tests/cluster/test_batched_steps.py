import pytest
from cluster.rig import rows, sender

from support.batches import BatchModel
from support.project import DOLLARS_PER_CALL

FLOW = """
1. [[scorer]]
   each: rows of storage/rows.csv
   batch: true
   max-output-tokens: 100
2. [[editor]]
"""


@pytest.fixture
def model():
    with BatchModel() as server:
        yield server


def test_a_batched_step_stays_with_the_driver_and_shares_the_budget(cluster, project, model):
    rows(project, 5)
    project.flow(FLOW)
    cluster.workers(["one"])
    record = project.run(None, "--budget", "1", "--wait").record
    assert model.sizes == [4] and [sender(request) for request in model.requests] == [""] * 5 + ["one"]
    assert record["cost_usd"] == pytest.approx(4 * DOLLARS_PER_CALL)
