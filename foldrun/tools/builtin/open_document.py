"""`open_document`: opens skills, knowledge, memory, state, storage, file inputs and long hand-offs."""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.credentials import is_key_file
from foldrun.system.paths import RESULTS, PathPolicy, is_under, real
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, spec
from foldrun.tools.content import attached, file_text, page
from foldrun.workspace.names import fold
from foldrun.workspace.parsing.markdown import without_directives
from foldrun.workspace.plan import Document

# Reads, by name, an earlier step's reply that the prompt names but does not include.
ReadHandoff: TypeAlias = Callable[[str], Awaitable[str | None]]

_BUNDLED_LISTED = 200
# The spec is short, since its tokens are paid for in nearly every model call. `offset` is explained only at
# the end of a page that was cut.
SPEC = spec(
    "open_document",
    "Open a listed document by name, or a file or folder by path, such as storage/ or state/.",
    {"name": {"type": "string"}},
    offset={"type": "integer", "minimum": 0},
)


def open_document(
    step_env: StepEnvironment, documents: Sequence[Document], read_handoff: ReadHandoff | None
) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        name = _name_in(arguments)
        handoff = await read_handoff(name) if read_handoff else None
        found = _open(name, step_env, documents) if handoff is None else step_env.secrets.mask(handoff)
        if isinstance(found, Output):
            return found
        return Output(page(found, int(arguments.get("offset", 0)), {"name": name}))

    def file(arguments: dict[str, Json]) -> Path:
        named = _named(name := _name_in(arguments), documents)
        return step_env.readable(named[0].path if named else name)

    return Tool(spec=SPEC, run=run, read_only=True, file=file)


def _name_in(arguments: dict[str, Json]) -> str:
    return str(arguments["name"]).strip().removeprefix("[[").removesuffix("]]")


def files_below(folder: Path | str) -> Iterator[str]:
    """The paths from `folder` of the files in it, in no order. Hidden ones, like .gitkeep, are left out."""
    try:
        entries = os.scandir(folder)
    except OSError:
        return
    with entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__pycache__":
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{path}" for path in files_below(entry.path))
            else:
                yield entry.name


def _open(name: str, step_env: StepEnvironment, documents: Sequence[Document]) -> str | Output:
    if named := _named(name, documents):
        first, *others = named
        is_skill = first.kind == "skill"
        found = _open_skill(first, step_env) if is_skill else _open_path(first.path, step_env, documents)
        notes = "".join(f"\n\n[{other.path} has the same name.]" for other in others)
        return replace(found, text=found.text + notes) if isinstance(found, Output) else found + notes
    if bundled := _bundled_file(name.replace("\\", "/"), documents):
        return attached(bundled, name, step_env) or file_text(bundled, name, step_env)
    return _open_path(name, step_env, documents)


def _named(name: str, documents: Sequence[Document]) -> list[Document]:
    if by_path := [document for document in documents if document.path == name]:
        return by_path[:1]
    wanted = fold(name.removesuffix(".md"))

    def names(document: Document) -> tuple[str, str]:
        return document.name, (_skill_folder(document) or document.file).name.removesuffix(".md")

    return [document for document in documents if wanted in map(fold, names(document))]


def _skill_folder(document: Document) -> Path | None:
    is_folder = document.kind == "skill" and document.file.name.casefold() == "skill.md"
    return document.file.parent if is_folder else None


def _open_skill(skill: Document, step_env: StepEnvironment) -> str:
    body = without_directives(file_text(skill.file, skill.path, step_env))
    if not (bundle := _skill_folder(skill)):
        return body
    paths = sorted(path for path in files_below(bundle) if path != skill.file.name)
    lines = [f"- {skill.path.rpartition('/')[0]}/{path}" for path in islice(paths, _BUNDLED_LISTED)]
    if len(paths) > len(lines):
        lines.append(f"- and {len(paths) - len(lines)} more; open the folder to list them")
    return "\n".join([body, "", "Files bundled with this skill:", *lines]) if lines else body


def _bundled_file(name: str, documents: Sequence[Document]) -> Path | None:
    """A file of a skill in scope, by its path, after the skill's name, or as the skill's text links to it."""
    found = set()
    for skill in documents:
        if bundle := _skill_folder(skill):
            prefixes = (skill.path.rpartition("/")[0] + "/", f"{skill.name}/", f"{bundle.name}/")
            for path in {name.removeprefix(prefix) for prefix in prefixes}:
                if os.path.isfile(bundle / path) and _inside(file := real(bundle / path), real(bundle)):
                    found.add(file)
    if len(found) > 1:
        raise UserError(f"several skills have a file {name}", "put the skill's name and a slash before it")
    return found.pop() if found else None


def _inside(file: Path, bundle: Path) -> bool:
    if not file.is_relative_to(bundle):
        return False
    return not is_key_file(file) and ".git" not in file.relative_to(bundle).as_posix().lower().split("/")


def _open_path(name: str, step_env: StepEnvironment, documents: Sequence[Document]) -> str | Output:
    policy = step_env.policy
    file = step_env.readable(name)
    opened = [
        *policy.document_folders,
        *(policy.run / "outputs", policy.root / "outputs", policy.run / RESULTS),
        *(real(_skill_folder(skill) or skill.file) for skill in documents if skill.kind == "skill"),
    ]
    if policy.workdir and not is_under(file, *opened):
        # This tool never opens the workdir's files, so a path such as storage/ is tried in the workspace
        # instead.
        file = step_env.readable(f"workspace/{name}")
    if not is_under(file, *opened):
        raise _unknown(name, policy, documents)
    if os.path.isdir(file):
        return "\n".join(f"{policy.shown(file)}/{path}" for path in sorted(files_below(file)))
    return attached(file, name, step_env) or file_text(file, name, step_env)


def _unknown(name: str, policy: PathPolicy, documents: Sequence[Document]) -> UserError:
    from difflib import get_close_matches

    paths = {
        path.rpartition("/")[2]: f"{policy.shown(folder)}/{path}"
        for folder in (*policy.document_folders, policy.run / "outputs")
        for path in islice(files_below(folder), 1000)
    }
    known = paths | {document.name: document.name for document in documents}
    near = get_close_matches(name.rpartition("/")[2], known, n=1)
    hint = "it opens the documents listed for you, and files in knowledge/, memory/, state/ and storage/"
    if near:
        hint = f"did you mean {known[near[0]]}?"
    return UserError(f"open_document has nothing named {name}", hint)
