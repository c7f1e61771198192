"""OpenAI's Batch API, for Chat Completions and for Responses."""

import os
from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from urllib.parse import quote

from foldrun.providers.batches import BatchApi, BatchStatus, LargeBody, Listed, Result
from foldrun.providers.errors import Fault, fault_from
from foldrun.providers.round_trip import encode_body
from foldrun.providers.wires import JsonObject

ENDED = ("completed", "failed", "expired", "cancelled")


class Api(BatchApi):
    most_calls, most_bytes, mixes_models, separator = 50_000, 199_000_000, False, b"\n"

    def line(self, call_id: str, body: bytes) -> bytes:
        fields = call_id.encode(), self._wire.path.encode(), body
        return b'{"custom_id":"%s","method":"POST","url":"/v1%s","body":%s}' % fields

    async def upload(self, token: str, lines: LargeBody) -> str:
        boundary = os.urandom(16).hex()
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        head = (
            f'{part}"purpose"\r\n\r\nbatch\r\n'
            f'{part}"file"; filename="{_file_name(token)}"\r\nContent-Type: application/octet-stream\r\n\r\n'
        )
        form = lines.between(head.encode(), f"\n\r\n--{boundary}--\r\n".encode())
        content_type = f"multipart/form-data; boundary={boundary}"
        async with self._json("POST", self._url("/files"), form, content_type) as file:
            return str(file["id"])

    async def create(self, token: str, lines: LargeBody, upload: str) -> BatchStatus:
        body = {"input_file_id": upload, "endpoint": f"/v1{self._wire.path}", "completion_window": "24h"}
        async with self._json("POST", self._url("/batches"), encode_body(dict(body))) as batch:
            return _status(batch)

    async def status(self, batch_id: str) -> BatchStatus:
        async with self._json("GET", self._url_of("batches", batch_id)) as batch:
            return _status(batch)

    async def cancel(self, batch_id: str) -> None:
        async with self._open("POST", self._url_of("batches", batch_id, "/cancel")):
            pass

    async def results(self, status: BatchStatus) -> AsyncGenerator[tuple[str, Result]]:
        for file in status.files:
            url = self._url_of("files", file, "/content")
            async with aclosing(self._results_at(url, _result)) as results:
                async for result in results:
                    yield result

    async def delete(self, file_id: str) -> None:
        try:
            async with self._open("DELETE", self._url_of("files", file_id)):
                pass
        except Fault as fault:
            if fault.status != 404:
                raise

    async def uploads_of(self, token: str) -> list[str]:
        async with self._json("GET", self._url("/files", purpose="batch", order="desc")) as page:
            return [str(file["id"]) for file in page["data"] if file.get("filename") == _file_name(token)]

    async def find(
        self, token: str, upload: str, count: int, sent_at: float, others: Container[str]
    ) -> BatchStatus | None:
        """A batch is made only once its file's id has been stored."""
        return await super().find(token, upload, count, sent_at, others) if upload else None

    async def _page(self, after: str) -> tuple[list[Listed], bool]:
        async with self._json("GET", self._url("/batches", limit=100, after=after)) as page:
            listed = [Listed(b["created_at"], 0, b["input_file_id"], _status(b)) for b in page["data"]]
            return listed, bool(page.get("has_more"))

    async def _pick(self, listed: list[Listed], token: str, upload: str, count: int) -> BatchStatus | None:
        return next((each.status for each in listed if each.upload == upload), None)

    def _url_of(self, kind: str, name: str, action: str = "") -> str:
        return self._url(f"/{kind}/{quote(name, safe='')}{action}")


def _file_name(token: str) -> str:
    return f"foldrun-{token}.jsonl"


def _status(batch: JsonObject) -> BatchStatus:
    counts = batch.get("request_counts") or {}
    errors = (batch.get("errors") or {}).get("data") or [{"message": "the batch failed"}]
    failure = Fault("rejected", str(errors[0].get("message"))) if batch["status"] == "failed" else None
    return BatchStatus(
        id=str(batch["id"]),
        ended=batch["status"] in ENDED,
        done=counts.get("completed", 0) + counts.get("failed", 0),
        answered=counts.get("completed", 0),
        files=tuple(filter(None, [batch.get("output_file_id"), batch.get("error_file_id")])),
        failure=failure,
        is_over_limit=errors[0].get("code") == "token_limit_exceeded",
        cancelled=batch["status"] == "cancelled",
    )


def _result(line: JsonObject) -> Result:
    response, error = line.get("response") or {}, line.get("error") or {}
    if error.get("code") == "batch_expired":
        return "expired"
    if error.get("code") == "batch_cancelled":
        return "cancelled"
    if response.get("status_code") == 200 and not response["body"].get("error"):
        return dict(response["body"])
    status = response.get("status_code")
    return fault_from(error or response["body"], None if status == 200 else status)
