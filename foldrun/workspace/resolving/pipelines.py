"""A fan-out and the `each: results` steps after it become one step, which runs a flow for each item."""

from collections.abc import Sequence

from msgspec.structs import replace

from foldrun.workspace.plan import (
    CLI_WIDTH,
    BaseStep,
    CliStep,
    FanOut,
    Flow,
    FlowStep,
    Group,
    Step,
    new_steps,
    with_inner_steps,
)
from foldrun.workspace.resolving.index import Lookup


def with_pipelines(groups: Sequence[Group], name: str, lookup: Lookup) -> tuple[Group, ...]:
    chains: list[tuple[Group, list[Group]]] = []  # a group, and the `each: results` groups that follow it
    joined = []
    for group in groups:
        for step in group.steps:
            _check_saves(step, lookup)
            _check_new(step, lookup)
        following = list(filter(_takes_results, group.steps))
        _check_one_table(following, lookup)
        if group.steps and all(step.always for step in group.steps):
            # A group of `always:` steps runs at the end of the flow, so it does not split a pipeline.
            joined.append(group)
        elif not following:
            chains.append((group, []))
        elif problem := _why_not_following(group, chains[-1][0] if chains else None):
            lookup.report("misplaced-results", following[0].span, *problem)
        else:
            chains[-1][1].append(group)
    for head, rest in chains:
        steps = [_pipeline(step, rest, name, lookup) if rest and step.each else step for step in head.steps]
        joined.append(Group(head.number, tuple(steps)))
    joined.sort(key=lambda group: group.number)
    _check_paths([step for group in joined for step in group.steps], lookup)
    return tuple(joined)


def _takes_results(step: BaseStep) -> bool:
    return step.each is not None and step.each.over == "results"


def _why_not_following(group: Group, head: Group | None) -> tuple[str, str] | None:
    if not all(map(_takes_results, group.steps)):
        hint = "give each: results to every step with this number, or renumber the others"
        return f"group {group.number} mixes steps for each item with steps that run once", hint
    if head and not head.steps:
        return None  # its step has an error, which has been reported
    fan_outs = [step for step in head.steps if step.each] if head else []
    if not fan_outs:
        hint = "put it straight after a step with each: rows of, files in, items or lines"
        return "each: results does not follow a fan-out", hint
    if len(fan_outs) > 1:
        hint = "keep one fan-out there, and give the other steps each: results and a later number"
        return f"group {fan_outs[0].group} has {len(fan_outs)} fan-outs, so the items are unclear", hint
    return None


def _pipeline(first: Step, rest: list[Group], name: str, lookup: Lookup) -> FlowStep:
    """The first step's routing, `?` and gates are about the whole fan-out, so the new step takes them.

    The first step keeps its gates too, to be told what was said at them. They are not asked again.
    """
    inner = replace(first, optional=False, case=None, otherwise=False, when=None, commands={})
    groups = [Group(first.group, (inner,)), *rest]
    steps = [step for group in groups for step in group.steps]
    for step in steps:
        if step.loop and step.loop.back_to is not None and step.loop.back_to < first.group:
            message = f"back-to: one item cannot go back to group {step.loop.back_to}, which runs for all"
            lookup.report("bad-value", step.span, message, f"name a group from {first.group} on")
    return FlowStep(
        id=f"each:{first.id}",
        name=f"each:{first.name}",
        span=first.span,
        group=first.group,
        optional=first.optional,
        case=first.case,
        otherwise=first.otherwise,
        when=first.when,
        commands=first.commands,
        gates=first.gates,
        context=first.context,
        workplace=first.workplace,
        each=_merged([step.each for step in steps if step.each]),
        saves=tuple(dict.fromkeys(save for step in steps for save in step.saves)),
        flow=Flow(
            name=name,
            span=first.span,
            groups=tuple(Group(group.number, tuple(map(_for_one_item, group.steps))) for group in groups),
        ),
        is_pipeline=True,
    )


def _merged(fan_outs: list[FanOut]) -> FanOut:
    counts = [each.tolerate for each in fan_outs if each.tolerate is not None]
    percents = [each.tolerate_percent for each in fan_outs if each.tolerate_percent is not None]
    return replace(
        fan_outs[0],
        parallel=None,
        tolerate=max(counts, default=None),
        tolerate_percent=max(percents, default=None),
    )


def _for_one_item(step: Step) -> Step:
    at_once = (step.each and step.each.parallel) or (CLI_WIDTH if isinstance(step, CliStep) else None)
    return replace(
        step, each=None, saves=(), at_once=at_once, on_fail=step.on_fail and replace(step.on_fail, saves=())
    )


def _check_saves(step: Step, lookup: Lookup) -> None:
    if not (step.each and isinstance(step, FlowStep)):
        return
    for inner in with_inner_steps(step):
        if inner.saves and inner is not step and inner is not step.on_fail:
            message = f"every item would write {inner.saves[0].path}, and only the last one's would be left"
            hint = f"move save: from {inner.name} to this step, for a row for each item"
            lookup.report("conflicting-options", step.span, message, hint)


def _check_new(step: Step, lookup: Lookup) -> None:
    if isinstance(step, FlowStep) and (step.each or step.always) and any(new_steps(step.flow)):
        when = "for each item" if step.each else "however the flow ends"
        message = f"{step.name} runs {when}, but its `each: new` step can take its items only once in a run"
        hint = "take the new items in a step of this flow, or remove `new` there"
        lookup.report("conflicting-options", step.span, message, hint)


def _check_one_table(group: list[Step], lookup: Lookup) -> None:
    saving = [step for step in group if step.saves]
    for step in saving[1:]:
        if set(step.saves) != set(saving[0].saves):
            message = (
                f"save: writes a row for every item, so the files of {saving[0].name} and {step.name} "
                "would hold the same rows"
            )
            lookup.report("conflicting-options", step.span, message, "keep save: on one step of the group")


def _check_paths(steps: list[Step], lookup: Lookup) -> None:
    """Paths are compared without case, as the file systems of macOS and Windows compare them."""

    def file_at(path: str) -> str:
        return str(lookup.workspace.absolute(path)).casefold()

    saved_in: dict[str, int] = {}
    for step in steps:
        for save in step.saves:
            path = file_at(save.path)
            if step.each and file_at(step.each.path_from_root) == path:
                message = f"save: would replace {save.path}, which the items come from"
                lookup.report("conflicting-options", step.span, message, "save under another name")
            if saved_in.get(path) == save.group and not (step.case or step.otherwise):
                message = (
                    f"two steps of group {save.group} write {save.path}, so one would replace the other's"
                )
                lookup.report("conflicting-options", step.span, message, "save under two names")
            saved_in[path] = save.group
