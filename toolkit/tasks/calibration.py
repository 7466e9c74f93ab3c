"""Rescale a model's logits, which training under noise leaves biased and too timid."""

import numpy as np

from formats.tensors import Array
from toolkit.cohort.folds import Indices

# Training slides are easier than new ones. These two keep the fit from trusting them fully.
LABEL_SMOOTHING = 0.02
PULL_TO_IDENTITY = 1.0
NEWTON_STEPS = 30


def fit_calibration(logits: Array, labels: Indices, weights: Array) -> tuple[float, Array]:
    """The factor, and the offset for each class, that make `logits` fit `labels` best."""
    # Newton's method by hand: importing scipy.optimize takes longer than all of a run's fits.
    logits = logits.astype(np.float64)
    classes = logits.shape[1]
    targets = np.eye(classes)[labels] * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / classes
    identity = np.eye(classes + 1)[0]
    fitted = identity.copy()
    for _ in range(NEWTON_STEPS):
        scores = fitted[0] * logits + fitted[1:]
        chances = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        errors, mass = weights[:, None] * (chances - targets), weights[:, None] * chances
        centred = logits - (chances * logits).sum(axis=1, keepdims=True)
        gradient = np.append((errors * logits).sum(), errors.sum(axis=0))
        hessian = np.zeros((classes + 1, classes + 1))
        hessian[0] = hessian[:, 0] = np.append((mass * centred**2).sum(), (mass * centred).sum(0))
        hessian[1:, 1:] = np.diag(mass.sum(axis=0)) - mass.T @ chances
        step = np.linalg.solve(
            hessian + PULL_TO_IDENTITY * np.eye(classes + 1),
            gradient + PULL_TO_IDENTITY * (fitted - identity),
        )
        # Short steps keep the factor positive, and Newton's method from overshooting.
        fitted -= step / max(1.0, 3 * abs(step[0]) / fitted[0], np.abs(step).max())
    return float(fitted[0]), fitted[1:]
