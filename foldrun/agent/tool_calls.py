"""The tool calls of one turn: journaled before and after, and never made twice."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import groupby

import msgspec

from foldrun.agent.context import Failed, Seat
from foldrun.agent.model_calls import ask_once
from foldrun.agent.system_prompt import colleague_prompt
from foldrun.messages import ToolCall, ToolResult, ToolSpec
from foldrun.system.bench import Bench
from foldrun.tools.base import Output, Tool
from foldrun.tools.calling import call_tool, only_reads
from foldrun.workspace.plan import Agent, ModelChoice, Persona

OUTCOME_UNKNOWN = (
    "The run was interrupted during this call, so its outcome is unknown: it may or may not have taken "
    "effect. Check before you repeat it."
)


class _Question(msgspec.Struct):
    question: str


class Kit:
    """Everything that one agent may call."""

    def __init__(self, agent: Agent, model: ModelChoice, bench: Bench, tools: Sequence[Tool]) -> None:
        self.model = model
        self.bench = bench
        self.web_search = "WebSearch" in agent.grants.builtin
        self.tools = {tool.spec.name: tool for tool in tools}
        colleagues = {consult_name(colleague.name): colleague for colleague in agent.colleagues}
        self.colleagues = {name: who for name, who in colleagues.items() if name not in agent.grants.denied}
        self.specs = (*(tool.spec for tool in tools), *_consult_specs(self.colleagues))

    async def answer(self, seat: Seat, turn_key: str, calls: Sequence[ToolCall]) -> list[ToolResult] | Failed:
        """Results in the order of the calls. Neighbouring calls that change nothing run at once."""
        results: list[ToolResult] = []
        for harmless, run in groupby(enumerate(calls), lambda pair: self._is_harmless(pair[1])):
            keyed = [(f"{turn_key}/c{index}", call) for index, call in run]
            for batch in [keyed] if harmless else [[pair] for pair in keyed]:
                for result in await self._at_once(seat, batch):
                    if isinstance(result, Failed):
                        return result
                    results.append(result)
        return results

    def _is_harmless(self, call: ToolCall) -> bool:
        tool = self.tools.get(call.name)
        return tool is None or only_reads(tool, call.arguments)

    async def _at_once(self, seat: Seat, batch: list[tuple[str, ToolCall]]) -> list[ToolResult | Failed]:
        if len(batch) == 1:
            return [await self._call(seat, *batch[0])]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._call(seat, key, call)) for key, call in batch]
        return [task.result() for task in tasks]

    async def _call(self, seat: Seat, key: str, call: ToolCall) -> ToolResult | Failed:
        if (recorded := seat.log.get(key, ToolResult)) is not None:
            return recorded
        seat.doing(call.name)
        output = await self._perform(seat, key, call)
        if isinstance(output, Failed):
            return output
        result = ToolResult(call.id, output.text, output.is_error, output.attachments)
        await seat.log.commit(key, "result", result)
        return result

    async def _perform(self, seat: Seat, key: str, call: ToolCall) -> Output | Failed:
        if colleague := self.colleagues.get(call.name):
            return await _consult(seat, key, colleague, call)
        tool = self.tools.get(call.name)
        if tool is None:
            known = ", ".join(spec.name for spec in self.specs) or "none"
            causes = "".join(f" Note that {t.spec.description}" for t in self.tools.values() if t.unavailable)
            return Output(
                f"You have no tool named {call.name!r}. Your tools: {known}.{causes}", is_error=True
            )
        if not only_reads(tool, call.arguments):
            if seat.log.has(f"{key}/begun"):
                return Output(OUTCOME_UNKNOWN, is_error=True)
            await seat.log.commit(f"{key}/begun", "intent", call.name)
        return self._fit_for_the_model(seat, await call_tool(tool, call.arguments, self.bench))

    def _fit_for_the_model(self, seat: Seat, output: Output) -> Output:
        for attachment in output.attachments:
            endpoint = seat.run.models.resolve(self.model).endpoint
            if not endpoint.accepts(attachment.media_type):
                cause = f"{attachment.name} is {attachment.media_type}, which {endpoint.name} cannot take."
                return Output(f"{cause}\n{output.text}".strip(), is_error=True)
        return output


def consult_name(colleague: str) -> str:
    return "consult_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in colleague)[:56]


def _consult_specs(colleagues: Mapping[str, Persona]) -> list[ToolSpec]:
    question = {"type": "string", "description": "The whole question: they see nothing else."}
    parameters = {"type": "object", "properties": {"question": question}, "required": ["question"]}
    return [
        ToolSpec(name, f"Ask {who.name} one question. {who.description}".strip(), parameters)
        for name, who in colleagues.items()
    ]


async def _consult(seat: Seat, key: str, colleague: Persona, call: ToolCall) -> Output | Failed:
    try:
        question = msgspec.json.decode(call.arguments, type=_Question).question
    except msgspec.DecodeError as error:
        return Output(f"Invalid arguments: {error}", is_error=True)
    system = colleague_prompt(colleague, seat.run.spec.date)
    answer = await ask_once(seat, f"{key}/consult", colleague.model, system, question)
    if isinstance(answer, str):
        return Output(answer)
    if answer.cause == "final":
        return answer
    return Output(seat.run.secrets.mask(f"{colleague.name} could not answer: {answer.reason}"), is_error=True)
