"""Downloads a model from the Hugging Face hub."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from errno import EACCES, EDQUOT, ENOSPC, EROFS
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, list_repo_files
from tqdm import tqdm  # type: ignore[import-untyped]

from foldrun.diagnostics import UserError
from foldrun.providers.local import DEFAULT_MODEL
from foldrun.providers.local.store import FORMS, HubModel

PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def fetch(source: HubModel, folder: Path, on_download: Callable[[str, int, int], None]) -> list[Path]:
    """The model as GGUF files inside `folder`: one, or the parts of a split model."""
    # The default model is public, and a stale login must not stand in its way.
    token = False if source.repo == DEFAULT_MODEL else None

    def download(name: str, *, shown: bool = True) -> Path:
        label = source.repo if name == "model.safetensors" else name
        bar = _progress_bar(lambda done, total: on_download(label, done, total) if shown else None)
        with _explained(source):
            return Path(hf_hub_download(source.repo, name, local_dir=folder, token=token, tqdm_class=bar))

    with _explained(source):
        names = list_repo_files(source.repo, token=token)
    weights = sorted(filter(WEIGHTS.fullmatch, names))
    if source.file or source.quant or not weights:
        return [download(name) for name in choose_gguf(source, names)]

    from foldrun.providers.local import convert

    for name in convert.DESCRIPTION_FILES:
        if name in names:
            download(name, shown=False)
    description = convert.describe(source.repo, folder)  # refuses before the weights are downloaded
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
def _explained(source: HubModel) -> Iterator[None]:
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
    except Exception as error:  # the hub's client lets through the errors of three libraries under it
        if isinstance(error, OSError) and error.errno in (EACCES, EDQUOT, ENOSPC, EROFS):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"could not download {source.repo}: {cause}",
            "check the connection and try again, or name a .gguf file on this machine under `models:`",
        ) from error


def _progress_bar(report: Callable[[int, int], None]) -> type[Any]:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_args: Any, **_options: Any) -> None:
            report(int(self.n), int(self.total or 0))

    return Bar
