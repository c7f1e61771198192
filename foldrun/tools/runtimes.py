"""Builds the virtual environments that hold script tools' Python packages, and caches them for the user."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.system import files
from foldrun.system.processes import run_process
from foldrun.system.step_environment import StepEnvironment
from foldrun.workspace.plan import ScriptTool

_READY = "foldrun-ready"  # written last; a folder without it is a build that was cut short
_INSTALLER_SETTINGS = ("UV_", "XDG_", "NETRC", "ALL_PROXY", "all_proxy", "SSL_CLIENT_CERT")
_PIP_SETTINGS = {  # uv does not read pip's variables, so these are renamed for it
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
}


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


async def runtime_for(tool: ScriptTool, step_env: StepEnvironment) -> Path:
    """A virtual environment with the tool's packages, built if this is its first use."""
    from filelock import AsyncFileLock
    from platformdirs import user_cache_path

    packages = sorted({_locate_package(package.strip(), tool, step_env) for package in tool.packages})
    # A local wheel keeps its name when it is rebuilt, so its modification time is part of the cache key.
    stamps = [os.stat(each).st_mtime_ns for each in packages if os.path.isabs(each) and os.path.isfile(each)]
    key = files.short_digest(repr((packages, stamps, sys.version, sys.base_prefix)), 20)
    folder = user_cache_path("foldrun") / "runtimes" / key
    try:
        if not _is_built(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            async with AsyncFileLock(folder.with_suffix(".lock"), run_in_executor=False):
                if not _is_built(folder):
                    await _build(folder, packages, tool, step_env)
    except OSError as error:
        raise UserError(f"cannot build the runtime of the tool {tool.name}: {error}") from error
    return folder


def _locate_package(package: str, tool: ScriptTool, step_env: StepEnvironment) -> str:
    if package.startswith("-"):
        raise UserError(
            f"the tool {tool.name} lists {package} under packages, which is an option and not a package",
            "name an index with UV_DEFAULT_INDEX or in your uv.toml",
        )
    if package.endswith((".whl", ".tar.gz", ".zip")):
        for base in (tool.folder, step_env.run_folder.root):
            if os.path.isfile(base / package):
                return str(base / package)
    return package


def _is_built(folder: Path) -> bool:
    return (folder / _READY).exists() and python_in(folder).exists()


async def _build(folder: Path, packages: list[str], tool: ScriptTool, step_env: StepEnvironment) -> None:
    from uv import find_uv_bin

    uv = [find_uv_bin(), "--quiet", "--color=never"]
    env = {
        **step_env.run_folder.environment,
        **{ours: os.environ[pips] for pips, ours in _PIP_SETTINGS.items() if pips in os.environ},
        **{name: value for name, value in os.environ.items() if name.startswith(_INSTALLER_SETTINGS)},
    }
    # Scripts run with bytecode writing off, so without this every call would compile the packages anew.
    install = ["pip", "install", "--compile-bytecode", "--python", str(python_in(folder)), "--", *packages]
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    for command in (["venv", "--no-project", "--python", sys.executable, str(folder)], install):
        # uv starts outside the workspace, so that it cannot read a uv.toml that an agent has written there.
        finished = await run_process([*uv, *command], folder.parent, env, step_env.secrets)
        if finished.code:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            raise UserError(
                f"cannot install the packages of the tool {tool.name}: {finished.stderr.strip()[-1500:]}",
                f"see runtime: in {tool.span.path}",
            )
    (folder / _READY).touch()
