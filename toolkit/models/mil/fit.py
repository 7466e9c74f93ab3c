"""The training loop that every slide model shares. It is given training slides only."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from formats import tensors
from formats.errors import Refused
from formats.files import write_bytes
from formats.tensors import Array
from toolkit.batch.progress import SECONDS_BETWEEN_LINES
from toolkit.cohort.folds import Indices
from toolkit.models.mil.adversary import Adversary, reversal_strength
from toolkit.models.mil.augment import augmented, remix
from toolkit.models.mil.baselines import AttentionMIL
from toolkit.models.mil.batch import Batch, Slide
from toolkit.models.mil.calibration import fit_calibration
from toolkit.models.mil.classifier import Classifier, batches
from toolkit.models.mil.optimiser import Optimiser
from toolkit.models.runs import Card

log = logging.getLogger(__name__)

CURVE_COLUMNS = ("class_loss", "domain_loss", "seconds")
# A small cohort gets smaller batches, so that it still takes enough steps to learn.
MIN_STEPS_PER_EPOCH = 12
SECONDS_BETWEEN_CHECKPOINTS = 30.0
MAX_HELD_BYTES = 2 << 30


@dataclass(frozen=True)
class TrainingSet:
    """`load(i)` gives slide `i`. `sites` and `labels` are numbers from 0."""

    load: Callable[[int], Slide]
    labels: Indices
    sites: Indices


def fit(
    card: Card,
    data: TrainingSet,
    *,
    seed: Sequence[int],
    device: torch.device,
    checkpoint: Path | None = None,
) -> tuple[Classifier, Array]:
    """Train for a fixed number of epochs. Returns the model, and CURVE_COLUMNS for each epoch.

    A long training saves its state to `checkpoint`, and goes on from there if it was killed.
    """
    with _seeded([*seed, 0], device):
        trainer = Trainer(card, data, device)
    epochs = trainer.settings.epochs
    curve = trainer.restore(checkpoint) if checkpoint and checkpoint.exists() else []
    saved = reported = time.monotonic()
    for epoch in range(len(curve), epochs):
        start = time.perf_counter()
        with _seeded([*seed, epoch + 1], device):
            losses = trainer.run_epoch(epoch)
        curve.append([*losses, time.perf_counter() - start])
        if not math.isfinite(sum(losses)):
            raise ArithmeticError("Training diverged. Use a lower --learning-rate.")
        if time.monotonic() - reported >= SECONDS_BETWEEN_LINES:
            reported = time.monotonic()
            log.info(f"train: epoch {epoch + 1}/{epochs}, loss {losses[0]:.3f}")
        if checkpoint and time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
            trainer.save(checkpoint, curve)
            saved = time.monotonic()
    return trainer.finished(), np.array(curve)


@contextmanager
def _seeded(seed: Sequence[int], device: torch.device) -> Iterator[None]:
    """Each epoch has its own stream, so a resumed run draws what an unbroken one would."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


