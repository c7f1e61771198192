import ast
import runpy
from pathlib import Path

import pytest

from foldrun.check import check_workspace, checked_plan
from foldrun.check.catalogue import RULES
from foldrun.diagnostics import CheckFailed
from foldrun.workspace.resolving.index import Workspace

REPOSITORY = Path(__file__).parents[2]
MAIN, AGENT, DEFAULTS, TOOL = "flows/main.md", "agents/a/agent.md", "AGENTS.md", "tools/t.md"
KEY = "sk-" + "a1B2" * 8
LAB = "provider: {name: ollama, models: {default: own-1}}"
FAN_OUT = "1. [[a]] — list\n2. [[a]] — each\n   each: lines\n"


def front(keys, body="1. [[a]] — go"):
    return f"---\n{keys}\n---\n{body}\n"


def script(keys):
    return front(keys, "```python\nprint(1)\n```")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Each finding's rule and underlined text. Checking the files one by one must give the same."""
    monkeypatch.delenv("FOLDRUN_LIBRARY", raising=False)

    def check(files):
        files = {AGENT: "Works.\n", MAIN: "1. [[a]] — go\n"} | files
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text, encoding="utf-8")
        found = check_workspace(Workspace(tmp_path))
        assert [f for path in sorted(files) for f in check_workspace(Workspace(tmp_path), path)] == found
        assert KEY not in repr(found)
        lines = [files[f.span.path].split("\n")[f.span.line - 1] for f in found]
        return [
            (f.rule, s[f.span.column - 1 : f.span.end_column - 1]) for f, s in zip(found, lines, strict=True)
        ]

    return check


