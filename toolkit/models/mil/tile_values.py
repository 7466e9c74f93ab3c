"""What a slide model makes of single tiles, and the one colour scale of all its maps."""

from collections.abc import Sequence

import numpy as np
import torch

from formats.tensors import Array, Tensors
from toolkit.cohort.collection import SlideEntry
from toolkit.models.mil.batch import Batch
from toolkit.models.mil.slide_model import SlideModel
from toolkit.tasks.task import Task, known

TILES_AT_ONCE = 256
SCALE_SLIDES, SCALE_TILES = 96, 64
#: The quantiles between which tissue stays clear: of the other classes' tiles, or of all tiles.
CLEAR_OF_CLASSES, CLEAR_OF_NUMBERS = (0.05, 0.95), (0.25, 0.75)
FULL_COLOUR = 0.99
#: The way from clear to full colour is at least this share of the clear range.
LEAST_RAMP = 0.4
#: Of classes it is also at least this, so that a model that has learnt little stays pale.
LEAST_LOGITS = 1.0
#: For a model without a scale. Of two classes, 1.5 is a probability of 0.95.
FIXED_SCALE = (-10.0, -5.0, 1.5, 5.0)


def values_alone(model: SlideModel, vectors: Array, *, raw: bool = False) -> Array:
    """Vectors × outputs: the evidence of a slide that is made of each vector alone.

    Unlike its vote, that does not depend on the rest of a slide or on its size. `raw` features
    are normalised first, if the model's bags were.
    """
    device, clustering = next(model.parameters()).device, model.metadata.recipe.clustering
    found = []
    for start in range(0, len(vectors), TILES_AT_ONCE):
        tiles = torch.tensor(vectors[start : start + TILES_AT_ONCE], device=device).float()
        if raw and clustering and clustering.normalize:
            tiles = torch.nn.functional.normalize(tiles, dim=1)
        alone = torch.eye(len(tiles), dtype=torch.bool, device=device)
        found.append(model.votes(Batch(tiles, tiles.new_ones(len(tiles)), alone)))
    return model.targets.evidence(torch.cat(found).cpu().numpy())


def prototype_values(model: SlideModel, bag: Tensors) -> Array:
    """A network of fixed rows takes no single vector, but gives each row the same weight."""
    if model.head.fixed_rows:
        return np.asarray(model.contributions(bag) * len(bag["counts"]))
    return values_alone(model, bag["prototypes"])


def map_scale_of(model: SlideModel) -> Array:
    """Outputs × 4: the values of full blue, of the two ends of clear, and of full orange."""
    if model.map_scale is None:
        return np.tile(FIXED_SCALE, (model.shape.outputs, 1))
    return model.map_scale


def fit_map_scale(model: SlideModel, slides: Sequence[SlideEntry], targets: Array) -> Array:
    """From a sample of the training slides, each of which has a row of `targets`."""
    rng, truth = np.random.default_rng(0), targets.reshape(len(slides), -1)
    order = np.argsort(model.targets.stratify(truth), kind="stable")
    chosen = order[np.unique(np.linspace(0, len(order) - 1, SCALE_SLIDES).astype(int))]
    samples = (_sample(model, slides[at].tensors(), rng) for at in chosen.tolist())
    values = np.stack([model.targets.map_values(sample) for sample in samples])
    parts = zip(model.targets.tasks, model.targets.spans, model.targets.split(truth), strict=True)
    limits = [
        _limits(task, output, values[..., span][..., output], own[chosen])
        for task, span, own in parts
        for output in range(len(task.outputs))
    ]
    # Rounded, so that the last bits of a sum do not change the model.
    return np.array([[float(f"{limit:.3g}") for limit in row] for row in limits], np.float32)


def _sample(model: SlideModel, slide: Tensors, rng: np.random.Generator) -> Array:
    """The values of some of a slide's tiles.

    A bag has none, and they differ far more than its prototypes do. So they are simulated: each
    lies its prototype's spread away from it, in a direction in which the bag's prototypes differ.
    """
    if "features" in slide:
        tiles = slide["features"]
        return values_alone(model, tiles[rng.integers(len(tiles), size=SCALE_TILES)])
    prototypes, shares = slide["prototypes"], slide["counts"] / slide["counts"].sum()
    rows = rng.choice(len(shares), SCALE_TILES, p=shares)
    if model.head.fixed_rows:
        return np.asarray(prototype_values(model, slide)[rows])
    weights = rng.normal(size=(SCALE_TILES, len(shares))) * np.sqrt(shares)
    steps = weights @ (prototypes - shares @ prototypes)
    steps *= (slide["spread"][rows] / np.linalg.norm(steps, axis=1).clip(1e-12))[:, None]
    return values_alone(model, (prototypes[rows] + steps).astype(np.float32))


def _limits(task: Task, output: int, values: Array, targets: Array) -> list[float]:
    """`values` is slides × tiles. Zero is always clear, so a colour never has the wrong sign."""
    usual, own, clear, least = values, values, CLEAR_OF_NUMBERS, 1e-6
    if task.target.classes:
        inside = targets[:, 0] == output
        outside, clear, least = known(targets) & ~inside, CLEAR_OF_CLASSES, LEAST_LOGITS
        usual, own = (values[rows] if rows.any() else values for rows in (outside, inside))
    low, high = np.quantile(usual, clear).clip((-np.inf, 0), (0, np.inf))
    ramp = max(np.quantile(own, FULL_COLOUR) - high, LEAST_RAMP * (high - low), least)
    return [low - ramp, low, high, high + ramp]
