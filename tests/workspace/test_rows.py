import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldrun.diagnostics import UserError
from foldrun.workspace.rows import read_rows

PEOPLE = [{"name": "José", "city": "Zürich"}, {"name": "Ann", "city": "Oslo"}]


def rows(folder, saved):
    file = folder / "rows.csv"
    file.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    return list(read_rows(file))


@pytest.mark.parametrize(
    "saved",
    [
        "name,city\r\nJosé,Zürich\r\nAnn,Oslo\r\n".encode("utf-8-sig"),
        "name;city\nJosé;Zürich\nAnn;Oslo\n".encode("cp1252"),
        "name\tcity\nJosé\tZürich\nAnn\tOslo\n".encode("utf-16"),
        "\nname,city\n\nJosé,Zürich\n,\n\nAnn,Oslo\n,\n",
        "Leads for March,\n,\nname,city\nJosé,Zürich\nAnn,Oslo",
        "Leads\nname,city\nJosé,Zürich\nAnn,Oslo",
        "Leads, March\n\nname,city\nJosé,Zürich\nAnn,Oslo",
        "Leads, March, all\nname;city\nJosé;Zürich\nAnn;Oslo",
        "Leads,\nExported:,2027-01-02\n,\nname,city\nJosé,Zürich\nAnn,Oslo",
        "```csv\nname,city\nJosé,Zürich\nAnn,Oslo\n```\n",
        "sep=|\nname|city\nJosé|Zürich\nAnn|Oslo",
        'name, city\nJosé, "Zürich"\nAnn, Oslo',
        ",name,city,\n,José,Zürich,\n,Ann,Oslo,,\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, saved):
    assert rows(tmp_path, saved) == PEOPLE


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ("", []),
        ("a,b\n", []),
        ("firm\nAcme, Inc\nZenith\nx; y\n", [{"firm": "Acme, Inc"}, {"firm": "Zenith"}, {"firm": "x; y"}]),
        ("price\n1,5\n2,5\n", [{"price": "1,5"}, {"price": "2,5"}]),
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("a,a,,a 2\n1,2,3,4\n", [{"a": "1", "a 3": "2", "column 3": "3", "a 2": "4"}]),
        (",a\n0,x\n", [{"column 1": "0", "a": "x"}]),
        ("a,b,c\n007\n", [{"a": "007", "b": "", "c": ""}]),
        ('a,b\n"x, ""y""\nz", 5" nail\n', [{"a": 'x, "y"\nz', "b": ' 5" nail'}]),
        ("a,b\n1," + "x" * 300_000, [{"a": "1", "b": "x" * 300_000}]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_shapes(tmp_path, saved, expected):
    assert rows(tmp_path, saved) == expected


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ('a,b\n1,2\n3,"open\n5,6\n', "line 3: .* never closed"),
        ('a,b\n1,"open\n3,"x"\n', "line 2: .* closing quote"),
        ("name,city\nAnn,Oslo,x\nBo,Rome,y\n", "line 2 has 3 values"),
        ("firm\nAcme, Inc\nZenith, Ltd\n", "line 1 or line 2"),
        ("Leads\n\nname\nAnn\n", "line 1 or line 3"),
        ("Who,,Where,\nname,age,city,zip\nAnn,3,Oslo,1\n", "line 1 or line 2"),
        ("a,b;c\n1,2;3\n", "semicolons or at commas"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, saved, cause):
    with pytest.raises(UserError, match=cause):
        rows(tmp_path, saved)


CELL = st.text('ab1 ,;:\t"\né', max_size=5)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.tuples(CELL, CELL, CELL), max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, data, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "name", "note"), *data])
    expected = [dict(zip(("id", "name", "note"), row, strict=True)) for row in data if "".join(row).strip()]
    assert rows(tmp_path_factory.getbasetemp(), text.getvalue()) == expected
