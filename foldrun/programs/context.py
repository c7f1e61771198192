"""The `ctx` that a program is handed. Everything that the program does through it is journaled."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.json import decode
from msgspec.structs import replace

from foldrun.catalog.tools import UNGRANTED
from foldrun.diagnostics import UserError
from foldrun.engine.effects import EffectRequest
from foldrun.engine.gates import GateRequest
from foldrun.engine.job import Done, Failed, Memory
from foldrun.engine.outward import OutwardCall, send_once
from foldrun.engine.run import ActiveStep
from foldrun.engine.steps.attempts import StepWork, run_step
from foldrun.journal.events import Ran
from foldrun.journal.records import Waiting
from foldrun.journal.stored import digest, encode
from foldrun.messages import Json
from foldrun.programs import decisions
from foldrun.programs.agents import Agent, AgentHandle, Group, SystemPrompt, Team
from foldrun.programs.calls import ProgramCalls, checked_name
from foldrun.programs.decisions import Answer, Decider, Question
from foldrun.programs.errors import InvalidOutput, own_traceback
from foldrun.programs.shapes import as_json, as_object
from foldrun.runs.preflight import slots_of
from foldrun.workspace.plan import FlowStep
from foldrun.workspace.schemas import bind_inputs


class Context:
    def __init__(self, calls: ProgramCalls) -> None:
        self._calls, self._run = calls, calls.run
        self._team = Team(calls)
        self._open_questions: set[str] = set()
        self._done_once: dict[str, Json] = {}
        self._once_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.agents = self._team.agents
        self.run_id, self.task, self.test = self._run.log.id, self._run.spec.task, self._run.spec.test
        self.profile = self._run.resources.models.profile
        self.host_session = self._run.spec.host_session  # for `Agent(session=...)`

    @property
    def outputs(self) -> Path:
        """The run's own outputs folder."""
        self._run.folder.outputs.mkdir(parents=True, exist_ok=True)
        return self._run.folder.outputs

    async def spawn(
        self,
        agent: str | Agent,
        *,
        name: str | None = None,
        parent: AgentHandle | Group | None = None,
        workdir: str | Path | None = None,
        worktree: bool | None = None,
        model: str | None = None,
        system_prompt: SystemPrompt | None = None,
        append_system_prompt: str | None = None,
    ) -> AgentHandle:
        """An agent of the workspace or its library, or one defined here. A taken name gets a number."""
        changes = {
            "workdir": workdir,
            "worktree": worktree,
            "model": model,
            "system_prompt": system_prompt,
            "append_system_prompt": append_system_prompt,
        }
        return await self._team.spawn(self._team.step_of(agent), name, parent, changes, Memory())

    def group(self, name: str, *, parent: AgentHandle | Group | None = None) -> Group:
        return self._team.group(name, parent)

    async def ask_user(self, question: str, *, key: str | None = None, context: str = "") -> str:
        """The person's answer. Until there is one, the run parks here. `resume --answers` goes by `key`."""
        key = checked_name(key or digest(question, 4))
        if key in self._open_questions:
            raise UserError(f"two open questions have the key {key}", "give each its own")
        self._open_questions.add(key)
        try:
            gate = Waiting(agent=f"ask:{key}", kind="ask", question=question, preview=context)
            return await self._gate(key, gate)
        finally:
            self._open_questions.discard(key)

    async def pause(self, reason: str = "") -> None:
        """Park the run until someone resumes it."""
        await self._gate("pause", Waiting(agent="pause", kind="pause", question=reason or None))

    async def flow(self, name: str, task: str = "", *, inputs: Mapping[str, Json] | None = None) -> str:
        """Run a markdown flow as part of this run, and return its result."""
        flow = self._team.load(f"flow:{name}")
        given = bind_inputs(flow.inputs, as_json(inputs or {}), typed=True, root=self._run.plan.root)
        for input_name, file in given.items():
            if file and flow.inputs.get(input_name, {}).get("type") == "file":
                self._run.folder.add_input(copy := f"{input_name}-{digest(file, 4)}", Path(file))
                given[input_name] = f"inputs/{copy}"
        for slot, steerable in slots_of(flow, flow.name).items():
            self._calls.add_slot(slot, steerable)
        step = FlowStep(id=flow.name, name=f"flow:{flow.name}", span=flow.span, group=1, flow=flow)
        job = self._calls.top_job(step, [task, given])
        job = replace(job, frame=replace(job.frame, task=task or None, inputs=given))
        return (await self._calls.make(job, self._calls.host.run)).record.result or ""

    async def once(self, key: str, function: Callable[[], Any], *, outward: bool = True) -> Any:
        """Call `function` at most once in this run and its reruns, and give its result as JSON.

        If a crash leaves its outcome unknown, a person is asked, and a test run skips it. With
        `outward=False` it is only remembered: for a clock, a random number or a query.
        """

        async def perform(idempotency_key: str = "") -> Ran:
            try:
                is_async = inspect.iscoroutinefunction(function)
                value = function() if is_async else await asyncio.to_thread(function)
                value = await value if inspect.isawaitable(value) else value
            except Exception as error:
                return Ran(False, reason=self._run.mask(own_traceback(error)))
            self._run.folder.changes += 1
            try:
                return Ran(True, self._run.mask(encode(as_json(value))))
            except UserError as error:  # the call was made, so it must not count as failed and be repeated
                self._run.warn(f"once({key!r}) gives None: {error}")
                return Ran(True, "null")

        async def body(active: ActiveStep) -> Done | Failed:
            if outward and self.test:
                return Done(f"Test run: {key} was not called.")
            effect, call = f"{active.attempt}/script", OutwardCall(active.job.step.name, digest(""), key)
            send = partial(send_once, active, effect, call, perform)
            ran = await active.effect(effect, EffectRequest(Ran), send if outward else perform)
            if isinstance(ran, Failed):
                return ran
            return Done(ran.output, _json_or_text(ran.output)) if ran.passed else Failed(ran.reason)

        async with self._once_locks[key]:
            if key not in self._done_once:
                self._done_once[key] = await self._call(f"once:{checked_name(key)}", key, body)
        return self._done_once[key]

    async def decide(
        self, state: object, *, model: str = "fast", backend: Decider | None = None, **questions: Question
    ) -> dict[str, Answer]:
        """Answer every question about `state` in one request."""
        schema, state = decisions.schema_for(questions), as_json(state)
        prompt = decisions.prompt_for(state, questions)
        if backend is None:
            judge = Agent(
                "decide", decisions.INSTRUCTIONS, model=model, skills=[], disallowed_tools=UNGRANTED
            )
            step = replace(self._team.step_of(judge), instruction=prompt, json=True, schema=schema)
            job = replace(self._calls.top_job(step, [prompt, schema]), memory=Memory())
            return decisions.stated((await self._calls.make(job, self._calls.host.run)).record.data)

        key = self._calls.name(f"decide {digest(prompt + encode(schema), 4)}", None, "-")
        given = await self.once(key, partial(backend.decide, state, questions), outward=False)
        answers: dict[str, Answer] = as_object(given, dict[str, Answer])
        if fault := decisions.fault_in(answers, questions):
            raise InvalidOutput(f"the back end's answers do not fit: {fault}")
        return answers

    async def _gate(self, key: str, waiting: Waiting) -> str:
        async def body(active: ActiveStep) -> Done | Failed:
            shown = [active.job.key, waiting.question, waiting.preview]
            decision = await GateRequest(active, waiting, shown).ask(f"{active.attempt}/gate")
            if isinstance(decision, Failed):
                return decision
            if decision.passes:
                return Done(decision.words, decision.words)
            return Failed(f"rejected by {decision.author}. {decision.words}".strip(), kind="declined")

        return str(await self._call(waiting.agent, [key, waiting.question, waiting.preview], body))

    async def _call(self, name: str, content: object, body: StepWork) -> Json:
        job = self._calls.top_job(self._calls.bare_step(name), content)
        return (await self._calls.make(job, partial(run_step, self._run, body=body))).record.data


def _json_or_text(output: str) -> Json:
    """A person may supply the result of a call that a crash cut off, and need not write it as JSON."""
    try:
        return decode(output)
    except ValueError:
        return output
