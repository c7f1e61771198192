"""A slip is reported, another program's spelling loads, and a stored run is held to neither."""

import pytest

from foldrun.check import check_workspace, checked_plan
from foldrun.diagnostics import CheckFailed
from foldrun.workspace.resolving import load_plan
from foldrun.workspace.resolving.index import Workspace

MAIN, AGENT, STEP = "flows/main.md", "agents/a/agent.md", "1. [[a]] — go\n"
LOCAL = "---\nprovider:\n  name: ollama\n---\nHouse rules.\n"
SCRIPT = "```python\nprint(1)\n```\n"


def front(keys, body=""):
    return f"---\n{keys}\n---\n{body}"


@pytest.fixture
def found(tmp_path, monkeypatch):
    """Writes the files into a small workspace, and gives each finding's severity and rule."""
    monkeypatch.delenv("FOLDRUN_LIBRARY", raising=False)

    def found(files):
        for path, text in ({AGENT: "Works.\n", MAIN: STEP} | files).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text, encoding="utf-8")
        return [f"{finding.severity} {finding.rule}" for finding in check_workspace(Workspace(tmp_path))]

    return found


@pytest.fixture
def step(found, tmp_path):
    """The last step of a workspace that has no finding."""

    def step(files):
        assert found(files) == []
        return checked_plan(tmp_path, "main")[0].flow.groups[-1].steps[-1]

    return step


@pytest.mark.parametrize(
    ("rule", "path", "text"),
    [
        ("misplaced-frontmatter", "AGENTS.md", f"# Desk\n\n{LOCAL}"),
        ("misplaced-frontmatter", "AGENTS.md", f"Desk\n====\n\nAbout us.\n\n{LOCAL}"),
        ("misplaced-frontmatter", "AGENTS.md", LOCAL.removeprefix("---\n")),
        ("misplaced-frontmatter", "AGENTS.md", LOCAL.replace("---", "—")),
        ("misplaced-frontmatter", "AGENTS.md", f" {LOCAL}"),
        ("misplaced-frontmatter", "AGENTS.md", front("title: Desk", LOCAL)),
        ("misplaced-frontmatter", "AGENTS.md", "# Desk\n---\nprovider: ollama\n\nHouse rules.\n"),
        ("misplaced-frontmatter", MAIN, "# Weekly\n" + front("budget: 1", STEP)),
        ("misplaced-frontmatter", MAIN, f"budget: 1\n\n{STEP}"),
        ("misplaced-frontmatter", "AGENTS.md", front("model: fast", "disallowed-tools: [bash]\n")),
        ("misplaced-key", "AGENTS.md", front("worktree: true")),
        ("misplaced-key", "AGENTS.md", front("tools: [read]")),
        ("misplaced-key", "AGENTS.md", front("allowed-tools: [read]")),
        ("detached-option", MAIN, f"{STEP}   verify: true\n     test -s outputs/a\n"),
        ("detached-option", MAIN, f"{STEP}   verify: judge: it is short\n     and polite\n"),
        ("detached-option", MAIN, f"{STEP}   verify: judge: it is short\n   and polite\n"),
        ("bad-value", MAIN, f"{STEP}   verify: not-contains: refund, guarantee\n"),
        ("misspelt-key", "AGENTS.md", front("deny: [bash]")),
        ("not-a-marker", MAIN, f"{STEP}   skip-if: score > 7\n"),
        ("ignored-schema-key", MAIN, f"{STEP}   schema: {{tenant: string, rent: number}}\n"),
        ("ignored-schema-key", MAIN, f"{STEP}   schema: {{tenant: who rents it}}\n"),
        ("ignored-schema-key", MAIN, f"{STEP}   schema: {{type: object, rent: {{type: number}}}}\n"),
        ("ignored-schema-key", MAIN, f"{STEP}   schema: {{type: object, requierd: [rent]}}\n"),
        (
            "ignored-schema-key",
            MAIN,
            f"{STEP}   schema: {{items: {{properties: {{a: {{max_length: 3}}}}}}}}\n",
        ),
        ("jq-without-e", MAIN, f"{STEP}   skip-if: run: jq -r 'select(.rent > 5)'\n"),
        ("jq-without-e", MAIN, f"{STEP}   verify: jq '.[] | select(.ok)'\n"),
        ("misnamed-file", "agents.md", "House rules.\n"),
        ("misnamed-file", "AGENTS.md.txt", LOCAL),
        ("misspelt-key", "AGENTS.md", LOCAL.replace("provider", "provder")),
        ("misspelt-key", MAIN, front("buget: 1", STEP)),
        ("misspelt-key", MAIN, front("budget_usd: 1", STEP)),
        ("misspelt-key", MAIN, front("max_cost: $0.50", STEP)),
        ("misspelt-key", MAIN, front("require_approval: true", STEP)),
        ("misspelt-key", "AGENTS.md", front("provider:\nbase_url: http://localhost:8000/v1")),
        ("misspelt-option", MAIN, f"{STEP}   stop-if spam\n"),
        ("misspelt-option", MAIN, f"{STEP}   when BUG\n"),
        ("misplaced-key", MAIN, front("provider: ollama", STEP)),
        ("misplaced-key", MAIN, f"{STEP}   provider: ollama\n"),
        ("unenforced-key", AGENT, front("permissionMode: plan")),
        ("unenforced-key", MAIN, front("throttle: 5m", STEP)),
        ("unenforced-key", MAIN, f"{STEP}   approvers: [ann@example.com]\n"),
        ("unenforced-key", MAIN, f"{STEP}   limits:\n     calls: 3\n"),
        ("incomplete-trigger", MAIN, front("trigger: schedule", STEP)),
        ("incomplete-trigger", MAIN, front("trigger: flow", STEP)),
        ("bad-cron", MAIN, front("schedule: @reboot", STEP)),
    ],
)
def test_a_slip_refuses_a_new_run_but_not_one_that_has_begun(found, tmp_path, rule, path, text):
    assert found({path: text}) == [f"error {rule}"]
    with pytest.raises(CheckFailed):
        checked_plan(tmp_path, "main")
    plan, _ = load_plan(tmp_path, "flow:main", sources={AGENT: "Works.\n", MAIN: STEP, path: text})
    assert [step.name for group in plan.flow.groups for step in group.steps] == ["a"]


