"""Bytes as people save them, turned into text."""

from codecs import BOM_UTF16_BE
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from foldrun.diagnostics import UserError

_SAVE_AS = "save it as UTF-8 text"


def decode(data: bytes) -> str:
    """The text, in which every line ends in a bare newline."""
    return str(_match(data)).replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    """The codec that turns `data` into text and back into the same bytes, a BOM included."""
    encoding = _match(data).encoding
    if encoding != "utf_16":
        return encoding
    return "utf_16_be" if data.startswith(BOM_UTF16_BE) else "utf_16_le"


def _match(data: bytes) -> CharsetMatch:
    """UTF-16 with a BOM, else UTF-8, else Windows-1252."""
    # With nothing sampled there is no judging of how natural the text looks, which misreads short
    # or symbol-heavy files: the first encoding that can decode all the bytes wins.
    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise UserError("the file is not text in UTF-8, UTF-16 or Windows-1252", _SAVE_AS)
    return match


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UserError:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252", _SAVE_AS) from None
