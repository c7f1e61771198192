"""The agent loop. On a resume it reads its turns from the journal until it reaches a new one."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import count

from msgspec import Raw
from msgspec.structs import replace

from foldrun.engine.agent.attachments import files_of
from foldrun.engine.agent.history import NOT_RUN, History, summarise, without_reasoning
from foldrun.engine.agent.model_calls import EMPTY, call_model, model_parts, why_unusable
from foldrun.engine.agent.reply_reuse import GIVEN
from foldrun.engine.agent.system_prompt import SystemPrompt
from foldrun.engine.agent.tool_calls import AgentTools
from foldrun.engine.effects import EffectRequest, Parts
from foldrun.engine.job import Done, Failed
from foldrun.engine.replies import read_value
from foldrun.engine.run import ActiveStep
from foldrun.journal.events import Answered, Opened, Opening, Origin, Reused, Said, Session, Summary
from foldrun.journal.stored import decode, digest, encode
from foldrun.messages import (
    Assistant,
    Json,
    Message,
    ModelRequest,
    Reply,
    StoredFile,
    ToolCall,
    ToolResult,
    User,
)
from foldrun.tools.call import canonical
from foldrun.workspace.plan import REPAIRS, Limits

# A provider that pauses a turn this often in a row is stuck, not working.
PAUSES = 20
# How often one call may give the same result before the agent is told so, and before it is wrapped up.
REPEATS_TOLD, MOST_REPEATS = 5, 20
GO_ON = "Your reply was empty. Go on with the task, or give your answer."
REPEATING = (
    "You have called {tool} {times} times with the same arguments and result. Do something else, or finish."
)
TOO_LARGE = (
    "The step's first message does not fit the model's window, and foldrun cuts nothing. Use `fold:` to take "
    "the previous group's replies in parts, `context: previous`, or a model with a larger window."
)
SHARE_TOO_LARGE = (
    "This share does not fit. A smaller `fold:` may, and `fold: true` tries smaller ones itself."
)
FILE_TOO_LARGE = "{} does not fit the model's window. Split it, or use a model with a larger window."
WRAP_UP = "You have reached a limit and can call no more tools. Report what you have done and what is left."


# These tools are offered or not depending on the workspace's files, which a run itself adds to. They are left
# out of the conversation's digest, and reply_reuse.py decides when gaining `open_document` matters. With
# `reuse:` they always count.
_UNSTEADY_TOOLS = ("open_document", "remember")


class Conversation:
    def __init__(self, active: ActiveStep, system: SystemPrompt, agent_tools: AgentTools) -> None:
        self._active, self._key, self._agent_tools = active, active.attempt, agent_tools
        self._turn = 0
        self.messages: list[Message] = []
        self._digest = _MessagesDigest(active.run.log.id)
        self._prompt = User("")
        # The files attached to the step's prompt, which are kept when the conversation is compacted.
        self._files: tuple[StoredFile, ...] = ()
        self._reused: Reused | None = None  # where a rerun found the last reply
        # True if an eval supplied the last reply. Asking again would only return the same reply.
        self.is_given = False
        self.session: Session | None = None  # set only when the agent is a coding CLI
        self._cut_by: str | None = None  # a limit that was met inside the last turn
        self._opened, self._opening, self._memory = self._open(system)
        active.opening_digest = self._opened.digest

    def begin_with(self, history: History) -> None:
        if not self._active.log.has(key := f"{self._key}/origin"):
            self._active.log.write(key, history.origin)
        is_same = history.opening == self._opened.opening
        self.messages = list(history.messages) if is_same else without_reasoning(history.messages)

    def history(self) -> History:
        origin = Origin(self._active.log.key, self._key)
        return History(origin, self._opened.opening, tuple(self.messages), self.session)

    def begin_with_summary(self, summary: str) -> None:
        self._say(
            "earlier", User("Go on from there.", shared=f"A summary of the conversation so far:\n{summary}")
        )

    async def ask(
        self, prompt: User, parts: Parts, limits: Limits, *, json: bool, schema: dict[str, Json] | None
    ) -> Done | Failed:
        allowance = _Allowance(limits, self._active.age - self._active.row.state.worked)
        self._files = prompt.files
        if prompt.files:  # a conversation that is continued may hold them already
            held = set(files_of(self.messages))
            prompt = replace(prompt, files=tuple(file for file in prompt.files if file not in held))
        self._prompt = self._say("prompt", prompt, parts)
        repairs = REPAIRS
        while True:
            answer = await self._work(allowance, schema)
            if isinstance(answer, Failed) or not json:
                return answer
            value = read_value(answer.text, schema)
            if isinstance(value, Done) or not repairs:
                return value
            repairs -= 1
            self._say("repair", User(f"Not accepted: {value.reason}\nSend the corrected JSON value."))

    async def ask_aside(self, question: str) -> str | Failed:
        """One more turn, with no tools. An empty reply is an answer too."""
        self._say("aside", User(question))
        reply = await self._next_reply(tools_refused=True)
        if isinstance(reply, Failed):
            return "" if reply.reason == EMPTY else reply
        self.messages += [ToolResult(call.id, NOT_RUN, True) for call in reply.message.calls]
        return Failed("it called a tool instead of answering") if reply.message.calls else reply.message.text

    async def _work(self, allowance: "_Allowance", schema: dict[str, Json] | None) -> Done | Failed:
        """Take turns until the model answers without calling a tool."""
        paused: list[str] = []
        while True:
            reply = await self._next_reply(schema=schema)
            allowance.turns += 1
            if isinstance(reply, Failed):
                # Claude sometimes gives an empty reply after a tool result, as if its turn were over. It
                # continues only after a user message, so one is sent.
                stalled = reply.reason == EMPTY and isinstance(self.messages[-1], ToolResult)
                if not stalled or self._active.run.reads_loosely:
                    return reply
                self._say("go-on", User(GO_ON))
            elif reply.message.calls:
                paused.clear()
                if failed := await self._answer_calls(reply.message.calls, allowance):
                    return failed
            elif reply.stop != "paused":
                return Done("".join([*paused, reply.message.text]))
            elif len(paused) < PAUSES:
                paused.append(reply.message.text)
            else:
                return Failed(f"the provider paused the turn {PAUSES} times without finishing it")
            if limit := self._cut_by or allowance.reached() or self._overdue(allowance):
                return await self._wrap_up(limit, allowance.limits.wrap_up)

    async def _next_reply(
        self, *, schema: dict[str, Json] | None = None, tools_refused: bool = False
    ) -> Reply | Failed:
        answered = await self._call_within_the_window(schema, tools_refused)
        if isinstance(answered, Failed):
            return answered
        self._turn += 1
        self._reused, self.is_given = answered.reused, answered.model == GIVEN
        record = self._active.row.record
        record.model, record.effort = answered.model, answered.effort
        if unusable := why_unusable(answered.reply):
            return unusable
        self.messages.append(answered.reply.message)
        return answered.reply

    async def _call_within_the_window(
        self, schema: dict[str, Json] | None, tools_refused: bool
    ) -> Answered | Failed:
        compacted = self._active.has(f"{self._next_key}/compacted")
        await self._listen("heard", listening=not compacted)
        if not compacted:
            answered = await self._call(schema, tools_refused)
            if not (isinstance(answered, Failed) and answered.overflow):
                return answered
            if len(self.messages) == 1 and self._files:
                names = ", ".join(file.name for file in self._files)
                return replace(answered, reason=f"{answered.reason}\n{FILE_TOO_LARGE.format(names)}")
            if len(self.messages) == 1:
                advice = SHARE_TOO_LARGE if self._active.job.share else TOO_LARGE
                return replace(answered, reason=f"{answered.reason}\n{advice}")
        if failed := await self._compact():
            return failed
        await self._listen("heard-later", listening=True)
        return await self._call(schema, tools_refused)

    async def _listen(self, purpose: str, *, listening: bool) -> None:
        """Adds this turn's steering messages: those in the journal and, with `listening`, new ones."""
        active = self._active
        for index in count():
            key = f"{self._next_key}/{purpose}{index}"
            is_live = listening and not (active.run.replay or active.has(self._next_key))
            if not (active.has(key) or (is_live and active.unheard())):
                return
            self.messages.append(User(await active.hear(key)))

    async def _compact(self) -> Failed | None:
        """Replace the conversation with the step's own prompt and a summary of the rest."""
        active, prompt = self._active, self._prompt

        async def perform() -> Summary | Failed:
            rest = [message for message in self.messages if message is not prompt]
            summary = await summarise(active, f"{self._next_key}/s", self._agent_tools.model, rest)
            if isinstance(summary, Failed):
                return summary
            parts = [prompt.shared, prompt.text, f"A summary of the conversation so far:\n{summary.text}"]
            return Summary("\n\n".join(filter(None, parts)), self._files)

        summary = await active.effect(f"{self._next_key}/compacted", EffectRequest(Summary), perform)
        if isinstance(summary, Failed):
            return summary
        active.note(f"{self._agent_tools.agent.name} outgrew its model's window, and was compacted")
        self.messages = [User(summary.text, files=summary.files)]
        return None

    async def _call(self, schema: dict[str, Json] | None, tools_refused: bool) -> Answered | Failed:
        tools = self._agent_tools
        request = ModelRequest(
            model="",
            system=self._opening.system,
            messages=self.messages,
            tools=self._opening.tools,
            tools_refused=tools_refused,
            schema=schema,
            web_search=tools.web_search,
        )
        content = self._content(tools_refused)
        return await call_model(
            self._active, self._next_key, tools.agent.name, tools.model, request, content, memory=self._memory
        )

    def _content(self, tools_refused: bool) -> str:
        """A digest of the next request. Empty for a conversation that a format 1 journal began."""
        opening = self._opened.digest
        return opening and f"{opening}{self._digest.of(self.messages)}{tools_refused}"

    async def _answer_calls(self, calls: tuple[ToolCall, ...], allowance: "_Allowance") -> Failed | None:
        self._active.save()
        allowed = allowance.take_calls(len(calls))
        results = await self._agent_tools.answer(f"{self._key}/t{self._turn}", calls[:allowed], self._reused)
        if isinstance(results, Failed):
            return results
        self.messages += results
        self.messages += [ToolResult(call.id, NOT_RUN, True) for call in calls[allowed:]]
        # A format 1 recording has no warning about repeated calls, so its replay must not add one.
        if self._active.run.reads_loosely:
            return None
        for call, result in zip(calls, results, strict=False):
            if allowance.count_repeat(call, result) == REPEATS_TOLD:
                self._say(f"repeating-{call.id}", User(REPEATING.format(tool=call.name, times=REPEATS_TOLD)))
        return None

    def _overdue(self, allowance: "_Allowance") -> str | None:
        seconds = allowance.limits.wrap_up_after
        if seconds is None:
            return None
        # A resumed run wraps up where the journal says that it did before, whatever the clock says now.
        # Otherwise the conversation could differ from the recorded one.
        has, late = self._active.has, self._active.age - allowance.began > seconds
        if has(f"{self._next_key}/wrap-up") or (late and not has(self._next_key)):
            return f"wrap-up-after: {seconds:g}s"
        return None

    async def _wrap_up(self, limit: str, words: str | None) -> Failed:
        self._say("wrap-up", User(words or WRAP_UP), {"wrap-up": words or ""})
        reply = await self._next_reply(tools_refused=True)
        if isinstance(reply, Failed):
            if reply.cause != "work":
                return reply
            return Failed(f"reached its limit ({limit}); {reply.reason}", kind="limit")
        self.messages += [ToolResult(call.id, NOT_RUN, True) for call in reply.message.calls]
        return Failed(f"reached its limit ({limit})", report=reply.message.text or None, kind="limit")

    @property
    def _next_key(self) -> str:
        return f"{self._key}/t{self._turn + 1}"

    def _open(self, system: SystemPrompt) -> tuple[Opened, Opening, str]:
        """The system prompt, tools and index of memory/. They are stored, so that a resume sends the same."""
        active, tools, key = self._active, self._agent_tools, f"{self._key}/opening"
        log = active.run.log
        if opened := active.log.get(key, Opened):
            memory = opened.memory and log.text(opened.memory)
            return opened, decode(log.text(opened.opening), Opening), memory
        active.compare(key, lambda: model_parts(tools.model) | tools.parts() | system.parts)
        steady = [spec for spec in tools.specs if active.reuse or spec.name not in _UNSTEADY_TOOLS]
        denied = [name for name in _UNSTEADY_TOOLS if name in tools.agent.grants.denied]
        # Steps with `reuse:` are not told the date. This marker gives them a different digest, so they never
        # reuse a reply to a prompt that had a date.
        undated = () if active.date else ("undated",)
        prompt = _digest_of(log.id, system.steady, *undated)
        opened = Opened(
            log.keep(_as_stored(system.text, encode(tools.specs))),
            f"{prompt} {_digest_of(log.id, encode([steady, tools.web_search, *denied]))}",
            system.memory and log.keep(system.memory),
        )
        active.log.write(key, opened)
        return opened, Opening(system.text, tools.specs), system.memory

    def _say(self, purpose: str, message: User, parts: Parts | None = None) -> User:
        active, key = self._active, f"{self._next_key}/{purpose}"
        if said := active.log.get(key, Said):
            message = User(said.text, said.shared and active.run.log.text(said.shared), said.files)
        else:
            message = replace(message, text=active.run.mask(message.text))
            active.compare(key, partial(dict, parts or {}))
            shared = message.shared and active.run.log.keep(message.shared)
            active.log.write(key, Said(message.text, shared, message.files))
        self.messages.append(message)
        return message


