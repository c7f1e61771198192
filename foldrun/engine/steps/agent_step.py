"""One attempt at an agent step, and the conversation that it continues from."""

import asyncio
from collections import defaultdict
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from foldrun.engine.agent.conversation import Conversation
from foldrun.engine.agent.history import History, read_history, summarise
from foldrun.engine.agent.system_prompt import SystemPrompt, system_prompt
from foldrun.engine.agent.tool_calls import AgentTools
from foldrun.engine.agent.warm_up import WarmUp
from foldrun.engine.effects import EffectRequest, Effects
from foldrun.engine.job import Done, Failed, Job
from foldrun.engine.markers import GUARDS, Presence, doubts, doubts_left, is_clear, one_a_line, presence
from foldrun.engine.run import ActiveStep, Run, environment_of
from foldrun.engine.steps.files import given_files
from foldrun.engine.steps.first_message import Briefing, first_message, make_briefing
from foldrun.engine.steps.handoff import Handoffs
from foldrun.journal.events import Origin, Summary
from foldrun.journal.keys import StepKey
from foldrun.journal.stored import StepRow, encode
from foldrun.messages import CHARACTERS_A_TOKEN
from foldrun.tools.base import Tool
from foldrun.workspace.plan import AgentStep, CliStep, Document, Marker, own_markers
from foldrun.workspace.resolving.documents import documents_in_scope

# The shortest shared prompt, in characters, for which one item goes first to fill the provider's cache. It is
# about 2,000 tokens, and providers cache no prefix much shorter.
WORTH_WARMING = 8_000


class _Index(Struct, frozen=True):
    """The documents that an agent is told of, and its system prompts, by the tools on offer."""

    documents: tuple[Document, ...]
    systems: dict[tuple[str, ...], SystemPrompt] = {}


class Briefings:
    """What the instances and attempts of one step share."""

    def __init__(self) -> None:
        self.made: dict[tuple[str, tuple[str, ...]], Briefing] = {}  # by agent, and the words said at gates
        self.lock = asyncio.Lock()


