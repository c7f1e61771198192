"""Tells secrets from ordinary things: files by their names, values of variables, and git's settings."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import translate
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from foldrun.catalog.key_files import KEY_FILES, KEY_FOLDERS, KEY_PATHS, POSSIBLE_KEYS, TEMPLATES, TOKEN_FILES
from foldrun.patterns import lazy_pattern

_SECRET_NAME = lazy_pattern(
    r"(SECRET|PASSWOR[DT]|PASSWD|PASSPHRASE|CREDENTIALS?|CREDS|KENNWORT|WACHTWOORD|MOT_?DE_?PASSE"
    r"|CONTRASE[NÑ]A)(_|\d*$)|(KEY|TOKEN|COOKIE)\d*$|_(KEY|TOKEN)_"
    r"|(^|_)(PASS|PW|PAT|PIN|(PIN|PASS)_?CODE|AUTH|SALT|CRED|SECRETS|SENHA|MDP|HASLO|PAROL)$|_PWD$"
)
# A variable whose name ends in one of these words holds a setting and not a secret, such as TOKEN_FILE or
# SHEET_ID. A session's id is an exception, since it signs its holder in.
_SETTING_NAME = lazy_pattern(
    r"(^|_)((?<!SESSION_)ID|NAME|MODEL|PATH|DIR|FILE|HOST|EMAIL|REGION|BUCKET|VERSION|SHA|COMMIT|BASE_URL"
    r"|ENDPOINT|TYPE|HEADER|PREFIX|LIMIT|TTL|COUNT|BUDGET|SIZE|LENGTH|DAYS|SECONDS"
    r"|FIELD|COLUMN|(PROJECT|SORT|PRIMARY|PARTITION|CACHE|PUBLIC)_KEY)$"
)
_ORDINARY = lazy_pattern(
    r".{0,3}|true|false|none|null|auto|empty|local|test|dummy|example|changeme|password|secret|admin|root"
    r"|postgres|ollama",
    re.IGNORECASE,
)
# A vendor's prefix marks a key, whatever its variable is called and however plain the rest looks.
_PREFIXED_KEY = lazy_pattern(
    r"(?:[sr]k_(?:live|test)_|whsec_|gh[opsu]_|github_pat_|glpat-|xox[abps]-)[\w-]{8,}"
    r"|(?:sk-(?:[a-z]+-)?|gsk_|hf_)[A-Za-z\d]{16}[\w-]*"
)
_TOKEN_FIELD = rb'(?i)"(?:(?:access|refresh|id)_?)?token"\s*:\s*"[^"]'
_LOGIN = lazy_pattern(r"(?:^|://)([^\s/:@]*):([^\s/]+)@")
# A named part of a URL, of a connection string or of a JSON object.
_PARAMETER = lazy_pattern(
    r"""(?:^|[?&;\s"])(\w++)(?:\s?=\s?|":\s*(?="))(?:"([^"]+)"|'([^']+)'|\{([^}"]+)\}|([^&;#\s{\["',][^&;#\s]*))"""
)
# Ten letters and digits in a row with a digit among them, or twenty letters of mixed case.
_RANDOM = lazy_pattern(r"(?=[A-Za-z]{0,40}\d)[A-Za-z\d]{10}|(?=(?:[A-Za-z]{0,4}?[a-z][A-Z]){4})[A-Za-z]{20}")
_ASSIGNMENT = lazy_pattern(
    r"""(?<![\w-])([\w-]++)["']?[ \t]*+[=:][ \t]*+(?:"([^"\n]+)"|'([^'\n]+)'|([^\s"'{]+))"""
)
# The word after `password` in a .netrc, and the fifth field of a .pgpass.
_BARE_PASSWORD = lazy_pattern(
    r"(?:(?<!\S)password[ \t]+(?![=:])|^[^\s:#]+:[\d*]+:[^\s:]+:[^\s:]+:)(\S+)", re.M
)
_POSSIBLE_NAMES = (*KEY_FILES, *KEY_FOLDERS, *POSSIBLE_KEYS, *map(os.path.basename, KEY_PATHS))
_MOST_KEY_BYTES = 2**16
_GIT_CREDENTIAL = lazy_pattern(
    r"https?://(?P<login>[^\s/\"]+)@|^\s*(?:extraheader|\w*(?:token|pass|password))\s*=(?P<value>.*)"
    r"|password=(?P<inline>[^\s\"';]+)",
    re.IGNORECASE,
)


@cache
def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)), re.IGNORECASE)


def may_be_key(name: str) -> bool:
    """A quick test of a file's or folder's name. For a file that passes it, `is_key_file` decides."""
    return bool(_any_of(*_POSSIBLE_NAMES).match(name))


def may_be_key_path(path: str) -> bool:
    return any(map(may_be_key, path.split("/")))


def has_key_name(path: str) -> bool:
    """Whether the lists of names match the path, as they do a template such as .env.example."""
    *folders, name = path.split("/")
    if "/".join([*folders[-1:], name]) in KEY_PATHS:
        return True
    return bool(_any_of(*KEY_FILES).match(name)) or any(folder in KEY_FOLDERS for folder in folders)


