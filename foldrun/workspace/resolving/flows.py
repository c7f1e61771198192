"""A flow's definition, resolved into groups of steps."""

import math
import re
from collections import Counter

from msgspec import Struct
from msgspec.structs import asdict, replace

from foldrun.diagnostics import Span
from foldrun.workspace import plan
from foldrun.workspace.keys import Settings, notify_of
from foldrun.workspace.names import fold, quoted, suggest
from foldrun.workspace.parsing.definitions import Prose, StepDefinition
from foldrun.workspace.plan import AgentStep, BaseStep, Flow, Group, Step
from foldrun.workspace.resolving import step_options
from foldrun.workspace.resolving.agents import AgentResolver, Layers, in_force, level_of
from foldrun.workspace.resolving.index import IndexEntry, Lookup
from foldrun.workspace.resolving.pipelines import with_pipelines
from foldrun.workspace.schemas import file_inputs
from foldrun.workspace.values import Ref

MAX_NESTING = 3

# The options of a flow step that its inner steps inherit. Its timeout and retry apply to the whole flow.
_HANDED_DOWN = (
    "model",
    "effort",
    "context",
    "max-turns",
    "max-tool-calls",
    "wrap-up-after",
    "wrap-up",
    "max-output-tokens",
    "batch",
)
_INHERITED = (*_HANDED_DOWN, "timeout", "retry", "workdir", "worktree", "sandbox")
# The fields of a failed step that its `on-fail` agent takes over.
_TAKEN_OVER = (
    "instruction",
    "json",
    "schema",
    "verify",
    "judge",
    "loop",
    "stop_if",
    "skip_if",
    "exit_commands",
    "saves",
    "context",
    "reuse",
)


class _Nesting(Struct, frozen=True):
    """The flows that enclose a step, and what it inherits from them."""

    flows: tuple[IndexEntry, ...] = ()  # outermost first
    calls: tuple[Span, ...] = ()  # the step by which each of those flows calls the next
    layers: Layers = ()
    after_json: bool = False  # whether an earlier step may give JSON, which `each: items` needs
    reuse: float = 0  # for the steps that have no `reuse:` of their own
    most_reuse: float = math.inf  # the calling steps' lowest `reuse:`, which no inner step may exceed


