"""Walks a plan beside what one run used, and works out what each step would use on all its items."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from math import inf
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from foldrun.analysis.outline import in_running_order
from foldrun.catalog.tools import BUILTIN, UNGRANTED
from foldrun.diagnostics import Span
from foldrun.journal.events import Population
from foldrun.runs.estimates import hand_offs
from foldrun.runs.estimates.figures import (
    GUESS,
    Figures,
    added,
    margin_of_mean,
    relative_margin,
    sends_for_items,
    sent_to_range,
    slope_of,
)
from foldrun.runs.estimates.hand_offs import HandOffSize, History
from foldrun.runs.estimates.items_now import ItemsNow, may_be_changed
from foldrun.runs.estimates.measure import Listing, Measured, Node
from foldrun.runs.estimates.rates import Rates
from foldrun.system.processes import most_processes
from foldrun.workspace.names import safe_tool_name
from foldrun.workspace.plan import (
    CLI_WIDTH,
    DEFAULT_WIDTH,
    AgentStep,
    AnyTool,
    BaseStep,
    CliStep,
    FanOut,
    Flow,
    FlowStep,
    HttpTool,
    McpTool,
    ScriptTool,
    Step,
    ToolStep,
    is_pipeline,
    tools_of,
    wants_batch,
    with_inner_steps,
)

LONG_HANDOFF = 200_000  # tokens, which is more than many models take
_TOO_LONG = "{} would be handed about {:,.0f} tokens, which its model may not take; `fold:` splits them"
_UNSURE = "the items of {} may or may not grow with the earlier ones; the range covers both"


class ProjectedPart(Struct, frozen=True, kw_only=True):
    """A step, an item or a flow, as it would be in the whole run."""

    figures: Figures
    once: float = 0  # dollars for filling a cache, which do not grow with the items
    seconds: float = 0
    # For each concurrency limit, such as the provider's: the seconds of work divided by that limit.
    load: dict[str, float] = {}
    output: HandOffSize
    items: float | None = None
    measured: int = 1  # how many items were measured

    @property
    def total(self) -> Figures:
        return replace(self.figures, cost=self.figures.cost + self.once)


class Projector:
    """`now` has today's items, for an estimate from an earlier run. Without it, the run is a sample."""

    def __init__(
        self,
        run: Measured,
        rates: Rates,
        now: Mapping[Span, ItemsNow] | None = None,
        edited: Mapping[Span, int] | None = None,
        *,
        batch: bool = False,
        widest: int | None = None,
    ) -> None:
        """`edited` says by how many bytes a step's prompt has grown since the run.

        `widest` is the most calls that the provider is taken to answer at once.
        """
        self._run, self._rates, self._batch, self._widest = run, rates, batch, widest
        self._is_sample, self._now, self._edited = now is None, now or {}, edited or {}
        self._saved: dict[str, HandOffSize] = {}  # by path
        self._unsure: set[Span] = set()  # the steps whose table or folder an earlier step may write
        # Steps that must pay again, since an edit prevents reusing their replies.
        self._repaid: set[Span] = set()
        self.notes: dict[str, None] = {}
        self.seen: set[Span] = set()  # the steps that ran

    def steps(self, flow: Flow) -> list[list[tuple[Step, ProjectedPart]]]:
        """For each group, the steps that ran."""
        self._unsure = set(may_be_changed(flow))
        return self._groups(flow, self._run.top, (), in_item=False)

    def _groups(
        self, flow: Flow, scope: Node, history: History, *, in_item: bool
    ) -> list[list[tuple[Step, ProjectedPart]]]:
        groups = []
        for group in in_running_order(flow):
            nodes = [(step, scope.steps.get(step.id)) for step in group.steps]
            parts = [(s, self._step(s, node, history, in_item)) for s, node in nodes if node and node.ran]
            if ran := [(step, part) for step, part in parts if part]:
                groups.append(ran)
                history = (*history, tuple(part.output for _, part in ran))
        return groups

    def _step(self, step: Step, node: Node, history: History, in_item: bool) -> ProjectedPart | None:
        """None if it had no items, or has become or ceased to be a fan-out since the run."""
        if step.each:
            # An edited step cannot reuse its replies. Nor can the item's later steps, whose input changes.
            inner = (each.span for each in with_inner_steps(step))
            repaid = list(dropwhile(lambda span: span not in self._edited, inner))
            self._repaid.update(repaid)
            part = self._fan_out(step, step.each, node, history)
            if part and not in_item:
                share, figures = part.output.answered, part.figures
                figures = replace(figures, answered=figures.answered * share, reused=figures.reused * share)
                output = replace(part.output, answered=0) if repaid else part.output
                part = replace(part, figures=figures, output=output)
        else:
            part = None if node.listing else self._instance(step, node, history, in_item)
        if part:
            self._saved |= {save.path: part.output for save in step.saves}
        return part

    def _instance(self, step: Step, node: Node, history: History, in_item: bool) -> ProjectedPart:
        """A plain step, or one item of a fan-out."""
        self.seen.add(step.span)
        own = self._own(step, node, history, in_item)
        if not isinstance(step, FlowStep):
            return own
        groups = [[part for _, part in g] for g in self._groups(step.flow, node, history, in_item=in_item)]
        parts = [own, *(part for group in groups for part in group)]
        outputs = [part.output for group in (groups if step.is_pipeline else groups[-1:]) for part in group]
        figures = added(part.figures for part in parts)
        if not any(part.items is not None and part.figures.high_sent_to for part in parts):
            # An item counts once, however many sends it has.
            figures = _with_sends(figures, figures.sent_to > 0)
        return ProjectedPart(
            figures=figures,
            once=sum(part.once for part in parts),
            seconds=own.seconds + sum(max(part.seconds for part in group) for group in groups),
            load=_merged(part.load for part in parts),
            output=hand_offs.as_one_reply(step.id, outputs),
            items=next((part.items for part in parts if part.items is not None), None),
        )

    def _own(self, step: Step, node: Node, history: History, in_item: bool) -> ProjectedPart:
        """The step's own calls, with the hand-off that it would get."""
        fold = step.fold if isinstance(step, AgentStep) and node.calls else None
        given = hand_offs.handed(history, "previous" if fold else step.context)
        costs = [self._rates.cost(step, call, call.warm or call.usage) for call in node.calls]
        cost, tokens = sum(filter(None, costs)), self._run.tokens_a_byte
        once = sum(self._rates.cost(step, call, call.usage) or 0 for call in node.calls) - cost
        times, shares, seconds = 1.0, 1, node.seconds
        longer = given.size - given.seen_size  # bytes, in each call
        if fold:
            seen, whole = hand_offs.fold_work(given, fold, node, self._width(step))
            times, shares, seconds = whole.calls / seen.calls, whole.calls, seconds * whole.waves / seen.calls
            longer = whole.material / whole.calls - seen.material / seen.calls
        elif node.calls and longer > 0 and given.size * tokens > LONG_HANDOFF:
            self.notes[_TOO_LONG.format(step.name, round(given.size * tokens, -3))] = None
        is_shared = in_item and not fold
        more = times * self._cost_of_more(step, node, longer * tokens, is_shared)
        edited = times * self._cost_of_more(step, node, self._edited.get(step.span, 0) * tokens, is_shared)
        cost = max(0, cost * times + more + edited)
        batchable = cost * self._batchable_share(step, 1 if in_item else 1 - 1 / shares)
        # Assume here that every item has a reusable reply. `_step` scales this to the share that do.
        answered = cost if in_item and step.span not in self._repaid else 0
        figures = Figures(
            cost=cost,
            margin=GUESS * abs(edited) + (abs(more) * (GUESS + given.doubt) if more else 0),
            unpriced=costs.count(None),
            calls=len(costs) * times,
            batchable=batchable,
            batched=batchable if wants_batch(step, self._batch) else 0,
            answered=answered,
            reused=answered if step.reuse > 0 else 0,
        )
        figures = _with_sends(figures, in_item and _sends(step, node))
        output = hand_offs.reply_of(step, node, given)
        return ProjectedPart(
            figures=figures, once=once, seconds=seconds, load=self._load(step, seconds), output=output
        )

    def _batchable_share(self, step: Step, in_fan_out: float) -> float:
        """`in_fan_out` is the share of its calls that are for an item, or for a part of a fold."""
        model = None if step.always else self._rates.model_of(step)
        return in_fan_out if model and self._rates.has_batch_api(model) else 0

    def _cost_of_more(self, step: Step, node: Node, tokens: float, is_shared: bool) -> float:
        return sum(
            self._rates.cost_of_more_input(step, call, tokens, is_shared=is_shared) for call in node.calls
        )

    def _load(self, step: Step, seconds: float) -> dict[str, float]:
        name = step.id if step.at_once or (step.each and step.each.parallel) else type(step).__name__
        return {name: seconds / self._width(step)}

    def _width(self, step: Step) -> int:
        stated = step.at_once or (step.each.parallel if step.each else None)
        if isinstance(step, ToolStep):
            return min(stated or DEFAULT_WIDTH, most_processes())
        if isinstance(step, CliStep):
            return stated or CLI_WIDTH
        if not isinstance(step, AgentStep):
            return stated or DEFAULT_WIDTH
        limit = self._rates.concurrency(step.model)
        return min(filter(None, [stated or limit or DEFAULT_WIDTH, limit, self._widest]))

    def _fan_out(self, step: Step, each: FanOut, node: Node, history: History) -> ProjectedPart | None:
        listing = node.listing
        nodes = {at: item for at, item in node.items.items() if item.ran}
        if not (listing and nodes):
            return None
        whole, mean_size, source = self._items_of(step, each, listing, history)
        inner = hand_offs.without(history, listing.sources)
        parts = [self._instance(step, item, inner, True) for item in nodes.values()]
        all_sizes = listing.sizes
        sizes = [all_sizes[min(at, len(all_sizes)) - 1] for at in nodes]  # a later round may list fewer
        figures = self._scaled(step, parts, list(nodes.values()), sizes, whole, mean_size, source)
        seconds, load = self._time(step, parts, whole)
        outputs, larger = [part.output for part in parts], mean_size - fmean(sizes)
        # Longer items make the hand-off longer in two ways: their replies may be longer, and each reply is
        # labelled with its item.
        longer = (slope_of(sizes, [each.size for each in outputs]) or 0) * larger
        seen_label = hand_offs.label_size(listing, 0, is_row=is_pipeline(step))
        label = hand_offs.label_size(listing, mean_size - fmean(all_sizes), is_row=is_pipeline(step))
        taken = len(listing.values)
        output = replace(
            source,
            step=step.id,
            seen_size=taken * (fmean(each.seen_size for each in outputs) + seen_label),
            size=whole * (max(0, fmean(each.size for each in outputs) + longer) + label),
            seen_replies=taken,
            replies=whole,
            growth=whole / taken * fmean(each.growth for each in outputs),
            doubt=source.doubt + relative_margin([o.size for o in outputs], whole, is_sample=self._is_sample),
        )
        once = sum(part.once for part in parts) if whole else 0
        return ProjectedPart(
            figures=figures,
            once=once,
            seconds=seconds,
            load=load,
            output=output,
            items=whole,
            measured=len(parts),
        )

    def _time(
        self, step: Step, parts: Sequence[ProjectedPart], whole: float
    ) -> tuple[float, dict[str, float]]:
        """A fan-out takes as long as its busiest limit needs, and no less than its slowest item."""
        loads, usual = [part.load for part in parts], fmean(part.seconds for part in parts)
        if isinstance(step, FlowStep) and not step.is_pipeline:
            loads.append(self._load(step, usual * len(parts)))
        load = {name: work * whole / len(parts) for name, work in _merged(loads).items()}
        busiest = max(load.values(), default=0)
        # One item's usual time is added, since the first item runs alone to fill the prompt cache and the
        # last finishes alone. The total is capped at the time for running all items one by one.
        return min(max(busiest, *(part.seconds for part in parts)) + usual, whole * usual), load

    def _items_of(
        self, step: Step, each: FanOut, listing: Listing, history: History
    ) -> tuple[float, float, HandOffSize]:
        """How many items the whole run would have, their mean size, and what they come from."""
        listed = listing.sample_of or Population(len(listing.values), sum(listing.sizes))
        count, size = listed.count, listed.size
        path = (each.path or "").removeprefix("workspace/")
        source = self._saved.get(path) or hand_offs.latest_output(history, listing.sources)
        if not source and path.startswith("outputs/"):
            source = hand_offs.handed(history, "previous")  # only an earlier step can have written it
        if not source and (now := self._now.get(step.span)):
            return now.count, now.size / (now.count or 1), HandOffSize(answered=now.answered)
        if not source and step.span in self._unsure:
            # An earlier step may write this table or folder, so it may grow as much as any earlier output.
            source = HandOffSize(may_grow=max([1, *(out.growth for group in history for out in group)]))
        source = source or HandOffSize()
        whole, most = (count + listing.dropped) * source.growth, each.max or inf
        if whole > 0:
            taken = min(whole, most)
            source = replace(
                source,
                doubt=source.doubt if whole < most else 0,
                may_grow=min(whole * source.may_grow, most) / taken,
                may_shrink=min(whole * source.may_shrink, most) / taken,
            )
        if source.may_grow > 1 or source.may_shrink < 1:
            self.notes[_UNSURE.format(step.name)] = None
        return min(whole, most), size / count, source

    def _scaled(
        self,
        step: Step,
        parts: Sequence[ProjectedPart],
        nodes: Sequence[Node],
        sizes: Sequence[int],
        whole: float,
        mean_size: float,
        source: HandOffSize,
    ) -> Figures:
        """The items' mean, corrected for the sizes of those that were not measured, times their number."""
        mean, costs = added(p.figures for p in parts).times(1 / len(parts)), [p.figures.cost for p in parts]
        larger = mean_size - fmean(sizes)
        if (slope := slope_of(sizes, costs)) is not None:
            more, costs = slope * larger, [c - slope * size for c, size in zip(costs, sizes, strict=True)]
        elif step.each and step.each.over == "files":
            more = 0  # a picture's or a PDF's bytes say little about its tokens
        else:
            tokens = larger * self._run.tokens_a_byte
            more = fmean(self._cost_of_longer_item(step, node, tokens) for node in nodes)
        margin = margin_of_mean(costs, whole, is_sample=self._is_sample) if mean.cost else 0
        scaled = mean.times(whole * (max(0, 1 + more / mean.cost) if mean.cost else 1))
        low, high = sent_to_range([part.figures for part in parts], whole, is_sample=self._is_sample)
        doubt = scaled.cost * source.doubt if scaled.cost else 0
        return replace(
            scaled,
            margin=scaled.margin + whole * (margin + GUESS * abs(more)) + doubt,
            upside=scaled.upside + scaled.cost * (source.may_grow - 1),
            downside=scaled.downside + scaled.cost * (1 - source.may_shrink),
            calls=mean.calls * whole,
            sent_to=mean.sent_to * whole,
            low_sent_to=low,
            high_sent_to=high if sends_for_items(step) else 0,
        )

    def _cost_of_longer_item(self, step: Step, node: Node, tokens: float) -> float:
        """An item is in the prompt of every step that works on it, so each of them pays for its length."""
        nested = sum(self._cost_of_longer_item(inner, its, tokens) for inner, its in node.nested(step))
        return self._cost_of_more(step, node, tokens, False) + nested


