"""An agent's definition, resolved: its prompt, tools, skills, colleagues and model."""

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

from msgspec.structs import replace

from foldrun.catalog.models import tier_of
from foldrun.catalog.providers import ProviderSettings
from foldrun.diagnostics import Severity
from foldrun.workspace.keys import Settings
from foldrun.workspace.names import DefinitionKind, fold
from foldrun.workspace.parsing.definitions import Definition, is_foreign
from foldrun.workspace.plan import Agent, Colleague, Document, Level, ModelChoice, ModelTables
from foldrun.workspace.resolving import layout
from foldrun.workspace.resolving.documents import LinkResolver, first_line
from foldrun.workspace.resolving.index import IndexEntry, Lookup, Workspace
from foldrun.workspace.resolving.tools import GrantsBuilder, ToolResolver
from foldrun.workspace.values import Ref

Layers: TypeAlias = Sequence[tuple[Level, Settings]]  # nearest first: a nearer setting overrides the rest


def in_force(layers: Layers) -> Settings:
    return Settings.merged(settings for _, settings in layers)


def level_of(layers: Layers, key: str) -> Level | None:
    return next((level for level, settings in layers if settings.get(key) is not None), None)


class AgentResolver:
    def __init__(self, lookup: Lookup, on_disk: Workspace | None = None) -> None:
        """When `lookup` reads a run's snapshot, provider settings come from `on_disk` instead."""
        self._lookup = lookup
        self._workspace = lookup.workspace
        self._on_disk = on_disk
        self.links = LinkResolver(lookup)
        self.tools = ToolResolver(lookup)
        self._providers = self._current(lookup.defaults).providers or {}
        self.resolve = cache(self._resolve)
        self._colleague = cache(self._as_colleague)
        self._skill = cache(self._as_document)
        self._skills_in_scope = cache(self._sound_skills)

    def layers(self, entry: IndexEntry | None) -> Layers:
        defaults: Layers = [("workspace", self._lookup.defaults.settings)]
        return [("agent", self._lookup.use(entry).settings), *defaults] if entry else defaults

    def model(self, entry: IndexEntry, nearer: Layers = ()) -> ModelChoice:
        layers = [*nearer, *self.layers(entry)]
        settings = in_force(layers)
        word = settings.model or "default"
        return ModelChoice(
            model=tier_of(word) or word,
            model_from=level_of(layers, "model") or "default",
            effort=settings.effort,
            effort_from=level_of(layers, "effort"),
            output_cap=settings.max_output_tokens,
            provider=self.provider(entry),
        )

    def provider(self, entry: IndexEntry | None) -> ProviderSettings | None:
        own = self._current(self._lookup.use(entry)).provider if entry else None
        settings = own or self._current(self._lookup.defaults).provider
        return self._by_name(settings) if settings else None

    def model_tables(self) -> ModelTables:
        defaults = self._lookup.defaults.settings
        return ModelTables(
            provider=self.provider(None),
            providers=self._providers,
            profile=defaults.profile,
            profiles=defaults.profiles or {},
        )

    def _by_name(self, settings: ProviderSettings) -> ProviderSettings:
        """`provider: lab` is the entry of that name under `providers:`, if there is one."""
        if settings.name in self._providers and settings == ProviderSettings(name=settings.name):
            return self._providers[settings.name]
        return replace(settings, fallback=self._by_name(settings.fallback)) if settings.fallback else settings

    def _current(self, definition: Definition) -> Settings:
        """The settings to take a provider from. A snapshot holds no API keys, so the disk's come first."""
        if self._on_disk is None:
            return definition.settings
        current = self._on_disk.definition(definition.kind, definition.path)
        return Settings.merged([current.settings, definition.settings])

    def _resolve(self, entry: IndexEntry) -> Agent:
        definition, itself, folder = self._lookup.use(entry), self._colleague(entry), entry.own_folder
        own, inherited = definition.settings, in_force(self.layers(entry))
        grants = GrantsBuilder(self._lookup, self.tools, definition, folder).build()
        denied = set(map(fold, grants.denied))
        colleagues = map(self._colleague, self._listed("agent", own.agents or (), None))
        return Agent(
            name=entry.name,
            span=definition.span,
            description=itself.description,
            body=itself.body,
            replaces_system_prompt=own.system_prompt == "replace",
            folder=self._workspace.absolute(folder) if folder else None,
            grants=grants,
            skills=self._skills_of(own, folder),
            colleagues=tuple(each for each in colleagues if fold(f"consult{each.name}") not in denied),
            secrets=own.secrets or (),
            can_ask_user=bool(own.can_ask_user),
            steerable=inherited.steerable is not False,
            network=bool(own.network),
            budget=own.budget,
            size=inherited.size,
        )

    def _as_colleague(self, entry: IndexEntry) -> Colleague:
        definition = self._lookup.use(entry)
        alone = definition.settings.system_prompt == "replace"
        bodies = [definition.body] if alone else [self._lookup.defaults.body, definition.body]
        return Colleague(
            name=entry.name,
            description=definition.settings.description or "",
            body="\n\n".join(self.links.expand(body, entry.own_folder) for body in bodies if body.text),
            model=self.model(entry),
        )

    def _listed(self, kind: DefinitionKind, refs: Sequence[Ref], folder: str | None) -> list[IndexEntry]:
        found = []
        for ref in refs:
            severity: Severity = "warning" if is_foreign(ref.span.path) else "error"
            found.append(self._lookup.require(kind, ref, folder, severity))
        return list(dict.fromkeys(filter(None, found)))

    def _skills_of(self, agent: Settings, folder: str | None) -> tuple[Document, ...]:
        if "skills" in agent:
            skills = list(map(self._skill, self._listed("skill", agent.skills or (), folder)))
        else:  # agents with no skills of their own share one cached list
            own_folders = layout.definition_folders("skill", folder) if folder else []
            has_own = any(map(self._workspace.entries_in, own_folders))
            skills = self._skills_in_scope(folder if has_own else None)
        if agent.skills == ():
            span, hint = agent.by_key["skills"].key_span, "remove the line to give it all in scope"
            self._lookup.report("no-skills", span, "this agent sees no skills", hint, "note")
        refs = (self._lookup.defaults.settings.disallowed_skills or ()) + (agent.disallowed_skills or ())
        denied = {self._skill(entry).path for entry in self._listed("skill", refs, folder)}
        return tuple(skill for skill in skills if skill.path not in denied)

    def _sound_skills(self, folder: str | None) -> list[Document]:
        """A broken skill is left out with a warning, since an error would stop every run in the workspace."""
        skills = []
        for entry in self._workspace.entries("skill", folder):
            if self._lookup.find("skill", entry.name, folder) != entry:
                continue
            if errors := self._workspace.definition("skill", entry.path).errors:
                message = f"this skill is left out: {errors[0].message}"
                self._lookup.report("skipped-skill", errors[0].span, message, errors[0].hint, "warning")
            elif not self._lookup.use(entry).settings.disable_model_invocation:
                skills.append(self._skill(entry))
        return sorted(skills, key=lambda skill: fold(skill.name))

    def _as_document(self, skill: IndexEntry) -> Document:
        definition = self._lookup.use(skill)
        description = definition.settings.description or first_line(definition.body.text)
        file, shown = self._workspace.absolute(skill.path), self._workspace.shown(skill.path)
        return Document("skill", skill.name, description, file, shown)
