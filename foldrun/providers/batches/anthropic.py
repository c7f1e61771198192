"""Anthropic's Message Batches."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from urllib.parse import quote

from foldrun.providers.batches import BatchApi, BatchStatus, LargeBody, Listed, Result
from foldrun.providers.errors import fault_from
from foldrun.providers.wires import JsonObject

PATH = "/v1/messages/batches"


class Api(BatchApi):
    most_calls, most_bytes, mixes_models, separator = 100_000, 255_000_000, True, b","

    def line(self, call_id: str, body: bytes) -> bytes:
        return b'{"custom_id":"%s","params":%s}' % (call_id.encode(), body)

    async def create(self, token: str, lines: LargeBody, upload: str) -> BatchStatus:
        async with self._json("POST", self._url(PATH), lines.between(b'{"requests":[', b"]}")) as batch:
            return _status(batch)

    async def status(self, batch_id: str) -> BatchStatus:
        async with self._json("GET", self._url_of(batch_id)) as batch:
            return _status(batch)

    async def cancel(self, batch_id: str) -> None:
        async with self._open("POST", self._url_of(batch_id, "/cancel")):
            pass

    def results(self, status: BatchStatus) -> AsyncGenerator[tuple[str, Result]]:
        # The batch's `results_url` is not followed, since that could send the API key to another host.
        return self._results_at(self._url_of(status.id, "/results"), _result)

    async def _page(self, after: str) -> tuple[list[Listed], bool]:
        async with self._json("GET", self._url(PATH, limit=100, after_id=after)) as page:
            return [_listed(batch) for batch in page["data"]], bool(page.get("has_more"))

    async def _pick(self, listed: list[Listed], token: str, upload: str, count: int) -> BatchStatus | None:
        """A batch has no label. Only its results tell whose it is, so those of this size must end first."""
        candidates = [each.status for each in listed if each.count == count]
        for status in (status for status in candidates if status.ended):
            async with aclosing(self.results(status)) as results:
                if (first := await anext(results, None)) and first[0].startswith(token):
                    return status
        return None if all(status.ended for status in candidates) else BatchStatus(id="", ended=False)

    def _url_of(self, batch_id: str, action: str = "") -> str:
        return self._url(f"{PATH}/{quote(batch_id, safe='')}{action}")


def _status(batch: JsonObject) -> BatchStatus:
    counts = batch["request_counts"]
    return BatchStatus(
        id=str(batch["id"]),
        ended=batch["processing_status"] == "ended",
        done=sum(counts.values()) - counts["processing"],
        answered=counts["succeeded"],
    )


def _listed(batch: JsonObject) -> Listed:
    made_at = datetime.fromisoformat(batch["created_at"]).timestamp()
    return Listed(made_at, sum(batch["request_counts"].values()), "", _status(batch))


def _result(line: JsonObject) -> Result:
    match (result := line["result"])["type"]:
        case "succeeded":
            return dict(result["message"])
        case "expired":
            return "expired"
        case "canceled":
            return "cancelled"
    return fault_from(result.get("error") or result)
