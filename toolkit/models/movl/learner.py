"""MoVL's trainable parameters, and their gradients for one batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from formats.tensors import Array
from toolkit.models.movl.augment import augmented
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.data.reading import Read
from toolkit.models.movl.losses import LOSSES, probability_of
from toolkit.models.movl.offsets import count_offsets
from toolkit.models.movl.probe import Probe
from toolkit.models.movl.prompt import build_prompt
from toolkit.models.movl.settings import MovlSettings, Phase

# Importance-sampled backpropagation. An image with 1 − p(true class) below this threshold has a
# small gradient, so it is backpropagated with probability (1 − p) / threshold, and weighted by the
# inverse. That is unbiased, and adds less noise than 16-bit rounding. fp32 never samples.
SAMPLING_THRESHOLD = 0.15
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
        settings = settings.filled()
        self.runner, self.settings, self.probe = runner, settings, probe
        self.prompt = build_prompt(settings, runner.encoder.size)
        is_deep = self.prompt and settings.prompt == "deep"
        count = count_offsets(runner.encoder.module) if is_deep else 0
        self.offsets = nn.Parameter(torch.zeros(count)) if count else None
        self.backbone = runner.module if settings.strategy == "full" else None
        self.to(runner.device)

    def trained(self, phase: Phase) -> dict[str, nn.Parameter]:
        prompt = ("prompt", "offsets")
        parts = {"lp": ("probe",), "vp": prompt}.get(phase, ("probe", *prompt, "backbone"))
        return {name: p for name, p in self.named_parameters() if name.startswith(parts)}

    def backward(self, phase: Phase, data: Examples, batch: Array, random: Generator) -> float:
        """Set the gradients of a batch's mean loss, and return that loss."""
        parameters, device = list(self.trained(phase).values()), self.runner.device
        scale = FP16_LOSS_SCALE if self.runner.precision == "fp16" else 1.0
        position = random.random(), random.random()
        draws = dict(zip(batch, random.random(len(batch)), strict=True))
        self.train()

        def gradients(features: Tensor, rows: Array) -> list[Tensor]:
            labels = torch.from_numpy(data.labels[rows]).to(device)
            if phase in ("vp", "mix"):
                plain = None if self.settings.loss == "ce" else data.plain_features(rows)
                row_draws = torch.tensor([draws[row] for row in rows])
                loss = self._prompted_loss(features, labels, plain, row_draws).sum()
            else:
                loss = functional.cross_entropy(self.probe(features), labels, reduction="sum")
            found = torch.autograd.grad(loss * scale, parameters, materialize_grads=True)
            return [loss.detach() * scale, *found]

        def through_backbone(images: Tensor, rows: Array) -> list[Tensor]:
            pattern = self.prompt.pattern(position) if self.prompt else None
            return gradients(self.runner(images, pattern), rows)

        if phase == "lp":
            totals = gradients(data.plain_features(batch).to(device), batch)
        else:
            # Gradients are summed in order, so the result does not depend on thread timing.
            micro_batches = self.runner.micro_batches(batch)
            read = augmented(data.read, batch, random) if self.settings.augment else data.read
            self._apply_offsets()
            results = self.runner.map(through_backbone, read, micro_batches, self.prompt)
            totals = next(results)
            for more in results:
                totals = [total + part for total, part in zip(totals, more, strict=True)]
        loss, *means = (total / (scale * len(batch)) for total in totals)
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean
        return float(loss)

    def _prompted_loss(
        self, features: Tensor, labels: Tensor, plain: Tensor | None, draws: Tensor
    ) -> Tensor:
        with torch.no_grad():
            logits = self.probe(features)
            reference = logits if plain is None else self.probe(plain.to(features.device))
        if self.runner.can_skip_backward:
            probability = ((1 - probability_of(labels, logits)) / SAMPLING_THRESHOLD).clamp(max=1)
            weight = torch.where(draws < probability, 1 / probability, 0)[:, None]
            features = features.detach() + weight * (features - features.detach())
        loss = LOSSES[self.settings.loss]
        return loss(self.probe(features), reference, labels, self.settings.alpha)

    def _apply_offsets(self) -> None:
        if self.offsets is not None:
            self.runner.shift_biases(self.offsets)

    @torch.no_grad()
    def features(self, phase: Phase, data: Examples, rows: Array) -> Iterator[Tensor]:
        """What the probe sees of `rows`, a part at a time."""
        self.eval()
        if phase == "lp":
            return (chunk.to(self.runner.device) for chunk, _ in data.plain_chunks(rows))
        self._apply_offsets()
        return self.runner.features(data.read, rows, self.prompt)

    def probabilities(self, phase: Phase, data: Examples, rows: Array) -> Array:
        features = self.features(phase, data, rows)
        return np.concatenate([self.probe.probabilities(part) for part in features])
