"""Readers for the table of keys. Each turns a YAML node into a typed value, or raises DiagnosticError."""

import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import replace

from foldrun.catalog.models import tier_of
from foldrun.catalog.providers import Price, ProviderSettings
from foldrun.diagnostics import Span
from foldrun.encoding import codec_named
from foldrun.messages import Json
from foldrun.workspace.names import BOOLEANS, fold, link_name, quoted, suggest
from foldrun.workspace.plan import CheckKind, FanOut, Gate, Notify, Verify
from foldrun.workspace.schemas import required_inputs, schema_errors, schema_fault
from foldrun.workspace.text import DiagnosticError
from foldrun.workspace.yaml_nodes import MAX_NODES, ListNode, Node, Pairs, Scalar, is_null, to_json

T = TypeVar("T")
Word = TypeVar("Word", bound=str)
Reader: TypeAlias = Callable[[Node], T]

SAVED_FORMATS = (".csv", ".xlsx", ".jsonl", ".json", ".md")
_NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+)"
_UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’"}
_CHECKS: dict[str, CheckKind] = {fold(kind): kind for kind in get_args(CheckKind) if kind != "command"}
_CRON_WORDS = {
    "@hourly": "0 * * * *",
    **dict.fromkeys(("@daily", "@midnight"), "0 0 * * *"),
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    **dict.fromkeys(("@yearly", "@annually"), "0 0 1 1 *"),
}
_TYPE_WORDS = ("string", "integer", "number", "boolean", "array", "object")
# A comma inside parentheses belongs to a Claude Code pattern such as Bash(git add, git commit).
_LIST_ENTRY = re.compile(r"(?:\([^()]*\)|[^,\n])+")


class Ref(Struct, frozen=True):
    """A name as written, without its brackets."""

    name: str
    span: Span
    bracketed: bool = False
    ask: bool = False  # in `tools:`, written as `- bash: ask`


def _is_not(node: Node, wanted: str, hint: str = "") -> DiagnosticError:
    if isinstance(node, Scalar):
        found = quoted(node.text) if node.text else "an empty value"
    else:
        found = "a list" if isinstance(node, ListNode) else "a set of keys and values"
    return DiagnosticError("bad-value", node.span, f"{found} is not {wanted}", hint)


def _matched(node: Node, pattern: str, wanted: str, hint: str = "") -> re.Match[str]:
    if isinstance(node, Scalar) and (match := re.fullmatch(pattern, node.text.strip(), re.I)):
        return match
    raise _is_not(node, wanted, hint)


def unquote(written: str) -> str:
    """Drop one pair of enclosing quotes. Those at the ends of `"$a" = "$b"` are not a pair, and stay."""
    closer = _QUOTES.get(written[:1])
    if closer and len(written) > 1 and written.endswith(closer):
        inner = written[1:-1]
        if not re.search(rf"{closer}\s.*\s{written[0]}|{closer}\s{written[0]}", inner[:2000]):
            return inner
    return written


def text(node: Node) -> str:
    if not isinstance(node, Scalar) or not node.text.strip():
        raise _is_not(node, "text", "write the value after the colon, in quotes if it starts with [ or {")
    return node.text.strip()


def raw_text(node: Node) -> str:
    if not isinstance(node, Scalar):
        raise _is_not(node, "text", "put quotes around it")
    return node.text


def model(node: Node) -> str | None:
    word = _matched(node, r"\S+", "a model", "write fast, default, max, a role or a model id")[0]
    return None if word.lower() == "inherit" else word


def boolean(node: Node) -> bool:
    return BOOLEANS[_matched(node, f"(?a:{'|'.join(BOOLEANS)})", "true or false")[0].lower()]


def switch_or(read: Reader[T]) -> Reader[bool | T]:
    return lambda node: boolean(node) if text(node).lower() in BOOLEANS else read(node)


def at_least(least: int) -> Reader[int]:
    def read(node: Node) -> int:
        wanted = f"a whole number, {least} or more"
        if (number := int(_matched(node, r"[0-9]{1,12}", wanted)[0])) < least:
            raise _is_not(node, wanted)
        return number

    return read


