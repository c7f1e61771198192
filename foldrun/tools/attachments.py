"""Fits an image or a PDF to what providers take. One that they refuse would fail every later turn too."""

import logging
import re
import warnings
import zlib
from base64 import b64encode
from io import BytesIO
from typing import TYPE_CHECKING

from foldrun.diagnostics import UserError
from foldrun.messages import Attachment

if TYPE_CHECKING:
    from PIL.Image import Image

PDF = "application/pdf"
IMAGE_LIMIT = 3_750_000  # bytes; 5 MB as base64
LONGEST_SIDE = 2000  # pixels; Claude's limit for every image of a request that holds more than twenty
PDF_LIMIT = 20_000_000  # bytes
MOST_PAGES = 600
# Providers refuse an image whose stated type is wrong, so the type comes from the content alone.
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a.{0,7}[\0-\x08\x80-\xff])"
    rb"|(?P<webp>RIFF....WEBP)|(?P<pdf>%PDF-\d)",
    re.DOTALL,
)

# Pillow and pypdf would otherwise print warnings about a file to the terminal.
warnings.filterwarnings("ignore", module=r"PIL\.")
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def media_type_of(data: bytes) -> str | None:
    """The type of an image or a PDF, from its first bytes."""
    if not (signature := _SIGNATURE.match(data)):
        return None
    return PDF if signature.lastgroup == "pdf" else f"image/{signature.lastgroup}"


def fit_attachment(data: bytes, name: str, *, most_pages: int = MOST_PAGES) -> Attachment:
    """The file as a model can take it, unchanged where that is possible. Raises UserError, with `name`.

    A large image takes a while, so call this in a thread.
    """
    if not (media_type := media_type_of(data)):
        raise UserError(f"{name} is not a PNG, JPEG, GIF, WebP or PDF file")
    try:
        data = _fit_pdf(data, name, most_pages) if media_type == PDF else _fit_image(data)
    except UserError:
        raise
    except Exception as error:  # Pillow and pypdf raise many kinds of exception for a damaged file
        cause = re.sub(r" ?<.*>", "", str(error))[:200]
        raise UserError(f"{name} cannot be read as {media_type}: {cause}") from error
    return Attachment(name, media_type_of(data) or media_type, b64encode(data).decode())


def pdf_text(data: bytes) -> str:
    """The text of each page under its number. Empty for a scan, or a PDF that cannot be opened."""
    from pypdf import PdfReader

    try:
        pages = [page.extract_text().strip() for page in PdfReader(BytesIO(data)).pages]
    except Exception:  # pypdf raises many kinds for a damaged file
        return ""
    numbered = (f"[Page {number}]\n{text or '(no text)'}" for number, text in enumerate(pages, 1))
    return "\n\n".join(numbered) if any(pages) else ""


def _fit_pdf(data: bytes, name: str, most_pages: int) -> bytes:
    from pypdf import PdfReader, PdfWriter

    if len(data) > PDF_LIMIT:
        size = f"it is {len(data) / 1e6:.1f} MB, and the limit for a PDF is {PDF_LIMIT / 1e6:g} MB"
        raise UserError(f"{name} is too large: {size}", "have a script shrink or split it")
    reader = PdfReader(BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise UserError(f"{name} is encrypted", "save a copy that needs no password")
    if not (pages := len(reader.pages)):
        raise UserError(f"{name} has no pages")
    if pages > most_pages:
        raise UserError(f"{name} has {pages} pages, and the limit is {most_pages}", "have a script split it")
    if not reader.is_encrypted:
        return data
    # Claude refuses an encrypted PDF even if its password is empty, as that of many bank statements is.
    plain = BytesIO()
    PdfWriter(clone_from=reader).write(plain)
    return plain.getvalue()


def _fit_image(data: bytes) -> bytes:
    from PIL import Image, ImageOps

    with Image.open(BytesIO(_without_damaged_extras(data)), formats=("PNG", "JPEG", "GIF", "WEBP")) as opened:
        is_photo = opened.format in ("JPEG", "MPO")
        # OpenAI refuses animated images.
        animated = not is_photo and getattr(opened, "is_animated", False)
        fits = len(data) <= IMAGE_LIMIT and max(opened.size) <= LONGEST_SIDE and not animated
        opened.draft(None, (LONGEST_SIDE, LONGEST_SIDE))  # a large JPEG is then decoded at a smaller scale
        opened.load()
        if fits:
            return data
        ImageOps.exif_transpose(opened, in_place=True)
        image = _opaque(opened)
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
    # PNG is tried first, since it keeps small print sharp. At this size a JPEG is always under the limit,
    # even for pure noise.
    if not is_photo and len(lossless := _saved(image, "PNG")) <= IMAGE_LIMIT:
        return lossless
    return _saved(image, "JPEG")


def _without_damaged_extras(data: bytes) -> bytes:
    """Viewers skip an optional part of a PNG whose checksum is wrong, where Pillow refuses the whole file."""
    if not data.startswith(b"\x89PNG"):
        return data
    kept, start = [], 8
    while (name := data[start + 4 : start + 8]).isalpha() and name != b"IDAT":
        # A chunk is its length, name, content and checksum. A capital first letter means that it is required.
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if name[:1].isupper() or zlib.crc32(data[start + 4 : end - 4]) == int.from_bytes(data[end - 4 : end]):
            kept.append(data[start:end])
        start = end
    return b"".join([data[:8], *kept, data[start:]])


def _opaque(image: "Image") -> "Image":
    """The image in grey or RGB, on white where it was transparent."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits of grey, which a plain conversion would clip to white
        return image.point(lambda level: level / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("L" if image.mode in ("1", "L") else "RGB")
    paper, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    paper.paste(image, mask=image)
    return paper


def _saved(image: "Image", kind: str) -> bytes:
    saved = BytesIO()
    image.save(saved, kind, quality=85)
    return saved.getvalue()