def test_else_needs_its_colon(found):
    assert found({MAIN: f"{STEP}2. [[a]]\n   case: BUG\n2. [[a]]\n   else\n"}) == ["error misspelt-option"]


@pytest.mark.parametrize(
    ("first", "second", "is_warned"),
    [
        ("", "case: BUG", True),
        ("", "case: BUG\n   each: results", False),
        ("", "when: URGENT", False),
        ("   skip-if: SPAM\n", "each: rows of storage/t.csv", True),
        ("", "each: rows of storage/t.csv", False),
    ],
)
def test_a_step_that_should_go_on_with_the_items_is_warned_of(found, first, second, is_warned):
    flow = f"{STEP}   each: rows of storage/t.csv\n{first}2. [[a]]\n   {second}\n"
    assert found({MAIN: flow, "storage/t.csv": "a,b\n1,2\n"}) == ["warning not-for-each-item"] * is_warned


def test_a_teams_own_field_is_no_slip(found):
    fields = "budget_owner: Ann\napproval_date: 2026-03-01\nthinking_budget: 1024\ncost: 3"
    assert found({MAIN: front(fields, STEP)}) == ["note unknown-key"] * 4


def test_an_option_with_a_no_break_hyphen_is_the_option(step):
    assert step({MAIN: f"{STEP}   stop\u2011if: SPAM\n"}).stop_if == "SPAM"