def dollars(node: Node) -> float:
    return float(_matched(node, rf"\$?({_NUMBER})", "an amount in US dollars", "write it like 2 or 0.50")[1])


def _seconds(node: Node, units: Iterable[str], wanted: str, hint: str = "") -> float:
    amount, unit = _matched(node, rf"({_NUMBER}) ?((?a:{'|'.join(units)}))", wanted, hint).groups()
    return float(amount) * _UNITS[unit.lower()]


def duration(node: Node) -> float:
    if not (seconds := _seconds(node, _UNITS, "a duration", "write it like 90, 90s, 15m, 4h or 3d")):
        raise _is_not(node, "a duration above zero", "leave the line out to set no limit")
    return seconds


def reply_age(node: Node) -> float:
    """The seconds for which a reply may be reused: 0 for `false`, and no end for `true`."""
    if isinstance(node, Scalar) and (switch := BOOLEANS.get(text(node).lower())) is not None:
        return math.inf if switch else 0
    # The unit is required: a bare number would be seconds, but someone who writes `reuse: 30` probably means
    # days.
    return _seconds(node, filter(None, _UNITS), "true, false or an age such as 12h or 30d")


def cron(node: Node) -> str:
    return _CRON_WORDS.get(text(node).lower(), text(node))


def rate(node: Node) -> float:
    """Calls a second."""
    hint = "write it like 5/s, 60/m or 1000/h"
    calls, unit = _matched(node, rf"({_NUMBER})(?: ?(?:/|per ) ?([a-z]+))?", "a rate", hint).groups("")
    if unit.lower() not in _UNITS or float(calls) == 0:
        raise _is_not(node, "a rate", hint)
    return float(calls) / _UNITS[unit.lower()]


def one_of(*words: Word) -> Reader[Word]:
    by_fold = {fold(word): word for word in words}
    wanted = words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"

    def read(node: Node) -> Word:
        written = node.text if isinstance(node, Scalar) else ""
        if fold(written) not in by_fold:
            raise _is_not(node, wanted, suggest(written, words, ""))
        return by_fold[fold(written)]

    return read


def url(node: Node) -> str:
    if isinstance(node, Scalar) and re.fullmatch(r"(https?://|\$\{)\S+", node.text.strip(), re.I):
        return node.text.strip()
    hint = "start it with https:// or http://"
    # The message does not quote the value, since an address can hold a password.
    raise DiagnosticError("bad-value", node.span, "this is not a web address", hint)


def _pairs(node: Node) -> Iterator[tuple[Scalar, Node]]:
    if not isinstance(node, Pairs):
        raise _is_not(node, "a set of keys and values", "write one indented `name: value` a line")
    seen = set()
    for key, value in node.pairs:
        if key.text in seen:
            raise DiagnosticError("duplicate-key", key.span, f"{quoted(key.text)} is set twice", "remove one")
        seen.add(key.text)
        yield key, value


def mapping_of(read: Reader[T]) -> Reader[dict[str, T]]:
    return lambda node: {key.text: read(value) for key, value in _pairs(node)}


def _items(node: Node) -> Iterator[Node]:
    """The items of a list, or the parts of a comma-separated string."""
    if isinstance(node, ListNode):
        yield from (item for item in node.items if not is_null(item))
    elif isinstance(node, Pairs):
        yield node
    elif node.text.count(",") + node.text.count("\n") > MAX_NODES:
        message = f"the list has over {MAX_NODES:,} items"
        raise DiagnosticError("too-large", node.span, message, "make it smaller")
    else:
        for entry in _LIST_ENTRY.finditer(node.text):
            if name := entry[0].strip():
                yield Scalar(_span_within(node, entry.start() + entry[0].index(name), len(name)), name)


def _span_within(node: Scalar, start: int, length: int) -> Span:
    span = node.span
    margin = span.end_column - span.column - len(node.text)
    if margin not in (0, 2):  # the value is folded or escaped, so its offsets are not columns
        return span
    column = span.column + margin // 2 + start
    return Span(span.path, span.line, column, column + length)


def list_of(read: Reader[T]) -> Reader[tuple[T, ...]]:
    return lambda node: tuple(map(read, _items(node)))


