import polars as pl
import pytest
import xlsxwriter

from formats.errors import Refused
from toolkit.tables import reading
from toolkit.tables.reading import read_table

CLEAN = "slide_id,label\n00123,Tumör\nb.1,normal\n"
CELLS = {"slide_id": ["00123", "b.1"], "label": ["Tumör", "normal"]}


def read(path, **options):
    return read_table(path, expect=("slide_id", "label"), **options).cells.to_dict(as_series=False)


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
        CLEAN.replace(",", "|").replace("\n", "\r").encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ("Cohort A, exported 2024, by the lab\n,\n\n" + CLEAN + "\n,\n").encode(),
        ' Slide ID , LABEL\n 00123 , "Tumör"\n\nb.1\u00a0,normal'.encode(),
        CLEAN.replace("b.1", "slide_id,label\nb.1").encode(),
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    assert read(tmp_path / "t.csv") == CELLS


def test_workbook_is_read_from_the_sheet_with_the_columns(tmp_path):
    rows = [["Study"], [], ["slide_id", "label"], ["00123", 1], [45, 0]]
    path = workbook(tmp_path / "t.xlsx", notes=[["read me"]], data=rows)
    assert read(path) == {"slide_id": ["00123", "45"], "label": ["1", "0"]}


def test_two_fitting_sheets_need_a_choice(tmp_path):
    header = ["slide_id", "label"]
    path = workbook(tmp_path / "t.xlsx", a=[header, ["s", "x"]], b=[header, ["s", "y"]])
    with pytest.raises(Refused, match="--sheet"):
        read(path)
    assert read(path, sheet="b")["label"] == ["y"]


def test_parquet_numbers_become_the_text_that_csv_would_hold(tmp_path):
    pl.DataFrame({"slide_id": [7, 8], "label": [1.0, None]}).write_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == {"slide_id": ["7", "8"], "label": ["1", None]}


def test_not_available_is_null_and_none_is_a_class(tmp_path):
    (tmp_path / "t.csv").write_text("slide_id,label\na,NA\nb,None\nc,#VALUE!\nd,-\n")
    assert read(tmp_path / "t.csv")["label"] == [None, "None", None, "-"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "slide_id,label\na,ductal, grade 2\n", "more cells"),
        ("t.csv", "slide_id,label,Label\na,x,y\n", "2 different columns"),
        ("t.csv", 'slide_id,label\na,"x\nb,y\n', "never closed"),
        ("t.xlsx", "not a workbook", "cannot be read"),
        ("t.parquet", "not parquet", "cannot be read"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(Refused, match=cause):
        read(tmp_path / name)


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TABLE_BYTES", 10)
    (tmp_path / "t.csv").write_text(CLEAN)
    with pytest.raises(Refused, match="limit"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("text", ["Булу Табозе", "腫瘍", "όγκος", "Zürich"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, text):
    (path := tmp_path / "t.csv").write_bytes(f"id,mpp\n00123,0.2527\n{text},0.25\n77,1.5".encode())
    assert read_table(path).cells["id"][1] == text
