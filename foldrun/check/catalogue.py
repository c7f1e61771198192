"""Every rule that `foldrun check` can report. docs/rules.md is generated from this table."""

from msgspec import Struct

from foldrun.diagnostics import Severity


class RuleInfo(Struct, frozen=True):
    name: str
    severity: Severity  # the usual one; the explanation names any exception
    summary: str
    explanation: str  # markdown: the consequence, then the fix


# fmt: off
_ERRORS = (
    ("bad-case", "A line of an eval's case cannot be read, or its inputs do not fit the flow.",
     "The case would test less than it seems to. The hint says what to write; see [Evals](evals.md)."),
    ("bad-cron", "A schedule is neither a five-field cron line nor a word such as `@daily`.",
     "The flow would never start. Give minute, hour, day of month, month and day of week, in quotes: "
     '`schedule: "0 9 * * mon"`.'),
    ("pasted-key", "A key or token is written into a file.",
     "Whoever can read the repository or the journal could use it, and in a prompt it would go to the model. "
     "Put it in `.env`, write `${NAME}`, and replace the key if the file was ever shared. A provider's key, "
     "which no run stores, is only a warning. For a value that is no secret, this is the one error that "
     "`<!-- foldrun: ignore pasted-key -->` silences."),
    ("bad-pattern", "A `matches:` check is not a regular expression.",
     "The check could never pass. Correct the pattern, or use `contains:` for plain text."),
    ("bad-profile", "A profile's candidate is not `provider/model[:effort]`.",
     "No model could be called for that role. Name the provider first, as in `anthropic/big-model:high`. "
     "The model's own id may hold `/` and `:`."),
    ("bad-schema", "A schema is not valid JSON Schema.",
     "No value could be checked against it. Correct the part that the message names."),
    ("bad-timezone", "A time zone is not in the IANA database.",
     "The schedule's times would have no meaning. Write a name such as `Europe/Oslo` or `UTC`."),
    ("bad-value", "A key or option has a value that cannot be read.",
     "foldrun does not guess what `retry: lots` means. The hint shows what the key takes."),
    ("bad-yaml", "Frontmatter or a YAML block cannot be parsed.",
     "None of its settings can be trusted. Most often a value that holds `: ` needs quotes."),
    ("conflicting-keys", "Two frontmatter keys contradict each other.",
     "An agent cannot both have `can-ask-user` and be denied the tool that asks. Remove one."),
    ("conflicting-options", "Two options of a step contradict each other.",
     "One would have to be ignored, as with `case:` and `else:` on one step. Remove one."),
    ("duplicate-key", "A key or option is set twice.",
     "One value would be lost. Remove the other. Only `verify:` and `save:` may repeat."),
    ("duplicate-name", "Two definitions of one kind and scope share a name.",
     "A link could mean either. Names match without case, hyphens, underscores or spaces. Rename one."),
    ("flow-cycle", "A flow runs itself, directly or through others.",
     "It would never end. To repeat steps, use `loop:`."),
    ("empty-case", "An eval has no case, or a case has no assertion.",
     "It could never fail. Start each case with a `## heading`, and give it `expect:`."),
    ("not-in-flow", "A case names something that its flow does not have.",
     "A `given:` reply would go unused, and `not-ran:` would always pass. Correct the name."),
    ("ignored-schema-key", "A step's schema has a field outside `properties`, or a misspelt keyword.",
     "JSON Schema ignores a key that it does not know, so `{total: number}` accepts any reply. Write "
     "`{type: object, properties: {total: {type: number}}, required: [total]}`. "
     "Begin a key of your own with `x-`."),
    ("incomplete-eval", "An eval does not name one flow or one agent.",
     "Its cases have nothing to run. Give its frontmatter either `flow:` or `agent:`."),
    ("idle-trigger", "A trigger can never start its flow.",
     "A schedule, a webhook and `after:` give no inputs, so each input needs a `default`. A flow cannot "
     "follow itself either. The flow can still be run by hand."),
    ("incomplete-option", "An option lacks the one that it depends on.",
     "It would do nothing, as `until:` does without `loop:`, or `else:` without a `case:` in its group. "
     "Add the missing option, or remove this one."),
    ("incomplete-tool", "A tool file does not say what to run or call.",
     "Give it `run:` or a fenced code block, `base:` for an API, or `command:` or `url:` for an MCP server."),
    ("incomplete-trigger", "A trigger key lacks the one that it depends on.",
     "A `signature:` without `signing-secret:` can verify nothing, and the reverse verifies nothing. Add the "
     "missing key. Keys that only have no effect, such as `on:` without `after:`, are a warning."),
    ("jq-without-e", "A condition or check is a `jq` filter that uses `select`, without `-e`.",
     "jq exits with 0 even when it selects nothing, so the answer would always be yes. Write `jq -e`."),
    ("items-without-json", "`each: items` has no JSON result before it.",
     "There would be no array to take items from. Give an earlier step `output: json` or a `schema:`, or "
     "use `each: lines`."),
    ("misnamed-file", "The workspace's defaults are in `agents.md`, or another near miss of `AGENTS.md`.",
     "Its provider, budget and instructions would not apply. Rename it."),
    ("misplaced-frontmatter", "Settings stand under a title, or lack their lines of `---`.",
     "They would be prose, and set nothing. Start the file with them, between two lines of `---`. Put an "
     "example of frontmatter in a code block."),
    ("missing-input", "A nested flow needs an input that its caller does not have.",
     "The nested flow would run without it. Declare the input in the caller, or give it a `default`."),
    ("missing-interpreter", "The program that runs a script is not installed, or cannot be told.",
     "Every call of the tool would fail. Install the program, or name another with `interpreter:`. A "
     "missing program of an MCP server is a note."),
    ("missing-library", "The shared library is not a folder.",
     "Nothing in it can be found. Correct `library:` in `AGENTS.md`, or `$FOLDRUN_LIBRARY`."),
    ("misplaced-results", "`each: results` does not follow exactly one fan-out.",
     "It would be unclear which items the step runs for. Put it straight after the fan-out, or after another "
     "`each: results` step, and give every step of its group the same option."),
    ("missing-schema", "A `schema:` names a file that does not exist.",
     "The result could not be checked. Correct the path, or write the schema under the step."),
    ("missing-script", "A tool's `run:` names a file that does not exist.",
     "Every call would fail. Put the script beside the tool's file. A command line goes in a fenced block."),
    ("misspelt-key", "A frontmatter key is nearly a known one.",
     "Passed over, `provder: ollama` would send the work to another provider. Correct it. Under `.claude/` "
     "or `.agents/` it is a warning."),
    ("misspelt-option", "A line under a step is nearly an option.",
     "As prose, `aprove: true` would skip a gate in silence. Correct it, or reword the line."),
    ("mixed-transport", "A tool has keys of two kinds of tool.",
     "A tool is a script, an HTTP API or an MCP server. Remove the keys of the other kind."),
    ("nested-too-deep", "Flows are nested more than three levels below the first.",
     "The run would be refused. Move one flow's steps into its caller."),
    ("no-steps", "A flow has no steps.",
     "There is nothing to run. Add a line such as `1. [[writer]] — draft the post`."),
    ("not-a-marker", "A `case:`, `when:`, `until:`, `stop-if:` or `skip-if:` is a test, such as `score > 7`.",
     "A marker is looked for as text, commas and `#` included, and is never worked out. "
     "Have the step reply with a word such as "
     "`HIGH`, or let a command decide, as in `when: run: COMMAND` or `verify:` in a loop."),
    ("not-a-script", "A tool step names an HTTP or MCP tool.",
     "Only a script runs without a model. Grant the tool to an agent with `tools:`."),
    ("not-a-step", "A line or a link looks like a step but is not one.",
     "It would not run. A step is a number, a dot and a link: `2. [[writer]] — draft it`. Where the line "
     "may be prose, this is a warning."),
    ("not-on-runner", "An agent asks for something that its coding CLI cannot give.",
     "The CLI runs its own loop, which has no script or HTTP tools, outward servers, `: ask` grants, "
     "`search`, `history`, `agents:` or `can-ask-user`. Only some CLIs take MCP servers, and `session:` "
     "needs one that can fork. Remove it, or run the agent on a model API."),
    ("runner-cannot-enforce", "A coding CLI cannot be held to an agent's tools, a budget or a soft limit.",
     "The agent could do or spend more than its files say. Choose another runner, or accept that with "
     "`trust-runner: true` on the agent. `timeout:` holds on every runner."),
    ("too-large", "A file or a YAML value is past a stated limit.",
     "The limits are 5 MB a file, and 50 levels or 100,000 nodes of YAML. Move bulk to `knowledge/` or "
     "`storage/`."),
    ("unbound-role", "A profile has no model for a role that is in use.",
     "A `model:` word is a role once any profile binds it. Under a profile that does not, the step would "
     "have no model. Bind the role in every profile. A plain word that no profile binds is sent as a "
     "model id, and is a warning."),
    ("unclosed-block", "A code fence or comment is never closed, and hides steps.",
     "The steps after it would not run. Close it."),
    ("unenforced-key", "A key that restricts an agent in another program, such as `permissionMode`.",
     "foldrun does not act on it, so the agent could do more than its file says. The hint names the nearest "
     "key. Under `.claude/` or `.agents/` it is a warning."),
    ("unknown-agent", "No agent has that name.",
     "Correct the name, or create `agents/<name>/agent.md`. A colleague named in a file under `.claude/` or "
     "`.agents/` is a warning."),
    ("unknown-flow", "No flow has that name.", "Correct the name, or create `flows/<name>.md`."),
    ("unknown-profile", "`profile:` names none of the `profiles:`.",
     "No role would have a model. Correct the name, or add the profile."),
    ("unknown-provider", "A provider is neither a preset nor described.",
     "There is no address to call. Name a preset or an entry of `providers:`, or give a `base_url`."),
    ("unknown-runner", "No coding CLI has that name.", "Correct the name. `foldrun doctor` lists them."),
    ("unknown-skill", "No skill has that name.",
     "Correct the name, or create `skills/<name>/SKILL.md`. Under `.claude/` or `.agents/` it is a warning."),
    ("unknown-tool", "No built-in tool, group or tool file has that name.",
     "Correct the name, or create `tools/<name>.md`. Under `.claude/` or `.agents/` it is a warning, and "
     "grants nothing."),
    ("unpriced-model", "A budget covers a model with no known price.",
     "Its calls could not be counted against the budget. State the price under the provider, in dollars "
     "per million tokens: `prices: {my-model: {input: 3, output: 15}}`."),
    ("unreadable-file", "A file cannot be opened, or is not text.",
     "Check its permissions, and save it as UTF-8."),
)

