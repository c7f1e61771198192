"""A file's content as a model is given it: masked text in pages or blocks, or an attachment."""

import asyncio
import json
import os
from base64 import b64decode, b64encode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import TypeVar

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.encoding import Guess, as_text, guess
from foldrun.messages import Attachment
from foldrun.system.secrets import Secrets
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.attachments import PDF, fit_attachment, media_type_of, pdf_text
from foldrun.tools.base import Output, Tool

PAGE = 48_000  # characters; a page with its footer stays under the limit at which results are cut
FILE_LIMIT = 50_000_000  # bytes
PAGES_SHOWN = 100  # of a PDF; the most that Claude takes with a window of under a million tokens
_IS_ATTACHED = " is attached."
BLOCK = 2**20  # bytes
READ_WHOLE = 4 * BLOCK  # bytes; a larger file's encoding is judged from its start
_NOT_ASCII = bytes(range(128, 256))
T = TypeVar("T")


def file_size(file: Path, name: str, step_env: StepEnvironment) -> int:
    """Refuses all but a regular file, since opening a pipe or a device may never return."""
    if os.path.isfile(file):
        return file.stat().st_size
    if os.path.isdir(file):
        raise UserError(f"{name} is a folder", "name a file in it")
    if os.path.exists(file):
        raise UserError(f"{name} is not a regular file")
    raise step_env.policy.missing(name)


def refuse_huge(size: int, name: str, hint: str = "have a script pick out the part that matters") -> None:
    if size > FILE_LIMIT:
        raise UserError(
            f"{name} is too large: it is {size // 1_000_000} MB, and at most "
            f"{FILE_LIMIT // 1_000_000} MB can be opened",
            hint,
        )


def not_text(name: str) -> UserError:
    return UserError(f"{name} is not a text file", "it is binary, or in a rare encoding")


def file_text(file: Path, name: str, step_env: StepEnvironment) -> str:
    """A text file's content, masked whole so that no page ends halfway through a secret."""
    refuse_huge(file_size(file, name, step_env), name)
    data = file.read_bytes()
    try:
        text = as_text(data, guess(data).likeliest)
    except UserError as error:
        raise not_text(name) from error
    return step_env.secrets.mask(text)


def page(text: str, offset: int, again: dict[str, str]) -> str:
    """The page that starts at `offset`. `again` holds the arguments that name the same text."""
    if offset and offset >= len(text):
        raise UserError(f"offset {offset} is past the end: the text has {len(text)} characters")
    end = offset + PAGE
    if end >= len(text):
        return text[offset:] or "(empty)"
    arguments = json.dumps({**again, "offset": end}, ensure_ascii=False)
    footer = f"[Characters {offset} to {end} of {len(text)}. For more, call again with {arguments}]"
    return f"{text[offset:end]}\n\n{footer}"


def refuse_secret(data: bytes, name: str, secrets: Secrets) -> None:
    """A PDF may hold its text uncompressed, and an attachment cannot be masked."""
    if secrets.mask_bytes(data) != data:
        raise UserError(f"{name} holds a secret, so it cannot be shown")


def attached(file: Path, name: str, step_env: StepEnvironment) -> Output | None:
    """The result that carries `file`, or None if it is neither an image nor a PDF."""
    size = file_size(file, name, step_env)
    with file.open("rb") as source:
        if not (media_type := media_type_of(head := source.read(16))):
            return None
        refuse_huge(size, name, "have a script shrink or split it")
        data = head + source.read(FILE_LIMIT)
    refuse_secret(data, name, step_env.secrets)
    attachment = Attachment(file.name, media_type, b64encode(data).decode())
    return Output(f"{name} ({media_type}, {size} bytes){_IS_ATTACHED}", attachments=(attachment,))


def with_fitted_attachments(output: Output, tool: Tool) -> Output:
    """The result with only attachments that providers take. Its text says what became of the others."""
    fitted, notes, lost = [], [], False
    for attachment in output.attachments:
        data = b64decode(attachment.base64)
        try:
            fitted.append(fit_attachment(data, attachment.name, most_pages=PAGES_SHOWN))
        except UserError as error:
            if attachment.media_type == PDF and (text := pdf_text(data)):
                notes.append(f"[Not attached: {error.message}. Here is its text, with no pictures.]\n{text}")
            else:
                notes.append(f"[Not attached: {error}]")
                lost = True
        else:
            if attachment.media_type != PDF and fitted[-1].base64 != attachment.base64:
                notes.append(f"[{attachment.name} was made smaller to fit, so detail or frames may be lost.]")
    # A call that took effect must not look failed, or the model makes it again.
    failed = output.is_error or (lost and tool.read_only and not fitted)
    text = output.text if fitted else output.text.removesuffix(_IS_ATTACHED)
    return replace(output, text="\n".join([text, *notes]), attachments=tuple(fitted), is_error=failed)


async def in_thread(work: Callable[[Event], T]) -> T:
    """A thread cannot be cancelled, so `work` gets an event that is set once nobody waits for it."""
    abandoned = Event()
    try:
        return await asyncio.to_thread(work, abandoned)
    finally:
        abandoned.set()


def blocks(
    file: str, secrets: Secrets, abandoned: Event, on_guess: Callable[[Guess], None] = lambda found: None
) -> Iterator[str]:
    """Masked text in blocks of whole lines, unless a line is longer. Raises UserError if it is not text.

    `on_guess` is given the file's encoding before the first block.
    """
    with open(file, "rb", buffering=0) as source:
        if os.fstat(source.fileno()).st_size <= READ_WHOLE:
            data = source.read()
            found = guess(data)
            on_guess(found)
            yield secrets.mask(as_text(data, found.likeliest))
            return
        # A sample that ends inside a character would not decode, so it is trimmed.
        sample = source.read(BLOCK)
        is_utf16 = sample.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
        found = guess(sample[:2] + b"  " if is_utf16 else sample.rstrip(_NOT_ASCII))
        on_guess(found)
    with open(file, encoding=found.likeliest, errors="replace") as stream:
        held = stream.read(1).removeprefix("\ufeff")
        while not abandoned.is_set() and (more := stream.read(BLOCK)):
            held = secrets.mask(held + more)
            # The end is held back: it may be the first half of a secret.
            safe = max(0, len(held) - secrets.margin)
            end = held.rfind("\n", 0, safe) + 1
            if not end and safe >= BLOCK:  # one line is longer than a block
                end = safe
            yield held[:end]
            held = held[end:]
        if not abandoned.is_set():
            yield held


def searchable_blocks(file: str, secrets: Secrets, abandoned: Event) -> Iterator[str]:
    """As `blocks`, with none for a file that is binary, unreadable or gone."""
    if not abandoned.is_set():
        with suppress(UserError, OSError):
            yield from blocks(file, secrets, abandoned)
