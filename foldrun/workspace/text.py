"""Bytes as people save them, turned into text."""

from pathlib import Path

from charset_normalizer import from_bytes

from foldrun.diagnostics import UserError

_SAVE_AS = "save it as UTF-8 text"


def decode(data: bytes) -> str:
    """UTF-16 with a BOM, else UTF-8, else Windows-1252; every line ends in a bare newline."""
    # With nothing sampled there is no judging of how natural the text looks, which misreads short
    # or symbol-heavy files: the first encoding that can decode all the bytes wins.
    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise UserError("the file is not text in UTF-8, UTF-16 or Windows-1252", _SAVE_AS)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UserError:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252", _SAVE_AS) from None
