"""The sandbox on macOS: a Seatbelt profile, in which the last rule that matches holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from foldrun.system.paths import Access, real
from foldrun.system.sandbox.rules import SYSTEM, Confinement, SandboxRules, toolchains

HOW_TO_GET = "run foldrun outside any other sandbox, since sandbox-exec cannot be nested"
_PROGRAM = "/usr/bin/sandbox-exec"
_MACOS_SYSTEM = ("/System", "/Library", "/Applications", "/private/var/db", "/private/var/select", "/dev")
_BASE = """(version 1)
(deny default)
(allow process-exec process-fork sysctl-read file-read-metadata ipc-posix-sem)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read* (literal "/"))
(allow file-write-data (literal "/dev/null") (subpath "/dev/fd"))"""
_NETWORK = """(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup (global-name "com.apple.trustd.agent") (global-name "com.apple.networkd")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))"""
_VERDICTS = {
    Access.NONE: ("deny file-read* file-write*",),
    Access.READ: ("allow file-read*", "deny file-write*"),
    Access.WRITE: ("allow file-read* file-write*",),
}


def probe() -> list[str]:
    return [_PROGRAM, "-p", f"{_BASE}\n(allow file-read*)", "/bin/sh", "-c", ":"]


def read_only(folder: Path, but: Sequence[Path]) -> list[str]:
    """The words to put before a program so that it cannot write in `folder`. It is otherwise unconfined."""
    lines, parameters = ["(version 1)", "(allow default)"], []
    for number, path in enumerate((folder, *but)):
        parameters.append(f"-DP{number}={path}")
        lines.append(f'({"allow" if number else "deny"} file-write* (subpath (param "P{number}")))')
    return [_PROGRAM, "-p", "\n".join(lines), *parameters, "--"]


@contextmanager
def confine(rules: SandboxRules, cwd: Path, env: dict[str, str], network: bool) -> Iterator[Confinement]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        temp = real(Path(name))
        env = env | rules.git_variables() | {"HOME": str(temp), "TMPDIR": str(temp)}
        yield Confinement(_command(rules, env, network, temp), env, [])


def _command(rules: SandboxRules, env: Mapping[str, str], network: bool, temp: Path) -> list[str]:
    """Paths are passed as parameters, so no file name can change the profile."""
    programs = map(real, (*SYSTEM, *map(Path, _MACOS_SYSTEM), *toolchains(env["PATH"])))
    paths = {path: Access.READ for path in programs if not rules.access(path)}
    paths |= {**rules.paths, temp: Access.WRITE}
    lines, parameters = [_BASE, _NETWORK if network else ""], []
    for number, path in enumerate(sorted(paths, key=lambda path: len(path.parts))):
        parameters.append(f"-DP{number}={path}")
        lines += [f'({verdict} (subpath (param "P{number}")))' for verdict in _VERDICTS[paths[path]]]
    # Rules go by path, so a protected path's parents may not be renamed: that would leave it unprotected.
    pinned = {above for guarded in rules.guarded() for above in guarded.parents}
    for number, path in enumerate(sorted(pinned)):
        parameters.append(f"-DA{number}={path}")
        lines.append(f'(deny file-write-unlink (literal (param "A{number}")))')
    return [_PROGRAM, "-p", "\n".join(lines), *parameters, "--"]
