"""`foldrun serve` with its `token`, `worker`, `lsp` and `mcp`: the commands that run as servers."""

import os
import re
import time
from importlib.util import find_spec

import click

from foldrun.catalog.models import SIZES
from foldrun.cli.common import json_option, open_journal, print_json, workspace_root
from foldrun.cli.view import Screen, one_line
from foldrun.diagnostics import UserError, missing_extra


@click.command()
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8420, help="The port to listen on; 0 picks a free one."
)
@click.option("--allow-host", "names", metavar="NAME", multiple=True, help="A proxy's name for this server.")
@click.option(
    "--public-url",
    metavar="URL",
    envvar="FOLDRUN_PUBLIC_URL",
    help="Where people reach this server, for the links in notifications. Its host is allowed too.",
)
def serve(host: str, port: int, names: tuple[str, ...], public_url: str | None) -> None:
    """Serve the console and the API, and fire triggers.

    \b
    Example:
      foldrun serve --port 8420
    """
    if not all(map(find_spec, ("starlette", "uvicorn", "sse_starlette"))):
        raise missing_extra("server")
    if any("/" in name for name in names):
        raise UserError("--allow-host takes a name, not a URL", "such as flows.example.com")
    if public_url:
        if not (found := re.fullmatch(r"https?://([^\s/?#@]+)/?", public_url)):
            raise UserError("--public-url takes an address with no path", "such as https://flows.example.com")
        os.environ["FOLDRUN_PUBLIC_URL"], names = public_url, (*names, found[1])
    from foldrun.server.app import listen

    listen(workspace_root(), host, port, names)


@click.group()
def token() -> None:
    """Create, list and revoke the server's tokens, and make sign-in links.

    \b
    Example:
      foldrun token create ci --scope run --scope read --flow weekly
    """


@token.command("create")
@click.argument("name")
@click.option(
    "--scope",
    "scopes",
    type=click.Choice(["read", "run", "approve", "steer"]),
    multiple=True,
    required=True,
    help="What it may do. Repeat for more.",
)
@click.option("--flow", "flows", metavar="FLOW", multiple=True, help="Only for this flow. Repeat for more.")
def create_token(name: str, scopes: tuple[str, ...], flows: tuple[str, ...]) -> None:
    """Print a new token. It cannot be shown again.

    \b
    Example:
      foldrun token create ci --scope run --scope read --flow weekly
    """
    from foldrun.journal import tokens

    names = _flow_names(flows)
    click.echo(tokens.create(open_journal(), name, scopes, names))


def _flow_names(flows: tuple[str, ...]) -> list[str]:
    """Each flow's own name, as its runs have it."""
    from foldrun.workspace.names import suggest
    from foldrun.workspace.resolving.index import Workspace

    workspace, names = Workspace(workspace_root()), []
    for flow in flows:
        if not (found := workspace.find("flow", flow)):
            known = [entry.name for entry in workspace.entries("flow")]
            raise UserError(f"no flow is named {flow!r}", suggest(flow, known, "flows are in flows/"))
        names.append(found[0].name)
    return names


@token.command("link")
@click.argument("name")
@click.option("--url", metavar="URL", help="The server's address, if it did not start in this folder.")
def link_token(name: str, url: str | None) -> None:
    """Print a link that signs one browser in to the console as a token.

    It works once, within 24 hours, and the server need not restart.

    \b
    Example:
      foldrun token link ana
    """
    from foldrun.journal import tokens

    journal = open_journal()
    url = url or os.environ.get("FOLDRUN_PUBLIC_URL")
    if not url and (file := tokens.address_file(journal.root)).is_file():
        url = file.read_text(encoding="utf-8")
    if not url:
        raise UserError("no server has started in this workspace", "start `foldrun serve`, or give --url")
    if not re.fullmatch(r"https?://[^\s/?#@]+/?", url):
        raise UserError(f"{url!r} is not an address with no path", "such as https://flows.example.com")
    click.echo(f"{url.rstrip('/')}/sign-in?code={tokens.new_link(journal, name)}")


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """Show each token's name, scopes and flows.

    \b
    Example:
      foldrun token list --json
    """
    from foldrun.journal import tokens

    callers = tokens.unexpired(open_journal())
    if as_json:
        print_json(callers)
    elif not callers:
        click.echo("There are no tokens. `foldrun token create` makes one.", err=True)
    else:
        rows = []
        for caller in callers:
            made = time.strftime("%Y-%m-%d", time.localtime(caller.created_at))
            reach = f"{', '.join(caller.scopes)} on {', '.join(caller.flows) or 'every flow'}"
            rows.append([caller.name, made, one_line(reach, 2000)])
        click.echo("\n".join(Screen(err=False).table(rows)))


@token.command("revoke")
@click.argument("name")
def revoke_token(name: str) -> None:
    """End a token at once, with its open streams, links and sign-ins.

    \b
    Example:
      foldrun token revoke ci
    """
    from foldrun.journal import tokens

    tokens.revoke(open_journal(), name)
    click.echo(f"Revoked {name}.", err=True)


@click.command()
@click.option(
    "--calls",
    type=click.IntRange(1),
    default=64,
    help="The most fan-out items at work at once. A single step counts as four.",
)
@click.option(
    "--size",
    "sizes",
    type=click.Choice(SIZES, case_sensitive=False),
    multiple=True,
    help="Take only the steps of agents with this `size:`. May repeat.",
)
def worker(calls: int, sizes: tuple[str, ...]) -> None:
    """Do the steps of a cluster's runs.

    FOLDRUN_TEMPORAL and FOLDRUN_JOURNAL name the cluster.

    \b
    Example:
      foldrun worker --calls 20 --size heavy
    """
    import asyncio

    from foldrun.cluster import require_extra

    require_extra()
    from foldrun.cluster.worker import serve

    asyncio.run(serve(workspace_root(), calls, sizes or SIZES, lambda text: click.echo(text, err=True)))


@click.command()
@click.option(
    "--stdio", is_flag=True, expose_value=False, help="Talk on stdin and stdout, as it always does."
)
def lsp() -> None:
    """Run the language server for an editor.

    It gives diagnostics, completion, hover, definitions and rename.

    \b
    Example, as the server's command in the editor's settings:
      foldrun lsp
    """
    if find_spec("pygls") is None:
        raise missing_extra("lsp")
    from foldrun.lsp.server import server

    server.start_io()


@click.command()
@click.option("--flow", "flows", metavar="FLOW", multiple=True, help="Only this flow. Repeat for more.")
def mcp(flows: tuple[str, ...]) -> None:
    """Serve the flows as tools to an MCP client.

    It talks on stdin and stdout. No tool decides a gate.

    \b
    Example, as the server's command in the client's settings:
      foldrun mcp --flow weekly
    """
    import asyncio

    only = _flow_names(flows)
    from foldrun.server.mcp_stdio import serve

    asyncio.run(serve(workspace_root(), only))
