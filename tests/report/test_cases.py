"""Case pages of each task, with their labels, on synthetic features without pictures."""

import json
import re
from dataclasses import replace
from html import unescape
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import logit, softmax

import toolkit
from formats.model import Target
from formats.run import read_model
from tests.support import bag_dataset
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.tile_values import FIXED_SCALE, map_scale_of
from toolkit.report.attributions import smoothed
from toolkit.report.findings import class_to_map, find
from toolkit.report.maps import Placement
from toolkit.tasks.classification import Classification
from toolkit.tasks.survival import Survival

MARKUP, CLASS = '<img src=x onerror="alert(1)"> #1', "</script><b>high & mighty"
NAMES = [MARKUP, "index", *(f"s{number}" for number in range(2, 32))]
HIDDEN = np.repeat(np.linspace(-2, 2, 16), 2)
TABLE = pl.DataFrame(
    {
        "slide_id": NAMES,
        "case_id": [f"p{number // 2}" for number in range(32)],
        "grade": np.where(HIDDEN > 0, CLASS, "low"),
        "size": 30 + 10 * HIDDEN,
        "days": np.round(500 * np.exp(-HIDDEN)),
        "dead": 1,
    }
)
SURVIVAL = {"time_column": "days", "event_column": "dead"}


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    rng = np.random.default_rng(0)
    tiles = (rng.normal(size=(32, 30, 8)) + HIDDEN[:, None, None] * np.eye(8)[0]).astype(np.float32)
    return bag_dataset(tmp_path_factory.mktemp("bags"), dict(zip(NAMES, tiles, strict=True)))


def trained(bags, out, **options):
    quick = {"epochs": 3, "members": 2, "folds": 2, "learning_rate": 0.01}
    toolkit.train(bags, out, labels=TABLE, **quick, **options)
    return toolkit.load_model(out)


@pytest.fixture(scope="module")
def model(bags):
    return trained(bags, bags.parent / "run", label_column="grade", sensitivity=0.9)


def text_of(page):
    return unescape(re.sub("<style>.*?</style>|<[^>]*>", " ", page.read_text(), flags=re.S))


def viewer_data(page):
    return json.loads(re.search('application/json">(.*?)</script>', page.read_text())[1])


def test_ids_and_labels_stay_text_and_every_slide_has_its_own_page(browser, bags, model, tmp_path):
    (theirs := tmp_path / "s2.html").write_text("notes")
    model.predict(bags, heatmaps=tmp_path, labels=TABLE)
    assert theirs.read_text() == "notes"
    browser.open(tmp_path / "index.html")
    links = dict(browser.run("[...document.links].map(a => [a.textContent, a.pathname])"))
    assert sorted(links) == sorted(NAMES)
    for name in (MARKUP, "index", "s2"):
        browser.open(Path(unquote(links[name])))
        assert browser.texts("h1") == [name]
        assert browser.texts("h2")[0] == f"Most for {CLASS}"
        assert not browser.problems
    threshold = model.file.metadata.targets[0].threshold
    assert f"is {threshold:.3g}, chosen in training" in browser.texts("header")[0]


def test_labels_are_renamed_and_change_no_prediction(bags, model, tmp_path, caplog):
    plain = model.predict(bags, labels=TABLE)
    swapped = TABLE.with_columns(other=pl.Series(["G1"] * 31 + ["unheard of"]))
    options = {"label_column": "other", "label_map": {"G1": "low"}}
    assert model.predict(bags, heatmaps=tmp_path, labels=swapped, **options).equals(plain)
    assert "Label: low (disagrees)" in text_of(tmp_path / "s30.html")
    assert "Label:" not in text_of(tmp_path / "s31.html")
    assert "unheard of" in caplog.text
    with pytest.raises(toolkit.Refused, match="heatmaps=DIR"):
        model.predict(bags, labels=swapped, **options)


def test_a_table_without_labels_and_a_pack_without_positions_still_give_pages(
    bags, model, tmp_path
):
    model.predict(bags, heatmaps=tmp_path, labels=TABLE.select("slide_id", "case_id"))
    assert "Disagreement" not in text_of(tmp_path / "index.html")
    golden = Path(__file__).parents[1] / "formats/golden/v1"
    old = toolkit.load_model(golden / "model.safetensors")
    table = old.predict(golden / "model-input.pack", heatmaps=tmp_path / "old")
    assert "no tile positions" in text_of(tmp_path / "old" / f"{table['slide_id'][0]}.html")
    assert map_scale_of(SlideModel.load(old.file))[0].tolist() == list(FIXED_SCALE)