class FlowResolver:
    def __init__(self, lookup: Lookup, agents: AgentResolver) -> None:
        self._lookup = lookup
        self._agents = agents
        self._links = agents.links
        self._checked: set[str] = set()
        self._nested: dict[tuple[object, ...], Flow] = {}
        self._gives_json: dict[str, bool] = {}  # by the path of each nested flow

    def resolve(self, entry: IndexEntry, *, after_json: bool = False) -> Flow:
        """Steps with errors are left out; the errors are in the lookup's findings."""
        self._nested.clear()
        flow = self._flow(entry, _Nesting(after_json=after_json))
        return replace(flow, budget=self._lookup.defaults.settings.budget) if flow.budget is None else flow

    def step_of(self, agent: IndexEntry) -> AgentStep:
        return self._plain_step(agent, Span(agent.path), 1, _Nesting())

    def of_agent(self, entry: IndexEntry) -> Flow:
        step = self.step_of(entry)
        return Flow(
            name=entry.name,
            span=step.span,
            description=step.agent.description,
            groups=(Group(1, (step,)),),
            budget=self._lookup.defaults.settings.budget,
            timezone=self._lookup.defaults.settings.timezone,
            notify=notify_of(self._lookup.defaults.settings),
        )

    def _flow(self, entry: IndexEntry, outer: _Nesting) -> Flow:
        definition = self._lookup.use(entry)
        if entry.path not in self._checked and not self._lookup.workspace.is_snapshot:
            self._checked.add(entry.path)
            self._lookup.add(*step_options.flow_mistakes(definition, self._lookup.workspace))
        settings = definition.settings
        nesting = replace(outer, flows=(*outer.flows, entry), layers=[("flow", settings), *outer.layers])
        nesting = replace(nesting, reuse=step_options.flow_reuse(definition, outer.reuse))
        groups: list[Group] = []
        uses: Counter[str] = Counter()
        for number, written in definition.groups:
            steps = filter(None, [self._step(step, nesting) for step in written])
            groups.append(Group(number, tuple(_with_unique_id(step, uses) for step in steps)))
            if not nesting.after_json and any(map(self._may_give_json, written)):
                nesting = replace(nesting, after_json=True)
        return Flow(
            name=entry.name,
            span=definition.span,
            description=settings.description or "",
            groups=with_pipelines(groups, entry.name, self._lookup),
            inputs=settings.inputs or {},
            budget=settings.budget,
            timezone=settings.timezone or self._lookup.defaults.settings.timezone,
            notify=notify_of(settings, self._lookup.defaults.settings),
        )

    def _may_give_json(self, step: StepDefinition) -> bool:
        if "schema" in step.options or ("output" in step.options and step.options.output != "text"):
            return True
        if step.kind != "flow":
            return False
        callee = self._lookup.find("flow", step.target.name)
        return callee is None or self._gives_json.get(callee.path, True)

    def _step(self, step: StepDefinition, nesting: _Nesting) -> Step | None:
        """The options are resolved even if the target is unknown, so that their mistakes are reported too."""
        options, entry = step.options, self._lookup.require(step.kind, step.target)
        base = self._base_step(step, entry, nesting)
        spans = {self._lookup.require("agent", ref): ref.span for ref in options.delegate or ()}
        team = tuple(
            replace(self._plain_step(each, span, step.group, nesting), reuse=base.reuse)
            for each, span in spans.items()
            if each
        )
        attach = self._attached(options, nesting)
        if options.on_fail and (rescuer := self._lookup.require("agent", options.on_fail)):
            plain = self._plain_step(rescuer, options.on_fail.span, step.group, nesting)
            kept = {name: getattr(base, name) for name in _TAKEN_OVER}
            on_fail = replace(
                plain,
                **kept,
                timeout=options.timeout or plain.timeout,
                retry=0,
                batch=plain.batch if options.batch is None else options.batch,
                delegates=team,
                attach=attach,
            )
            base = replace(base, on_fail=on_fail)
        continues = self._agent_name(options.continue_)
        if entry is None:
            return None
        if step.kind == "tool":
            tool = self._script(entry, step)
            return plan.ToolStep(**asdict(base), tool=tool) if tool else None
        if step.kind == "flow":
            flow = self._nested_flow(entry, step, nesting)
            return plan.FlowStep(**asdict(base), flow=flow) if flow else None
        continues = entry.name if options.continue_ is True else continues
        agent_step = replace(self._agent_step(base, entry, options, nesting, team, continues), attach=attach)
        return _with_fold(agent_step, options.fold) if options.fold else agent_step

    def _attached(self, options: Settings, nesting: _Nesting) -> tuple[str, ...]:
        if not options.attach:
            return ()
        inputs = self._lookup.use(nesting.flows[-1]).settings.inputs or {}
        files = file_inputs(inputs)
        for name in (name for name in options.attach if fold(name) not in files):
            hint = suggest(name, files.values(), f"declare it under inputs: as `{name}: file`")
            message = f"this flow has no file input {quoted(name)}"
            self._lookup.report("bad-value", options.by_key["attach"].span, message, hint)
        return tuple(dict.fromkeys(files[fold(name)] for name in options.attach if fold(name) in files))

    def _base_step(self, step: StepDefinition, entry: IndexEntry | None, nesting: _Nesting) -> BaseStep:
        options, agent = step.options, entry if step.kind == "agent" else None
        name = agent.name if agent else f"{step.kind}:{(entry or step.target).name}"
        folder = agent.own_folder if agent else None
        outer: Layers = [*nesting.layers, *self._agents.layers(agent)]
        settings = in_force([("step", options), *outer])
        # A default timeout or retry applies to each step inside a nested flow. The step that calls the flow
        # uses only its own options, or the default would apply twice.
        attempts = options if step.kind == "flow" else settings
        if options.each and options.each.over == "items" and not nesting.after_json:
            message = "each: items has no JSON result before it to take items from"
            hint = "give an earlier step `output: json` or a schema:, or use `each: lines`"
            self._lookup.report("items-without-json", options.by_key["each"].span, message, hint)
        checks = step_options.checks(options, self._links, folder)
        judged = any(check.kind == "judge" for check in checks)
        # An unknown agent's own files cannot be searched, so its links are not reported as dead.
        instruction = Prose(step.instruction.text) if step.kind == "agent" and not agent else step.instruction
        return BaseStep(
            id=re.sub(r"[/@#+~%]", "_", name),
            name=name,
            span=step.span,
            group=step.group,
            instruction=self._links.expand(instruction, folder),
            optional=step.optional,
            case=options.case,
            otherwise=bool(options.else_),
            when=options.when,
            commands=step_options.commands(options, "case", "when"),
            exit_commands=step_options.commands(options, "stop-if", "skip-if"),
            stop_if=options.stop_if,
            skip_if=options.skip_if,
            always=bool(options.always),
            saves=tuple(plan.Save(path, step.group) for path in options.every(Settings.save)),
            loop=step_options.loop(options),
            each=step_options.fan_out(options, self._links, folder),
            json="schema" in options or options.output == "json",
            schema=step_options.schema(options, self._lookup, self._links, folder),
            verify=checks,
            judge=plan.ModelChoice(model="fast", provider=self._agents.provider(agent)) if judged else None,
            retry=attempts.retry or 0,
            timeout=attempts.timeout,
            gates=tuple(step_options.gates(step)),
            steer=self._agent_name(options.steer),
            context=settings.context or "recent",
            reuse=min(nesting.reuse if options.reuse is None else options.reuse, nesting.most_reuse),
            workplace=step_options.workplace(outer),
        )

    def _agent_step(
        self,
        base: BaseStep,
        entry: IndexEntry,
        options: Settings,
        nesting: _Nesting,
        delegates: tuple[AgentStep, ...] = (),
        continues: str | None = None,
    ) -> AgentStep:
        nearer: Layers = [("step", options), *nesting.layers]
        settings = in_force([*nearer, *self._agents.layers(entry)])
        step = AgentStep(
            **asdict(base),
            agent=self._agents.resolve(entry),
            model=self._agents.model(entry, nearer),
            limits=step_options.limits(settings),
            delegates=delegates,
            continues=continues,
            compact="" if options.compact is True else options.compact or None,
            batch=settings.batch,
        )
        if not settings.runner:
            return step
        trusted = bool(settings.trust_runner)
        return plan.CliStep(**asdict(step), runner=settings.runner, trusted=trusted, session=settings.session)

    def _plain_step(self, agent: IndexEntry, span: Span, group: int, nesting: _Nesting) -> AgentStep:
        """A step with no instruction or options of its own."""
        step = StepDefinition(span=span, group=group, target=Ref(agent.name, span))
        return self._agent_step(self._base_step(step, agent, nesting), agent, step.options, nesting)

    def _agent_name(self, ref: Ref | bool | None) -> str | None:
        """The agent's name as records spell it. The flow in a name such as review/writer is kept."""
        if not isinstance(ref, Ref):
            return None
        flow, slash, name = ref.name.rpartition("/")
        if not (entry := self._lookup.require("agent", replace(ref, name=name))):
            return None
        self._lookup.note_linked(entry.path)
        return flow + slash + entry.name

    def _script(self, entry: IndexEntry, step: StepDefinition) -> plan.ScriptTool | None:
        tool = self._agents.tools.resolve(entry)
        if isinstance(tool, plan.ScriptTool):
            return tool if step.options.sandbox is None else replace(tool, sandbox=step.options.sandbox)
        if tool:
            message = f"{entry.name} is not a script, and only a script can be a step"
            self._lookup.report("not-a-script", step.target.span, message, "grant it to an agent with tools:")
        return None

    def _nested_flow(self, entry: IndexEntry, step: StepDefinition, nesting: _Nesting) -> Flow | None:
        flows, calls = nesting.flows, (*nesting.calls, step.target.span)
        if entry in flows:
            # The message starts from the cycle's earliest step, so each way into it gives the same finding.
            start = flows.index(entry)
            first = calls.index(min(calls[start:]))
            chain = " → ".join(flow.name for flow in (*flows[first:], *flows[start : first + 1]))
            message = f"this flow runs itself, in a cycle: {chain}"
            self._lookup.report("flow-cycle", calls[first], message, "to repeat steps, use loop:")
            return None
        if len(calls) > MAX_NESTING:
            chain = " → ".join(flow.name for flow in (*flows, entry))
            message = f"flows are nested more than {MAX_NESTING} levels deep: {chain}"
            self._lookup.report("nested-too-deep", calls[0], message, "move one flow's steps into its caller")
            return None
        handed = Settings.of([setting for setting in step.options.written if setting.key in _HANDED_DOWN])
        layers: Layers = [("step", handed), *nesting.layers]
        # Calls of a flow with the same settings share one result, or the work would grow exponentially.
        settings = in_force(layers)
        inherited = [(settings.get(name), level_of(layers, name)) for name in _INHERITED]
        if (reuse := step.options.reuse) is not None:
            nesting = replace(nesting, reuse=reuse, most_reuse=min(reuse, nesting.most_reuse))
        key = (entry.path, len(calls), nesting.after_json, nesting.reuse, nesting.most_reuse, *inherited)
        if key not in self._nested:
            self._nested[key] = self._flow(entry, replace(nesting, calls=calls, layers=layers))
            self._gives_json[entry.path] = any(map(self._may_give_json, self._lookup.use(entry).steps))
        return self._nested[key]


def _with_fold(step: AgentStep, size: int | bool) -> AgentStep:
    return replace(step, fold=plan.Fold(None if size is True else size, _as_part(step)))


def _as_part(step: AgentStep) -> AgentStep:
    """Checks, markers and sending are for the whole, so a call on one share has none of them."""
    grants = step.agent.grants
    declared = tuple(tool for tool in grants.declared if not tool.outward)
    return replace(
        step,
        agent=replace(step.agent, grants=replace(grants, declared=declared)),
        on_fail=step.on_fail and _as_part(step.on_fail),
        verify=(),
        exit_commands={},
        gates=(),
        saves=(),
        delegates=(),
        **dict.fromkeys(("each", "loop", "judge", "stop_if", "skip_if", "steer", "continues", "compact")),
    )


def _with_unique_id(step: Step, uses: Counter[str]) -> Step:
    uses[step.id] += 1
    return step if uses[step.id] == 1 else replace(step, id=f"{step.id}~{uses[step.id]}")