def ref(node: Node) -> Ref:
    if isinstance(node, ListNode) and len(node.items) == 1:
        # YAML reads a link that starts like a number, such as [[2027]], as two nested lists.
        inner = ref(node.items[0])
        return replace(inner, bracketed=inner.bracketed or isinstance(node.items[0], ListNode))
    written = text(node)
    if written.startswith("[[") and written.endswith("]]"):
        return Ref(link_name(written[2:-2]), node.span, bracketed=True)
    return Ref(written, node.span)


def variable(node: Node) -> str:
    if name := re.fullmatch(r"(?:\$\{|\[\[)?([A-Za-z_]\w*)(?:\}|\]\])?", text(node)):
        return name[1]
    hint = "list names such as CRM_TOKEN, and put their values in .env"
    raise DiagnosticError("bad-value", node.span, "this is not the name of a variable", hint)


words, refs = list_of(text), list_of(ref)
methods = list_of(one_of("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"))


def columns(node: Node) -> tuple[str, ...]:
    if not (names := tuple(unquote(word.strip("[] ")) for word in words(node))):
        raise _is_not(node, "the names of columns, with commas between them")
    return names


def column_names(node: Node) -> tuple[str, ...]:
    names = columns(node)
    if len({name.casefold() for name in names}) < len(names) or not all(names):
        raise _is_not(node, "a different name for each column")
    return names


def encoding(node: Node) -> str:
    if not (codec := codec_named(unquote(text(node)))):
        raise _is_not(node, "an encoding, such as gbk, shift-jis, euc-kr or windows-1251")
    return codec


def _rows_of(node: Node, written: str) -> FanOut:
    # A # names a sheet only after a workbook, a file input or a link. Elsewhere it is part of the name.
    in_book = re.fullmatch(r"(.+?\.xls[xm]|inputs/[^#]+|\[\[.+\]\])[\"'`]?\s*#\s*(.+)", written, re.I)
    path, sheet = (in_book[1].lstrip("\"'`"), unquote(in_book[2])) if in_book else (written, None)
    if re.search(r"\.(?:xlsb?|ods|numbers|parquet|pdf|docx?|zip|gz|(?:csv|tsv|jsonl?)#[^.]*)$", path, re.I):
        raise _is_not(node, "`rows of` a CSV, TSV, JSON, JSONL or .xlsx file, which alone takes a #Sheet")
    return FanOut(over="rows", path=path, sheet=sheet)


def grants(node: Node) -> tuple[Ref, ...]:
    found: list[Ref] = []
    for item in _items(node):
        if isinstance(item, Pairs):
            for name, how in _pairs(item):
                found.append(replace(ref(name), ask=one_of("ask", "allow")(how) == "ask"))
        else:
            found.append(ref(item))
    return tuple(found)


def runtime(node: Node) -> tuple[str, ...]:
    return {one_of("packages")(key): words(value) for key, value in _pairs(node)}.get("packages", ())


def delegates(node: Node) -> tuple[Ref, ...]:
    # A step's option is not parsed as YAML, so a list's brackets are removed here. They become spaces, so
    # that findings keep their columns.
    if isinstance(node, Scalar) and re.fullmatch(r"\[(?!\[[^\[]).*\]", node.text):
        node = Scalar(node.span, f" {node.text[1:-1]} ")
    if 1 <= len(found := refs(node)) <= 5:
        return found
    message = f"the set holds {len(found)} agents"
    raise DiagnosticError("bad-value", node.span, message, "name one to five agents")


def each(node: Node) -> FanOut:
    if text(node).lower() in ("results", "result"):
        return FanOut(over="results")
    if files := re.fullmatch(r"(new\s+)?files\s+in\s+(.+)", text(node), re.I):
        return FanOut(over="files", path=unquote(files[2]), new=bool(files[1]))
    wanted = "lines, items, results, `rows of PATH` or `files in PATH`; the last two may begin with `new`"
    over, new, path = _matched(node, r"(lines|items)|(new\s+)?rows\s+of\s+(.+)", wanted).groups()
    if over:
        return FanOut(over="lines" if over.lower() == "lines" else "items")
    return replace(_rows_of(node, unquote(path)), new=bool(new))


