"""What foldrun adds to a coding CLI's own sandbox: the rules to give it, and checks before and after."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from foldrun.diagnostics import UserError
from foldrun.system.credentials import has_key_name, secrets_in_git_config
from foldrun.system.git import Repository, included_configs, ls_files
from foldrun.system.key_history import refuse_readable_keys
from foldrun.system.paths import GIT_CONTROLS, Access, PathRule, is_under
from foldrun.system.sandbox.bubblewrap import undo_writes
from foldrun.system.sandbox.links import links_checked
from foldrun.system.sandbox.rules import SandboxRules
from foldrun.system.sandbox.tracked_keys import skipped_by_git
from foldrun.system.step_environment import StepEnvironment
from foldrun.system.worktrees import borrowed_by, source_of


def cli_rules(step_env: StepEnvironment) -> list[PathRule]:
    """The path policy for the CLI's sandbox, widened so that git works there."""
    policy = step_env.policy
    # A sandbox fails on a rule for a path below a file, and a worktree's .git is a file.
    rules = [rule for rule in policy.rules if not rule.path.parent.is_file()]
    if not (repository := step_env.repository()):
        return rules
    # Each git folder gets its own rule, since Codex otherwise makes it read-only.
    git_folders = (repository.common, repository.own)
    read_only = borrowed_by(repository.common, policy.run)
    read_only += [*_git_controls(repository), *filter(policy.access, included_configs(repository))]
    if (repository.top / ".git").is_file():
        read_only.append(repository.top / ".git")
    if repository.top != policy.workdir and not policy.access(repository.top):
        read_only.append(repository.top)
    return [
        *(rule for rule in rules if not is_under(rule.path, *git_folders)),
        *(PathRule(folder, policy.access(step_env.cwd)) for folder in git_folders),
        # Missing paths get no rule, since the sandbox would create a placeholder there that git cannot read.
        *(PathRule(path, Access.READ) for path in read_only if path.exists()),
    ]


async def refuse_keys_in_git(step_env: StepEnvironment, cli: str, *, has_shell: bool) -> None:
    """Raise if git's config or history holds a secret. A CLI's sandbox can hide only whole files."""
    if not (step_env.sandbox and (repository := step_env.repository())):
        return
    config, run = repository.common / "config", step_env.policy.run
    if any(secrets_in_git_config(config)):
        raise UserError(
            f"{config} holds a credential, which cannot be kept from {cli}",
            "add worktree: true, or move the credential to a credential helper",
        )
    if has_shell:
        await asyncio.to_thread(refuse_readable_keys, source_of(repository, run), run, cli)


@asynccontextmanager
async def cli_at_work(step_env: StepEnvironment, *, hides_templates: bool) -> AsyncIterator[None]:
    """Surrounds a CLI's turn. The CLI confines its commands, and what they leave is checked as for `Bash`."""
    run_folder, notes = step_env.run_folder, list[str]()
    try:
        async with step_env.process_slot():
            # The CLI itself and its MCP servers are not sandboxed, so they could follow a link that a
            # sandboxed command left.
            run_folder.remove_stray_links()
            with run_folder.running_a_process(), ExitStack() as stack:
                if sys.platform != "win32":
                    _guard_turn(stack, step_env, hides_templates, notes)
                yield
    finally:
        for note in notes:
            run_folder.warn(note)


def _guard_turn(stack: ExitStack, step_env: StepEnvironment, hides_templates: bool, notes: list[str]) -> None:
    run_folder, repository = step_env.run_folder, step_env.repository()
    rules = SandboxRules(step_env.policy, ()) if step_env.sandbox else None
    hidden = list(rules.tracked_keys) if rules else []
    # This CLI's sandbox also hides templates such as .env.example. Git must skip them too, or `git commit -a`
    # would fail on a file that it cannot open.
    if repository and hides_templates:
        hidden += filter(has_key_name, ls_files(repository.top))
    stack.enter_context(skipped_by_git(repository, hidden, run_folder.path))
    if rules:
        stack.enter_context(undo_writes(_git_controls(repository), run_folder.path / "refused", notes))
        stack.enter_context(links_checked(rules, run_folder.environment["PATH"], notes))


def _git_controls(repository: Repository | None) -> list[Path]:
    folders = {repository.common, repository.own} if repository else ()
    return sorted(folder / name for folder in folders for name in GIT_CONTROLS)
