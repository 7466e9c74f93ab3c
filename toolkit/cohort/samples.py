"""A slide or image, and all that its input and its label table say of it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from toolkit.cohort.patients import Claim
from toolkit.tables.ids import find_pattern, is_placeholder, tcga_patient
from toolkit.tables.matching import Matches
from toolkit.tables.rows import LabelRow

#: Which unlabelled samples stay: none, all, or those of inputs that no table describes.
Unlabelled = Literal["drop", "keep", "keep_without_table"]

_PSEUDONYM = re.compile(r"slide-[0-9a-f]{20}")
_NOTHING = LabelRow()


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """A slide or an image, and what its input says of it.

    `names` are searched in turn for a pattern or a barcode. `pack_site` is the hospital whose
    numbering its patient is in. `slide` is a tile's slide. `unusable` is why it cannot take part.
    """

    id: str
    origin: str = ""
    carried: LabelRow = _NOTHING
    names: tuple[str, ...] = ()
    pack_site: str | None = None
    slide: str | None = None
    unusable: str | None = None


@dataclass(frozen=True)
class SampleSet:
    """Samples that are labelled together: a whole cohort, or an external test set."""

    samples: Sequence[Sample]
    matches: Matches | None = None


@dataclass(slots=True)
class Facts:
    """All that is said of one sample. `table` is None if no table describes its input."""

    sample: Sample
    set: int
    table: Matches | None
    row: LabelRow
    label: str | None = None
    values: dict[str, str] = field(default_factory=dict)
    cause: str | None = None

    @property
    def split(self) -> str | None:
        return self.row.split or self.sample.carried.split

    @property
    def names(self) -> tuple[str, ...]:
        return self.sample.names or (self.sample.id,)

    def settle_label(self, renames: dict[str, str], *, stays_unlabelled: bool) -> None:
        given = self.sample.carried
        if self.table is not None and self.table.has_outcomes:
            given = self.row
        self.label = renames.get(given.label or "", given.label) or None
        for key, cell in {**given.values, **self.row.values}.items():
            renamed = renames.get(cell, cell) if key.startswith("label:") else cell
            if renamed:
                self.values[key] = renamed
        if self.sample.unusable:
            self.cause = self.sample.unusable
        elif given.has_outcome and not LabelRow(self.label, values=self.values).has_outcome:
            self.cause = "dropped_by_label_map"
        elif not given.has_outcome and not stays_unlabelled:
            self.cause = "slides_without_label"

    def claims(self, pattern: str | None) -> Iterator[Claim]:
        """What each source takes the patient to be, in order of authority."""
        sample, site = self.sample, self.sample.pack_site
        for name in self.names if pattern is not None else ():
            if not _PSEUDONYM.fullmatch(name) and (found := find_pattern(pattern, name)):
                yield Claim("the pattern", found, site)
                break
        if self.table:
            hospital, table = self.row.site or site, self.table.table
            if self.row.patient:
                yield Claim("the table", self.row.patient, hospital, table)
            if also := self.table.also_patient.get(sample.slide or sample.id):
                yield Claim("the slide table", also, hospital, table)
        if (carried := sample.carried.patient) and not is_placeholder(carried.rpartition("/")[2]):
            bare = carried.removeprefix(f"{site}/")
            yield Claim("the input", bare, None if tcga_patient(bare) else site)
        if barcode := next(filter(None, map(tcga_patient, self.names)), None):
            yield Claim("TCGA barcodes", barcode)


def gather(number: int, own: SampleSet) -> Iterator[Facts]:
    rows = own.matches.rows if own.matches else {}
    found = [rows.get(sample.id) or rows.get(sample.slide or "") for sample in own.samples]
    described = {sample.origin for sample, row in zip(own.samples, found, strict=True) if row}
    for sample, row in zip(own.samples, found, strict=True):
        table = own.matches if sample.origin in described else None
        yield Facts(sample, number, table, row or _NOTHING)
