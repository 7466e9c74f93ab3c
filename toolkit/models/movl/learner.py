"""What MoVL learns, and the gradient that one batch gives it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from formats.tensors import Array
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.data.pixels import Read
from toolkit.models.movl.losses import LOSSES, probability_of
from toolkit.models.movl.probe import Probe
from toolkit.models.movl.prompt import build_prompt
from toolkit.models.movl.settings import MovlSettings, Phase

# An image whose own class lacks less than this of certainty has a small gradient. It is passed
# backwards through the backbone only by lot, and then counts for those that were not. The mean
# stays right, and the noise is less than 16-bit rounding's. `--precision fp32` passes every image.
DOUBT = 0.15
FP16_LOSS_SCALE = 256.0
FEATURE_ROWS = 4096


@dataclass(frozen=True)
class Examples:
    """Labelled images by row. `plain` holds their features without a prompt, where needed."""

    read: Read
    labels: Array
    plain: Array | None = None

    def plain_features(self, rows: Array) -> Tensor:
        assert self.plain is not None
        return torch.from_numpy(self.plain[rows])

    def plain_chunks(self, rows: Array) -> Iterator[tuple[Tensor, Tensor]]:
        """Features and labels, few enough at a time to fit in memory."""
        for start in range(0, len(rows), FEATURE_ROWS):
            chunk = rows[start : start + FEATURE_ROWS]
            yield self.plain_features(chunk), torch.from_numpy(self.labels[chunk])


class Learner(nn.Module):
    """A probe, with a prompt or a tuned backbone. Its state is all that a run learns."""

    def __init__(self, runner: Backbone, probe: Probe, settings: MovlSettings) -> None:
        super().__init__()
        self.runner, self.settings, self.probe = runner, settings, probe
        self.prompt = build_prompt(settings, runner.encoder.size)
        self.backbone = runner.module if settings.strategy == "full" else None
        self.to(runner.device)

    def trained(self, phase: Phase) -> dict[str, nn.Parameter]:
        parts = {"lp": ("probe",), "vp": ("prompt",)}.get(phase, ("probe", "prompt", "backbone"))
        return {name: p for name, p in self.named_parameters() if name.startswith(parts)}

    def backward(self, phase: Phase, data: Examples, batch: Array, random: Generator) -> float:
        """Set the gradients of a batch's mean loss, and return that loss."""
        parameters, device = list(self.trained(phase).values()), self.runner.device
        scale = FP16_LOSS_SCALE if self.runner.precision == "fp16" else 1.0
        spot = random.random(), random.random()
        lots = dict(zip(batch, random.random(len(batch)), strict=True))
        self.train()

        def gradients(features: Tensor, rows: Array) -> list[Tensor]:
            labels = torch.from_numpy(data.labels[rows]).to(device)
            if phase in ("vp", "mix"):
                plain = None if self.settings.loss == "ce" else data.plain_features(rows)
                own_lots = torch.tensor([lots[row] for row in rows])
                loss = self._prompted_loss(features, labels, plain, own_lots).sum()
            else:
                loss = functional.cross_entropy(self.probe(features), labels, reduction="sum")
            found = torch.autograd.grad(loss * scale, parameters, materialize_grads=True)
            return [loss.detach() * scale, *found]

        def through_backbone(images: Tensor, rows: Array) -> list[Tensor]:
            pattern = self.prompt.pattern(spot) if self.prompt else None
            return gradients(self.runner(images, pattern), rows)

        if phase == "lp":
            totals = gradients(data.plain_features(batch).to(device), batch)
        else:
            # Pieces are added in order, so the result does not depend on which core was first.
            pieces = self.runner.pieces(batch)
            results = self.runner.map(through_backbone, data.read, pieces, self.prompt)
            totals = next(results)
            for more in results:
                totals = [total + part for total, part in zip(totals, more, strict=True)]
        loss, *means = (total / (scale * len(batch)) for total in totals)
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean
        return float(loss)

    def _prompted_loss(
        self, features: Tensor, labels: Tensor, plain: Tensor | None, lots: Tensor
    ) -> Tensor:
        with torch.no_grad():
            logits = self.probe(features)
            reference = logits if plain is None else self.probe(plain.to(features.device))
        if self.runner.skips_images:
            chance = ((1 - probability_of(labels, logits)) / DOUBT).clamp(max=1)
            weight = torch.where(lots < chance, 1 / chance, 0)[:, None]
            features = features.detach() + weight * (features - features.detach())
        loss = LOSSES[self.settings.loss]
        return loss(self.probe(features), reference, labels, self.settings.alpha)

    @torch.no_grad()
    def probabilities(self, phase: Phase, data: Examples, rows: Array) -> Array:
        self.eval()
        features = (
            (chunk.to(self.runner.device) for chunk, _ in data.plain_chunks(rows))
            if phase == "lp"
            else self.runner.features(data.read, rows, self.prompt)
        )
        return np.concatenate([self.probe.probabilities(part) for part in features])
