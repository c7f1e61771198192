"""One provider, ready to be called."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib import import_module
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foldrun.catalog.models import tier_of
from foldrun.catalog.prices import tariff_of, window_of
from foldrun.catalog.providers import BATCH_PRICE, has_batch_api, model_for
from foldrun.diagnostics import UserError
from foldrun.messages import ModelRequest, Reply, Usage
from foldrun.providers.credential import Credential
from foldrun.providers.errors import Fault, describe, final_error
from foldrun.providers.request_options import ModelOptions, media_types, merge_params
from foldrun.providers.retry import DEFAULT_RETRIES, CallQueue
from foldrun.providers.round_trip import round_trip
from foldrun.providers.searches import searched
from foldrun.providers.stream_choice import StreamChoice
from foldrun.providers.target import Target
from foldrun.providers.tool_history import with_valid_calls
from foldrun.providers.transport import Transport
from foldrun.providers.wires import DEFAULT_OUTPUT_CAP, JsonObject, RequestOptions, Wire

if TYPE_CHECKING:
    from foldrun.providers.batches import BatchApi

DEFAULT_CONCURRENCY = 64
OLLAMA_PORT = 11434  # identifies Ollama when the provider's settings give only a `base_url:`
SILENCE_SECONDS = 600  # a stream that sends nothing for this long counts as broken
FLEX_SILENCE_SECONDS = 900  # the timeout that OpenAI advises for its slow "flex" service tier


class Endpoint:
    def __init__(self, target: Target, credential: Credential) -> None:
        settings = target.settings
        retries = DEFAULT_RETRIES if settings.retries is None else settings.retries
        self.name = target.name
        self.label = f"{target.name}, {target.why}"
        self.is_embedded, self.is_self_hosted = target.is_embedded, target.preset.self_hosted
        self.concurrency = settings.concurrency or DEFAULT_CONCURRENCY
        self.server, self.has_batch_api = target.origin("").strip(), has_batch_api(settings)
        self._widest = 0
        self._may_cut = target.preset.cuts_prompts or f":{OLLAMA_PORT}/" in f"{target.base_url}/"
        self._target, self._credential = target, credential
        self._models = target.preset.models_at(target.base_url, settings.models)
        self._wire: Wire = import_module(f"foldrun.providers.wires.{target.format}").WIRE
        self._transport = Transport(target.base_url, _patience(settings.params))
        # Each of the next four attributes has one entry for each model id.
        self._queues: dict[str, CallQueue] = defaultdict(lambda: CallQueue(self.width, retries))
        always = target.preset.only_streams or target.is_embedded or "stream" in settings.params
        self._streaming: dict[str, StreamChoice] = defaultdict(lambda: StreamChoice(always=always))
        self._options_of = cache(partial(ModelOptions, target))
        self._tariff_of = cache(partial(tariff_of, settings))

    def model_id(self, word: str) -> str:
        """The model that a tier or an id stands for."""
        if found := model_for(self._models, word):
            return found
        raise UserError(
            f"the provider {self.name} has no model for the tier {tier_of(word)}",
            "add `models: {default: MODEL-ID}` to the provider, or give a model id as `model:`",
        )

    def cost(self, model_id: str, usage: Usage | None) -> float | None:
        """US dollars, or None if the price or the usage is unknown."""
        is_priced_by_user = model_id in self._target.settings.prices
        if usage and usage.charged is not None and self._target.preset.states_cost and not is_priced_by_user:
            return usage.charged
        if not (usage and (tariff := self._tariff_of(model_id, usage.service_tier))):
            return None
        return tariff.cost(usage) + usage.searches * self._target.preset.search_fee

    def cache_saving(self, model_id: str, usage: Usage | None) -> float:
        """US dollars, or 0 if that is unknown. It is negative for a call that only wrote to the cache."""
        if not usage or not (usage.cache_read or usage.cache_write):
            return 0
        tariff = self._tariff_of(model_id, usage.service_tier)
        return tariff.cost(Usage(usage.input, usage.output)) - tariff.cost(usage) if tariff else 0

    def cost_in_batch(self, model_id: str, usage: Usage | None) -> tuple[float | None, float]:
        """US dollars, and how many more a direct call would have cost. Searches get no discount."""
        if not usage or (direct := self.cost(model_id, usage)) is None:
            return None, 0
        saved = (direct - usage.searches * self._target.preset.search_fee) * (1 - BATCH_PRICE)
        return direct - saved, saved

    @cached_property
    def batch_api(self) -> "BatchApi":
        vendor = "anthropic" if self._target.format == "anthropic" else "openai"
        api: type[BatchApi] = import_module(f"foldrun.providers.batches.{vendor}").Api
        return api(self._target, self._credential, self._wire, self._options_of)

    def output_cap(self, model_id: str) -> int:
        """The most tokens that a reply may have; an estimate where the server sets the cap."""
        return self._options_of(model_id).defaults.output_cap or DEFAULT_OUTPUT_CAP

    def window(self, model_id: str) -> int | None:
        """The most tokens that a request may have, if that is known."""
        return window_of(self._target.settings, model_id)

    def identity(self, model_id: str) -> str:
        """The server, the model and the settings that go with each request. The key is no part of it."""
        return f"{self._target.origin(model_id)} {self._target.settings.params}"

    def searched(self, model_id: str, request: ModelRequest, reply: Reply) -> bool:
        return searched(self._target, model_id, request, reply)

    def require_installed(self) -> None:
        """Raises UserError if this machine lacks what a call needs. A remote server needs nothing."""

    @property
    def width(self) -> int:
        """How many calls of one model may be in flight."""
        return max(self.concurrency, self._widest)

    def widen(self, width: int) -> None:
        """Allow so many calls at once for each model, unless the provider states its `concurrency:`."""
        if not self._target.settings.concurrency and width > self._widest:
            self._widest = width
            for queue in self._queues.values():
                queue.limiter.widen(width)

    def accepts(self, media_type: str) -> bool:
        return media_type in media_types(self._target)

    async def complete(
        self,
        request: ModelRequest,
        on_retry: Callable[[str, float], None],
        on_lost: Callable[[Usage | None], None] = lambda usage: None,
    ) -> Reply:
        """Raises ProviderError. `on_retry` hears the reason and the delay before each further try.

        `on_lost` hears of each try that gave no reply but may be billed, with any usage that it reported.
        """
        queue, model = self._queues[request.model], self._options_of(request.model)
        request = replace(
            request, messages=with_valid_calls(request.messages, self._target.preset.call_id_pattern)
        )
        options: RequestOptions | None = None

        async def try_once() -> Reply:
            nonlocal options
            # The options are chosen after the wait in the queue, so that an option which the provider has
            # meanwhile refused in another call is left out.
            options = options or model.for_request(request)
            body = merge_params(self._wire.body(request, options), model.params)
            reply = await self._ask(transport, headers, request, body, on_lost)
            if self._may_cut and reply.usage:
                from foldrun.providers.ollama import require_uncut

                key = await self._credential.header()
                await require_uncut(transport, key | headers, request, reply.usage)
            return reply

        with queue.join() as call:
            transport, headers = await self._server(request.model)
            while True:
                try:
                    return await queue.send(call, try_once)
                except Fault as fault:
                    reason = describe(fault, self._target)
                    if options and (lowered := model.after_refusal(request, options, fault)):
                        options, change = lowered
                        on_retry(f"{reason}; asking {change}", 0)
                        continue
                    delay = await queue.delay(call, fault)
                    if delay is None:
                        raise final_error(fault, self._target, request.model, call.tries) from None
                on_retry(reason, delay)
                await asyncio.sleep(delay)

    async def aclose(self) -> None:
        await self._transport.aclose()
        if "batch_api" in vars(self):
            await self.batch_api.aclose()

    async def _server(self, model_id: str) -> tuple[Transport, dict[str, str]]:
        return self._transport, self._target.headers

    async def _ask(
        self,
        transport: Transport,
        headers: dict[str, str],
        request: ModelRequest,
        body: JsonObject,
        on_lost: Callable[[Usage | None], None],
    ) -> Reply:
        choice, began, reply = self._streaming[request.model], monotonic(), None
        if not choice.streams(request, self._queues[request.model].callers):
            whole = body | {"stream": False}
            whole.pop("stream_options", None)
            try:
                reply = await self._send(transport, headers, request.model, whole, on_lost)
                choice.replied_unstreamed()
            except Fault as fault:
                if not choice.failed_unstreamed(fault):
                    raise
        reply = reply or await self._send(transport, headers, request.model, body, on_lost)
        choice.replied(request, monotonic() - began)
        return reply

    async def _send(
        self,
        transport: Transport,
        headers: dict[str, str],
        model_id: str,
        body: JsonObject,
        on_lost: Callable[[Usage | None], None],
    ) -> Reply:
        """One try at the call. If the key is refused, the credential's alternatives are tried too."""
        url = self._target.url(transport.base_url, self._wire.path, model_id)
        origin = self._options_of(model_id).origin
        key, refused = await self._credential.header(), []
        while True:
            reader = self._wire.reader()
            try:
                reply = await round_trip(transport, url, key | headers, body, reader, origin)
            except asyncio.CancelledError:
                on_lost(reader.usage())
                raise
            except Fault as fault:
                if reader.usage() or (fault.kind == "down" and fault.reached and fault.status is None):
                    on_lost(reader.usage())
                refused.append(key)
                if fault.kind != "auth" or not (other := await self._credential.alternative(refused)):
                    raise
                key = other
            else:
                self._credential.accepted(key)
                return reply


def _patience(params: JsonObject) -> float | None:
    if params.get("stream", True) is not True:
        return None  # the server is silent until the whole reply is ready
    return FLEX_SILENCE_SECONDS if params.get("service_tier") == "flex" else SILENCE_SECONDS
