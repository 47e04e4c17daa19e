import datetime
import io
import zipfile

import openpyxl
import pandas as pd
import pytest

from data.errors import DataError
from tests.data.support import plain, told, trained

HEADER = ["prompt", "response"]
RECORDS = [{"prompt": 'Say "hi",\n\tnow', "response": "héllo; 你好"}, {"prompt": "007", "response": "NA"}]
ROWS = [HEADER, *(list(record.values()) for record in RECORDS)]


def workbook(change=lambda book: None, **sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(stream)
    return stream.getvalue()


def edited(content, old, new):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as given, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as changed:
        assert any(old in given.read(name) for name in given.namelist())
        for name in given.namelist():
            changed.writestr(name, given.read(name).replace(old, new))
    return stream.getvalue()


def from_pandas():
    pd.DataFrame(RECORDS).to_excel(stream := io.BytesIO())
    return stream.getvalue()


BOOKS = {
    "pandas, with its index": from_pandas,
    "title and gaps": lambda: workbook(a=[["Answers"], [], [" Prompt", "RESPONSE"], ROWS[1], [], ROWS[2], [None, ""]]),
    "margin": lambda: workbook(a=[[None, *row] for row in ROWS]),
    "wrong size": lambda: edited(workbook(a=ROWS), b'ref="A1:B3"', b'ref="A1:A1"'),
    "Windows line breaks": lambda: edited(workbook(a=ROWS), b",\n", b",_x000D_\n"),
    "hidden copy": lambda: workbook(lambda book: setattr(book["a"], "sheet_state", "hidden"), a=ROWS[:2], b=ROWS),
}


@pytest.mark.parametrize("name", BOOKS)
def test_a_workbook_gives_its_rows(name, write, build):
    assert plain(build(write(BOOKS[name](), "a.XLSX"))) == plain(build(RECORDS))


def test_plain_numbers_are_as_shown_and_the_rest_is_named(write, build, letters):
    rows = [[*HEADER, "day"], *(["Q", value, datetime.date(2024, 1, 2)] for value in (42, 0.1 + 0.2, True))]
    corpus = build(write(workbook(Notes=[["Read me"]], Data=rows), "a.xlsx"))
    assert trained(corpus, letters) == [[f"{text}<|im_end|>"] for text in ("42", "0.3", "TRUE")]
    column, sheet = told(corpus)
    assert "'day' (3 examples)" in column and "the sheet 'Notes'" in sheet


def with_answer(value, shown="General"):
    return workbook(lambda book: setattr(book["a"]["B4"], "number_format", shown), a=[*ROWS, ["Q", value]])


BROKEN = {
    ":4: the response must be text, not a number or date in the format 0%": lambda: with_answer(0.5, "0%"),
    ":4: .*in the format d-mmm": lambda: with_answer(45000, "d-mmm"),
    ":4: .*never saved": lambda: with_answer("=SUM(1,2)"),
    ":4: .*the error #N/A": lambda: with_answer("#N/A"),
    ":4: .*give each filled column a name": lambda: workbook(a=[*ROWS, ["Q", "A", "more"]]),
    r":2: .*'ask' \('Q'\), 'say' \('A'\)": lambda: workbook(a=[["ask", "say"], ["Q", "A"]]),
    ": the sheets 'train', 'test' all hold examples": lambda: workbook(train=ROWS, test=ROWS),
    ": holds no examples": workbook,
}


def test_a_merged_cell_counts_in_each_of_its_rows(write, build):
    rows = [["instruction", "input", "output"], ["French", "cat", "chat"], [None, "dog", "chien"], [], [None, "a", "b"]]
    records = [dict(zip(rows[0], row, strict=True)) for row in (rows[1], ["French", "dog", "chien"], ["", "a", "b"])]
    content = workbook(lambda book: book["a"].merge_cells("A2:A4"), a=rows)
    assert plain(build(write(content, "a.xlsx"))) == plain(build(records))


@pytest.mark.parametrize("message", BROKEN)
def test_a_bad_workbook_names_the_row_and_the_cause(message, write, build):
    with pytest.raises(DataError, match="a.xlsx" + message):
        build(write(BROKEN[message](), "a.xlsx"))


@pytest.mark.parametrize(
    ("limit", "old", "new", "message"),
    [
        ("MAX_UNPACKED", b"007", b"0" * 100_000, "unpacks to more than 50,000 bytes"),
        ("MAX_ROWS", b'<row r="3"', b'<row r="999999999999"', "more than 50,000 rows"),
        ("MAX_CELLS", b"</sheetData>", b'<row><c r="XFD9"/></row>' * 4 + b"</sheetData>", "or 50,000 cells"),
    ],
    ids=["bytes", "rows", "cells"],
)
def test_a_small_file_that_stands_for_a_vast_one_is_refused(limit, old, new, message, write, build, monkeypatch):
    monkeypatch.setattr(f"data.sources.workbooks.{limit}", 50_000)
    with pytest.raises(DataError, match=message):
        build(write(edited(workbook(a=ROWS), old, new), "a.xlsx"))
