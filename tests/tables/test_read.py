import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldrun.diagnostics import UserError
from foldrun.tables.read import MOST_BYTES, read_rows
from foldrun.tables.write import SUFFIXES, write_table

PEOPLE = [{"name": "José", "city": "Zürich"}, {"name": "Ann", "city": "Oslo"}]


def rows(folder, saved, name="rows.csv", note=print, **options):
    file = folder / name
    file.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    return list(read_rows(file, note=note, **options))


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
        "name|city\nJosé|Zürich\nAnn|Oslo",
        "| name | city |\n|---|:-:|\n| José | Zürich |\n| Ann | Oslo |\n",
        "Who,Where\nname,city\n Jose\u0301 ,Zürich\nAnn,Oslo",
        "name,city\nJosé,Zürich\nAnn,Oslo".encode("utf-16-le"),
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
        ("a,b\n", []),
        ("Denied claims\n", []),
        ("error\n", []),
        ("firm\nAcme, Inc\nZenith\nx; y\n", [{"firm": "Acme, Inc"}, {"firm": "Zenith"}, {"firm": "x; y"}]),
        ("title\nA | B\nC | D\n", [{"title": "A | B"}, {"title": "C | D"}]),
        ("price\n1,5\n2,5\n", [{"price": "1,5"}, {"price": "2,5"}]),
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("a,a,,a 2\n1,2,3,4\n", [{"a": "1", "a 3": "2", "column 3": "3", "a 2": "4"}]),
        (",a\n0,x\n", [{"column 1": "0", "a": "x"}]),
        ("a,b,c\n007\n", [{"a": "007", "b": "", "c": ""}]),
        ('a,b\n"x, ""y""\nz", 5" nail\n', [{"a": 'x, "y"\nz', "b": '5" nail'}]),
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
        ("Billing,,Shipping,\ncity,zip,city,zip\nGraz,3,Oslo,1\n", "line 1 or line 2"),
        ("a,b;c\n1,2;3\n", "semicolons or at commas"),
        (b"PK\x03\x04\x00\x00", "not a readable .xlsx"),
        (b"\xd0\xcf\x11\xe0\x00", "an .xls workbook, or has a password"),
        ("name,city\nAnn\0,Oslo\n", "line 2 is not text"),
        ("", "it is empty"),
        ("Access denied\n", "an error message, not a table: Access denied"),
        ("404: Not Found", "an error message"),
        ("Session expired, please sign in\n", "an error message"),
        ("id,name,body\n1,Al,x\n2,Bo,y\n\nagent,open,closed\nZed,3,4\nYan,1,2\n", "another table .* line 5"),
        ("id,name,body\n1,Al,crash\nid,body,name\n2,hi,Bo\n", "line 3 .* in another order"),
        ("name,city\nAl,Ulm\nCITY,NAME\nGraz,Bo\n", "line 3 .* in another order"),
        ("<!DOCTYPE html>\n<p>Sign in</p>", "a web page"),
        (" \n,,\n", "it is empty"),
        ("Acme,10\nQuill,20\n", "no header: line 1 holds the value '10'.*columns:"),
        ("a@example.com\nb@example.com\n", "no header"),
        ("INV-001,Acme\nINV-002,Quill\n", "no header"),
        ("Acme,2019\nQuill,2004\n", "no header"),
        ("name,staff\n华为技术,5\n".encode("gbk"), "save it as UTF-8.*`encoding: gb"),
        ("name,staff\nPłock Łódź,5\n".encode("cp1250"), "`encoding: windows-1250`"),
        ("name\nJosé\n".encode() + "Müller\nFrançois\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, saved, cause):
    with pytest.raises(UserError, match=cause):
        rows(tmp_path, saved)


TWO = [["Acme", "10"], ["Quill", "20"]]


def values_and_notes(folder, saved, **options):
    notes = []
    return [list(row.values()) for row in rows(folder, saved, note=notes.append, **options)], "\n".join(notes)


@pytest.mark.parametrize(
    ("saved", "note"),
    [
        ("company,amount\nAcme,10\nQuill,20\nTotal,30\n", "line 4 (Total, 30), as a total"),
        ("company,amount\nAcme,10\nSubtotal,10\nQuill,20\n", "line 3 (Subtotal, 10), as a total"),
        ("company,amount\nAcme,10\nQuill,20\n\nGenerated on 2026-03-04\n", "line 5 (Generated on"),
        ("company,amount\nAcme,10\nQuill,20\nSumme:,30\n\nPage 1 of 1", "line 4 (Summe:, 30)"),
        ("company,amount\n,$\nAcme,10\nQuill,20\n", "line 2 ($), as the units"),
        ("company,amount\n,-\nAcme,10\nQuill,20\n", "line 2 (-), as the units"),
        ("company,amount\nAcme,10\nCompany,Amount\nQuill,20\n", "line 3 (Company, Amount)"),
        ("company,amount\n-------,---\nAcme,10\nQuill,20\n", "line 2 (-------, ---)"),
        ("Date,2026-03-04\ncompany,amount\nAcme,10\nQuill,20\n", "line 1 (Date"),
        ("Report,Q3\ncompany,amount\nAcme,10\nQuill,20\n", "line 1 (Report, Q3), above"),
        ("Sales by firm\n,2024\nAcme,10\nQuill,20\n", "line 1 (Sales by firm), above"),
    ],
)
def test_a_row_that_is_no_data_is_left_out_and_named(tmp_path, saved, note):
    values, notes = values_and_notes(tmp_path, saved)
    assert values == TWO and f"left out {note}" in notes


@pytest.mark.parametrize(
    ("saved", "count", "note"),
    [
        ("company,amount\nAcme,10\nTotal,7\nQuill,20\n", 3, "kept line 3"),
        ("company,town\nAcme,Graz\nTotal,Paris\n", 2, "kept line 3"),
        ("company,amount\nA,10\nB,25\nC,7\nYhteensä,42\n", 4, "kept line 5"),
        ("company,amount\nA,10\nB,25\n,35\n", 3, "kept line 4"),
        ("company,amount\nAcme,10\nConfidential\n", 2, "kept line 3"),
        ("Raportti,Q3\nyritys,euroa\nAcme,10\nQuill,20\n", 3, "kept line 2"),
        ("company,amount\nA,10\nB,2\nC,4\n\nteam,town\nD,5\n", 5, "kept line 6"),
        ("Anna,Oslo\nBen,Rome\n", 1, "took line 1 (Anna, Oslo) as the header"),
        ("Acme Company\nQuill Ltd\n", 1, "took line 1"),
        ("Leads\nname\nAnn\n", 2, "kept line 2"),
        ("name,town,staff\nAnn,Graz,1\nSouth,,\nBo,Rome,2\nCy,Rome,2\n", 4, "kept line 3 (South)"),
        ("Acme\nQuill\n", 1, "took line 1 (Acme) as the header"),
        ("company,amount\nAcme,10\nQuill,20\nTotal,99\n", 3, "kept line 4 (Total, 99)"),
        ("subject,body\nLogin,broken\nGenerated on export is wrong,\n", 2, "kept line 3"),
        ("subject,body\nLogin,broken\nPage 12 does not load,\n", 2, "kept line 3"),
        ("name,body,tag\nAl,crash\non start,high\nBo,hi,low\n", 3, "may be one row with the next"),
    ],
)
def test_a_row_in_doubt_is_named(tmp_path, saved, count, note):
    values, notes = values_and_notes(tmp_path, saved)
    assert len(values) == count and note in notes


@pytest.mark.parametrize(
    "saved",
    [
        "company,amount\nAcme,n/a\nQuill,20\n",
        "company,amount\nAcme,\nQuill,\n",
        "region,2024,2025\nNorth,2001,2\nSouth,1990,3\n",
        "Name,Town\nAnn,Oslo\nBo,Oslo\n",
    ],
)
def test_plain_data_draws_no_note(tmp_path, saved):
    values, notes = values_and_notes(tmp_path, saved)
    assert (len(values), notes) == (2, "")


def test_rows_saved_without_their_empty_last_cells_are_read_and_named(tmp_path):
    values, notes = values_and_notes(tmp_path, "id,name,note\n1,Al\n2,Bo,hi\n3,Cy\n4,Di,yo\n")
    assert values == [["1", "Al", ""], ["2", "Bo", "hi"], ["3", "Cy", ""], ["4", "Di", "yo"]]
    assert "fewer values than columns on line 2 (1, Al), line 4 (3, Cy)" in notes


@pytest.mark.parametrize(
    "rest", ["B,(4)\nTotal,6", "B,20\nAverage,15", "B,20\nTotal,2", 'B,"1,200.40"\nTotal,"1,210"']
)
def test_a_total_that_the_numbers_bear_out_is_left_out(tmp_path, rest):
    values, notes = values_and_notes(tmp_path, f"company,amount\nA,10\n{rest}\n")
    assert len(values) == 2 and "left out line 4" in notes


@pytest.mark.parametrize("saved", ["Acme;10\nQuill;20\n", "Firm,10k\nAcme,10\nQuill,20\n"])
def test_columns_name_a_table_with_no_header_or_confirm_one(tmp_path, saved):
    assert values_and_notes(tmp_path, saved, columns=["firm", "10k"]) == (TWO, "")


def test_columns_must_match_the_table(tmp_path):
    with pytest.raises(UserError, match="line 1 has 3 values, but `columns:` names 2"):
        rows(tmp_path, "a,1,2\n", columns=["x", "y"])
    with pytest.raises(UserError, match="names 3 columns, but it has 2"):
        rows(tmp_path, "a,1\n", columns=["x", "y", "z"])


@pytest.mark.parametrize("saved_as", ["cp932", "utf-8", "utf-16"])
def test_a_stated_encoding_is_used_unless_the_file_is_unicode(tmp_path, saved_as):
    assert rows(tmp_path, "name\n髙橋①\n".encode(saved_as), encoding="Shift-JIS") == [{"name": "髙橋①"}]


def test_a_table_taken_for_windows_1252_shows_its_words(tmp_path):
    saved = "name;city\nJosé;Zürich\n".encode("cp1252")
    assert "windows-1252 (José, Zürich)" in values_and_notes(tmp_path, saved)[1]
    assert values_and_notes(tmp_path, saved, encoding="windows-1252") == ([["José", "Zürich"]], "")


def test_a_late_line_in_another_encoding_is_found(tmp_path):
    with pytest.raises(UserError, match="UTF-8"):
        rows(tmp_path, b"name,n\n" + b"Acme,1\n" * 200_000 + "Ромашка,2\n".encode("cp1251"))


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    with (file := tmp_path / "big.csv").open("wb") as out:
        out.truncate(MOST_BYTES + 1)
    with pytest.raises(UserError, match="the limit is 250 MB"):
        next(read_rows(file, note=print))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("t.jsonl", '{"a": 1}\n\n{"a": [2]}'),
        ("t.json", '{"rows": [{"a": 1}, {"a": [2]}]}'),
        ("t.json", '{"a": 1}\n{"a": [2]}\n'),
        ("no-suffix", '[{"a": 1}, {"a": [2]}]'.encode("utf-16")),
    ],
)
def test_json_rows_keep_their_types(tmp_path, name, saved):
    assert rows(tmp_path, saved, name) == [{"a": 1}, {"a": [2]}]


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("t.jsonl", '{"a": 1}\n{"a": \n', "line 2, column 6 is not JSON"),
        ("t.jsonl", '{"a": 1, "a": 2}', "'a' twice"),
        ("t.jsonl", "\n", "it is empty"),
        ("t.json", '[{"a": NaN}]', "NaN"),
        ("t.json", '[{"a": "\\ud800"}]', "cannot be used"),
        ("t.json", '[["a"], [1]]', "row 1 is an array"),
        ("t.json", '{"error": "denied"}', "no array"),
    ],
)
def test_bad_json_says_why(tmp_path, name, saved, cause):
    with pytest.raises(UserError, match=cause):
        rows(tmp_path, saved, name)


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
CELL = st.text('ab1 ,;:|\t"\né', max_size=5).map(str.strip)
NAMES = ("id", "name", "note")


