"""The sandbox on Linux: an empty file system, with only what a process may reach mounted into it."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from foldrun.system.paths import SHOWN_IN_WORKSPACE, Access, real
from foldrun.system.sandbox.reach import Reach
from foldrun.system.sandbox.toolchains import SYSTEM, homes, toolchains

HOW_TO_GET = (
    "install bubblewrap, as with apt install bubblewrap, and allow it user namespaces, "
    "which containers and AppArmor may forbid"
)
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent")
_DEVICES = ("--proc", "/proc", "--dev", "/dev")
# Root needs no capability to read or write what root owns.
_HOST_SECRETS = ("shadow", "shadow-", "gshadow", "gshadow-", "environment", "ssh", "ssl/private")
_CERTIFICATES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)


def _program() -> str:
    return shutil.which("bwrap") or "bwrap"


def probe() -> list[str]:
    return [_program(), *_ISOLATION, "--ro-bind", "/", "/", *_DEVICES, "/bin/sh", "-c", ":"]


def command(reach: Reach, cwd: Path, env: Mapping[str, str], network: bool, aliases: list[str]) -> list[str]:
    """All that goes before the program. `aliases` are the names to be shown in the workdir."""
    mounts: dict[Path, list[str]] = {path: ["--tmpfs"] for path in (Path("/tmp"), *homes())}
    for path in _programs(reach, env, network):
        is_link = path in SYSTEM and path.is_symlink()
        mounts[path] = ["--symlink", os.readlink(path)] if is_link else ["--ro-bind", str(real(path))]
    for path in (Path("/etc", name) for name in _HOST_SECRETS):
        if os.path.exists(path) and real(path) == path:
            mounts[path] = _mount(path, Access.NONE)
    sealed = [Path("/")]
    for path, access in _rules(reach):
        mounts[path] = _mount(path, access)
        if mounts[path] == ["--tmpfs"]:
            sealed.append(path)
    if "outputs" in aliases:
        mounts[cwd / "outputs"] = ["--bind", str(reach.policy.aliases["outputs"])]
    if "inputs" in aliases:
        mounts[cwd / "inputs"] = ["--ro-bind", str(reach.policy.aliases["inputs"])]
    if "workspace" in aliases:
        mounts[cwd / "workspace"] = ["--tmpfs"]
        sealed.append(cwd / "workspace")
        for name in SHOWN_IN_WORKSPACE:
            mounts[cwd / "workspace" / name] = ["--symlink", str(reach.policy.root / name)]
    argv = [_program(), *_ISOLATION, *(["--share-net"] if network else []), *_DEVICES]
    argv += ["--ro-bind", "/proc/sys", "/proc/sys"]
    for path in sorted(mounts, key=lambda path: len(path.parts)):
        argv += [*mounts[path], str(path)]
    for path in sealed:
        argv += ["--remount-ro", str(path)]
    return [*argv, "--chdir", str(cwd), "--"]


def _mount(path: Path, access: Access) -> list[str]:
    if access is Access.NONE:
        return ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull]
    return ["--bind" if access is Access.WRITE else "--ro-bind", str(path)]


def _rules(reach: Reach) -> Iterator[tuple[Path, Access]]:
    for path in reach.guarded():
        # A mount cannot be renamed. Otherwise `mv .git old` would make room for new hooks.
        for above in path.parents if reach.rules[path] is Access.READ and path.exists() else ():
            if above in reach.rules:
                break
            yield above, Access.WRITE
    for path, access in reach.rules.items():
        if os.path.exists(path) and not path.is_symlink():
            yield path, access


def _programs(reach: Reach, env: Mapping[str, str], network: bool) -> list[Path]:
    wanted = [*toolchains(env["PATH"]), *reach.programs]
    if network:
        wanted += [Path("/etc/resolv.conf"), *(Path(env[name]) for name in _CERTIFICATES if name in env)]
    shown, private = {path for path in SYSTEM if path.exists()}, homes()
    for path in sorted({*wanted, *map(real, wanted)}):
        around = next((at for at in (path, *path.parents) if at in shown or at in private), None)
        if around not in shown and path.is_absolute() and os.path.exists(path) and not reach.access(path):
            shown.add(path)
    return list(shown)
