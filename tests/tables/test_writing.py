import csv

import polars as pl

from toolkit.tables.writing import write_csv


def test_only_text_that_a_spreadsheet_would_run_is_escaped(tmp_path):
    exact, risky = ["007", 'a,"b"', "ER+", "-1", "+"], ["=1+1", "@SUM(A1)", "-2+3", "\tx"]
    write_csv(pl.DataFrame({"id": exact + risky, "number": -0.5}), tmp_path / "t.csv")
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1:]
    assert [row[0] for row in rows] == exact + [f"'{text}" for text in risky]
    assert {row[1] for row in rows} == {"-0.5"}


def test_a_private_table_is_readable_by_its_owner_only(tmp_path):
    write_csv(pl.DataFrame({"id": ["a"]}), tmp_path / "t.csv", private=True)
    assert (tmp_path / "t.csv").stat().st_mode & 0o777 == 0o600
