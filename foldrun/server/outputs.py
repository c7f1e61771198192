"""Lists and sends a run's output files. An agent made them, so no symlink is ever followed."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import RawIOBase
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse


class OutputFile(Struct):
    path: str
    size: int


def listed(folder: str) -> list[OutputFile]:
    if os.path.islink(folder):
        return []
    found = []
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with suppress(OSError, UnicodeError):  # the file is gone, or no URL can hold its name
                facts, path = file.lstat(), file.relative_to(folder).as_posix()
                path.encode()
                if stat.S_ISREG(facts.st_mode):
                    found.append(OutputFile(path, facts.st_size))
    return sorted(found, key=lambda file: file.path)


def one_file(folder: str, path: str) -> Response:
    try:
        file = _open_without_symlinks(folder, path)
    except (OSError, ValueError):
        raise HTTPException(404, "the run has no such output") from None
    return download(path.rpartition("/")[2], _chunks(file))


def download(name: str, chunks: Iterable[bytes], media_type: str = "application/octet-stream") -> Response:
    """A browser may only save it, never show or run it."""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    return StreamingResponse(chunks, headers=headers, media_type=media_type)


def zipped(folder: str) -> Iterator[bytes]:
    """Sent as it is made, so it needs neither memory nor disk for the whole."""
    with ZipFile(pipe := _Pipe(), "w") as archive:
        for output in listed(folder):
            try:
                file = _open_without_symlinks(folder, output.path)
            except (FileNotFoundError, NotADirectoryError):
                continue  # a live run has removed it
            # Some programs that unpack a ZIP take a backslash for a folder's separator.
            entry = ZipInfo(output.path.replace("\\", "%5C"), time.localtime()[:6])
            entry.compress_type, entry.file_size, entry.external_attr = ZIP_DEFLATED, output.size, 0o644 << 16
            with archive.open(entry, "w") as packed:
                for chunk in _chunks(file):
                    packed.write(chunk)
                    yield pipe.take()
    yield pipe.take()


class _Pipe(RawIOBase):
    """Holds what has been written until it is taken."""

    def __init__(self) -> None:
        self._held = bytearray()

    def write(self, data: Any) -> int:
        self._held += data
        return len(data)

    def take(self) -> bytes:
        held, self._held = bytes(self._held), bytearray()
        return held


def _open_without_symlinks(folder: str, path: str) -> BinaryIO:
    """Opens one part of the path at a time, since a live run could swap a checked folder for a symlink."""
    if {"", ".", ".."} & set(parts := path.split("/")):
        raise ValueError(parts)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    descriptor = os.open(folder, flags)
    for part in parts:
        parent = descriptor
        try:
            descriptor = os.open(part, flags, dir_fd=parent)
        finally:
            os.close(parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise ValueError(parts)
    return os.fdopen(descriptor, "rb")


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 18):
            yield chunk
