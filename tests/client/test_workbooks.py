"""The workbooks are written by XlsxWriter, which shares no code with the library that reads them."""

from contextlib import contextmanager
from datetime import date, time, timedelta
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest
import xlsxwriter

from lidc_agent.protocol.offer import Param
from tests.client.sample_files import (
    READS,
    app,
    brief,
    ignore,
    read,
    refusal,
)

TEXT = app(text=Param("string", optional=True))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextmanager
def workbook(*rows):
    with xlsxwriter.Workbook("s.xlsx") as book:
        worksheet = book.add_worksheet("Samples")
        for number, row in enumerate(rows):
            worksheet.write_row(number, 0, row)
        yield book, worksheet


def test_a_workbook_reads_like_its_csv_and_keeps_its_row_numbers():
    with workbook(
        ["Plate 7"], [], ["sample", "query", "evalue", "cpu"], [7, "é.fa", 1e-10, 4.0], [], [" b ", "b.fa"]
    ):
        pass
    samples = read("s.xlsx")
    assert brief(samples) == [("7", "é.fa", "1e-10"), ("b", "b.fa")]
    assert (samples[0].settings, samples[1].place) == ({"cpu": "4"}, "s.xlsx, line 6 (b)")


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (123456789012, "General", "123456789012"),
        (1234.5, "#,##0", "1234.5"),
        (7, "000", "007"),
        (0.95, "0%", "95%"),
        (True, "General", "TRUE"),
        (date(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
        (time(1, 30), "h:mm:ss", "1:30:00"),
        (time(1, 30), "h:mm", "1:30"),
        (timedelta(hours=36), "[h]:mm:ss", "36:00:00"),
        (timedelta(hours=24), "[h]:mm:ss", "24:00:00"),
    ],
)
def test_a_cell_is_the_text_that_its_author_meant(value, number_format, text):
    with workbook(["sample", "text"], ["a"]) as (book, worksheet):
        worksheet.write("B2", value, book.add_format({"num_format": number_format}))
    assert brief(read("s.xlsx", offer=TEXT)) == [("a", text)]


def test_a_formula_gives_its_saved_value():
    with workbook(["sample", "text"], ["a"]) as (_, worksheet):
        worksheet.write_formula("B2", '=A2&".fa"', value="a.fa")
    assert brief(read("s.xlsx", offer=TEXT)) == [("a", "a.fa")]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda book, cells: cells.write_formula("B2", "=1+1"), "has a formula with no saved value"),
        (lambda book, cells: cells.write_formula("B2", "=NA()", value="#N/A"), "has the error #N/A"),
        (
            lambda book, cells: cells.write("B2", date(2024, 9, 2), book.add_format({"num_format": "d-mmm"})),
            "has the date 2024-09-02, which Excel may have made of text",
        ),
    ],
)
def test_a_cell_that_cannot_be_trusted_is_refused_only_if_it_is_read(write, cause):
    with workbook(["sample", "text", "other"], ["a", None, "x"]) as (book, worksheet):
        write(book, worksheet)
    assert refusal(read, "s.xlsx", offer=TEXT).startswith(f"s.xlsx, line 2: its 'text' {cause}")
    assert brief(read("s.xlsx", offer=TEXT, columns=["text=other"], warn=ignore)) == [("a", "x")]


def test_a_formula_with_no_value_at_all_is_not_an_empty_cell():
    book = openpyxl.Workbook()
    for row in (["sample", "text"], ["a", "x"], ["b", "=B2"]):
        book.active.append(row)
    book.save("s.xlsx")
    assert refusal(read, "s.xlsx", offer=TEXT).startswith("s.xlsx, line 3: its 'text' has a formula with no")


def test_a_cell_merged_down_a_column_holds_for_each_of_its_rows():
    with workbook(["sample", "reads"], [None, "1.fq"], [None, "2.fq"], ["b", "3.fq"]) as (_, worksheet):
        worksheet.merge_range("A2:A3", "a")
    assert brief(read("s.xlsx", offer=READS)) == [("a", "1.fq 2.fq"), ("b", "3.fq")]


def test_the_one_visible_worksheet_with_a_header_is_read():
    with workbook(["Read me first"]) as (book, _):
        book.add_worksheet("New").write_column("A1", ["query", "new.fa"])
        (old := book.add_worksheet("Old")).write_column("A1", ["query", "old.fa"])
        old.hide()
    lines = []
    assert brief(read("s.xlsx", warn=lines.append)) == [("new", "new.fa")]
    assert lines == ["s.xlsx: reading the worksheet 'New'"]


def test_two_worksheets_of_samples_are_refused():
    with workbook(["query"], ["a.fa"]) as (book, _):
        book.add_worksheet("Plate 2").write_column("A1", ["query", "b.fa"])
    assert "several worksheets could hold the samples: 'Samples', 'Plate 2'" in refusal(read, "s.xlsx")


def test_a_workbook_that_unpacks_to_too_much_is_refused():
    with ZipFile("s.xlsx", "w", ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(65 * 2**20))
    assert "too large once unpacked" in refusal(read, "s.xlsx")


def test_a_workbook_of_far_flung_cells_is_refused():
    with workbook(["query"]) as (_, worksheet):
        worksheet.write_column("XFD2", [1] * 300)
    assert "too large once unpacked" in refusal(read, "s.xlsx")


def test_a_damaged_workbook_is_refused():
    with workbook(["query"], ["a.fa"]):
        pass
    Path("s.xlsx").write_bytes(Path("s.xlsx").read_bytes()[:-100])
    assert refusal(read, "s.xlsx").startswith("s.xlsx: cannot be read as an .xlsx workbook")


@pytest.mark.parametrize(
    ("value", "number_format", "name"),
    [
        (2.1, "0.00", "2.10"),
        (2, "00.0#", "02.0"),
        (7, '"S"00', "S07"),
        (2.1, "#,##0.00_);[Red](#,##0.00)", "2.10"),
    ],
)
def test_a_name_is_as_its_format_shows_it_and_a_number_keeps_its_value(value, number_format, name):
    with workbook(["sample", "text", "hits", "cpu"]) as (book, worksheet):
        worksheet.write_row("A2", [value, value, 10, 4], book.add_format({"num_format": number_format}))
    (sample,) = read("s.xlsx", offer=app(text=Param("string"), hits=Param("int")))
    assert (brief([sample]), sample.settings) == ([(name, name, "10")], {"cpu": "4"})


@pytest.mark.parametrize(("value", "number_format"), [(2.104, "0.00"), (1234, "00-00"), (1200, "0.0E+00")])
def test_a_name_that_is_not_stored_as_it_is_shown_is_refused(value, number_format):
    with workbook(["sample", "text"], [None, "x"]) as (book, worksheet):
        worksheet.write("A2", value, book.add_format({"num_format": number_format}))
    assert "format the column as Text" in refusal(read, "s.xlsx", offer=TEXT)
