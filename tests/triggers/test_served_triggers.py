"""Triggers through the real `foldrun serve`."""

import hmac
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.model import Reply

pytest.importorskip("uvicorn", reason="needs the server extra")
SECRET = "hook-secret-83a1f0"


def serve(project):
    process = project.start("serve", "--port", 0)
    address = next(found[0] for line in process.stdout if (found := re.search(r"http://[\d.:]+", line)))
    return process, httpx.Client(base_url=address, timeout=20, trust_env=False)


def bearer(project, *options):
    made = project.cli("token", "create", f"t{len(options)}", *options)
    return {"Authorization": f"Bearer {made.out.strip()}"}


def mac(text):
    return hmac.new(SECRET.encode(), text.encode(), "sha256").hexdigest()


def signed(front):
    return f"---\ntrigger: webhook\nsigning-secret: ${{HOOK}}\n{front}\n---\n1. [[writer]]\n"


def test_webhooks_on_two_servers(project, model):
    project.flow(signed("signature: github\nidempotency: X-GitHub-Delivery"))
    project.flow(signed("signature: slack"), "slack")
    project.flow("---\nafter: [[main]]\n---\n1. [[editor]]\n", "next")
    project.flow("---\ntrigger: webhook\n---\n1. [[ghost]]\n", "broken")
    token = bearer(project, "--scope", "run", "--scope", "read", "--flow", "broken")
    with serve(project)[1] as one, serve(project)[1] as two:
        body = f"an issue was opened {SECRET}"
        good = {"X-Hub-Signature-256": f"sha256={mac(body)}", "X-GitHub-Delivery": "d1"}
        assert one.post("/hooks/main", content=body, headers=good).status_code == 401  # no secret yet
        project.write(".env", f"HOOK={SECRET}\n")
        assert one.post("/hooks/main", content="forged", headers=good).status_code == 401
        ping = one.post("/hooks/main", content=body, headers=good | {"X-GitHub-Event": "ping"})
        assert ping.json()["outcome"] == "skipped"
        with ThreadPoolExecutor(6) as pool:
            answers = list(
                pool.map(lambda c: c.post("/hooks/main", content=body, headers=good), [one, two] * 3)
            )
        assert sorted(answer.status_code for answer in answers) == [200] * 5 + [202]
        assert len({answer.json()["id"] for answer in answers}) == 1
        model.wait_for("editor")
        assert model.order == ["writer", "editor"]
        assert "an issue was opened" in model.of("writer")[0].conversation
        assert SECRET not in model.of("writer")[0].conversation

        body, stamp = '{"type": "url_verification", "challenge": "abc"}', str(int(time.time()))
        slack = {"X-Slack-Request-Timestamp": stamp, "X-Slack-Signature": f"v0={mac(f'v0:{stamp}:{body}')}"}
        assert one.post("/hooks/slack", content=body).status_code == 401
        assert one.post("/hooks/slack", content=body, headers=slack).json() == {"challenge": "abc"}

        assert one.post("/hooks/next", headers=token).status_code == 404
        assert one.post("/hooks/broken").status_code == 401
        assert one.post("/hooks/broken", content=b"\xff", headers=token).status_code == 400
        assert one.post("/hooks/broken", headers=token).status_code == 422
        assert one.get("/fires").status_code == 401
        assert one.get("/fires?limit=x", headers=token).status_code == 400
        seen = one.get("/fires", headers=token).json()
        assert [(fire["flow"], fire["outcome"]) for fire in seen] == [("broken", "refused")]


def test_a_killed_servers_run_and_queue_go_on_in_the_next(project, model):
    hold = threading.Event()
    model.on("writer", Reply("late", hold=hold), "done")
    project.flow("---\ntrigger: webhook\n---\n1. [[writer]]\n")
    token = bearer(project, "--scope", "run")
    process, client = serve(project)
    with client:
        answers = [client.post("/hooks/main", content=task, headers=token) for task in ("job-a", "job-b")]
    assert [answer.json()["outcome"] for answer in answers] == ["started", "queued"]
    model.wait_for("writer")
    process.kill()
    process.wait()
    hold.set()
    with serve(project)[1]:
        model.wait_for("writer", 3)
    assert [re.search("job-.", call.conversation)[0] for call in model.requests] == [
        "job-a",
        "job-a",
        "job-b",
    ]
