"""A whole slide model from its training samples, by an inner cross-validation.

Each member leaves out a part of the patients. So every training sample has outputs from a member
that never saw it, and those set the calibration, the thresholds and the weights of covariates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from formats.model import ModelMetadata
from formats.tensors import Array
from toolkit.cohort.folds import Indices, assign_folds
from toolkit.models.mil.batch import batches
from toolkit.models.mil.fit import TrainingSet, fit_member
from toolkit.models.mil.member import Member
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.slide_model import SlideModel
from toolkit.tasks.covariates import design_matrix, standardised
from toolkit.tasks.familiarity import Familiarity
from toolkit.tasks.linear import Linear, fit_linear, total_loss
from toolkit.tasks.targets import Targets
from toolkit.tasks.task import Task

#: Ridge's penalties, as multiples of the features' width, in the order in which they are tried.
PENALTIES = 4.0 ** np.arange(3, -5, -1)
COVARIATE_PENALTY = 2.0


@dataclass(frozen=True)
class Part:
    """A member, and which samples it learnt from and which it scores."""

    member: Member
    learnt: Array
    scored: Array


def fit(
    metadata: ModelMetadata,
    data: TrainingSet,
    *,
    seed: Sequence[int],
    device: torch.device,
    checkpoint: Path | None = None,
) -> tuple[SlideModel, Array]:
    """Returns the model, and for each epoch its members' mean losses and summed seconds.

    Long trainings save their state to files whose names begin like `checkpoint`.
    """
    settings, size = msgspec.convert(metadata.settings, Settings), len(data.targets)
    truth = data.targets.reshape(size, -1).astype(np.float64)
    patients = np.arange(size) if data.patients is None else data.patients
    tasks = [task.scaled_to(own) for task, _, _, own in Targets.of(metadata).each(truth)]
    targets = Targets(tasks)
    metadata = replace(metadata, targets=targets.specs)
    if data.covariates is not None:
        metadata = replace(metadata, covariates=standardised(metadata.covariates, data.covariates))

    fold_of = assign_folds(targets.stratify(truth), patients, settings.members, [*seed, 0])
    parts, curves = [], []
    for number in range(settings.members):
        scored = fold_of == number
        learnt = ~scored if settings.members > 1 else scored
        member, curve = fit_member(
            metadata,
            data[np.flatnonzero(learnt)],
            seed=[*seed, number] if number else seed,
            device=device,
            checkpoint=checkpoint and checkpoint_of(checkpoint, number, settings.members),
        )
        parts.append(Part(member, learnt, scored))
        curves.append(curve)

    outputs = np.zeros((size, len(targets.outputs)))
    means = torch.empty(size, metadata.recipe.dim or 0)
    for at in range(size):
        means[at] = data.load(at).mean()
    model = SlideModel(metadata, [part.member for part in parts]).to(device)
    for part in parts:
        if tasks[0].couples_samples:  # each member has drifted to a level of its own
            everyone = _outputs(model, part.member, data, np.arange(size))
            level = tasks[0].level_of(everyone)
            part.member.rescale(slice(None), 1.0, np.array(-level))
            outputs[part.scored] = everyone[part.scored] - level
        else:
            outputs[part.scored] = _outputs(model, part.member, data, np.flatnonzero(part.scored))
    # Threads only get in each other's way on problems of this size.
    with threadpool_limits(1, "blas"):
        for at, (task, span, rows, own) in enumerate(targets.each(truth)):
            known = [Part(part.member, part.learnt[rows], part.scored[rows]) for part in parts]
            held_out = _calibrate(
                task, span, known, outputs[rows, span], own, means[rows], settings
            )
            if metadata.covariates and data.covariates is not None:
                held_out = _add_covariates(model, task, span, held_out, own, data.covariates[rows])
            tasks[at] = task.fitted(held_out, own)
        model.familiarity = Familiarity.fit(means.numpy(), patients, data.sites)
    model.targets = Targets(tasks, bool(metadata.covariates))
    return model, np.mean(curves, axis=0) * [1, 1, len(curves)]


def checkpoint_of(stem: Path, member: int, members: int) -> Path:
    number = f".{member}" if members > 1 else ""
    return stem.with_name(f"{stem.name}{number}.checkpoint.safetensors")


def _outputs(model: SlideModel, member: Member, data: TrainingSet, rows: Indices) -> Array:
    with torch.no_grad():
        samples = map(model.prepared, map(data.load, rows.tolist()))
        found = [batch.member.float() @ member(batch) for batch in batches(samples)]
    return torch.cat(found).cpu().numpy()


def _calibrate(
    task: Task,
    span: slice,
    parts: Sequence[Part],
    outputs: Array,
    targets: Array,
    means: torch.Tensor,
    settings: Settings,
) -> Array:
    """Blend in ridge regression, and rescale the members. Returns the new held-out outputs.

    Each side is calibrated before the blend, so that one that has learnt little counts for little.
    """

    def calibration(scores: Array) -> Linear:
        if not settings.calibrate:
            return Linear(1.0, np.empty(0), np.zeros(scores.shape[1]))
        return fit_linear(task, targets, scores=scores)

    network_factor, ridge_factor, blend = 1.0, 0.0, outputs
    if settings.ridge:
        ridges, linear = _fit_ridge(task, parts, means, targets)
        network_factor = (1 - settings.ridge) * calibration(outputs).factor
        ridge_factor = settings.ridge * calibration(linear).factor
        blend = network_factor * outputs + ridge_factor * linear
    final = calibration(blend)
    offsets = final.offsets - task.level_of(final.factor * blend + final.offsets)
    for at, part in enumerate(parts):
        part.member.rescale(span, final.factor * network_factor, offsets)
        if settings.ridge:
            factor = final.factor * ridge_factor
            part.member.set_ridge(span, factor * ridges[at].weights, factor * ridges[at].offsets)
    return np.asarray(final.factor * blend + offsets)


def _fit_ridge(
    task: Task, parts: Sequence[Part], means: torch.Tensor, targets: Array
) -> tuple[list[Linear], Array]:
    """Each member's fit under the penalty with the least held-out loss, and its outputs."""

    def scaled(part: Part, rows: Array) -> Array:
        scaler = part.member.scaler
        return np.asarray(scaler(means[rows].to(scaler.centre.device)).cpu())

    fits: Sequence[Linear | None] = [None] * len(parts)
    best: tuple[float, list[Linear], Array] | None = None
    for penalty in PENALTIES * means.shape[1]:
        outputs, found = np.zeros((len(targets), len(task.outputs))), []
        for part, start in zip(parts, fits, strict=True):
            rows = part.learnt if part.learnt.any() else part.scored
            found.append(
                fit_linear(task, targets[rows], scaled(part, rows), penalty=penalty, start=start)
            )
            outputs[part.scored] = found[-1](scaled(part, part.scored))
        loss, fits = total_loss(task, outputs, targets)[0], found
        if best and loss > best[0]:
            break
        best = loss, found, outputs
    assert best is not None
    return best[1:]


@torch.no_grad()
def _add_covariates(
    model: SlideModel, task: Task, span: slice, outputs: Array, targets: Array, covariates: Array
) -> Array:
    """Fit the covariates beside the slides' held-out outputs, and alone. Returns the former."""
    design = design_matrix(model.metadata.covariates, covariates)
    for layer, scores in ((model.without_slides, None), (model.with_slides, outputs)):
        fitted = fit_linear(task, targets, design, scores=scores, penalty=COVARIATE_PENALTY)
        both = fitted(design, 0.0 if scores is None else scores)
        layer.weight[span] = layer.weight.new_tensor(fitted.weights.T)
        layer.bias[span] = layer.bias.new_tensor(fitted.offsets - task.level_of(both))
    model.slide_factors[span] = fitted.factor
    return both - task.level_of(both)
