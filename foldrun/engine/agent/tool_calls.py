"""The tool calls of one turn, each as an effect. Consults and questions to the user are served here."""

import asyncio
import time
from collections.abc import Sequence
from itertools import groupby

import msgspec
from msgspec.structs import replace

from foldrun.catalog.tools import ASK_USER
from foldrun.engine.agent.model_calls import ask_once
from foldrun.engine.agent.system_prompt import colleague_prompt
from foldrun.engine.agent.tool_reuse import ToolRequest
from foldrun.engine.effects import Parts
from foldrun.engine.gates import GateRequest
from foldrun.engine.job import Failed
from foldrun.engine.outward import OutwardCall, send_once
from foldrun.engine.run import ActiveStep
from foldrun.journal.events import Begun, Ran, Returned, Reused
from foldrun.journal.records import Waiting
from foldrun.journal.stored import digest, encode
from foldrun.messages import ToolCall, ToolResult, ToolSpec
from foldrun.system.files import file_version
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, unique_name
from foldrun.tools.call import call_tool, canonical, file_of, only_reads, version_written
from foldrun.workspace.plan import Agent, CliStep, Colleague, ModelChoice, ScriptTool

OUTCOME_UNKNOWN = (
    "The run was interrupted during this call, so its outcome is unknown: it may or may not have taken "
    "effect. Check before you repeat it."
)


