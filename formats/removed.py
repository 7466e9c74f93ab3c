"""Which slides and patients have been removed from a dataset. `removal.py` removes them."""

from collections.abc import Collection
from pathlib import Path

from formats.files import read_documents
from formats.records import KEY_DIGITS, Removal, id_hash


class Removed:
    """What has been taken out of a dataset. A removal counts from when its file is written."""

    def __init__(self, dataset: Path) -> None:
        self.removals = read_documents(dataset / "removed", Removal, "removal")
        self.contents = {c: path for path, each in self.removals.items() for c in each.contents}
        self._slides = {s: path for path, each in self.removals.items() for s in each.slides}
        self._patients = {p: path for path, each in self.removals.items() for p in each.patients}
        self._key_ends = {slide[:KEY_DIGITS] for slide in self._slides}

    def __bool__(self) -> bool:
        return bool(self.removals)

    def __contains__(self, slide_id: str) -> bool:
        return bool(self._slides) and id_hash(slide_id) in self._slides

    def has_patient(self, name: str) -> bool:
        return id_hash(name) in self._patients

    def covering(self, slide_id: str, patient_names: Collection[str | None]) -> Path | None:
        """The removal that keeps out this slide, or its patient."""
        if not self:
            return None
        by_patient = (
            self._patients.get(id_hash(name)) for name in sorted(filter(None, patient_names))
        )
        return self._slides.get(id_hash(slide_id)) or next(filter(None, by_patient), None)

    def owns(self, path: Path) -> bool:
        """Whether a record, note or slide folder is that of a removed slide."""
        return bool(self) and path.name.removesuffix(".json")[-KEY_DIGITS:] in self._key_ends