_WARNINGS = (
    ("bad-ignore", "An ignore comment is malformed, names no rule, or is aimed at an error.",
     "It silences nothing. Write `<!-- foldrun: ignore RULE reason -->` with the rule of a warning or a "
     "note. An error has to be mended."),
    ("cannot-write", "An agent with no writing tool is told to write a file.",
     "The file will not exist, though the model may say that it does. Add `files` to the agent's `tools:`, "
     "or let a tool step save the reply."),
    ("dead-link", "A `[[link]]` in prose names nothing.",
     "The model gets the link as it stands, not a path. Correct the name, or remove the brackets."),
    ("detached-option", "An option stands apart from its step.",
     "It is read as prose and does nothing. Indent it under the step, on a line of its own. It is an error "
     "for a gate, a check, a condition or `each:`."),
    ("duplicate-case", "Two steps of a group have the same `case:`.",
     "Branches are exclusive, so the later one never runs. Change the marker, or use "
     "`when:` to run both."),
    ("exfiltration-risk", "An agent reads the web, holds a secret and can send.",
     "A page that it reads can tell it to send the secret away. Split reading and sending between two "
     "agents, or have each call approved: `- bash: ask`."),
    ("ignored-effort", "`effort:` applies to an agent whose coding CLI takes none.",
     "The CLI thinks as hard as its own settings say. Set `effort:` only on the agents that can use it."),
    ("misplaced-key", "A key belongs in another kind of file, or under a step.",
     "It does nothing where it is. Move it where the hint says. A guard such as `approve:`, `budget:` or "
     "`provider:`, or an option that cannot apply to its step, is an error."),
    ("new-without-key", "`each: new rows` leads to an outward call, and has no `key:`.",
     "A row is then known by all its values, so a corrected typo makes it new and sends for it again. Name "
     "the column that identifies a row."),
    ("no-templating", "An instruction or an agent's body holds `{{x}}`.",
     "Nothing is substituted: the model gets the braces. The task, the inputs and the item reach the step "
     "anyway, so refer to them in words. Braces in backticks are left alone."),
    ("no-batch-api", "`batch: true` is set for a provider that has no batch API.",
     "The calls go directly, at the full price. Remove `batch:`, or use `anthropic` or `openai`."),
    ("no-channel", "`notify:` has no `to`, or names a service that Apprise does not have.",
     "Nobody would be told. Give `to` in the flow or in `AGENTS.md`. `foldrun doctor` also reads the URLs "
     "that variables hold."),
    ("no-web-search", "An agent is granted web search on a provider that has none.",
     "It can fetch pages but not search. Grant `fetch`, add a search tool, or use another provider."),
    ("not-for-each-item", "A step after a fan-out seems to lack `each: results`.",
     "Without it, `case:` makes one choice for all the items, and reading the table again brings back the "
     "rows that `skip-if:` left out."),
    ("nothing-to-batch", "`batch: true` is set where no fan-out calls a model API.",
     "A step that runs once is called directly. Put it on a step with `each:` or `fold:`, or on its flow."),
    ("partial-tool", "A deny list names part of a tool, such as `Bash(rm:*)`.",
     "The whole tool is denied. Write its name alone."),
    ("renumbered-list", "A formatter seems to have renumbered a flow's steps.",
     "Formatters turn `2. 2. 2.` into `2. 3. 4.`, so that each `case:` looks for its marker in the branch "
     "before it. Others turn `1. 2. 3.` into `1. 1. 1.`, so that all steps run at once. Restore the numbers, "
     "and list `flows/` in `.prettierignore`."),
    ("replaced-table", "A later step saves to the file that holds a fan-out's table.",
     "`save:` replaces a file whole, so the rows would be lost. Give each step a file of its own."),
    ("runner-name", "A runner is deprecated, or is named by an alias.",
     "It still runs. The hint says what to write instead."),
    ("second-fan-out", "`each: items` or `each: lines` comes straight after another fan-out.",
     "It makes new items from the replies, and the first fan-out's items are lost. To go on with each item, "
     "write `each: results`. A schema of `type: array` on the first shows that a new list is meant."),
    ("sends-after-skip", "In a pipeline, an outward step follows a step that `when:` or `case:` may skip.",
     "Skipping a step does not end its item, so the skipped items would be sent too. End them with "
     "`skip-if:`, or give the sending step a condition of its own."),
    ("skipped-skill", "A broken skill that no agent names is left out of a run.",
     "Agents do not see it. Mend the error that `foldrun check` shows in it."),
    ("stop-in-fan-out", "A step that runs for each item has `stop-if:`.",
     "One item with that marker ends the whole run, and later steps never see the others. `skip-if:` ends "
     "only that item."),
    ("unbounded-fan-out", "A fan-out over a model's reply has no `max:`.",
     "The reply decides how many calls are paid for. Add `max:`, or a `budget:` to the flow. Rows of a CSV "
     "and a script's output are not reported: no model decides their number."),
    ("unreadable-table", "The table of a `rows of` step would fail that step.",
     "The message gives the cause. `check` reads tables of up to 200 kB in `storage/`; a run reads any."),
    ("unused-reuse", "`reuse:` is on a flow with no fan-out, on a plain step, or on a coding CLI's step.",
     "These pay in every run all the same. Remove it; see [Reuse](reuse.md)."),
    ("unsure-encoding", "A definition is not UTF-8, and a few of its letters may be misread.",
     "It is read as Windows-1252. Save it as UTF-8."),
    ("unguarded-outward", "An outward tool can run with no gate or check before it.",
     "What a model wrote would be sent unseen. Put a gate (`!`) or a `verify:` on this step or an earlier "
     "one, or have each call approved: `- name: ask`."),
    ("unknown-option", "A line under a step looks like an option, and is none.",
     "The agent gets it as words, and nothing else happens. Remove it, or start it with a capital if it is "
     "part of the instruction."),
)

