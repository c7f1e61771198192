"""Copies a run's outputs to the workspace's outputs/, and keeps any file there that a person has edited."""

import os
import shutil
from collections.abc import Container, Iterator
from itertools import count
from pathlib import Path

import msgspec

from foldrun.system import files
from foldrun.system.paths import DELIVERED_ASIDE, DELIVERY_LOCK, is_run_link


class Delivery(msgspec.Struct, frozen=True):
    copied: list[str]  # paths from the workspace root, such as outputs/digest.md
    notes: list[str]  # each backup that was made, and each file that was left behind


def deliver(source: Path, root: Path, replace: bool, only: Container[Path] | None) -> Delivery:
    delivery = Delivery([], [])
    entries = list(_entries(source)) if os.path.lexists(source) else []
    entries = [file for file in entries if only is None or file in only]
    if not entries:
        return delivery
    ledger_file = root / ".foldrun" / "delivered.json"
    with files.lock(root / DELIVERY_LOCK):
        folder = DELIVERED_ASIDE if is_run_link(root / "outputs") else "outputs"
        ledger = _read_ledger(ledger_file)
        for file in entries:
            name = ("outputs" / file.relative_to(source)).as_posix()
            target = folder / file.relative_to(source)
            try:
                obstacle = _obstacle(file, root, target)
                if not obstacle and not replace and (root / target).exists():
                    obstacle = "a replay replaces no file"
                if not obstacle:
                    _copy_out(file, root / target, name, ledger, delivery)
            except OSError as error:
                obstacle = error.strerror or str(error)
            if obstacle:
                delivery.notes.append(f"{name} was not copied: {obstacle}. It is at {file}")
        files.write_text(ledger_file, msgspec.json.encode(ledger).decode())
    return delivery


def _entries(path: Path) -> Iterator[Path]:
    if not files.is_real_folder(path):
        yield path
    else:
        for child in sorted(path.iterdir()):
            yield from _entries(child)


def _read_ledger(file: Path) -> dict[str, str]:
    """The digest of each file as foldrun last wrote it. A file with another digest was edited by a person."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def _obstacle(file: Path, root: Path, name: Path) -> str | None:
    if file.is_symlink():
        return "it is a symlink"
    if not file.is_file():
        return "it is not a regular file"
    for part in (*reversed(name.parents[:-1]), name):
        if (root / part).is_symlink():
            return f"the workspace's {part.as_posix()} is a symlink"
    if (root / name).exists() and not (root / name).is_file():
        return "the workspace has a folder of that name"
    return None


def _copy_out(file: Path, target: Path, name: str, ledger: dict[str, str], delivery: Delivery) -> None:
    digest = files.file_digest(file)
    key = ascii(name)  # escaped, since a file's name may be invalid Unicode, which JSON cannot hold
    present = files.file_digest(target) if target.exists() else None
    if present != digest:
        with files.replacing(target) as draft:
            shutil.copy(file, draft)
            if present not in (None, ledger.get(key)):
                backup = _free_backup_name(target)
                target.rename(backup)
                kept = Path(name).with_name(backup.name).as_posix()
                delivery.notes.append(f"{name} had been edited, so that version is kept as {kept}")
    ledger[key] = digest
    delivery.copied.append(name)


def _free_backup_name(file: Path) -> Path:
    names = (file.with_name(f"{file.stem}.backup-{number}{file.suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