class AgentSteps:
    def __init__(self, run: Run, handoffs: Handoffs) -> None:
        self._run, self._handoffs, self._histories = run, handoffs, Histories(run)
        self._documents: dict[Path | None, tuple[int, list[Document]]] = {}
        self._indexes: dict[str, _Index] = {}  # by step, for the steps of fan-outs
        self._warm_ups: defaultdict[str, WarmUp] = defaultdict(WarmUp)  # by step

    async def attempt(self, active: ActiveStep, step: AgentStep, briefings: Briefings) -> Done | Failed:
        run, job = self._run, active.job
        async with briefings.lock:
            if (shared := (step.name, job.gate_words)) not in briefings.made:
                briefings.made[shared] = await make_briefing(run, self._handoffs, job, step)
        briefing, index = briefings.made[shared], self._index(job, step)
        for note in briefing.notes:
            active.note(note)
        step_env = await environment_of(run, job, active.row.record)
        tools: list[Tool] = []
        if not isinstance(step, CliStep):  # a coding CLI has its own tools
            held = partial(self._handoffs.open, job) if briefing.withheld else None
            tools = await run.resources.toolbox.tools_for(step.agent, step_env, index.documents, held)
        for tool in tools:
            if tool.unavailable:
                run.warn(tool.spec.description)
        agent_tools = AgentTools(active, step.agent, step.model, step_env, tools)
        system = self._system(step, index, tuple(agent_tools.tools) or step.agent.grants.builtin, active.date)
        prompt = await first_message(run, job, briefing, active.row.state.feedback)
        if files := await given_files(active, step, step_env):
            prompt = replace(prompt, files=files)
        history = await self._histories.for_step(active, step)
        conversation = _conversation(active, step, system, agent_tools)
        if (job.fan_out or job.frame.item) and not isinstance(step, CliStep):
            prefix = len(system.text) + len(prompt.shared) + (len(encode(history.messages)) if history else 0)
            attached = CHARACTERS_A_TOKEN * sum(file.tokens for file in files if file.shared)
            if prefix + attached >= WORTH_WARMING:
                active.warm_up = self._warm_ups[job.key.without_items]
        if failed := await self._begin(conversation, active, step, history):
            return failed
        ending = await conversation.ask(
            prompt, briefing.parts, step.limits, json=step.json, schema=step.schema
        )
        if isinstance(ending, Done) and not (step.json or run.reads_loosely or conversation.is_given):
            ending = await _with_markers(active, conversation, ending)
        if job.memory and isinstance(ending, Done):
            self._histories.keep(conversation.history())
        return ending

    def _index(self, job: Job, step: AgentStep) -> _Index:
        """Files are listed once for all the items of a step, however much those items write."""
        run, folder, key = self._run, step.agent.folder, job.key.without_items
        if index := self._indexes.get(key):
            return index
        if self._documents.get(folder, (None,))[0] != run.folder.changes:
            documents = documents_in_scope(run.plan.root, run.plan.library, folder)
            self._documents[folder] = run.folder.changes, documents
        index = _Index((*step.agent.skills, *self._documents[folder][1]))
        if job.frame.item:
            self._indexes[key] = index
        return index

    def _system(
        self, step: AgentStep, index: _Index, tools: tuple[str, ...], date: str | None
    ) -> SystemPrompt:
        if tools not in index.systems:
            documents = index.documents if {"open_document", "Read", "Bash"}.intersection(tools) else ()
            system, mask = system_prompt(step.agent, documents, date, tools), self._run.mask
            index.systems[tools] = replace(system, text=mask(system.text), memory=mask(system.memory))
        return index.systems[tools]

    async def _begin(
        self, conversation: Conversation, active: ActiveStep, step: AgentStep, history: History | None
    ) -> Failed | None:
        summary: str | Failed | None = active.job.memory.summary if active.job.memory else None
        if history and step.compact is not None:
            summary = await self._histories.summary(active, step, history)
        if isinstance(summary, Failed):
            return summary
        if summary:
            conversation.begin_with_summary(summary)
        elif history:
            conversation.begin_with(history)
        return None


async def _with_markers(active: ActiveStep, conversation: Conversation, done: Done) -> Done | Failed:
    """Settle which markers the reply gives, and ask once more if it leaves any in doubt."""
    step = active.job.step
    markers = [*active.job.markers, *own_markers(step)]
    found = _clear_markers(markers, done.text)
    if not (unclear := doubts(markers, done.text, any_case=True)):
        return replace(done, markers=found or None)
    asked = _with_other_cases(unclear, markers)
    if isinstance(answer := await conversation.ask_aside(_which_markers(asked)), Failed):
        return replace(answer, report=done.text)
    answer = one_a_line(asked, answer)
    found |= _clear_markers(asked, answer)
    if unclear := doubts_left(asked, answer):
        words = ", ".join(dict.fromkeys(marker.text for marker in unclear))
        if any(marker.option in GUARDS for marker in unclear):
            return Failed(
                f"asked twice, it left unclear whether {words} applies: {answer[:200]!r}", report=done.text
            )
        active.note(
            f"{step.name} was unclear about {words} when asked again, so its first reply's wording decided"
        )
        found |= {m.text: int(presence(m.text, done.text)) for m in _with_other_cases(unclear, asked)}
    return replace(done, markers=found)


def _clear_markers(markers: list[Marker], reply: str) -> dict[str, int]:
    return {m.text: int(Presence.LEADS if is_clear(m.text, reply) else Presence.ABSENT) for m in markers}


def _with_other_cases(unclear: list[Marker], markers: list[Marker]) -> list[Marker]:
    """A doubt about one case is a doubt about all the cases of its group."""
    groups = {marker.group for marker in unclear if marker.option == "case"}
    return [marker for marker in markers if marker in unclear or marker.group in groups]


