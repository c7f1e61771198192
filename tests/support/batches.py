"""The scripted model, with Anthropic's and OpenAI's batch APIs in front of it.

A batch is worked through at the first look while `ends` is true, and its results come back shuffled. A
scripted reply with the status EXPIRES stands for a request that the provider never got to.
"""

import itertools
import json
import random
import re
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import message_from_bytes
from urllib.parse import parse_qs, urlsplit

from support.model import PATHS, Handler, Model, Request

EXPIRES = 408
PAGE = 2  # batches in one page of a list, so that paging is needed


@dataclass
class Batch:
    id: str
    path: str
    headers: dict
    bodies: dict  # by custom id
    file: str = ""
    made_at: float = field(default_factory=time.time)
    results: list | None = None  # (custom id, status, body)
    cancelled: bool = False
    has_files: bool = False
    error: dict | None = None  # why none of it ran


class BatchModel(Model):
    def __init__(self):
        super().__init__()
        self._server.RequestHandlerClass = BatchHandler
        self.batches, self.files = {}, {}
        self.batched = []  # those of `requests` that came in a batch
        self.ends = True
        self.cancels = True  # whether a batch that is cancelled ends
        self.done_before_cancel = 0  # how many calls a cancelled batch had answered
        self.queue_limit = None  # a larger batch fails as OpenAI's do when the queue is full
        # By "create", "status", "results" or "delete": what the next such requests meet. That is a status, or
        # "lose", which does the work and hangs up, or "short", which leaves out the last result.
        self.mishaps = {}
        self.numbers, self.lock = itertools.count(1), threading.RLock()

    @property
    def sizes(self):
        return [len(batch.bodies) for batch in self.batches.values()]

    def work_on(self, batch):
        if batch.results is None and (self.cancels if batch.cancelled else self.ends):
            calls = list(batch.bodies.items())[: self.done_before_cancel if batch.cancelled else None]
            batch.results = [(name, *self._result(batch, body)) for name, body in calls]
            random.Random(0).shuffle(batch.results)
        return batch

    def _result(self, batch, body):
        if body.keys() & {"stream", "stream_options"}:
            return 400, {"error": {"type": "invalid_request_error", "message": "a batch cannot stream"}}
        self.batched.append(request := Request(PATHS[batch.path], batch.path, batch.headers, body, 0))
        reply = self.answer(request)
        rendered = json.loads(self.render(request, reply)[1])
        if reply.status != 200:
            rendered["error"]["type"] = "api_error" if reply.status >= 500 else "invalid_request_error"
        return reply.status, rendered


