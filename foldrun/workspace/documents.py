"""The knowledge and memory that an agent can see."""

import os
import re
from pathlib import Path
from typing import Literal

from foldrun.workspace import frontmatter
from foldrun.workspace.files import Disk, walk
from foldrun.workspace.nodes import Scalar
from foldrun.workspace.plan import Document
from foldrun.workspace.source import Mistake, Source

_PLACES: tuple[Literal["knowledge", "memory"], ...] = ("knowledge", "memory")
_PROSE_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".rst")
_LONGEST_DESCRIPTION = 200


def documents_in_scope(root: Path, library: Path | None, agent_folder: Path | None) -> list[Document]:
    """The agent's own, the workspace's, then the library's; each sorted by path."""
    reach = [os.path.realpath(folder) for folder in (root, library) if folder]
    documents = []
    for scope in dict.fromkeys(filter(None, (agent_folder, root, library))):
        in_library = library is not None and library != root and scope.is_relative_to(library)
        if library and root.is_relative_to(library) and scope.is_relative_to(root):
            in_library = False
        shown = (
            Path("library", scope.relative_to(library))
            if library and in_library
            else Path("workspace", os.path.relpath(scope, root))
        )
        files = Disk(scope)
        for place in _PLACES:
            for path in sorted(walk(files, place)):
                if _is_within(scope / path, reach):
                    name, description = _summary(files, path)
                    documents.append(
                        Document(place, name, description, scope / path, (shown / path).as_posix())
                    )
    return documents


def memory_folder(root: Path, agent_folder: Path | None) -> Path | None:
    """Where `remember` writes: the agent's own memory/ if it has one in the workspace, else the root's."""
    scopes = (agent_folder, root) if agent_folder and agent_folder.is_relative_to(root) else (root,)
    return next((scope / "memory" for scope in scopes if (scope / "memory").is_dir()), None)


def first_line(text: str) -> str:
    """The first line with words in it, without the marks of a heading."""
    line = re.search(r"^[ \t#>*-]*+(?!<!--)(.*\w.*)", text[:5000], re.M)
    return _short(line[1]) if line else ""


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_DESCRIPTION else text[: _LONGEST_DESCRIPTION - 1] + "…"


def _is_within(file: Path, reach: list[str]) -> bool:
    """A link must not put the first line of a private file in a prompt."""
    real = os.path.realpath(file)
    for folder in reach:
        if real.startswith(folder + os.sep):
            parts = real.removeprefix(folder + os.sep).split(os.sep)
            if not any(part.startswith(".") and part not in (".claude", ".agents") for part in parts):
                return True
    return False


def _summary(files: Disk, path: str) -> tuple[str, str]:
    name = path.rpartition("/")[2]
    stem, suffix = os.path.splitext(name)
    if suffix.lower() not in _PROSE_SUFFIXES:
        return name, ""
    source, extent, fields = Source(path, ""), frontmatter.Extent(), {}
    try:
        source = Source(path, files.read(path))
        extent = frontmatter.locate(source)
        entries = frontmatter.entries(source, extent, str.islower)
        fields = {key.text.lower(): _short(node.text) for key, node in entries if isinstance(node, Scalar)}
    except Mistake:
        fields = frontmatter.labels(source)  # a document is never refused; it only has less to show
    title = fields.get("title") or fields.get("name") or stem
    return title, fields.get("description") or first_line(source.text[extent.body :])