class AgentTools:
    """Everything that one agent may call, in one attempt."""

    def __init__(
        self,
        active: ActiveStep,
        agent: Agent,
        model: ModelChoice,
        step_env: StepEnvironment,
        tools: Sequence[Tool],
    ) -> None:
        self._active, self.agent, self.model, self.step_env = active, agent, model, step_env
        self.web_search = "WebSearch" in agent.grants.builtin
        self.tools = {tool.spec.name: tool for tool in tools}
        self._colleagues = colleagues_of(agent) if agent.colleagues else {}
        self.specs = tuple([tool.spec for tool in tools])
        if agent.colleagues or agent.can_ask_user:
            self.specs += tuple(specs(agent))
        self._versions_read: dict[str, str] = {}

    def parts(self) -> Parts:
        """What a recording compares of the tools: the grants as written, since a replay starts no server."""
        grants = self.agent.grants
        names = [*grants.builtin, *(spec.name for spec in specs(self.agent))]
        runner = step.runner if isinstance(step := self._active.job.step, CliStep) else ""
        parts = {"tools": ", ".join(names) or "none", "runner": runner}
        for tool in grants.declared:
            arguments = encode(tool.parameters) if isinstance(tool, ScriptTool) else ""
            parts[f"tool {tool.name}"] = f"{tool.description} {arguments}"
        return parts

    async def answer(
        self, turn_key: str, calls: Sequence[ToolCall], reused: Reused | None
    ) -> list[ToolResult] | Failed:
        """Results in the order of the calls. Neighbouring calls that change nothing run at once."""
        results: list[ToolResult] = []
        for harmless, neighbours in groupby(range(len(calls)), lambda index: self._is_harmless(calls[index])):
            for batch in [list(neighbours)] if harmless else [[index] for index in neighbours]:
                if len(batch) == 1:
                    answers = [await self._call(turn_key, calls, batch[0], reused)]
                else:
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(self._call(turn_key, calls, i, reused)) for i in batch]
                    answers = [task.result() for task in tasks]
                for answer in answers:
                    if isinstance(answer, Failed):
                        return answer
                    results.append(answer)
        return results

    def _is_harmless(self, call: ToolCall) -> bool:
        tool = self.tools.get(call.name)
        return tool is None or only_reads(tool, call.arguments)

    async def _call(
        self, turn_key: str, calls: Sequence[ToolCall], index: int, reused: Reused | None
    ) -> ToolResult | Failed:
        active, key, call = self._active, f"{turn_key}/c{index}", calls[index]

        async def perform() -> Returned | Failed:
            active.doing(call.name)
            began = time.monotonic()
            output = await self._perform(key, call, may_ask=all(c.name != ASK_USER for c in calls[:index]))
            if isinstance(output, Failed):
                return output
            if not self._is_harmless(call):
                active.run.folder.changes += 1
            result = ToolResult(call.id, output.text, output.is_error, output.attachments)
            return Returned(result, call.name, round(time.monotonic() - began, 3), output.file, output.saved)

        earlier_call = reused and replace(reused, key=f"{reused.key}/c{index}")
        request = ToolRequest(active, self.step_env, self.tools.get(call.name), call, earlier_call)
        if call.name in self._colleagues and active.has(f"{key}/consult"):
            # A replay runs the consult, so that the colleague's request is compared with the recording.
            request.in_replay = "perform"
        returned = await active.effect(key, request, perform)
        if isinstance(returned, Failed):
            return returned
        # Track the version of each file that the agent has seen. Its own write counts as seen, unless someone
        # else changed the file after the agent read it.
        use, tool = returned.file, self.tools.get(call.name)
        if use and tool and (tool.read_only or self._versions_read.get(use.path) == use.before):
            self._versions_read[use.path] = use.after
        return returned.result

    async def _perform(self, key: str, call: ToolCall, *, may_ask: bool) -> Output | Failed:
        active = self._active
        if colleague := self._colleagues.get(call.name):
            return await consult(active, key, colleague, call)
        if call.name == ASK_USER and self.agent.can_ask_user:
            return await ask_user(active, key, call, may_ask=may_ask)
        if (tool := self.tools.get(call.name)) is None:
            return self._no_such_tool(call.name)
        changes = not only_reads(tool, call.arguments)
        if changes and tool.outward:
            return _as_output(await self._send(key, tool, call))
        if refusal := await self._permit(key, tool, call):
            return _as_output(refusal)
        if begun := changes and active.log.get(f"{key}/begun", Begun):
            return await self._after_a_crash(tool, call, begun)
        if changes:
            file = file_of(tool, call.arguments)
            await active.log.commit(f"{key}/begun", Begun(call.name, file_version(file) if file else None))
        output = await call_tool(tool, call.arguments, self.step_env, versions_read=self._versions_read)
        return self._fit_for_the_model(output)

    async def _after_a_crash(self, tool: Tool, call: ToolCall, begun: Begun) -> Output:
        """Handles a call that a crash cut off. It is repeated only if its file shows that this is safe."""
        if (file := file_of(tool, call.arguments)) and begun.version is not None:
            if (now := file_version(file)) == begun.version:
                return await call_tool(tool, call.arguments, self.step_env, versions_read=self._versions_read)
            if now == version_written(tool, call.arguments):
                output = await call_tool(tool, call.arguments, self.step_env)
                return replace(output, file=output.file and replace(output.file, before=begun.version))
        return Output(OUTCOME_UNKNOWN, is_error=True)

    async def _permit(self, key: str, tool: Tool, call: ToolCall) -> Ran | Failed | None:
        """None if the call needs no approval, or a person has given it."""
        if self.agent.grants.asked.isdisjoint((call.name, tool.source)):
            return None
        text = f"May {self.agent.name} call {call.name} with these arguments?"
        shown = canonical(call.arguments)
        waiting = Waiting(agent=self.agent.name, kind="approve", question=text, preview=shown)
        waiting.tool, waiting.on_reject = call.name, "tells-agent"
        question = GateRequest(self._active, waiting, [call.name, shown], spends_approval=True)
        decision = await question.ask(f"{key}/allowed")
        if isinstance(decision, Failed):
            return decision
        if decision.passes:
            return None
        return Ran(False, reason=f"A person refused this call. {decision.words}".strip())

    async def _send(self, key: str, tool: Tool, call: ToolCall) -> Ran | Failed:
        async def perform(idempotency_key: str) -> Ran:
            output = await call_tool(tool, call.arguments, self.step_env, idempotency_key=idempotency_key)
            return Ran(not output.is_error, output.text, unsure=output.unsure)

        shown = canonical(call.arguments)
        of_any_run = digest(shown.replace(self._active.run.log.id, ""))
        sent = OutwardCall(call.name, of_any_run, shown, declared=tool.source, format_1_digest=digest(shown))
        return await send_once(self._active, key, sent, perform, lambda: self._permit(key, tool, call))

    def _no_such_tool(self, name: str) -> Output:
        known = ", ".join(spec.name for spec in self.specs) or "none"
        causes = "".join(
            f" Note that {tool.spec.description}" for tool in self.tools.values() if tool.unavailable
        )
        return Output(f"You have no tool named {name!r}. Your tools: {known}.{causes}", is_error=True)

    def _fit_for_the_model(self, output: Output) -> Output:
        for attachment in output.attachments:
            endpoint = self._active.run.resources.models.resolve(self.model).endpoint
            if not endpoint.accepts(attachment.media_type):
                cause = f"{attachment.name} is {attachment.media_type}, which {endpoint.name} cannot take."
                return Output(f"{cause}\n{output.text}".strip(), is_error=True)
        return output