def is_key_file(file: Path, content: bytes | None = None) -> bool:
    """The name decides, or else the content, which is read from the disk unless it is given."""
    if any(part.casefold() in KEY_FOLDERS for part in file.parts):
        return True
    if "/".join(file.parts[-2:]).casefold() in KEY_PATHS:
        return True
    if _any_of(*KEY_FILES).match(file.name):
        return not _any_of(*TEMPLATES).match(file.name)
    if not _any_of(*POSSIBLE_KEYS).match(file.name):
        return False
    if content is None and os.path.isfile(file):
        with suppress(OSError), file.open("rb") as opened:
            content = opened.read(2**15)
    if _any_of(*TOKEN_FILES).match(file.name) and re.search(_TOKEN_FIELD, content or b""):
        return True
    return bool(re.search(rb"-----BEGIN [A-Z ]*PRIVATE KEY", content or b""))


def is_ordinary(value: str) -> bool:
    """Whether masking the value would blot out everyday words."""
    return bool(_ORDINARY.fullmatch(value))


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper())) and not _SETTING_NAME.search(name.upper())


def passwords_in(url: str) -> Iterator[str]:
    for user, password in _LOGIN.findall(url):
        if user != "mailto":
            yield f"{unquote(user)}:{unquote(password)}"  # as Basic authentication sends it
            if not is_ordinary(password):
                yield from (password, unquote(password))


def may_be_public(name: str, value: str) -> bool:
    """Whether it is a web address with no sign of a login, a key or a webhook."""
    is_link = value.startswith(("https://", "http://")) and not is_secret_name(name)
    return is_link and not re.search(r"(?i)@|hook|token|key|secret|sig|/bot", f"{name} {value}")


def secrets_in(name: str, value: str) -> Iterator[str]:
    """The parts of a variable's value that are secret, going by its name and by how the value looks."""
    yield from passwords_in(value)
    if _PREFIXED_KEY.fullmatch(value):
        yield value
    for key, *spellings in _PARAMETER.findall(value):
        if (is_secret_name(key) or key.upper() == "PWD") and not is_ordinary(part := "".join(spellings)):
            yield part
    if is_ordinary(value) or _SETTING_NAME.search(name.upper()):
        return
    if "://" in value:
        # A webhook's address has its secret in the path, and a DSN has it in place of a user.
        parts = re.split(r"[/?&=#@:]", value.partition("://")[2])
        yield from (part for part in parts if "." not in part and _looks_random(part))
    elif is_secret_name(name) or (_looks_random(value) and not re.search(r"\s|^[/~.]|@.*\.", value)):
        yield value
        yield from (line for line in value.splitlines() if _looks_random(line))
        yield from re.findall(r"^(?:Bearer|Basic|Token) (\S{8,})$", value)


def secrets_in_key_files(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """The secrets in the key files among `names`, which are paths from `folder`."""
    for file in (folder / name for name in names if may_be_key_path(name)):
        if os.path.isfile(file) and is_key_file(file):
            with suppress(OSError), file.open(encoding="utf-8", errors="replace") as opened:
                yield from secrets_in_key_text(opened.read(_MOST_KEY_BYTES))


def secrets_in_key_text(text: str) -> Iterator[str]:
    text = text[:_MOST_KEY_BYTES]
    for name, *spellings in _ASSIGNMENT.findall(text):
        if not (value := "".join(spellings)).startswith("$"):
            yield from secrets_in(name, value)
    yield from re.findall(r"^[A-Za-z\d+/]{40,}=*(?=\r?$)", text, re.M)  # the lines of a private key
    yield from passwords_in(text)
    yield from (word for word in _BARE_PASSWORD.findall(text) if not is_ordinary(word))


def _looks_random(text: str) -> bool:
    return len(text) >= 16 and bool(_RANDOM.search(text))


def split_git_config(file: Path) -> tuple[str, str]:
    """Two configs that together say what `file` does: one with no credential, and one with the rest."""
    text = os.fsdecode(file.read_bytes()) if os.path.isfile(file) else ""
    clean, secret, header = [], [], ""
    for line in text.splitlines():
        if is_header := line.lstrip().startswith("["):
            header = line
        if any(_git_secrets([header, line])):
            secret += [line] if is_header else [header, line]
        else:
            clean.append(line)
    return "\n".join([*clean, ""]), "\n".join(secret)


def secrets_in_git_config(file: Path) -> Iterator[str]:
    return (value for value in _git_secrets(split_git_config(file)[1].split("\n")) if not is_ordinary(value))


def _git_secrets(lines: Iterable[str]) -> Iterator[str]:
    for found in (found for line in lines for found in _GIT_CREDENTIAL.finditer(line)):
        if login := found["login"]:
            user, _, password = login.partition(":")
            if len(user) >= 20:  # so long a user name may be an access token
                yield user
            if password:
                yield password
        elif words := (found["value"] or found["inline"] or "").replace('"', "").split():
            yield words[-1]  # in a header, the words before it are the name and the scheme
