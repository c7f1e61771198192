import pytest

from foldrun.analysis.summary import summarize_plan
from foldrun.catalog.models import parse_candidate
from foldrun.workspace.resolving import load_plan

CALL = (2_000_000 * 3 * 1.25 + 400_000 * 15) / 1e6
LOOP = "loop: 2|until: OK"


def summary(project, flow, **options):
    project.flow(flow.replace("|", "\n") + "\n")
    return summarize_plan(load_plan(project.root, "main")[0], **options)


@pytest.mark.parametrize(
    ("flow", "least", "most"),
    [
        ("1. [[a]]|2. [[b]]|case: X|retry: 2|2. [[a]]|case: Y", 1, 4),
        ("1. [[a]]|2. [[b]]|case: X|2. [[a]]|else: true|2. [[b]]|when: Z", 2, 3),
        ("1. [[a]]|stop-if: X|2. [[b]]|retry: 1|on-fail: a", 1, 4),
        (f"1. [[a]]|{LOOP}|1. [[b]]", 2, 4),
        (f"1. [[a]]|2. [[b]]|{LOOP}|2. [[b]]|loop: 1|until: OK", 3, 9),
        (f"1. [[a]]|2. [[b]]|{LOOP}|3. [[a]]|loop: 1|until: OK|back-to: 1", 3, 14),
        (f"1. [[a]]|2. [[b]]|each: lines|max: 3|3. [[a]]|{LOOP}", 2, 13),
        ("1. [[a]]|2. [[b]]|each: lines|max: 2|delegate: a", 1, 13),
        ("1. [[a]]|2. [[tool:t]]|each: lines", 1, 1),
        ("1. [[tool:t]]|on-fail: a", 0, 1),
        ("1. [[flow:two]]|retry: 1", 2, 4),
        ("1? [[flow:two]]", 1, 2),
        ("1. [[a]]|2. [[b]]|each: rows of storage/x.csv", 1, None),
    ],
)
def test_attempts(project, flow, least, most):
    project.script("t", "print(1)")
    project.write("storage/x.csv", "name\nx\n")
    project.flow("1. [[a]]\n2. [[b]]\n", "two")
    found = summary(project, flow)
    assert (found.steps.min, found.steps.max, bool(found.unbounded)) == (least, most, most is None)


def test_an_agents_secrets_include_those_in_its_tools_headers_and_variables(project):
    project.write("tools/crm.md", "---\nbase: https://crm.test\nheaders: {X-Key: '${CRM_KEY}'}\n---\n")
    project.write("tools/db.md", "---\ncommand: db\nenv: {DSN: '${DB_URL}'}\nsecrets: [DB_CERT]\n---\n")
    project.agent("r", "tools: [crm, db]\nsecrets: [OWN]")
    assert summary(project, "1. [[r]]").agents["r"].secrets == ("CRM_KEY", "DB_CERT", "DB_URL", "OWN")


def test_dollars_need_a_limit_on_turns_or_a_budget(project):
    project.agent("r", "tools: [read]")
    found = summary(project, "1. [[a]]|2. [[r]]")
    assert (found.steps.max, found.cost_usd.max) == (2, None)
    assert found.unbounded == [
        "flows/main.md:2: r can call a tool and has no `max-turns:`, which leaves dollars unbounded"
    ]
    assert summary(project, "1. [[r]]|max-turns: 3|output: json").cost_usd.max == 6 * CALL
    capped = summary(project, "---|budget: 2|---|1. [[r]]|1. [[r]]")
    assert (capped.cost_usd.max, capped.unbounded) == (2 + 2 * CALL, [])


def test_an_unknown_price_is_null(project):
    found = summary(project, "1. [[a]]|model: mystery")
    assert (found.cost_usd.max, found.unpriced, found.unbounded) == (None, ["mystery"], [])


def test_a_role_goes_through_the_profile(project):
    project.provider(
        front="profile: p\nprofiles: {p: {planner: [ollama/a]}, q: {planner: ['ollama/x/y:8b:high']}}"
    )
    seat = summary(project, "1. [[a]]|model: planner", profile="q").flows[0].groups[0].steps[0].seats[0]
    assert (seat.model, seat.model_from, seat.effort, seat.effort_from) == (
        "x/y:8b",
        "step",
        "high",
        "profile",
    )
    assert project.cli("plan", "main", "--profile", "nope").code == 2


def test_a_model_id_may_hold_a_colon():
    assert parse_candidate("ollama/qwen3:8b") == ("ollama", "qwen3:8b", None)


def test_mermaid_draws_the_shape_and_keeps_text_as_text(project):
    project.flow("1. [[a]]\n", "inner")
    project.flow(
        '1! [[a]] — say "x"] <b>\n2. [[flow:inner]]\ncase: BUG\n3. [[a]]\nloop: 1\nuntil: OK\non-fail: a\n'
    )
    drawn = project.cli("graph", "main", "--mermaid").out
    for part in ('{{"approval"}}', "say #34;x#34;#93; #60;b#62;", "subgraph", '|"case BUG"|', '|"on-fail"|'):
        assert part in drawn
    assert '-.->|"loop 1 until OK"|' in drawn


@pytest.mark.parametrize(
    ("runner", "budget", "dollars"), [("omp", "", None), ("omp", "budget: 2", 2), ("grok", "budget: 2", None)]
)
def test_only_a_budget_that_holds_bounds_a_runner(project, runner, budget, dollars):
    project.agent("a", f"runner: {runner}\ntrust-runner: true\n{budget}")
    found = summary(project, "1. [[a]] — go")
    assert (found.cost_usd.max, found.calls.max, found.steps.max) == (dollars, None, 1)
    assert found.unbounded == found.unpriced == []


def test_plan_shows_the_command_line(project):
    project.agent("a", "runner: fm\nmodel: pcc")
    project.flow("1. [[a]] — go\n")
    assert "$ fm respond --no-stream --model pcc\n" in project.cli("plan", "main").out
    [seat] = project.drive("plan", "main").record["flows"][0]["groups"][0]["steps"][0]["seats"]
    assert (seat["runner"], seat["command"]) == ("fm", ["fm", "respond", "--no-stream", "--model", "pcc"])


def test_plan_marks_the_steps_whose_calls_go_in_a_batch(project):
    project.flow("---\nbatch: true\n---\n1. [[a]]\n   each: rows of storage/x.csv\n2. [[b]]\n")
    lines = project.cli("plan", "main").out.splitlines()
    assert "  1. a [each rows of storage/x.csv; batch]" in lines and "  2. b" in lines