def _merged(loads: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for load in loads:
        for name, work in load.items():
            total[name] = total.get(name, 0) + work
    return total


def _with_sends(figures: Figures, is_sent_to: bool) -> Figures:
    return replace(figures, sent_to=is_sent_to, low_sent_to=is_sent_to, high_sent_to=is_sent_to)


def _sends(step: BaseStep, node: Node) -> bool:
    """Whether the step called an outward tool."""
    tools = tools_of(step)
    if not isinstance(step, AgentStep) or isinstance(step, CliStep):
        return any(tool.outward for tool in tools)
    return any(_is_outward(called, tools) for called in node.tools)


def _is_outward(called: str, tools: Sequence[AnyTool]) -> bool:
    """The journal has only the name that the model used, so the tool's file is found from that."""
    for tool in tools:
        if isinstance(tool, ScriptTool) and called == safe_tool_name(tool.name):
            return tool.outward
    if called in (*BUILTIN, *UNGRANTED) or called.startswith("consult_"):
        return False
    stems = {safe_tool_name(tool.name): tool for tool in tools if isinstance(tool, HttpTool)}
    apis = [tool for stem, tool in stems.items() if called == f"call_{stem}" or called.startswith(f"{stem}_")]
    # An MCP server chooses its own tools' names, so any other name may be one of those.
    servers = [tool for tool in tools if isinstance(tool, McpTool)]
    return any(tool.outward for tool in apis or servers)
