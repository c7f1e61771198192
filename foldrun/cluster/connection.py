"""Connects to Temporal, checks that this is the cluster's workspace, and defines the one workflow."""

import asyncio
import os
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from msgspec import Struct
from temporalio import workflow
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, TLSConfig

from foldrun.diagnostics import UserError
from foldrun.journal import cluster
from foldrun.journal.store import Journal
from foldrun.system import files

ACTIVITY = "work"
HEARTBEAT_TIMEOUT = timedelta(seconds=15)  # a worker that is silent for this long counts as lost
CONNECT_SECONDS = 10
_VOLUME_HINT = (
    "mount the same volume at the same path everywhere, or give each workspace a database of its own"
)


class Cluster(Struct, frozen=True):
    client: Client
    volume: str

    def queue(self, size: str) -> str:
        """Named after the workspace, so that several can share a Temporal namespace."""
        return f"foldrun-{self.volume}-{size}"


async def join(root: Path) -> Cluster:
    for name, value in (("FOLDRUN_TEMPORAL", "HOST:PORT"), ("FOLDRUN_JOURNAL", "a postgresql:// URL")):
        if not os.environ.get(name):
            raise UserError(f"a cluster needs {name}", f"set it to {value}")
    with closing(Journal(root)) as journal:
        volume = _volume(journal)
    return Cluster(await _connect(), volume)


async def _connect() -> Client:
    address, key = os.environ["FOLDRUN_TEMPORAL"], os.environ.get("FOLDRUN_TEMPORAL_API_KEY") or None
    namespace = os.environ.get("FOLDRUN_TEMPORAL_NAMESPACE") or "default"
    authority, certificate, private = (_pem(part) for part in ("CA", "CERT", "KEY"))
    asked = os.environ.get("FOLDRUN_TEMPORAL_TLS", "").lower() not in ("", "0", "false", "no", "off")
    tls = TLSConfig(server_root_ca_cert=authority, client_cert=certificate, client_private_key=private)
    is_secure = asked or any((key, authority, certificate, private))
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            client = await Client.connect(address, namespace=namespace, api_key=key, tls=is_secure and tls)
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=namespace))
    except (RuntimeError, ValueError, RPCError, TimeoutError) as error:
        cause = "the connection was refused" if "refused" in str(error).lower() else str(error) or "no answer"
        raise UserError(
            f"cannot reach Temporal at {address}: {cause}",
            "check FOLDRUN_TEMPORAL, or unset it to run on this machine",
        ) from error
    return client


def _pem(part: str) -> bytes | None:
    path = os.environ.get(f"FOLDRUN_TEMPORAL_TLS_{part}")
    return Path(path).read_bytes() if path else None


def _volume(journal: Journal) -> str:
    """The first process writes one name to both the journal and the disk. Later ones must find it in both."""
    marker, here = journal.folder / "volume", str(journal.root.resolve())

    def first() -> tuple[str, str]:
        files.write_text(marker, name := os.urandom(6).hex())
        return name, here

    volume, root = cluster.volume(journal.db, first)
    if root != here:
        raise UserError(
            f"this is not the same workspace: the cluster's is at {root}, not {here}", _VOLUME_HINT
        )
    if not marker.is_file() or marker.read_text(encoding="utf-8") != volume:
        raise UserError(f"this is not the same workspace: {marker} is not the cluster's", _VOLUME_HINT)
    return volume


@workflow.defn(name="foldrun-unit")
class UnitWorkflow:
    """Each unit has a workflow of its own, so that no Temporal history grows with the run."""

    @workflow.run
    async def run(self, run_id: str, unit_id: str) -> None:
        await workflow.execute_activity(
            ACTIVITY,
            args=[run_id, unit_id],
            # Temporal requires a limit, but a step's only limit is its own `timeout:`.
            start_to_close_timeout=timedelta(days=3650),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
        )
