import zipfile
from datetime import date, datetime, time

import pytest
from xlsxwriter import Workbook

from foldrun.diagnostics import UserError
from foldrun.tables import workbook
from foldrun.tables.read import read_rows


@pytest.fixture
def book(tmp_path):
    return Workbook(tmp_path / "t.xlsx")


def read(book, **options):
    book.close()
    notes = []
    return list(read_rows(book.filename, note=notes.append, **options)), "\n".join(notes)


def sheet_of(book, name, *rows):
    sheet = book.add_worksheet(name)
    for at, row in enumerate(rows):
        sheet.write_row(at, 0, row)
    return sheet


def test_cells_are_text_as_the_sheet_shows_them(book):
    cells = [
        (12.0, "General", "12"),
        (0.1 + 0.2, "0.00", "0.3"),
        (4915112345678, "General", "4915112345678"),
        (0.00001, "General", "0.00001"),
        (123, "00000", "00123"),
        (0.155, "0.0%", "15.5%"),
        (1, "0%", "100%"),
        (True, "General", "TRUE"),
        (date(2026, 3, 4), "dd/mm/yy", "2026-03-04"),
        (datetime(2026, 3, 4, 9, 30), "d mmm h:mm", "2026-03-04T09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (1.5, "[h]:mm", "36:00:00"),
    ]
    sheet = book.add_worksheet()
    for at, (value, code, _) in enumerate(cells, 2):
        sheet.write(3, at, "name " + chr(97 + at))
        sheet.write(4, at, value, book.add_format({"num_format": code}))
    [row], _ = read(book)
    assert list(row.values()) == [shown for *_, shown in cells]


def test_a_formula_gives_its_result_or_its_error(book):
    sheet = sheet_of(book, "S", ["name", "amount"])
    sheet.write_formula("A2", '="a"&"b"', None, "ab")
    sheet.write_formula("B2", "=1/0", None, "#DIV/0!")
    assert read(book)[0] == [{"name": "ab", "amount": "#DIV/0!"}]


def test_a_formula_with_no_result_is_refused(book):
    sheet_of(book, "S", ["name", "amount"], ["Acme"]).write_formula("B2", "=1+1", None, "")
    with pytest.raises(UserError, match="formula in B2 has no stored result"):
        read(book)


def test_titles_totals_and_merged_cells(book):
    sheet = sheet_of(book, "S", [], [], ["Leads"], [], ["town", "staff"], ["", 1], ["", 2], ["Total", 3])
    sheet.merge_range("A6:A7", "Graz")
    sheet.set_row(2, None, None, {"hidden": True})
    rows, notes = read(book)
    assert rows == [{"town": "Graz", "staff": "1"}, {"town": "Graz", "staff": "2"}]
    assert all(part in notes for part in ("left out row 3", "left out row 8 (Total, 3)"))


def test_hidden_columns_are_read_and_named(book):
    sheet = sheet_of(book, "S", [None, "town", "cost", "margin", "staff"], [None, "Graz", 1, 2, 3])
    sheet.set_column("C:D", None, None, {"hidden": True})
    sheet.set_column("G:XFD", None, None, {"hidden": True})
    rows, notes = read(book)
    assert rows == [{"town": "Graz", "cost": "1", "margin": "2", "staff": "3"}]
    assert notes == "t.xlsx: read the hidden columns cost, margin too"


def test_a_hidden_data_row_is_refused(book):
    sheet = sheet_of(book, "S", ["town", "staff"], ["Graz", 1], ["Linz", 2])
    sheet.set_row(2, None, None, {"hidden": True})
    with pytest.raises(UserError, match="row 3 is hidden or filtered out"):
        read(book)


@pytest.mark.parametrize(("sheet", "name", "note"), [(None, "Ann", "and not June"), ("june", "Bo", "")])
def test_the_sheet_is_the_named_one_or_the_first_with_values(book, sheet, name, note):
    sheet_of(book, "Empty")
    sheet_of(book, "May", ["name"], ["Ann"])
    sheet_of(book, "June", ["name"], ["Bo"])
    rows, notes = read(book, sheet=sheet)
    assert rows == [{"name": name}] and note in notes and bool(notes) == bool(note)


@pytest.mark.parametrize(("sheet", "cause"), [(None, "#Cover or #Leads"), ("x", "sheets are Cover, Leads")])
def test_an_unclear_sheet_is_refused(book, sheet, cause):
    sheet_of(book, "Cover", ["Exported by us"], ["Today"])
    sheet_of(book, "Leads", ["name", "town"], ["Ann", "Graz"])
    with pytest.raises(UserError, match=cause):
        read(book, sheet=sheet)


def test_a_stray_cell_far_away_is_refused_before_the_sheet_is_loaded(book):
    sheet_of(book, "S", ["name"]).write("XFD1048576", "x")
    with pytest.raises(UserError, match="1,048,576 rows and 16,384 columns"):
        read(book)


def test_the_unpacked_size_is_limited(book, monkeypatch):
    monkeypatch.setattr(workbook, "MOST_UNPACKED", 1000)
    with pytest.raises(UserError, match="it unpacks to"):
        read(book)


def test_another_archive_is_no_workbook(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "t.xlsx", "w") as archive:
        archive.writestr("content.xml", "<a/>")
    with pytest.raises(UserError, match=r"not an \.xlsx workbook"):
        list(read_rows(file, note=print))
