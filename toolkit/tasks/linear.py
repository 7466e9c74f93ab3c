"""Penalised linear models under any task's loss: ridge, calibration and stacking in one."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize

from formats.tensors import Array
from toolkit.tasks.task import Task

#: A weak penalty on the offsets and on the rescaled scores' spread keeps separable data finite.
PRIOR = 0.1
#: Scores keep at least this spread, so that noise never flattens or reverses a ranking.
MIN_SPREAD = 0.02


@dataclass(frozen=True)
class Linear:
    """Outputs are `factor` × given scores + features · `weights` + `offsets`."""

    factor: float
    weights: Array
    offsets: Array

    def __call__(self, features: Array, scores: Array | float = 0.0) -> Array:
        return np.asarray(self.factor * scores + features @ self.weights + self.offsets)


def fit_linear(
    task: Task,
    targets: Array,
    features: Array | None = None,
    *,
    scores: Array | None = None,
    penalty: float = 1.0,
    start: Linear | None = None,
) -> Linear:
    """Minimise the summed loss, plus `penalty` / 2 times the squared weights."""
    size, width = len(targets), len(task.outputs)
    inputs = np.zeros((size, 0), np.float32) if features is None else features
    given = np.zeros((size, width)) if scores is None else scores
    centre = given.mean(axis=0)
    spread = float((given - centre).std()) or 1.0
    given = (given - centre) / spread
    penalties = np.r_[np.full(1 + width, PRIOR), np.full(inputs.shape[1] * width, penalty)]

    def unpack(vector: Array) -> Linear:
        weights = vector[1 + width :].reshape(-1, width).astype(inputs.dtype)
        return Linear(float(vector[0]), weights, vector[1 : 1 + width])

    def objective(vector: Array) -> tuple[float, Array]:
        loss, slopes = total_loss(task, unpack(vector)(inputs, given), targets)
        gradient = np.r_[
            (slopes * given).sum(),
            slopes.sum(axis=0),
            (inputs.T @ slopes.astype(inputs.dtype)).ravel(),
        ]
        return (loss + penalties @ vector**2 / 2) / size, (gradient + penalties * vector) / size

    initial = np.zeros(len(penalties))
    if start is not None:
        initial[1:] = np.r_[start.offsets, start.weights.ravel()]
    bounds = None if scores is None else [(MIN_SPREAD, None)] + [(None, None)] * (len(initial) - 1)
    options = {"ftol": 1e-7, "gtol": 1e-5, "maxiter": 200}
    found = minimize(
        objective, initial, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    fitted = unpack(found.x)
    factor = fitted.factor / spread
    return Linear(factor, fitted.weights, fitted.offsets - factor * centre)


def total_loss(task: Task, outputs: Array, targets: Array) -> tuple[float, Array]:
    """The loss summed over the samples, and its gradient in the outputs."""
    with torch.enable_grad():
        tensor = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)
        loss = task.loss(tensor, torch.from_numpy(task.loss_targets(outputs, targets))).sum()
        (slopes,) = torch.autograd.grad(loss, tensor)
    return loss.item(), slopes.numpy()