def _which_markers(markers: list[Marker]) -> str:
    words = list(dict.fromkeys(marker.text for marker in markers))
    cases = list(dict.fromkeys(marker.text for marker in markers if marker.option == "case"))
    at_most_one = (
        f" Give at most one of {', '.join(cases)}." if len({m.group for m in markers if m.group}) == 1 else ""
    )
    none = "a dash" if "none" in map(str.casefold, words) else "NONE"
    return (
        f"Which of these is your verdict: {', '.join(words)}?{at_most_one} Answer with only those words, "
        f"each on its own line, or with {none} if none applies."
    )


def _conversation(
    active: ActiveStep, step: AgentStep, system: SystemPrompt, tools: AgentTools
) -> Conversation:
    if not isinstance(step, CliStep):
        return Conversation(active, system, tools)
    from foldrun.engine.agent.cli_conversation import CliConversation

    return CliConversation(active, system, tools, step)


class Histories:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._kept: dict[Origin, History] = {}
        self._summaries: dict[tuple[StepKey, str], str] = {}
        self._summarising: defaultdict[tuple[StepKey, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    def keep(self, history: History) -> None:
        """A program will likely go on with this conversation, which then need not be read back."""
        self._kept[history.origin] = history

    async def for_step(self, active: ActiveStep, step: AgentStep) -> History | None:
        job, log = active.job, self._run.log
        if job.memory and (origin := job.memory.origin):
            return self._kept.pop(origin, None) or await read_history(log, origin)
        if isinstance(step, CliStep) and job.revision and (own := job.revision.own):
            # A coding CLI revises its work in the session that made it.
            key = own.key.for_item(job.frame.item.index) if own.fanned and job.frame.item else own.key
            for row in await log.rows(key, fanned=False):
                if row.record.result and row.record.agent == step.name:
                    return await read_history(log, origin_of(row))
        if not step.continues:
            return None
        found = await self._latest_of(job, step.continues.rpartition("/")[2])
        if found is None and step.continues != step.name:
            active.note(f"{step.name} started afresh: {step.continues} has no conversation to continue")
        return await read_history(log, origin_of(found)) if found else None

    async def summary(self, active: ActiveStep, step: AgentStep, history: History) -> str | Failed:
        """A summary of the conversation.

        It is stored under the fan-out, if any, so that it is paid for once.
        """
        run, job = self._run, active.job
        owner, key = place = job.fan_out or job.key, f"summary of {history.origin.step}"
        async with self._summarising[place]:
            if place not in self._summaries:
                effects = Effects(job, run.log.step(owner), run.sources) if job.fan_out else active
                summary = await effects.effect(
                    key,
                    EffectRequest(Summary),
                    lambda: summarise(active, "compact/s", step.model, history.messages, step.compact or ""),
                )
                if isinstance(summary, Failed):
                    return summary
                self._summaries[place] = summary.text
        return self._summaries[place]

    async def _latest_of(self, job: Job, agent: str) -> StepRow | None:
        """The agent's latest step in groups that ended before this one began, so timing plays no part."""
        log, item = self._run.log, job.frame.item
        await log.writer.durable()
        levels = job.position.split("/")
        # A position's levels alternate between a place in a flow and the attempt number of the flow nested
        # there. Stepping by two searches each enclosing flow, innermost first.
        for depth in range(len(levels) - 1, -1, -2):
            flow = "".join(f"{level}/" for level in levels[:depth])
            if row := log.journal.latest_step(
                log.number, agent, flow, flow + levels[depth].partition(".")[0]
            ):
                if not (item and row.fan_out):
                    return row
                own = log.journal.step(log.number, StepKey(row.fan_out).for_item(item.index))
                return own if own and own.record.item == item.value and own.record.result else row
        return None


def origin_of(row: StepRow) -> Origin:
    """The conversation of the step's last attempt."""
    return Origin(StepKey(row.record.key), f"a{row.record.attempts}")
