import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.model import Reply, call
from support.served import Served

pytest.importorskip("sse_starlette", reason="needs the server extra")

DOCS = Path(__file__).parents[2] / "docs"
ONE_STEP = "1. [[writer]] — write\n"
GATED = "1. [[scout]] — look\n2! [[writer]] — write\n"


@pytest.fixture
def served(project):
    project.flow(ONE_STEP)
    project.flow(GATED, "gated")
    with Served(project, "--allow-host", "flows.example.com") as server:
        yield server


def test_a_fresh_run_pays_for_what_reuse_would_take(served, project, model):
    project.write("storage/one.csv", "name\nann\n")
    project.flow("1. [[writer]]\n   each: rows of storage/one.csv\n   reuse: true\n", "weekly")
    for options, paid in (({}, 1), ({}, 1), ({"fresh": True}, 2)):
        served.until(served.start("weekly", **options), "completed")
        assert len(model.requests) == paid


def test_many_gates_are_decided_in_one_request(served, project):
    project.write("storage/three.csv", "name\nann\nbob\ncyd\n")
    project.flow("1! [[writer]]\n", "one")
    project.flow("1. [[flow:one]]\n   each: rows of storage/three.csv\n", "three")
    served.until(run := served.start("three"), "parked")
    held, *_ = gates = served.get(f"/runs/{run}").json()["waiting"]
    refused = [{"all": True, "except": ["typo"]}, {"except": [held["id"]]}, {"all": True, "gate": held["id"]}]
    assert [served.post(f"/runs/{run}/approve", body).status_code for body in refused] == [409, 400, 400]
    assert served.get(f"/runs/{run}").json()["waiting"] == gates
    left = served.post(f"/runs/{run}/approve", {"all": True, "except": [held["id"]]}).json()["waiting"]
    assert left == [held]
    served.post(f"/runs/{run}/approve", {"all": True})
    served.until(run, "completed")


def test_a_run_is_followed_through_its_gate_and_the_stream_resumes(served, model):
    model.on("scout", call("Nothing"), "found\n\nevent: end\ndata: {}\n")
    run = served.start("gated", task="go")
    events = served.events(run)
    served.until(run, "parked")
    assert [(w["run"], w["gate"]["kind"]) for w in served.get("/waiting").json()] == [(run, "approve")]
    assert served.post(f"/runs/{run}/answer", {"text": "x"}).status_code == 409
    approver = served.new_token("boss", "approve")
    decided = served.post(f"/runs/{run}/approve", {"note": "fine"}, token=approver)
    assert (decided.status_code, decided.json()["steps"]) == (202, [])
    seen = list(events)
    assert [data for name, data, _ in seen if name == "end"] == [{"status": "completed"}]
    assert {d["key"]: d["status"] for name, d, _ in seen if name == "step"} == dict.fromkeys(
        ("scout", "writer"), "completed"
    )
    trace = [event for event in seen if event[0] == "trace"]
    assert "approved by boss" in [data["detail"] for _, data, _ in trace]
    for count, (_, _, last) in enumerate(trace, 1):
        rest = served.events(run, headers={"last-event-id": last})
        assert [event for event in rest if event[0] == "trace"] == trace[count:]


def test_every_route_needs_its_scope_and_flow(served):
    from foldrun.journal.tokens import SCOPES
    from foldrun.server.api import ENDPOINTS

    served.until(run := served.start("gated"), "parked")
    elsewhere = served.new_token("elsewhere", *SCOPES, flows=["main"])
    for number, each in enumerate(ENDPOINTS):
        path = each.path.replace("{id}", run).replace("{name}", "gated").replace("{path:path}", "a")
        unfit = served.new_token(f"unfit{number}", *set(SCOPES) - set(each.scopes.split()))
        replies = [
            served.send(each.method, path, token=token, json={"flow": "gated"})
            for token in (None, "wrong", unfit, elsewhere)
        ]
        assert [reply.status_code for reply in replies[:3]] == [401, 401, 403], path
        assert replies[3].status_code == 403 or (replies[3].is_success and "gated" not in replies[3].text)


def test_a_token_is_not_stored_and_revoking_it_ends_its_stream(served, project):
    served.until(run := served.start("gated"), "parked")
    viewer = project.cli("token", "create", "viewer", "--scope", "read").out.strip()
    assert not any(viewer.encode() in file.read_bytes() for file in project.root.glob(".foldrun/journal*"))
    events = served.events(run, token=viewer)
    assert project.cli("token", "revoke", "viewer").code == 0
    assert "end" not in [name for name, _, _ in events]
    assert served.get("/runs", token=viewer).status_code == 401
    assert "viewer" not in project.cli("token", "list").out


def test_the_sign_in_link_sets_a_cookie_once(served):
    signed = served.post(served.link, token=None)
    assert signed.status_code == 303
    assert "HttpOnly" in signed.headers["set-cookie"]
    assert "SameSite" in signed.headers["set-cookie"]
    again = served.post(served.link, token=None, headers={"cookie": ""})
    assert again.status_code == 401
    assert "set-cookie" not in again.headers


def test_other_origins_and_hosts_are_refused(served):
    served.post(served.link, token=None)
    for headers, status in [
        ({}, 200),
        ({"origin": served.url}, 200),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "other.example.com"}, 403),
        ({"origin": "https://flows.example.com"}, 200),
    ]:
        reply = served.get("/runs", token=None, headers=headers)
        assert reply.status_code == status, headers
        assert reply.headers["content-security-policy"].startswith("default-src 'self'")
    assert served.get("/runs", headers={"host": "flows.example.com"}).status_code == 200


