"""Did a model learn from slides that today's data no longer has?"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from formats.errors import Refused, listed
from formats.model import ModelFile
from formats.run import PREDICTIONS, SLIDES, read_header
from toolkit.cohort.fingerprints import Fingerprint, Fingerprints
from toolkit.tables.writing import read_csv

_REMEDY = "Train a new run on today's data, and withdraw this one wherever it was sent."


@dataclass(frozen=True)
class CurrentData:
    """The slides that may still be used, under each id that they could have had in a run.

    `fingerprints` is None if the slides were made in another way than the model's.
    """

    name: str
    ids: Collection[str]
    fingerprints: Callable[[], Sequence[Fingerprint]] | None


def withdrawn(run: Path, model: ModelFile, today: CurrentData) -> list[str]:
    """A line for each finding. A run folder names its slides, and a model knows their contents."""
    trained, names = len(model.weights.get("seen", ())), _training_slides(run)
    gone = sorted(name for name in names if name not in today.ids)
    missing_from_guide = 0
    if today.fingerprints is None or not trained:
        if not trained or len(names) < trained or len(gone) == len(names):
            cause = f"was made in another way than {today.name}" if trained else "knows no slides"
            raise Refused(
                f"{run} {cause}, so the two cannot be compared. Give --against the kind of data "
                "that it was trained on."
            )
        missing = len(gone)
    else:
        present = today.fingerprints()
        missing = _missing(model, present)
        if len(gone) == len(names) and missing < trained:
            gone = []  # the ids are of another kind, as real ids are beside pseudonyms
        guide = model.as_guide()
        if not np.array_equal(guide.weights.get("seen", ()), model.weights["seen"]):
            missing_from_guide = _missing(guide, present)

    lines = []
    if gone:
        lines.append(
            f"{run} learnt from {len(gone):,} slides that are no longer in {today.name}: "
            f"{listed(gone, 100)}."
        )
    if missing > len(gone):
        slides = "further slides" if gone else "slides"
        lines.append(
            f"{run} learnt from {missing - len(gone):,} {slides} that are not in {today.name}, "
            "or have changed there."
        )
    if missing_from_guide:
        lines.append(
            f"The guide inside {run} learnt from {missing_from_guide:,} slides that are not there."
        )
    return [*lines, _REMEDY] if lines else []


def _training_slides(run: Path) -> set[str]:
    """Without a list of its own, a run's folds tell: its last model learnt from all of them."""
    files = read_header(run).files if run.is_dir() else {}
    for name, sign in ((SLIDES, "slide_id"), (PREDICTIONS, "fold")):
        if name in files and {"slide_id", sign} <= set((table := read_csv(run / name)).columns):
            return set(table["slide_id"].drop_nulls())
    return set()


def _missing(model: ModelFile, present: Sequence[Fingerprint]) -> int:
    absent = ~np.isin(model.weights.get("seen", ()), [slide.exact for slide in present])
    if "seen.sketches" not in model.weights:
        return int(absent.sum())
    known = Fingerprints(model.weights["seen.sizes"], model.weights["seen.sketches"])
    return int((Fingerprints.of(present).find(known) < 0).sum())
