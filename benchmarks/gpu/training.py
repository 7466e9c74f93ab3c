"""A few steps of each slide model and MoVL strategy on a device, beside the same on the CPU."""

import copy
import functools
import io
import itertools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import torch
from PIL import Image

from formats.model import ModelMetadata, Target
from formats.recipe import Clustering, Imported, Recipe
from toolkit.batch.devices import torch_flags, torch_threads
from toolkit.embedding import parity
from toolkit.models.mil import ensemble
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.fit import Trainer, TrainingSet
from toolkit.models.mil.heads import HEADS
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.fit import Fit
from toolkit.models.movl.learner import Examples, Learner
from toolkit.models.movl.probe import Probe
from toolkit.models.movl.settings import MovlSettings, Strategy

CPU = torch.device("cpu")
SLIDES, DIM, IMAGES = 12, 32, 16
TARGETS = {
    "classification": np.arange(SLIDES)[:, None] % 3,
    "regression": np.sin(np.arange(SLIDES))[:, None],
    "survival": np.stack([1.0 + np.arange(SLIDES), np.arange(SLIDES) % 4 > 0], axis=1),
}
# The largest relative error of the loss, and the least cosine between the changes of the weights.
# Adam's first steps follow each gradient's sign, so rounding shows in them far more than in the
# gradient. Scrambled gradients give a cosine near 0.
FP32_LIMITS, ROUNDED_LIMITS = (0.01, 0.9), (0.1, 0.4)
MAX_PREDICTION_ERROR = 1e-3


@dataclass(frozen=True)
class Trained:
    loss: float
    change: torch.Tensor

    def beside(self, expected, limits):
        """A description, and whether the two agree."""
        error = abs(self.loss / expected.loss - 1)
        cosine = float(torch.cosine_similarity(self.change, expected.change, dim=0))
        holds = error <= limits[0] and cosine >= limits[1]
        return f"loss off by {error:.1e}, cosine of the weights' change {cosine:.3f}", holds


def flat(module):
    return torch.cat([weight.detach().cpu().double().flatten() for weight in module.parameters()])


def steps(device):
    """A name and a check for each model. A check returns a description, and whether it holds."""
    on_gpu = device.type == "cuda"
    tasks = itertools.cycle(TARGETS)
    for network in HEADS:
        for task in TARGETS if on_gpu else [next(tasks)]:
            yield f"{network}, {task}", functools.partial(check_head, network, task, device)
    resnet, vit = parity.CPU_LOAD.small_encoders
    cases = [(resnet, strategy) for strategy in get_args(Strategy)]
    for backbone, strategy in cases + [(vit, "mix"), (vit, "full")] * on_gpu:
        check = functools.partial(check_movl, backbone, strategy, device)
        yield f"MoVL {strategy}, {backbone}", check


def check_head(network, task, device):
    head, generator = HEADS[network], torch.Generator().manual_seed(0)
    bags = [
        Instances(torch.randn(rows, DIM, generator=generator), 1.0 + torch.arange(rows))
        for rows in 2 + np.arange(SLIDES) % 4
    ]
    data = TrainingSet(bags.__getitem__, TARGETS[task], np.arange(SLIDES) % 2)
    classes = ("a", "b", "c") if task == "classification" else ()

    def metadata(**changes):
        small = {"epochs": 1, "blocks": min(head.settings.blocks, 2), "domain_widths": (64, 32)}
        small["members"] = min(head.settings.members, 2)
        return ModelMetadata(
            model=head.model,
            task=task,
            classes=classes,
            targets=(Target(task=task, classes=classes),),
            recipe=Recipe(
                imported=Imported(encoder="noise", dim=DIM, origin="check"),
                clustering=Clustering(k=5),
            ),
            settings=msgspec.to_builtins(head.settings) | small | changes,
        )

    def without_noise(where):  # a GPU draws other random numbers than the CPU
        torch.manual_seed(0)
        trainer = Trainer(metadata(dropout=0.0, augment=False), data, where)
        before, loss = flat(trainer.member), trainer.run_epoch(0)[0]
        return Trained(loss, flat(trainer.member) - before)

    with torch_flags(), torch_threads(1):
        text, holds = without_noise(device).beside(without_noise(CPU), FP32_LIMITS)
        model, _ = ensemble.fit(metadata(), data, seed=[0], device=device)
        error = np.abs(model.predict(bags) - model.cpu().predict(bags)).max()
    text += f", predictions off by {error:.1e}"
    return text, holds and bool(error <= MAX_PREDICTION_ERROR)


@functools.cache
def movl_inputs(backbone):
    encoder = parity.seeded_encoder(backbone)
    if backbone.startswith("resnet"):
        encoder = replace(encoder, size=(64, 64))
    tiles = parity.distinct_tiles(IMAGES)
    pixels = [np.array(Image.open(io.BytesIO(tile))) for tile in tiles]
    with torch.no_grad():
        features = encoder.module(parity.plain_input(encoder, tiles))
    weight = torch.randn(3, features.shape[1], generator=torch.Generator().manual_seed(0))
    probe = Probe(weight / features.norm(dim=1).mean(), torch.zeros(3))
    return encoder, Examples(pixels.__getitem__, np.arange(IMAGES) % 3, features.numpy()), probe


def check_movl(backbone, strategy, device):
    encoder, data, probe = movl_inputs(backbone)
    settings = MovlSettings(
        strategy=strategy,
        epochs=strategy.count("-") + 1,  # one step in each phase
        batch_size=IMAGES,
        learning_rate=1e-3,
        prompt_size=4,
    )

    def trained(where, precision):
        with (
            Backbone(encoder, where, precision, tuned=strategy == "full") as runner,
            tempfile.TemporaryDirectory() as folder,
        ):
            learner, rows = Learner(runner, copy.deepcopy(probe), settings), np.arange(IMAGES)
            before = flat(learner)
            history = Fit(learner, data, rows, rows[:2], Path(folder, "checkpoint")).run()
        return Trained(history.curve[-1]["loss"], flat(learner) - before), runner.precision

    expected, _ = trained(CPU, "fp32")
    results = []
    for asked in ("fp32", "auto") if device.type == "cuda" else ("auto",):
        found, precision = trained(device, asked)
        text, holds = found.beside(expected, FP32_LIMITS if precision == "fp32" else ROUNDED_LIMITS)
        results.append((f"{precision}: {text}", holds))
    return "; ".join(text for text, _ in results), all(holds for _, holds in results)
