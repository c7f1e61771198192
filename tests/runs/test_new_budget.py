import pytest

from support.model import call

TINY = "budget: 0.001"


@pytest.mark.parametrize(
    ("outer", "inner", "agent", "spent"),
    [("budget: 0.005", "", "", 0.009), ("", TINY, "", 0.0045), ("", "", TINY, 0.0045)],
    ids=["run", "nested flow", "agent"],
)
def test_a_new_budget_must_be_more_than_the_old_one_has_spent(project, model, outer, inner, agent, spent):
    project.agent("writer", agent)
    model.on("writer", call("nothing"), "done")
    project.flow(f"---\ndescription: Inner.\n{inner}\n---\n1. [[writer]]\n", "inner")
    project.run(f"---\ndescription: Outer.\n{outer}\n---\n1. [[scout]]\n2. [[flow:inner]]\n", code=1)
    before = project.status()
    refused = project.cli("resume", "last", "--budget", spent - 0.001)
    assert (refused.code, f"more than the ${spent:.4f}" in refused.err) == (2, True)
    assert project.status() == before
    assert project.drive("resume", "last", "--budget", spent + 0.001).record["result"] == "done"
