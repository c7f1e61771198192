"""From what a file says about the model to an endpoint and a model id."""

from msgspec import Struct

from foldrun.catalog.settings import ProviderSettings
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.registry import Providers
from foldrun.workspace.plan import ModelChoice, Plan


class Candidate(Struct, frozen=True):
    endpoint: Endpoint
    model: str
    effort: str | None


class Models:
    def __init__(self, providers: Providers, plan: Plan, override: str | None) -> None:
        self.providers = providers
        self._override = plan.providers.get(override) or ProviderSettings(name=override) if override else None

    def resolve(self, choice: ModelChoice) -> Candidate:
        endpoint = self.providers.endpoint(self._override or choice.provider)
        return Candidate(endpoint, endpoint.model_id(choice.model), choice.effort)
