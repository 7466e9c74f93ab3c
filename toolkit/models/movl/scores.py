"""What a run says of images: each class's probability, and whether an image is unfamiliar."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from torch import Tensor

from formats.tensors import Array
from toolkit.models.movl.probe import Probe
from toolkit.tasks.familiarity import Familiarity


@dataclass(frozen=True)
class Scores:
    """An image that failed has NaN probabilities. A model without `Familiarity` flags nothing."""

    probabilities: Array
    flags: Array | None = None

    @classmethod
    def of(cls, features: Iterable[Tensor], probe: Probe, familiarity: Familiarity | None) -> Self:
        probabilities, flags = [], []
        for part in features:
            probabilities.append(probe.probabilities(part.to(probe.weight.device)))
            if familiarity:
                flags.append(familiarity.unfamiliar(part.cpu().numpy()))
        return cls(np.concatenate(probabilities), np.concatenate(flags) if familiarity else None)

    @property
    def unfamiliar(self) -> pl.Series:
        """Null where nothing can be said."""
        flags = [None] * len(self.probabilities) if self.flags is None else self.flags
        failed = np.flatnonzero(np.isnan(self.probabilities[:, 0]))
        return pl.Series("unfamiliar", flags, pl.Boolean).scatter(failed, None)
