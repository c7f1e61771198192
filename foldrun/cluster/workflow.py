"""All that Temporal is told: one workflow for each unit, so that no history grows with a run."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "work"
SILENCE = timedelta(seconds=15)  # after which a worker counts as lost


@workflow.defn(name="foldrun-unit")
class UnitWorkflow:
    @workflow.run
    async def run(self, run_id: str, unit_id: str) -> None:
        await workflow.execute_activity(
            ACTIVITY,
            args=[run_id, unit_id],
            # Temporal insists on a limit, but only a file may set a step one.
            start_to_close_timeout=timedelta(days=3650),
            heartbeat_timeout=SILENCE,
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
        )
