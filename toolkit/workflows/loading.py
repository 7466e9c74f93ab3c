"""Bags in memory, for your own models."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from formats.errors import Refused
from formats.tensors import Array
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import open_collection
from toolkit.paths import Paths, as_paths
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.sealed import opens_packs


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


@opens_packs
@takes_options(LabelOptions, but=("split_column",))
def load_bags(
    inputs: Paths,
    *,
    labels: TableSource | None = None,
    assume_compatible: bool = False,
    **options: Any,
) -> Bags:
    """Load the slides that have a bag, from bag datasets and packs, with any labels."""
    collection = open_collection(as_paths(inputs), assume_compatible=assume_compatible)
    if (clustering := collection.recipe.clustering) is None:
        raise Refused(f"{inputs} holds features. Run `toolkit cluster` on it first.")
    label_options = with_options(LabelOptions(), options)
    cohort, entries = label_slides([(collection, labels)], label_options, unlabelled="keep")
    cohort.log("load_bags")
    prototypes = np.zeros((len(entries), clustering.k, collection.recipe.dim or 0), np.float32)
    counts = np.zeros(prototypes.shape[:2], np.int64)
    for at, entry in enumerate(entries):
        bag = entry.tensors()
        rows = len(bag["counts"])
        prototypes[at, :rows], counts[at, :rows] = bag["prototypes"], bag["counts"]
    classes = list(cohort.summary.classes)
    codes = np.array([classes.index(r.label) if r.label else -1 for r in cohort.rows], np.int64)
    return Bags(cohort.ids, prototypes, counts, codes, classes, [r.patient for r in cohort.rows])
