"""A program's agents: defining one in code, spawning it, and holding a conversation with it."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from msgspec.structs import replace

from foldrun.catalog.models import tier_of
from foldrun.check import checked_plan
from foldrun.diagnostics import CheckFailed, UserError
from foldrun.engine.agent.history import read_history, summarise, transcript
from foldrun.engine.job import Done, Failed, Job, Memory
from foldrun.engine.run import ActiveStep, environment_of, new_row
from foldrun.engine.steps.agent_step import origin_of
from foldrun.engine.steps.attempts import run_step
from foldrun.journal.control import LONGEST_MESSAGE_BYTES
from foldrun.journal.keys import StepKey
from foldrun.journal.stored import StepRow
from foldrun.messages import Json
from foldrun.programs.calls import ProgramCalls, ProgramNode, checked_name
from foldrun.programs.errors import AgentBusy, AgentStopped, CallFailed, InvalidOutput, LimitReached
from foldrun.programs.shapes import as_object, schema_of
from foldrun.runs import preflight
from foldrun.workspace.plan import (
    AgentStep,
    CliStep,
    Flow,
    Plan,
    checks_are_confined,
    scripts_are_confined,
    secrets_used,
)
from foldrun.workspace.plan import Group as StepGroup


@dataclass(frozen=True)
class Agent:
    """An agent defined in code. The fields are those of an agent's file."""

    name: str
    instructions: str = ""
    _: KW_ONLY
    description: str = ""
    model: str | None = None  # a tier, a profile's role or a model id
    effort: str | None = None
    tools: Sequence[str] | None = None
    disallowed_tools: Sequence[str] | None = None
    skills: Sequence[str] | None = None
    disallowed_skills: Sequence[str] | None = None
    agents: Sequence[str] | None = None
    secrets: Sequence[str] | None = None
    can_ask_user: bool | None = None
    steerable: bool | None = None
    network: bool | None = None
    sandbox: bool | None = None
    runner: str | None = None
    trust_runner: bool | None = None
    session: str | None = None
    budget: float | None = None
    timeout: float | None = None
    max_turns: int | None = None
    max_tool_calls: int | None = None
    wrap_up_after: float | None = None
    wrap_up: str | None = None

    def as_file(self) -> str:
        keys = {key: value for key, value in vars(self).items() if key not in ("name", "instructions")}
        lines = [f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in keys.items() if v is not None]
        return "\n".join(["---", *lines, "---", self.instructions, ""])


# Replaces the system prompt, or builds it from the agent's name and the text that it would have had.
SystemPrompt = str | Callable[[str, str], str]


T = TypeVar("T")
PEERS_NAMED = 20


class Group(ProgramNode):
    """Keeps related agents together in the record. It holds no conversation."""


class Compaction(NamedTuple):
    """The size of the conversation, in characters."""

    before: int
    after: int


