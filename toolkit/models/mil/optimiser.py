"""AdamW and SGD on torch's fused kernels.

`torch.optim`'s classes import the compiler, which takes about as long as training a fold.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from toolkit.models.mil.settings import Settings

MOMENTUM = 0.9
WARM_UP_SHARE = 0.1
# AdamW moves every weight about equally, so a layer with more inputs changes faster. Features
# wider than this get a lower rate.
REFERENCE_DIM = 192


class Optimiser:
    """AdamW warms up and decays by a cosine. SGD keeps its rate, as in the paper."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], settings: Settings, *, steps: int, dim: int
    ) -> None:
        self._peak_rate = settings.learning_rate * min(1, math.sqrt(REFERENCE_DIM / dim))
        self._parameters: list[Tensor] = list(parameters)
        self._settings, self._steps = settings, steps
        self._momenta = [torch.zeros_like(parameter) for parameter in self._parameters]
        adaptive = self._parameters if settings.optimiser == "adamw" else []
        self._squares = [torch.zeros_like(parameter) for parameter in adaptive]
        self._clocks = [parameter.new_zeros(()) for parameter in adaptive]

    def state(self) -> list[Tensor]:
        """The tensors that a checkpoint must hold."""
        return [*self._momenta, *self._squares, *self._clocks]

    @torch.no_grad()
    def step(self, number: int) -> None:
        """Apply and clear the gradients. `number` counts from 0."""
        settings, parameters = self._settings, self._parameters
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        if settings.optimiser == "sgd":
            sgd(
                parameters,
                gradients,
                list(self._momenta),
                fused=True,
                weight_decay=settings.weight_decay,
                momentum=MOMENTUM,
                lr=settings.learning_rate,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
        else:
            warm_up = (number + 1) / (WARM_UP_SHARE * self._steps)
            decay = (1 + math.cos(math.pi * number / self._steps)) / 2
            adamw(
                parameters,
                gradients,
                self._momenta,
                self._squares,
                [],
                self._clocks,
                fused=True,
                amsgrad=False,
                beta1=MOMENTUM,
                beta2=0.999,
                lr=self._peak_rate * min(warm_up, decay),
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
        for parameter in parameters:
            parameter.grad = None
