import json

import numpy as np
import pytest
from sklearn import metrics as reference

from formats.model import Target
from toolkit.tasks import evaluation
from toolkit.tasks.classification import Classification, positive_class
from toolkit.tasks.site_baseline import site_alone
from toolkit.tasks.task import HeldOut


def task(probabilities, **fields):
    return Classification(Target(classes=tuple("abc"[: probabilities.shape[1]]), **fields))


def score(labels, probabilities, weights=None, **fields):
    weights = np.ones(len(labels)) if weights is None else weights
    with np.errstate(invalid="ignore"):
        found = task(probabilities, **fields).scorer(labels[:, None], probabilities)(weights[None])
    return {name: values[0] for name, values in found.items()}


def evaluate(rows):
    return evaluation.evaluate(task(rows.predictions), rows, pooled=False, seed=0)


def predictions(n=120, classes=3):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % classes
    votes = rng.integers(1, 6, (n, classes)) + 2 * np.eye(classes)[labels]  # many ties
    return labels, votes / votes.sum(axis=1, keepdims=True)


def held_out(labels, probabilities, **fields):
    rows = np.arange(len(labels))
    plain = {"patients": rows, "folds": rows % 2, "repeats": rows * 0}
    return HeldOut(targets=labels[:, None], predictions=probabilities, **plain | fields)


def test_figures_equal_scikit_learns_under_any_weights():
    labels, probabilities = predictions()
    weights = np.random.default_rng(1).integers(0, 3, len(labels)).astype(float)
    ours, called = score(labels, probabilities, weights), probabilities.argmax(axis=1)
    weighted = {"sample_weight": weights}
    theirs = {
        "auroc": reference.roc_auc_score(labels, probabilities, multi_class="ovr", **weighted),
        "auprc": reference.average_precision_score(labels, probabilities, **weighted),
        "macro_f1": reference.f1_score(labels, called, average="macro", **weighted),
        "accuracy": reference.accuracy_score(labels, called, **weighted),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, called, **weighted),
        "brier": reference.brier_score_loss(labels, probabilities, **weighted),
    }
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs)


def test_the_positive_class_has_scikit_learns_auprc_sensitivity_and_specificity():
    labels, probabilities = predictions()
    ours, truth = score(labels, probabilities, positive="b"), labels == 1
    called = probabilities.argmax(axis=1) == 1
    assert [ours["auprc"], ours["sensitivity"], ours["specificity"]] == pytest.approx(
        [
            reference.average_precision_score(truth, probabilities[:, 1]),
            reference.recall_score(truth, called),
            reference.recall_score(~truth, ~called),
        ]
    )


def test_a_paired_difference_is_far_surer_than_either_side():
    labels, probabilities = predictions(300)
    better = probabilities + 0.02 * np.eye(3)[labels]
    sides = [(task(p), held_out(labels, p)) for p in (better, probabilities)]
    first, second = evaluation.Estimate.alike(sides, pooled=True, seed=0)
    gain = first.gain_over(second, "auroc")
    assert gain["mean"] == pytest.approx(
        score(labels, better)["auroc"] - score(labels, probabilities)["auroc"]
    )
    assert 0 < gain["ci95"][0] < gain["mean"] < gain["ci95"][1] and gain["p"] < 0.01
    assert first.draws["auroc"].std() > 3 * np.ptp(gain["ci95"]) / 4
    assert first.gain_over(first, "auroc") == {"mean": 0, "ci95": [0, 0], "p": 1}


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    figures = score(np.array([0, 0, 0, 1]), np.tile([0.95, 0.05], (4, 1)))
    assert figures["calibration_error"] == pytest.approx(0.2)


def test_the_bootstrap_draws_patients_and_not_slides():
    labels, probabilities = predictions(30)
    copies = np.repeat(np.arange(30), 16)
    by_patient = evaluate(held_out(labels[copies], probabilities[copies], patients=copies))
    by_slide = evaluate(held_out(labels[copies], probabilities[copies]))
    assert np.ptp(by_patient["auroc"]["ci95"]) > 3 * np.ptp(by_slide["auroc"]["ci95"])


def test_an_undefined_figure_is_null_with_its_reason():
    labels, probabilities = predictions()
    sites = ["one-class" if label == 0 else "other" for label in labels]
    report = evaluate(held_out(labels, probabilities, folds=labels, sites=sites))
    json.dumps(report, allow_nan=False)
    assert report["sites"]["one-class"]["auroc"] is None
    assert "b, c" in report["sites"]["one-class"]["reason"]
    assert report["folds"][0]["auroc"] is None
    assert report["auroc"]["mean"] == pytest.approx(score(labels, probabilities)["auroc"])


def test_site_alone_tells_confounded_from_mixed_sites():
    patients = np.arange(200)
    labels = patients % 2
    assert site_alone(labels, patients % 4, patients, 2)["auroc"] == 1
    unrelated = np.random.default_rng(0).integers(4, size=200)
    assert site_alone(labels, unrelated, patients, 2)["auroc"] == pytest.approx(0.5, abs=0.1)
    assert site_alone(labels, patients, patients, 2)["auroc"] == pytest.approx(0.5)


def test_the_brier_score_of_two_classes_is_scikit_learns():
    labels, probabilities = predictions(classes=2)
    expected = reference.brier_score_loss(labels, probabilities[:, 1])
    assert score(labels, probabilities)["brier"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"MSI": 60, "MSS": 400}, "MSI"),
        ({"MSI-H": 400, "MSS": 60}, "MSI-H"),
        ({"no tumour": 5, "tumour": 9}, "tumour"),
        ({"negativ": 5, "positiv": 9}, "positiv"),
        ({"0": 5, "1": 9}, "1"),
        ({"normal": 5, "tumour": 9}, "tumour"),
        ({"ductal": 700, "lobular": 150}, "lobular"),
    ],
)
def test_the_positive_class_is_the_finding_or_the_rarer(counts, expected):
    assert positive_class(counts) == expected
