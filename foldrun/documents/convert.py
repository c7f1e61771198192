"""A file's bytes as a model is sent them: text, an image or a PDF."""

import codecs
import re
from base64 import b64decode
from contextlib import suppress
from io import BytesIO
from math import ceil
from pathlib import PurePosixPath

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.documents.markdown import html_markdown, office_markdown
from foldrun.messages import CHARACTERS_A_TOKEN, PAGE_TOKENS, TEXT
from foldrun.system.secrets import Secrets
from foldrun.tools.attachments import PDF, fit_attachment, media_type_of, pdf_text
from foldrun.tools.content import refuse_secret
from foldrun.workspace.text import decode

TEXT_LIMIT = 4_000_000  # characters; about what a window of a million tokens holds
PATCH = 28  # pixels; an image costs a token for each square of this side
# A PDF page with a picture and fewer characters than this may be a scan that carries only a scanner's name or
# a page number.
SCAN_CHARACTERS = 40
_MEDIA = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
_HTML_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype\s+html|html)", re.IGNORECASE)
_CHARSET = re.compile(rb"""<meta[^>]{0,200}charset=["']?([\w-]+)""", re.IGNORECASE)
_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~])")


class Content(Struct, frozen=True):
    media_type: str
    data: bytes
    tokens: int  # an estimate, for budgets


def content_of(data: bytes, name: str, secrets: Secrets, *, search_pdf: bool = False) -> Content:
    """Raises UserError if the file cannot be sent. `search_pdf` searches a PDF's text for secrets too."""
    if not data:
        raise UserError(f"{name} is empty")
    if media_type_of(data):
        refuse_secret(data, name, secrets)
        media = _media(data, name)
        if search_pdf and media.media_type == PDF:
            refuse_secret(pdf_text(media.data).encode(), name, secrets)
        return media
    text = _text(data, name, secrets)
    if not text.strip():
        raise UserError(f"{name} has no text", "if it holds only pictures, save it as a PDF")
    return Content(TEXT, _within_limit(text, name).encode(), len(text) // CHARACTERS_A_TOKEN)


def text_of_pdf(data: bytes, name: str) -> str:
    """The text of each page. Raises UserError if a page is a scan, which would otherwise be lost silently."""
    pages, texts = _pages(data, name), []
    if all(not text or (has_picture and len(text) < SCAN_CHARACTERS) for text, has_picture in pages):
        raise UserError(f"{name} has no text")
    for number, (text, has_picture) in enumerate(pages, 1):
        if has_picture and not text:
            raise UserError(f"page {number} of {name} is a picture with no text")
        remark = ", whose pictures are not shown" if has_picture else ""
        texts.append(f"[Page {number}{remark}]\n{text}")
    return _within_limit("\n\n".join(texts), name)


def _pages(data: bytes, name: str) -> list[tuple[str, bool]]:
    """Each page's text, and whether it has a picture."""
    from pypdf import PdfReader

    try:
        return [(page.extract_text().strip(), bool(page.images)) for page in PdfReader(BytesIO(data)).pages]
    except Exception as error:  # pypdf raises many kinds for a damaged file
        raise UserError(f"the text of {name} cannot be read: {str(error)[:200]}") from error


def _media(data: bytes, name: str) -> Content:
    fitted = fit_attachment(data, name)
    data = b64decode(fitted.base64)
    if fitted.media_type == PDF:
        from pypdf import PdfReader

        return Content(PDF, data, len(PdfReader(BytesIO(data)).pages) * PAGE_TOKENS)
    from PIL import Image

    width, height = Image.open(BytesIO(data)).size
    return Content(fitted.media_type, data, ceil(width / PATCH) * ceil(height / PATCH))


def _text(data: bytes, name: str, secrets: Secrets) -> str:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in _MEDIA:
        raise UserError(f"{name} is damaged, or is not a {suffix[1:].upper()} file")
    if (markdown := office_markdown(data, name)) is not None:
        # Conversion to Markdown escapes characters such as _ with a backslash, and a secret no longer matches
        # once escaped. So the text is also checked with those backslashes removed.
        markdown = secrets.mask(markdown)
        plain = _ESCAPE.sub(r"\1", markdown)
        return markdown if (masked := secrets.mask(plain)) == plain else masked
    # Only a file with no suffix is taken for HTML by its content, so that source code is not converted.
    is_html = suffix in (".html", ".htm", ".xhtml") if suffix else _HTML_START.match(data)
    try:
        text = (is_html and _as_declared(data)) or decode(data)
    except UserError as error:
        hint = "save it as a PDF, a PNG or JPEG, an Office document or UTF-8 text"
        raise UserError(f"{name} cannot be sent to a model: {error.message}", hint) from error
    return secrets.mask(html_markdown(text, name) if is_html else _within_limit(text, name))


def _as_declared(html: bytes) -> str | None:
    """A page that is not UTF-8, in the encoding that it names."""
    with suppress(LookupError, UnicodeError):
        if html.decode(errors="ignore").encode() != html and (declared := _CHARSET.search(html, 0, 4096)):
            codec = codecs.lookup(declared[1].decode()).name
            # Browsers also read a page that declares Latin-1 or ASCII as Windows-1252.
            return html.decode("cp1252" if codec in ("iso8859-1", "ascii") else codec)
    return None


def _within_limit(text: str, name: str) -> str:
    if len(text) > TEXT_LIMIT:
        size = f"its text has {len(text):,} characters, and the limit is {TEXT_LIMIT:,}"
        raise UserError(f"{name} is too large: {size}", "have a script split it")
    return text