# fmt: off
MISTAKES = [
    ("bad-cron", "61 9 * * *", {MAIN: front("schedule: 61 9 * * *")}),
    ("bad-cron", "0 0 9 * * *", {MAIN: front("schedule: 0 0 9 * * *")}),
    ("bad-cron", "0 9 30 2 *", {MAIN: front("schedule: 0 9 30 2 *")}),
    ("bad-timezone", "Europe/Olso", {MAIN: front("timezone: Europe/Olso")}),
    ("bad-timezone", "Europe", {DEFAULTS: front("timezone: Europe", "")}),
    ("idle-trigger", "schedule", {MAIN: front("schedule: '@daily'\ninputs: {topic: string}")}),
    ("idle-trigger", "trigger", {MAIN: front("trigger: webhook\ninputs: {topic: string}")}),
    ("idle-trigger", "after", {MAIN: front("after: [[main]]")}),
    ("incomplete-trigger", "signature", {MAIN: front("trigger: webhook\nsignature: github")}),
    ("incomplete-trigger", "on", {MAIN: front("on: failed")}),
    ("missing-interpreter", "no-such-lang -x", {TOOL: script("interpreter: no-such-lang -x")}),
    ("missing-interpreter", "t.x", {TOOL: front("run: t.x", ""), "tools/t.x": "#!/usr/bin/env nolang\n"}),
    ("unknown-provider", "opnai", {DEFAULTS: front("provider: opnai", "")}),
    ("unknown-provider", "grok", {AGENT: front("provider:\n  name: openai\n  fallback: {name: grok}", "")}),
    ("unknown-provider", "lab/m", {DEFAULTS: front("profiles: {p: {r: [ollama/a/b:8b:high, lab/m]}}", "")}),
    ("bad-profile", "m-1", {DEFAULTS: front("profiles: {p: {r: [m-1]}}", "")}),
    ("unknown-profile", "q", {DEFAULTS: front("profile: q\nprofiles: {p: {r: [openai/m]}}", "")}),
    ("unbound-role", "two", {DEFAULTS: front("profiles: {one: {r: [openai/m]}, two: {s: [openai/m]}}", ""),
                             AGENT: front("model: r", ""), MAIN: front("model: r")}),
    ("unpriced-model", "2", {DEFAULTS: front(LAB, ""), MAIN: front("budget: 2")}),
    ("unpriced-model", "3", {DEFAULTS: front(f"{LAB}\nbudget: 3", ""), "agents/b.md": "Works."}),
    ("unpriced-model", "own-2", {
        DEFAULTS: front("provider: {name: ollama, prices: {own-1: {input: 0, output: 0}}}", ""),
        AGENT: front("budget: 1\nmodel: own-1", ""), MAIN: "1. [[a]] — go\n   model: own-2\n"}),
    ("no-web-search", "web", {DEFAULTS: front(LAB, ""), AGENT: front("tools: [read, web]", "")}),
    ("missing-input", "[[flow:mid]]", {MAIN: "1. [[flow:mid]]\n", "flows/mid.md": "1. [[flow:low]]\n",
                                       "flows/low.md": front("inputs: {topic: {type: string}}")}),
    ("items-without-json", "items", {MAIN: "1. [[flow:low]]\n",
                                     "flows/low.md": "1. [[a]] — x\n   each: items\n   max: 2\n"}),
    ("duplicate-case", "BUG", {MAIN: "1. [[a]]\n2. [[a]]\n   case: BUG\n2. [[a]]\n   case: BUG\n"}),
    ("renumbered-list", "3. [[a]]", {
        MAIN: "1. [[a]]\n2. [[a]]\n   case: X\n3. [[a]]\n   case: Y\n4. [[a]]\n   case: Z\n"}),
    ("unbounded-fan-out", "lines", {MAIN: FAN_OUT}),
    ("cannot-write", "storage/x.csv", {MAIN: "1. [[a]] — Find leads,\n   and save them to storage/x.csv.\n"}),
    ("cannot-write", "outputs/r.md", {MAIN: "1. [[a]] — write [[outputs/r.md]]\n"}),
    ("unknown-tool", "fils", {AGENT: front("tools: [fils]", ""), MAIN: "1. [[a]] — write outputs/r.md\n"}),
    ("no-templating", "{{ topic }}", {MAIN: "1. [[a]] — cover {{ topic }}\n"}),
    ("no-templating", "{{x}}", {AGENT: "Use `{{y}}` and {{x}}.\n"}),
    ("unguarded-outward", "[[tool:t]]", {TOOL: script("outward: true"), MAIN: "1. [[a]]\n2. [[tool:t]]\n"}),
    ("unguarded-outward", "[[flow:low]]", {TOOL: script("outward: true"), AGENT: front("tools: [t]", ""),
                                           MAIN: "1. [[flow:low]]\n", "flows/low.md": "1. [[a]]\n"}),
    ("exfiltration-risk", "tools", {
        AGENT: front("tools: [fetch, bash]\nnetwork: true\nsecrets: [PATH]", "")}),
    ("pasted-key", KEY, {DEFAULTS: front(f"provider: {{name: openai, token: {KEY}}}", "")}),
    ("pasted-key", KEY, {TOOL: front("run: t.py", ""), "tools/t.py": f"key = '{KEY}'\n"}),
    ("pasted-key", "0123abcd4567ef", {
        TOOL: front("base: https://a.test\nheaders: {Authorization: Bearer 0123abcd4567ef}", "")}),
    ("unset-variable", "${NOT_SET_1}", {
        DEFAULTS: front("provider:\n  name: openai\n  token: ${NOT_SET_1}", "")}),
    ("unset-variable", "NOT_SET_2", {AGENT: front("secrets: [IN_FILE, NOT_SET_2]", ""), ".env": "IN_FILE=1"}),
    ("bad-ignore", "<!-- foldrun: ignore dead-lnk -->", {AGENT: "<!-- foldrun: ignore dead-lnk -->\n"}),
    ("bad-ignore", "<!-- foldrun: ignore bad-cron -->", {AGENT: "<!-- foldrun: ignore bad-cron -->\n"}),
]
CORRECT = [
    {MAIN: front('schedule: "*/15 9-17 * * mon-fri"\ntimezone: Europe/Oslo')},
    {MAIN: front("budget: 2\nmodel: anything-1", FAN_OUT)},
    {DEFAULTS: front("provider: auto\nbudget: 1", ""), AGENT: front("tools: [web]", "")},
    {DEFAULTS: front("provider: anthropic\nbudget: 1", ""), AGENT: front("tools: [web]", "")},
    {DEFAULTS: front("provider: lab\nproviders: {lab: {base_url: 'http://127.0.0.1:1', token: none}}", "")},
    {MAIN: "1. [[a]] — Write a summary of the rows in storage/x.csv. Do not write to storage/x.csv.\n"},
    {MAIN: "1. [[a]] — write outputs/r.md\n", AGENT: front("tools: [files]", "")},
    {MAIN: "1. [[a]]\n2. [[a]] — say Y if so\n   case: X\n3. [[a]]\n   case: Y\n"},
    {MAIN: "1. [[tool:t]]\n2. [[a]]\n   each: lines\n", TOOL: script("description: Lists.")},
    {TOOL: script("outward: true"), MAIN: "1! [[flow:low]]\n", "flows/low.md": "1. [[tool:t]]\n"},
    {TOOL: script("outward: true"), MAIN: "1. [[a]]\n   verify: contains: x\n2. [[tool:t]]\n"},
    {TOOL: script("outward: true"), AGENT: front("tools:\n  - t: ask", "")},
    {MAIN: front("inputs: {n: {type: string}}", "1. [[flow:mid]]"), "flows/mid.md": "1. [[flow:low]]\n",
     "flows/low.md": front("inputs: {n: {type: string}}")},
    {AGENT: "Keys look like sk-xxxxxxxxxxxxxxxxxxxxxxxx1. See task-1234567890-1234567890-abc.\n"},
    {MAIN: FAN_OUT.replace("lines", "lines <!-- foldrun: ignore unbounded-fan-out short -->")},
    {MAIN: FAN_OUT.replace("   each", "   <!-- foldrun: ignore unbounded-fan-out short -->\n   each")},
    {AGENT: "<!-- foldrun: ignore dead-link a -->\n<!-- foldrun: ignore no-templating b -->\n[[x]] {{y}}\n"},
    {AGENT: front("skills: []", "Works.\n\n<!-- foldrun: ignore no-skills meant -->")},
]
# fmt: on


