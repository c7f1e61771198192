"""The values given to a flow's `inputs:`, typed and checked before anything is spent."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.workspace.names import fold, quoted, suggest
from foldrun.workspace.schemas import schema_errors
from foldrun.workspace.values import BOOLEANS


def bind_inputs(
    declared: Mapping[str, dict[str, Json]],
    given: Mapping[str, Json],
    *,
    typed: bool = False,
    root: Path = Path(),
) -> dict[str, Json]:
    """Every declared input's value. Unless `typed`, those given are text from a command line.

    A default file is sought from `root`, since a schedule or a webhook has no folder of its own.
    """
    supplied = _by_declared_name(declared, given)
    if missing := [name for name in declared if name not in supplied and "default" not in declared[name]]:
        about = "; ".join(_described(name, declared[name]) for name in missing)
        flags = " ".join(f"--input {name}=..." for name in missing)
        raise UserError(f"missing input{'s' * (len(missing) > 1)}: {about}", f"add {flags}")
    bound = {}
    for name, schema in declared.items():
        value = supplied.get(name, schema.get("default"))
        if schema.get("type") == "file" and (name in supplied or value):
            value = _file(name, value, Path() if name in supplied else root)
        elif name in supplied:
            value = _fitted(name, schema, [value] if typed else list(_readings(str(value), schema)))
        bound[name] = value
    return bound


def _described(name: str, schema: dict[str, Json]) -> str:
    return f"{name} ({schema['description']})" if schema.get("description") else name


def _by_declared_name(declared: Mapping[str, Json], given: Mapping[str, Json]) -> dict[str, Json]:
    by_fold = {fold(name): name for name in declared}
    supplied = {}
    for written, value in given.items():
        name = written if written in declared else by_fold.get(fold(written))
        if name is None:
            known = (
                f"its inputs are: {', '.join(declared)}"
                if declared
                else "it has none; --task takes free text"
            )
            raise UserError(f"this flow has no input {quoted(written)}", suggest(written, declared, known))
        if name in supplied:
            raise UserError(f"the input {name} is given twice", "give it once")
        supplied[name] = value
    return supplied


def _file(name: str, value: Json, folder: Path) -> str:
    written = value if isinstance(value, str) and "\0" not in value else ""
    path = os.path.abspath(folder / os.path.expanduser(written))
    if not os.path.isfile(path):
        raise UserError(f"input {name}: there is no file {quoted(str(value))}", "give the path of a file")
    return path


def _fitted(name: str, schema: dict[str, Json], readings: list[Json]) -> Json:
    for reading in readings:
        if not schema_errors(schema, reading):
            return reading
    errors = "; ".join(error.removeprefix("$: ") for error in schema_errors(schema, readings[0]))
    as_json = schema.get("type") in ("array", "object")
    hint = f"""write it as JSON: --input '{name}=["a", "b"]' or '{name}={{"a": 1}}'""" if as_json else ""
    raise UserError(f"input {name}: {errors}", hint)


def _readings(text: str, schema: dict[str, Json]) -> Iterator[Json]:
    """What the text could mean, likeliest first. Where a string will do, it stays as typed."""
    wanted = schema.get("type", "string")
    types = wanted if isinstance(wanted, list) else [wanted]
    if "string" in types:
        yield text
    word = text.strip()
    if "boolean" in types and word.lower() in BOOLEANS:
        yield BOOLEANS[word.lower()]
    if re.fullmatch(r"[-+]?[0-9]{1,100}", word):
        yield int(word)
    try:
        number = re.sub(r"^(-?)\.", r"\g<1>0.", word)
        value = json.loads(number, parse_constant=_refuse, parse_float=_finite)
        yield int(value) if "integer" in types and isinstance(value, float) and value.is_integer() else value
    except (ValueError, RecursionError):
        yield text


def _refuse(word: str) -> NoReturn:
    raise ValueError(word)


def _finite(word: str) -> float:
    return float(word) if math.isfinite(float(word)) else _refuse(word)
