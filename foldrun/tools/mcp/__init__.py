"""MCP servers. This module gives a server's command and variables, and does not import the slow SDK."""

import os
import re
import shlex

from foldrun.diagnostics import UserError
from foldrun.system.run_folder import RunFolder
from foldrun.system.secrets import Secrets
from foldrun.workspace.names import VARIABLE
from foldrun.workspace.plan import McpTool


def expanded(text: str, secrets: Secrets) -> str:
    for name in VARIABLE.findall(text):
        if secrets.is_provider_key(name):
            raise UserError(f"{name} is a model provider's key, which no MCP server is given")
    return secrets.expand(text)


def server_headers(tool: McpTool, secrets: Secrets) -> dict[str, str]:
    return {name: expanded(value, secrets).strip() for name, value in tool.headers.items()}


def has_own_credentials(tool: McpTool) -> bool:
    return "authorization" in map(str.lower, tool.headers) or bool(re.match(r"\w+://[^/]*@", tool.url or ""))


def server_argv(tool: McpTool, run: RunFolder, *, anywhere: bool = False) -> list[str]:
    """The server's command line, with files beside its definition given by their full paths.

    The server starts in the workspace's root. With `anywhere` a coding CLI chooses the folder, so files in
    the root get full paths too.
    """

    def located(word: str) -> str:
        if word.strip("./") and re.search(r"[./]", word):
            for base in (tool.folder, run.root) if anywhere else (tool.folder,):
                if os.path.exists(beside := run.located(base) / word):
                    return str(beside)
        return os.path.expanduser(word) if word.startswith("~/") else word

    run.complete_test_copy()
    command, *args = (located(expanded(word, run.secrets)) for word in (tool.command or "", *tool.args))
    if args or " " not in command or (run.root / command).exists():
        return [command, *args]
    try:
        return [located(word) for word in shlex.split(command)]  # a whole command line
    except ValueError as error:
        raise UserError(
            f"the command of {tool.name} cannot be split into words: {error}", f"see {tool.span.path}"
        ) from error


def server_variables(tool: McpTool, run: RunFolder) -> tuple[dict[str, str], list[str]]:
    """The variables that the server's file declares, and why any of them is withheld."""
    env, withheld = {}, []
    for name, value in ({name: f"${{{name}}}" for name in tool.secrets} | tool.env).items():
        if keys := [key for key in VARIABLE.findall(value) if run.secrets.is_provider_key(key)]:
            withheld.append(f"{keys[0]} is a model provider's key, which no process is given")
        else:
            env[name] = run.secrets.expand(value)
    return env, withheld
