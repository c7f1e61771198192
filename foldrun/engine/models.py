"""Turns a step's model settings into a list of candidates, and asks each in turn until one replies."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from foldrun.catalog.models import tier_of
from foldrun.catalog.providers import preset_name
from foldrun.diagnostics import UserError
from foldrun.messages import ModelRequest, Reply, Usage
from foldrun.providers.choice import MissingKey
from foldrun.providers.endpoint import Endpoint
from foldrun.providers.errors import ProviderError
from foldrun.providers.registry import Outages, Providers
from foldrun.workspace.plan import ModelChoice, ModelTables
from foldrun.workspace.resolving.routes import ModelRouter, Route


class CannotTake(UserError):
    """The model takes no file of this kind, and the file has no text to give in its place."""


class Candidate(Struct, frozen=True):
    endpoint: Endpoint
    model: str
    effort: str | None
    # Identifies the model and its settings, so that a reply is reused only if they are the same.
    identity: str
    note: str = ""  # a warning to show the user if this candidate is used


class Models:
    def __init__(
        self, providers: Providers, plan: ModelTables, override: str | None, profile: str | None = None
    ) -> None:
        self.providers = providers
        self._routing = ModelRouter(plan, override, profile)
        self.profile = self._routing.profile
        self._outages = Outages()
        self.notes: dict[str, None] = {}  # the warnings of first-choice candidates, in order and once each
        # A cache keyed by id(), since a choice's settings cannot be hashed. Each entry keeps its choice
        # alive, so that Python cannot give the id to another object.
        self._known: dict[tuple[object, ...], tuple[ModelChoice, list[Candidate]]] = {}
        for settings in plan.providers.values():
            providers.withhold_keys(settings)

    def candidates(self, choice: ModelChoice) -> list[Candidate]:
        """The candidates whose API key is set, in order. Raises UserError if there is none."""
        key = (choice.model, choice.effort, choice.output_cap, id(choice.provider))
        if key not in self._known:
            self._known[key] = choice, self._usable(choice)
        return self._known[key][1]

    def resolve(self, choice: ModelChoice) -> Candidate:
        """The candidate that would be tried first now."""
        if len(candidates := self.candidates(choice)) == 1:
            return candidates[0]
        return next(filter(self._is_up, candidates), candidates[0])

    async def complete(
        self,
        choice: ModelChoice,
        request: ModelRequest | Callable[[Candidate], Awaitable[ModelRequest]],
        on_retry: Callable[[str, float], None],
        on_lost: Callable[[Candidate, Usage | None], None] = lambda *_: None,
    ) -> tuple[Candidate, Reply]:
        """Raises ProviderError. `on_retry` hears of each further try, and of each change of candidate.

        `request` may be a function, which raises CannotTake for a candidate that cannot take it.
        """
        candidates = self.candidates(choice)
        last_resort = not any(map(self._is_up, candidates))
        causes: list[tuple[Candidate, ProviderError]] = []
        failure = None
        for candidate in candidates:
            endpoint, model = candidate.endpoint, candidate.model
            if cause := self._outages.known_error(endpoint, model, last_resort=last_resort):
                causes.append((candidate, cause))
                continue
            try:
                sent = request if isinstance(request, ModelRequest) else await request(candidate)
            except CannotTake as unfit:
                causes.append((candidate, ProviderError("rejected", unfit.message, unfit.hint)))
                continue
            if failure:
                on_retry(f"{failure.message}; asking {model} on {endpoint.name} instead", 0)
            try:
                reply = await endpoint.complete(
                    replace(sent, model=model, effort=candidate.effort),
                    on_retry,
                    partial(on_lost, candidate),
                )
            except ProviderError as error:
                if error.kind in ("overflow", "rejected"):
                    raise
                self._outages.failed(endpoint, model, error)
                causes.append((candidate, failure := error))
            else:
                self._outages.answered(endpoint, model)
                return candidate, reply
        raise _none_left(causes)

    def _is_up(self, candidate: Candidate) -> bool:
        return self._outages.is_up(candidate.endpoint, candidate.model)

    def _usable(self, choice: ModelChoice) -> list[Candidate]:
        usable: dict[tuple[Endpoint, str], Candidate] = {}
        passed_over: list[MissingKey] = []
        if choice.provider:
            # Mask this provider's keys even if a role sends the call to another provider.
            self.providers.withhold_keys(choice.provider)
        for route in self._routing.routes(choice):
            try:
                endpoint = self._endpoint(route)
            except MissingKey as missing:
                self.providers.withhold_keys(route.settings)
                if not usable:
                    passed_over.append(missing)
                continue
            model = endpoint.model_id(route.word)
            cap = f" {choice.output_cap}" if choice.output_cap else ""
            identity, note = f"{endpoint.identity(model)} {route.effort}{cap}", ""
            if endpoint.is_embedded and (usable or passed_over or _is_left_open(route)):
                why = passed_over[0].message if passed_over else "no API key is set"
                note = f"the embedded model stands in: {'the provider before it failed' if usable else why}"
            usable.setdefault((endpoint, model), Candidate(endpoint, model, route.effort, identity, note))
        reasons = "; ".join(dict.fromkeys(missing.message for missing in passed_over))
        if not usable:
            raise MissingKey(reasons, passed_over[0].hint)
        candidates = list(usable.values())
        if reasons not in candidates[0].endpoint.label:
            candidates[0].endpoint.label += f" (standing in: {reasons})"
        if candidates[0].note:
            self.notes[candidates[0].note] = None
        return candidates

    def _endpoint(self, route: Route) -> Endpoint:
        """The route's endpoint.

        `provider: auto` may use the embedded model for a tier, but not for a model id.
        """
        endpoint = self.providers.endpoint(route.settings)
        if endpoint.is_embedded and _is_left_open(route):
            is_id = not tier_of(route.word) or route.settings.models
            if is_id or route.replaces_id:
                model = endpoint.model_id(route.word) if is_id else "a model that is named by id"
                raise MissingKey(
                    f"no API key is set, and the embedded model does not stand in for {model}",
                    "set its provider's key, or name a tier; to run that model here, write `provider: local`",
                )
        return endpoint


def _is_left_open(route: Route) -> bool:
    return preset_name(route.settings) is None


def _none_left(causes: list[tuple[Candidate, ProviderError]]) -> ProviderError:
    last = causes[-1][1]
    if len(causes) == 1:
        return ProviderError(last.kind, last.message, last.hint)
    each = "; ".join(f"{candidate.model}: {error.message}" for candidate, error in causes)
    hints = "; or ".join(dict.fromkeys(error.hint for _, error in causes))
    return ProviderError(last.kind, f"every candidate failed: {each}", hints)