@seeded
@given(st.lists(st.tuples(CELL, CELL, CELL), max_size=5), st.sampled_from(",;\t|"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, data, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([NAMES, *data])
    expected = [dict(zip(NAMES, row, strict=True)) for row in data if any(row)]
    assert rows(tmp_path_factory.getbasetemp(), text.getvalue()) == expected


@seeded
@given(st.lists(st.text("a1=+-@'\\|<br>_x0;,\" \né", max_size=7).map(str.strip), min_size=1, max_size=4))
def test_what_was_saved_is_read_back(tmp_path_factory, texts):
    data = [{"name": f"n{at}", "=text": text, "status": "completed"} for at, text in enumerate(texts)]
    for suffix in SUFFIXES:
        write_table(file := tmp_path_factory.getbasetemp() / f"saved{suffix}", list(data[0]), data)
        assert list(read_rows(file, note=print)) == data, suffix


LINES = [
    "company,amount",
    "Acme,10",
    "Quill,20",
    "Total,30",
    ",$",
    "",
    "Report,Q3",
    "Source: us",
    "Zed,",
    "7,8",
]


@seeded
@given(st.lists(st.sampled_from(LINES), max_size=5))
def test_no_row_is_dropped_in_silence(tmp_path_factory, lines):
    try:
        values, notes = values_and_notes(tmp_path_factory.getbasetemp(), "\n".join(lines))
    except UserError as error:
        assert "line" in error.message or "empty" in error.message
        return
    left_out = sum(note.count("line ") for note in notes.split("\n") if "left out" in note)
    assert 1 + len(values) + left_out == sum(map(bool, lines))


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ("name\n" + "".join(f"SOURCE-{n}\n" for n in range(40)), None),
        ("Vorname;Nachname;Ort\nAnn;Meier;Ulm\nBo;Roth;Kiel\n", None),
        ('name,address\nAnn,"1 High St\nLeeds, UK"\nBo,Hull\n', None),
        ("name,city\nAnn,Oslo\n\nagent,shift\nZed,Late\n", "line 4 (agent, shift) as data, though it"),
        ("name,staff\nAnn,1\nBo,2\n\nCy,3\nDi,4\n", None),
        ("name,staff\nAnn,1\n\nBo,pending\nCy,3\n", "the header of another table"),
        ("id,name,body\n1,Al,crash\nid,name,town\n2,Bo,Ulm\n", "the header of another table"),
        ("id,name,body\n1,Al,crash\n2,B", "line 3 (2, B) as data, though it may be cut off"),
        ("id,name,body,\n1,Al,crash\n2,Bo,hi\n", None),
        ("Email,Password\nLogin,Cannot log in\nBilling,Charged twice\n", "took line 1"),
        ("name,prio\nAl,high\nBo,low\n", None),
        ('name,size\nEd,4\nAnn,"5\nBo,6\nCy,7"\nDi,8\n', "a stray quote"),
    ],
)
def test_only_a_row_in_doubt_is_noted(tmp_path, saved, said):
    notes = []
    rows(tmp_path, saved, note=notes.append)
    assert [said in note for note in notes] == [True] if said else notes == []
