"""Finds key files and symlinks below a folder. A folder is listed again only if it has changed."""

import os
import time
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from foldrun.catalog.key_files import KEY_FOLDERS
from foldrun.system.credentials import may_be_key

PRIVATE = (".git", ".foldrun")
GENERATED = frozenset({*PRIVATE, "node_modules", "site-packages", "__pycache__"})
_SECOND = 10**9


class _Listing(NamedTuple):
    stamp: object  # the folder's identity and times
    sensitive: list[str]
    links: list[str]
    folders: list[os.DirEntry[str]]


def sensitive_paths(tops: list[str], skipped: set[str]) -> Iterator[Path]:
    """Each .git and .foldrun, and each file that may be a key file."""
    for top in tops:
        for listing in _walk(top, skipped, GENERATED):
            for path in listing.sensitive:
                # This is checked every time, since a link's target can appear without its folder changing.
                if os.path.basename(path) in PRIVATE or os.path.isfile(path):
                    yield Path(path)


def links_below(top: str, skipped_names: Collection[str]) -> Iterator[str]:
    return (link for listing in _walk(top, (), skipped_names) for link in listing.links)


def _walk(top: str, skipped: Collection[str], skipped_names: Collection[str]) -> Iterator[_Listing]:
    listings, folders = _listings_below(top), [top]
    for folder in folders:
        if folder in skipped and folder != top:
            continue
        try:
            stat = os.lstat(folder)
            # A command could hide a link in a folder that it made unreadable, so that is made readable.
            if not skipped_names and stat.st_mode & 0o500 != 0o500:
                os.chmod(folder, stat.st_mode | 0o500)
            stamp = (stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
            listing = listings.get(folder)
            if not listing or listing.stamp != stamp:
                may_cache = _is_safe_to_cache(stat.st_ctime_ns)
                listing = listings[folder] = _list(folder, stamp if may_cache else None)
        except OSError:
            continue
        folders += [entry.path for entry in listing.folders if entry.name not in skipped_names]
        yield listing


@lru_cache(256)
def _listings_below(top: str) -> dict[str, _Listing]:
    return {}


def _is_safe_to_cache(changed: int) -> bool:
    """Whether a folder's change time is old enough that its next change will get a different one.

    Only then can its listing be cached. Some disks count time in steps of two seconds.
    """
    return time.time_ns() - changed > (_SECOND // 20 if changed % _SECOND else 3 * _SECOND)


def _list(folder: str, stamp: object) -> _Listing:
    entries = list(os.scandir(folder))
    holds_keys = any(name in KEY_FOLDERS for name in folder.casefold().split(os.sep))
    return _Listing(
        stamp,
        [entry.path for entry in entries if holds_keys or entry.name in PRIVATE or may_be_key(entry.name)],
        [entry.path for entry in entries if entry.is_symlink()],
        [entry for entry in entries if entry.is_dir(follow_symlinks=False)],
    )
