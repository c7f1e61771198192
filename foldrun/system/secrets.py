"""Where a secret's value comes from, and how it is masked however a program has encoded it."""

import os
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from io import StringIO
from pathlib import Path

from foldrun.catalog.providers import KEY_VARIABLES
from foldrun.diagnostics import UserError
from foldrun.system import credentials
from foldrun.workspace.limits import dotenv_text
from foldrun.workspace.names import VARIABLE

MASK = "[masked secret]"
SHORT = 8  # characters; a shorter secret is masked only where it is a whole word

_PLAIN_RUN = re.compile(r"[A-Za-z0-9]+")
_JSON_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
# A space is + in form data, and a line break is CRLF on Windows.
_OTHER_SPELLINGS = {" ": [r"\+"], "\n": [r"\r\n"]}
# An escape such as \n or %20 ends in a letter or digit, yet a word may start after it.
_WORD_START = r"(?:(?<!\w)|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2}))"
_LINE_WRAP = r"(?:\r?\n|\\n)?"
_LONGEST_CACHED = 20_000  # characters
# The most characters that one escaped character takes: four percent-encoded bytes, or two \u escapes.
_LONGEST_SPELLING = 12


class SecretPattern:
    """One encoding of a secret, in which any punctuation may also be URL-encoded or JSON-escaped."""

    def __init__(self, text: str, *, whole_word: bool = False, wraps: bool = False) -> None:
        self._text, self._whole_word, self._wraps = text, whole_word, wraps
        # Base64 may be wrapped over lines. A line break can split only one of the secret's first two short
        # pieces, so a text that holds the secret holds at least one of them unbroken.
        stretch = min(16, len(text) // 2)
        stretches = (text[:stretch], text[stretch : 2 * stretch]) if wraps else (text,)
        # Letters and digits are never escaped. So a plain search for the secret's longest run of them rules
        # out most texts before the slower regex is tried.
        self._anchors = [max(_PLAIN_RUN.findall(part), key=len, default="") for part in stretches]

    def spans(self, text: str) -> list[tuple[int, int]]:
        for anchor in self._anchors:
            if anchor in text:
                return [match.span() for match in self._pattern.finditer(text)]
        return []

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        pattern = (_LINE_WRAP if self._wraps else "").join(map(_spellings, self._text))
        return re.compile(rf"{_WORD_START}{pattern}(?!\w)" if self._whole_word else pattern)


def patterns_of(value: str) -> list[SecretPattern]:
    data = value.encode(errors="replace")
    if len(value) < SHORT:
        encoded = {b64encode(data + end).decode().rstrip("=") for end in (b"", b"\n")}
        return [SecretPattern(text, whole_word=True) for text in (value, *encoded)]
    return [SecretPattern(value), *(SecretPattern(core, wraps=True) for core in set(_base64_cores(data)))]


def mask(text: str, patterns: Collection[SecretPattern]) -> str:
    spans = [span for pattern in patterns for span in pattern.spans(text)]
    if not spans:
        return text
    # A match inside an earlier mask is absorbed by it, so masking a text twice changes nothing more.
    spans += [match.span() for match in re.finditer(re.escape(MASK), text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _base64_cores(data: bytes) -> Iterator[str]:
    """The base64 characters that `data` alone decides, at each offset that it can have in a longer text."""
    for shift in range(3):
        first, last = (shift * 8 + 5) // 6, (shift + len(data)) * 8 // 6
        for encode in (b64encode, urlsafe_b64encode):
            yield encode(bytes(shift) + data).decode()[first:last]


def _spellings(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    spellings = [
        "(?i:" + "".join(f"%{byte:02x}" for byte in character.encode(errors="replace")) + ")",
        "(?i:" + "".join(rf"\\u{unit}" for unit in units) + ")",
        re.escape("\\" + _JSON_ESCAPES.get(character, character)),
        re.escape(character),
        *_OTHER_SPELLINGS.get(character, ()),
    ]
    return f"(?:{'|'.join(spellings)})"


class Secrets:
    def __init__(self, root: Path, definitions: Collection[str] = ()) -> None:
        """`definitions` are the texts of the run's agents and flows."""
        self._root, self._definitions = root, definitions
        self._protected: set[str] = set()
        self._provider_keys: set[str] = set()
        self._patterns: list[SecretPattern] = []
        self._long_patterns: list[SecretPattern] = []
        # Results are cached, since every item of a fan-out brings the same instructions. Patterns are only
        # added, so their count is part of the cache's key.
        self._masked = lru_cache(32)(lambda text, count: mask(text, self._patterns))
        self._has_searched = False
        self._searched_folders: set[Path] = set()
        self._searched_checkouts: set[Path] = set()

    def get(self, name: str) -> str | None:
        """The value in the environment, else in the workspace's .env. An empty value is unset."""
        return os.environ.get(name) or self._dotenv.get(name) or None

    def in_dotenv(self, name: str) -> str | None:
        return self._dotenv.get(name)

    def require(self, name: str) -> str:
        """The value, which is masked from now on."""
        if (value := self.get(name)) is None:
            raise UserError(f"{name} is not set", f"export it, or add {name}=… to the workspace's .env")
        self.protect(value)
        return value

    def expand(self, text: str) -> str:
        """Replace each ${NAME} with its value, which is masked from now on."""
        return VARIABLE.sub(lambda match: self.require(match[1]), text)

    def declare(self, names: Iterable[str]) -> None:
        """Mask the values of these variables, where they are set."""
        for name in names:
            self.protect(self.get(name) or "")

    def protect(self, value: str) -> None:
        """Mask this value from now on."""
        value = value.strip()
        if value and value not in self._protected:
            self._protected.add(value)
            patterns = patterns_of(value)
            self._patterns += patterns
            if len(value) >= SHORT:
                self._long_patterns += patterns

    def withhold(self, key: str) -> None:
        """Mask a model provider's key, and keep it from every process, even one that declares it."""
        self.protect(key)
        self._provider_keys.add(key.strip())

    def is_provider_key(self, name: str) -> bool:
        value = self.get(name)
        return name in KEY_VARIABLES or (value is not None and value.strip() in self._provider_keys)

    @cached_property
    def dotenv_has_others(self) -> bool:
        """Whether .env holds a secret besides the providers' keys."""
        others = (name for name in self._dotenv if name not in KEY_VARIABLES)
        return any(any(credentials.secrets_in(name, self._dotenv[name] or "")) for name in others)

    def mask(self, text: str) -> str:
        self._protect_undeclared()
        if len(text) > _LONGEST_CACHED:
            return mask(text, self._patterns)
        return self._masked(text, len(self._patterns))

    def mask_bytes(self, data: bytes) -> bytes:
        return self.mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def mask_long(self, text: str) -> str:
        """Mask only long values: in a model's own words, a short one such as `none` is a coincidence."""
        self._protect_undeclared()
        return mask(text, self._long_patterns)

    def variables_in(self, text: str) -> list[str]:
        """The names of the variables whose secrets `mask` finds in the text."""
        self._protect_undeclared()
        names = {
            name
            for name, value in (*self._dotenv_lines(), *os.environ.items())
            for secret in self._protected & {value.strip(), *credentials.secrets_in(name, value)}
            if mask(text, patterns_of(secret)) != text
        }
        return sorted(names)

    def may_match_by_chance(self, text: str) -> bool:
        """Whether a mask in the text may stand for a word or number that only happens to equal a secret."""
        self._protect_undeclared()
        plain = (s for s in self._protected if len(s) < 2 * SHORT and (s.isalpha() or s.isdigit()))
        return any(MASK in text or mask(text, patterns_of(secret)) != text for secret in plain)

    def contains_mask(self, text: str) -> bool:
        """Whether saving `text` would put a mask where a secret's value was."""
        self._protect_undeclared()
        return bool(self._patterns) and MASK in text

    @property
    def margin(self) -> int:
        """How many characters to drop beside a cut, where `mask` cannot recognise half of a secret."""
        self._protect_undeclared()
        return _LONGEST_SPELLING * max(map(len, self._protected), default=0)

    def protect_git_config(self, file: Path) -> None:
        for value in credentials.secrets_in_git_config(file):
            self.protect(value)

    def protect_key_files(self, folder: Path) -> None:
        """Mask the secrets in the key files at the top of `folder`."""
        if folder not in self._searched_folders:
            self._searched_folders.add(folder)
            names = (file.name for file in folder.glob("*") if file.name != ".env")
            for value in credentials.secrets_in_key_files(folder, names):
                self.protect(value)

    def protect_committed_key_files(self, checkout: Path) -> None:
        """Mask the secrets that are now in the key files that git tracks, at any depth."""
        from foldrun.system.git import ls_files

        if checkout not in self._searched_checkouts:
            for value in credentials.secrets_in_key_files(checkout, ls_files(checkout)):
                self.protect(value)
            self._searched_checkouts.add(checkout)

    def _protect_undeclared(self) -> None:
        """A script can print any secret of .env or of git's config, whether or not the run uses it."""
        if self._has_searched:
            return
        found: list[str] = []
        for name, value in self._dotenv_lines():
            # A link that is also typed into a prompt is public, even if its path looks random.
            if not (credentials.may_be_public(name, value) and any(value in d for d in self._definitions)):
                found += credentials.secrets_in(name, value)
        for name, value in os.environ.items():
            if name.upper().endswith("_PROXY"):
                found += credentials.passwords_in(value)
            elif name in KEY_VARIABLES or (len(value) >= SHORT and credentials.is_secret_name(name)):
                found += credentials.secrets_in(name, value)
        for secret in found:
            self.protect(secret)
        self.protect_git_config(self._root / ".git/config")
        self.protect_key_files(self._root)
        self._has_searched = True

    def _dotenv_lines(self) -> Iterator[tuple[str, str]]:
        """Every value in .env. One that is commented out, or set again further down, may still be valid."""
        yield from ((name, value) for name, value in self._dotenv.items() if value)
        if text := dotenv_text(self._root):
            from dotenv.parser import parse_stream

            for line in re.findall(r"^[# \t]*+((?:export )?\w++ *=.*)", text, re.M):
                yield from ((b.key, b.value) for b in parse_stream(StringIO(line)) if b.key and b.value)

    @cached_property
    def _dotenv(self) -> dict[str, str | None]:
        if not (text := dotenv_text(self._root)):
            return {}
        from dotenv import dotenv_values

        return dotenv_values(stream=StringIO(text), interpolate=False)
