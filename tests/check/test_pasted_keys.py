"""A key that is typed into a definition never reaches the journal."""

import pytest

from foldrun.check import checked_plan
from foldrun.diagnostics import UserError

KEY = "ghp_" + "a1B2c3" * 6


@pytest.mark.parametrize(
    ("flow", "tool"),
    [
        (f"1. [[a]] — use {KEY}\n", "base: https://a.test"),
        (
            "---\ntrigger: webhook\nsignature: github\nsigning-secret: opensesame\n---\n1. [[a]]\n",
            "base: https://a.test",
        ),
        ("1. [[a]]\n", "base: https://a.test\nheaders: {Authorization: Bearer opensesame}"),
        ("1. [[a]]\n", "command: sh\nenv: {DB_PASSWORD: opensesame}"),
        ("1. [[a]]\n", "command: sh\nenv: {DB: 'postgres://me:opensesame@db/a'}"),
    ],
)
def test_the_run_is_refused(project, flow, tool):
    project.agent("a", "tools: [t]")
    project.write("tools/t.md", f"---\ndescription: Does.\n{tool}\n---\n")
    project.flow(flow)
    with pytest.raises(UserError) as refusal:
        checked_plan(project.root, "main")
    assert [finding.rule for finding in refusal.value.findings] == ["pasted-key"]


def test_a_providers_key_is_left_out_and_a_made_up_one_can_be_allowed(project):
    project.provider(token="sk-" + "z9Y8x7" * 5)
    project.script("t", f"key = '{KEY}'  # <!-- foldrun: ignore pasted-key made up -->\n")
    project.flow(f"<!-- foldrun: ignore pasted-key made up -->\n1. [[a]] — use {KEY}\n2. [[tool:t]]\n")
    plan, findings = checked_plan(project.root, "main")
    assert [(finding.rule, finding.span.path) for finding in findings] == [("pasted-key", "AGENTS.md")]
    assert "z9Y8x7" not in str(plan.sources)
