"""Learning a cohort's traits before importing it, from as few files as will do."""

import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.records import Record
from toolkit.interop.layouts import TRANSPOSED, FeatureFile
from toolkit.interop.traits import Traits, contradiction, majority, mismatch

# A minority fills a random sample of this size less than once in 65,000 times.
SAMPLE_SIZE = 16

Reader = Callable[[Path], FeatureFile]


class Survey:
    """The traits of a sample of sound files, or of all of them where the sample disagrees."""

    def __init__(self, files: Sequence[Path], read: Reader) -> None:
        self._files = files
        self._errors: dict[Path, SlideError] = {}
        self._tile_counts: set[int] = set()
        traits: dict[Path, Traits] = {}
        for path in random.Random(0).sample(files, len(files)):
            try:
                if len((found := read(path)).features):
                    traits[path] = Traits.of_file(path, found)
                    self._tile_counts.add(len(found.features))
            except SlideError as error:
                # Its traceback would keep the file's features in memory.
                self._errors[path] = SlideError(str(error))
            if len(traits) == SAMPLE_SIZE and _unanimous(list(traits.values())):
                break
        self._traits = {path: traits[path] for path in files if path in traits}

    def complete(self, known: Traits) -> Traits:
        """Fill in what is not yet known, from the files that fit what is."""
        fitting = [file for file in self._traits.values() if not mismatch(file, known)]
        return known.completed_by(majority(fitting))

    def mostly_state(self, trait: str) -> bool:
        return 2 * sum(trait in file.known() for file in self._traits.values()) > len(self._traits)

    def refuse_unusable(self, options: Traits) -> None:
        """Refuse files from which no dataset can be started."""
        if not self._traits:
            first = self._files[0]
            if first in self._errors:
                raise Refused(f"None of the files can be imported. {self._errors[first]}")
            raise Refused(f"{first} holds no tiles, nor does any sound file. Extract them again.")
        half = len(self._traits) / 2
        causes = {p: c for p, file in self._traits.items() if (c := contradiction(file, options))}
        if len(causes) > half:
            path, cause = next(iter(causes.items()))
            raise Refused(f"{path} has {cause}. Correct that option, or leave it out.")
        widths = {file.dim for file in self._traits.values()}
        if len(self._tile_counts) == 1 and len(widths) > max(half, 2):
            raise Refused(
                f"{next(iter(self._traits))} and the other files have the same number of rows, "
                f"and differ in their number of columns. {TRANSPOSED}"
            )


def _unanimous(files: Sequence[Traits]) -> bool:
    common = majority(files)
    return all(f.known().keys() == common.known().keys() and not mismatch(f, common) for f in files)


def traits_of_slides(
    dataset: Dataset, records: Sequence[Record], files: Mapping[str, Path], read: Reader
) -> Traits:
    """What the slides already in a dataset share. `files` has their sources, by slide id."""
    recorded = majority([Traits.from_details(record.details) for record in records])
    if recorded.feature_norm:
        return recorded
    # Version 1 recorded no traits. Its stored features give the scale, and one source the rest.
    stored = []
    for record in records[:SAMPLE_SIZE]:
        with contextlib.suppress(SlideError, Refused):
            found = FeatureFile("", dataset.tensors(record)["features"])
            stored.append(Traits.of_file(dataset.path, found))
    recorded = recorded.completed_by(majority(stored))
    for path in (files[record.slide_id] for record in records if record.slide_id in files):
        with contextlib.suppress(SlideError):
            return recorded.completed_by(Traits.of_file(path, read(path)))
    return recorded
