"""A conversation that a coding CLI holds. It calls its own tools, so one turn is all its work on a prompt."""

import asyncio
import os
import re
import shutil
import time
import uuid
from pathlib import Path

from msgspec.structs import replace

from foldrun.engine.agent.attachments import files_of, with_files_as_text
from foldrun.engine.agent.cli_turn import CliTurn
from foldrun.engine.agent.conversation import Conversation
from foldrun.engine.agent.history import History, transcript
from foldrun.engine.agent.model_calls import charge_lost, reply_to
from foldrun.engine.agent.reply_reuse import ReplyRequest
from foldrun.engine.agent.system_prompt import SystemPrompt
from foldrun.engine.agent.tool_calls import AgentTools
from foldrun.engine.budget import CostRange
from foldrun.engine.job import Failed
from foldrun.engine.replies import without_thinking
from foldrun.engine.run import ActiveStep
from foldrun.engine.steps.files import check_unchanged
from foldrun.journal.events import Answered, Lost, Session, SessionBegan
from foldrun.journal.stored import encode
from foldrun.messages import TEXT, Assistant, Json, Message, Reply, User
from foldrun.runners.base import READ_TOOLS, WRITE_TOOLS, CliCall, GrantedServer, Runner
from foldrun.runners.output import (
    CliReport,
)
from foldrun.system.cli_probe import cli_environment
from foldrun.system.files import folder_version
from foldrun.system.git import git
from foldrun.system.paths import Access, PathRule, logins_folder
from foldrun.system.sandbox.coding_cli import cli_at_work, cli_rules, refuse_keys_in_git
from foldrun.system.sandbox.rules import toolchains
from foldrun.tools.mcp import expanded, server_argv, server_variables
from foldrun.workspace.plan import CliStep, Limits, McpTool
from foldrun.workspace.resolving.runner_calls import planned_call, runner_of

INTERRUPTED = "You were interrupted while working on what follows. Check what is done, then finish it."
PEERS_NAMED = 20
_SLASH_COMMAND = re.compile(r"/([\w.-]+):([\w.-]+)(?=\s|$)")


class CliConversation(Conversation):
    def __init__(
        self, active: ActiveStep, system: SystemPrompt, agent_tools: AgentTools, step: CliStep
    ) -> None:
        super().__init__(active, system, agent_tools)
        self._step, self._runner = step, runner_of(step)
        self._planned = planned_call(step, active.run.plan, active.run.spec.profile)
        self._sent = 0  # how many of the messages the CLI's session already holds

    def begin_with(self, history: History) -> None:
        """Go on from the CLI's own session if it can resume or fork one, and otherwise from a transcript."""
        super().begin_with(history)
        session = history.session
        if session and session.runner == self._runner.name:
            is_own = history.origin.step.without_rounds == self._active.log.key.without_rounds
            # The session is forked if the CLI can fork, except when a flow's loop repeats this same step. A
            # program may later fork its agent from this point, so there the original session must stay
            # unchanged.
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
        content = self._content(tools_refused) if reusable else ""
        if content:
            content += await asyncio.to_thread(self._version_of_files)
        model = encode([self._runner.name, self._planned.model, self._planned.effort, step.session])
        request = ReplyRequest(active, step.agent.name, content, lambda: [model], memory=self._memory)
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
        largest = max((budget.limit for budget in self._active.budgets), default=0)
        return CostRange(0, largest if self._runner.reports_cost else 0)

    def _version_of_files(self) -> str:
        """The CLI reads files with its own tools, so any that it can reach may bear on its reply."""
        policy, grants = self._agent_tools.step_env.policy, self._step.agent.grants
        if not grants.builtin:
            return ""
        # These folders are left out of the version: outputs/, which every run changes, and the definitions of
        # steps, unless the step has a workdir that contains them.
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
        async with cli_at_work(step_env, hides_templates=has_shell and self._runner.hides_templates):
            call = await self._call_for(prompt, tools_refused=tools_refused)
            return await self._take_turn(call, tools_refused)

    async def _take_turn(self, call: CliCall, tools_refused: bool) -> Answered | Failed:
        active, key, began = self._active, self._next_key, time.monotonic()
        if (left_open := active.log.get(f"{key}/session", SessionBegan)) and left_open.id:
            call = replace(call, prompt=f"{INTERRUPTED}\n\n{call.prompt}")
            if self._runner.resumes:
                call = replace(call, session=left_open.id, fork=False, own_session=True)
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
        # The failed turn may still have been billed.
        if report.cost or (report.usage and report.usage.output):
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
        listed = active.job.frame.file
        if reads and listed and any(file.media_type != TEXT for file in files_of(unsent)):
            await check_unchanged(listed, self._agent_tools.step_env)
        reader = self._runner.name if reads else f"{self._runner.name} without the tool Read"
        return await with_files_as_text(
            active.run, unsent, reader, "Open it with your tools." if reads else None
        )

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
        agents = dict.fromkeys(slot.partition("/")[2] for slot in run.spec.slots)
        lines = [f"You are {name}, an agent in the run {run.plan.flow.name}."]
        if agent.description:
            lines.append(f"Your purpose: {agent.description}")
        if peers := [other for other in agents if other != name]:
            lines.append(f"Your peers: {', '.join(peers[:PEERS_NAMED])}.")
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
