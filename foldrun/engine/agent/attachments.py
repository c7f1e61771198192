"""Puts stored files into a conversation, in the form that a model takes.

Messages name their files by digest, so a file is in memory only while a call is being made.
"""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from io import BytesIO

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.models import CannotTake
from foldrun.engine.replies import defused
from foldrun.engine.run import Run
from foldrun.journal.stored import encode
from foldrun.messages import (
    CHARACTERS_A_TOKEN,
    PAGE_TOKENS,
    TEXT,
    Attachment,
    Message,
    StoredFile,
    ToolResult,
    User,
)
from foldrun.tools.attachments import PDF


def files_of(messages: Sequence[Message]) -> Iterator[StoredFile]:
    return (file for message in messages if isinstance(message, User) for file in message.files)


def tokens_of(messages: Sequence[Message]) -> int:
    """An estimate, in which an image or a PDF counts by its size on the page and not by its bytes."""
    attached = [each for m in messages if isinstance(m, ToolResult) for each in m.attachments]
    characters = len(encode(messages)) - sum(len(each.base64) for each in attached)
    pages = sum(_pages(each) for each in attached)
    return characters // CHARACTERS_A_TOKEN + pages * PAGE_TOKENS + sum(f.tokens for f in files_of(messages))


@lru_cache(8)
def _pages(attachment: Attachment) -> int:
    """A PDF's number of pages. An image counts as one, since it costs about as much as a page at most."""
    if attachment.media_type == PDF:
        from pypdf import PdfReader

        with suppress(Exception):  # pypdf raises many kinds for a damaged file
            return len(PdfReader(BytesIO(b64decode(attachment.base64))).pages)
    return 1


async def with_files(
    run: Run, messages: Sequence[Message], reader: str, accepts: Callable[[str], bool]
) -> list[Message]:
    """The messages with their stored files read in, as text or attachments. Raises CannotTake.

    `reader` names the model, in errors and notes.
    """
    sent: list[Message] = []
    for message in messages:
        if not (isinstance(message, User) and message.files):
            sent.append(message)
            continue
        # What all the instances of a fan-out share goes first, where a provider can cache it.
        own = replace(message, files=())
        for file in message.files:
            text, attachments = await _parts(run, file, reader, accepts)
            if file.shared:
                sent.append(User(text, attachments=attachments))
            else:
                own = replace(own, text=f"{text}\n\n{own.text}".rstrip(), attachments=attachments)
        sent.append(own)
    return sent


async def with_files_as_text(
    run: Run, messages: Sequence[Message], reader: str, unshown: str | None
) -> list[Message]:
    """The messages with their files as text, for a summariser or a coding CLI.

    A file with no text is replaced by its name and the sentence `unshown`. If that is None, such a file
    raises CannotTake.
    """
    told: list[Message] = []
    for message in messages:
        if isinstance(message, User) and message.files:
            texts = [await _text_or_name(run, file, reader, unshown) for file in message.files]
            message = User("\n\n".join([*texts, message.text]).rstrip(), message.shared)
        told.append(message)
    return told


async def _text_or_name(run: Run, file: StoredFile, reader: str, unshown: str | None) -> str:
    try:
        if not run.replay:  # a recording holds no files
            return (await _parts(run, file, reader, lambda _: False))[0]
    except CannotTake:
        if unshown is None:
            raise
    return f"[The file {file.name} ({file.media_type}) is not shown here. {unshown}]"


async def _parts(
    run: Run, file: StoredFile, reader: str, accepts: Callable[[str], bool]
) -> tuple[str, tuple[Attachment, ...]]:
    data = run.log.journal.file(file.digest)
    if file.media_type == TEXT:
        return _quoted(file, data.decode()), ()
    if accepts(file.media_type):
        name = file.name.rpartition("/")[2]
        # OpenAI recognises a PDF by its suffix, and a file input's copy has none.
        if file.media_type == PDF and not name.lower().endswith(".pdf"):
            name += ".pdf"
        attachment = Attachment(name, file.media_type, b64encode(data).decode())
        return f"The attached file is {defused(file.name)}.", (attachment,)
    if file.media_type != PDF:
        raise CannotTake(f"{file.name} is an image, which {reader} does not take", "use a model that does")
    from foldrun.documents.convert import text_of_pdf

    try:
        text = await asyncio.to_thread(text_of_pdf, data, file.name)
    except UserError as error:
        raise CannotTake(f"{reader} takes no PDF, and {error.message}", "use a model that does") from error
    run.warn(f"PDFs were given to {reader} as text, without their pictures")
    return _quoted(file, run.mask(text)), ()


def _quoted(file: StoredFile, text: str) -> str:
    text = defused(text).replace("</file", "<\\/file")
    return f"<file path={defused(file.name)}>\n{text}\n</file>"
