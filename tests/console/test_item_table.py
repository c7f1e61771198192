import pytest

from foldrun.console import _environment
from foldrun.console.item_table import MOST_COLUMNS, ItemTable, TableQuery
from foldrun.console.words import step_in_words
from foldrun.journal.records import StepRecord
from foldrun.runs.read import FullRecord
from foldrun.runs.status import StatusTree


def step(key, status="completed", agent="a", **fields):
    return StepRecord(key=key, agent=agent, group=1, status=status, attempts=1, **fields)


def table_of(*steps):
    tree = StatusTree(FullRecord(id="x", flow="main", status="failed", steps=list(steps)))
    return ItemTable(tree.top.steps[0])


def numbers(page):
    return [row.number for row in page.rows]


def headings(page):
    return [(column.source, column.field) for column in page.columns]


def test_rows_are_in_order_and_are_paged_and_filtered():
    table = table_of(*(step(f"a#{n}", "failed" if n == 240 else "completed") for n in range(1, 251)))
    assert numbers(table.page(TableQuery(start=200))) == list(range(201, 251))
    assert numbers(table.page(TableQuery(status="failed", start=200))) == [240]
    assert numbers(table.page(TableQuery(sort="-number"), 2)) == [250, 249]
    assert numbers(table.sample(3)) == [1, 2, 240]


def test_numbers_sort_as_numbers_and_empty_cells_come_last_either_way():
    values = ["10", "", "9", "pear", None, "Apple", 9, "-1.5", "nan", "9007199254740993", "9007199254740992"]
    table = table_of(*(step(f"a#{n}", item={"v": value}) for n, value in enumerate(values, 1)))
    (column,) = table.page(TableQuery()).columns
    assert numbers(table.page(TableQuery(sort=column.id))) == [8, 3, 7, 1, 11, 10, 6, 9, 4, 2, 5]
    assert numbers(table.page(TableQuery(sort=f"-{column.id}"))) == [4, 9, 6, 10, 11, 1, 3, 7, 8, 2, 5]
    assert numbers(table.page(TableQuery(sort="no such column"))) == list(range(1, 12))


def test_an_item_and_its_result_keep_fields_of_the_same_name_apart():
    page = table_of(
        step("a#1", item={"name": "Ada"}, data={"name": "ADA"}),
        step("a#2", "failed", item={"name": "Bo"}, error="too short", result="unchecked"),
        step("a#3", "failed", item={"name": "Cy"}, error="refused", cost_usd=1),
        step("a#3+b", agent="b", data={"name": "CY", "late": 0}, cost_usd=2),
    ).page(TableQuery())
    assert headings(page) == [("Item", "name"), ("Result", "name"), ("Result", "late")]
    assert [(row.cells, row.node.status, row.reason, row.node.spend.cost) for row in page.rows] == [
        (["Ada", "ADA", None], "completed", "", 0),
        (["Bo", None, None], "failed", "too short", 0),
        (["Cy", "CY", 0], "completed", "", 3),
    ]


def test_a_pipeline_has_the_last_reply_of_each_step_and_names_the_one_that_failed():
    page = table_of(
        step("each:a#1", agent="each:a", item="pear"),
        step("each:a#1/a", data={"score": 1}),
        step("each:a#1/a@2", data={"score": 2}),
        step("each:a#1/tool:post", result="sent"),
        step("each:a#2", "failed", agent="each:a", item="plum", error="a step failed"),
        step("each:a#2/a", data={"score": 5}),
        step("each:a#2/tool:post", "failed", error="exited with 1"),
    ).page(TableQuery())
    assert headings(page) == [("Item", ""), ("a", "score"), ("post", "")]
    assert [(row.cells, row.reason) for row in page.rows] == [
        (["pear", 2, "sent"], ""),
        (["plum", 5, None], "post: exited with 1"),
    ]


def test_a_wide_item_leaves_room_for_the_result():
    page = table_of(step("a#1", item={f"c{n}": n for n in range(100)}, data={"score": 1})).page(TableQuery())
    assert (len(page.columns), page.hidden_columns) == (MOST_COLUMNS, 101 - MOST_COLUMNS)
    assert headings(page)[-1] == ("Result", "score")


def test_a_caller_adds_a_first_column_and_cells_stay_text():
    page = table_of(step("a#1", item={"<i>": "<script>\u202e"})).page(TableQuery())
    template = _environment().from_string(
        '{% import "items.html" as items %}'
        '{% call(row) items.table(run, page, "/here?") %}[{{ row.node.key if row else "all" }}]{% endcall %}'
    )
    html = template.render(run={"id": "x"}, page=page)
    for part in (
        "[all]</th>",
        "<td>[a#1]</td>",
        "&lt;i&gt;",
        "&lt;script&gt;<mark>U+202E",
        "/here?sort=cost",
    ):
        assert part in html


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("tool:post@2", "post, round 2"),
        ("each:tool:read#1200/checker", "read, item 1,200 / checker"),
        ("flow:review^2/writer~2", "review, attempt 2 / writer (2)"),
        ("writer#3+rescuer", "rescuer, taking over from writer, item 3"),
        ("boss>worker~2", "worker (2), picked by boss"),
        ("writer%2#3", "writer, fold level 2, share 3"),
    ],
)
def test_a_key_in_words(key, words):
    assert step_in_words(key) == words
