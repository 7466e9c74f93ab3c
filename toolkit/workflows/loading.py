"""Bags in memory, for your own models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from formats.errors import Refused
from formats.tensors import Array
from toolkit.cohort.collection import open_collection
from toolkit.paths import takes_paths


@dataclass(frozen=True)
class Bags:
    """Arrays over slides, and a map-style dataset that torch's DataLoader takes as it is.

    Short bags are padded to k rows, whose count is 0. `labels` index `classes`; −1 is no label.
    """

    slide_ids: list[str]
    prototypes: Array
    counts: Array
    labels: Array
    classes: list[str]
    case_ids: list[str | None]

    def __len__(self) -> int:
        return len(self.slide_ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "slide_id": self.slide_ids[index],
            "prototypes": self.prototypes[index],
            "counts": self.counts[index],
            "label": self.labels[index],
        }


@takes_paths
def load_bags(
    inputs: Sequence[Path], *, labels: Path | None = None, assume_compatible: bool = False
) -> Bags:
    """Load the slides that have a bag, from bag datasets and packs, with any labels."""
    collection = open_collection(inputs, assume_compatible=assume_compatible).labelled(labels)
    if (clustering := collection.recipe.clustering) is None:
        raise Refused(f"{inputs[0]} holds features. Run `toolkit cluster` on it first.")
    members = [member for member in collection.members if member.record.status == "ok"]
    prototypes = np.zeros((len(members), clustering.k, collection.recipe.dim or 0), np.float32)
    counts = np.zeros(prototypes.shape[:2], np.int64)
    for at, member in enumerate(members):
        bag = member.load()
        rows = len(bag["counts"])
        prototypes[at, :rows], counts[at, :rows] = bag["prototypes"], bag["counts"]
    records = [member.record for member in members]
    classes = sorted({record.label for record in records if record.label})
    codes = np.array([classes.index(r.label) if r.label else -1 for r in records], np.int64)
    ids, cases = [r.slide_id for r in records], [r.case_id for r in records]
    return Bags(ids, prototypes, counts, codes, classes, cases)
