import json
import logging

import pytest
from click.testing import CliRunner

from formats.errors import Refused
from toolkit.cli.app import app


def toolkit(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def leave_logging_to_pytest(monkeypatch, caplog):
    monkeypatch.setattr("toolkit.cli.app.configure_logging", lambda style: None)
    caplog.set_level(logging.INFO)


def test_help_shows_flags_defaults_and_only_the_models_own_options():
    mixer, abmil = (toolkit("train", model, "--help").stdout for model in ("protomixer", "abmil"))
    assert "--remix" in abmil and "--remix" not in mixer and "--instance-loss" not in mixer
    assert "<bool>" not in mixer and "TOOLKIT_" not in mixer
    assert "Folds of cross-validation. [default: 5]" in mixer
    assert max(map(len, mixer.splitlines())) <= 80


def test_a_column_that_is_named_twice_is_refused(cohort, tmp_path):
    call = ["train", "linear", cohort.bags, "--labels", cohort.labels, "--out", tmp_path]
    with pytest.raises(Refused, match="--patient-column is given twice, as a and b"):
        toolkit(*call, "--patient-column", "a", "--patient-column", "b")


def test_a_mistyped_column_is_named_with_the_likely_one(data, cohort, tmp_path):
    call = ["pack", cohort.bags, "--labels", data / "tables/liu.xlsx", "--out", tmp_path / "p"]
    with pytest.raises(Refused, match=r"no column 'MSI Statsu'.*Did you mean 'MSI Status'"):
        toolkit(*call, "--label-column", "MSI Statsu")


@pytest.mark.parametrize("command", [["report", "--out", "r.html"], ["inspect"]])
def test_a_table_is_not_called_a_damaged_pack(cohort, command):
    with pytest.raises(Refused, match=r"labels.csv is not a"):
        toolkit(*command, cohort.labels)


def test_a_single_split_shows_an_interval_and_never_a_spread_of_nothing(
    synthetic, tmp_path, caplog
):
    noisy = synthetic(tmp_path / "data", shift=0.2)
    call = ["train", "linear", noisy.bags, "--labels", noisy.labels, "--out", tmp_path / "run"]
    toolkit(*call, "--split-by", "site", "--epochs", 2)
    auroc = json.loads((tmp_path / "run/metrics.json").read_text())["auroc"]
    shown = "{:.3f} ({:.3f} to {:.3f})".format(auroc["mean"], *auroc["ci95"])
    assert auroc["std"] > 0.01
    for text in (caplog.text, toolkit("compare", tmp_path / "run").stdout):
        assert shown in text and "±" not in text


@pytest.mark.parametrize(
    "command",
    [[name] for name in app.commands]
    + [["train", name] for name in app.commands["train"].commands],
    ids=" ".join,
)
def test_every_help_fits_80_columns_and_has_an_example(command):
    text = toolkit(*command, "--help").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "Example:" in text
