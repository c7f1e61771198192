"""Turns a model's name into a GGUF file on this machine, fetching it at most once."""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from foldrun.diagnostics import UserError

FORMS = "a local model is the path of a .gguf file, org/repo/file.gguf, org/repo:Q4_K_M or org/repo"
REFERENCE = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?"
)


class HubModel(NamedTuple):
    repo: str
    file: str | None = None
    quant: str | None = None

    @property
    def folder_name(self) -> str:
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]
        return f"{self.repo.replace('/', '--')}-{digest}"


def model_file(model: str, on_download: Callable[[str, int, int], None]) -> Path:
    source = locate(model)
    if isinstance(source, Path):
        return source
    folder = user_cache_path("foldrun", appauthor=False) / "models" / source.folder_name
    try:
        return _cached(folder) or _fetch_once(source, folder, on_download)
    except OSError as error:
        raise UserError(
            f"cannot store {model} in {folder.parent}: {error.strerror or error}",
            "make room there, or set XDG_CACHE_HOME to a folder that you can write to",
        ) from error


def locate(model: str) -> Path | HubModel:
    path = Path(model).expanduser()
    if path.is_file():
        return path
    found = REFERENCE.fullmatch(model)
    if found and not found["repo"].endswith(".gguf"):
        return HubModel(found["repo"], found["file"], found["quant"])
    if path.suffix == ".gguf":
        raise UserError(f"there is no model file at {path.absolute()}", FORMS)
    raise UserError(f"{model!r} does not name a local model", FORMS)


def _cached(folder: Path) -> Path | None:
    # llama.cpp is given the first part of a split model and finds the rest.
    return min(folder.glob("*.gguf"), default=None)


def _fetch_once(source: HubModel, folder: Path, on_download: Callable[[str, int, int], None]) -> Path:
    from foldrun.providers.local.hub import fetch

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if fetched_meanwhile := _cached(folder):
            return fetched_meanwhile
        # The folder appears whole or not at all. Finished downloads outlast an interruption.
        work = Path(f"{folder}.partial")
        ready = work / "ready"
        shutil.rmtree(ready, ignore_errors=True)
        ready.mkdir(parents=True)
        files = sorted(fetch(source, work / "downloads", on_download))
        for file in files:
            file.rename(ready / file.name)
        shutil.rmtree(folder, ignore_errors=True)
        ready.rename(folder)
        shutil.rmtree(work)
        return folder / files[0].name
