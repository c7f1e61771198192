"""Makes one tool call. Whatever goes wrong in it becomes a result that the model can act on."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.messages import FileUse, Json
from foldrun.system import files
from foldrun.system.paths import RESULTS
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import REST_OF, CutOff, Output, Tool, whole_characters
from foldrun.tools.content import page, with_fitted_attachments
from foldrun.workspace.schemas import schema_errors

RESULT_LIMIT = 50_000  # characters


async def call_tool(
    tool: Tool,
    arguments: str,
    step_env: StepEnvironment,
    *,
    versions_read: Mapping[str, str] | None = None,
    idempotency_key: str = "",
) -> Output:
    """`versions_read` has the version of each file as the step last saw it."""
    try:
        given = _parse(arguments)
        if REST_OF in given:
            return Output(_rest(given, step_env))
        given = _checked(given, tool)
        if file := file_of(tool, arguments):
            output = await _on_file(tool, given, file, step_env, versions_read or {})
        elif idempotency_key and tool.send:
            output = await tool.send(given, idempotency_key)
        else:
            output = await tool.run(given)
    except (UserError, OSError) as error:
        output = _as_output(error, tool)
    if output.attachments:
        output = await asyncio.to_thread(with_fitted_attachments, output, tool)
    # JSON can carry half of a surrogate pair, which neither the journal nor a provider takes.
    output = replace(output, text=step_env.secrets.mask(output.text.encode(errors="replace").decode()))
    return _cut(output, step_env) if len(output.text) > RESULT_LIMIT else output


def file_of(tool: Tool, arguments: str) -> Path | None:
    """The file that a file tool's call names, unless the call will be refused."""
    try:
        return tool.file(_checked(_parse(arguments), tool)) if tool.file else None
    except (UserError, OSError):
        return None


def version_written(tool: Tool, arguments: str) -> str | None:
    """The version that the file will have after the call, where its arguments alone decide that."""
    return files.content_version(tool.content(_parse(arguments))) if tool.content else None


async def _on_file(
    tool: Tool,
    given: dict[str, Json],
    file: Path,
    step_env: StepEnvironment,
    versions_read: Mapping[str, str],
) -> Output:
    path = step_env.policy.shown(file)
    if tool.read_only:
        version = files.file_version(file)
        try:
            output = await tool.run(given)
        except (UserError, OSError) as error:
            # The error is returned with the file's version, since the step's result also depends on the file
            # being missing.
            output = _as_output(error, tool)
        return replace(output, file=FileUse(path, version, version))
    with sole_writer(step_env):
        before = files.file_version(file)
        if tool.content and versions_read.get(path, before) != before:
            raise UserError(
                f"nothing was written: {given['file_path']} has changed since you read it",
                "read it again, and keep what has been added",
            )
        return replace(await tool.run(given), file=FileUse(path, before, files.file_version(file)))


def sole_writer(step_env: StepEnvironment) -> AbstractContextManager[object]:
    """A lock against other runs. Do not yield to the event loop while holding it, or the run deadlocks."""
    folder = step_env.run_folder.root / ".foldrun"
    folder.mkdir(exist_ok=True, mode=0o700)
    return files.lock(folder / "writing.lock", poll_seconds=0.002)


def _as_output(error: UserError | OSError, tool: Tool) -> Output:
    if isinstance(error, OSError):
        return Output(f"{tool.spec.name} failed: {error.strerror or error}", is_error=True)
    return Output(str(error), is_error=True, unsure=isinstance(error, CutOff))


def only_reads(tool: Tool, arguments: str) -> bool:
    """Whether the call changes nothing. That is true of one whose arguments will be refused."""
    try:
        given = _parse(arguments)
        if REST_OF in given or (tool.read_only and not tool.outward):
            return True
        return tool.reads(_checked(given, tool)) and not tool.outward
    except UserError:
        return True


def canonical(arguments: str) -> str:
    """The same text for the same arguments, however the model ordered and spaced them."""
    try:
        text = json.dumps(_parse(arguments), ensure_ascii=False, sort_keys=True, indent=1)
    except UserError:
        return arguments
    return text.encode(errors="replace").decode()


def _parse(arguments: str) -> dict[str, Json]:
    try:
        given = json.loads(whole_characters(arguments).strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the arguments are not valid JSON: {error}") from error
    if not isinstance(given, dict | None):
        raise UserError("the arguments must be a JSON object")
    return given or {}


def _checked(given: dict[str, Json], tool: Tool) -> dict[str, Json]:
    schema = tool.schema or tool.spec.parameters
    given = {
        tool.renamed.get(name, name): value
        for name, value in given.items()
        if value is not None or _means_null(name, tool)
    }
    # `format` keywords are not checked here, since servers accept more than the standard does and check them
    # themselves.
    if errors := schema_errors(schema, given, formats=False):
        takes = ", ".join(tool.spec.parameters.get("properties", ())) or "no arguments"
        problems = "; ".join(error[:300] for error in errors[:5])
        raise UserError(f"wrong arguments for {tool.spec.name}: {problems}", f"it takes {takes}")
    return given


def _means_null(name: str, tool: Tool) -> bool:
    """Models often send null for an argument that they mean to leave out, so the schema decides."""
    schema = tool.spec.parameters
    if name in schema.get("required", ()):
        return True
    if not tool.source or name not in schema.get("properties", ()):
        return False
    parts = {key: part for key, part in schema.items() if key in ("properties", "$defs", "definitions")}
    return not schema_errors(parts, {name: None})


def _cut(output: Output, step_env: StepEnvironment) -> Output:
    text = output.text
    # The file is named by its content, so that a repeated run tells the model the same thing.
    path = f"{RESULTS}/{files.short_digest(text, 12)}.txt"
    try:
        files.write_text(step_env.run_folder.path / path, text)
    except OSError as error:
        where = f"The rest could not be saved: {error.strerror}."
    else:
        again = json.dumps({REST_OF: path, "offset": RESULT_LIMIT})
        where = f"All of it is in {path}. To read on, call this tool with only {again}; that runs nothing."
    notice = f"[Cut at {RESULT_LIMIT} of {len(text)} characters. {where}]"
    return replace(output, text=f"{text[:RESULT_LIMIT]}\n\n{notice}", saved=path)


def _rest(given: dict[str, Json], step_env: StepEnvironment) -> str:
    path, offset = str(given[REST_OF]), given.get("offset", RESULT_LIMIT)
    file = step_env.readable(path)
    if file.parent != step_env.run_folder.path / RESULTS or not file.is_file():
        raise UserError(f"{path} is not a result that was cut in this run")
    if not isinstance(offset, int) or offset < 0:
        raise UserError("offset must be a whole number, 0 or more")
    return page(file.read_bytes().decode(), offset, {REST_OF: path})
