"""The sandbox on Linux: an empty file system, with only what a process may use mounted into it."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from foldrun.system.files import is_placeholder, is_real_folder
from foldrun.system.paths import DEFINITIONS, SHOWN_IN_WORKSPACE, WORKDIR_ALIASES, Access, real
from foldrun.system.processes import CERTIFICATE_VARIABLES
from foldrun.system.sandbox.rules import SYSTEM, Confinement, SandboxRules, homes, toolchains

if sys.platform != "win32":
    import fcntl


HOW_TO_GET = (
    "install bubblewrap, as with apt install bubblewrap, and allow it user namespaces. "
    "On Ubuntu 24.04, AppArmor forbids them: load the profile bwrap-userns-restrict from the package "
    "apparmor-profiles, or run sysctl kernel.apparmor_restrict_unprivileged_userns=0. "
    "In Docker, add --security-opt for each of seccomp=unconfined, apparmor=unconfined and "
    "systempaths=unconfined"
)
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent")
_DEVICES = ("--proc", "/proc", "--dev", "/dev")
# These entries of /etc are hidden, since root can read them even with no capabilities.
_HOST_SECRETS = ("shadow", "shadow-", "gshadow", "gshadow-", "environment", "ssh", "ssl/private")
_PROTECTED_FOLDERS = {*DEFINITIONS, "outputs", "hooks"} - {"AGENTS.md"}


def _program() -> str:
    """The absolute path of bwrap, so that the probe, which runs without PATH, tests the one that is used."""
    return os.path.abspath(
        shutil.which("bwrap") or shutil.which("bwrap", path=os.defpath) or "/usr/bin/bwrap"
    )


def probe() -> list[str]:
    return [_program(), *_ISOLATION, "--ro-bind", "/", "/", *_DEVICES, "/bin/sh", "-c", ":"]


def read_only(folder: Path, but: Sequence[Path], cwd: Path) -> list[str]:
    """The words to put before a program so that it cannot write in `folder`. It is otherwise unconfined."""
    argv = [_program(), "--dev-bind", "/", "/", "--ro-bind", str(folder), str(folder)]
    for path in map(str, but):
        argv += ["--bind", path, path]
    return [*argv, "--chdir", str(cwd), "--"]


@contextmanager
def confine(rules: SandboxRules, cwd: Path, env: dict[str, str], network: bool) -> Iterator[Confinement]:
    aliases, notes = _free_aliases(rules), list[str]()
    guarded = [path for path in rules.guarded() if path.name in _PROTECTED_FOLDERS and path.parent.is_dir()]
    with ExitStack() as stack:
        for folder in {*guarded, *(cwd / name for name in aliases)}:
            if not os.path.lexists(folder) or is_placeholder(folder):
                stack.enter_context(_placeholder(folder))
        stack.enter_context(undo_writes(rules.guarded(), rules.policy.run / "refused", notes))
        env = env | rules.git_variables(aliases) | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), "/tmp")
        yield Confinement(_command(rules, cwd, env, network, aliases), env, notes)


def _free_aliases(rules: SandboxRules) -> list[str]:
    """Those of outputs/, inputs/ and workspace/ that can be mounted without covering the workdir's own."""
    workdir, free = rules.policy.workdir, []
    if not workdir or rules.access(workdir) < Access.WRITE:
        return []
    for name in WORKDIR_ALIASES:
        if name == "inputs" and not rules.policy.aliases[name].exists():
            continue
        path = workdir / name
        is_delivered = path == rules.policy.root / "outputs" and is_real_folder(path)
        is_unused = not os.path.lexists(path) or is_placeholder(path)
        if is_unused or (is_delivered and not rules.tracked([path])):
            free.append(name)
    return free


