"""The training loop: the published optimiser and schedule, with checkpoints to resume from."""

import logging
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from tqdm import tqdm

from formats.errors import Refused
from formats.files import write_bytes
from formats.tensors import Array
from toolkit.batch.progress import SECONDS_BETWEEN_LINES
from toolkit.models.movl.learner import Examples, Learner
from toolkit.models.movl.probe import RegularisedProbe
from toolkit.models.movl.rates import OFFSETS_SHARE
from toolkit.models.movl.settings import Phase

log = logging.getLogger(__name__)

WARM_UP_STEPS = 10
SECONDS_BETWEEN_CHECKPOINTS = 30
SMALL_MODEL = 10_000_000  # parameters; larger models are saved less often, in proportion


@dataclass
class History:
    """Training progress. `loss` and `seconds` are sums over the epoch that is under way."""

    step: int = 0
    loss: float = 0.0
    seconds: float = 0.0
    best_epoch: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)


def schedule(step: int, steps: int) -> float:
    """The learning rate's multiplier: a linear warm-up, then half a cosine."""
    if step < WARM_UP_STEPS:
        return (step + 1) / WARM_UP_STEPS
    return (1 + math.cos(math.pi * (step - WARM_UP_STEPS) / (steps - WARM_UP_STEPS))) / 2


class Fit:
    """Trains `learner` on the rows `train`, and leaves it at its best epoch on the rows `val`."""

    def __init__(
        self, learner: Learner, data: Examples, train: Array, val: Array, checkpoint: Path
    ) -> None:
        self.learner, self.data, self.train, self.val = learner, data, train, val
        self.settings, self.checkpoint = learner.settings, checkpoint
        assert self.settings.batch_size and self.settings.learning_rate
        self.batch_size, self.rate = self.settings.batch_size, self.settings.learning_rate
        self.per_epoch = math.ceil(len(train) / self.batch_size)
        self.history = History()
        self.best: dict[str, Tensor] = {}
        self._saved_at = self._logged_at = time.monotonic()
        self._shuffled = -1, train

    def run(self) -> History:
        saved, first = self._resume(), 0
        size = sum(values.numel() for values in self.learner.parameters())
        interval = SECONDS_BETWEEN_CHECKPOINTS * max(size / SMALL_MODEL, 1)
        for phase, epochs in self.settings.phases:
            steps = range(first, first + epochs * self.per_epoch)
            first = steps.stop
            optimiser = _fused_adamw(self.learner.trained(phase))
            if steps.start < self.history.step < steps.stop:
                _restore(optimiser, saved)
            for step in range(max(steps.start, self.history.step), steps.stop):
                rate = self.rate * schedule(step - steps.start, len(steps))
                for group in optimiser.param_groups:
                    group["lr"] = rate * group["share"]
                self._step(phase, optimiser)
                if self.history.step % self.per_epoch == 0:
                    self._end_epoch(phase)
                if time.monotonic() - self._saved_at >= interval:
                    self._save(optimiser)
        self.learner.load_state_dict(self.best)
        return self.history

    def _step(self, phase: Phase, optimiser: torch.optim.Optimizer) -> None:
        """Everything random follows from the seed and the step, so a resumed run is the same."""
        history, started = self.history, time.monotonic()
        epoch, number = divmod(history.step, self.per_epoch)
        batch = self._order(epoch)[number * self.batch_size :][: self.batch_size]
        random = np.random.default_rng((self.settings.seed, epoch, number, 1))
        torch.manual_seed(int(random.integers(2**31)))
        loss = self.learner.backward(phase, self.data, batch, random)
        if not math.isfinite(loss):
            raise Refused(
                f"The loss is not finite in epoch {epoch + 1}. Lower --learning-rate or use "
                "--precision fp32, with another --out."
            )
        if phase != "vp" and isinstance(probe := self.learner.probe, RegularisedProbe):
            (probe.penalty() / len(self.train)).backward()
        gradients = [p.grad for p in _parameters(optimiser)]
        if torch.nn.utils.get_total_norm(gradients, math.inf).isfinite():  # fp16 can overflow
            optimiser.step()
        history.step += 1
        history.loss += loss * len(batch)
        history.seconds += time.monotonic() - started
        if time.monotonic() - self._logged_at >= SECONDS_BETWEEN_LINES:
            done = number * self.batch_size + len(batch)
            steps_left = self.settings.epochs * self.per_epoch - history.step
            self._log(
                epoch + 1,
                f"{done:,}/{len(self.train):,} images, {done / history.seconds:,.0f} images/s, "
                f"{tqdm.format_interval(steps_left * history.seconds / (number + 1))} left",
            )

    def _order(self, epoch: int) -> Array:
        if self._shuffled[0] != epoch:
            random = np.random.default_rng((self.settings.seed, epoch))
            self._shuffled = epoch, random.permutation(self.train)
        return self._shuffled[1]

    def _end_epoch(self, phase: Phase) -> None:
        history, labels = self.history, self.data.labels[self.val]
        probabilities = self.learner.probabilities(phase, self.data, self.val)
        p_true = probabilities[np.arange(len(labels)), labels]
        row: dict[str, Any] = {
            "epoch": len(history.curve) + 1,
            "phase": phase,
            "loss": history.loss / len(self.train),
            "val_loss": float(-np.log(np.maximum(p_true, 1e-30)).mean()),
            "val_accuracy": float((probabilities.argmax(1) == labels).mean()),
            "seconds": history.seconds,
        }
        history.curve.append(row)
        history.loss = history.seconds = 0.0
        # An earlier phase has no prompt yet, so its epochs are not the model that was asked for.
        candidates = (earlier for earlier in history.curve if earlier["phase"] == phase)
        if max(candidates, key=lambda r: (r["val_accuracy"], -r["val_loss"])) is row:
            history.best_epoch = row["epoch"]
            self.best = {name: t.clone() for name, t in self.learner.state_dict().items()}
        self._log(
            row["epoch"], f"loss {row['loss']:.3f}, validation accuracy {row['val_accuracy']:.3f}"
        )

    def _log(self, epoch: int, text: str) -> None:
        log.info(f"train: epoch {epoch}/{self.settings.epochs}, {text}")
        self._logged_at = time.monotonic()

    def _save(self, optimiser: torch.optim.Optimizer) -> None:
        parts = {"now": self.learner.state_dict(), "best": self.best}
        parts |= {f"optimiser.{at}": state for at, state in optimiser.state_dict()["state"].items()}
        found = {
            f"{part}.{name}": t.contiguous() for part in parts for name, t in parts[part].items()
        }
        history = bytearray(msgspec.json.encode(self.history))
        write_bytes(
            self.checkpoint, save(found | {"history": torch.frombuffer(history, dtype=torch.uint8)})
        )
        self._saved_at = time.monotonic()

    def _resume(self) -> dict[str, Tensor]:
        if not self.checkpoint.exists():
            return {}
        try:
            saved = load(self.checkpoint.read_bytes())
        except SafetensorError as error:
            raise Refused(
                f"{self.checkpoint} is damaged ({error}). Delete it to start over."
            ) from error
        self.history = msgspec.json.decode(saved["history"].numpy().tobytes(), type=History)
        self.learner.load_state_dict(_with_prefix("now.", saved))
        self.best = _with_prefix("best.", saved)
        log.info(f"train: resuming after {self.history.step} steps")
        return saved


