"""A response's body: read within a bound, and turned into what a model can take."""

import zlib
from base64 import b64encode
from contextlib import aclosing

import httpx
from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.messages import Attachment
from foldrun.system.secrets import Secrets
from foldrun.tools.attachments import media_type_of
from foldrun.tools.base import Output
from foldrun.tools.content import refuse_secret

BODY_LIMIT = 10_000_000  # bytes, after decompression
HEADERS = {"user-agent": "foldrun", "accept": "*/*", "accept-encoding": "gzip"}


class ResponseBody(Struct, frozen=True):
    data: bytes
    cut: bool
    media_type: str
    encoding: str | None  # None when the server named none

    def text(self, otherwise: str = "utf-8-sig") -> str:
        try:
            return self.data.decode(self.encoding or otherwise, errors="replace")
        except LookupError:
            return self.data.decode(errors="replace")


async def read_body(response: httpx.Response, limit: int = BODY_LIMIT) -> ResponseBody:
    """The bytes are inflated here, because httpx would inflate a whole chunk whatever its size."""
    coding = response.headers.get("content-encoding", "").strip().lower()
    if coding in ("br", "zstd", "compress") or "," in coding:
        raise UserError(f"the answer is compressed as {coding[:40]}, which was not asked for")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if coding in ("gzip", "x-gzip", "deflate") else None
    data, received = bytearray(), 0
    try:
        async with aclosing(response.aiter_raw()) as chunks:  # type: ignore[type-var]
            async for chunk in chunks:
                received += len(chunk)
                data += inflater.decompress(chunk, limit + 1 - len(data)) if inflater else chunk
                if max(len(data), received) > limit:
                    break
    except zlib.error:
        raise UserError("the answer's compression is damaged") from None
    cut = max(len(data), received) > limit
    if inflater and received and not cut and not inflater.eof:
        raise UserError("the answer broke off before its end")
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    encoding = response.encoding if response.charset_encoding else None
    return ResponseBody(bytes(data[:limit]), cut, media_type, encoding)


def as_output(body: ResponseBody, name: str, secrets: Secrets) -> Output:
    """Text as it is, and images and PDFs as attachments."""
    size = f"{'over ' if body.cut else ''}{len(body.data):,} bytes"
    if kind := media_type_of(body.data):
        if body.cut:
            return Output(f"[{kind}, {size}: too large to show]")
        refuse_secret(body.data, f"the answer from {name}", secrets)
        attachment = Attachment(name, kind, b64encode(body.data).decode())
        return Output(f"[{kind}, {size}]", attachments=(attachment,))
    text = body.text()
    if "\0" in text:
        return Output(f"[{body.media_type[:80] or 'binary data'}, {size}: not text, an image or a PDF]")
    if body.cut:  # the cut may have split a secret, whose first half no mask would match
        text = secrets.mask(text)
        text = cut_note(body) + text[: max(0, len(text) - secrets.margin)]
    return Output(text)


def cut_note(body: ResponseBody) -> str:
    return f"[Only the first {len(body.data):,} bytes of the answer were read.]\n" if body.cut else ""


def status_line(response: httpx.Response) -> str:
    return f"HTTP {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}".strip()


def cause(error: BaseException) -> str:
    """The message of the innermost error, since httpx's own is often empty or vague."""
    words = str(error)
    while inner := error.__cause__ or error.__context__:
        error, words = inner, str(inner) or words
    return words or type(error).__name__