class BatchHandler(Handler):
    def do_POST(self):
        if urlsplit(self.path).path in PATHS:
            super().do_POST()
        else:
            self.do_GET()

    def do_GET(self):
        size = int(self.headers.get("content-length", 0))
        if len(data := self.rfile.read(size)) < size:
            return
        with self.server.model.lock:
            status, body = self._answer(self.server.model, data)
        if status == "lose":
            self.close_connection = True
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET

    def _answer(self, model, data):
        address = urlsplit(self.path)
        words = address.path.replace("/messages/", "/").split("/")[2:]
        is_create, is_results = (
            (self.command, words) == ("POST", ["batches"]),
            words[-1] in ("results", "content"),
        )
        kind = (
            "create" if is_create else "results" if is_results else "status" if words[0] == "batches" else ""
        )
        kind = "delete" if self.command == "DELETE" else kind
        mishap = model.mishaps[kind].pop(0) if model.mishaps.get(kind) else None
        if isinstance(mishap, int):
            return mishap, {"error": {"message": "a scripted mishap"}}
        body = self._route(model, words, parse_qs(address.query), data)
        if body is None:
            return 404, {"error": {"message": "not found"}}
        if mishap == "short":
            return 200, b"\n".join(body.splitlines()[:-1])
        return mishap or 200, body

    def _route(self, model, words, query, data):
        match [self.command, *words]:
            case ["POST", "files"]:
                form = message_from_bytes(f"content-type: {self.headers['content-type']}\n\n".encode() + data)
                purpose, file = form.get_payload()
                assert purpose.get_payload() == "batch"
                model.files[name := f"file-{next(model.numbers)}"] = (
                    file.get_filename(),
                    file.get_payload(decode=True),
                )
                return {"id": name}
            case ["GET", "files"]:
                return {"data": [{"id": name, "filename": file[0]} for name, file in model.files.items()]}
            case ["GET", "files", name, "content"] if name in model.files:
                return model.files[name][1]
            case ["DELETE", "files", name] if model.files.pop(name, None):
                return {"deleted": True}
            case ["POST", "batches"]:
                return view(model, self._create(model, json.loads(data)))
            case ["GET", "batches"]:
                names = list(model.batches)[::-1]
                after = query.get("after") or query.get("after_id")
                names = names[names.index(after[0]) + 1 :] if after else names
                page = [view(model, model.work_on(model.batches[name])) for name in names[:PAGE]]
                return {"data": page, "has_more": len(names) > PAGE}
            case ["GET", "batches", name] if name in model.batches:
                return view(model, model.work_on(model.batches[name]))
            case ["POST", "batches", name, "cancel"] if name in model.batches:
                model.batches[name].cancelled = True
                return view(model, model.batches[name])
            case ["GET", "batches", name, "results"] if name in model.batches:
                return as_lines(anthropic_results(model.batches[name]))
        return None

    def _create(self, model, given):
        if file := given.get("input_file_id", ""):
            lines = [json.loads(line) for line in model.files[file][1].splitlines()]
            assert {(line["method"], line["url"]) for line in lines} == {("POST", given["endpoint"])}
            assert len({line["body"]["model"] for line in lines}) == 1
        else:
            lines = given["requests"]
        bodies = {line["custom_id"]: line.get("body") or line["params"] for line in lines}
        assert len(bodies) == len(lines) and all(re.fullmatch(r"[\w-]{1,64}", name) for name in bodies)
        headers = {name.lower(): value for name, value in self.headers.items()}
        batch = Batch(
            f"batch_{next(model.numbers)}", given.get("endpoint", "/v1/messages"), headers, bodies, file
        )
        if model.queue_limit and len(bodies) > model.queue_limit:
            batch.results, batch.error = [], {"code": "token_limit_exceeded", "message": "The queue is full."}
        model.batches[batch.id] = batch
        return batch


def as_lines(values):
    return "".join(f"{json.dumps(value)}\n" for value in values).encode()


def view(model, batch):
    return openai_view(model, batch) if batch.file else anthropic_view(batch)


def anthropic_results(batch):
    results = {}
    for name, status, body in batch.results:
        if status == 200:
            results[name] = {"type": "succeeded", "message": body}
        else:
            results[name] = {"type": "expired"} if status == EXPIRES else {"type": "errored", "error": body}
    results |= {name: {"type": "canceled"} for name in batch.bodies if name not in results}
    return [{"custom_id": name, "result": result} for name, result in results.items()]


def anthropic_view(batch):
    has_ended = batch.results is not None
    kinds = [line["result"]["type"] for line in anthropic_results(batch)] if has_ended else []
    counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
    return {
        "id": batch.id,
        "processing_status": "ended" if has_ended else "in_progress",
        "request_counts": {"processing": len(batch.bodies) - len(kinds), **counts},
        "created_at": datetime.fromtimestamp(batch.made_at, UTC).isoformat().replace("+00:00", "Z"),
    }


def openai_view(model, batch):
    answered, failed = [], []
    for name, status, body in batch.results or ():
        line = {"custom_id": name, "response": {"status_code": status, "body": body}, "error": None}
        if status == EXPIRES:
            line |= {"response": None, "error": {"code": "batch_expired", "message": "Too late."}}
        (answered if status == 200 else failed).append(line)
    files = {
        f"file-{kind}-{batch.id}": lines for kind, lines in (("out", answered), ("err", failed)) if lines
    }
    if files and not batch.has_files:
        batch.has_files = True
        model.files |= {name: ("results.jsonl", as_lines(lines)) for name, lines in files.items()}
    ending = "failed" if batch.error else "cancelled" if batch.cancelled else "completed"
    return {
        "id": batch.id,
        "status": "in_progress" if batch.results is None else ending,
        "input_file_id": batch.file,
        "created_at": int(batch.made_at),
        "output_file_id": f"file-out-{batch.id}" if answered else None,
        "error_file_id": f"file-err-{batch.id}" if failed else None,
        "errors": batch.error and {"data": [batch.error]},
        "request_counts": {"total": len(batch.bodies), "completed": len(answered), "failed": len(failed)},
    }
