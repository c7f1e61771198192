from pathlib import Path

import pytest

from foldrun.diagnostics import UserError
from foldrun.system.sandbox import require_sandbox

EXAMPLES = sorted(flows.parent.name for flows in (Path(__file__).parents[2] / "examples").glob("*/flows"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_clean_and_passes_its_evals_with_no_key(project, model, name):
    if name == "implement":
        try:
            require_sandbox()
        except UserError:
            pytest.skip("needs bubblewrap")
    del project.env["TEST_KEY"]
    made = project.cli("init", "desk", "--from", name, cwd=project.home)
    desk = project.home / "desk"
    assert f"README.{name}.md" in made.out
    assert (desk / "flows" / f"{name}.md").exists()
    for command in (["check", "--strict"], ["eval"]):
        outcome = project.cli(*command, cwd=desk)
        assert outcome.code == 0, str(outcome)
    assert not model.requests


def test_an_unknown_example_is_refused_with_the_choices(project):
    outcome = project.cli("init", "desk", "--from", "reviews", cwd=project.home)
    assert outcome.code == 2
    assert all(name in outcome.err for name in EXAMPLES)
    assert not (project.home / "desk").exists()


def test_a_blank_workspace_has_no_example_and_keeps_keys_out_of_git(project):
    project.cli("init", "desk", "--from", "blank", cwd=project.home)
    desk = project.home / "desk"
    for command in (["new", "flow", "leases"], ["check", "--strict"]):
        outcome = project.cli(*command, cwd=desk)
        assert outcome.code == 0, str(outcome)
    files = {file.relative_to(desk).as_posix() for file in desk.rglob("*.md")}
    assert files == {"AGENTS.md", "agents/assistant/agent.md", "flows/leases.md"}
    assert ".env" in (desk / ".gitignore").read_text().split()
