"""What the calls of an earlier run would cost today, at list price."""

from foldrun.analysis.costs import PricedModel, Pricing
from foldrun.messages import Usage
from foldrun.runs.estimates.measure import Call
from foldrun.workspace.plan import AgentStep, BaseStep, CliStep


class Rates(Pricing):
    def model_of(self, step: BaseStep, call: Call | None = None) -> PricedModel | None:
        """The model that would answer today. None where that is not known, or its CLI states the cost."""
        if not isinstance(step, AgentStep) or isinstance(step, CliStep):
            return None
        models = [model for model in self.candidates(step.model) if model.provider]
        if call and (same := [model for model in models if model.model == call.model]):
            return same[0]
        return models[0] if models and (call is None or call.is_own) else None

    def cost(self, step: BaseStep, call: Call, usage: Usage | None) -> float | None:
        model = self.model_of(step, call)
        if model is None or usage is None:
            return call.cost
        tariff = self.tariff(model)
        has_fees = usage.charged is not None or usage.searches
        if model.model == call.model and (has_fees or not tariff):
            return call.cost
        return tariff.cost(usage) if tariff else None

    def cost_of_more_input(self, step: BaseStep, call: Call, tokens: float, *, is_shared: bool) -> float:
        """What the call would cost more with a longer prompt. Text that all items share may be cached."""
        if not (call.is_own and call.usage and tokens):
            return 0
        used, model = call.warm or call.usage, self.model_of(step, call)
        if not (tariff := model and self.tariff(model)):
            # The model's prices are unknown, so derive one from the call's cost, assuming that an output
            # token costs five times as much as an input token.
            return tokens * (call.cost or 0) / max(1, used.input + 5 * used.output)
        more = max(round(tokens), -used.input)
        cached = max(0, used.cache_read + more) if is_shared and used.cache_read else used.cache_read
        before = Usage(used.input, used.output, used.cache_read, used.cache_write)
        after = Usage(used.input + more, used.output, cached, used.cache_write)
        return tariff.cost(after) - tariff.cost(before)
