"""Finds the server that has a batch, and asks it how far the batch is."""

from foldrun.diagnostics import UserError
from foldrun.engine.models import Models
from foldrun.journal.batches import Batch, BatchState
from foldrun.journal.stored import RunSpec
from foldrun.providers.batches import BatchStatus
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.registry import Providers
from foldrun.workspace.plan import AgentStep, Plan, every_step, models_used


def endpoint_of(batch: Batch, providers: Providers, plan: Plan, spec: RunSpec) -> Endpoint:
    """Two agents may have different keys for one server, so the batch's own agent is tried first."""
    models = Models(providers, plan, batch.provider, spec.profile)
    own = [s.model for s in every_step(plan.flow) if isinstance(s, AgentStep) and s.name == batch.agent]
    for choice in (*own, *models_used(plan.flow)):
        for candidate in models.candidates(choice):
            if candidate.endpoint.server == batch.server:
                return candidate.endpoint
    raise UserError(
        f"a batch of this run is with {batch.server}, which the provider's settings no longer name",
        "restore the settings until it has been collected, or give it up with `foldrun stop`",
    )


async def status_of(batch: Batch, endpoint: Endpoint, state: BatchState) -> BatchStatus | None:
    """None if the batch was never made. Raises Fault."""
    if batch.id:
        return await endpoint.batch_api.status(batch.id)
    others = {other.id for other in state.batches}
    return await endpoint.batch_api.find(batch.token, batch.upload, batch.count, batch.sent_at, others)
