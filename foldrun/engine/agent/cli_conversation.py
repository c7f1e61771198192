"""A conversation that a coding CLI holds. It calls its own tools, so one turn is all its work on a prompt."""

import asyncio
import os
import re
import shutil
import time
import uuid
from pathlib import Path

from msgspec.structs import replace

from foldrun.engine.agent.attachments import as_text, files_of
from foldrun.engine.agent.conversation import Conversation
from foldrun.engine.agent.history import History, transcript
from foldrun.engine.agent.model_calls import ReplyRequest, charge_lost, reply_to
from foldrun.engine.agent.system_prompt import SystemPrompt
from foldrun.engine.agent.tool_calls import AgentTools
from foldrun.engine.budget import CostRange
from foldrun.engine.job import Failed
from foldrun.engine.replies import without_thinking
from foldrun.engine.run import ActiveStep
from foldrun.engine.steps.files import check_unchanged
from foldrun.journal.events import Answered, Lost, Session, SessionBegan
from foldrun.journal.events import Doing as DoingEvent
from foldrun.journal.stored import encode
from foldrun.messages import TEXT, Assistant, Json, Message, Reply, User
from foldrun.runners.base import READ_TOOLS, WRITE_TOOLS, CliCall, GrantedServer, Runner
from foldrun.runners.output import (
    CliReport,
    CliSignal,
    CloseStdin,
    ModelReplied,
    SessionOpened,
    ToolCalled,
    WriteStdin,
)
from foldrun.system.cli_probe import cli_environment
from foldrun.system.files import folder_version
from foldrun.system.git import git
from foldrun.system.paths import Access, PathRule, logins_folder
from foldrun.system.processes import ChildProcess, child_process
from foldrun.system.sandbox.coding_cli import cli_at_work, cli_rules, refuse_keys_in_git
from foldrun.system.sandbox.rules import toolchains
from foldrun.tools.mcp import expanded, server_argv, server_variables
from foldrun.workspace.plan import CliStep, Limits, McpTool
from foldrun.workspace.resolving.runner_calls import planned_call, runner_of

INTERRUPTED = "You were interrupted while working on what follows. Check what is done, then finish it."
PEERS_NAMED = 20
_SLASH_COMMAND = re.compile(r"/([\w.-]+):([\w.-]+)(?=\s|$)")
POLL_SECONDS = 0.1
# How long the CLI may take to exit by itself once its turn is over.
LINGER_SECONDS = 5