def _fused_adamw(parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
    others = dict(parameters)
    offsets = others.pop("offsets", None)
    groups: list[dict[str, Any]] = [{"params": list(others.values()), "share": 1.0}]
    if offsets is not None:
        groups.append({"params": [offsets], "share": OFFSETS_SHARE})
    optimiser = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    optimiser.register_step_pre_hook(_match_layouts)
    return optimiser


def _parameters(optimiser: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _match_layouts(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """Fused AdamW pairs values by their place in memory, and ignores strides on a CPU.

    A convolution's gradient is channels-last if its input is, and restored moments are contiguous.
    """
    for parameter in _parameters(optimiser):
        parameter.grad = _laid_out_like(parameter, parameter.grad)
        state = optimiser.state[parameter]
        for moment in state.keys() - {"step"}:
            state[moment] = _laid_out_like(parameter, state[moment])


def _laid_out_like(parameter: Tensor, values: Tensor) -> Tensor:
    if values.stride() == parameter.stride():
        return values
    return torch.empty_like(parameter).copy_(values)


def _restore(optimiser: torch.optim.Optimizer, saved: dict[str, Tensor]) -> None:
    count = len(_parameters(optimiser))
    state = {
        at: moments for at in range(count) if (moments := _with_prefix(f"optimiser.{at}.", saved))
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def _with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(prefix): t.clone() for n, t in tensors.items() if n.startswith(prefix)}