def test_a_schema_file_in_a_pipeline_is_held_to_the_rule(found):
    flow = f"{STEP}   each: rows of storage/t.csv\n2. [[a]]\n   each: results\n   schema: lease.json\n"
    files = {MAIN: flow, "storage/t.csv": "a,b\n1,2\n", "lease.json": '{"rent": "number"}'}
    assert found(files) == ["error ignored-schema-key"]


@pytest.mark.parametrize("line", ["max_output_tokens: about a page", "max-tokens: 5"])
def test_a_stored_line_that_was_prose_stays_in_the_instruction(tmp_path, line):
    plan, _ = load_plan(tmp_path, "flow:main", sources={AGENT: "Works.\n", MAIN: f"{STEP}   {line}\n"})
    assert plan.flow.groups[0].steps[0].instruction == f"go\n{line}"


def test_a_file_edited_for_a_retry_is_held_to_todays_rules(tmp_path):
    sources = {MAIN: "1. [[tool:t]]\n", "tools/t.md": SCRIPT}
    with pytest.raises(CheckFailed):
        load_plan(tmp_path, "main", sources=sources, edited={"tools/t.md": front("outwrd: true", SCRIPT)})


@pytest.mark.parametrize(
    ("rule", "path", "text"),
    [
        ("unenforced-key", ".claude/agents/b.md", front("permissionMode: plan")),
        ("misspelt-key", ".claude/agents/b.md", front("disalowedTools: Bash")),
        ("unknown-option", MAIN, f"{STEP}   silent: true\n"),
        ("unknown-option", MAIN, f"{STEP}   - temperature: 0.2\n"),
        ("unknown-option", MAIN, f"{STEP}   notify: the team\n"),
        ("renumbered-list", MAIN, STEP * 3),
        ("incomplete-trigger", MAIN, front("trigger: manual\nschedule: @daily", STEP)),
    ],
)
def test_a_likely_slip_warns(found, rule, path, text):
    assert found({path: text}) == [f"warning {rule}"]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (AGENT, f"Write files like this:\n\n```\n{LOCAL}```\n"),
        (AGENT, "Start each post with:\n\n---\ntitle: The title\ndescription: A line\n---\n"),
        (AGENT, f"<!--\n{LOCAL}-->\nWorks.\n"),
        (MAIN, f"# Weekly\n\n---\n\n{STEP}   model: fast\n\n---\n\n2. [[a]]\n"),
        (MAIN, f"{STEP}   Note: be brief\n   - sector: its trade\n   https://example.com/a\n"),
        (MAIN, f"{STEP}   limits: say where the study falls short\n"),
        (MAIN, STEP * 2),
        (MAIN, f"{STEP}   schema: {{type: string, nullable: true, x-kind: string}}\n"),
        (MAIN, f"{STEP}   schema: {{properties: {{item: {{const: {{a: string}}}}}}}}\n"),
        (MAIN, f'{STEP}   schema: {{"$ref": "#/Lease", "Lease": {{"type": "object"}}}}\n'),
        (MAIN, f"{STEP}   verify: jq -re 'select(.ok)'\n"),
        (MAIN, STEP * 3 + "<!-- foldrun: ignore renumbered-list parallel -->\n"),
        (MAIN, front("trigger: schedule\nschedule: @daily", STEP)),
        ("flows/next.md", front("trigger: flow\nafter: [[main|The first]]", STEP)),
        ("AGENTS.md", "---\xa0\nprovider:\xa0ollama\nmax-turns:\xa03\xa0\n---\xa0\n"),
    ],
)
def test_what_is_no_slip_passes(found, path, text):
    assert found({path: text}) == []


