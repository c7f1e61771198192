"""The pages on which foldrun is a server, or talks to one."""

import hmac
import json
import re
import shutil
from datetime import datetime

import httpx
import pytest
from cluster.conftest import cluster as cluster
from cluster.conftest import servers as servers
from cluster.rig import sender
from manual.stand_ins import free_port
from server.test_mcp import Client
from tools.mcp.test_oauth import url as url
from triggers.test_scheduler import desk as desk

from support.channel import Channel
from support.model import Reply, call
from support.served import Served

manual = pytest.mark.manual


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@manual("docs/server.md")
def test_the_server(page, project):
    project.flow("1. [[writer]]\n", "weekly")
    page.swap("8420", free_port())
    with Served(project, *page.arguments("foldrun serve")) as served:
        page.sh("TOKEN=")
        run = json.loads(page.sh("curl").out)["id"]
        assert served.until(run, "completed")["result"] == "RESULT-writer"
        token = page.sh("token create ana").out.strip()
        assert served.post("/runs", {"flow": "weekly"}, token=token).status_code == 403
        with httpx.Client(trust_env=False, follow_redirects=True, headers={"accept": "text/html"}) as browser:
            browser.post(re.search(r"http\S+", page.sh("token link").out)[0])
            assert browser.get(f"{served.url}/runs/{run}").json()["status"] == "completed"


@manual("docs/triggers.md", "schedule:")
def test_a_schedule(page, desk, model):
    page.flow()
    half_past_seven_in_oslo = datetime.fromisoformat("2030-01-01T06:30:00Z").timestamp()
    desk.at(-90, -30, since=half_past_seven_in_oslo)
    assert not model.requests
    desk.at(1, 61, since=half_past_seven_in_oslo)
    assert model.order == ["reporter"]


@manual("docs/triggers.md", "trigger: webhook", "after: [[report]]")
def test_a_webhook_and_a_flow_after_it(page, project, model):
    project.env["GITHUB_WEBHOOK_SECRET"] = secret = "made-up-secret-83a1f0"
    page.flow("trigger: webhook", "report")
    page.flow("after:", "explain")
    model.on("triager", Reply("THE-CAUSE", status=400))
    signature = hmac.new(secret.encode(), b"THE-ISSUE", "sha256").hexdigest()
    signed = {"X-Hub-Signature-256": f"sha256={signature}", "X-GitHub-Delivery": "1"}
    with Served(project) as served:
        assert served.send("POST", "/hooks/report", None, signed, content="forged").status_code == 401
        served.send("POST", "/hooks/report", None, signed, content="THE-ISSUE").raise_for_status()
        model.wait_for("medic")
    assert "THE-ISSUE" in model.of("triager")[0].text and "THE-CAUSE" in model.of("medic")[0].text


@manual("docs/notifications.md")
def test_notifications(page):
    with Channel() as chat:
        page.swap("slack://TOKEN_A/TOKEN_B/TOKEN_C", chat.url)
        page.sh("TEAM_CHAT=")
        page.run(code=3)
        assert ["publisher waits for approval" in text for text in chat.texts] == [True]


@manual("docs/mcp.md")
def test_flows_as_tools(page, project, model):
    page.flow(name="note")
    answer = Client(project).call("note", topic="THE-TOPIC")
    assert "RESULT-writer" in answer["content"][0]["text"] and "THE-TOPIC" in model.requests[0].text


@manual("docs/tools.md")
def test_logging_in_to_a_tool(page, project, model, url):
    def is_logged_in():
        model.on("worker", call("whoami"), "done")
        return "foldrun login tracker" not in project.cli("run", "worker").err

    login = project.start("login", *page.arguments("login tracker"))
    httpx.get(login.stderr.readline().split()[-1], follow_redirects=True, trust_env=False)
    assert project.finish(login).code == 0
    assert is_logged_in() and "you sent Bearer" in model.requests[-1].tool_results[0]
    page.sh("--forget")
    assert not is_logged_in()


@manual("docs/telemetry.md")
def test_telemetry(page, project):
    from support.collector import collecting

    project.flow("1. [[writer]]\n")
    with collecting() as collector:
        page.swap("localhost:4318", f"127.0.0.1:{collector.server_port}")
        page.sh("foldrun run")
    assert {"invoke_workflow main", "invoke_agent writer"} <= {span.name for span in collector.spans}


@pytest.mark.cluster
@manual("docs/cluster.md")
def test_a_cluster(page, project, model, cluster):
    page.swap("127.0.0.1:7233", project.env.pop("FOLDRUN_TEMPORAL"))
    page.swap("postgresql://foldrun@127.0.0.1/desk", project.env.pop("FOLDRUN_JOURNAL"))
    project.flow("1. [[writer]]\n", "weekly")
    page.sh("FOLDRUN_TEMPORAL=")
    page.sh("FOLDRUN_JOURNAL=")
    cluster.workers(["a"], *page.arguments("foldrun worker"))
    assert page.sh("run weekly").out.strip() == "RESULT-writer"
    assert [sender(request) for request in model.requests] == ["a"]
