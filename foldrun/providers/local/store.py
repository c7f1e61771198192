"""Turns a model's name into a GGUF file on this machine, downloading it from Hugging Face at most once.

The hub's client is slow to import, and a model that is already here does not need it.
"""

import hashlib
import io
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from errno import EACCES, EDQUOT, ENOSPC, EROFS
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from foldrun.diagnostics import UserError
from foldrun.providers.local import DEFAULT_MODEL, OnDownload

FORMS = "a local model is the path of a .gguf file, org/repo/file.gguf, org/repo:Q4_K_M or org/repo"
REFERENCE = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?"
)
PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


class HubModel(NamedTuple):
    repo: str
    file: str | None = None
    quant: str | None = None

    @property
    def folder_name(self) -> str:
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]
        return f"{self.repo.replace('/', '--')}-{digest}"


def model_file(model: str, on_download: OnDownload) -> Path:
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


def _fetch_once(source: HubModel, folder: Path, on_download: OnDownload) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if fetched_meanwhile := _cached(folder):
            return fetched_meanwhile
        # Files are downloaded into a .partial folder, so that `folder` is never seen half full. Files that
        # were finished there are kept after an interruption.
        work = Path(f"{folder}.partial")
        ready = work / "ready"
        shutil.rmtree(ready, ignore_errors=True)
        ready.mkdir(parents=True)
        files = sorted(_fetch(source, work / "downloads", on_download))
        for file in files:
            file.rename(ready / file.name)
        shutil.rmtree(folder, ignore_errors=True)
        ready.rename(folder)
        shutil.rmtree(work)
        return folder / files[0].name


def _fetch(source: HubModel, folder: Path, on_download: OnDownload) -> list[Path]:
    """The model as GGUF files inside `folder`: one, or the parts of a split model."""
    from huggingface_hub import hf_hub_download, list_repo_files

    # The default model is public, so no token is sent: an expired Hugging Face login could block the
    # download.
    token = False if source.repo == DEFAULT_MODEL else None

    def download(name: str, *, shown: bool = True) -> Path:
        label = source.repo if name == "model.safetensors" else name
        bar = _progress_bar(lambda done, total: on_download(label, done, total) if shown else None)
        with _hub_errors_explained(source):
            return Path(hf_hub_download(source.repo, name, local_dir=folder, token=token, tqdm_class=bar))

    with _hub_errors_explained(source):
        names = list_repo_files(source.repo, token=token)
    weights = sorted(filter(WEIGHTS.fullmatch, names))
    if source.file or source.quant or not weights:
        return [download(name) for name in choose_gguf(source, names)]

    from foldrun.providers.local import convert

    for name in convert.DESCRIPTION_FILES:
        if name in names:
            download(name, shown=False)
    # This raises for a model that cannot be converted, before its large weights are downloaded.
    description = convert.describe(source.repo, folder)
    converted = folder / "model-Q8_0.gguf"
    convert.write_gguf(description, [download(name) for name in weights], converted)
    return [converted]


def choose_gguf(source: HubModel, names: Sequence[str]) -> list[str]:
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        # An mmproj file is a vision add-on that is named like the model beside it.
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(PART.sub("", name), []).append(name)
    if not models:
        raise UserError(f"{source.repo} holds no GGUF file", FORMS)
    if source.file:
        matches = [name for name in models if name == PART.sub("", source.file)]
    elif source.quant:
        ending = re.compile(rf"(^|[-_./]){re.escape(source.quant)}\.gguf$", re.IGNORECASE)
        matches = [name for name in models if ending.search(name)]
    else:
        matches = list(models)
    if len(matches) == 1:
        return models[matches[0]]
    problem = "several GGUF files" if matches else f"no GGUF file for {source.file or source.quant}"
    raise UserError(
        f"{source.repo} has {problem}",
        f"write {source.repo}/FILE with one of: {', '.join(matches or models)}",
    )


@contextmanager
def _hub_errors_explained(source: HubModel) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise UserError(
            f"{source.repo} is open only to those who have accepted its terms",
            "accept them on its Hugging Face page, then set HF_TOKEN",
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"Hugging Face has no model named {source.repo}",
            "check the name, or set HF_TOKEN if it is private; start a path on this machine with ./",
        ) from error
    except Exception as error:
        # The Hugging Face client passes on the exceptions of three libraries that it uses.
        if isinstance(error, OSError) and error.errno in (EACCES, EDQUOT, ENOSPC, EROFS):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"could not download {source.repo}: {cause}",
            "check the connection and try again, or name a .gguf file on this machine under `models:`",
        ) from error


def _progress_bar(report: Callable[[int, int], None]) -> type[Any]:
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_args: Any, **_options: Any) -> None:
            report(int(self.n), int(self.total or 0))

    return Bar
