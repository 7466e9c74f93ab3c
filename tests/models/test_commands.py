import polars as pl
from click.testing import CliRunner

from formats import run as runs
from toolkit.cli.app import app


def toolkit(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_options_reach_the_steps(cohort, other, tmp_path):
    cohort.table.rename({"label": "kind", "case_id": "who"}).write_csv(table := tmp_path / "t.csv")
    shared = ["--labels", table, "--label-column", "kind", "--patient-column", "who"]
    shared += ["--folds", 2, "--epochs", 1, "--label-map", "a=first"]
    run = tmp_path / "run"
    toolkit("train", "abmil", cohort.bags, "--out", run, "--repeats", 2, "--remix", *shared)
    settings = runs.read_header(run).settings
    assert [settings[name] for name in ("model", "folds", "repeats", "remix")] == [
        "abmil",
        2,
        2,
        0.5,
    ]

    assert toolkit("predict", run, other.features, "--out", tmp_path / "p.csv").exit_code == 0
    assert "p_first" in pl.read_csv(tmp_path / "p.csv").columns
    swept = toolkit("sweep", cohort.features, "--out", tmp_path / "s", "--k", "1,2", *shared)
    assert swept.stdout.count("protomixer") == 2
    assert "abmil" in toolkit("compare", run, tmp_path / "s/k1").stdout
