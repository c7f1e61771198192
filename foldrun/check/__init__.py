"""Finds what is wrong with a workspace without running it, by applying the rules to what was resolved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from foldrun.check import selection
from foldrun.check.ignores import apply_ignores
from foldrun.check.rules import flows, items, prompts, savings, schemas, secrets, tables, tools, triggers
from foldrun.check.rules.evals import check_eval
from foldrun.check.rules.models import ModelRules
from foldrun.diagnostics import Diagnostic
from foldrun.workspace.keys import Settings, notify_of
from foldrun.workspace.names import DefinitionKind
from foldrun.workspace.parsing.definitions import Definition
from foldrun.workspace.plan import (
    AgentStep,
    AnyTool,
    CliStep,
    Flow,
    FlowStep,
    Plan,
    Step,
    declared_steps,
    every_step,
    tools_of,
    with_inner_steps,
)
from foldrun.workspace.resolving import draft_plan, plan_around, warnings_or_refusal
from foldrun.workspace.resolving.agents import AgentResolver
from foldrun.workspace.resolving.flows import FlowResolver
from foldrun.workspace.resolving.index import Lookup, Workspace
from foldrun.workspace.text import DiagnosticError, SourceText


def check_workspace(workspace: Workspace, only: str | None = None) -> list[Diagnostic]:
    """The findings, sorted by place. Of the library, only what the workspace uses is checked.

    With `only`, the findings in that one file, from reading just the files that can affect them.
    """
    lookup = Lookup(workspace)
    agents = AgentResolver(lookup)
    resolver = FlowResolver(lookup, agents)
    checker, callers = _Checker(lookup), selection.FlowCallers(workspace)
    folders, entries = selection.affecting(workspace, only) if only else selection.everything(workspace)
    lookup.add(*(finding for folder in folders for finding in workspace.duplicates(folder)))
    for entry in entries:
        if entry.kind == "agent":
            checker.agent(resolver.step_of(entry))
        elif entry.kind == "tool" and (tool := agents.tools.resolve(entry)):
            checker.tool(tool)
        elif entry.kind == "flow":
            # In a flow that another flow calls, `each: items` may take its JSON from the caller. So a lack of
            # JSON is reported when the caller is checked, and not here.
            is_called = callers.is_called(entry)
            checker.flow(resolver.resolve(entry, after_json=is_called), is_called=is_called)
        elif entry.kind == "eval":
            check_eval(lookup, resolver, agents.links, lookup.use(entry))
        checker.file(entry.kind, entry.path)
        after = lookup.use(entry).settings.after
        followed = lookup.require("flow", after) if after else None
        if entry.kind == "flow" and selection.is_own(workspace, entry.path):
            lookup.add(*triggers.idle_triggers(lookup.use(entry), followed.path if followed else None))
    # A broken skill in the workspace itself is already reported as an error, so the `skipped-skill` warning
    # about it is dropped.
    return [
        finding
        for finding in checker.findings(only)
        if finding.rule != "skipped-skill" or not selection.is_own(workspace, finding.span.path)
    ]


def checked_plan(
    root: Path,
    target: str,
    *,
    provider: str | None = None,
    profile: str | None = None,
    overrides: Mapping[str, str] | None = None,
) -> tuple[Plan, list[Diagnostic]]:
    """The plan and its warnings. Only errors in what the target uses raise CheckFailed.

    `provider` and `profile` come from the command line, and the settings that they replace are not checked.
    """
    lookup = Lookup(Workspace(root, overrides=overrides))
    plan = draft_plan(lookup, AgentResolver(lookup), target)
    checker = _Checker(lookup, for_run=True, provider=provider, profile=profile)
    if plan.target.startswith("flow:"):
        checker.flow(plan.flow, is_called=False)
    for step in every_step(plan.flow):
        if isinstance(step, AgentStep):
            checker.agent(step)
        elif isinstance(step, FlowStep) and not step.is_pipeline:
            checker.flow(step.flow, is_called=True)
        for tool in tools_of(step):
            checker.tool(tool)
    return plan, warnings_or_refusal(checker.findings(), target)


def checked_defaults(root: Path, target: str, flow: Flow) -> Plan:
    """The plan of a Python program: the settings of AGENTS.md around a flow that has no steps."""
    lookup = Lookup(Workspace(root))
    settings = lookup.defaults.settings
    flow = replace(flow, budget=settings.budget, notify=notify_of(settings))
    plan = plan_around(lookup, AgentResolver(lookup), target, flow)
    warnings_or_refusal(lookup.findings, flow.name)
    return plan


class _Checker:
    """Adds the rules' findings to those that resolving left in the lookup.

    The rules about runners are imported only where a file names one, because they load every runner.
    """

    def __init__(
        self, lookup: Lookup, for_run: bool = False, provider: str | None = None, profile: str | None = None
    ) -> None:
        self._lookup, self._workspace, self._defaults = lookup, lookup.workspace, lookup.defaults
        self._models = ModelRules(lookup.defaults, for_run, provider, profile)
        self._variables = None if for_run else secrets.VariableRules(lookup.workspace.root)
        self._for_run = for_run
        self._checked: set[str] = set()
        self.file("workspace", self._defaults.path)
        lookup.add(*self._models.of_profiles())

    def file(self, kind: DefinitionKind, path: str) -> Definition:
        """Applies, once for each file, the rules that need nothing resolved."""
        definition = self._defaults if kind == "workspace" else self._workspace.definition(kind, path)
        if path not in self._checked:
            self._checked.add(path)
            self._lookup.add(*self._of_file(definition))
        return definition

    def _of_file(self, definition: Definition) -> Iterator[Diagnostic]:
        yield from secrets.pasted_keys(SourceText(definition.path, definition.text), definition)
        if definition.broken:
            return
        yield from prompts.PromptRules(definition).templates()
        yield from tables.unsure_encoding(self._workspace.root, definition)
        yield from triggers.of_triggers(definition)
        yield from flows.of_steps(definition, self._defaults)
        yield from self._models.of_file(definition)
        if self._variables:
            yield from self._variables.unset(definition)
        if not self._for_run:
            yield from triggers.of_channels(definition, self._defaults)
        if definition.settings.runner:
            from foldrun.check.rules import runners

            yield from runners.of_name(definition.settings.by_key["runner"])

    def tool(self, tool: AnyTool) -> None:
        if tool.span.path not in self._checked:
            definition, root = self.file("tool", tool.span.path), self._workspace.root
            self._lookup.add(*tools.missing_programs(definition, tool, root), *secrets.in_script(tool, root))

    def agent(self, step: AgentStep) -> None:
        definition = self.file("agent", step.agent.span.path)
        self._lookup.add(*tools.exfiltration_risk(definition, step.agent))
        if isinstance(step, CliStep):
            from foldrun.check.rules import runners

            self._lookup.add(*runners.of_agent(definition, self._defaults, step))
            return
        self._lookup.add(*self._models.of_agent(definition, step))
        if definition.settings.session and "runner" not in definition.settings:
            span = definition.settings.by_key["session"].key_span
            message = "session: names a coding CLI's conversation, and this agent has no runner"
            self._lookup.report("not-on-runner", span, message, "add runner:, or remove session:")

    def flow(self, flow: Flow, *, is_called: bool) -> None:
        """A called flow may get its inputs and its gates from its caller, so those are judged there."""
        definition, add = self.file("flow", flow.span.path), self._lookup.add
        add(*schemas.ignored_keys(definition, flow))
        prompt_rules = prompts.PromptRules(definition)
        by_span = {step.span: step for step in definition.steps}
        for step in declared_steps(flow):
            written = by_span[step.span]
            self._limits_on_runners(written.options, with_inner_steps(step))
            if isinstance(step, AgentStep):
                agent = self._workspace.definition("agent", step.agent.span.path)
                add(*prompt_rules.unwritable(written, step, agent))
                add(*self._models.of_step(definition, written, step))
            elif isinstance(step, FlowStep) and not is_called:
                add(*flows.missing_inputs(definition, written, step))
        for step in flow.steps:
            if step.each and step.each.over == "rows" and not self._for_run:
                add(*tables.unreadable_table(self._workspace.root, by_span[step.span], step.each))
        self._limits_on_runners(definition.settings, every_step(flow))
        add(*self._models.of_flow(definition, flow), *items.of_flow(definition, flow))
        add(*savings.unused_batch(definition, flow, self._models.router, is_called=is_called))
        if not is_called:
            add(*tools.unguarded_outward(definition, flow), *savings.unused_reuse(definition, flow))

    def _limits_on_runners(self, settings: Settings, steps: Iterable[Step]) -> None:
        if settings.written and (on_runners := [step for step in steps if isinstance(step, CliStep)]):
            from foldrun.check.rules import runners

            self._lookup.add(*runners.of_limits(settings, on_runners))

    def findings(self, only: str | None = None) -> list[Diagnostic]:
        """Sorted by place, without those that an ignore comment silences."""
        # A file with no findings is listed too, because its ignore comments may be wrong.
        by_path: dict[str, list[Diagnostic]] = defaultdict(list, {path: [] for path in self._checked})
        for finding in self._lookup.findings:
            by_path[finding.span.path].append(finding)
        kept = []
        for path, found in by_path.items():
            if only in (None, path):
                with suppress(DiagnosticError):
                    found = apply_ignores(SourceText(path, self._workspace.text(path)), found)
                kept += found
        return sorted(kept, key=lambda finding: (finding.span, finding.rule))
