"""Script tools: a file or fenced block that is run with flags."""

import re
import shlex
import sys
from codecs import BOM_UTF8
from pathlib import Path

from msgspec.structs import replace

from foldrun.catalog.tools import INTERPRETERS, suffix_of
from foldrun.diagnostics import UserError
from foldrun.messages import Json, ToolSpec
from foldrun.system import files
from foldrun.system.paths import real
from foldrun.system.processes import Finished, Stdin
from foldrun.system.step_environment import StepEnvironment, system_shell
from foldrun.tools.base import Output, Tool, process_output, text_or_json
from foldrun.tools.runtimes import python_in, runtime_for
from foldrun.workspace.names import safe_tool_name
from foldrun.workspace.plan import ScriptTool

# A folder in the run's folder. It holds the code of scripts as the run was planned with it, where no file on
# disk has that code.
_COPIES = "scripts"


async def run_script(
    tool: ScriptTool,
    step_env: StepEnvironment,
    *,
    arguments: dict[str, Json] | None = None,
    stdin: Stdin = "",
    idempotency_key: str = "",
) -> Finished:
    # A test run uses the script in the workspace's copy, since a script that finds state/ from its own path
    # would otherwise change the real one.
    if step_env.run_folder.test:
        at = step_env.run_folder.located
        tool = replace(tool, folder=at(tool.folder), file=tool.file and at(tool.file))
    python, launcher = Path(sys.executable), []
    readable = [tool.folder, step_env.policy.run / _COPIES, Path(sys.prefix), Path(sys.base_prefix)]
    if tool.packages:
        environment = await runtime_for(tool, step_env)
        python = python_in(environment)
        readable.append(environment)
        # The virtual environment goes first on PATH, so that `python3` and the packages' commands come from
        # it.
        if sys.platform != "win32":
            launcher = ["env", f"PATH={python.parent}:{step_env.run_folder.environment['PATH']}"]
    program = [*launcher, *_interpreter(tool, step_env, python), str(_program(tool, step_env))]
    confined = step_env.run_folder.confine_scripts and step_env.sandbox and tool.sandbox
    return await step_env.run(
        [*program, *_flags(tool, arguments or {})],
        stdin=stdin,
        secrets=tool.secrets,
        variables={"FOLDRUN_IDEMPOTENCY_KEY": idempotency_key} if idempotency_key else {},
        timeout=tool.timeout,
        confined=confined,
        network=tool.network,
        readable=[path for path in readable if confined and path.exists()],
    )


def script_tool(tool: ScriptTool, step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json], idempotency_key: str = "") -> Output:
        finished = await run_script(tool, step_env, arguments=arguments, idempotency_key=idempotency_key)
        return replace(process_output(finished, tool.name), unsure=finished.timed_out or finished.code < 0)

    # An argument that the file does not list would reach the script as a flag its author never offered.
    parameters = {"type": "object", "properties": {}, "additionalProperties": False, **tool.parameters}
    spec = ToolSpec(safe_tool_name(tool.name), tool.description, parameters)
    return Tool(spec=spec, run=run, send=run, outward=tool.outward, source=tool.name)


def _flags(tool: ScriptTool, arguments: dict[str, Json]) -> list[str]:
    declared = tool.parameters.get("properties", {})
    schemas = {name: schema for name, schema in declared.items() if isinstance(schema, dict)}
    values = {
        name: schema["default"] for name, schema in schemas.items() if schema.get("default") is not None
    }
    for name, value in arguments.items():
        # A null argument is passed on only if its schema states types or values. Where the schema allows
        # anything, the script is unlikely to expect null.
        if value is not None or schemas.get(name, {}).keys() & {"type", "anyOf", "oneOf", "enum"}:
            values[name] = value
    flags = []
    for name in dict.fromkeys([*schemas, *values]):
        if name in values:
            flags += [f"--{name}", text_or_json(values[name])]
    return flags


def _interpreter(tool: ScriptTool, step_env: StepEnvironment, python: Path) -> list[str]:
    suffix = suffix_of(tool.language)
    if tool.interpreter and tool.interpreter.strip():
        program, *options = _words(tool.interpreter, tool)
        nearby = [base / program for base in (tool.folder, step_env.policy.root) if "/" in program]
        return [str(next((file for file in nearby if file.is_file()), program)), *options]
    if tool.code is None:
        return []
    if suffix == "py":
        return [str(python)]
    if shebang := re.match(r"#![ \t]*(\S.*)", tool.code):
        return _words(shebang[1], tool)
    if suffix == "sh":
        return [system_shell()]
    if suffix in INTERPRETERS:
        return list(INTERPRETERS[suffix])
    raise UserError(
        f"cannot tell what runs the tool {tool.name}",
        f"add a line such as interpreter: sh to {tool.span.path}",
    )


def _words(command: str, tool: ScriptTool) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "/"))
    except ValueError as error:
        raise UserError(f"cannot read the interpreter of the tool {tool.name}: {error}") from error


def _program(tool: ScriptTool, step_env: StepEnvironment) -> Path:
    """The script's own file if it still holds the planned code as plain UTF-8, else a copy that does."""
    if tool.code is None:
        assert tool.file
        return tool.file
    # A shell takes the CR of a CRLF as part of the command.
    code = tool.code.replace("\r\n", "\n")
    if tool.file and tool.file.is_file():
        saved = tool.file.read_bytes()
        if suffix_of(tool.language) == "py":  # Python reads a BOM and CRLF by itself
            saved = saved.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
        if saved == code.encode():
            return tool.file
    # The name ends in -tool, or a tool named csv would import itself with `import csv`.
    name = f"{tool.name}-tool.{suffix_of(tool.language) or 'txt'}"
    file = tool.file or tool.folder / re.sub(r"[^\w.-]", "-", name)
    return _planned_copy(real(file.parent) / file.name, code, step_env)


def _planned_copy(file: Path, code: str, step_env: StepEnvironment) -> Path:
    """Write `code` amid links to all that surrounds `file`, so its imports and ../ paths still work."""
    policy = step_env.policy
    top = next(top for top in (policy.root, policy.library, file.parent) if top and file.is_relative_to(top))
    mirror = policy.run / _COPIES / files.short_digest(f"{file}\0{code}", 12)
    path = file.relative_to(top)
    if not (mirror / path).exists():
        for shared in policy.aliases.values():
            if shared.parent == policy.root and not policy.workdir:
                # A missing shared folder would get no link, and what the script wrote there would be lost.
                shared.mkdir(exist_ok=True)
        for folder, name in zip(reversed(path.parents), path.parts, strict=True):
            # .git is not linked: the sandbox would hide the link's target, and break git in a workdir.
            files.link_entries(mirror / folder, top / folder, but=(name, ".foldrun", ".git"))
        files.write_text(mirror / path, code)
    return mirror / path