class Trainer:
    """A model in training, with its optimiser and, if it has one, its adversary."""

    def __init__(self, card: Card, data: TrainingSet, device: torch.device) -> None:
        self.classifier = Classifier(card)
        self.settings = settings = self.classifier.settings
        self._load, size, dim = data.load, len(data.labels), card.recipe.dim or 0
        labels = torch.tensor(data.labels)
        sites = torch.tensor(data.sites).unique(return_inverse=True)[1]
        if settings.standardise:
            slides = map(data.load, range(size))
            self.classifier.scaler.fit(slides, labels, sites, settings.site_damping)

        domains = sites if settings.domain == "site" else torch.arange(size)
        self.adversary = None
        if settings.domain != "none":
            narrow = settings.network in ("mixer", "abmil")
            width = settings.width if narrow else dim
            self.adversary = Adversary(width, len(domains.unique()), len(card.classes), settings)
        self._trained = nn.ModuleList(filter(None, [self.classifier, self.adversary])).to(device)

        weights = labels.bincount()[labels].float() ** -settings.class_balance
        self._weights = (weights / weights.mean()).to(device)
        self._labels, self._domains = labels.to(device), domains.to(device)
        self._steps = max(math.ceil(size / settings.batch_size), min(size, MIN_STEPS_PER_EPOCH))
        steps = self._steps * settings.epochs
        self._optimiser = Optimiser(self._trained.parameters(), settings, steps=steps, dim=dim)
        self._held: dict[int, Slide] = {}
        self._held_bytes = 0
        for index in range(size):
            if self._held_bytes > MAX_HELD_BYTES:
                break
            self._held[index] = self._slide(index)
            self._held_bytes += self._held[index].vectors.nbytes

    def run_epoch(self, epoch: int) -> list[float]:
        """One pass over the slides. Returns the mean class and domain losses."""
        self._trained.train()
        strength = reversal_strength(epoch, self.settings.epochs, self.settings.alpha)
        totals = self._weights.new_zeros(2)
        for step, chosen in enumerate(torch.randperm(len(self._labels)).tensor_split(self._steps)):
            remaining = chosen.to(totals.device)
            for batch in batches(map(self._drawn, chosen.tolist())):
                here, remaining = remaining[: len(batch.member)], remaining[len(batch.member) :]
                losses = self._losses(batch, here, strength)
                (losses.sum() / len(chosen)).backward()
                totals += losses.detach()
            self._optimiser.step(epoch * self._steps + step)
        return (totals / len(self._labels)).tolist()

    @torch.no_grad()
    def finished(self) -> Classifier:
        """The model for prediction, calibrated on its training slides as they are."""
        network = self.classifier.eval().network
        if self.settings.calibrate:
            slides = map(self._slide, range(len(self._labels)))
            logits = torch.cat([network(batch).logits for batch in batches(slides)])
            factor, offsets = fit_calibration(
                logits.cpu().numpy(), self._labels.cpu().numpy(), self._weights.cpu().numpy()
            )
            network.get_parameter("head.weight").mul_(factor)
            network.get_parameter("head.bias").mul_(factor).add_(logits.new_tensor(offsets))
        return self.classifier

    def _slide(self, index: int) -> Slide:
        if index in self._held:
            return self._held[index]
        slide = self._load(index)
        linear = self.settings.network == "linear"
        return self.classifier.scaled(slide.averaged() if linear else slide)

    def _drawn(self, index: int) -> Slide:
        if not self.settings.remix:
            return self._slide(index)
        peers = (self._labels == self._labels[index]).nonzero()[:, 0]
        partner = int(peers[int(torch.randint(len(peers), ()))])
        return remix(self._slide(index), self._slide(partner), self.settings.remix)

    def _losses(self, batch: Batch, slides: Tensor, strength: float) -> Tensor:
        settings, network, labels = self.settings, self.classifier.network, self._labels[slides]
        if settings.augment is not False:
            batch = augmented(batch, settings)
        output = network(batch)
        losses = functional.cross_entropy(output.logits, labels, reduction="none")
        if settings.instance_loss and isinstance(network, AttentionMIL):
            instance = network.instance_loss(batch, output, labels)
            losses = losses.lerp(instance, settings.instance_loss)
        domain_loss = losses.new_zeros(())
        if self.adversary is not None:
            domain_loss = self.adversary(output.pooled, labels, self._domains[slides], strength)
        return torch.stack([losses @ self._weights[slides], domain_loss.sum()])

    def _state(self) -> list[Tensor]:
        return [*self._trained.state_dict().values(), *self._optimiser.state()]

    def save(self, path: Path, curve: list[list[float]]) -> None:
        state = {str(number): value.cpu().numpy() for number, value in enumerate(self._state())}
        write_bytes(path, tensors.encode(state | {"curve": np.array(curve)}, "checkpoint"))

    def restore(self, path: Path) -> list[list[float]]:
        """Take up a checkpoint's state, and return its curve so far."""
        try:
            saved = tensors.read(path, "checkpoint")
        except Refused:
            log.warning(f"{path} is damaged, so this model starts again.")
            return []
        for number, value in enumerate(self._state()):
            value.copy_(torch.tensor(saved[str(number)]).reshape(value.shape))
        log.info(f"train: going on after epoch {len(saved['curve'])}")
        return list(saved["curve"].tolist())
