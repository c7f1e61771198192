"""Which models a choice may come to, and the most that one call of them can cost. Needs no key."""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from foldrun.catalog.models import traits_of
from foldrun.catalog.presets import PRESETS, PROVIDER_NAMES, Preset, model_for, preset_name
from foldrun.catalog.prices import tariff_of
from foldrun.catalog.roles import parse_candidate
from foldrun.catalog.settings import ProviderSettings
from foldrun.catalog.tariff import CACHE_WRITE_PREMIUM
from foldrun.diagnostics import UserError
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.plan import ModelChoice, Plan

# No file limits these, so the bound on dollars assumes them. docs/plan.md states both.
LONGEST_PROMPT = 2_000_000
LONGEST_REPLY = 400_000
_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Candidate(Struct, frozen=True):
    provider: str | None  # None when it is whichever key is set
    model: str
    effort: str | None
    dearest_call: float | None  # None when the price is unknown


class Pricing:
    def __init__(self, plan: Plan, profile: str | None = None, provider: str | None = None) -> None:
        self._providers = plan.providers
        self.profile = profile or plan.profile
        if profile and profile not in plan.profiles:
            hint = suggest(profile, list(plan.profiles), "name it under `profiles:` in AGENTS.md")
            raise UserError(f"there is no profile named {quoted(profile)}", hint)
        if provider and provider not in plan.providers and provider.lower() not in PROVIDER_NAMES:
            known = [*plan.providers, *PROVIDER_NAMES]
            hint = suggest(provider, known, f"use one of {', '.join(known)}")
            raise UserError(f"there is no provider named {quoted(provider)}", hint)
        self._roles = plan.profiles.get(self.profile or "", {})
        self._override = self._named(provider) if provider else None
        self._known: dict[tuple[str, str | None, int], tuple[Candidate, ...]] = {}

    def candidates(self, choice: ModelChoice) -> tuple[Candidate, ...]:
        """The model that is asked first, then those that may stand in for it."""
        key = (choice.model, choice.effort, id(choice.provider))  # settings cannot be hashed
        if key not in self._known:
            self._known[key] = tuple(self._resolve(choice))
        return self._known[key]

    def dearest_call(self, choice: ModelChoice) -> float:
        return max(inf if c.dearest_call is None else c.dearest_call for c in self.candidates(choice))

    def concurrency(self, choice: ModelChoice) -> int | None:
        settings = self._override or choice.provider
        return settings.concurrency if settings else None

    def _resolve(self, choice: ModelChoice) -> Iterator[Candidate]:
        own = self._override or choice.provider or ProviderSettings()
        if not self._roles.get(choice.model):
            yield from _with_fallbacks(own, choice.model, choice.effort)
        for provider, model, effort in map(parse_candidate, self._roles.get(choice.model, ())):
            settings = self._named(provider) if provider and provider != own.name else own
            yield from _with_fallbacks(settings, model, choice.effort or effort, provider)

    def _named(self, name: str) -> ProviderSettings:
        return self._providers.get(name) or ProviderSettings(name=name)


def _with_fallbacks(
    settings: ProviderSettings, word: str, effort: str | None, label: str = ""
) -> Iterator[Candidate]:
    name = preset_name(settings)
    preset = PRESETS[name] if name else Preset()
    at_home = preset.owns(settings.base_url or preset.base_url or "")
    model = model_for(preset.models | settings.models if at_home else settings.models or preset.models, word)
    if name or settings.base_url:
        cost = _dearest_call(settings, preset, model) if model else None
        yield Candidate(label or name or settings.name or "custom", model or word, effort, cost)
    else:
        yield Candidate(None, model or word, effort, None)
    if settings.fallback:
        yield from _with_fallbacks(settings.fallback, word, effort)


def _dearest_call(settings: ProviderSettings, preset: Preset, model: str) -> float | None:
    tariff = tariff_of(settings, model)
    if tariff is None:
        return None
    stated = (cap for field in _CAP_FIELDS if isinstance(cap := settings.params.get(field), int))
    usual = None if preset.self_hosted else traits_of(model).output_cap
    reply = next(stated, None) or preset.output_cap or usual or LONGEST_REPLY
    costs = (
        LONGEST_PROMPT * max(p.input, p.cache_read or 0, p.cache_write or p.input * CACHE_WRITE_PREMIUM)
        + reply * p.output
        for rate in tariff.rates
        for p in rate.above.values()
    )
    return max(costs) / 1e6
