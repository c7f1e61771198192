"""Runs, resumes and describes flows, agents and programs from Python code."""

import ast
import asyncio
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict, Unpack

from foldrun.drivers import driver_for, run_service
from foldrun.journal.records import RunRecord, Watcher
from foldrun.journal.store import Journal
from foldrun.messages import Json
from foldrun.programs.agents import Agent
from foldrun.programs.definition import Program, handed_over, load
from foldrun.programs.shapes import as_json
from foldrun.runs import control, read
from foldrun.runs.request import RunRequest, is_program, root_for
from foldrun.runs.service import RunService
from foldrun.workspace import find_root
from foldrun.workspace.plan import AgentStep, Flow, every_step
from foldrun.workspace.resolving import load_plan


class ResumeOptions(TypedDict, total=False):
    root: str | Path  # the folder in which the search for the workspace starts
    on_event: Watcher  # called on the run's event loop, so a slow callback holds up the run
    budget: float
    provider: str
    wait: bool  # wait for the provider's batches to end, instead of returning a parked run


class RunOptions(ResumeOptions, total=False):
    task: str
    inputs: Mapping[str, object]
    profile: str
    test: bool
    sample: int
    fresh: bool
    batch: bool
    record: str | Path
    replay: str | Path


async def run_async(target: str | Program[..., Any], **options: Unpack[RunOptions]) -> RunRecord:
    """Run a flow, an agent or a program until it completes, fails or parks: the record's `status` says which.

    Raises UserError if the run is refused before it begins.
    """
    if isinstance(target, Program):
        handed_over[target.target] = target
        target = target.target
    given: dict[str, Any] = dict(options)
    root, watch = root_for(target, Path(given.pop("root", "."))), given.pop("on_event", _ignore)
    inputs = {k: str(v) if isinstance(v, Path) else as_json(v) for k, v in given.pop("inputs", {}).items()}
    given |= {key: Path(given[key]) for key in ("record", "replay") if key in given}
    wait, service = given.pop("wait", False), run_service(root, watch)
    request = RunRequest(target=target, origin="python", inputs=inputs, typed=True, **given)
    return await _record(root, service, await service.start(request), wait)


async def resume_async(
    run: str, answers: Mapping[str, str | bool] | None = None, **options: Unpack[ResumeOptions]
) -> RunRecord:
    """Go on with a run. `answers` first decides gates by id or key: text, or True or False to approve."""
    root = find_root(Path(options.get("root", ".")))
    with closing(Journal(root)) as journal:
        control.apply_answers(journal, run := journal.find(run), answers or {}, "a program")
    changes = RunRequest(
        target=run, author="a program", budget=options.get("budget"), provider=options.get("provider")
    )
    service = run_service(root, options.get("on_event", _ignore))
    return await _record(root, service, await service.resume(run, changes), options.get("wait", False))


def run(target: str | Program[..., Any], **options: Unpack[RunOptions]) -> RunRecord:
    """`run_async`, for code that has no event loop."""
    return asyncio.run(run_async(target, **options))


def resume(
    run: str, answers: Mapping[str, str | bool] | None = None, **options: Unpack[ResumeOptions]
) -> RunRecord:
    """`resume_async`, for code that has no event loop."""
    return asyncio.run(resume_async(run, answers, **options))


async def _record(root: Path, service: RunService, run_id: str, wait: bool) -> RunRecord:
    with closing(Journal(root)) as journal:
        while wait and any(entry.kind == "batch" for entry in read.summary(journal, run_id).waiting):
            await service.wait_for_batch(run_id)
        return read.record(journal, run_id)


def _ignore(event: object) -> None:
    pass


def describe(root: Path, target: str) -> dict[str, Json]:
    """The arguments, agents and profiles of a target, found without running it."""
    program = load(target) if is_program(target) else None
    if program:
        handed_over[target := program.target] = program
    request = RunRequest(target=target)
    plan, _ = driver_for(request).plan(root, request)
    inputs = plan.flow.inputs
    agents = _agents_of_program(root, program) if program else _agents_of(plan.flow)
    return {
        "name": plan.flow.name,
        "kind": "program" if program else plan.target.partition(":")[0],
        "description": plan.flow.description,
        "arguments": {
            "type": "object",
            "properties": inputs,
            "required": [name for name, schema in inputs.items() if "default" not in schema],
        },
        "agents": list({agent["name"]: agent for agent in agents}.values()),
        "profile": plan.profile,
        "profiles": plan.profiles,
    }


def _agents_of(flow: Flow) -> list[dict[str, Json]]:
    return [
        {
            "name": step.agent.name,
            "description": step.agent.description,
            "model": step.model.model,
            "tools": [*step.agent.grants.builtin, *(tool.name for tool in step.agent.grants.declared)],
        }
        for step in every_step(flow)
        if isinstance(step, AgentStep)
    ]


def _agents_of_program(root: Path, program: Program[..., object]) -> list[dict[str, Json]]:
    """The agents defined at the top of its file, and those that it spawns or runs by a literal name."""
    found: list[dict[str, Json]] = [
        {
            "name": a.name,
            "description": a.description,
            "model": a.model or "default",
            "tools": [*(a.tools or ())],
        }
        for a in program.module.values()
        if isinstance(a, Agent)
    ]
    for node in ast.walk(ast.parse(program.file.read_bytes())):
        match node:
            case ast.Call(ast.Attribute(attr="spawn" | "flow" as verb), [ast.Constant(str() as name), *_]):
                plan, _ = load_plan(root, f"{'agent' if verb == 'spawn' else 'flow'}:{name}")
                found += _agents_of(plan.flow)
    return found
