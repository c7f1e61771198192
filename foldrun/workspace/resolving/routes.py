"""The providers and models that a step's choice of model leads to, in order. This needs no API key."""

from collections.abc import Iterator

from msgspec import Struct

from foldrun.catalog.models import parse_candidate, tier_of
from foldrun.catalog.providers import PROVIDER_NAMES, ProviderSettings, model_for, models_of, preset_name
from foldrun.diagnostics import UserError
from foldrun.workspace.names import fold, quoted, suggest
from foldrun.workspace.plan import ModelChoice, ModelTables


class Route(Struct, frozen=True):
    settings: ProviderSettings
    word: str  # a tier or a model id
    effort: str | None
    label: str = ""  # the provider as a profile names it
    # True for a fallback provider's route, where the file named one of the first provider's models by its id.
    replaces_id: bool = False


def role_key(word: str) -> str:
    """The form in which a `model:` word matches a profile's role."""
    return tier_of(word) or fold(word)


def roles_of(tables: ModelTables, profile: str | None) -> dict[str, tuple[str, ...]]:
    """Each role's candidates by `role_key`, under this profile or else the workspace's own."""
    roles = tables.profiles.get(profile or tables.profile or "", {})
    return {role_key(role): candidates for role, candidates in roles.items()}


class ModelRouter:
    def __init__(self, tables: ModelTables, override: str | None, profile: str | None) -> None:
        self._providers, self._default = tables.providers, tables.provider
        self.profile = profile or tables.profile
        if profile and profile not in tables.profiles:
            known = f"the profiles are {', '.join(tables.profiles)}"
            hint = known if tables.profiles else "name it under `profiles:` in AGENTS.md"
            raise UserError(f"there is no profile named {quoted(profile)}", hint)
        if override and override not in tables.providers and override.lower() not in PROVIDER_NAMES:
            names = [*tables.providers, *PROVIDER_NAMES]
            hint = suggest(override, names, f"use one of {', '.join(names)}")
            raise UserError(f"there is no provider named {quoted(override)}", hint)
        self._roles = roles_of(tables, profile)
        self._override = self._named(override) if override else None

    def routes(self, choice: ModelChoice) -> list[Route]:
        """The route to try first, then its fallbacks."""
        return [route for first in self._of_profile(choice) for route in self._with_fallbacks(first)]

    def _of_profile(self, choice: ModelChoice) -> list[Route]:
        own = self._override or choice.provider or ProviderSettings()
        bound = [
            Route(self._named(name, own) if name else own, model, choice.effort or effort, name)
            for name, model, effort in map(parse_candidate, self._roles.get(role_key(choice.model), ()))
        ]
        if not bound:
            return [Route(own, choice.model, choice.effort)]
        if self._override:  # `--provider local` must not send a prompt anywhere else
            kept = [route for route in bound if route.settings == own]
            return kept or [Route(own, tier_of(choice.model) or "default", choice.effort)]
        return bound

    def _named(self, name: str, own: ProviderSettings | None = None) -> ProviderSettings:
        if name in self._providers:
            return self._providers[name]
        for stated in filter(None, (own, self._default)):
            if name.lower() in ((stated.name or "").lower(), preset_name(stated)):
                return stated
        return ProviderSettings(name=name)

    def _with_fallbacks(self, first: Route) -> Iterator[Route]:
        yield first
        met = [first.settings]
        while settings := met[-1].fallback:
            if settings.name and settings == ProviderSettings(name=settings.name):
                settings = self._named(settings.name)
            if settings in met:  # named providers may fall back on each other
                return
            met.append(settings)
            word = _fallback_model(first, settings)
            replaces_id = not tier_of(first.word) and word != first.word
            if not (replaces_id and preset_name(settings) == "local"):
                yield Route(settings, word, first.effort, replaces_id=replaces_id)


def _fallback_model(first: Route, fallback: ProviderSettings) -> str:
    """The model to ask the fallback for, since another vendor does not know the first one's model ids."""
    ours, theirs = models_of(first.settings), models_of(fallback)
    vendor = preset_name(fallback)
    if not theirs and vendor != "local" and (vendor or fallback.base_url):
        return model_for(ours, first.word) or first.word
    same_vendor = vendor is not None and vendor == preset_name(first.settings)
    if tier_of(first.word) or first.word in theirs.values() or (same_vendor and not fallback.models):
        return first.word
    return next((tier for tier, model in ours.items() if model == first.word and tier_of(tier)), "default")
