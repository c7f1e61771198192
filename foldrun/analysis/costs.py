"""The models that may answer a step, and the most that one call of each can cost. Needs no key."""

from msgspec import Struct
from msgspec.structs import replace

from foldrun.catalog.prices import CACHE_WRITE_PREMIUM, Tariff, tariff_of
from foldrun.catalog.providers import (
    ProviderSettings,
    has_batch_api,
    model_for,
    models_of,
    output_cap,
    preset_name,
    preset_of,
)
from foldrun.workspace.plan import ModelChoice, Plan
from foldrun.workspace.resolving.routes import ModelRouter, Route

# No setting limits these token counts, so the bound on dollars assumes them. docs/plan.md states both.
LONGEST_PROMPT = 2_000_000
LONGEST_REPLY = 400_000


class PricedModel(Struct, frozen=True):
    provider: str | None  # None when the provider depends on which API key is set
    model: str
    effort: str | None
    dearest_call: float | None  # in dollars; None when the price is unknown


class Pricing:
    def __init__(
        self, plan: Plan, profile: str | None = None, provider: str | None = None, by_key: str | None = None
    ) -> None:
        """`by_key` is the preset that a run would take where the files name none."""
        self._by_key = by_key
        self._router = ModelRouter(plan, provider, profile)
        self.profile = self._router.profile
        self._known: dict[tuple[object, ...], tuple[PricedModel, ...]] = {}
        self._tariffs: dict[PricedModel, Tariff | None] = {}
        self._has_batch_api: dict[PricedModel, bool] = {}

    def candidates(self, choice: ModelChoice) -> tuple[PricedModel, ...]:
        """The model that is asked first, then those that may stand in for it."""
        cap = choice.output_cap
        key = (choice.model, choice.effort, cap, id(choice.provider))  # settings cannot be hashed
        if key not in self._known:
            self._known[key] = tuple(self._priced(route, cap) for route in self._router.routes(choice))
        return self._known[key]

    def tariff(self, model: PricedModel) -> Tariff | None:
        return self._tariffs.get(model)

    def has_batch_api(self, model: PricedModel) -> bool:
        return self._has_batch_api.get(model, False)

    def concurrency(self, choice: ModelChoice) -> int | None:
        return self._router.routes(choice)[0].settings.concurrency

    def _priced(self, route: Route, cap: int | None) -> PricedModel:
        settings = route.settings
        if self._by_key and not (preset_name(settings) or settings.base_url):
            settings = replace(settings, name=self._by_key)
        name = preset_name(settings)
        model = model_for(models_of(settings), route.word)
        if not (name or settings.base_url):
            return PricedModel(None, model or route.word, route.effort, None)
        tariff = tariff_of(settings, model) if model else None
        cost = _dearest_call(settings, model, tariff, cap) if model and tariff else None
        provider = route.label or name or settings.name or "custom"
        priced = PricedModel(provider, model or route.word, route.effort, cost)
        self._tariffs[priced], self._has_batch_api[priced] = tariff, has_batch_api(settings)
        return priced


def _dearest_call(settings: ProviderSettings, model: str, tariff: Tariff, cap: int | None) -> float:
    reply = cap or output_cap(preset_of(settings), settings.params, model) or LONGEST_REPLY
    costs = (
        LONGEST_PROMPT * max(p.input, p.cache_read or 0, p.cache_write or p.input * CACHE_WRITE_PREMIUM)
        + reply * p.output
        for rate in tariff.rates
        for p in rate.above.values()
    )
    return max(costs) / 1e6
