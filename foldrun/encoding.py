"""Which encoding some bytes are in. For any but UTF-8 that is a guess, which callers trust more or less."""

import codecs
import re
from contextlib import suppress

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.patterns import lazy_pattern

SAVE_AS = "save it as UTF-8 text"
WESTERN = "cp1252"
SAMPLE = 200_000  # about how many bytes of a table are sampled to guess its encoding
_IN_A_WORD = lazy_pattern(r"(?<=[A-Za-zÀ-ÿ])[^\0-\x7f]|[^\0-\x7f](?=[A-Za-zÀ-ÿ])")
_OTHER_SCRIPT = lazy_pattern(r"[\u0370-\u0e7f]")
_OTHER_WORD = lazy_pattern(r"(?<![A-Za-z])[\u0370-\u0e7f]{2}")
# Files from Windows that name one of these encodings really use its superset, so they are read with that.
_SUPERSETS = {"shift_jis": "cp932", "gb2312": "gbk", "euc_kr": "cp949", "iso8859-1": WESTERN}


class Guess(Struct, frozen=True):
    codec: str  # turns the bytes into text and back, a byte order mark included
    sure: bool = True  # True if the data is Unicode, or reads the same as Windows-1252
    # The evidence for the guess: how many different characters inside words would read differently as
    # Windows-1252.
    letters: int = 0

    @property
    def name(self) -> str:
        return name_of(self.codec)

    @property
    def likeliest(self) -> str:
        """A guess that changes no word is more often wrong than right: it makes "Ł5" of "£5"."""
        return self.codec if self.sure or self.letters else WESTERN


def guess(data: bytes) -> Guess:
    """Raises UserError if the bytes are not text."""
    if b"\0" not in data and (data.isascii() or _text(data, "utf-8")):
        return Guess("utf-8")
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(
        data, encoding_era=era, max_bytes=len(data), prefer_superset=True, compat_names=False
    )
    codec = found["encoding"] or WESTERN
    if codec == "utf-16":
        codec = "utf-16-be" if data.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
    text, western = _text(data, codec), _text(data, WESTERN)
    if not text or "\0" in text:
        raise UserError("the file is not text", SAVE_AS)
    if codec.startswith("utf-"):
        return Guess(codec)
    if text == western:
        return Guess(WESTERN)
    if len(text) != len(western):
        return Guess(codec, sure=False, letters=len(data))
    if _OTHER_SCRIPT.search(text) and not _OTHER_WORD.search(text):
        # Lone Cyrillic or Greek letters inside Latin words are no evidence for the guess, so `letters` stays
        # 0.
        return Guess(codec, sure=False)
    return Guess(codec, sure=False, letters=len(set(_IN_A_WORD.findall(western)) - set(text)))


def _text(data: bytes, codec: str) -> str:
    with suppress(UnicodeError):
        return data.decode(codec)
    return ""


def name_of(codec: str) -> str:
    """As people know it, and as `encoding:` takes it."""
    return re.sub(r"^cp(?=125)", "windows-", codec)


def codec_named(name: str) -> str | None:
    """Python's codec for the name of an encoding, if it is one."""
    with suppress(LookupError, ValueError):
        "a".encode(name)  # refuses the codecs that are not for text, such as base64
        codec = codecs.lookup(name).name
        return _SUPERSETS.get(codec, codec)
    return None


def as_text(data: bytes, codec: str) -> str:
    """The text, in which every line ends in a bare newline."""
    return data.decode(codec).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
