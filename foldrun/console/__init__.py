"""Renders runs and flows as HTML, for `foldrun serve` and for `status --html`.

Text from users and models may be formatted, but never runs a script or fetches anything.
"""

import base64
import hashlib
import json
import re
import time
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from unicodedata import category
from urllib.parse import quote

import mistune
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from foldrun.console import words
from foldrun.runs import formatting
from foldrun.runs.control import VERBS

STATIC = Path(__file__).parent / "static"
ITEMS_PER_PAGE = 100  # items of a fan-out
LONGEST_FORMATTED = 50_000
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_NOT_PLAIN_ASCII = re.compile(r"[^\t\n -~]")
_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0d\U000e0100-\U000e01ef]")
# mistune aligns table cells with a style attribute, which the Content-Security-Policy forbids.
_ALIGNED = re.compile(r'<(t[dh]) style="text-align:(\w+)">')


def render(template: str, /, **values: object) -> str:
    page = _environment().get_template(f"{template}.html").render(values)
    return page.encode(errors="replace").decode()  # a file's name may not be valid UTF-8


def render_saved(template: str, sheets: tuple[str, ...], /, **values: object) -> str:
    """The page as one file that has no script and fetches nothing."""
    style = "".join((STATIC / name).read_text(encoding="utf-8") for name in sheets)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return render(template, **values, style=Markup(style), style_digest=digest)


def step_address(run_id: str, key: str) -> str:
    return f"/console/runs/{run_id}/steps/{quote(key, safe='/:@', errors='replace')}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(VERBS=VERBS, ITEMS_PER_PAGE=ITEMS_PER_PAGE, step_address=step_address)
    environment.filters.update(
        anchor=lambda text: hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16],
        counts=formatting.counts_phrase,
        dollars=formatting.dollars,
        exact=exact,
        formatted=formatted,
        kind_of_step=words.kind_of_step,
        moment=lambda at: formatting.local_time(at, "%Y-%m-%d %H:%M %Z"),
        path=lambda text: quote(text, errors="replace"),
        pauses=formatting.pauses_phrase,
        plain=lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        plural=formatting.plural,
        savings=formatting.savings_phrase,
        segment=lambda text: quote(text, safe="", errors="replace"),
        short=formatting.short_count,
        starter=words.starter_in_words,
        status_in_words=words.status_in_words,
        step_in_words=words.step_in_words,
        tokens=formatting.token_phrase,
        took=formatting.took,
        utc=lambda at: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)),
        error_in_words=words.error_in_words,
    )
    return environment


class _SafeRenderer(mistune.HTMLRenderer):
    def link(self, text: str, url: str, title: str | None = None) -> str:
        if not _WEB_ADDRESS.match(url):
            return f"{text} ({escape(url)})"
        address = escape(url)
        return f'<a href="{address}" title="{address}" rel="noopener noreferrer" target="_blank">{text}</a>'

    def image(self, text: str, url: str, title: str | None = None) -> str:
        return f'<span class="muted">[image: {text} {escape(url)}]</span>'

    def heading(self, text: str, level: int, **attrs: object) -> str:
        return super().heading(text, min(level + 3, 6))  # the page's own headings use h1 to h3

    def block_code(self, code: str, info: str | None = None) -> str:
        # The code fence's language (`info`) is dropped, or the text's author could use it to set a CSS class
        # on the page.
        return super().block_code(code)


_markdown = mistune.create_markdown(renderer=_SafeRenderer(escape=True), plugins=["table"], hard_wrap=True)


@lru_cache(maxsize=64)
def formatted(text: str) -> Markup:
    if len(text) <= LONGEST_FORMATTED:
        with suppress(RecursionError):
            return Markup(_ALIGNED.sub(r'<\1 class="\2">', str(_markdown(text))))
    return Markup("<pre>{}</pre>").format(exact(text))


def exact(text: str) -> Markup:
    """The text, with each character that a browser would hide or obey spelled out."""
    return Markup(_NOT_PLAIN_ASCII.sub(_spell_if_hidden, str(escape(text.replace("\r\n", "\n")))))


def _spell_if_hidden(found: re.Match[str]) -> str:
    character = found[0]
    is_hidden = category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") or _VARIATION_SELECTORS.match(character)
    return f"<mark>U+{ord(character):04X}</mark>" if is_hidden else character