def _command(
    rules: SandboxRules, cwd: Path, env: Mapping[str, str], network: bool, aliases: list[str]
) -> list[str]:
    mounts: dict[Path, list[str]] = {path: ["--tmpfs"] for path in (Path("/tmp"), *homes())}
    for path in _programs(rules, env, network):
        is_link = path in SYSTEM and path.is_symlink()
        mounts[path] = ["--symlink", os.readlink(path)] if is_link else ["--ro-bind", str(real(path))]
    for path in (Path("/etc", name) for name in _HOST_SECRETS):
        if os.path.exists(path) and real(path) == path:
            mounts[path] = _mount(path, Access.NONE)
    sealed = [Path("/")]  # these become read-only once all that is below them is mounted
    for path, access in _mounted_paths(rules):
        mounts[path] = _mount(path, access)
        if mounts[path] == ["--tmpfs"]:
            sealed.append(path)
    mounts |= {path: ["--ro-bind", str(stand_in)] for path, stand_in in rules.stand_ins.items()}
    if "outputs" in aliases:
        mounts[cwd / "outputs"] = ["--bind", str(rules.policy.aliases["outputs"])]
    if "inputs" in aliases:
        mounts[cwd / "inputs"] = ["--ro-bind", str(rules.policy.aliases["inputs"])]
    if "workspace" in aliases:
        mounts[cwd / "workspace"] = ["--tmpfs"]
        sealed.append(cwd / "workspace")
        for name in SHOWN_IN_WORKSPACE:
            mounts[cwd / "workspace" / name] = ["--symlink", str(rules.policy.root / name)]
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


def _mounted_paths(rules: SandboxRules) -> Iterator[tuple[Path, Access]]:
    for path in rules.guarded():
        if rules.paths[path] is not Access.READ or not path.exists():
            continue
        # Each parent is mounted too, because a mount point cannot be renamed. Otherwise `mv .git old` would
        # let a command make a new .git with its own hooks.
        for above in path.parents:
            if above in rules.paths:
                break
            yield above, Access.WRITE
    for path, access in rules.paths.items():
        if os.path.exists(path) and not path.is_symlink():
            yield path, access


def _programs(rules: SandboxRules, env: Mapping[str, str], network: bool) -> list[Path]:
    """The system's folders, and whatever else programs need that those folders and the rules leave out."""
    wanted = [*toolchains(env["PATH"]), *rules.programs]
    if network:
        wanted += [
            Path("/etc/resolv.conf"),
            *(Path(env[name]) for name in CERTIFICATE_VARIABLES if name in env),
        ]
    shown, private = {path for path in SYSTEM if path.exists()}, homes()
    for path in sorted({*wanted, *map(real, wanted)}):
        around = next((at for at in (path, *path.parents) if at in shown or at in private), None)
        if around not in shown and path.is_absolute() and os.path.exists(path) and not rules.access(path):
            shown.add(path)
    return list(shown)


def _hold(folder: Path) -> int:
    """Make the folder and lock it. Another run may remove it before the lock is held, so this may repeat."""
    while True:
        with suppress(FileExistsError):
            folder.mkdir(0o777 | stat.S_ISVTX)
        try:
            handle = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            if folder.is_symlink():
                raise
            continue
        fcntl.flock(handle, fcntl.LOCK_SH)
        if os.fstat(handle).st_nlink:
            return handle
        os.close(handle)


@contextmanager
def _placeholder(folder: Path) -> Iterator[None]:
    """Make an empty folder to mount on. Its last user, in any run, removes it."""
    handle = _hold(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder.rmdir()
        os.close(handle)


@contextmanager
def undo_writes(paths: Sequence[Path], aside: Path, notes: list[str]) -> Iterator[None]:
    """A missing path or a symlink cannot be mounted on, so whatever is put there is moved to `aside`."""
    before = {path: _link_text(path) for path in paths if path.is_symlink() or not path.exists()}
    try:
        yield
    finally:
        for path, text in before.items():
            # If a parent has become a link, the link is moved and not the file that it leads to.
            made = next((at for at in reversed(path.parents) if at.is_symlink()), path)
            is_changed = os.path.lexists(made) and (text is None or _link_text(made) != text)
            if is_changed and real(made.parent) == made.parent and not is_placeholder(made):
                aside.mkdir(parents=True, exist_ok=True)
                kept = shutil.move(made, aside / f"{os.urandom(4).hex()}-{made.name}")
                notes.append(f"{made} is read-only, so what was put there was moved to {kept}")
            if text and not os.path.lexists(path):
                path.symlink_to(text)


def _link_text(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None
