import math
import zipfile

import polars as pl
import pytest
import xlsxwriter

from formats.errors import Refused
from toolkit.tables.ids import patient_key, site_key
from toolkit.tables.labels import LabelTable
from toolkit.tables.matching import match_rows
from toolkit.tables.numbers import parse_numbers
from toolkit.tables.options import LabelOptions
from toolkit.tables.workbooks import refuse_hidden_rows


def numbers(*cells):
    return parse_numbers(cells, [f"s{n}" for n in range(len(cells))], "hrd")


def rows(columns, **options):
    ids = [f"s{n}" for n in range(len(next(iter(columns.values()))))]
    table = LabelTable.read(pl.DataFrame({"slide_id": ids, **columns}), LabelOptions(**options))
    return list(match_rows(table, ids).rows.values())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("0,5", "1,234", "−3", "1e-2"), [0.5, 1.234, -3, 0.01]),
        (("1.234", "2", "-1"), [1.234, 2, -1]),
        (("1.234", "59", "0.5"), [1.234, 59, 0.5]),
        (("1.234,5", "1 234", "1'234", "0,123"), [1234.5, 1234, 1234, 0.123]),
        (("1,234.5", "1,234,567"), [1234.5, 1234567]),
    ],
)
def test_numbers_are_read_as_they_were_typed(cells, expected):
    assert numbers(*cells) == expected


def test_words_for_no_value_are_gaps():
    assert all(map(math.isnan, numbers(None, "unknown", "?", ".", "n.a.")))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1,234", "856"), r"thousands or decimals for s0 \(1,234\)"),
        (("1.234", "0,5"), "thousands or decimals for s0"),
        (("3", ">90", "inf"), r"not a number for s1 \(>90\), s2"),
        (("59", "1.520"), "thousands or decimals for s1"),
        (("1e99",), "too large for s0"),
    ],
)
def test_unclear_numbers_are_refused_with_their_rows(cells, message):
    with pytest.raises(Refused, match=message):
        numbers(*cells)


@pytest.mark.parametrize(
    ("option", "cells", "events"),
    [
        ("event_column", ["1", "0", "1.0", "FALSE"], "1010"),
        ("censored_column", ["1", "0", "yes", "no"], "0101"),
        ("censored_column", ["Dead", "Alive", "1:DECEASED", "0:LIVING"], "1010"),
    ],
)
def test_the_option_says_what_1_means(option, cells, events):
    columns = {"t": ["1,5"] * 4, "status": cells, "label": list("abab")}
    found = rows(columns, time_column="t", **{option: "status"})
    assert [row.values for row in found] == [{"time:t": "1.5", "event:status": e} for e in events]
    assert not any(row.label for row in found)  # it was not asked for


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t": ["5", "-3"], "e": ["1", "0"]}, r"negative for s1 \(-3\)"),
        ({"t": ["5", "3"], "e": ["1", "2"]}, r"neither 0 nor 1 for s1 \(2\)"),
        ({"t": ["5", "3"], "x": ["1", "0"]}, "no column 'e'"),
    ],
)
def test_bad_follow_up_is_refused_with_its_rows(columns, message):
    with pytest.raises(Refused, match=message):
        rows(columns, time_column="t", event_column="e")


def test_the_status_is_never_guessed_and_an_outcome_is_no_covariate():
    with pytest.raises(Refused, match="one of --event-column"):
        LabelOptions(time_column="t")
    with pytest.raises(Refused, match="also what is predicted"):
        LabelOptions(time_column="t", event_column="e", covariate="E")


@pytest.mark.parametrize(
    "cell",
    [
        "2019-03-04",
        "2019-03-04T10:00",
        "4.3.2019",
        "03/04/19",
        "4-Mar-19",
        "March 4, 2019",
        "20190304",
        "03/2019",
    ],
)
def test_dates_are_refused(cell):
    with pytest.raises(Refused, match="holds dates, for s1"):
        rows({"label": ["a", "b"], "seen": [None, cell]}, covariate="seen")


def test_a_spreadsheets_day_numbers_are_dates_and_other_numbers_are_not():
    with pytest.raises(Refused, match="holds dates"):
        rows({"label": ["a"], "BirthDate": ["21916"]}, covariate="BirthDate")
    cells = ["21916", "2019.5", "3+4", "T2/3", "10-20", "0.20190304", "1999"]
    found = rows({"label": ["a"] * 7, "x": cells}, covariate="x")
    assert [row.values["covariate:x"] for row in found] == cells


def test_near_spellings_are_one_patient_or_site():
    assert len(set(map(patient_key, ["P007", "P7", "p-7", "P_7", "'P 7"]))) == 1
    assert patient_key("'001") == patient_key("001") == patient_key("1")
    assert (
        len(set(map(patient_key, ["1-23", "12-3", "123", "TCGA-AB-0A01", "TCGA-AB-00A1", "P70"])))
        == 6
    )
    assert site_key("St. Gallen") == site_key("St Gallen") and site_key("Zürich") == site_key(
        "ZURICH"
    )


def test_a_patient_number_beats_an_accession_number():
    found = rows({"label": ["a", "a"], "case_id": ["H1", "H2"], "Patient No": ["7", "7"]})
    assert [row.patient for row in found] == ["7", "7"]


@pytest.mark.parametrize("hidden", [False, True])
def test_hidden_rows_of_a_workbook_are_noticed(tmp_path, hidden):
    with xlsxwriter.Workbook(path := tmp_path / "labels.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["slide_id", "a", "b"])
        sheet.set_row(2, None, None, {"hidden": hidden})
    if hidden:
        with pytest.raises(Refused, match="hidden or filtered rows"):
            refuse_hidden_rows(path)
    else:
        assert refuse_hidden_rows(path) is None


def test_hidden_rows_are_noticed_under_a_namespace_prefix(tmp_path):
    """As Microsoft's Open XML SDK writes them."""
    with zipfile.ZipFile(path := tmp_path / "labels.xlsx", "w") as book:
        book.writestr("xl/worksheets/sheet1.xml", '<x:row r="2" hidden="1"></x:row>')
    with pytest.raises(Refused, match="hidden or filtered rows"):
        refuse_hidden_rows(path)


def test_a_workbook_whose_hidden_rows_cannot_be_seen_is_not_sent(tmp_path):
    (path := tmp_path / "labels.xls").write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504))
    with pytest.raises(Refused, match=r"Save it as \.xlsx"):
        refuse_hidden_rows(path)


def test_rows_of_other_studies_and_totals_are_not_checked():
    table = pl.DataFrame(
        {"slide_id": ["a", "b", "Total"], "t": ["\uff15", "-3", "2"], "e": ["1", "0", "7"]}
    )
    found = match_rows(
        LabelTable.read(table, LabelOptions(time_column="t", event_column="e")), ["a"]
    )
    assert found.rows["a"].values == {"time:t": "5", "event:e": "1"}


def test_ids_are_no_labels_but_case_and_control_are():
    with pytest.raises(Refused, match="holds ids"):
        rows({"patient_id": list("abcd")}, label_column="patient_id")
    assert rows({"case": ["yes", "no"]}, label_column="case")[0].label == "yes"
