import io
import zipfile
from pathlib import Path

import pytest

from support.model import Reply
from support.served import Served

pytest.importorskip("starlette", reason="needs the server extra")
REFUSED = Reply("no", status=400)
FLOW = """
    1. [[worker]]
       each: rows of storage/rows.csv
       parallel: 1
       tolerate: 1
    2. [[tool:post]]
       each: results
"""


@pytest.fixture
def served(project, model):
    project.write("storage/rows.csv", "name\nAPPLE\nPEAR\nPLUM\n")
    log = str(project.root / "sent.txt")
    code = f"import json, sys; print(json.load(sys.stdin)['item']['name'], file=open({log!r}, 'a'))"
    project.script("post", code, "outward: true")
    project.flow(FLOW)
    model.on(
        "worker",
        lambda asked: REFUSED if "PEAR" in asked.conversation and len(model.of("worker")) < 4 else "ok",
    )
    with Served(project) as served:
        yield served


def test_a_retry_pays_and_sends_for_the_failed_item_alone_whatever_was_edited(project, model, served):
    served.until(first := served.start(), "completed")
    project.agent("worker", body="EDITED")
    again = [served.post(f"/runs/{first}/retry", headers={"idempotency-key": "k"}) for _ in range(2)]
    assert [response.status_code for response in again] == [202, 202]
    (second,) = {response.json()["id"] for response in again}
    served.until(second, "completed")
    (retried,) = model.of("worker")[3:]
    assert "PEAR" in retried.conversation
    assert "EDITED" not in retried.text
    assert sorted(project.read("sent.txt").split()) == ["APPLE", "PEAR", "PLUM"]
    assert served.post(f"/runs/{second}/retry").json()["error"] == "the run has no failed item"
    assert served.post(f"/runs/{first}/rerun", headers={"idempotency-key": "k"}).status_code == 409

    served.until(served.post(f"/runs/{second}/rerun").json()["id"], "completed")
    assert ["EDITED" in request.text for request in model.of("worker")[4:]] == [True] * 3


def test_the_rerun_of_a_test_is_a_test_unless_the_caller_says_otherwise(project, served):
    served.until(first := served.start(sample=1), "completed")
    second = served.until(served.post(f"/runs/{first}/rerun").json()["id"], "completed")
    assert (second["test"], second["sample"], (project.root / "sent.txt").exists()) == (True, 1, False)
    third = served.until(served.post(f"/runs/{first}/rerun", {"test": False}).json()["id"], "completed")
    assert (third["test"], third["sample"], "APPLE" in project.read("sent.txt")) == (False, None, True)


def test_each_action_needs_its_scope_for_that_flow(served):
    served.until(run := served.start(), "completed")
    reader, runner = served.new_token("reader", "read"), served.new_token("runner", "run")
    elsewhere = served.new_token("elsewhere", "read", "run", flows=["other"])
    for verb in ("rerun", "retry"):
        assert [served.post(f"/runs/{run}/{verb}", token=t).status_code for t in (reader, elsewhere)] == [
            403
        ] * 2
    for name in ("report", "outputs.zip"):
        codes = [served.get(f"/runs/{run}/{name}", token=t).status_code for t in (reader, runner, elsewhere)]
        assert codes == [200, 403, 403]
    assert "Rerun" not in served.get(f"/console/runs/{run}", token=reader).text
    assert served.post(f"/runs/{run}/rerun", token=runner).json()["steps"] == []


def test_the_zip_has_every_output_and_follows_no_link(project, served):
    run = served.until(served.start(), "completed")
    folder, large = Path(run["outputs"]), bytes(range(256)) * 5000
    (folder / "deep").mkdir(parents=True)
    files = {"deep/é b.bin": large, "empty": b""}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / "..\\up").write_bytes(b"x")
    (folder / "link").symlink_to(project.root / "AGENTS.md")
    (folder / "linked").symlink_to(project.root / "storage")
    response = served.get(f"/runs/{run['id']}/outputs.zip")
    assert response.headers["content-disposition"].startswith("attachment")
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files | {"..%5Cup": b"x"}


@pytest.mark.parametrize("new", ["", "new "])
@pytest.mark.parametrize("source", ["rows of storage/rows.csv", "files in storage/fruit"])
def test_a_retry_leaves_out_what_was_added_since(project, model, served, new, source):
    for name in ("APPLE", "PEAR", "PLUM"):
        project.write(f"storage/fruit/{name}.txt", name)
    project.flow(FLOW.replace("rows of storage/rows.csv", new + source))
    served.until(first := served.start(), "completed")
    project.write("storage/rows.csv", "name\nFIG\nAPPLE\nPEAR\nPLUM\n")
    project.write("storage/fruit/FIG.txt", "FIG")
    served.until(served.post(f"/runs/{first}/retry").json()["id"], "completed")
    assert sorted(project.read("sent.txt").replace(".txt", "").split()) == ["APPLE", "PEAR", "PLUM"]
    assert len(model.of("worker")) == 4


def test_a_retry_reads_a_file_that_was_mended(project, model, served):
    project.write("storage/fruit/a.txt", "PEAR")
    project.write("storage/fruit/b.txt", "PLUM")
    project.flow(FLOW.replace("rows of storage/rows.csv", "files in storage/fruit"))
    served.until(first := served.start(), "completed")
    project.write("storage/fruit/a.txt", "MENDED")
    served.until(served.post(f"/runs/{first}/retry").json()["id"], "completed")
    assert ["MENDED" in request.conversation for request in model.of("worker")] == [False, False, True]


@pytest.mark.parametrize("new", ["", "new "])
def test_a_retry_of_a_sample_stays_a_sample_of_the_whole_table(project, model, served, new):
    project.write("storage/rows.csv", "name\nFIG\nKIWI\nPEAR ONE\nPEAR TWO\n")
    project.flow(FLOW.replace("rows of", f"{new}rows of"))
    first = served.until(served.start(sample=2), "completed")

    refused = served.post(f"/runs/{first['id']}/retry", {"test": False})
    assert "was a sample" in refused.json()["error"]
    again = served.until(served.post(f"/runs/{first['id']}/retry").json()["id"], "completed")
    assert again["projection"]["steps"][0]["items"] == first["projection"]["steps"][0]["items"] == 4
