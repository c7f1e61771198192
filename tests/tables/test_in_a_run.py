"""`rows of` through the real command."""

import pytest

from foldrun.tables.write import write_table

FLOW = "1{mark} [[scorer]] — score\n   each: rows of {path}\n{options}"


def flow(project, path="storage/t.csv", *options, mark=".", front=""):
    project.agent("scorer")
    lines = "".join(f"   {option}\n" for option in options)
    project.write("flows/main.md", front + FLOW.format(mark=mark, path=path, options=lines))


def items(ran):
    return [step["item"] for step in ran.record["steps"] if step["item"]]


def test_a_note_about_a_row_outlasts_a_gate_a_resume_and_a_rerun(project):
    project.write("storage/t.csv", "name,staff\nAcme,10\nTotal,10\n")
    flow(project, mark="!")
    project.write("flows/main.md", project.read("flows/main.md") + "2! [[scorer]] — again\n")
    note = "storage/t.csv: left out line 3 (Total, 10), as a total"
    for command, code in ((("run", "main"), 3), (("approve", "last"), 3), (("approve", "last"), 0)):
        assert note in project.drive(*command, code=code).record["notes"]
    assert note in project.drive("rerun", "last").record["notes"]


def test_an_empty_table_fails_and_a_resume_reads_it_again(project, model):
    project.write("storage/t.csv", "")
    flow(project)
    assert "it is empty" in project.drive("run", "main", code=1).record["error"]
    project.write("storage/t.csv", "name\nAcme\n")
    assert items(project.drive("resume", "last")) == [{"name": "Acme"}]


def test_columns_and_encoding(project):
    (project.root / "storage").mkdir(exist_ok=True)
    (project.root / "storage/t.csv").write_bytes("华为技术,5\n".encode("gbk"))
    flow(project, "storage/t.csv", "encoding: GBK", "columns: name, staff")
    assert items(project.drive("run", "main")) == [{"name": "华为技术", "staff": "5"}]


def test_a_sheet_of_a_file_input(project):
    write_table(project.root / "t.xlsx", ["name"], [{"name": "Acme"}])
    flow(project, "inputs/leads#Sheet1", front="---\ninputs:\n  leads: {type: file, default: t.xlsx}\n---\n")
    assert items(project.drive("run", "main")) == [{"name": "Acme"}]


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (["storage/t.csv"], "unreadable-table"),
        (["storage/t.xls"], "bad-value"),
        (["storage/t.csv#Sheet1"], "bad-value"),
        (["storage/u.csv", "encoding: base64"], "bad-value"),
        (["storage/u.csv", "columns: a, A"], "bad-value"),
        (["storage/u.json", "columns: a"], "conflicting-options"),
        (["storage/u.xlsx#May", "encoding: gbk"], "conflicting-options"),
    ],
)
def test_check_finds_it_offline(project, step, rule):
    project.write("storage/t.csv", "Acme,10\nQuill,20\n")
    flow(project, *step)
    assert rule in project.cli("check").out


@pytest.mark.parametrize(
    ("key", "problem"),
    [("hive", "repeats: a in rows 1, 2"), ("hvie", "it has hive, day"), ("hive, day", "No problems")],
)
def test_check_tries_the_key_on_the_table(project, key, problem):
    project.write("storage/t.csv", "hive,day\nA,1\nA,2\n")
    project.flow(f"1. [[a]]\n   each: rows of storage/t.csv\n   key: {key}\n")
    assert problem in project.cli("check").out


def test_a_definition_in_a_doubtful_encoding_draws_a_warning(project):
    (project.root / "agents").mkdir(exist_ok=True)
    (project.root / "agents/a.md").write_bytes("Write to Dvořák.\n".encode("cp1250"))
    assert "unsure-encoding" in project.cli("check").out