@pytest.mark.parametrize("key", ["case", "when", "stop-if", "loop: 1\n   until"])
@pytest.mark.parametrize(
    "test",
    [
        *("score > 7", "score>=7", 'status == "ok"', "score is above 7", "rows of storage/x.csv"),
        *("bug, crash", "退款、投诉", "SPAM  # junk mail", "[SPAM, ABUSE]", "BUG/CRASH"),
        *("BUG or CRASH", "BUG, CRASH", "not SPAM", "contains: BUG", "outputs/a.md exists", "$.ok"),
    ],
)
def test_a_test_is_no_marker(found, key, test):
    assert found({MAIN: f"{STEP}2. [[a]]\n   {key}: {test}\n"}) == ["error not-a-marker"]


@pytest.mark.parametrize(
    "marker", ["NOT SPAM", "VERDICT: PASS", "<promise>1 DONE</promise>", "STATUS=OK", "no new rows", "紧急"]
)
def test_a_phrase_is_a_marker(step, marker):
    assert step({MAIN: f"{STEP}2. [[a]]\n   when: {marker}\n"}).when == marker


def test_a_command_may_route_and_stop_but_not_end_a_loop(found):
    assert "error not-a-marker" not in found({MAIN: f"{STEP}2. [[a]]\n   when: run: test 9 -gt 7 && true\n"})
    assert found({MAIN: f"{STEP}   stop-if: run: true\n"}) == []
    assert found({MAIN: f"{STEP}   loop: 2\n   until: run: true\n"}) == ["error not-a-marker"]


def test_an_empty_else_is_the_else(step):
    last = step({MAIN: f"{STEP}2. [[a]]\n   case: X\n2. [[a]]\n   else:\n     Say what is missing.\n"})
    assert (last.otherwise, last.instruction) == (True, "Say what is missing.")


@pytest.mark.parametrize(
    ("keys", "granted", "asked"),
    [
        ("tools: [write]", "Read Glob Grep Write Edit", ""),
        ("tools: [Write]", "Write", ""),
        ("tools: [code]", "Bash", ""),
        ("tools: [files]\ndisallowed-tools: [write]", "Read Glob Grep", ""),
        ("tools:\n  - write: ask", "Read Glob Grep Write Edit", "Write Edit"),
    ],
)
def test_write_and_code_are_groups(step, keys, granted, asked):
    grants = step({AGENT: front(keys)}).agent.grants
    assert (grants.builtin, grants.asked) == (tuple(granted.split()), set(asked.split()))


def test_a_workspaces_own_tool_named_code_is_no_shell(step):
    grants = step({AGENT: front("tools: [code]"), "tools/code.md": SCRIPT}).agent.grants
    assert (grants.builtin, [tool.name for tool in grants.declared]) == ((), ["code"])


def test_a_skill_that_no_model_may_choose_is_only_for_agents_that_name_it(step, tmp_path):
    files = {"skills/ship.md": front("disable-model-invocation: true"), MAIN: "1. [[a]] — see [[ship]]\n"}
    assert step(files).agent.skills == ()
    resumed, _ = load_plan(tmp_path, "main", sources=load_plan(tmp_path, "main")[0].sources)
    assert resumed.flow.groups[0].steps[0].agent.skills == ()
    assert [skill.name for skill in step({AGENT: front("skills: [ship]")}).agent.skills] == ["ship"]


def test_a_link_with_an_escaped_alias_resolves(step):
    last = step({"knowledge/note.md": "A note.\n", MAIN: "1. [[a\\|Ann]] — follow [[note\\|our rules]]\n"})
    assert last.instruction == "follow workspace/knowledge/note.md"


def test_a_coding_cli_cannot_keep_an_output_cap(found):
    files = {AGENT: front("runner: claude"), MAIN: f"{STEP}   max_output_tokens: 500\n"}
    assert found(files) == ["error runner-cannot-enforce"]


@pytest.mark.parametrize(
    "lines",
    ["verify: true\n   Be brief.", "- verify: true\n     retry: 1", "verify: |\n     true\n     true"],
)
def test_other_lines_after_a_check_are_no_slip(step, lines):
    assert len(step({MAIN: f"{STEP}   {lines}\n"}).verify) == 1
