import json

import pytest
import yaml

from support.model import call


def test_new_files_pass_check_and_run(project, model):
    for kind in ("flow", "tool", "skill"):
        assert "created" in project.cli("new", kind, "Word Count").out
    assert project.cli("check").out.strip() == "No problems found."
    assert project.drive("run", "word-count").record["status"] == "completed"
    project.agent("counter", "tools: [word-count]")
    model.on("counter", call("word-count", text="-one two"), "a b c")
    assert project.run("1. [[counter]]\n2. [[tool:word-count]]\n").record["result"] == "3"
    assert model.requests[-1].tool_results[0].strip() == "2"


@pytest.mark.parametrize("name", ["Fact_Checker", "../outside", "", "README"])
def test_new_refuses_a_name_that_is_taken_or_unusable(project, name):
    before = project.agent("fact-checker").read_text()
    assert project.cli("new", "agent", name).code == 2
    assert [file.read_text() for file in project.root.parent.rglob("agent.md")] == [before]


def test_a_new_eval_names_a_flow_that_yaml_would_read_as_nothing(project):
    project.flow("1. [[a]]\n", "null")
    project.cli("new", "eval", "null")
    assert project.drive("eval").record["passed"] == 1


def test_init_gives_a_workspace_that_is_clean_and_runs(project, model):
    made = project.cli("init", "my desk", "--github", cwd=project.home)
    desk = project.home / "my desk"
    assert "cd 'my desk'" in made.out
    assert "flows/" in (desk / ".prettierignore").read_text()
    assert yaml.safe_load((desk / ".github/workflows/foldrun.yml").read_text())["jobs"]["check"]["steps"]
    assert project.cli("check", "--strict", cwd=desk).code == 0
    (desk / "AGENTS.md").write_text(project.read("AGENTS.md"))

    def reply(request):
        wanted = [key for key in ("headline", "title") if f'"{key}"' in request.conversation]
        return json.dumps({wanted[-1]: "News"}) if "JSON value" in request.conversation else "A week."

    model.on(None, reply)
    assert project.cli("run", "weekly", cwd=desk).code == 0
    assert "faster refunds" in (desk / "outputs/digest.md").read_text()


def test_init_overwrites_nothing(project):
    mine = project.read("AGENTS.md")
    project.write(".gitignore", "build/\n")
    said = project.cli("init").out
    assert (project.read("AGENTS.md"), project.read(".gitignore")) == (mine, "build/\n")
    assert "kept    AGENTS.md" in said
    assert "add .env to your .gitignore" in said
