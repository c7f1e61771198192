"""A table's file as a stream of lines, in an encoding that is known and not merely guessed."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.encoding import SAMPLE, WESTERN, guess
from foldrun.tables.cells import MOST_NAMED, Notes

LONGEST_ROW = 10_000_000  # characters
_BLOCK = 1 << 20
_ASCII = bytes(range(128))
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF_8_ACCENT = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]")


class TextFile:
    def __init__(self, file: Path, encoding: str | None, notes: Notes) -> None:
        self._file = file
        with file.open("rb") as source:
            self._start = source.read(SAMPLE)
        marked = next((codec for mark, codec in _MARKS.items() if self._start.startswith(mark)), None)
        self.codec = marked or self._unmarked(encoding, notes)

    def lines(self) -> Iterator[str]:
        with self._file.open(encoding=self.codec) as stream:
            try:
                for number, line in enumerate(iter(lambda: stream.readline(LONGEST_ROW + 1), ""), 1):
                    if len(line) > LONGEST_ROW:
                        raise UserError(f"line {number} is over {LONGEST_ROW:,} characters long")
                    if "\0" in line:
                        raise UserError(f"line {number} is not text: it holds a NUL character", "remove it")
                    yield line
            except UnicodeError:
                raise self._undecodable() from None

    def whole(self) -> str:
        try:
            return self._file.read_text(self.codec)
        except UnicodeError:
            raise self._undecodable() from None

    def _undecodable(self) -> UserError:
        name = self.codec.removesuffix("-sig")
        return UserError(f"some of it is not text in {name}", "save it as UTF-8, or correct `encoding:`")

    def _blocks(self) -> Iterator[bytes]:
        with self._file.open("rb") as source:
            while block := source.read(_BLOCK):
                yield block + source.readline(_BLOCK)

    def _unmarked(self, stated: str | None, notes: Notes) -> str:
        # Many NUL bytes mean UTF-16 with no byte order mark, or a file that is not text.
        if 10 * self._start.count(0) > len(self._start):
            return stated or guess(self._start[: len(self._start) // 4 * 4] or self._start).codec
        with suppress(UnicodeError):
            is_ascii = True
            for text in codecs.iterdecode(self._blocks(), "utf-8"):  # raises at a block that is not UTF-8
                is_ascii = is_ascii and text.isascii()
            if stated and stated != "utf-8" and not is_ascii:
                notes.add(f"it is valid UTF-8, so it was read as that and not as {stated}")
            return stated if stated and is_ascii else "utf-8"
        return stated or self._western(notes)

    def _western(self, notes: Notes) -> str:
        """The codec of a file that is not UTF-8: Windows-1252 if that is likely, or else a UserError."""
        sample, seen, mixed = bytearray(), _ASCII, False
        for block in self._blocks():
            mixed = mixed or _UTF_8_ACCENT.search(block) is not None
            for line in block.splitlines(keepends=True):
                # A large file is sampled: its first lines with accents, and each line with a byte not seen
                # before.
                new = line.translate(None, seen)
                if new or len(self._start) < SAMPLE or (len(sample) < SAMPLE and not line.isascii()):
                    sample += line
                    seen += bytes(set(new))
        found = guess(bytes(sample))
        if not found.sure:
            hint = f"save it as UTF-8, or name its encoding under the step, as in `encoding: {found.name}`"
            if found.likeliest == WESTERN:
                hint += " or `encoding: windows-1252`"
            raise UserError(
                f"it is not UTF-8, and its encoding can only be guessed: perhaps {found.name}", hint
            )
        if mixed:
            raise UserError(
                "only part of it is UTF-8",
                "save it as UTF-8, or write `encoding: windows-1252` under the step if it is all in that",
            )
        # A word or two in another encoding can be mistaken for Windows-1252, so the note shows some decoded
        # words for the user to check.
        words = dict.fromkeys(re.split(r'[\s,;|"]', sample.decode(WESTERN, "replace")))
        shown = ", ".join([word for word in words if not word.isascii() and len(word) < 40][:MOST_NAMED])
        notes.add(f"read it as windows-1252 ({shown}); if those words are garbled, set `encoding:`")
        return WESTERN