def test_an_oversized_body_is_refused_on_every_path(served):
    for path in ("/runs", "/hooks/main", "/nowhere"):
        for content in (b"x" * 6_000_000, iter([b"x" * 1_000_000] * 6)):
            assert served.send("POST", path, content=content).status_code == 413


def test_a_malformed_request_starts_no_run(served):
    deep = b'{"flow": "main", "inputs": {"a": ' + b"[" * 100_000
    for body in (b"{", b"[]", b'{"flow": "\xff"}', b'{"flow": "main", "budget": -1}', deep):
        reply = served.send("POST", "/runs", content=body)
        assert reply.status_code == 400
        assert reply.json()["error"]
    for flow in ("nothing", "agent:writer", "../AGENTS.md"):
        assert served.post("/runs", {"flow": flow}).status_code == 404
    assert served.get("/runs").json() == []


def test_a_broken_flow_is_listed_with_its_findings_and_refused(served, project):
    project.flow("1. [[ghost]] — a\n", "broken")
    flows = {flow["name"]: (flow["groups"], len(flow["findings"])) for flow in served.get("/flows").json()}
    assert flows == {"broken": ([], 1), "gated": ([["scout"], ["writer"]], 0), "main": ([["writer"]], 0)}
    refusal = served.post("/runs", {"flow": "broken"})
    assert (refusal.status_code, refusal.json()["findings"]) == (
        409,
        served.get("/flows/broken").json()["findings"],
    )


def test_a_key_starts_one_run_across_servers(served, project, model):
    def start(server, task="a"):
        headers = {"idempotency-key": "k"}
        return server.post("/runs", {"flow": "main", "task": task}, token=served.token, headers=headers)

    with Served(project) as second, ThreadPoolExecutor(8) as pool:
        second.get("/runs")
        (run,) = {reply.json()["id"] for reply in pool.map(start, [served, second] * 4)}
        served.until(run, "completed")
        assert start(second, "b").status_code == 409
    assert model.order == ["writer"]
    assert len(served.get("/runs").json()) == 1


def test_no_file_of_the_server_can_be_read(served, project):
    project.flow("---\ninputs:\n  my-doc: {type: file}\n---\n" + ONE_STEP, "reader")
    private = project.write("private/notes.txt", "PRIVATE")
    for name in ("my-doc", "MY_DOC"):
        assert served.post("/runs", {"flow": "reader", "inputs": {name: str(private)}}).status_code == 400
    run = served.start("reader", inputs={"my-doc": {"content": "AP8=", "encoding": "base64"}})
    outputs = Path(served.until(run, "completed")["outputs"])
    assert (outputs.parent / "inputs/my-doc").read_bytes() == b"\0\xff"
    shutil.rmtree(outputs, ignore_errors=True)
    project.write(outputs / "é/page.html", "<script>")
    (outputs / "file").symlink_to(private)
    (outputs / "folder").symlink_to(private.parent)
    os.mkfifo(outputs / "pipe")
    assert served.get(f"/runs/{run}/outputs").json() == [{"path": "é/page.html", "size": 8}]
    page = served.get(f"/runs/{run}/outputs/é/page.html")
    assert (page.text, page.headers["content-type"]) == ("<script>", "application/octet-stream")
    for path in ("file", "folder/notes.txt", "pipe", "é", "%2e%2e/inputs/my-doc", str(private), "%00"):
        assert served.get(f"/runs/{run}/outputs/{path}").status_code == 404, path


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_stop_resume_and_shutdown(served, project, model, ending):
    model.on("writer", Reply("late", hold=(release := threading.Event())))
    run = served.start()
    model.wait_for("writer")
    assert served.post(f"/runs/{run}/resume").status_code == 409
    assert served.post(f"/runs/{run}/stop").json()["status"] == "stopped"
    assert served.post(f"/runs/{run}/resume").json()["status"] == "running"
    events = served.events(run)
    next(events)
    served.process.send_signal(ending)
    assert project.finish(served.process).err == ""
    release.set()
    record = project.status()
    assert record["status"] == "interrupted"
    assert record["ended_at"]


def test_the_description_is_published(served):
    published = json.loads((DOCS / "openapi.json").read_text())
    assert served.get("/openapi.json").json() == published, "python -m foldrun.server.openapi makes it anew"


@pytest.mark.outside
@pytest.mark.skipif("FOLDRUN_TEST_SCHEMATHESIS" not in os.environ, reason="needs FOLDRUN_TEST_SCHEMATHESIS")
def test_generated_requests_cause_no_server_error(served, project):
    served.until(ended := served.start(), "completed")
    served.until(parked := served.start("gated"), "parked")
    for run in (ended, parked):
        # Made-up names would all stop at 404.
        project.write("schemathesis.toml", f'[parameters]\n"path.id" = "{run}"\n"body.flow" = "main"\n')
        checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
        command = [os.environ["FOLDRUN_TEST_SCHEMATHESIS"], "run", f"{served.url}/openapi.json"]
        command += ["-H", f"Authorization: Bearer {served.token}", "--checks", checks, "-n", "25"]
        command += ["--phases", "coverage,fuzzing"]
        command += ["--exclude-path-regex", "/(stream|stop)$"] if run == parked else []
        done = subprocess.run(
            command, cwd=project.root, env=project.env, capture_output=True, text=True, timeout=600
        )
        print(done.stdout[-1500:])
        assert done.returncode == 0, done.stdout + done.stderr
