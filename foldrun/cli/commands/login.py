"""`foldrun login`, for an MCP server that uses OAuth."""

from typing import TYPE_CHECKING

import click

from foldrun.cli.common import workspace_root
from foldrun.diagnostics import CheckFailed, UserError

if TYPE_CHECKING:
    from foldrun.workspace.plan import McpTool


@click.command()
@click.argument("name", metavar="TOOL")
@click.option("--forget", is_flag=True, help="Delete the login, and ask the server to revoke it.")
def login(name: str, forget: bool) -> None:
    """Log in to a remote MCP server, in a browser.

    \b
    Example:
      foldrun login tracker
    """
    import asyncio

    from foldrun.system.paths import logins_folder
    from foldrun.system.secrets import Secrets

    tool, secrets = _remote_server(name), Secrets(workspace_root())
    from foldrun.tools.mcp.oauth import log_in, log_out

    if forget:
        had_login = asyncio.run(log_out(tool, secrets))
        click.echo(f"Logged out of {tool.name}." if had_login else f"You are not logged in to {tool.name}.")
    else:
        asyncio.run(log_in(tool, secrets))
        click.echo(f"Logged in to {tool.name}. The tokens are kept in {logins_folder()}.")


def _remote_server(name: str) -> "McpTool":
    from foldrun.tools.mcp import has_own_credentials
    from foldrun.workspace.names import quoted
    from foldrun.workspace.plan import McpTool
    from foldrun.workspace.resolving.index import Lookup, Workspace
    from foldrun.workspace.resolving.tools import ToolResolver

    workspace = Workspace(workspace_root())
    lookup = Lookup(workspace)
    agent, _, name = name.rpartition("/")
    agents = [each for each in workspace.entries("agent") if not agent or each.name == agent]
    own_folders = [each.own_folder for each in agents]
    folders = own_folders if agent else [None, *own_folders]  # None stands for the workspace's tools
    if not (entry := next(filter(None, (lookup.find("tool", name, folder) for folder in folders)), None)):
        raise UserError(f"no tool is named {quoted(name)}", lookup.hint("tool", name))
    if not (tool := ToolResolver(lookup).resolve(entry)):
        raise CheckFailed(f"the tool {entry.name}", lookup.findings)
    if not (isinstance(tool, McpTool) and tool.url):
        hint = "other tools get a token through secrets:, env: or headers:"
        raise UserError(f"{tool.name} is not an MCP server with a url:", hint)
    if has_own_credentials(tool):
        hint = f"to log in instead, remove them from {tool.span.path}"
        raise UserError(f"{tool.name} has credentials of its own, in headers: or url:", hint)
    return tool
