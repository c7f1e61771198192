import pytest

from support.batches import BatchModel
from support.served import Served

pytest.importorskip("starlette", reason="needs the server extra")


@pytest.fixture
def model():
    with BatchModel() as server:
        server.ends = False
        yield server


def test_a_batch_is_not_offered_as_a_decision(project):
    project.write("storage/leads.csv", "name\nann\nbo\n")
    run = project.run("1. [[scorer]]\n   each: rows of storage/leads.csv\n   batch: true\n", code=3).record
    with Served(project) as served:
        page = served.get(f"/console/runs/{run['id']}").text
        assert (
            "scorer waits for the provider" in page
            and f"Sent as a batch: {run['waiting'][0]['preview']}." in page
        )
        assert "data-decides" not in page
        assert "Nothing is waiting" in served.get("/console/waiting").text
