"""Steps on other machines. Temporal queues references to them, and all else is in the journal."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from foldrun.diagnostics import missing_extra

if TYPE_CHECKING:
    from foldrun.runs.drivers import Driver


def require_extra() -> None:
    if not (find_spec("temporalio") and find_spec("psycopg")):
        raise missing_extra("cluster")


def driver() -> "Driver":
    require_extra()
    from foldrun.cluster.host import ClusterDriver

    return ClusterDriver()
