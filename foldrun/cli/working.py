"""`foldrun worker`."""

import click

from foldrun.catalog.tiers import SIZES
from foldrun.cli.common import workspace_root


@click.command()
@click.option(
    "--calls",
    type=click.IntRange(1),
    default=64,
    show_default=True,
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