def test_a_survival_page_gives_its_patients_risk(bags, tmp_path):
    model = trained(bags, tmp_path / "run", **SURVIVAL, survival_at=365)
    outlived = TABLE.with_columns(days=pl.lit(3000), dead=pl.lit(0))
    table = model.predict(bags, heatmaps=tmp_path, labels=outlived, **SURVIVAL)
    row, text = table.filter(case_id="p15").row(0, named=True), text_of(tmp_path / "s31.html")
    assert f"risk score is {row['risk']:.2f} and the threshold {row['risk_cut']:.2f}" in text
    assert f"{row['survival_at_365']:.3f}" in text
    for part in ("High risk", "2 slides together", "censored at 3000 (disagrees)", "for high risk"):
        assert part in text
    assert "disagrees" not in text_of(tmp_path / "s2.html")
    low, high = (np.mean(viewer_data(tmp_path / f"s{n}.html")["shade"]) for n in (2, 31))
    assert low < 32 < high


def test_a_page_of_measurements_maps_the_target_that_is_asked_for(bags, tmp_path):
    model = trained(bags, tmp_path / "run", task="regression", label_column=["days", "size"])
    table = model.predict(bags, heatmaps=tmp_path, heatmap_class="size", labels=TABLE)
    predicted = table.filter(slide_id="s31")["size.predicted"].item()
    text = text_of(tmp_path / "s31.html")
    for part in (f"{predicted:.1f}", "Label: 50.0", "Prediction: days", "Most for a high size"):
        assert part in text
    # In the target's own unit, around its mean.
    values = viewer_data(tmp_path / "s31.html")["value"]
    assert np.mean(values) == pytest.approx(predicted - 30, abs=4)


def test_a_damaged_colour_scale_is_refused(model):
    file = read_model(model.path)
    weights = file.weights | {"map_scale": file.weights["map_scale"][:, ::-1]}
    with pytest.raises(toolkit.Refused, match="colour scale"):
        SlideModel.load(replace(file, weights=weights))


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(("normal", "tumour"), "tumour"), (("a", "b"), "b"), (("normal", "a", "b"), "a")],
)
def test_a_negative_finding_is_not_mapped_unless_it_is_asked_for(classes, expected):
    task, scores = Classification(Target(classes=classes)), -np.arange(len(classes))
    assert class_to_map(task, scores, None) == expected
    assert class_to_map(task, scores, classes[0]) == classes[0]


def test_a_chosen_positive_class_is_mapped_among_three():
    task = Classification(Target(classes=("a", "b", "c"), positive="c"))
    assert class_to_map(task, np.array([0.7, 0.2, 0.1]), None) == "c"


def test_evidence_against_one_class_is_none_for_another():
    task = Classification(Target(classes=("negative", "micro", "macro")))
    logits = np.array([[4.0, 1, -9], [2, 1, -7]])
    evidence, chances = task.evidence(logits), softmax(logits, axis=1)
    assert (evidence[:, 1] > 0).all()
    assert task.map_values(evidence) == pytest.approx(logit(chances) / 2)
    assert task.map_contributions(evidence)[:, 1] == pytest.approx([-1.5, -0.5], abs=1e-3)


def test_an_early_death_at_a_high_risk_is_no_disagreement():
    task = Survival(Target(task="survival", baseline_hazard=((0, 0), (1000, 0.1))))
    high, low = (find(task, np.array([risk, 0]), np.array([20, 1]), None) for risk in (1, -1))
    assert (high.at_odds, low.at_odds) == (False, True)


def test_no_earlier_file_passes_for_a_slides_result(bags, model, tmp_path, caplog):
    model.predict(bags, heatmaps=(maps := tmp_path / "maps"))
    assert f"run (protomixer {model.file.hash[:8]})" in text_of(maps / "s2.html")
    (files := tmp_path / "files").mkdir()
    torch.save(torch.randn(30, 8), files / "s2.pt")  # without positions
    torch.save(torch.zeros(30, 8), files / "s3.pt")  # which fails
    toolkit.import_features(files, tmp_path / "new", encoder="synthetic", mpp=0.5, size=224)
    model.predict(tmp_path / "new", heatmaps=maps)
    assert [path.name for path in maps.glob("s[23].*")] == ["s2.html"]
    assert (maps / "s4.png").exists() and "pages that this call did not write" in caplog.text


def test_smoothing_mixes_adjoining_tiles_and_never_dims_a_full_colour():
    coords = 100 * np.array([[0, 0], [1, 0], [2, 1], [5, 5], [7, 0], [8, 0]])
    tiles = Placement(coords, 100, np.zeros(2), np.array([900, 600]))
    found = smoothed(tiles, np.array([2.0, 0, -4, 3, 9, -1]), full_colour=5)
    assert found.tolist() == [1.875, -0.125, -3.75, 3, 9, -0.375]


def test_smoothing_can_be_switched_off(browser, bags, model, tmp_path):
    model.predict(bags, heatmaps=tmp_path)
    browser.open(tmp_path / "s20.html")
    drawn = "(new Promise(requestAnimationFrame)).then(() => byId('overlay').toDataURL())"
    before = browser.run(drawn)
    browser.run("byId('smooth').click()")
    assert browser.run(drawn) != before
