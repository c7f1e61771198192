"""The coding CLIs that an agent can run on: one module for each, found by looking."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from foldrun.runners.base import Runner


@cache
def all_runners() -> tuple[Runner, ...]:
    modules = (import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__))
    return tuple(module.RUNNER for module in modules if hasattr(module, "RUNNER"))


def runner_named(name: str) -> Runner | None:
    name = name.strip().lower()
    return next((runner for runner in all_runners() if name in (runner.name, *runner.aliases)), None)