def _as_output(ran: Ran | Failed) -> Output | Failed:
    return ran if isinstance(ran, Failed) else Output(ran.reason or ran.output, not ran.passed)


class _Question(msgspec.Struct):
    question: str
    context: str | None = None


def colleagues_of(agent: Agent) -> dict[str, Colleague]:
    def tool_name(name: str) -> str:
        return "consult_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in name)[:56]

    # Two non-ASCII names may give the same tool name. The last keeps it, and the others get a number.
    owners = {tool_name(colleague.name): colleague for colleague in agent.colleagues}
    taken, named = set(owners), {}
    for colleague in agent.colleagues:
        name = tool_name(colleague.name)
        named[name if owners[name].name == colleague.name else unique_name(name, taken)] = colleague
    return named


def specs(agent: Agent) -> list[ToolSpec]:
    found = [
        _spec(
            name, f"Ask {who.name} one question. {who.description}".strip(), question="They see nothing else."
        )
        for name, who in colleagues_of(agent).items()
    ]
    if agent.can_ask_user:
        about = "Ask the user one question, and wait for the answer. At most one a turn."
        found.append(
            _spec(ASK_USER, about, question="What to ask", context="Why you ask, in a few sentences")
        )
    return found


async def consult(active: ActiveStep, key: str, colleague: Colleague, call: ToolCall) -> Output | Failed:
    if isinstance(asked := _read(call), Output):
        return asked
    system = colleague_prompt(colleague, active.date)
    question = "\n\n".join(filter(None, [asked.context, asked.question]))
    answer = await ask_once(active, f"{key}/consult", colleague.name, colleague.model, system, question)
    if isinstance(answer, str):
        return Output(answer)
    if answer.cause in ("final", "spent", "parked"):
        return answer
    return Output(active.run.mask(f"{colleague.name} could not answer: {answer.reason}"), is_error=True)


async def ask_user(active: ActiveStep, key: str, call: ToolCall, *, may_ask: bool) -> Output | Failed:
    if not may_ask:
        return Output("Not asked: one question a turn.", is_error=True)
    if isinstance(asked := _read(call), Output):
        return asked
    waiting = Waiting(
        agent=active.row.record.agent, kind="ask", question=asked.question, preview=asked.context or ""
    )
    waiting.on_reject = "tells-agent"
    decision = await GateRequest(active, waiting, asked).ask(f"{key}/answer")
    if isinstance(decision, Failed):
        return decision
    if decision.passes:
        return Output(decision.words or "(no words)")
    return Output(f"The user declined to answer. {decision.words}".strip(), is_error=True)


def _spec(name: str, description: str, **texts: str) -> ToolSpec:
    properties = {key: {"type": "string", "description": about} for key, about in texts.items()}
    return ToolSpec(name, description, {"type": "object", "properties": properties, "required": ["question"]})


def _read(call: ToolCall) -> _Question | Output:
    try:
        return msgspec.json.decode(call.arguments, type=_Question)
    except msgspec.DecodeError as error:
        return Output(f"Invalid arguments: {error}", is_error=True)
