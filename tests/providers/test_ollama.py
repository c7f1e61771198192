"""Ollama cuts a prompt in silence, except on its own route when told not to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from foldrun.messages import Assistant, ToolCall, ToolResult, User
from foldrun.providers.errors import ProviderError
from support.client import Client

WINDOW = 1000  # tokens, of one character each


class Ollama(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"models": [{"name": "m:latest", "context_length": WINDOW}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        tokens = sum(len(turn["content"] or "") for turn in body["messages"])
        if self.path == "/api/chat":
            self.server.probes.append(body)
            refuses = tokens > WINDOW and body["truncate"] is False
            self.answer(400 if refuses else 200, {"error": "the input length exceeds the context length"})
        else:
            usage = {"prompt_tokens": tokens if tokens <= WINDOW else WINDOW // 2, "completion_tokens": 50}
            self.answer(200, {"choices": [{"message": {"content": "Hi"}}], "usage": usage})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def ollama():
    with ThreadingHTTPServer(("127.0.0.1", 0), Ollama) as server:
        server.probes, server.client = [], Client(f"http://127.0.0.1:{server.server_port}", name="ollama")
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("length", "probes"), [(10, 0), (900, 1)])
def test_a_prompt_that_fits_is_answered_and_only_a_long_one_is_checked(ollama, length, probes):
    assert ollama.client.ask(User("x" * length)).message.text == "Hi"
    assert len(ollama.probes) == probes


@pytest.mark.parametrize("length", [WINDOW + 1, WINDOW - 20], ids=["prompt", "with its reply"])
def test_what_passes_the_window_is_too_long(ollama, length):
    with pytest.raises(ProviderError, match="OLLAMA_CONTEXT_LENGTH") as raised:
        ollama.client.ask(User("x" * length))
    assert raised.value.kind == "overflow"


def test_tool_calls_are_checked_in_ollamas_own_form(ollama):
    asked = Assistant("", (ToolCall("c1", "look", '{"q": 1}'),))
    with pytest.raises(ProviderError, match="exceeds the context length"):
        ollama.client.ask(User("x" * 600), asked, ToolResult("c1", "y" * 600))
    assert ollama.probes[0]["messages"][2]["tool_calls"] == [
        {"function": {"name": "look", "arguments": {"q": 1}}}
    ]


def test_an_ollama_that_is_not_named_is_known_by_its_port(ollama, monkeypatch):
    monkeypatch.setattr("foldrun.providers.endpoint.OLLAMA_PORT", ollama.server_port)
    with pytest.raises(ProviderError, match="OLLAMA_CONTEXT_LENGTH"):
        Client(f"http://127.0.0.1:{ollama.server_port}").ask(User("x" * 2 * WINDOW))
