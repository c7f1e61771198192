"""`foldrun mcp`, as a client sees it on the wire."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
import threading

import pytest

from foldrun.server.mcp_tools import valid_names
from support.channel import Channel
from support.model import Reply

FILED = "---\ndescription: Reads.\ninputs:\n  the file: {type: file}\n  n: {type: integer, default: 1}\n---\n"


class Client:
    def __init__(self, project, *options):
        self.process = project.start("mcp", *options, stdin=subprocess.PIPE)
        self.notices, self._ids = [], itertools.count(1)
        client = {"name": "test", "version": "1"}
        self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.tell("notifications/initialized")

    def tell(self, method, id=None, **params):
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def hear(self):
        return json.loads(self.process.stdout.readline())

    def ask(self, method, **params):
        self.tell(method, next(self._ids), **params)
        while "method" in (message := self.hear()):
            self.notices.append(message)
        return message["result"]

    def tools(self):
        return {tool["name"]: tool for tool in self.ask("tools/list")["tools"]}

    def call(self, name, **arguments):
        return self.ask("tools/call", name=name, arguments=arguments, _meta={"progressToken": "p"})

    def refusal(self, name, **arguments):
        result = self.call(name, **arguments)
        assert result["isError"]
        return result["content"][0]["text"]


def test_a_flow_takes_its_inputs_and_reports_progress(project, model):
    project.write("storage/private.txt", "PRIVATE")
    project.flow(
        FILED + "1. [[writer]]\n   attach: the file\n2. [[editor]]\n   each: lines\n   max: 5\n", "a note"
    )
    model.on("writer", "one\ntwo")
    client = Client(project)
    schema = client.tools()["a_note"]["inputSchema"]
    assert (list(schema["properties"]), schema["required"]) == (["task", "the_file", "n"], ["the_file"])
    assert "content" in client.refusal("a_note", the_file="storage/private.txt")
    assert "missing input" in client.refusal("a_note")
    assert "integer" in client.refusal("a_note", the_file={"content": "x"}, n="many")
    assert "task" in client.refusal("a_note", the_file={"content": "x"}, task=3)
    assert not model.requests
    run = client.call("a_note", task="THE-TASK", the_file={"content": "THE-TEXT"})["structuredContent"]
    assert run["status"] == "completed" and "RESULT-editor" in run["result"]
    assert "THE-TASK" in model.requests[0].conversation and "THE-TEXT" in model.requests[0].conversation
    progress = [notice["params"] for notice in client.notices]
    assert [each["progress"] for each in progress] == list(range(1, len(progress) + 1))
    assert {"writer: completed", "editor: 2 of 2 items"} <= {each["message"] for each in progress}
    assert project.finish(client.process).out == ""


def test_a_run_that_waits_can_be_read_but_not_decided(project, model):
    project.flow("1. [[writer]]\n2. [[publisher]]\n   ask: Which tone?\n")
    project.flow("1. [[writer]]\n", "hidden")
    hidden = project.drive("run", "hidden").record["id"]
    client = Client(project, "--flow", "Main")
    assert list(client.tools()) == ["main", "read_run"]
    assert "no tool" in client.refusal("hidden") and "no run" in client.refusal("read_run", id=hidden)
    run = client.call("main")["structuredContent"]
    assert (run["status"], run["waiting"][0]["question"]) == ("parked", "Which tone?")
    project.drive("answer", run["id"], "warm")
    assert client.call("read_run", id=run["id"])["structuredContent"]["result"] == "RESULT-publisher"
    model.on("writer", Reply("THE-CAUSE", status=400))
    assert "THE-CAUSE" in client.refusal("main")


@pytest.mark.parametrize(
    ("how", "status"), [("cancel", "stopped"), ("leave", "stopped"), ("signal", "interrupted")]
)
def test_a_call_that_is_abandoned_ends_its_run(project, model, how, status):
    project.flow("1. [[writer]]\n2. [[editor]]\n3. [[sweeper]]\n   always: true\n")
    model.on("writer", Reply("late", hold=(hold := threading.Event())))
    client = Client(project)
    client.tell("tools/call", 99, name="main")
    model.wait_for("writer")
    if how == "cancel":
        client.tell("notifications/cancelled", requestId=99)
        model.wait_for("sweeper")
        assert "main" in client.tools()
    elif how == "signal":
        client.process.send_signal(signal.SIGTERM)
        client.process.wait(30)
    project.finish(client.process)
    hold.set()
    assert (project.status()["status"], model.order) == (status, ["writer", "sweeper"])


def test_a_client_that_stops_reading_ends_the_server_quietly(project):
    project.flow("1. [[writer]]\n")
    client = Client(project)
    client.process.stdout.close()
    client.tell("tools/list", 99)
    client.tell("ping", 100)
    client.process.stdin.close()
    assert (client.process.wait(30), client.process.stderr.read()) == (0, "")


def test_a_slow_channel_does_not_hold_the_answer(project):
    with Channel() as channel:
        channel.hold = threading.Event()
        project.flow(f"---\nnotify: {channel.url}?rto=600\n---\n1! [[writer]]\n")
        client = Client(project)
        run = client.call("main")["structuredContent"]
        channel.wait_for(1)
    project.finish(client.process)
    assert (run["status"], run["notes"], project.status()["status"]) == ("parked", [], "parked")


def test_edits_are_followed(project):
    project.flow("1. [[writer]]\n")
    client = Client(project)
    assert list(client.tools()) == ["main", "read_run"]
    project.flow("1. [[ghost]]\n")
    project.flow("1. [[writer]]\n", "other")
    assert client.hear()["method"] == "notifications/tools/list_changed"
    assert list(client.tools()) == ["other", "read_run"]
    assert "flows/main.md:1: no agent is named" in client.refusal("main")


def test_the_sdks_own_client_calls_a_flow(project):
    import mcp

    project.flow("1. [[writer]]\n")
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "foldrun", "-C", str(project.root), "mcp"], env=project.env
    )

    async def call():
        async with mcp.Client(server) as client:
            return await client.call_tool((await client.list_tools()).tools[0].name, {})

    assert asyncio.run(call()).structured_content["result"] == "RESULT-writer"


def test_every_name_gets_a_valid_spelling_of_its_own():
    names = ["a b", "a_b", "週報", "月報", "read_run", "x" * 70, "x" * 71, "v1.2"]
    spelt = valid_names(names, ["read_run"])
    assert list(spelt.values()) == names and "read_run" not in spelt
    assert (spelt["a_b"], spelt["v1.2"]) == ("a_b", "v1.2")
    assert all(name.isascii() and " " not in name and len(name) <= 64 for name in spelt)
