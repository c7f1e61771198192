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


def test_a_resume_says_that_it_does_not_see_a_mended_row(project):
    project.script("send", "import json, sys\nsys.exit('@' not in json.load(sys.stdin)['item']['email'])")
    project.write("storage/t.csv", "email\nann.example.com\n")
    project.run("1. [[tool:send]]\n   each: rows of storage/t.csv\n", code=1)
    assert "as the run read them" not in project.drive("resume", "last", code=1).err
    project.write("storage/t.csv", "email\nann@example.com\n")
    assert "rows of storage/t.csv as the run read them" in project.drive("resume", "last", code=1).err
    project.drive("rerun", "last")


def test_a_table_with_no_rows_does_not_lose_the_one_saved_before(project):
    flow(project, "storage/t.csv", "save: outputs/o.csv")
    project.write("storage/t.csv", "name\nAcme\n")
    project.drive("run", "main")
    saved = project.read("outputs/o.csv")
    project.write("storage/t.csv", "name\n")
    [note] = project.drive("run", "main").record["notes"]
    assert "Acme" in saved and "Acme" not in project.read("outputs/o.csv")
    assert project.read(note.rpartition(" is at ")[2]) == saved
    assert project.drive("run", "main").record["notes"] == []


@pytest.mark.parametrize("use", ["   save: outputs/o.csv\n", "2. [[tool:send]]\n", "2. [[writer]]\n"])
def test_a_row_that_masking_alters_is_not_saved_or_acted_on(project, model, use):
    project.write(".env", "DB_PASSWORD=support\nADMIN_PASSWORD=12345\nOTHER_KEY=unrelated\n")
    project.write("storage/t.csv", "id,to\n1,ann@example.com\n12345,support@example.com\n")
    project.script("send", "print('sent')")
    project.agent("writer", "tools: [send]")
    flow(project)
    ran = project.run(project.read("flows/main.md") + use, code=1)
    assert "row 2 holds the secret in ADMIN_PASSWORD and DB_PASSWORD" in ran.record["error"]
    assert "support" not in str(ran) and not model.requests


def test_a_row_that_only_a_model_reads_is_masked_and_named(project):
    project.write(".env", "ADMIN_PASSWORD=12345\n")
    project.write("storage/t.jsonl", '{"id": 12345, "n": 2}\n')
    flow(project, "storage/t.jsonl")
    ran = project.drive("run", "main")
    assert items(ran) == [{"id": "[masked secret]", "n": 2}]
    assert "row 1 holds the secret in ADMIN_PASSWORD" in ran.record["notes"][0]


def test_a_real_key_in_a_row_is_masked_and_the_run_goes_on(project):
    project.write(".env", "SHOP_KEY=k8Jq2mZ7pL4xW9vB\nDB_PASSWORD=support\n")
    project.write("storage/t.csv", "text\nmy key is k8Jq2mZ7pL4xW9vB\n")
    flow(project, "storage/t.csv", "save: outputs/o.csv")
    ran = project.drive("run", "main")
    assert "my key is [masked secret]" in project.read("outputs/o.csv")
    assert "row 1 holds the secret in SHOP_KEY" in ran.record["notes"][0]


@pytest.mark.parametrize(("name", "is_public"), [("SURVEY_URL", True), ("CHAT_WEBHOOK", False)])
def test_a_link_that_a_prompt_holds_is_public(project, model, name, is_public):
    link = "https://example.com/forms/1FAIpQLSdX3kq9ZtY7uVb2NwE8rTy/view"
    project.write(".env", f"{name}={link}\n")
    model.on("writer", f"Tell us at {link}")
    assert (link in project.run(f"1. [[writer]] — point to {link}\n").record["result"]) == is_public


def test_a_scripts_item_that_masking_altered_is_not_acted_on(project):
    project.write(".env", "DB_PASSWORD=support\n")
    project.script("fetch", "print('ann@example.com\\nsupport@example.com')")
    project.script("send", "print('sent')")
    ran = project.run("1. [[tool:fetch]]\n2. [[tool:send]]\n   each: lines\n", code=1)
    assert "tool:fetch: item 2 holds a secret" in ran.record["error"]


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
