"""Each image's loss, from the probe's logits on the prompted image and on the plain one."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

LossFunction = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def cross_entropy(prompted: Tensor, plain: Tensor, labels: Tensor, alpha: float) -> Tensor:
    return functional.cross_entropy(prompted, labels, reduction="none")


def joint(prompted: Tensor, plain: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """Cross-entropy and a discrepancy term. The formula is this project's own.

    If the plain image is classified correctly, the term is the probability of the true class that
    the prompt loses. Otherwise it is the prompted image's probability of the same wrong class.
    """
    predicted = plain.argmax(1)
    lost = (probability_of(labels, plain) - probability_of(labels, prompted)).relu()
    term = torch.where(predicted == labels, lost, probability_of(predicted, prompted))
    return cross_entropy(prompted, plain, labels, alpha) + alpha * term


def probability_of(classes: Tensor, logits: Tensor) -> Tensor:
    return logits.softmax(1).gather(1, classes[:, None])[:, 0]


LOSSES: dict[str, LossFunction] = {"joint": joint, "ce": cross_entropy}
