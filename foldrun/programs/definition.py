"""`@program`, and finding one in a file."""

import inspect
import sys
import typing
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.programs.errors import own_traceback
from foldrun.programs.shapes import as_json, as_object, schema_of

if TYPE_CHECKING:
    from foldrun.programs.context import Context

P = ParamSpec("P")
R = TypeVar("R")
_FILE_TYPES = (Path, Path | None)
# Programs that were handed to `foldrun.run` as objects, so that their file is not executed again.
handed_over: "dict[str, Program[..., Any]]" = {}


class Program(Generic[P, R]):
    def __init__(self, function: "Callable[Concatenate[Context, P], Awaitable[R]]") -> None:
        if not inspect.iscoroutinefunction(function) or not inspect.signature(function).parameters:
            hint = "write async def name(ctx: Context, ...)"
            raise UserError(f"{function.__name__} cannot be a program", hint)
        self._function: Callable[..., Awaitable[R]] = function
        self.name, self.description = function.__name__, inspect.getdoc(function) or ""
        self.file, self.module = Path(inspect.getfile(function)).resolve(), function.__globals__

    def __call__(self, ctx: "Context", *args: P.args, **kwargs: P.kwargs) -> Awaitable[R]:
        """One program may call another, as part of the same run."""
        return self._function(ctx, *args, **kwargs)

    @property
    def target(self) -> str:
        return f"{self.file}:{self.name}"

    def inputs(self) -> dict[str, dict[str, Json]]:
        """A JSON Schema for each argument, as a flow's `inputs:` would give it. A Path is a file input."""
        found = {}
        for name, (shape, default) in self._parameters().items():
            found[name] = {"type": "file"} if shape in _FILE_TYPES else schema_of(shape)
            if default is not inspect.Parameter.empty:
                found[name]["default"] = str(default) if isinstance(default, Path) else as_json(default)
        return found

    def arguments(self, inputs: dict[str, Json], files: Path) -> dict[str, Any]:
        arguments = {}
        for name, (shape, _) in self._parameters().items():
            if name not in inputs:
                continue  # the argument was added, with a default, after the run began
            if shape in _FILE_TYPES:
                arguments[name] = files / name if inputs[name] else inputs[name]
                continue
            try:
                arguments[name] = as_object(inputs[name], shape)
            except ValueError as error:
                raise UserError(f"the input {name} is not valid: {error}") from None
        return arguments

    def _parameters(self) -> dict[str, tuple[Any, Any]]:
        _, *parameters = inspect.signature(self._function).parameters.values()
        try:
            hints = typing.get_type_hints(self._function, include_extras=True)
        except NameError as error:
            raise UserError(f"cannot read the types of {self.name}'s arguments: {error}") from None
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise UserError(
                f"each argument of {self.name} needs a name of its own", "remove *args and **kwargs"
            )
        return {p.name: (hints.get(p.name, Any), p.default) for p in parameters}


def program(function: "Callable[Concatenate[Context, P], Awaitable[R]]") -> Program[P, R]:
    """Make an async function runnable by `foldrun run FILE.py`. Its arguments after `ctx` are its inputs."""
    return Program(function)


def load(target: str) -> Program[..., Any]:
    """`target` is FILE.py, or FILE.py:NAME where the file has several programs."""
    if target in handed_over:
        return handed_over[target]
    path, _, name = (target, "", "") if target.endswith(".py") else target.rpartition(":")
    file = Path(path).resolve()
    if not file.is_file():
        raise UserError(f"there is no program at {file}")
    values = vars(_execute(file)).values()
    found = {each.name: each for each in values if isinstance(each, Program) and each.file == file}
    if name in found or (not name and len(found) == 1):
        return found[name or next(iter(found))]
    if not found:
        raise UserError(f"{file.name} has no program", "put @program above an async def")
    raise UserError(
        f"name one of the programs in {file.name}", " or ".join(f"{path}:{each}" for each in found)
    )


def _execute(file: Path) -> ModuleType:
    """Compiles the file's text, because cached bytecode can miss an edit made within the same second."""
    module = ModuleType(f"foldrun_program_{file.stem}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # where dataclasses look their annotations up
    if str(file.parent) not in sys.path:
        # Appended last, so that a file beside the program cannot shadow a module that foldrun imports.
        sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"{file.name} cannot be loaded: {own_traceback(error)}") from None
    return module
