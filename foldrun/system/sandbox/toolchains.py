"""The folders that programs need: the system's, and those of the toolchains on PATH."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from foldrun.system.paths import real

SYSTEM = tuple(
    Path("/", name)
    for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "etc", "opt", "nix", "snap")
)
# Named one by one, because the folder above a bin/ may hold credentials, as ~/.cargo does.
_BESIDE_BIN = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    *("versions", "version", "installs", "plugins", "conf", "ssl", "registry"),
)
_OF_GO = ("src", "pkg", "go.env", "VERSION")


def homes() -> set[Path]:
    import pwd

    found = {Path.home(), *(Path(user.pw_dir) for user in pwd.getpwall() if user.pw_uid == os.getuid())}
    return {real(home) for home in found if home.is_dir()} - {Path("/"), *SYSTEM, Path("/usr/sbin")}


def own_python() -> list[Path]:
    return [Path(sys.prefix), Path(sys.base_prefix)]


@cache
def toolchains(search_path: str) -> list[Path]:
    """Never a folder that holds a home, the host's temp files or its sockets."""
    private = (*homes(), Path("/tmp"), Path("/run"), Path("/var/run"))
    found: set[Path] = set()
    for folder in map(Path, search_path.split(os.pathsep)):
        if folder.is_absolute() and os.access(folder, os.R_OK) and folder.is_dir():
            if not any(real(folder).is_relative_to(system) for system in SYSTEM):
                found.update(*map(_with_libraries, {folder, *_linked_from(folder)}))
            found.add(folder)
    if any(path.parent.name == ".cargo" for path in found):
        found.update(Path.home() / ".rustup" / name for name in ("toolchains", "settings.toml"))
    return sorted(
        path
        for path in found
        if os.path.exists(path) and not any(kept.is_relative_to(real(path)) for kept in private)
    )


def _linked_from(folder: Path) -> Iterator[Path]:
    """Installers such as pipx and uv fill a bin/ with links to programs that live elsewhere."""
    for entry in os.scandir(folder):
        if entry.is_symlink():
            for program in (Path(os.path.normpath(folder / os.readlink(entry))), real(Path(entry))):
                yield program.parent if program.parent.name == "bin" else program


def _with_libraries(folder: Path) -> list[Path]:
    prefix = folder.parent
    if folder.name not in ("bin", "sbin", "shims") or real(prefix) in homes():
        return [folder]
    if prefix.name == ".local":  # its share/ holds every application's data
        return [folder, prefix / "lib"]
    names = (*_BESIDE_BIN, *(_OF_GO if (prefix / "go.env").exists() else ()))
    return [folder, *(prefix / name for name in names)]