_NOTES = (
    ("no-skills", "An agent has `skills: []`.",
     "It sees no skills. Remove the line to give it all in scope."),
    ("unknown-key", "A frontmatter key is not one of foldrun's.",
     "It is passed over. Inside a `provider:` block it is an error."),
    ("unset-variable", "A `${NAME}` or a secret is in neither the environment nor `.env`.",
     "A run that needs it will be refused or fail. That is expected where only `check` runs, as in CI."),
)
# fmt: on

# Rules that are usually errors, but in some places only warnings or notes. There an ignore comment may
# silence them.
SOMETIMES_MILDER = frozenset(
    {"incomplete-trigger", "missing-interpreter", "not-a-step", "unbound-role"}
    | {"unknown-agent", "unknown-skill", "unknown-tool", "bad-value", "duplicate-key"}
    | {"misspelt-key", "pasted-key", "unenforced-key"}
)

_BY_SEVERITY: dict[Severity, tuple[tuple[str, str, str], ...]] = {
    "error": _ERRORS,
    "warning": _WARNINGS,
    "note": _NOTES,
}
RULES: dict[str, RuleInfo] = {
    name: RuleInfo(name, severity, summary, explanation)
    for severity, rows in _BY_SEVERITY.items()
    for name, summary, explanation in rows
}
