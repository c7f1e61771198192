"""Rules for providers, profiles and prices. They read only the files, so they need no API key."""

from collections.abc import Iterable, Iterator

from foldrun.catalog.models import parse_candidate, tier_of
from foldrun.catalog.providers import (
    PROVIDER_NAMES,
    ProviderSettings,
    has_web_search,
    model_for,
    models_of,
    preset_name,
)
from foldrun.check.rules import span_at
from foldrun.diagnostics import Diagnostic
from foldrun.workspace.keys import Settings
from foldrun.workspace.names import quoted, suggest
from foldrun.workspace.parsing.definitions import Definition, StepDefinition
from foldrun.workspace.plan import AgentStep, CliStep, Flow, ModelChoice, ModelTables, models_used
from foldrun.workspace.resolving.routes import ModelRouter, Route, role_key

_Keys = tuple[str | int, ...]  # the keys and list positions that lead to a value in the frontmatter


class ModelRules:
    def __init__(
        self, defaults: Definition, for_run: bool, provider: str | None, profile: str | None
    ) -> None:
        """`provider` and `profile` come from the command line, and replace what the files say."""
        self._defaults = defaults
        self._profile_overridden = profile is not None
        self._providers = defaults.settings.providers or {}
        self._profiles = defaults.settings.profiles or {}
        self._profile = profile or defaults.settings.profile
        # Before a run, only the profile that it uses is checked, so a mistake in another cannot stop it.
        self._checked = {n: roles for n, roles in self._profiles.items() if not for_run or n == self._profile}
        self._roles = {
            role_key(role): role for roles in self._profiles.values() for role in roles if not tier_of(role)
        }
        tables = ModelTables(
            provider=defaults.settings.provider,
            providers=self._providers,
            profile=self._profile,
            profiles=self._profiles,
        )
        # With --provider, what the files say of providers does not apply, so there are no routes to check.
        self.router = ModelRouter(tables, None, None) if provider is None else None
        # If AGENTS.md has a mistake, its providers or profiles may not have been read. A name that seems
        # unknown may then be defined there after all.
        self._may_be_incomplete = any(finding.severity != "note" for finding in defaults.findings)
        self._has_price: dict[tuple[str, str], bool] = {}
        self._roles_met: set[str] = set()

    def of_profiles(self) -> Iterator[Diagnostic]:
        chosen, unsure = self._profile, self._may_be_incomplete and not self._profiles
        if chosen and chosen not in self._profiles and not (self._profile_overridden or unsure):
            hint = suggest(chosen, self._profiles, "add it under profiles:")
            span = self._defaults.settings.by_key["profile"].span
            yield Diagnostic("unknown-profile", span, f"no profile is named {quoted(chosen)}", hint)
        for name, roles in self._checked.items():
            for role, candidates in roles.items():
                for position, candidate in enumerate(candidates):
                    yield from self._candidate(candidate, ("profiles", name, role, position))

    def _candidate(self, candidate: str, keys: _Keys) -> Iterator[Diagnostic]:
        provider, model, _ = parse_candidate(candidate)
        if not model or (not provider and not tier_of(model)):
            message = f"{quoted(candidate)} does not name both a provider and a model"
            span = span_at(self._defaults, *keys)
            yield Diagnostic("bad-profile", span, message, "write provider/model or provider/model:effort")
        elif provider:
            yield from self._provider(self._defaults, ProviderSettings(name=provider), keys)

    def of_file(self, definition: Definition) -> Iterator[Diagnostic]:
        yield from self._unbound_roles(definition)
        if self.router is None:
            return
        if settings := definition.settings.provider:
            yield from self._provider(definition, settings, ("provider",))
        for name, settings in (definition.settings.providers or {}).items():
            yield from self._provider(definition, settings, ("providers", name))

    def _provider(
        self, definition: Definition, settings: ProviderSettings, keys: _Keys
    ) -> Iterator[Diagnostic]:
        name = settings.name
        own = self._defaults.settings.provider
        is_known = not name or name in self._providers or name.strip().lower() in PROVIDER_NAMES
        is_known = is_known or bool(own and own.base_url and own.name == name and keys[0] == "profiles")
        if name and not (is_known or settings.base_url or (self._may_be_incomplete and not self._providers)):
            hint = suggest(name, (*PROVIDER_NAMES, *self._providers), "name a preset, or give a base_url")
            span = span_at(definition, *keys, "name")
            yield Diagnostic("unknown-provider", span, f"no provider is named {quoted(name)}", hint)
        if settings.fallback:
            yield from self._provider(definition, settings.fallback, (*keys, "fallback"))

    def _unbound_roles(self, definition: Definition) -> Iterator[Diagnostic]:
        if not self._profiles:
            return
        on_runner = definition.settings.runner or self._defaults.settings.runner
        for settings in (definition.settings, *(step.options for step in definition.steps)):
            word = settings.model
            if word and role_key(word) in self._roles:
                yield from self._profiles_without(word)
            elif word and word.isalpha() and not tier_of(word) and self._profile and not on_runner:
                message = f"no profile binds {quoted(word)}, so it would be sent as a model id"
                hint = suggest(word, self._roles.values(), "bind it under profiles:")
                yield Diagnostic("unbound-role", settings.by_key["model"].span, message, hint, "warning")

    def _profiles_without(self, role: str) -> Iterator[Diagnostic]:
        """Reported on the profile, and once, however many files use the role."""
        if role in self._roles_met:
            return
        self._roles_met.add(role)
        for name, roles in self._checked.items():
            if not any(bound and role_key(other) == role_key(role) for other, bound in roles.items()):
                message = (
                    f"the profile {quoted(name)} has no model for the role {quoted(role)}, which is in use"
                )
                span = span_at(self._defaults, "profiles", name, of_key=True)
                yield Diagnostic("unbound-role", span, message, f"add {role}: [provider/model] to it")

    def of_agent(self, definition: Definition, step: AgentStep) -> Iterator[Diagnostic]:
        agent = step.agent
        if "WebSearch" in agent.grants.builtin and self.router:
            providers = [route.settings for route in self.router.routes(step.model)]
            if providers and not any(map(has_web_search, providers)):
                tools = definition.settings.by_key["tools"]
                grants = (ref.span for ref in tools.value if ref.name.lower() in ("web", "websearch"))
                message = f"the provider has no web search, so {agent.name} can fetch pages but not search"
                hint = "grant fetch, or use a provider that searches"
                yield Diagnostic("no-web-search", next(grants, tools.span), message, hint, "warning")
        settings = definition.settings if definition.settings.budget else self._defaults.settings
        # A model that a step or a flow names is checked by `of_step`.
        own = [] if step.model.model_from in ("step", "flow") else [step.model]
        for choice in (*own, *(colleague.model for colleague in agent.colleagues)):
            yield from self._unpriced(settings, "budget", [choice])

    def of_step(self, flow: Definition, written: StepDefinition, step: AgentStep) -> Iterator[Diagnostic]:
        """Covers a model that the flow's file names, under a budget that stands in another file."""
        settings = {"step": written.options, "flow": flow.settings}.get(step.model.model_from)
        has_budget = step.agent.budget or self._defaults.settings.budget
        if settings and has_budget and not (isinstance(step, CliStep) or flow.settings.budget):
            yield from self._unpriced(settings, "model", [step.model])

    def of_flow(self, definition: Definition, flow: Flow) -> Iterator[Diagnostic]:
        return self._unpriced(definition.settings, "budget", models_used(flow))

    def _unpriced(self, settings: Settings, key: str, choices: Iterable[ModelChoice]) -> Iterator[Diagnostic]:
        """If `key` is set, one finding on it that lists the models with no price."""
        if self.router is None or not settings.get(key):
            return
        routes = (route for choice in choices for route in self.router.routes(choice))
        if names := sorted(set(filter(None, map(self._unpriced_model, routes)))):
            message = f"a budget cannot be kept on {', '.join(map(quoted, names))}: no price is known"
            hint = "give the provider its dollars per million tokens, as "
            hint += f"prices: {{{names[0]}: {{input: 3, output: 15}}}}"
            yield Diagnostic("unpriced-model", settings.by_key[key].span, message, hint)

    def _unpriced_model(self, route: Route) -> str | None:
        """None also where the files leave the model open: only a run can tell which API key is set."""
        provider = route.settings
        if not (preset_name(provider) or provider.base_url) or role_key(route.word) in self._roles:
            return None
        model = model_for(models_of(provider), route.word)
        if model and (key := (repr(provider), model)) not in self._has_price:
            # Imported here, since prices are needed only to check a budget.
            from foldrun.catalog.prices import tariff_of

            self._has_price[key] = tariff_of(provider, model) is not None
        return model if model and not self._has_price[key] else None
