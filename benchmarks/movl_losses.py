"""Forms of MoVL's joint loss, compared on blood28's validation images. Its test images stay unread.

python -m benchmarks.movl_losses
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import data_folder
from toolkit import MovlSettings
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.fit import Fit
from toolkit.models.movl.learner import Examples, Learner
from toolkit.models.movl.losses import LOSSES, LossFunction, cross_entropy, joint, probability_of
from toolkit.models.movl.probe import blank_probe

IMAGES = 3072
SETTINGS = MovlSettings(preset="paper", epochs=1, batch_size=64, learning_rate=0.01)


def weighted(prompted: Tensor, plain: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """(1 + α (p⁻ − p⁺)) · cross-entropy, with a constant weight."""
    gap = probability_of(labels, plain) - probability_of(labels, prompted)
    return (1 + alpha * gap.detach()) * cross_entropy(prompted, plain, labels, alpha)


def weighted_through(prompted: Tensor, plain: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """The same, with a gradient through p⁺ in the weight."""
    gap = probability_of(labels, plain) - probability_of(labels, prompted)
    return (1 + alpha * gap) * cross_entropy(prompted, plain, labels, alpha)


FORMS: list[LossFunction] = [cross_entropy, weighted, weighted_through, joint]


def main() -> None:
    data = np.load(data_folder() / "blood28.npz")
    chosen = np.random.default_rng(0).permutation(len(data["train_labels"]))[:IMAGES]
    images, labels = (
        np.concatenate([data[f"train_{name}"][chosen], data[f"val_{name}"]])
        for name in ("images", "labels")
    )
    train, val = np.split(np.arange(len(images)), [IMAGES])
    with Backbone(load_encoder("resnet18"), torch.device("cpu"), "auto") as backbone:
        plain = torch.cat(list(backbone.features(images.__getitem__, train, None))).numpy()
        examples = Examples(images.__getitem__, labels[:, 0].astype(np.int64), plain)
        for form in FORMS:
            LOSSES["joint"] = form
            learner = Learner(backbone, blank_probe(backbone.dim, 8), SETTINGS)
            with TemporaryDirectory() as scratch:
                last = (
                    Fit(learner, examples, train, val, Path(scratch, "checkpoint")).run().curve[-1]
                )
            figures = f"accuracy {last['val_accuracy']:.4f}, loss {last['val_loss']:.4f}"
            print(f"{form.__name__}: validation {figures}", flush=True)


if __name__ == "__main__":
    main()
