"""What the batch APIs share: a request's body, the HTTP calls, and the search for a lost batch."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Iterator, Sequence
from contextlib import asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from typing import ClassVar, Literal
from urllib.parse import urlencode, urlsplit, urlunsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foldrun.messages import Json, ModelRequest, Reply
from foldrun.providers.credential import Credential
from foldrun.providers.errors import SHAPE_ERRORS, Fault, ProviderError, final_error, unexpected_format
from foldrun.providers.request_options import ModelOptions, merge_params
from foldrun.providers.round_trip import encode_body, refusal
from foldrun.providers.target import Target, request_url
from foldrun.providers.tool_history import with_valid_calls
from foldrun.providers.transport import HttpResponse, Transport
from foldrun.providers.wires import JsonObject, Wire

SILENCE_SECONDS, UPLOAD_SECONDS = 120, 3600
CLOCK_SKEW_SECONDS = 900  # a margin for clock error, on top of what the server's `Date` header shows
# If foldrun died while it sent a batch, the provider may still be reading it. So a batch that the provider
# does not list is looked for again after this wait, which grows with the number of calls.
LISTING_SECONDS, LISTING_SECONDS_A_CALL = 2.0, 0.001
NO_SUCH_API = (404, 405, 501)
# Request fields that are removed in a batch, which has no streaming and no choice of speed or service tier.
_NOT_IN_A_BATCH = dict.fromkeys(("stream", "stream_options", "speed", "service_tier"))


class LargeBody(Struct, frozen=True):
    """A request's body that is too large to hold in memory. It can be read more than once."""

    size: int
    parts: Callable[[], Iterator[bytes]]

    def between(self, head: bytes, tail: bytes) -> "LargeBody":
        return LargeBody(len(head) + self.size + len(tail), lambda: chain([head], self.parts(), [tail]))


class BatchStatus(Struct, frozen=True, kw_only=True):
    id: str
    ended: bool
    done: int = 0
    answered: int = 0  # the calls that have a reply, and so are billed
    files: tuple[str, ...] = ()  # the provider's files that hold the batch's results
    failure: Fault | None = None  # why the provider ran none of it
    is_over_limit: bool = False  # the batch exceeded the account's limit on queued work
    cancelled: bool = False  # if so, a call that has no result was never run


class Listed(Struct, frozen=True):
    made_at: float
    count: int
    upload: str
    status: BatchStatus


Result = JsonObject | Fault | Literal["expired", "cancelled"]  # the object is a reply's body


