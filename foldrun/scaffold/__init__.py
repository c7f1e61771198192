"""Starter files for `foldrun init` and `foldrun new`. Nothing here overwrites a file that exists."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.workspace.names import DefinitionKind
from foldrun.workspace.plan import AgentStep, Step, every_step
from foldrun.workspace.resolving import eval_names, load_plan
from foldrun.workspace.resolving.index import Workspace

# A wheel carries the samples inside the package; in a checkout they are at its root.
_PACKAGED = Path(__file__).parent / "samples"
_SAMPLES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2]
_WEEKLY = (
    *("AGENTS.md", "flows/weekly.md", "knowledge", "storage/updates.csv", "tools/collect", "tools/publish"),
    *("agents/reporter", "agents/editor", "agents/titler", "state/README.md"),
)
_LEFT_BY_RUNS = {"__pycache__", ".foldrun", ".env", "outputs"}

# The files of each kind of definition, and the template of each.
_TEMPLATES: dict[DefinitionKind, dict[str, str]] = {
    "agent": {"agents/{name}/agent.md": "agent.md"},
    "flow": {"flows/{name}.md": "flow.md"},
    "tool": {"tools/{name}/tool.md": "tool.md", "tools/{name}/run.py": "run.py"},
    "skill": {"skills/{name}/SKILL.md": "skill.md"},
    "eval": {"evals/{name}.md": "eval.md"},
}
_FIRST_AGENT = "assistant"
_EXAMPLES: dict[str, Json] = {"integer": 1, "number": 1, "boolean": True, "null": None}


def create_workspace(folder: Path, sample: str, *, github: bool) -> tuple[list[str], list[str]]:
    """Returns the paths that were written, and those that were there already and were kept."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file", "name a folder, which need not exist yet")
    if sample == "weekly":
        files = dict(_sample_files(_SAMPLES, _WEEKLY))
    elif sample == "blank":
        files = {"AGENTS.md": _render("AGENTS.md").encode()}
        files[f"agents/{_FIRST_AGENT}/agent.md"] = _render("agent.md", name=_FIRST_AGENT).encode()
    else:
        files = dict(_sample_files(_SAMPLES / "examples" / sample, (".",)))
        # The sample's README is renamed, since the user's repository may already have one.
        files[f"README.{sample}.md"] = files.pop("README.md")
    files[".gitignore"] = _render("gitignore").encode()
    files[".prettierignore"] = _render("prettierignore").encode()
    if github:
        files[".github/workflows/foldrun.yml"] = _render("workflow.yml", source=_installed_from()).encode()
    written, kept = [], []
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        try:
            with (folder / path).open("xb") as file:
                file.write(content)
            written.append(path)
        except FileExistsError:
            kept.append(path)
    return written, kept


def _sample_files(base: Path, paths: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        for file in sorted((base / path).rglob("*")) if (base / path).is_dir() else [base / path]:
            inside = file.relative_to(base)
            if file.is_file() and not _LEFT_BY_RUNS & {*inside.parts}:
                yield inside.as_posix(), file.read_bytes()


def _installed_from() -> str | None:
    """The public git address that this copy came from, if any, so that CI can install the same one."""
    origin = json.loads(distribution("foldrun").read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    if "vcs_info" in origin and url.startswith("https://") and "@" not in url:
        return f"git+{url}@{origin['vcs_info']['commit_id']}"
    return None


def file_name(given: str) -> str:
    name = "-".join(given.lower().removesuffix(".md").split())
    if not re.fullmatch(r"[^\W_][\w-]{0,63}", name) or name in ("readme", "index"):
        hint = "use letters, digits and hyphens: fact-checker"
        raise UserError(f"{given!r} cannot name a definition", hint)
    return name


def create_definition(root: Path, kind: DefinitionKind, given: str) -> list[str]:
    """Writes a definition that passes `check` as it is, and returns the paths of its files."""
    name = file_name(given)
    workspace = Workspace(root)
    if taken := workspace.find(kind, name):
        raise UserError(f"{taken[0].path} already has that name", "choose another, or edit that file")
    paths = {pattern.format(name=name): template for pattern, template in _TEMPLATES[kind].items()}
    if in_the_way := [path for path in paths if (root / path).exists()]:
        raise UserError(f"{in_the_way[0]} already exists", "choose another name")
    agents = [entry.name for entry in workspace.entries("agent")]
    made = create_definition(root, "agent", _FIRST_AGENT) if kind == "flow" and not agents else []
    values = _first_case(workspace, name) if kind == "eval" else {"agent": next(iter(agents), _FIRST_AGENT)}
    for path, template in paths.items():
        text = _render(template, name=name, **values)
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        with (root / path).open("x", encoding="utf-8") as file:
            file.write(text)
    return [*made, *paths]


def _render(template: str, **values: object) -> str:
    loader = PackageLoader(__name__)
    environment = Environment(loader=loader, undefined=StrictUndefined, keep_trailing_newline=True)
    return environment.get_template(f"{template}.jinja").render(values)


def _first_case(workspace: Workspace, name: str) -> dict[str, object]:
    """The values for a new eval's template. It tests the flow or agent of that name, else the first one."""
    named = [*workspace.find("flow", name), *workspace.find("agent", name)]
    entry = next(iter([*named, *workspace.entries("flow"), *workspace.entries("agent")]), None)
    if entry is None:
        raise UserError("there is no flow or agent to test", "write one first: foldrun new flow NAME")
    flow = load_plan(workspace.root, f"{entry.kind}:{entry.name}")[0].flow
    steps = list(every_step(flow))
    replies = {step.name: _reply(step) for step in steps if isinstance(step, AgentStep)}
    if eval_names.JUDGE in eval_names.given_names(flow):
        replies.setdefault(eval_names.JUDGE, "PASS")
    inputs = {
        key: entry.path if schema.get("type") == "file" else _text(_example(schema))
        for key, schema in flow.inputs.items()
        if "default" not in schema
    }
    values = {"inputs": inputs, "replies": replies.items(), "first": steps[0].name}
    return {"kind": entry.kind, "target": _as_yaml(entry.name), **values}


def _as_yaml(name: str) -> str:
    is_plain = re.fullmatch(r"\w[\w-]*", name) and name.lower() != "null"
    return name if is_plain else json.dumps(name, ensure_ascii=False)


def _reply(step: Step) -> str:
    if step.json:
        return json.dumps(_example(step.schema or {"type": "array"}))
    return step.loop.until if step.loop and step.loop.until else "A sample reply."


def _text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _example(schema: Json) -> Json:
    """A value that fits the schema's types, though perhaps not its patterns or lengths."""
    if not isinstance(schema, dict):
        return "sample"
    if schema.get("enum"):
        return schema["enum"][0]
    kind = schema.get("type", "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {key: _example(inner) for key, inner in schema.get("properties", {}).items()}
    if kind == "array":
        return [_example(schema.get("items"))]
    return schema.get("minimum", _EXAMPLES.get(kind, "sample"))
