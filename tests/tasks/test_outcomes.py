"""Survival and regression against scikit-survival, scikit-learn and scipy."""

import numpy as np
import pytest
from scipy import stats
from sklearn import linear_model, metrics
from sksurv.compare import compare_survival
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored, concordance_index_ipcw
from sksurv.nonparametric import CensoringDistributionEstimator
from sksurv.util import Surv

from formats.model import Target
from toolkit.tasks.classification import Classification
from toolkit.tasks.linear import fit_linear, total_loss
from toolkit.tasks.regression import Regression
from toolkit.tasks.survival import Survival, log_rank

SURVIVAL, REGRESSION = Survival(Target(task="survival")), Regression(Target(task="regression"))


def follow_up(n=150):
    """Features, and targets with many tied times."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(n, 3))
    event, censoring = np.ceil(10 * rng.exponential([np.exp(-features[:, 0]), np.ones(n)]))
    targets = np.column_stack([np.minimum(event, censoring), event <= censoring])
    return features, targets, Surv.from_arrays(targets[:, 1] > 0, targets[:, 0])


def scores(task, targets, predictions, weights):
    found = task.scorer(targets, predictions[:, None])(weights[None].astype(float))
    return {name: values[0] for name, values in found.items()}


def test_both_c_indices_are_scikit_survivals_with_ties():
    features, targets, outcome = follow_up()
    risks, (times, events) = features[:, 0].round(1), targets.T
    ours = scores(SURVIVAL, targets, risks, np.ones(len(risks)))
    followed = CensoringDistributionEstimator().fit(outcome).predict_proba(times)
    tau = times[followed < 0.1].min()
    assert ours["c_index"] == pytest.approx(concordance_index_censored(events > 0, times, risks)[0])
    assert ours["uno_c_index"] == pytest.approx(
        concordance_index_ipcw(outcome, outcome, risks, tau)[0]
    )
    assert abs(ours["c_index"] - ours["uno_c_index"]) > 0.002


def test_a_weight_counts_as_that_many_copies():
    features, targets, _ = follow_up()
    counts = np.random.default_rng(1).integers(0, 3, len(targets))
    copies, risks = np.repeat(np.arange(len(targets)), counts), features[:, 0].round(1)
    times, events = targets[copies].T
    expected = concordance_index_censored(events > 0, times, risks[copies])[0]
    assert scores(SURVIVAL, targets, risks, counts)["c_index"] == pytest.approx(expected)
    assert scores(REGRESSION, targets[:, :1], risks, counts) == pytest.approx(
        {
            "pearson": stats.pearsonr(times, risks[copies])[0],
            "spearman": stats.spearmanr(times, risks[copies])[0],
            "mae": metrics.mean_absolute_error(times, risks[copies]),
            "r2": metrics.r2_score(times, risks[copies]),
        }
    )


def test_the_cox_loss_has_efrons_minimum_and_its_own_gradient():
    features, targets, outcome = follow_up()
    expected = CoxPHSurvivalAnalysis(alpha=3, ties="efron").fit(features, outcome).coef_
    breslow = CoxPHSurvivalAnalysis(alpha=3, ties="breslow").fit(features, outcome).coef_
    ours = fit_linear(SURVIVAL, targets, features, penalty=3).weights[:, 0]
    assert ours == pytest.approx(expected, abs=2e-3) and ours != pytest.approx(breslow, abs=2e-2)
    risks, step = features[:, :1], 1e-6 * features[:, 1:2]
    (before, slopes), (after, _) = (total_loss(SURVIVAL, r, targets) for r in (risks, risks + step))
    assert after - before == pytest.approx((slopes * step).sum(), rel=1e-3)


def test_predicted_survival_is_scikit_survivals():
    features, targets, outcome = follow_up()
    targets[:, 0] += np.linspace(0, 0.5, len(targets))  # without ties, the estimators agree
    outcome["time"] = targets[:, 0]
    model = CoxPHSurvivalAnalysis().fit(features, outcome)
    risks = model.predict(features)[:, None]
    task = SURVIVAL.at_times((3.2, 10.0), last=50).fitted(risks, targets)
    expected = [curve([3.2, 10]) for curve in model.predict_survival_function(features[:5])]
    np.testing.assert_allclose(task.predict(risks[:5])[:, 2:], expected, atol=1e-6)


def test_the_log_rank_test_is_scikit_survivals():
    features, targets, outcome = follow_up()
    high = features[:, 1] > 0
    expected = compare_survival(outcome, high)
    assert list(log_rank(targets[~high], targets[high]).values()) == pytest.approx(expected)


def test_ridge_regression_is_scikit_learns():
    features, _, _ = follow_up()
    features -= features.mean(axis=0)
    values = features @ [1, -2, 0]
    expected = linear_model.Ridge(alpha=30).fit(features, values).coef_
    ours = fit_linear(REGRESSION, values[:, None], features, penalty=30)
    assert ours.weights[:, 0] == pytest.approx(expected, abs=1e-3)


def test_calibration_recovers_a_known_factor_and_offset():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(20_000, 3))
    labels = (true + rng.gumbel(size=true.shape)).argmax(axis=1)[:, None]
    task = Classification(Target(classes=("a", "b", "c")))
    fitted = fit_linear(task, labels, scores=(true - [1, 0, -1]) / 3)
    assert [fitted.factor, *fitted.offsets] == pytest.approx([3, 1, 0, -1], abs=0.1)


def test_a_threshold_gives_new_positives_the_wanted_sensitivity():
    rng = np.random.default_rng(0)
    task = Classification(Target(classes=("no", "yes"), positive="yes", sensitivity=0.9))
    found = []
    for training, new in rng.normal(size=(400, 2, 29, 2)):
        fitted = task.fitted(training, np.ones((29, 1)))
        found.append(fitted.called(fitted.predict(new)).mean())
    assert np.mean(found) == pytest.approx(0.9, abs=0.012)
