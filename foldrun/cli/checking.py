"""`foldrun check`."""

import click

from foldrun.cli.common import EXIT_FAILED, workspace_root


@click.command()
@click.pass_context
def check(ctx: click.Context) -> None:
    """Find mistakes in the workspace, without running anything.

    \b
    Example:
      foldrun check
    """
    from foldrun.check import check_workspace
    from foldrun.cli.view.findings import print_findings

    root = workspace_root()
    findings = check_workspace(root)
    print_findings(findings, root, err=False)
    ctx.exit(EXIT_FAILED if any(finding.severity == "error" for finding in findings) else 0)