class CliConversation(Conversation):
    def __init__(
        self, active: ActiveStep, system: SystemPrompt, agent_tools: AgentTools, step: CliStep
    ) -> None:
        super().__init__(active, system, agent_tools)
        self._step, self._runner = step, runner_of(step)
        self._planned = planned_call(step, active.run.plan, active.run.spec.profile)
        self._sent = 0  # how many of the messages its session holds

    def begin_with(self, history: History) -> None:
        """Go on from the CLI's own session if it can resume or fork one, and otherwise from a transcript."""
        super().begin_with(history)
        session = history.session
        if session and session.runner == self._runner.name:
            is_own = history.origin.step.without_rounds == self._active.log.key.without_rounds
            # Only a flow's loop continues its session without forking it. A program may later fork its agent
            # from this point, so its session must stay as it is.
            fork = self._runner.forks and not (is_own and self._active.run.plan.flow.groups)
            if fork or (is_own and self._can_resume(session)):
                self._go_on_from(session, fork=fork)

    def _can_resume(self, session: Session) -> bool:
        """A CLI that cannot fork ties a session to its folder, which a rerun or a new worktree changes."""
        return self._runner.resumes and (
            self._runner.forks or session.folder == str(self._agent_tools.step_env.cwd)
        )

    def _go_on_from(self, session: Session, *, fork: bool = False) -> None:
        self._sent = len(self.messages)
        self._planned = replace(
            self._planned, session=session.id, carry=session.carry, fork=fork, own_session=True
        )

    async def _call(self, schema: dict[str, Json] | None, tools_refused: bool) -> Answered | Failed:
        active, step = self._active, self._step
        reusable = not (step.may_write or active.log.has(self._next_key) or active.run.replay)
        content = reusable and self._content(tools_refused)
        content = content and content + await asyncio.to_thread(self._version_of_files)
        model = encode([self._runner.name, self._planned.model, self._planned.effort, step.session])
        request = ReplyRequest(active, step.agent.name, content or "", lambda: [model], memory=self._memory)
        request.answered_by = model
        answered = await reply_to(
            active, self._next_key, request, lambda: self._answer(tools_refused), self._price
        )
        if isinstance(answered, Answered):
            self.session, self._cut_by = answered.session, answered.limit
            if self.session and self._can_resume(self.session):
                self._go_on_from(self.session)
                self._sent += 1  # the session also holds the reply, which the caller is about to append
        return answered

    def _price(self) -> CostRange:
        """Prices a turn at the whole budget, since its cost is unknown, so the first turn runs alone."""
        return CostRange(
            0, max((budget.limit for budget in self._active.budgets), default=0) * self._runner.reports_cost
        )

    def _version_of_files(self) -> str:
        """The CLI reads files with its own tools, so any that it can reach may bear on its reply."""
        policy, grants = self._agent_tools.step_env.policy, self._step.agent.grants
        if not grants.builtin:
            return ""
        # Each run changes outputs/ itself. Other steps' definitions matter only if they are in the workdir.
        names = ("outputs",) if policy.workdir else ("outputs", "flows", "agents", "evals")
        own = {policy.root / name for name in names}
        folders = [*policy.document_folders, policy.run / "outputs", policy.workdir or policy.root]
        return encode([grants.builtin, [folder_version(folder, own.__contains__) for folder in folders]])

    async def _answer(self, tools_refused: bool) -> Answered | Failed:
        prompt, step_env = self._prompt_text(await self._unsent()), self._agent_tools.step_env
        tools = set() if tools_refused else {*self._planned.tools} & {"Bash", *READ_TOOLS, *WRITE_TOOLS}
        has_shell = "Bash" in tools or (bool(tools) and self._runner.reads_by_shell)
        if tools and not self._step.trusted:
            await refuse_keys_in_git(step_env, self._runner.name, has_shell=has_shell)
        async with cli_at_work(step_env):
            return await self._take_turn(
                await self._call_for(prompt, tools_refused=tools_refused), tools_refused
            )

    async def _take_turn(self, call: CliCall, tools_refused: bool) -> Answered | Failed:
        active, key, began = self._active, self._next_key, time.monotonic()
        if left_open := (active.log.get(f"{key}/session", SessionBegan) or SessionBegan("")).id:
            again = replace(call, prompt=f"{INTERRUPTED}\n\n{call.prompt}")
            call = (
                replace(again, session=left_open, fork=False, own_session=True)
                if self._runner.resumes
                else again
            )
        turn = CliTurn(active, key, self._runner, call, Limits() if tools_refused else self._step.limits)
        await active.run.log.writer.durable()
        try:
            report = await turn.take(self._environment())
        except asyncio.CancelledError:
            if active.budgets or not active.run.interrupted:
                charge_lost(active, key, Lost(None, None, self._price().worst))
            raise
        finally:
            active.run.folder.changes += 1
        answered = self._as_answer(report, call, turn.limit, time.monotonic() - began)
        if report.error is None or turn.limit:
            return answered
        if report.cost or (report.usage and report.usage.output):  # it failed, but not for free
            charge_lost(active, key, Lost(report.usage, report.cost))
        active.log.write(f"{key}/session", SessionBegan(""))
        return Failed(f"{self._runner.name}: {report.error}", "paused", kind="provider")

    def _as_answer(self, report: CliReport, call: CliCall, limit: str | None, took: float) -> Answered:
        text = "" if limit else self._active.run.mask(without_thinking(report.text))
        session = report.session and Session(self._runner.name, report.session, report.carry, str(call.cwd))
        return Answered(
            Reply(Assistant(text), "paused" if limit else "done", report.usage),
            report.model or call.model or self._runner.name,
            report.cost,
            self._runner.name,
            call.effort,
            round(took, 3),
            session or None,
            limit,
            worst=self._price().worst if report.cost is None else 0,
            memory=self._memory and self._active.run.log.keep(self._memory),
        )

    async def _unsent(self) -> list[Message]:
        """A CLI takes only text. One that can read files is left to open an image or a scan itself."""
        active, unsent = self._active, self.messages[self._sent :]
        reads = "Read" in self._step.agent.grants.builtin
        if (
            reads
            and (listed := active.job.frame.file)
            and any(f.media_type != TEXT for f in files_of(unsent))
        ):
            await check_unchanged(listed, self._agent_tools.step_env)
        taker = self._runner.name if reads else f"{self._runner.name} without the tool Read"
        return await as_text(active.run, unsent, taker, "Open it with your tools." if reads else None)

    def _prompt_text(self, unsent: list[Message]) -> str:
        spoken = max(
            (at + 1 for at, message in enumerate(unsent) if not isinstance(message, User)), default=0
        )
        parts = [f"The conversation so far:\n\n{transcript(unsent[:spoken])}"] if spoken else []
        parts += [text for m in unsent[spoken:] if isinstance(m, User) for text in (m.shared, m.text) if text]
        prompt, instruction = "\n\n".join(parts), self._step.instruction
        if self._turn or not (command := _SLASH_COMMAND.match(instruction)):
            return prompt
        # A CLI recognises a slash command only at the very start of the prompt, so it is moved there.
        spelt = (
            self._runner.slash.format(plugin=command[1], command=command[2]) + instruction[command.end() :]
        )
        before, _, after = prompt.rpartition(instruction)
        return "\n\n".join(filter(None, [spelt, before.removesuffix("Your step:\n").strip(), after.strip()]))

    async def _call_for(self, prompt: str, *, tools_refused: bool) -> CliCall:
        run, step_env, planned = self._active.run, self._agent_tools.step_env, self._planned
        # Sessions are kept in the first run's folder, so that a rerun can continue those that it reuses.
        first_run = run.folder.path.with_name(run.spec.lineage or run.log.id)
        granted = () if tools_refused or run.spec.test else planned.servers
        servers = tuple([await self._connected(server) for server in granted])
        rules = cli_rules(step_env)
        return replace(
            planned,
            prompt=prompt,
            system="\n\n".join(filter(None, [self._identity(), self._opening.system])),
            tools=() if tools_refused else planned.tools,
            servers=servers,
            cwd=step_env.cwd,
            readable=_folders(rules, Access.READ),
            writable=_folders(rules, Access.WRITE),
            locked=_locked(rules),
            hidden=tuple({r.path: r for r in rules if not r.access and r.path.exists()}),
            toolchains=_programs(self._runner),
            entries=_entries,
            settings=_user_settings(self._runner),
            scratch=run.folder.path / "scratch" / uuid.uuid4().hex,
            sessions=first_run / "sessions" / self._runner.name,
            new_session=str(uuid.uuid4()),
        )

    def _identity(self) -> str:
        agent, run, step_env = self._step.agent, self._active.run, self._agent_tools.step_env
        if agent.replaces_system_prompt:
            return ""
        name = self._active.row.record.agent
        peers = list(
            dict.fromkeys(slot.partition("/")[2] for slot in run.spec.slots if slot.partition("/")[2] != name)
        )
        lines = [f"You are {name}, an agent in the run {run.plan.flow.name}."]
        lines += [f"Your purpose: {agent.description}"] * bool(agent.description)
        lines += [f"Your peers: {', '.join(peers[:PEERS_NAMED])}."] * bool(peers)
        if step_env.policy.workdir:
            lines.append(
                f"Here, outputs/ means {run.folder.outputs}, and workspace/ means {step_env.policy.root}."
            )
            status = git(step_env.cwd, "--no-optional-locks", "status", "--porcelain", "--branch")
            if not status.returncode and status.stdout:
                branch, *changed = status.stdout.splitlines()
                lines.append(
                    f"Git: on {branch.removeprefix('## ')}, with {len(changed)} uncommitted changes."
                )
        return "\n".join(lines)

    async def _connected(self, server: GrantedServer) -> GrantedServer:
        tool = next(
            t for t in self._step.agent.grants.declared if isinstance(t, McpTool) and t.name == server.name
        )
        folder = self._active.run.folder
        headers = {name: expanded(value, folder.secrets) for name, value in server.headers.items()}
        if tool.url and logins_folder().is_dir():
            from foldrun.tools.mcp.oauth import login_headers

            headers |= await login_headers(tool, folder.secrets)
        return replace(
            server,
            command=tuple(server_argv(tool, folder, anywhere=True)) if tool.command else (),
            env=server_variables(tool, folder)[0],
            url=server.url and expanded(server.url, folder.secrets),
            headers=headers,
        )

    def _environment(self) -> dict[str, str]:
        secrets, own = self._active.run.folder.secrets, cli_environment(self._runner)
        for name in own:
            if re.search(r"KEY|TOKEN|SECRET", name):
                secrets.protect(own[name])
        return self._agent_tools.step_env.environment(())[0] | own


