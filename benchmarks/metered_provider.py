"""A simulated provider that keeps a bill: Chat Completions, with a prefix cache and OpenAI's batch API."""

import json
import threading
import time
from contextlib import suppress
from email.parser import BytesParser
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

PRICES = {"input": 1, "cache_read": 0.1, "output": 5}  # dollars for a million tokens; a batch costs half
TOKEN = 4  # characters
# The cache grows in small steps, so that no engine gains from where its prompt happens to end.
SHORTEST_CACHED, CACHE_STEP = 1024 * TOKEN, 8 * TOKEN


def prompt_of(request):
    """All that is billed as input, in the order in which a provider caches it."""
    parts = [json.dumps(request[field]) for field in ("tools", "response_format") if request.get(field)]
    for message in request["messages"]:
        content = message["content"]
        parts += [content] if isinstance(content, str) else [part["text"] for part in content]
    return "\n".join(parts)


class Meter:
    """Bills requests. `answer` gives the JSON value that the model replies to a prompt with."""

    def __init__(self, answer):
        self.dollars, self.calls = 0.0, 0
        self._answer, self._prefixes, self._lock = answer, set(), threading.Lock()

    def empty_cache(self):
        self._prefixes.clear()

    def complete(self, request, *, batched):
        prompt = prompt_of(request)
        text = json.dumps(self._answer(prompt))
        with self._lock:
            cached = self._cache(prompt)
            cost = (len(prompt) - cached) * PRICES["input"] + cached * PRICES["cache_read"]
            self.dollars += (cost + len(text) * PRICES["output"]) / TOKEN / 1e6 / (2 if batched else 1)
            self.calls += 1
        message, reason = {"role": "assistant", "content": text}, "stop"
        if isinstance(forced := request.get("tool_choice"), dict):
            function = {"name": forced["function"]["name"], "arguments": text}
            call = {"id": "call_1", "type": "function", "function": function}
            message, reason = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
        used, made = round(len(prompt) / TOKEN), round(len(text) / TOKEN)
        usage = {"prompt_tokens": used, "completion_tokens": made, "total_tokens": used + made}
        return {
            "id": "reply",
            "object": "chat.completion",
            "created": 1,
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached // TOKEN}},
        }

    def _cache(self, prompt):
        """Stores the prompt's prefixes, and returns the length of the longest that was there already."""
        longest, running = 0, sha1(prompt[: SHORTEST_CACHED - CACHE_STEP].encode())
        for end in range(SHORTEST_CACHED, len(prompt) + 1, CACHE_STEP):
            running.update(prompt[end - CACHE_STEP : end].encode())
            if (prefix := running.digest()) in self._prefixes:
                longest = end
            self._prefixes.add(prefix)
        return longest


class Provider(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, meter):
        super().__init__(("127.0.0.1", 0), Handler)
        self.meter, self.files, self.batches, self._numbers = meter, {}, {}, count(1)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def store(self, content):
        self.files[name := f"file-{next(self._numbers)}"] = content
        return name

    def file_record(self, name):
        sizes = {"bytes": len(self.files[name]), "created_at": int(time.time())}
        return {
            "id": name,
            "object": "file",
            "filename": name,
            "purpose": "batch",
            "status": "processed",
        } | sizes

    def run_batch(self, order):
        """A batch is worked through at once, and is seen to have ended at the first look."""
        results = []
        for line in map(json.loads, self.files[order["input_file_id"]].splitlines()):
            response = {"status_code": 200, "body": self.meter.complete(line["body"], batched=True)}
            results.append(json.dumps({"custom_id": line["custom_id"], "response": response, "error": None}))
        now, total = int(time.time()), len(results)
        begun = order | {"id": f"batch-{next(self._numbers)}", "object": "batch", "created_at": now}
        self.batches[begun["id"]] = begun | {
            "status": "completed",
            "completed_at": now,
            "output_file_id": self.store("\n".join(results).encode() + b"\n"),
            "request_counts": {"total": total, "completed": total, "failed": 0},
        }
        return begun | {
            "status": "in_progress",
            "request_counts": {"total": total, "completed": 0, "failed": 0},
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a contender exits with its connections open
            super().handle()

    def respond(self):
        answer, kind = self.route(self.read_body()), "application/json"
        if isinstance(answer, str):
            answer, kind = answer.encode(), "text/event-stream"
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(404 if answer is None else 200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = respond

    def read_body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16)))
            self.rfile.readline()
        return b"".join(chunks)

    def route(self, body):
        provider = self.server
        match self.command, self.path.partition("?")[0].removeprefix("/v1/").split("/"):
            case "POST", ["chat", "completions"]:
                reply = provider.meter.complete(request := json.loads(body), batched=False)
                return as_stream(reply) if request.get("stream") else reply
            case "POST", ["files"]:
                head = f"content-type: {self.headers['content-type']}\n\n".encode()
                upload = next(
                    part for part in BytesParser().parsebytes(head + body).walk() if part.get_filename()
                )
                return provider.file_record(provider.store(upload.get_payload(decode=True)))
            case "GET", ["files", name, *content] if name in provider.files:
                return provider.files[name] if content else provider.file_record(name)
            case "DELETE", ["files", name]:
                return {"id": name, "object": "file", "deleted": provider.files.pop(name, None) is not None}
            case "POST", ["batches"]:
                return provider.run_batch(json.loads(body))
            case "GET", ["batches"]:
                return {"object": "list", "data": [*reversed(provider.batches.values())], "has_more": False}
            case "GET", ["batches", name]:
                return provider.batches.get(name)
        return None

    def log_message(self, *_):
        pass


def as_stream(reply):
    choice = reply["choices"][0]
    chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": choice["message"]}]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
