"""The domain-adversarial branch (Ganin and Lempitsky 2015)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.models.mil.settings import Settings


def reversal_strength(epoch: int, epochs: int, alpha: float) -> float:
    """λ = 2 / (1 + exp(−10 r)) − 1, with r = α · epoch / epochs."""
    return 2 / (1 + math.exp(-10 * alpha * epoch / epochs)) - 1


def reverse_gradient(values: Tensor, strength: float) -> Tensor:
    """The same values, whose gradient is multiplied by −`strength` on its way back."""
    frozen = values.detach()
    return frozen - strength * (values - frozen)


class Adversary(nn.Module):
    """Tells a slide's domain from its pooled vector, while the network learns to prevent that.

    On sites it is also told the class. Otherwise, where a site has one class only, hiding the site
    would mean hiding the label.
    """

    def __init__(self, width: int, n_domains: int, n_classes: int, settings: Settings) -> None:
        super().__init__()
        self.told_classes = n_classes if settings.domain == "site" else 0
        first, second = settings.domain_widths
        self.layers = nn.Sequential(
            nn.Linear(width + self.told_classes, first),
            nn.ReLU(),
            nn.Linear(first, second),
            nn.ReLU(),
            nn.Linear(second, n_domains),
        )

    def forward(self, pooled: Tensor, labels: Tensor, domains: Tensor, strength: float) -> Tensor:
        """Each slide's domain loss."""
        seen = reverse_gradient(pooled, strength)
        if self.told_classes:
            seen = torch.cat([seen, functional.one_hot(labels, self.told_classes)], dim=1)
        return functional.cross_entropy(self.layers(seen), domains, reduction="none")
