"""One try at a model call: sends the body, and reads the reply from a stream of events or from plain JSON."""

import asyncio
import json
import math
import time
from codecs import BOM_UTF8
from contextlib import suppress

import msgspec

from foldrun.messages import Json, Reply
from foldrun.providers.errors import SHAPE_ERRORS, Fault, fault_from, unexpected_format
from foldrun.providers.transport import HttpResponse, Transport
from foldrun.providers.wires import DONE, JsonObject, ReplyReader

DRAIN_SECONDS = 0.25
CUT_SHORT = "the reply broke off before its end"


async def round_trip(
    transport: Transport,
    url: str,
    headers: dict[str, str],
    body: JsonObject,
    reader: ReplyReader,
    origin: str,
) -> Reply:
    """Raises Fault; never retries."""
    parser, interruption = _BodyParser(reader), None
    try:
        async with transport.post(url, headers, encode_body(body)) as response:
            if not 200 <= response.status < 300:
                raise refusal(response, await response.read_all())
            if "event-stream" in (response.header("content-type") or ""):
                interruption = await parser.read_stream(response)
            else:
                parser.read_whole(await response.read_all())
        reply = reader.reply(origin)
    except SHAPE_ERRORS as error:
        raise unexpected_format(repr(error)) from None
    if reply is None:
        raise interruption or Fault("down", CUT_SHORT)
    return _join_surrogates(reply) if parser.was_lenient else reply


def encode_body(body: JsonObject) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # a file name or an argument held bytes that were not UTF-8
        return json.dumps(body, ensure_ascii=False, default=str).encode(errors="replace")


class _BodyParser:
    """Decodes a response's body and hands it to a wire's reader."""

    def __init__(self, reader: ReplyReader) -> None:
        self._reader, self._splitter = reader, EventSplitter()
        self.was_lenient = False

    async def read_stream(self, response: HttpResponse) -> Fault | None:
        """Gives the fault that broke the connection, which matters only if the reply is incomplete."""
        while True:
            try:
                chunk = await response.read()
            except Fault as fault:
                return fault
            if chunk is None:
                self._take(self._splitter.close())
                return None
            if self._take(self._splitter.feed(chunk)):
                break
        # A connection is reused only once its body has been read, but a server may never end it.
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while await response.read() is not None:
                    pass
        return None

    def read_whole(self, data: bytes) -> None:
        start = data.lstrip()[:200]
        if start.startswith((b"data:", b"event:", b":")):  # a stream under the wrong content type
            self._take(self._splitter.feed(data) + self._splitter.close())
        elif start.startswith((b"{", b"[")):
            body = self._decode(data)
            if isinstance(body, list) or body.get("error"):
                raise fault_from(body)
            self._reader.whole(body)
        elif start:
            raise unexpected_format("it is neither JSON nor a stream")

    def _take(self, events: list[bytes]) -> bool:
        """Whether the reply's last event was among these."""
        for data in events:
            data = data.lstrip()
            if data.startswith(b"[DONE]"):
                self._reader.event(DONE)
                return True
            if data.startswith(b"{") and self._reader.event(self._decode(data)):
                return True
        return False

    def _decode(self, data: bytes) -> Json:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, ValueError):
            self.was_lenient = True  # msgspec refuses a lone surrogate or a raw control character
        try:
            return json.loads(data.decode(errors="replace"), strict=False)
        except ValueError:
            raise Fault("down", CUT_SHORT) from None


def _join_surrogates(reply: Reply) -> Reply:
    """A server may split one character over two events, as the halves of a surrogate pair."""
    text = json.dumps(msgspec.to_builtins(reply), ensure_ascii=False)
    joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return msgspec.json.decode(joined, type=Reply)


def refusal(response: HttpResponse, data: bytes) -> Fault:
    text = data.decode(errors="replace")
    try:
        body = json.loads(text)
    except ValueError:
        body = "a web page, not a model's answer" if text.lstrip().startswith("<") else text
    if 300 <= response.status < 400:
        body = f"a redirect to {response.header('location')}"
    fault = fault_from(body, response.status)
    if (wait := _retry_after(response)) is not None:
        fault.wait = wait
    if (advice := response.header("x-should-retry")) and fault.kind not in ("quota", "overflow"):
        fault.retryable = advice == "true"
    return fault


def _retry_after(response: HttpResponse) -> float | None:
    for header, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(response.header(header) or "") / per_second):
                return max(0, seconds)
    if when := response.header("retry-after"):
        from email.utils import mktime_tz, parsedate_tz

        if date := parsedate_tz(when):
            return max(0, mktime_tz(date) - time.time())
    return None


class EventSplitter:
    """Gives the data of server-sent events from bytes cut anywhere. An event's name is also in its data."""

    def __init__(self) -> None:
        self._line: list[bytes] = []  # the pieces of a line that has not ended
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if chunk and (self._after_return or b"\r" in chunk):
            rest = chunk.removeprefix(b"\n") if self._after_return else chunk
            self._after_return = chunk.endswith(b"\r")
            chunk = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        self._line.append(lines[0])
        if len(lines) == 1:
            return []
        lines[0] = b"".join(self._line).removeprefix(BOM_UTF8)
        self._line = [lines.pop()]
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data = []
        return events

    def close(self) -> list[bytes]:
        """The last event of a server that sent no blank line after it."""
        return self.feed(b"\n\n")
