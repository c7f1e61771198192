"""The key files that a repository's history holds, and a view of its objects without them."""

import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.credentials import is_key_file, may_be_key_path, secrets_in_key_text
from foldrun.system.git import ask_git, git_bytes, ls_files
from foldrun.system.secrets import MASK

NOT_SECRET = "foldrun.notSecret"  # in git's config: patterns of committed key files that commands may read


class KeyBlob(NamedTuple):
    """One version of a key file."""

    id: str
    path: str
    secrets: tuple[str, ...]
    is_binary: bool


@lru_cache(64)
def key_blobs(repository: Path, run: Path) -> list[KeyBlob]:
    """Every version of a key file in any ref, reflog or the index. `run` makes each run search anew."""
    if not shutil.which("git"):
        return []
    everything = ("--all", "--reflog", "--indexed-objects", "--missing=allow-any", "--ignore-missing")
    listed = os.fsdecode(git_bytes(repository, "rev-list", "--objects", *everything))
    named = (line.partition(" ") for line in listed.split("\n"))
    is_likely = cache(may_be_key_path)  # a path is listed once for each of its versions
    paths = {name: path for name, _, path in named if path and is_likely(path)}
    blobs = []
    for name, content in _contents(repository, paths):
        if content.strip() and is_key_file(Path(paths[name]), content):
            secrets = tuple(secrets_in_key_text(content.decode(errors="replace")))
            blobs.append(KeyBlob(name, paths[name], secrets, b"\0" in content))
    return blobs


def _contents(repository: Path, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    printed = git_bytes(repository, "cat-file", "--batch", lines=names) if names else b""
    at = 0
    while at < len(printed):
        # A header is followed by the content and a line break, unless it says that the object is missing.
        end = printed.index(b"\n", at)
        name, kind, *size = printed[at:end].decode().split()
        at = end + 1 + (int(size[0]) + 1 if size else 0)
        if kind == "blob":
            yield name, printed[end + 1 : at - 1]


def is_declared_harmless(path: str, patterns: list[str]) -> bool:
    return any(fnmatch(path, pattern) for pattern in patterns)


def harmless_patterns(repository: Path) -> list[str]:
    return ask_git(repository, "config", "--get-all", NOT_SECRET).splitlines()


@lru_cache(64)
def hidden_blobs(repository: Path, run: Path) -> list[KeyBlob]:
    """The versions of key files that a confined command may not read."""
    if not (blobs := key_blobs(repository, run)):
        return []
    # Git stores identical contents as one blob. A .env may be an unchanged copy of .env.example, so a blob
    # that an ordinary tracked file also has is not hidden.
    staged = (entry.partition("\t") for entry in ls_files(repository, "--stage"))
    contents = {blob.id for blob in blobs}
    public = {
        name
        for head, _, path in staged
        if (name := head.split()[1]) in contents and not is_key_file(Path(path), b"-----BEGIN PRIVATE KEY")
    }
    patterns = harmless_patterns(repository)
    return [b for b in blobs if b.id not in public and not is_declared_harmless(b.path, patterns)]


def refuse_readable_keys(repository: Path, run: Path, reader: str) -> None:
    """Raise if the history holds a secret. It is for sandboxes that cannot use `objects_without`."""
    if blob := next((b for b in hidden_blobs(repository, run) if b.secrets or b.is_binary), None):
        raise UserError(
            f"git's history holds the key file {blob.path}, which cannot be kept from {reader}",
            f"remove it from the history or, if its keys are revoked or made up, "
            f"run git config --add {NOT_SECRET} '{blob.path}'",
        )


def objects_without(repository: Path, blobs: list[KeyBlob], view: Path) -> dict[Path, Path]:
    """What to show in place of parts of objects/, so that each of `blobs` reads as a mask.

    `view` is kept between runs, so a pack is rewritten once.
    """
    objects, names = repository / "objects", {blob.id for blob in blobs}
    stand_ins = {objects / "pack": view / "pack", objects / "info": view / "info"}
    mask = zlib.compress(f"blob {len(MASK) + 1}\0{MASK}\n".encode())
    with files.lock(view / "lock"):
        files.write_text(view / "info/alternates", f"{objects}/info/masks\n")
        for name in names:
            # Git cannot commit unless an object with this id exists. It does not check the blob's hash then,
            # so the mask can be stored under the same id.
            if not (loose := view / "info/masks" / name[:2] / name[2:]).exists():
                with files.replacing(loose) as draft:
                    draft.write_bytes(mask)
            if (original := objects / name[:2] / name[2:]).exists():
                stand_ins[original] = loose
        _mirror_packs(repository, names, view / "pack")
    for folder in ("pack", "info"):
        (objects / folder).mkdir(exist_ok=True)
    return stand_ins


def _mirror_packs(repository: Path, hidden: set[str], mirror: Path) -> None:
    mirror.mkdir(exist_ok=True)
    version = files.short_digest(" ".join(sorted(hidden)), 12)
    indexes = {f"{index.stem}-{version}": index for index in repository.glob("objects/pack/*.idx")}
    for stem, index in indexes.items():
        if not (mirror / f"{stem}.idx").exists():
            listed = git_bytes(repository, "show-index", stdin=index.read_bytes()).decode().splitlines()
            # In the pack's own order, which keeps related objects together.
            packed = [name for _, name in sorted((int(row[0]), row[1]) for row in map(str.split, listed))]
            with TemporaryDirectory(dir=mirror.parent) as scratch:
                if not hidden.isdisjoint(packed):
                    kept = [name for name in packed if name not in hidden]
                    git_bytes(repository, "pack-objects", "-q", "--window=0", Path(scratch, "p"), lines=kept)
                    index = next(Path(scratch).glob("*.idx"))
                for suffix in (".pack", ".idx"):
                    files.link_or_copy(index.with_suffix(suffix), mirror / f"{stem}{suffix}")
    for file in mirror.iterdir():
        if file.stem not in indexes:
            file.unlink()