def table(node: Node) -> FanOut:
    hint = "write it like `rows of evals/labels.csv`"
    return _rows_of(node, unquote(_matched(node, r"rows\s+of\s+(.+)", "`rows of PATH`", hint)[1]))


def save_path(node: Node) -> str:
    """As outputs/... or storage/..., with forward slashes."""
    path = posixpath.normpath(unquote(text(node)).replace("\\", "/")).removeprefix("workspace/")
    if not path.startswith(("outputs/", "storage/")):
        hint = f"write it like outputs/{posixpath.basename(path) or 'results.csv'}"
        raise _is_not(node, "a file under outputs/ or storage/", hint)
    if not path.lower().endswith(SAVED_FORMATS):
        raise _is_not(node, "a kind of file that can be saved", f"end it in {', '.join(SAVED_FORMATS)}")
    return path


def tolerance(node: Node) -> int | float:
    """A count as an int, a percentage as a float."""
    wanted = "a count or a percentage up to 100%"
    count, percent = _matched(node, rf"([0-9]{{1,12}})|({_NUMBER}) ?%", wanted).groups()
    if count is None and float(percent) > 100:
        raise _is_not(node, wanted)
    return float(percent) if count is None else int(count)


def wait(node: Node) -> Gate:
    if text(node).lower() == "event":
        return Gate(kind="event")
    try:
        return Gate(kind="wait", seconds=duration(node))
    except DiagnosticError:
        raise _is_not(node, "a duration or `event`", "write it like 90s, 15m, 4h or 3d") from None


def verify(node: Node) -> Verify:
    word, colon, argument = text(node).partition(":")
    kind = _CHECKS.get(fold(word)) if colon else None
    if kind is None:
        # No shell command starts with `word: `, so this is a misspelt kind of check.
        if re.fullmatch(r"[A-Za-z_-]+", word) and argument[:1].isspace():
            hint = suggest(word, _CHECKS.values(), f"use {', '.join(_CHECKS.values())} or a command", "{}:")
            raise DiagnosticError("bad-value", node.span, f"{quoted(word)} is not a kind of check", hint)
        return Verify("command", text(node))
    if not (argument := unquote(argument.strip())):
        raise DiagnosticError("bad-value", node.span, f"{kind}: has nothing after it", "say what to look for")
    if kind == "matches":
        try:
            re.compile(argument)
        except (re.error, RecursionError, OverflowError) as error:
            message = f"{quoted(argument)} is not a regular expression: {error}"
            raise DiagnosticError("bad-pattern", node.span, message, "use contains: for plain text") from None
    return Verify(kind, argument)


def _fields(node: Node, readers: Mapping[str, Reader[object]], what: str) -> dict[str, Any]:
    names = {fold(name): name for name in readers}
    found = {}
    for key, value in _pairs(node):
        if (name := names.get(fold(key.text))) is None:
            hint = suggest(key.text, readers, f"use {', '.join(readers)}")
            raise DiagnosticError("unknown-key", key.span, f"{what} has no key {quoted(key.text)}", hint)
        if not is_null(value):
            found[name] = readers[name](value)
    return found


def _price(node: Node) -> Price:
    fields = _fields(node, dict.fromkeys(Price.__struct_fields__, dollars), "a price")
    if not {"input", "output"} <= fields.keys():
        hint = "write {input: 3, output: 15}, in dollars per million tokens"
        raise DiagnosticError("bad-value", node.span, "a price needs both input and output", hint)
    return Price(**fields)


def provider(node: Node) -> ProviderSettings:
    if isinstance(node, Scalar):
        return ProviderSettings(name=text(node))
    fields = _fields(node, _PROVIDER_KEYS, "a provider")
    if fields.get("token") and "token-command" in fields:
        message = "a provider has both a token and a token-command"
        raise DiagnosticError("bad-value", node.span, message, "keep one of them")
    return ProviderSettings(token_command=fields.pop("token-command", None), **fields)


