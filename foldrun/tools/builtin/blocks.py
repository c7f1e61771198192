"""A text file of any size as masked blocks, and the thread in which slow reading is done."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Event
from typing import TypeVar

from foldrun.diagnostics import UserError
from foldrun.system.secrets import Secrets
from foldrun.workspace.text import decode, encoding_of

T = TypeVar("T")
BLOCK = 1 << 20
WHOLE = 4 * BLOCK  # bytes; a larger file's encoding is judged from its start
_NOT_ASCII = bytes(range(128, 256))


async def off_loop(work: Callable[[Event], T]) -> T:
    """A thread cannot be cancelled, so `work` gets an event that is set once nobody waits for it."""
    abandoned = Event()
    try:
        return await asyncio.to_thread(work, abandoned)
    finally:
        abandoned.set()


def blocks(file: str, secrets: Secrets, abandoned: Event) -> Iterator[str]:
    """Each ends with a line, unless the line is longer than a block. Raises UserError if it is not text."""
    with open(file, "rb", buffering=0) as source:
        if os.fstat(source.fileno()).st_size <= WHOLE:
            yield secrets.mask(decode(source.read()))
            return
        # The sample must not end inside a character.
        sample = source.read(BLOCK)
        wide = sample.startswith((b"\xff\xfe", b"\xfe\xff"))
        encoding = encoding_of(sample[:2] + b"  " if wide else sample.rstrip(_NOT_ASCII))
    with open(file, encoding=encoding, errors="replace") as stream:
        held = stream.read(1).removeprefix("\ufeff")
        while not abandoned.is_set() and (more := stream.read(BLOCK)):
            held = secrets.mask(held + more)
            # The end is held back: it may be the first half of a secret.
            safe = max(0, len(held) - secrets.reach)
            end = held.rfind("\n", 0, safe) + 1 or (safe if safe >= BLOCK else 0)
            yield held[:end]
            held = held[end:]
        if not abandoned.is_set():
            yield held


def searchable_blocks(file: str, secrets: Secrets, abandoned: Event) -> Iterator[str]:
    """As `blocks`, with none for a file that is binary, unreadable or gone."""
    if not abandoned.is_set():
        with suppress(UserError, OSError):
            yield from blocks(file, secrets, abandoned)
