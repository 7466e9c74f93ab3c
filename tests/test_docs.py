"""The manual's examples run, on the demo's synthetic cohort."""

import re
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import toolkit
from tests.support import manifest
from tests.support import toolkit as run_toolkit
from toolkit.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("toolkit ")]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    done = run_toolkit("demo", "--out", folder := tmp_path_factory.mktemp("demo"))
    assert done.returncode == 0, done.stderr
    return folder


def test_the_demo_learns_and_every_route_predicts_alike(demo, tmp_path):
    for name, predicted in pl.read_csv(demo / "predictions.csv")["slide_id", "predicted"].rows():
        assert name.endswith(predicted)
    assert "ROC" in (demo / "report.html").read_text()
    inputs = [sorted(demo.glob("slides/*"))[:2], [demo / "features"], [demo / "bags"]]
    first, *others = (toolkit.predict(demo / "run", i, tmp_path / "p.csv").table for i in inputs)
    for other in others:
        expected = pytest.approx(first["p_lesion"].to_list(), abs=1e-3)
        assert other["p_lesion"][:2].to_list() == expected


def test_outputs_replace_their_own_kind_and_never_a_users_file(demo, tmp_path):
    run, bags = demo / "run", demo / "bags"
    calls = {
        "p.csv": lambda out: toolkit.predict(run, bags, out / "p.csv"),
        "r.html": lambda out: toolkit.write_report(run, out / "r.html"),
        "a.geojson": lambda out: toolkit.predict(run, bags, tmp_path / "p.csv", heatmaps=out),
    }
    for name, call in calls.items():
        call(tmp_path / "ours")
        call(tmp_path / "ours")
        (theirs := tmp_path / name[0] / name).parent.mkdir()
        theirs.write_text("slide_id,label")
        with pytest.raises(toolkit.Refused, match=f"{name} exists"):
            call(theirs.parent)
        assert theirs.read_text() == "slide_id,label"
    (tmp_path / "labels.csv").write_text("slide_id,label")
    assert run_toolkit("demo", "--out", tmp_path).returncode == 2


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(demo, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "demo"))
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_first_pages_commands_run(demo, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "demo"))
    monkeypatch.setattr("toolkit.cli.app.configure_logging", lambda style: None)
    for arguments in commands(ROOT / page):
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_other_command_parses_and_every_link_leads_somewhere(page):
    for arguments in commands(page):
        command = app
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("toolkit", arguments)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_training_slides_are_recognised_in_another_precision(demo, tmp_path):
    exact = "bf16" if manifest(demo / "features")["precision"][0] == "fp32" else "fp32"
    again = [*sorted(demo.glob("slides/*"))[:3], *demo.glob("new-slides/*")]
    toolkit.embed(again, features := tmp_path / "features", precision=exact)
    toolkit.pack(demo / "run", tmp_path / "model")
    table = toolkit.load_model(tmp_path / "model").predict(features)
    assert table["seen_in_training"].to_list() == [True] * 3 + [False] * 4

    toolkit.cluster(features, tmp_path / "bags")
    renamed = pl.read_csv(demo / "labels.csv").with_columns(pl.col("case_id") + "-again")
    with pytest.raises(toolkit.Refused, match="same slide, in the training set and the test set"):
        options = {"labels": demo / "labels.csv", "test": tmp_path / "bags", "test_labels": renamed}
        toolkit.train(demo / "bags", tmp_path / "run", **options)