class AgentHandle(ProgramNode):
    """A spawned agent. `last_key` is the key of the ask that its conversation goes on from."""

    def __init__(
        self, team: "Team", step: AgentStep, path: str, position: str, memory: Memory, last_key: str
    ) -> None:
        super().__init__(step.name, path, position)
        self.purpose = step.agent.description
        self._team, self._calls, self._step = team, team.calls, step
        self._memory, self._last_key, self._asks = memory, last_key, 0
        self._busy = self._stopped = False
        self._turn = asyncio.Lock()

    @property
    def status(self) -> str:
        if self._stopped:
            return "stopped"
        return "working" if self._busy else "idle"

    @overload
    async def ask(self, prompt: str, *, output: None = None, **limits: Any) -> str: ...
    @overload
    async def ask(self, prompt: str, *, output: type[T], **limits: Any) -> T: ...
    @overload
    async def ask(self, prompt: str, *, output: dict[str, Json], **limits: Any) -> Any: ...
    async def ask(self, prompt: str, *, output: Any = None, **limits: Any) -> Any:
        """The agent's next turn in its conversation. Asks of one agent take turns.

        `output` is a type or a JSON Schema. `limits` are `timeout`, `max_turns`, `max_tool_calls`,
        `wrap_up_after` and `wrap_up`.
        """
        schema = None if output is None else schema_of(output)
        step = replace(
            self._step,
            instruction=prompt,
            json=schema is not None,
            schema=schema,
            timeout=limits.pop("timeout", self._step.timeout),
            limits=replace(self._step.limits, **limits),
        )
        async with self._turn:
            row = await self._converse(step, [prompt, schema], self._calls.host.run)
        if output is None:
            return row.record.result
        try:
            return as_object(row.record.data, output)
        except ValueError as error:
            raise InvalidOutput(f"{row.record.key}: {error}", row.record.result) from None

    async def fork(
        self,
        *,
        name: str | None = None,
        parent: ProgramNode | None = None,
        compact: bool | str = False,
        **changes: Any,
    ) -> "AgentHandle":
        """A new agent that starts from a copy of this one's conversation. `changes` are as for `spawn`."""
        self._refuse_if_busy("forked")
        step, run = self._step, self._calls.run
        if step.workplace.worktree and not run.replay:
            # The fork's worktree branches from this agent's, so it includes what this agent has committed.
            tree = await run.folder.worktree(step.workplace.workdir or ".", self.path)
            step = replace(step, workplace=replace(step.workplace, workdir=str(tree.path)))
        copy = await self._team.spawn(step, name, parent or self, changes, self._memory, self._last_key)
        if compact:
            await copy.compact("" if compact is True else compact)
        return copy

    async def compact(self, instructions: str = "") -> Compaction:
        """Replace the conversation with a summary of it."""
        self._refuse_if_busy("compacted")
        async with self._turn:  # an ask that was already waiting goes first, and is part of the summary
            return await self._compact(instructions)

    async def _compact(self, instructions: str) -> Compaction:
        run, origin = self._calls.run, self._memory.origin
        if origin is None:
            size = len(self._memory.summary or "")
            return Compaction(size, size)
        if isinstance(self._step, CliStep):
            raise UserError(f"{self.name} runs on {self._step.runner}, which compacts its own sessions")

        async def body(active: ActiveStep) -> Done | Failed:
            messages = (await read_history(run.log, origin)).messages
            summary = await summarise(active, f"{active.attempt}/s", self._step.model, messages, instructions)
            return summary if isinstance(summary, Failed) else Done(summary.text, len(transcript(messages)))

        row = await self._converse(self._step, ["compact", instructions], partial(run_step, run, body=body))
        self._memory = Memory(summary=row.record.result)
        return Compaction(row.record.data, len(row.record.result or ""))

    def send(self, text: str, *, sender: "AgentHandle | None" = None) -> None:
        """Leave a message, which it hears once before its next model request.

        From a `sender` it is a peer's information. With none, it is the program's instruction.
        """
        calls, author = self._calls, sender.name if sender else "the program"
        peers = [agent for agent in self._team.agents[: PEERS_NAMED + 1] if agent is not self][:PEERS_NAMED]
        team = "; ".join(_introduced(peer) for peer in peers) or "none"
        preamble = f"(You are {_introduced(self)}. Your peers: {team}.)"[: LONGEST_MESSAGE_BYTES // 16]
        message_id = calls.name(f"message to {self.name}", [author, text])
        calls.run.inbox.post(
            message_id, f"root/{self.name}", author, f"{preamble}\n{text}", peer=bool(sender)
        )

    def stop(self) -> None:
        """Refuse further asks. Its conversation and its held messages wait for `restart`."""
        self._refuse_if_busy("stopped")
        self._stopped = True

    def restart(self) -> None:
        self._stopped = False

    async def _converse(self, step: AgentStep, content: object, perform: Callable[[Job], Any]) -> StepRow:
        calls = self._calls
        if self._stopped:
            raise AgentStopped(f"{self.name} has been stopped", "call its restart() first")
        self._asks += 1
        wanted = str(StepKey(self.path).in_round(self._asks))
        key = calls.name(wanted, [self._last_key, step.agent.body, step.model.model, content])
        if key != wanted and StepKey(self._last_key).last.attempt == 1:
            calls.run.note(
                calls.log, f"the program asks {self.name} something different, so it is live from {key}"
            )
        job = replace(calls.job(step, key, self.next_position(), self._asks), memory=self._memory)
        self._busy, self._last_key = True, key
        try:
            row = await calls.make(job, perform)
        except CallFailed as failure:
            if isinstance(failure, LimitReached | InvalidOutput):
                self._memory = Memory(origin_of(next(await calls.run.log.rows(key, fanned=False))))
            raise
        finally:
            self._busy = False
        self._memory = Memory(origin_of(row))
        return row

    def _refuse_if_busy(self, done_to_it: str) -> None:
        if self._busy:
            raise AgentBusy(f"{self.name} cannot be {done_to_it} during an ask", "await the ask first")


class Team:
    """The agents and groups of one run. Each agent and flow passes the checks that a flow's run makes."""

    def __init__(self, calls: ProgramCalls) -> None:
        self.calls, self._run = calls, calls.run
        self.agents: list[AgentHandle] = []
        self._paths: set[str] = set()
        self._flows: dict[tuple[str, ...], Flow] = {}

    def step_of(self, agent: str | Agent) -> AgentStep:
        if isinstance(agent, Agent):
            flow = self.load(f"agent:{agent.name}", {f"agents/{agent.name}/agent.md": agent.as_file()})
        else:
            flow = self.load(f"agent:{agent}")
        (step,) = flow.groups[0].steps
        assert isinstance(step, AgentStep)
        return step

    def load(self, target: str, overrides: dict[str, str] | None = None) -> Flow:
        """`overrides` holds texts that stand in for files of the workspace."""
        run, spec, key = self._run, self._run.spec, (target, *(overrides or {}).values())
        if key not in self._flows:
            try:
                plan, _ = checked_plan(
                    run.plan.root, target, provider=spec.provider, profile=spec.profile, overrides=overrides
                )
            except CheckFailed as failed:
                errors = (f"{f.message} ({f.hint})" for f in failed.findings if f.severity == "error")
                raise UserError(f"{target}: {'; '.join(errors)}") from None
            run.plan.sources.update(plan.sources)
            self._preflight(plan)
            self._flows[key] = plan.flow
        return self._flows[key]

    async def spawn(
        self,
        step: AgentStep,
        name: str | None,
        parent: ProgramNode | None,
        changes: dict[str, Any],
        memory: Memory,
        last_key: str = "",
    ) -> AgentHandle:
        calls, plan, parent = self.calls, self._run.plan, parent or self.calls.top
        # The prefix keeps agents' names from clashing with the keys of asks.
        wanted = f"agent {checked_name(name or step.agent.name)}"
        name = calls.name(wanted, [parent.path, last_key], "-").removeprefix("agent ")
        step = replace(_changed(step, name, **changes), id=name, name=name)
        path = self._take_path(parent, name)
        handle = AgentHandle(self, step, path, parent.next_position(), memory, last_key)
        calls.add_slot(f"root/{name}", step.agent.steerable)
        if step.workplace.workdir or changes.get("model"):
            self._preflight(replace(plan, flow=replace(plan.flow, groups=(StepGroup(1, (step,)),))))
        self.agents.append(handle)
        if step.workplace.worktree:  # created now, so that it branches from the current commit
            await environment_of(self._run, calls.job(step, path, ""))
        return handle

    def group(self, name: str, parent: ProgramNode | None) -> Group:
        home = parent or self.calls.top
        name, position = checked_name(name), home.next_position()
        if not (parent or name in self._paths or self.calls.reserve(f"agent {name}")):
            raise UserError(f"the name {name} is taken")
        path = self._take_path(home, name)
        row = new_row(self.calls.job(self.calls.bare_step(f"group:{name}"), path, position))
        row.record.status = "completed"
        self._run.log.save(row)
        return Group(name, path, position)

    def _take_path(self, parent: ProgramNode, name: str) -> str:
        if (path := f"{parent.path}/{name}".lstrip("/")) in self._paths:
            raise UserError(f"the name {path} is taken")
        self._paths.add(path)
        return path

    def _preflight(self, plan: Plan) -> None:
        run = self._run
        run.folder.secrets.declare(secrets_used(plan.flow))
        if not run.replay:
            preflight.providers_taken(plan, run.spec, run.resources.models)
            preflight.require_workplaces(plan, run.spec)
        run.folder.confine_scripts |= scripts_are_confined(plan.flow)
        run.folder.confine_checks |= checks_are_confined(plan.flow)


def _changed(
    step: AgentStep,
    name: str,
    *,
    workdir: str | Path | None = None,
    worktree: bool | None = None,
    model: str | None = None,
    system_prompt: SystemPrompt | None = None,
    append_system_prompt: str | None = None,
) -> AgentStep:
    agent, place = step.agent, step.workplace
    if workdir is not None:
        place = replace(place, workdir=str(workdir))
    if worktree:
        place = replace(place, worktree="step", workdir=place.workdir or ".")
    elif worktree is not None:
        place = replace(place, worktree=None)
    if system_prompt is not None:
        body = system_prompt if isinstance(system_prompt, str) else system_prompt(name, agent.body)
        agent = replace(agent, body=body, replaces_system_prompt=True)
    if append_system_prompt:
        agent = replace(agent, body=f"{agent.body}\n\n{append_system_prompt}")
    choice = replace(step.model, model=tier_of(model) or model, model_from="step") if model else step.model
    return replace(step, agent=agent, workplace=place, model=choice)


def _introduced(agent: AgentHandle) -> str:
    purpose = " ".join(agent.purpose.split())
    return f"{agent.name}, whose purpose is: {purpose}" if agent.purpose else agent.name