@lru_cache(64)
def _as_stored(system: str, tools: str) -> str:
    """Encoded once for all the instances of a fan-out."""
    return encode({"system": system, "tools": Raw(tools)})


@lru_cache(64)
def _digest_of(run_id: str, *texts: str) -> str:
    """Hashed once for all the instances of a fan-out."""
    return digest(encode(texts).replace(run_id, ""), 12)


class _MessagesDigest:
    """A digest of a growing conversation, which hashes each message once. The run's id is no part of it."""

    def __init__(self, run_id: str) -> None:
        self._run_id, self._hash, self._count = run_id, blake2b(), 0
        self._messages: Sequence[Message] = ()

    def of(self, messages: Sequence[Message]) -> str:
        if messages is not self._messages:
            self._messages, self._hash, self._count = messages, blake2b(), 0
        for message in messages[self._count :]:
            if isinstance(message, User) and message.shared:
                message = replace(message, shared=_digest_of(self._run_id, message.shared))
            elif isinstance(message, Assistant):
                message = Assistant(message.text, message.calls)
            self._hash.update(encode(message).replace(self._run_id, "").encode())
        self._count = len(messages)
        return self._hash.hexdigest()


class _Allowance:
    """The turns, tool calls and repeated calls so far in one `ask`, counted against the step's limits."""

    def __init__(self, limits: Limits, began: float) -> None:
        self.limits, self.began = limits, began
        self.turns = self._calls = self._most_repeats = 0
        self._repeats: Counter[tuple[str, str, ToolResult]] = Counter()

    def count_repeat(self, call: ToolCall, result: ToolResult) -> int:
        """How often this call has now given this result."""
        self._repeats[same := (call.name, canonical(call.arguments), replace(result, call_id=""))] += 1
        self._most_repeats = max(self._most_repeats, self._repeats[same])
        return self._repeats[same]

    def take_calls(self, wanted: int) -> int:
        most = self.limits.max_tool_calls
        allowed = wanted if most is None else min(wanted, max(0, most - self._calls))
        self._calls += wanted
        return allowed

    def reached(self) -> str | None:
        limits = self.limits
        if limits.max_turns is not None and self.turns >= limits.max_turns:
            return f"max-turns: {limits.max_turns}"
        if limits.max_tool_calls is not None and self._calls > limits.max_tool_calls:
            return f"max-tool-calls: {limits.max_tool_calls}"
        if limits.max_turns is None and self._most_repeats >= MOST_REPEATS:
            return f"one call gave the same result {MOST_REPEATS} times; set `max-turns` to allow that"
        return None