class BatchApi(ABC):
    """One server's batch API. Its methods raise Fault, and never try again."""

    most_calls: ClassVar[int]
    most_bytes: ClassVar[int]
    mixes_models: ClassVar[bool]
    separator: ClassVar[bytes]  # between two lines

    def __init__(
        self, target: Target, credential: Credential, wire: Wire, options_of: Callable[[str], ModelOptions]
    ) -> None:
        self._target, self._credential, self._wire, self._options_of = target, credential, wire, options_of
        self._transport = Transport(target.base_url, SILENCE_SECONDS)
        self._uploads = Transport(target.base_url, UPLOAD_SECONDS)
        self._clock_lead = 0.0  # how far this machine's clock is ahead of the server's

    def body(self, request: ModelRequest, refusals: Sequence[Fault] = ()) -> bytes | None:
        """The request without the options that `refusals` blame. None if the last of them blames none."""
        model = ModelOptions(self._target, request.model) if refusals else self._options_of(request.model)
        messages = with_valid_calls(request.messages, self._target.preset.call_id_pattern)
        request = replace(request, messages=messages)
        options = model.for_request(request)
        for fault in refusals:
            if not (lowered := model.after_refusal(request, options, fault)):
                return None
            options = lowered[0]
        return encode_body(merge_params(self._wire.body(request, options), model.params | _NOT_IN_A_BATCH))

    def reply(self, body: JsonObject, model_id: str) -> Reply:
        reader = self._wire.reader()
        try:
            reader.whole(body)
            reply = reader.reply(self._options_of(model_id).origin)
        except SHAPE_ERRORS as error:
            raise unexpected_format(repr(error)) from None
        if reply is None:
            raise Fault("rejected", "the reply has no end")
        return reply

    def error(self, fault: Fault, model_id: str = "", tries: int = 1) -> ProviderError:
        return final_error(fault, self._target, model_id, tries)

    @abstractmethod
    def line(self, call_id: str, body: bytes) -> bytes: ...

    async def upload(self, token: str, lines: LargeBody) -> str:
        """The id of the file that now holds the lines, if this API takes one. It costs nothing."""
        return ""

    @abstractmethod
    async def create(self, token: str, lines: LargeBody, upload: str) -> BatchStatus: ...

    @abstractmethod
    async def status(self, batch_id: str) -> BatchStatus: ...

    @abstractmethod
    async def cancel(self, batch_id: str) -> None: ...

    @abstractmethod
    def results(self, status: BatchStatus) -> AsyncGenerator[tuple[str, Result]]:
        """Each call's id and result, in no order."""

    async def delete(self, file_id: str) -> None:  # noqa: B027
        """Does nothing for a file that is gone."""

    async def uploads_of(self, token: str) -> list[str]:
        """The files that were uploaded for a batch, for when their ids were lost."""
        return []

    async def find(
        self, token: str, upload: str, count: int, sent_at: float, others: Container[str]
    ) -> BatchStatus | None:
        """The batch, or None if it was never made. Its id is empty for as long as that cannot be told."""
        for delay in (0, LISTING_SECONDS + count * LISTING_SECONDS_A_CALL):
            await asyncio.sleep(delay)
            listed = [each for each in await self._listed_since(sent_at) if each.status.id not in others]
            if found := await self._pick(listed, token, upload, count):
                return found
        return None

    async def aclose(self) -> None:
        await self._transport.aclose()
        await self._uploads.aclose()

    @abstractmethod
    async def _page(self, after: str) -> tuple[list[Listed], bool]:
        """Batches, newest first, and whether there are more."""

    @abstractmethod
    async def _pick(
        self, listed: list[Listed], token: str, upload: str, count: int
    ) -> BatchStatus | None: ...

    async def _listed_since(self, sent_at: float) -> list[Listed]:
        found: list[Listed] = []
        while True:
            page, has_more = await self._page(found[-1].status.id if found else "")
            earliest = sent_at - self._clock_lead - CLOCK_SKEW_SECONDS
            found += (recent := [each for each in page if each.made_at >= earliest])
            if not (has_more and page and len(recent) == len(page)):
                return found

    def _url(self, path: str, **query: str | int) -> str:
        """The address of a path that is written as the wire's own is."""
        parts = urlsplit(request_url(self._target.base_url, self._wire.path))
        given = urlencode({name: value for name, value in query.items() if value})
        return urlunsplit(
            parts._replace(
                path=parts.path.removesuffix(self._wire.path) + path,
                query="&".join(filter(None, [parts.query, given])),
            )
        )

    @asynccontextmanager
    async def _open(
        self, method: str, url: str, body: bytes | LargeBody = b"", content_type: str = ""
    ) -> AsyncIterator[HttpResponse]:
        headers = self._target.headers | ({"content-type": content_type} if content_type else {})
        if isinstance(body, LargeBody):
            headers["content-length"] = str(body.size)
        transport, sent = (
            (self._uploads, body.parts) if isinstance(body, LargeBody) else (self._transport, body)
        )
        key, refused = await self._credential.header(), []
        while True:
            async with transport.request(method, url, key | headers, sent) as response:
                if 200 <= response.status < 300:
                    if date := parsedate_tz(response.header("date")):
                        self._clock_lead = max(0, time.time() - mktime_tz(date))
                    yield response
                    return
                fault = refusal(response, await response.read_all())
            refused.append(key)
            if fault.kind != "auth" or not (other := await self._credential.alternative(refused)):
                raise fault
            key = other

    @asynccontextmanager
    async def _json(
        self, method: str, url: str, body: bytes | LargeBody = b"", content_type: str = ""
    ) -> AsyncIterator[Json]:
        """Gives the reply. Failing to find a field in it, inside the block, raises Fault."""
        async with self._open(method, url, body, content_type) as response:
            data = await response.read_all()
        try:
            yield _decode(data)
        except SHAPE_ERRORS as error:
            raise unexpected_format(repr(error)) from None

    async def _results_at(
        self, url: str, read: Callable[[JsonObject], Result]
    ) -> AsyncGenerator[tuple[str, Result]]:
        async with self._open("GET", url) as response:
            async for line in _lines(response):
                try:
                    value = _decode(line)
                    result = str(value["custom_id"]), read(value)
                except SHAPE_ERRORS as error:
                    raise unexpected_format(repr(error)) from None
                yield result


def may_have_acted(fault: Fault) -> bool:
    """Only a 4xx, or no connection, shows that the server did nothing."""
    return fault.reached and fault.status != 501 and (fault.status is None or fault.status >= 500)


async def _lines(response: HttpResponse) -> AsyncIterator[bytes]:
    unended: list[bytes] = []
    while (chunk := await response.read()) is not None:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0], unended = b"".join([*unended, lines[0]]), []
        unended.append(rest)
        for line in filter(bytes.strip, lines):
            yield line
    if (last := b"".join(unended)).strip():
        yield last


def _decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError):
        # msgspec refuses a lone surrogate or a raw control character, which json accepts.
        value = json.loads(data.decode(errors="replace"), strict=False)
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
