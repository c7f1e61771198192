import json
import re
from pathlib import Path

import pytest
from xlsxwriter import Workbook

from foldrun.check import check_workspace
from foldrun.diagnostics import Span
from foldrun.evals import Options, load
from foldrun.evals.expectations import of_result
from foldrun.lsp.completion import complete
from foldrun.workspace.parsing import parse
from foldrun.workspace.resolving.index import Workspace


def with_table(project, content, name="t.csv", front="", inputs="{n: {type: integer, default: 1}}"):
    project.flow(f"---\ninputs: {inputs}\n---\n1. [[a]]\n")
    project.write(f"evals/{name}", content)
    project.write("evals/e.md", f"---\nflow: main\ncases: rows of evals/{name}\n{front}---\n")


def cases(project):
    (file,) = load(project.root, None, Options())
    return [
        (case.name, [each.value for each in case.inputs], [check.key for check in case.expect])
        for case in file.cases
    ]


@pytest.mark.parametrize(
    ("name", "content", "front"),
    [
        ("t.csv", '\ufeffName;Task;N;Not Contains\r\nné;"a\r\nb";2;x\r\n;;;\r\n'.encode(), ""),
        ("t.txt", "name\ttask\tn\tnot-contains\nné\tab\t2\tx\n".encode("utf-16"), ""),
        ("t.csv", "né,ab,2,x\n".encode("cp850"), "encoding: cp850\ncolumns: name, task, n, not-contains\n"),
        ("t.jsonl", json.dumps({"name": "né", "n": 2, "not_contains": "x", "equals": None}), ""),
    ],
)
def test_tables_as_people_save_them(project, name, content, front):
    with_table(project, content, name, front)
    assert cases(project) == [("né", ["2"], ["not-contains"])]


def test_a_workbook_with_a_repeated_column_and_no_names(project):
    with_table(project, b"", "t.xlsx")
    columns = ["task", "contains", "contains", "field ok"]
    with Workbook(project.root / "evals/t.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([columns, ["one", "a", "b"], ["one", None, None, True]]):
            sheet.write_row(number, 0, row)
    assert cases(project) == [("one", [], ["contains", "contains"]), ("one (2)", [], ["field ok"])]


def test_an_input_wins_over_an_assertion_of_its_name(project):
    with_table(
        project, "name,file,equals\nAda,x,y\nAda,z,y\n", inputs="{name: {type: string}, file: {type: string}}"
    )
    assert cases(project) == [("Ada", ["Ada", "x"], ["equals"]), ("Ada (2)", ["Ada", "z"], ["equals"])]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("task,equal\nx,y\n", "the column 'equal' is no input or assertion did you mean equals?"),
        ("task,equals,remark\nx,y,\n", "the column 'remark'"),
        ("task,kind\nx,y\n", "to check that field of a JSON result, call it 'field kind'"),
        ("task,equals\nx,y\nz,\n", "case 2: it asserts nothing"),
        ("name,equals\nx,y\nx,z\n", "two cases are named 'x'"),
        ("task,matches\nx,(\n", "not a regular expression"),
        ("task,fails,equals\nx,why,y\n", "no result for equals:"),
        ("name,n,equals\nx,many,y\n", "case 'x': "),
        ("name,ran\nx,ghost\n", "case 'x': 'ghost' has no such part"),
        ("task,equals\n", "has no rows"),
    ],
)
def test_check_reports_a_bad_table_at_its_key(project, content, problem):
    with_table(project, content)
    (finding,) = check_workspace(Workspace(project.root), "evals/e.md")
    assert problem in f"{finding.message} {finding.hint}"
    assert (finding.span.line, finding.severity) == (3, "error")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("cases: rows of gone.csv", "there is no file"),
        ("cases: rows of .env", "hidden, or outside"),
        ("cases: rows of ../t.csv", "hidden, or outside"),
        ("cases: evals/t.csv", "is not `rows of PATH`"),
        ("encoding: gbk", "describes a table"),
    ],
)
def test_check_reports_a_bad_key(project, line, problem):
    project.agent("a")
    project.write("evals/e.md", f"---\nagent: a\n{line}\n---\n## x\nexpect:\n- ran: a\n")
    (finding,) = check_workspace(Workspace(project.root), "evals/e.md")
    assert problem in finding.message


