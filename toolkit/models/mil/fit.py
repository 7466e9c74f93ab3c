"""The training loop of every slide model's networks. It is given training slides only."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from formats import tensors
from formats.errors import Refused
from formats.files import write_bytes
from formats.model import ModelMetadata
from formats.tensors import Array
from toolkit.batch.memory import cache_budget
from toolkit.batch.progress import SECONDS_BETWEEN_LINES
from toolkit.cohort.folds import Indices
from toolkit.models.mil.adversary import Adversary, reversal_strength
from toolkit.models.mil.augment import augmented, remix
from toolkit.models.mil.baselines import AttentionMIL
from toolkit.models.mil.batch import Batch, Instances, batches
from toolkit.models.mil.heads import head_of
from toolkit.models.mil.member import Member
from toolkit.models.mil.optimiser import Optimiser
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.slide_model import shape_of
from toolkit.tasks.targets import Targets

log = logging.getLogger(__name__)

CURVE_COLUMNS = ("class_loss", "domain_loss", "seconds")
# A small cohort gets smaller batches, so that it still takes enough steps to learn.
MIN_STEPS_PER_EPOCH = 12
SECONDS_BETWEEN_CHECKPOINTS = 30.0
MAX_SCALED_BAGS = 512 << 20  # bytes


@dataclass(frozen=True)
class TrainingSet:
    """`load(i)` gives sample `i`, and `targets` has its row. `sites` and `patients` are numbers."""

    load: Callable[[int], Instances]
    targets: Array
    sites: Indices
    patients: Indices | None = None
    covariates: Array | None = None

    def __getitem__(self, rows: Indices) -> "TrainingSet":
        numbers = rows.tolist()
        return TrainingSet(lambda at: self.load(numbers[at]), self.targets[rows], self.sites[rows])


def fit_member(
    metadata: ModelMetadata,
    data: TrainingSet,
    *,
    seed: Sequence[int],
    device: torch.device,
    checkpoint: Path | None = None,
) -> tuple[Member, Array]:
    """Train for a fixed number of epochs. Returns the member, and CURVE_COLUMNS for each epoch.

    A long training saves its state to `checkpoint`, and goes on from there if it was killed.
    """
    with _seeded([*seed, 0], device):
        trainer = Trainer(metadata, data, device)
    epochs = trainer.settings.epochs
    curve = trainer.restore(checkpoint) if checkpoint and checkpoint.exists() else []
    saved = reported = time.monotonic()
    for epoch in range(len(curve), epochs):
        start = time.perf_counter()
        with _seeded([*seed, epoch + 1], device):
            losses = trainer.run_epoch(epoch)
        curve.append([*losses, time.perf_counter() - start])
        if not math.isfinite(sum(losses)):
            raise Refused("Training diverged. Use a lower --learning-rate.")
        if time.monotonic() - reported >= SECONDS_BETWEEN_LINES:
            reported = time.monotonic()
            log.info(f"train: epoch {epoch + 1}/{epochs}, loss {losses[0]:.3f}")
        if checkpoint and time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
            trainer.save(checkpoint, curve)
            saved = time.monotonic()
    if checkpoint and checkpoint.exists():
        trainer.save(checkpoint, curve)
    return trainer.member.eval(), np.array(curve)


@contextmanager
def _seeded(seed: Sequence[int], device: torch.device) -> Iterator[None]:
    """Each epoch has its own stream, so a resumed run draws what an unbroken one would."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