_PROVIDER_KEYS: dict[str, Reader[object]] = {
    "name": text,
    "base_url": url,
    "format": one_of("anthropic", "openai", "responses"),
    "token": lambda node: raw_text(node).strip() or None,
    "token-command": raw_text,
    "auth": one_of("bearer", "x-api-key", "api-key"),
    "models": lambda node: {tier_of(key.text) or key.text: text(model) for key, model in _pairs(node)},
    "prices": mapping_of(_price),
    "concurrency": at_least(1),
    "retries": at_least(0),
    "media": list_of(one_of("image", "pdf")),
    "params": mapping_of(to_json),
    "headers": lambda node: {key.text: raw_text(value) for key, value in _pairs(node) if not is_null(value)},
    "fallback": provider,
}


def notify(node: Node) -> Notify:
    if isinstance(node, Scalar) and BOOLEANS.get(node.text.lower()) is False:
        return Notify(events=())
    if not isinstance(node, Pairs):
        return Notify(_channels(node))
    fields = _fields(
        node, {"to": _channels, "on": list_of(one_of("failed", "waiting", "completed"))}, "notify"
    )
    return Notify(fields.get("to", ()), fields.get("on"))


def _channels(node: Node) -> tuple[str, ...]:
    """Text is not split at commas, which a URL may hold. No message quotes it, since it may be a secret."""
    items = node.items if isinstance(node, ListNode) else (node,)
    for item in items:
        if not (isinstance(item, Scalar) and re.match(r"\w+://|\$\{\w+\}", item.text.strip())):
            hint = "put an Apprise URL, such as slack://… or mailto://…, in .env, and write ${NAME} here"
            raise DiagnosticError("bad-value", item.span, "this is not the URL of a channel", hint)
    return tuple(dict.fromkeys(map(text, items)))


def checked_schema(schema: Json, span: Span) -> dict[str, Json]:
    if fault := schema_fault(schema):
        raise DiagnosticError("bad-schema", span, f"not a valid JSON Schema: {fault}")
    return dict(schema)


def schema(node: Node) -> dict[str, Json] | Ref:
    """The schema itself, or the path of its file."""
    return ref(node) if isinstance(node, Scalar) else checked_schema(to_json(node), node.span)


def inputs(node: Node) -> dict[str, dict[str, Json]]:
    return {key.text: _parameter(key, value, (*_TYPE_WORDS, "file")) for key, value in _pairs(node)}


def arguments(node: Node) -> dict[str, Json] | tuple[str, ...]:
    """A script's parameters as the schema of an object, or the argument list of an MCP server."""
    if isinstance(node, ListNode):
        return tuple(map(raw_text, node.items))
    fields = {key.text: _parameter(key, value, _TYPE_WORDS) for key, value in _pairs(node)}
    return {"type": "object", "properties": fields, "required": required_inputs(fields)}


def _parameter(key: Scalar, node: Node, type_words: tuple[str, ...]) -> dict[str, Json]:
    """The schema of an input or argument. Plain text is short for its type, or describes a string."""
    if not re.fullmatch(r"\w[\w .-]*", key.text):
        raise _is_not(key, "a usable name", "use letters, digits, hyphens and underscores")
    if isinstance(node, Scalar):
        if node.text in type_words:
            return {"type": node.text}
        return {"type": "string", "description": node.text} if node.text else {"type": "string"}
    field = to_json(node)
    if isinstance(field, dict) and isinstance(field.get("required"), bool):
        message = "`required` takes a list of names, not true or false"
        hint = "remove it: a value is required unless it has a `default`"
        raise DiagnosticError("bad-schema", key.span, message, hint)
    is_file = isinstance(field, dict) and field.get("type") == "file" and "file" in type_words
    as_json = checked_schema({**field, "type": "string"} if is_file else field, key.span)
    if field.get("default") is not None:
        default = next(value for name, value in _pairs(node) if name.text == "default")
        if as_json.get("type") == "string" and isinstance(default, Scalar):
            field["default"] = default.text  # so that version 1.10 is not the number 1.1
        elif as_json.get("type") == "boolean" and isinstance(default, Scalar):
            field["default"] = boolean(default)
        if errors := schema_errors(as_json, field["default"], formats=False):
            message = f"the default of {quoted(key.text)} does not fit its schema: {errors[0]}"
            raise DiagnosticError("bad-schema", default.span, message)
    return dict(field)
