import pytest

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
