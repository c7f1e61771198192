"""`Read`, `Write` and `Edit`."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from threading import Event

from foldrun.diagnostics import UserError
from foldrun.encoding import Guess, guess, name_of
from foldrun.messages import Json
from foldrun.system.files import content_version, file_version, replacing
from foldrun.system.replaced_files import is_agents_own, keep_version, mark_as_agents_own
from foldrun.system.secrets import MASK, Secrets
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, flag, number, spec, text
from foldrun.tools.content import BLOCK, PAGE, attached, blocks, file_size, in_thread, not_text, refuse_huge

_LINE_END = re.compile(r"\r\n|\r|\n")
_PATH = {"file_path": text("Such as outputs/report.md or storage/notes.md")}
_READ = spec(
    "Read",
    "Read a file. Text comes with line numbers, a page at a time. Images and PDFs are shown as they are.",
    _PATH,
    offset=number("The first line to show, from 1"),
    limit=number("How many lines to show", 1),
    column=number("Where to go on in a line that was cut"),
)
_WRITE = spec(
    "Write", "Create or replace a file, and its folders.", _PATH | {"content": text("All its text")}
)
_EDIT = spec(
    "Edit",
    "Replace exact text in a file.",
    _PATH
    | {
        "old_string": text("Text that occurs once in the file, without Read's line numbers"),
        "new_string": text("What to put in its place"),
    },
    replace_all=flag("Replace every occurrence"),
)


def read_tool(step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        name = arguments["file_path"]
        file = step_env.readable(name)
        if picture := attached(file, name, step_env):
            return picture
        size = file.stat().st_size
        if arguments.keys().isdisjoint(("offset", "limit")):
            refuse_huge(size, name, "give offset and limit to read a part, or use Grep")
        first, column = (max(1, int(arguments.get(key, 1))) for key in ("offset", "column"))

        def read(abandoned: Event) -> Output:
            found: list[Guess] = []
            lines = _lines(blocks(str(file), step_env.secrets, abandoned, found.append), first, column - 1)
            try:
                shown = _numbered(lines, first, int(arguments.get("limit", PAGE)), column)
            except UserError as error:
                raise not_text(name) from error
            if not shown and first > 1:
                raise UserError(f"offset {first} is past the end of {name}")
            return Output(shown + _encoding_note(found[0]) if shown else f"({name} is empty)")

        return read(Event()) if size <= BLOCK else await in_thread(read)

    return Tool(spec=_READ, run=run, read_only=True, file=lambda given: step_env.readable(given["file_path"]))


def _encoding_note(found: Guess) -> str:
    if found.codec == "utf-8":
        return ""
    doubt = "" if found.sure else ", which is a guess: say so if the letters look wrong"
    return f"\n\n[Read as {name_of(found.likeliest)}{doubt}.]"


def _lines(source: Iterable[str], first: int, skipped: int) -> Iterator[str]:
    """The lines from number `first` on, less its first `skipped` characters. A very long one is split."""
    before, line = first - 1, ""
    for block in source:
        if before and (count := block.count("\n")) < before:
            before -= count
            continue
        pieces = block.split("\n")[before:]
        before = 0
        for index, piece in enumerate(pieces, 1):
            line += piece[skipped:]
            skipped = max(0, skipped - len(piece))
            if index < len(pieces) or len(line) > PAGE:
                yield line
                line, skipped = "", 0
    if line:
        yield line


def _numbered(lines: Iterable[str], first: int, limit: int, column: int) -> str:
    rows: list[str] = []
    room = PAGE
    for at, line in enumerate(lines, first):
        if rows and (len(rows) >= limit or len(line) > room):
            rows.append(f"\n[Cut: the file goes on. For more, call again with offset {at}.]")
            break
        rows.append(f"{at}\t{line[:PAGE]}")
        room -= len(rows[-1]) + 1
        if len(line) > PAGE:
            again = f"offset {at} and column {column + PAGE}"
            rows.append(f"\n[Line {at} is cut. For more, call again with {again}.]")
            break
    return "\n".join(rows)


def write_tool(step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        name, content = arguments["file_path"], arguments["content"]
        file = step_env.writable(name)
        if name.rstrip().endswith(("/", "\\")):
            raise UserError(f"{name} is a folder", "name a file in it")
        refuse_mask(content, step_env)
        data = _content(arguments)
        save(file, name, data, step_env)
        return Output(f"Wrote {len(data)} bytes to {name}.")

    return Tool(
        spec=_WRITE, run=run, file=lambda given: step_env.writable(given["file_path"]), content=_content
    )


def _content(arguments: dict[str, Json]) -> bytes:
    return str(arguments["content"]).encode(errors="replace")


def edit_tool(step_env: StepEnvironment) -> Tool:
    def target(arguments: dict[str, Json]) -> Path:
        """The file that Read shows under this name, which may not be where Write would create one."""
        step_env.writable(name := arguments["file_path"])
        existing = step_env.readable(name)
        return step_env.writable(str(existing) if existing.exists() else name)

    async def run(arguments: dict[str, Json]) -> Output:
        name, old, new = (arguments[key] for key in ("file_path", "old_string", "new_string"))
        if not old:
            raise UserError("old_string is empty", "use Write to create a file")
        if old == new:
            raise UserError("old_string and new_string are the same")
        refuse_mask(new, step_env)
        file = target(arguments)
        refuse_huge(file_size(file, name, step_env), name)
        content, encoding = _as_saved(file.read_bytes(), name)
        spans = _occurrences(content, old, step_env.secrets)
        if not spans:
            raise _not_found(step_env.secrets.mask(content), old, name)
        if len(spans) > 1 and not arguments.get("replace_all"):
            raise _ambiguous(content, spans, name)
        data = _encoded(_replaced(content, spans, new, step_env.secrets), encoding, name)
        save(file, name, data, step_env, keep_old=not _is_given_to_edit(file, step_env))
        places = "1 place" if len(spans) == 1 else f"{len(spans)} places"
        return Output(f"Edited {name} in {places}.")

    return Tool(spec=_EDIT, run=run, file=target)


def _is_given_to_edit(file: Path, step_env: StepEnvironment) -> bool:
    """A workdir is there to be edited, so its files need no copy. Those of storage/ do, even inside it."""
    policy = step_env.policy
    in_workdir = policy.workdir is not None and file.is_relative_to(policy.workdir)
    return in_workdir and not any(map(file.is_relative_to, policy.document_folders))


def refuse_mask(text: str, step_env: StepEnvironment) -> None:
    if step_env.secrets.contains_mask(text):
        raise UserError(
            f"nothing was written: the text contains {MASK}, which stands for a value that you cannot see",
            "leave it out, or use Edit on the text around it",
        )


def save(file: Path, name: str, data: bytes, step_env: StepEnvironment, *, keep_old: bool = True) -> None:
    """Replace the file in one step, keeping its mode. `keep_old` first copies a person's version."""
    mode, run = None, step_env.run_folder
    if os.path.lexists(file):
        file_size(file, name, step_env)  # refuses all but a regular file
        mode = stat.S_IMODE(file.stat().st_mode)
        if not mode & 0o222:
            raise UserError(f"{name} is marked read-only")
    is_own = is_agents_own(file, run)
    if keep_old and not is_own and file_version(file) != content_version(data):
        copy, is_own = keep_version(file, run), True
        run.warn(f"{step_env.name} changed {name}; the version before this change is kept as {copy}")
    try:
        with replacing(file) as draft:
            if mode is not None:
                draft.touch(0o600)
            draft.write_bytes(data)
            if mode is not None:
                draft.chmod(mode)
    except (FileExistsError, NotADirectoryError) as error:
        raise UserError(f"cannot write {name}: one of its folders is a file") from error
    if is_own:
        mark_as_agents_own(file, run)