def _programs(runner: Runner) -> tuple[Path, ...]:
    found = (*toolchains(os.environ.get("PATH", "")), *_installation(runner))
    return tuple(dict.fromkeys(path.resolve() for path in found))


def _installation(runner: Runner) -> list[Path]:
    """The CLI's own files, which must be readable since it may start itself again inside its sandbox.

    For an npm install that is all of node_modules, since the native program is in a sibling package.
    """
    if not (found := shutil.which(runner.program)):
        return []
    program = Path(found).resolve()
    return [next((folder for folder in reversed(program.parents) if folder.name == "node_modules"), program)]


def _user_settings(runner: Runner) -> str:
    file = runner.settings_file(os.environ) if runner.settings_file else None
    return file.read_text(encoding="utf-8", errors="replace") if file and file.is_file() else ""


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.is_symlink())


def _locked(rules: list[PathRule]) -> tuple[Path, ...]:
    writable = _folders(rules, Access.WRITE)
    fixed = (rule.path for rule in rules if rule.access is Access.READ)
    return tuple(path for path in fixed if any(parent in writable for parent in path.parents))


def _folders(rules: list[PathRule], access: Access) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(rule.path for rule in rules if rule.access is access and rule.path.is_dir()))


class CliTurn:
    def __init__(self, active: ActiveStep, key: str, runner: Runner, call: CliCall, limits: Limits) -> None:
        self._active, self._key, self._runner, self._call, self._limits = active, key, runner, call, limits
        self._reader = runner.reader(call)
        self._turns = self._tool_calls = 0
        self._closed_at: float | None = None
        self.limit: str | None = None  # the soft limit that ended it

    async def take(self, env: dict[str, str]) -> CliReport:
        command, scratch = self._runner.command(self._call), self._call.scratch
        try:
            scratch.mkdir(parents=True, mode=0o700)  # its settings files may hold secrets
            self._call.sessions.mkdir(parents=True, exist_ok=True)
            for file, text in command.files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text, encoding="utf-8")
            async with child_process(command.argv, self._call.cwd, env | command.env) as process:
                process.write(command.stdin)
                if not command.interactive:
                    process.close_stdin()
                await self._follow(process)
            await self._read(process, 0)
            report = self._reader.report(
                0 if self._closed_at and process.code < 0 else process.code, process.stderr, _text_of
            )
            return replace(report, error="it printed a line of over 32 MB") if process.overflowed else report
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    async def _follow(self, process: ChildProcess) -> None:
        while not process.is_over:
            await self._read(process, POLL_SECONDS)
            if self._closed_at is not None:
                if time.monotonic() > self._closed_at + LINGER_SECONDS:
                    return
            elif not process.is_over:
                if limit := self._limit_passed():
                    self.limit = limit
                    return
                await self._pass_steering_on(process)

    async def _read(self, process: ChildProcess, patience: float) -> None:
        for line in await process.lines(patience):
            for signal in self._reader.line(line):
                self._act_on(signal, process)

    def _act_on(self, signal: CliSignal, process: ChildProcess) -> None:
        active = self._active
        match signal:
            case ToolCalled():
                self._tool_calls += 1
                active.doing(signal.tool)
                active.log.write("", DoingEvent(active.run.mask(f"{signal.tool} {signal.detail}".strip())))
            case ModelReplied():
                self._turns += 1
            case SessionOpened():
                active.log.write(f"{self._key}/session", SessionBegan(signal.session))
            case WriteStdin():
                process.write(signal.text)
            case CloseStdin():
                self._closed_at = time.monotonic()
                process.close_stdin()

    def _limit_passed(self) -> str | None:
        """foldrun cannot pause a CLI between its turns, so a limit stops it only after it has been passed."""
        limits = self._limits
        for name, used, most in (
            ("max-turns", self._turns, limits.max_turns),
            ("max-tool-calls", self._tool_calls, limits.max_tool_calls),
            ("wrap-up-after", self._active.age, limits.wrap_up_after),
        ):
            if most is not None and used > most:
                return f"{name}: {most:g}"
        return None

    async def _pass_steering_on(self, process: ChildProcess) -> None:
        heard = self._active.unheard() if self._runner.steers else None
        if heard and (write := self._reader.steer(heard.text)):
            await self._active.hear(f"{self._key}/heard-{heard.ids[0]}", heard)
            process.write(write.text)
            self._reader.steered()


def _text_of(file: Path) -> str | None:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else None
