"""Office documents and web pages as markdown."""

import re
import warnings
import zlib
from io import BytesIO
from pathlib import PurePosixPath
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from foldrun.diagnostics import UserError

UNPACKED_LIMIT = 200_000_000  # bytes
HTML_LIMIT = 10_000_000  # characters
_SUFFIXES = (".docx", ".pptx", ".xlsx", ".xlsm", ".ppt", ".odt", ".odp", ".ods", ".epub")
_ZIP, _OLE, _RTF = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf"
_HEADER_OR_FOOTER = re.compile(r"word/(header|footer)\d*\.xml")
_PICTURE = re.compile(r"(?:word|ppt|xl)/(?:media|charts)/(?!colors|style)[^/]+|Pictures/[^/]+")
_HIDDEN = re.compile(rb'<(?:sheet [^>]*state="(?:veryH|h)idden"|(?:row|col) [^>]*hidden="(?:1|true)")')
_UNCALCULATED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def office_markdown(data: bytes, name: str) -> str | None:
    """None if it is no Office document. Raises UserError if it is one that cannot be read."""
    suffix = PurePosixPath(name).suffix.lower()
    if not (data.startswith((_ZIP, _OLE, _RTF)) or suffix in _SUFFIXES):
        return None
    import anydoc

    try:
        remarks = _remarks(ZipFile(BytesIO(data)), name) if data.startswith(_ZIP) else []
        if not (kind := anydoc.format_from_bytes(data) or anydoc.format_from_extension(suffix)):
            return None
        # With ocr="hosted", anydoc would upload the file to an OCR service.
        body = anydoc.to_markdown_bytes(data, kind, ocr="reject").strip()
    except anydoc.EncryptedError as error:
        raise UserError(f"{name} is encrypted", "save a copy that needs no password") from error
    except anydoc.ResourceLimitError as error:
        raise UserError(f"{name} is too large: {error}") from error
    except (anydoc.ConvertError, BadZipFile, ElementTree.ParseError, zlib.error, RuntimeError) as error:
        raise UserError(f"{name} is damaged, or is not a document: {error}") from error
    return body and "\n\n".join([body, *remarks])


def _remarks(archive: ZipFile, name: str) -> list[str]:
    """What the converter leaves out and a reader must know, such as the letterhead of an invoice."""
    if (unpacked := sum(part.file_size for part in archive.infolist())) > UNPACKED_LIMIT:
        size = f"it unpacks to {unpacked // 1_000_000} MB, and the limit is {UNPACKED_LIMIT // 1_000_000} MB"
        raise UserError(f"{name} is too large: {size}")
    remarks, parts = [], sorted(archive.namelist())
    for part in parts:
        if (margin := _HEADER_OR_FOOTER.fullmatch(part)) and (text := _paragraphs(archive.read(part))):
            remarks.append(f"[Page {margin[1]}]\n{text}")
        elif part.startswith("xl/worksheets/") and _UNCALCULATED.search(archive.read(part)):
            hint = "open it in a spreadsheet program and save it"
            raise UserError(f"{name} has formulas that were never calculated", hint)
        elif part.startswith(("xl/workbook.xml", "xl/worksheets/")) and _HIDDEN.search(archive.read(part)):
            remarks.append("[The workbook has hidden sheets, rows or columns, which are not shown]")
    if pictures := sum(bool(_PICTURE.fullmatch(part)) for part in parts):
        remarks.append(f"[Pictures and charts that are not shown: {pictures}]")
    return list(dict.fromkeys(remarks))


def _paragraphs(xml: bytes) -> str:
    """The text of a Word header or footer, in which `t` holds text, `r` is a run and `p` a paragraph."""
    lines = []
    for paragraph in ElementTree.fromstring(xml).iterfind(".//{*}p"):
        line = ""
        for element in paragraph.iterfind(".//{*}r/*"):
            if element.tag.endswith("}t"):
                line += element.text or ""
            elif element.tag.endswith(("}tab", "}br")):
                line += " "
        lines.append(line.strip())
    return "\n".join(filter(None, lines))


def html_markdown(html: str, name: str) -> str:
    """Converts the whole page, since extracting only its main text would drop tables and totals."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    if len(html) > HTML_LIMIT:
        size = f"it has {len(html):,} characters, and the limit for HTML is {HTML_LIMIT:,}"
        raise UserError(f"{name} is too large: {size}")
    warnings.filterwarnings("ignore", module=r"bs4|foldrun\.documents")  # bs4 warns of odd-looking markup
    page = BeautifulSoup(html, "lxml")
    # An inline image's base64 is dropped, or it would be sent to the model and paid for as text.
    for picture in page.select('img[src^="data:"]'):
        picture["src"] = ""
    converter = MarkdownConverter(heading_style="ATX", escape_asterisks=False, escape_underscores=False)
    try:
        return converter.convert_soup(page).strip()
    except RecursionError as error:
        raise UserError(f"{name} is nested too deeply to be read") from error
