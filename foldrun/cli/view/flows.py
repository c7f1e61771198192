"""A flow before it runs: the summary of `foldrun plan`, and the tree and flowchart of `foldrun graph`."""

import re
import shlex
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING

from rich.text import Text
from rich.tree import Tree

from foldrun.analysis.outline import AgentModel, FlowOutline, GroupOutline, StepLabels
from foldrun.analysis.summary import AgentPermissions, MinMax, PlanSummary
from foldrun.cli.view import Screen, harmless, one_line, spaced
from foldrun.cli.view.estimates import likely_lines

if TYPE_CHECKING:
    from foldrun.runs.estimates.likely import PlanReport


def print_plan(plan: "PlanReport") -> None:
    screen = Screen(err=False)
    steps = [step for flow in plan.flows for group in flow.groups for step in group.labels]
    pipelines = {step.flow: step.name for step in steps if step.name.startswith("each:")}
    for index, flow in enumerate(plan.flows):
        title = f"{pipelines[index]}, for each item" if index in pipelines else flow.name
        screen.print(*_flow(flow, title, screen), "")
    if plan.agents:
        rows = [(f"  {one_line(name)}", _permissions(each)) for name, each in plan.agents.items()]
        screen.print("May touch", *screen.table(rows), "")
    screen.print(*_bounds(plan, screen))


def _flow(flow: FlowOutline, title: str, screen: Screen) -> Iterator[str]:
    budget = "" if flow.budget_usd is None else f" (budget ${flow.budget_usd:g})"
    yield screen.bold(one_line(title)) + budget
    for group in flow.groups:
        for planned in group.steps:
            yield f"  {group.number}. {_heading(planned.step, screen)}"
            for use in planned.seats:
                yield f"       {screen.dim(_model(use))}"
                if use.command:
                    yield "       $ " + harmless(shlex.join(use.command)).replace("\n", "\\n")


def _model(use: AgentModel) -> str:
    part = "" if use.part == "step" else f"{use.part} {use.agent}: "
    models = " or ".join(f"{c.provider}/{c.model}" if c.provider else c.model for c in use.candidates)
    if use.runner:
        models = f"{use.model or 'its own choice of model'} on {use.runner}"
    source = "the default" if use.model_from == "default" else f"from the {use.model_from}"
    if use.asked != use.model and use.model_from != "default":
        source = f"{use.asked}, {source}"
    effort = f", effort {use.effort} (from the {use.effort_from})" if use.effort else ""
    return one_line(f"{part}{models} ({source}){effort}", 400)


def _permissions(permissions: AgentPermissions) -> str:
    lists = {"outward": permissions.outward, "asks before": permissions.asked, "secrets": permissions.secrets}
    facts = [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]
    tools = ", ".join(permissions.tools) or "no tools"
    if permissions.network:
        facts.append("network")
    return one_line("; ".join([tools, *facts]), 2000)


def _bounds(plan: "PlanReport", screen: Screen) -> Iterator[str]:
    calls, cost = plan.calls.max, plan.cost_usd.max
    uses = [use for f in plan.flows for g in f.groups for step in g.steps for use in step.seats]
    for provider in plan.providers:
        yield f"Provider     {one_line(provider, 1000)}"
    for items in plan.items:
        unsure = "" if items.certain else " now, but the run may change that before it reads them"
        yield f"Items        {items.count:,} {one_line(items.source, 300)}{unsure}"
    yield f"Attempts     {_range(plan.steps)}"
    yield f"Model calls  {'no bound' if calls is None else f'at most {calls:,}'}"
    if cost is not None:
        proviso = ", if every prompt and reply is as long as can be" if cost else ""
        if any(use.runner for use in uses):
            proviso = ", plus what a coding CLI spends in the turns that pass the budget"
        yield f"Cost         at most ${cost:,.2f}{proviso}"
    else:
        yield f"Cost         {'no bound' if plan.unbounded else 'unknown'}"
    yield from likely_lines(
        plan.likely, fans_out=any(s.each for f in plan.flows for g in f.groups for s in g.labels)
    )
    for warning in [*_warnings(plan, uses), *plan.likely.notes]:
        yield f"{screen.mark('warning')} {one_line(warning, 1000)}"


def _warnings(plan: PlanSummary, uses: list[AgentModel]) -> Iterator[str]:
    yield from plan.unbounded
    if plan.cost_usd.max is None and any(use.runner for use in uses):
        yield "a coding CLI makes its own calls; only a `budget:` on one that reports cost bounds them"
    if any(use.candidates and use.candidates[0].provider is None for use in uses):
        yield "the provider is whichever key is set; pass --provider to see its models and prices"
    elif plan.unpriced:
        yield f"no price is known for {', '.join(plan.unpriced)}; add it to the provider's `prices:`"


def _range(bounds: MinMax) -> str:
    if bounds.max is None:
        return f"at least {bounds.min:,}, with no bound"
    return f"{bounds.min:,}" if bounds.min == bounds.max else f"{bounds.min:,} to {bounds.max:,}"