def _as_saved(data: bytes, name: str) -> tuple[str, str]:
    """The file's text, with its line ends as they are, and its encoding."""
    try:
        encoding = guess(data).likeliest
    except UserError as error:
        raise not_text(name) from error
    content = data.decode(encoding)
    if content.encode(encoding, "replace") != data:
        raise UserError(f"an edit would change other parts of {name}", "it must first be saved as UTF-8")
    return content, encoding


def _occurrences(content: str, old: str, secrets: Secrets) -> list[tuple[int, int]]:
    pattern = r"(?>\r\n|\r|\n)".join(map(re.escape, _LINE_END.split(old)))
    spans = [match.span() for match in re.finditer(pattern, content)]
    if secrets.mask(content) == content:
        return spans
    mask, margin = secrets.mask, secrets.margin

    def visible(start: int, end: int) -> bool:
        # A match inside a secret would let its value be guessed a letter at a time.
        left, right = content[max(0, start - margin) : start], content[end : end + margin]
        found = content[start:end]
        return mask(left + found + right) == mask(left) + found + mask(right)

    return [span for span in spans if visible(*span)]


def _replaced(content: str, spans: list[tuple[int, int]], new: str, secrets: Secrets) -> str:
    if line_end := _LINE_END.search(content, spans[0][0]) or _LINE_END.search(content):
        new = _LINE_END.sub(line_end[0], new)
    starts, ends = zip(*spans, strict=True)
    edited = new.join(content[a:b] for a, b in zip((0, *ends), (*starts, len(content)), strict=True))
    masked = secrets.mask(content)
    if masked != content and secrets.mask(edited).count(MASK) < masked.count(MASK):
        raise UserError("nothing was written: the edit would run into a secret", "leave a space beside it")
    return edited


def _encoded(content: str, encoding: str, name: str) -> bytes:
    try:
        return content.encode(encoding)
    except UnicodeEncodeError as error:
        raise UserError(
            f"{name} is saved as {encoding}, which cannot hold {content[error.start]!a}",
            "do without that character, or use Write, which saves UTF-8",
        ) from error


def _not_found(content: str, old: str, name: str) -> UserError:
    if MASK in old:
        hint = f"{MASK} stands for a value that cannot be matched; edit the text around it"
    elif re.match(r"\s*\d+\t", old):
        hint = "leave out the line numbers that Read adds"
    elif "".join(old.split()) in "".join(content.split()):
        hint = "it is there with different spaces, tabs or line breaks; copy it exactly"
    else:
        hint = "Read the file again, as it may have changed"
    return UserError(f"old_string was not found in {name}", hint)


def _ambiguous(content: str, spans: list[tuple[int, int]], name: str) -> UserError:
    lines = ", ".join(str(content.count("\n", 0, start) + 1) for start, _ in spans[:5])
    return UserError(
        f"old_string occurs {len(spans)} times in {name}, on lines {lines}{', …' if spans[5:] else ''}",
        "add the text around it to make it unique, or set replace_all",
    )