class Trainer:
    """A model in training, with its optimiser and, if it has one, its adversary."""

    def __init__(self, metadata: ModelMetadata, data: TrainingSet, device: torch.device) -> None:
        self.settings = settings = msgspec.convert(metadata.settings, Settings)
        self._shape, self._tasks = shape_of(metadata), Targets.of(metadata)
        self.member = Member(self._shape, settings)
        self._load, size, dim = data.load, len(data.targets), self._shape.dim
        self._truth = data.targets.reshape(size, -1).astype(np.float64)
        strata = torch.tensor(self._tasks.stratify(self._truth))
        sites = torch.tensor(data.sites).unique(return_inverse=True)[1]
        if settings.standardise:
            slides = map(data.load, range(size))
            self.member.scaler.fit(slides, strata, sites, settings.site_damping)

        domains = sites if settings.domain == "site" else torch.arange(size)
        self.adversary = None
        if settings.domain != "none":
            width = self.member.network.get_parameter("head.weight").shape[1]
            self.adversary = Adversary(
                width, len(domains.unique()), int(strata.max()) + 1, settings
            )
        self.member.to(device)
        self._trained = nn.ModuleList(filter(None, [self.member.network, self.adversary])).to(
            device
        )

        weights = strata.bincount()[strata].float() ** -settings.class_balance
        self._weights = (weights / weights.mean()).to(device)
        # Each sample's latest outputs stand in for it in the losses of other batches.
        self._latest = torch.zeros(size, self._shape.outputs, device=device)
        self._strata, self._domains = strata.to(device), domains.to(device)
        self._steps = max(math.ceil(size / settings.batch_size), min(size, MIN_STEPS_PER_EPOCH))
        steps = self._steps * settings.epochs
        self._optimiser = Optimiser(self._trained.parameters(), settings, steps=steps, dim=dim)
        self._held: dict[int, Instances] = {}
        room = cache_budget() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0] // 2
        if device.type == "cpu" and metadata.recipe.clustering:  # the bags are in memory already
            room = min(room, MAX_SCALED_BAGS)
        for index in range(size):
            slide = self._slide(index)
            if (room := room - slide.vectors.nbytes) < 0:
                break
            self._held[index] = slide

    def run_epoch(self, epoch: int) -> list[float]:
        """One pass over the slides. Returns the mean class and domain losses."""
        self._trained.train()
        strength = reversal_strength(epoch, self.settings.epochs, self.settings.alpha)
        totals = self._weights.new_zeros(2)
        self._update_targets()
        for step, chosen in enumerate(torch.randperm(len(self._targets)).tensor_split(self._steps)):
            remaining = chosen.to(totals.device)
            for batch in batches(map(self._drawn, chosen.tolist())):
                here, remaining = remaining[: len(batch.member)], remaining[len(batch.member) :]
                losses = self._losses(batch, here, strength)
                (losses.sum() / len(chosen)).backward()
                totals += losses.detach()
            self._optimiser.step(epoch * self._steps + step)
            if self._tasks.tasks[0].couples_samples and not step % (
                self._steps // MIN_STEPS_PER_EPOCH or 1
            ):
                self._update_targets()
        return (totals / len(self._targets)).tolist()

    def _update_targets(self) -> None:
        targets = self._tasks.loss_targets(self._latest.cpu().numpy(), self._truth)
        self._targets = torch.from_numpy(targets).to(self._latest.device)

    def _slide(self, index: int) -> Instances:
        if index in self._held:
            return self._held[index]
        slide, head = self._load(index), head_of(self.settings)
        if head.fixed_rows:
            slide = slide.reduced(self._shape.k or 1)
        return self.member.scaled(slide.averaged() if head.mean_only else slide)

    def _drawn(self, index: int) -> Instances:
        if not self.settings.remix:
            return self._slide(index)
        peers = (self._strata == self._strata[index]).nonzero()[:, 0]
        partner = int(peers[int(torch.randint(len(peers), ()))])
        return remix(self._slide(index), self._slide(partner), self.settings.remix)

    def _losses(self, batch: Batch, slides: Tensor, strength: float) -> Tensor:
        settings, network, strata = self.settings, self.member.network, self._strata[slides]
        if settings.augment is not False:
            batch = augmented(batch, settings)
        output = network(batch)
        self._latest[slides] = output.logits.detach()
        losses = self._tasks.loss(output.logits, self._targets[slides])
        if settings.instance_loss and isinstance(network, AttentionMIL):
            instance = network.instance_loss(batch, output, self._targets[slides, 0, 1].long())
            losses = losses.lerp(instance, settings.instance_loss)
        domain_loss = losses.new_zeros(())
        if self.adversary is not None:
            domain_loss = self.adversary(output.pooled, strata, self._domains[slides], strength)
        return torch.stack([losses @ self._weights[slides], domain_loss.sum()])

    def _state(self) -> list[Tensor]:
        state = [*self.member.scaler.buffers(), *self._trained.state_dict().values()]
        state += self._optimiser.state()
        return [*state, self._latest] if self._tasks.tasks[0].couples_samples else state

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