def tree_lines(flows: list[FlowOutline], screen: Screen) -> list[str]:
    drawn: set[int] = set()

    def branch(parent: Tree, label: str) -> Tree:
        return parent.add(Text.from_ansi(label))  # a Text, unlike a str, is never read as markup

    def add_flow(parent: Tree, flow: FlowOutline) -> None:
        for group in flow.groups:
            number, holder = f"{group.number}. ", parent
            if len(group.labels) > 1:
                routed = any(step.condition for step in group.labels)
                number, holder = "", branch(parent, number + ("by marker" if routed else "at once"))
            for step in group.labels:
                label = spaced(_heading(step, screen), screen.dim(one_line(step.instruction, 60)))
                add_details(branch(holder, number + label), step)

    def add_details(parent: Tree, step: StepLabels) -> None:
        if step.flow in drawn:
            branch(parent, "as above")
        elif step.flow is not None:
            drawn.add(step.flow)
            add_flow(parent, flows[step.flow])
        if step.on_fail:
            branch(parent, f"on-fail: {one_line(step.on_fail)}")
        if step.delegates:
            branch(parent, f"delegates: {one_line(', '.join(step.delegates))}")

    root = Tree(Text.from_ansi(screen.bold(one_line(flows[0].name))))
    root.ASCII_GUIDES = ("   ", "|  ", "|- ", "`- ")
    root.TREE_GUIDES = [("   ", "│  ", "├─ ", "└─ ") if screen.has_unicode else root.ASCII_GUIDES]
    add_flow(root, flows[0])
    return screen.render(root)


def _heading(step: StepLabels, screen: Screen) -> str:
    """The step's name, with the options that shape the run."""
    loop = step.loop and f"{step.loop}, back to {step.back_to}"
    stop = step.stop_if and f"stop if {step.stop_if}"
    facts = [step.condition, *step.gates, step.each, *step.notes, loop, stop]
    shape = "; ".join(one_line(fact) for fact in facts if fact)
    return screen.bold(one_line(step.name)) + screen.paint(shape and f" [{shape}]", "cyan")


def _mermaid_label(*lines: str | None) -> str:
    """A quoted label. Characters that Mermaid would read as syntax, markdown or HTML are escaped."""
    texts = (one_line(line, 60) for line in lines if line)
    coded = (re.sub(r"[^\w ,.?!/'-]|_", lambda found: f"#{ord(found[0])};", text) for text in texts)
    return f'"{"<br>".join(coded)}"'


class Flowchart:
    """`lines` is the Mermaid source. A flow that is called several times is drawn in full only once."""

    def __init__(self, flows: list[FlowOutline]) -> None:
        self._flows = flows
        self._numbers = count(1)
        self._drawn: set[int] = set()
        self._depth = 1
        self.lines = ["flowchart TD"]
        self._flow(flows[0])

    def _flow(self, flow: FlowOutline) -> None:
        ends = [self._node("([", "])", "start")]
        entries: dict[int, list[str]] = {}
        stops: list[tuple[str, str]] = []
        for group in flow.groups:
            entry = self._entry(group, ends)
            boxes = [self._box(step, group.number) for step in group.labels]
            entries[group.number] = boxes if entry == ends and len(boxes) == 1 else entry
            ends = []
            for step, box in zip(group.labels, boxes, strict=True):
                self._join(entry, box, step.condition)
                ends += [box, *self._other_agents(step, box)]
                if step.back_to is not None:
                    alone = step.back_to == group.number
                    self._join([box], box if alone else entries[step.back_to][0], step.loop, "-.->")
                if step.stop_if:
                    stops.append((box, f"stop if {step.stop_if}"))
            if group.may_be_passed:
                skip = self._node("([", "])", "skip")
                self._join(entry, skip, "no match")
                ends.append(skip)
        end = self._node("([", "])", "end")
        self._join(ends, end)
        for box, label in stops:
            self._join([box], end, label, "-.->")

    def _entry(self, group: GroupOutline, ends: list[str]) -> list[str]:
        """Draw the group's gates, then a fork if it has several steps. Return the nodes that lead on."""
        routed = any(step.condition for step in group.labels)
        shapes = [("{{", "}}", gate) for step in group.labels if not step.condition for gate in step.gates]
        if routed or len(group.labels) > 1:
            shapes.append(("{", "}", "by marker") if routed else ("([", "])", "at once"))
        for shape in shapes:
            self._join(ends, drawn := self._node(*shape))
            ends = [drawn]
        return ends

    def _box(self, step: StepLabels, number: int) -> str:
        # A conditional step's gates go inside its box, since they apply only if its branch is taken.
        gates = step.gates if step.condition else ()
        title, notes = f"{number} · {step.name}", ", ".join(step.notes)
        if step.flow is None or step.flow in self._drawn:
            start, end = ("(", ")") if step.kind == "agent" else ("[", "]")
            if step.each:
                start, end = "[[", "]]"
            return self._node(start, end, title, step.instruction, *gates, step.each, notes)
        self._drawn.add(step.flow)
        name = f"n{next(self._numbers)}"
        label = _mermaid_label(", ".join(filter(None, [title, *gates, step.each, notes])))
        self._add(f"subgraph {name} [{label}]")
        self._depth += 1
        self._flow(self._flows[step.flow])
        self._depth -= 1
        self._add("end")
        return name

    def _other_agents(self, step: StepLabels, box: str) -> list[str]:
        others = []
        for label, agent in [("on-fail", step.on_fail), *(("may delegate", name) for name in step.delegates)]:
            if agent:
                others.append(self._node("(", ")", agent))
                self._join([box], others[-1], label, "-.->")
        return others

    def _node(self, opening: str, closing: str, *lines: str | None) -> str:
        name = f"n{next(self._numbers)}"
        self._add(f"{name}{opening}{_mermaid_label(*lines)}{closing}")
        return name

    def _join(self, sources: list[str], target: str, label: str | None = None, arrow: str = "-->") -> None:
        if label:
            arrow += f"|{_mermaid_label(label)}|"
        for source in sources:
            self._add(f"{source} {arrow} {target}")

    def _add(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)
