"""`foldrun lsp`."""

from importlib.util import find_spec

import click

from foldrun.diagnostics import missing_extra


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
