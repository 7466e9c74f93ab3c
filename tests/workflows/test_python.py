"""The Python interface, and that it is the command line's."""

import inspect
import subprocess
import sys

import click
import pandas as pd
import polars as pl
import pytest

import toolkit
from toolkit.cli.app import app
from toolkit.cli.command import Command
from toolkit.cli.examples import EXAMPLES


def commands(group=app):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command.name)
def test_every_option_of_a_command_is_a_keyword_of_its_function(command):
    assert isinstance(command, Command)
    function = getattr(toolkit, command.function.rpartition(":")[2])
    options = {p.name for p in command.params if isinstance(p, click.Option)} - {"json"}
    assert options <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command.name)
def test_every_commands_help_fits_the_terminal_and_its_example_parses(command):
    context = command.make_context("toolkit", EXAMPLES[command.name].split(), terminal_width=78)
    assert max(map(len, command.get_help(context).splitlines())) <= 80


def test_dir_lists_the_interface():
    assert {"tile", "embed", "cluster", "train", "predict", "load_model"} <= set(dir(toolkit))
    assert all(getattr(toolkit, name) for name in dir(toolkit))


def test_keywords_and_records_give_the_same_run(cohort, tmp_path):
    table = cohort.table.rename({"label": "kind"})
    table.write_csv(path := tmp_path / "t.csv")
    sources = toolkit.Sources(
        inputs=str(cohort.bags),
        labels=str(path),
        label_options=toolkit.LabelOptions(label_column="kind"),
    )
    settings, protocol = toolkit.settings_for("abmil", epochs=2), toolkit.Protocol(folds=2)
    expected = toolkit.train(sources, tmp_path / "records", settings=settings, protocol=protocol)
    frames = [table, pd.read_csv(path), pd.read_csv(path, index_col="slide_id")]
    for number, frame in enumerate(frames):
        options = {"model": "abmil", "epochs": 2, "folds": 2, "label_column": "kind"}
        found = toolkit.train(
            str(cohort.bags), str(tmp_path / str(number)), labels=frame, **options
        )
        assert found["auroc"] == expected["auroc"]


def test_a_loaded_model_predicts_and_writes_no_file(run, other, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    table = toolkit.load_model(str(run)).predict(str(other.features))
    assert not list(tmp_path.iterdir())
    assert table.equals(toolkit.predict(run, other.bags, "p.csv").table)
    assert isinstance(table, pl.DataFrame)


def test_messages_name_keywords_and_not_flags(cohort, tmp_path):
    with pytest.raises(toolkit.Refused, match="pass `one_slide_per_patient`"):
        toolkit.train(cohort.bags, tmp_path, labels=cohort.table.drop("case_id"))
    with pytest.raises(
        toolkit.Refused, match="Use `folds=6`, or leave it out with `label_map='a='`"
    ):
        toolkit.train(cohort.bags, tmp_path, labels=cohort.labels, folds=7)
    with pytest.raises(toolkit.Refused, match="`split_by` is out of range"):
        toolkit.train(cohort.bags, tmp_path, labels=cohort.labels, split_by="sites")
    with pytest.raises(TypeError, match=r"no option 'label_colum'. Did you mean 'label_column'"):
        toolkit.train(cohort.bags, tmp_path, label_colum="kind")


@pytest.mark.parametrize("step", ["train", "embed", "train_movl"])
def test_a_missing_path_is_refused_before_torch_is_imported(tmp_path, step):
    script = f"import sys, toolkit; sys.modules['torch'] = None; toolkit.{step}('nowhere', 'out')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=tmp_path)
    assert b"Refused: nowhere does not exist" in done.stderr