@pytest.mark.parametrize(("typed", "offered"), [("ca", "cases"), ("cases: ", "rows of")])
def test_the_editor_offers_the_key(project, typed, offered):
    project.write("evals/e.md", f"---\nagent: a\n{typed}\n---\n")
    workspace = Workspace(project.root)
    cursor = Span("evals/e.md", 3, len(typed) + 1)
    assert offered in repr(complete(workspace, workspace.definition("eval", "evals/e.md"), cursor))


@pytest.mark.parametrize(
    ("assertion", "result", "holds"),
    [
        ("equals: YES", "YES\n", True),
        ("equals: YES", "yes", False),
        ("equals: YES", "YES, surely", False),
        ("field total: 12.50", '{"total": 12.5}', True),
        ("field zip: 1234", '{"zip": "01234"}', False),
        ("field ok: TRUE", '{"ok": true}', True),
        ("field ok: 1", '{"ok": true}', False),
        ('field to.0.name: ""', '{"to": [{"name": ""}]}', True),
        ('field tags: ["a", 1]', '{"tags":["a",1]}', True),
        ("field gone: null", "{}", False),
        ("field a: x", "x", False),
        ("field has: milk, egg", '{"has": ["egg", "milk"]}', True),
        ("field has: milk", '{"has": ["milk"]}', True),
        ("field has: milk", '{"has": ["egg", "milk"]}', False),
        ("field has: milk, egg", '{"has": ["milk", "milk"]}', False),
        ("field has: Oslo, NO; Graz", '{"has": ["Graz", "Oslo, NO"]}', True),
        ("field has: 7, 2", '{"has": [2, 7]}', True),
        ("field has: [7, 2]", '{"has": [2, 7]}', False),
        ("equals: milk", '["milk"]', False),
        ("field ok: Yes", '{"ok": true}', True),
        ("field ok: no", '{"ok": true}', False),
        ("field ok: TRUE", '{"ok": "true"}', False),
        ("field gone: NULL", '{"gone": null}', True),
        ("field total: 12,5", '{"total": 12.5}', True),
        ("field total: 12,5", '{"total": 125}', False),
        ("field total: $1,234.50", '{"total": 1234.5}', True),
        ("field total: \u22121.234,50\xa0€", '{"total": -1234.5}', True),
        ("field total: 1 200", '{"total": 1200}', True),
        ("field total: .5", '{"total": 0.5}', True),
        ("field total: -", '{"total": 0}', False),
        ("field total: 0.333333333333333", '{"total": 0.3333333333333333}', True),
        ("field zip: 007", '{"zip": 7}', False),
        ("field id: 12345678901234567891", '{"id": 12345678901234567890}', False),
        ("field city: Orléans", '{"city": "Orle\u0301ans"}', True),
        ("field Due Date: May", '{"due_date": "May"}', True),
        ("field AB: x", '{"ab": "x", "a_b": "y"}', False),
    ],
)
def test_equals_and_field(assertion, result, holds):
    (case,) = parse("eval", "evals/e.md", f"---\nagent: a\n---\n## x\nexpect:\n- {assertion}\n").cases
    assert len(case.expect) == 1
    assert len(list(of_result(case, result, None, []))) == (not holds)


@pytest.mark.parametrize(
    ("label", "value", "doubt"),
    [("1,200", 1200, "1200 or 1.2"), ("50%", 0.5, "0.5 or 50"), ("1,200", 7, None)],
)
def test_a_label_with_two_meanings_gives_no_verdict_unless_both_are_wrong(label, value, doubt):
    (case,) = parse("eval", "evals/e.md", f"---\nagent: a\n---\n## x\nexpect:\n- field n: {label}\n").cases
    (problem,) = of_result(case, json.dumps({"n": value}), None, [])
    assert problem.error == bool(doubt) and (doubt or "7") in problem.got


def test_the_manuals_comparison_runs(project, model):
    page = (Path(__file__).parents[2] / "docs/evals.md").read_text(encoding="utf-8")
    files = dict(re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.S))
    project.flow(files["flows/sort.md"], "sort")
    for path in ("evals/labels.md", "evals/labels.csv"):
        project.write(path, files[path])
    crash, other = '```json\n{"kind": "bug", "urgent": true}\n```', '{"kind": "question", "urgent": false}'
    model.on("sorter", lambda request: crash if "dies" in request.conversation else other)
    commands = re.findall(r"^foldrun (eval labels.*?)(?: +#.*)?$", page, re.M)
    outcomes = [project.cli(*command.split()) for command in commands]
    assert [outcome.code for outcome in outcomes] == [0] * 4
    assert "Against last: 0 fixed, 0 broken" in outcomes[1].out
    assert "model fast" in project.read("report.html")