@pytest.mark.parametrize(("rule", "underlined", "files"), MISTAKES, ids=[case[0] for case in MISTAKES])
def test_a_mistake_is_reported_once_where_it_stands(check, rule, underlined, files):
    assert check(files) == [(rule, underlined)]


@pytest.mark.parametrize("files", CORRECT)
def test_correct_files_are_passed_in_silence(check, files):
    assert check(files) == []


@pytest.mark.parametrize(
    ("source", "saved"),
    [
        ("storage/leads.csv", "storage/leads.csv"),
        ("workspace/storage/leads.csv", "storage/leads.csv"),
        ("../../storage/leads.csv", "storage/leads.csv"),
        ("storage\\leads.csv", "storage/leads.csv"),
        ("ROOT/storage/leads.csv", "storage/leads.csv"),
        ("storage/Leads.csv", "storage/leads.csv"),
        ("storage/batch#2.csv", "storage/batch#2.csv"),
        ("storage/leads.xlsx#May", "storage/leads.xlsx"),
    ],
)
def test_a_fan_out_may_not_save_over_its_table_however_the_path_is_written(check, tmp_path, source, saved):
    source = source.replace("ROOT", str(tmp_path))
    flow = f"1. [[a]]\n   each: rows of {source}\n   save: {saved}\n"
    assert check({MAIN: flow}) == [("conflicting-options", "1. [[a]]")]


@pytest.mark.parametrize(("wait", "rules"), [("1h", ["unguarded-outward"]), ("event", [])])
def test_a_timer_in_a_pipeline_does_not_guard_a_later_send(check, wait, rules):
    pipeline = f"1. [[a]]\n   each: rows of storage/leads.csv\n2. [[a]]\n   each: results\n   wait: {wait}\n"
    found = check({TOOL: script("outward: true"), MAIN: f"{pipeline}3. [[tool:t]]\n"})
    assert [rule for rule, _ in found] == rules


def test_an_ignore_reaches_one_line_and_no_error(check):
    comment = "<!-- foldrun: ignore unknown-agent why -->"
    found = check(
        {AGENT: "[[x]] <!-- foldrun: ignore dead-link -->\n[[y]]\n", MAIN: f"{comment}\n1. [[ghost]]\n"}
    )
    assert found == [("dead-link", "[[y]]"), ("bad-ignore", comment), ("unknown-agent", "[[ghost]]")]


def test_an_ignore_reaches_no_prompt(check, tmp_path):
    comment = "<!-- foldrun: ignore no-templating meant -->"
    check(
        {
            DEFAULTS: f"All. {comment}\n",
            AGENT: f"One.\n{comment}\n{{{{x}}}}\n",
            MAIN: f"1. [[a]] — go {comment}",
        }
    )
    plan, warnings = checked_plan(tmp_path, "main")
    step = plan.flow.groups[0].steps[0]
    assert (step.agent.body, step.instruction, warnings) == ("All.\n\nOne.\n{{x}}", "go", [])


def test_a_run_is_refused_only_for_what_it_uses(check, tmp_path):
    check({DEFAULTS: front(LAB, ""), MAIN: FAN_OUT, "flows/paid.md": front("budget: 1")})
    assert [f.rule for f in checked_plan(tmp_path, "main")[1]] == ["unbounded-fan-out"]
    with pytest.raises(CheckFailed) as refusal:
        checked_plan(tmp_path, "paid")
    assert [f.rule for f in refusal.value.findings] == ["unpriced-model"]
    assert checked_plan(tmp_path, "paid", provider="anthropic")[1] == []


def test_the_sample_workspace_is_clean(monkeypatch):
    monkeypatch.delenv("FOLDRUN_LIBRARY", raising=False)
    assert check_workspace(Workspace(REPOSITORY)) == []


def test_the_catalogue_holds_every_rule():
    used = set()
    for file in (REPOSITORY / "foldrun").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                if name in ("Diagnostic", "DiagnosticError", "report", "_report"):
                    used.add(node.args[0].value)
    assert len(used) > 40
    assert used - RULES.keys() == set()


def test_the_reference_pages_are_current():
    for name, page in runpy.run_path(str(REPOSITORY / "docs/generate.py"))["PAGES"].items():
        assert (REPOSITORY / "docs" / name).read_text(encoding="utf-8") == page(), "run docs/generate.py"
