"""`remove`."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from formats.commands import remove_command
from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, listed
from formats.records import Record
from formats.removal import remove_slides
from formats.run import is_run
from toolkit.cohort.withdrawal import slide_meant, slides_of_patients
from toolkit.packs.removal_matching import contents_of, patient_names
from toolkit.paths import Paths, as_paths
from toolkit.tables.labels import LabelTable
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.workflows.keywords import takes_options, with_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Selection:
    """What a call means in one dataset. `slides` may name some that it has yet to get."""

    dataset: Dataset
    records: Mapping[str, Record]
    by_slide: Mapping[str, list[str]]
    by_patient: Mapping[str, list[str]]
    without_patient: Sequence[str]

    @property
    def slides(self) -> set[str]:
        named = {s for own in (*self.by_slide.values(), *self.by_patient.values()) for s in own}
        scenes = {n for n, r in self.records.items() if r.details.get("scene_of") in named}
        return named | scenes

    @property
    def held(self) -> list[str]:
        return sorted(self.slides & self.records.keys())

    @property
    def patients(self) -> set[str]:
        slides = (s for own in self.by_patient.values() for s in own if s in self.records)
        named = (*self.by_patient, *(self.records[s].case_id for s in slides))
        return {name for patient in named for name in patient_names(patient)}

    @property
    def contents(self) -> dict[str, bool]:
        of_patients = {slide for own in self.by_patient.values() for slide in own}
        return contents_of(self.dataset, self.slides, of_patients)

    def knows(self, slides: Collection[str]) -> bool:
        return any(name in self.records or name in self.dataset.removed for name in slides)


@takes_options(LabelOptions, but=("label_column", "split_column", "label_map"))
def remove(
    datasets: Paths,
    *,
    slide: str | Sequence[str] = (),
    patient: str | Sequence[str] = (),
    labels: TableSource | None = None,
    **options: Any,
) -> dict[str, list[str]]:
    """Take slides, or all slides of patients, out of datasets for good.

    Returns the slides that each dataset has lost. If any id is unknown, nothing is removed.
    """
    slides, patients = ([ids] if isinstance(ids, str) else list(ids) for ids in (slide, patient))
    if not slides and not patients:
        raise Refused("Say what to remove, with --slide ID or --patient ID.")
    label_options, table = with_options(LabelOptions(), options), None
    if labels is None:
        label_options.refuse_without_table()
    elif patients:
        table = LabelTable.read(labels, label_options, needs_labels=False)

    selections = [
        _select(dataset, slides, patients, table, label_options) for dataset in _open(datasets)
    ]
    _refuse_unknown(selections, slides, patients)

    for selection in selections:
        remove_slides(
            selection.dataset.path,
            selection.slides,
            patients=selection.patients,
            contents=selection.contents,
        )
    for note in dict.fromkeys(
        note for selection in selections for note in _what_is_left(selection)
    ):
        log.warning(f"remove: {note}")
    return {str(selection.dataset.path): selection.held for selection in selections}


def _open(datasets: Paths) -> list[Dataset]:
    paths = list(dict.fromkeys(as_paths(datasets)))
    if not paths:
        raise Refused("No dataset was given. Name the folders to remove from.")
    for path in paths:
        if not is_dataset(path) and is_run(path):
            raise Refused(
                f"{path} is a model, which cannot unlearn a slide. Remove it from the datasets, "
                "and train again."
            )
        if path.is_file():
            raise Refused(
                f"{path} is a file, not a dataset. To change a pack, remove from the bags that it "
                "was made of, and pack them again."
            )
    return list(map(Dataset, paths))


def _select(
    dataset: Dataset,
    slides: Sequence[str],
    patients: Sequence[str],
    table: LabelTable | None,
    options: LabelOptions,
) -> _Selection:
    expected = {name for roster in dataset.rosters().values() for name in roster.slide_ids}
    records = {name: Record(slide_id=name) for name in expected if name not in dataset.removed}
    records |= dataset.stored
    by_slide = {name: [slide_meant(name, list(records))] for name in slides}
    if not patients:
        return _Selection(dataset, records, by_slide, by_patient={}, without_patient=[])
    by_patient, unknown = slides_of_patients(patients, records, table, options.patient_pattern)
    return _Selection(dataset, records, by_slide, by_patient, unknown)


def _refuse_unknown(
    selections: Sequence[_Selection], slides: Sequence[str], patients: Sequence[str]
) -> None:
    where = " or ".join(str(selection.dataset.path) for selection in selections)
    for name in slides:
        if not any(selection.knows(selection.by_slide[name]) for selection in selections):
            raise Refused(
                f"There is no slide {name} in {where}, so nothing was removed. Give its id as the "
                f"manifest does, such as {listed(selections[0].records, 2) or 'none'}."
            )
    for name in patients:
        missed = [
            selection
            for selection in selections
            if not selection.knows(selection.by_patient[name])
            and not selection.dataset.removed.has_patient(name)
        ]
        for selection in missed:
            if len(selection.without_patient) == len(selection.records) > 0:
                raise Refused(
                    f"{selection.dataset.path} does not say whose its slides are, so nothing was "
                    "removed. Name a table with --labels, or give --patient-pattern."
                )
        if len(missed) == len(selections):
            raise Refused(
                f"No slide in {where} is of the patient {name}, so nothing was removed. Check the "
                "id. A merged dataset knows a pack's patients by their pseudonyms."
            )


def _what_is_left(selection: _Selection) -> Iterator[str]:
    """Where else the slides are, as far as this dataset knows."""
    earlier = Dataset(selection.dataset.path).inputs
    for source in earlier:
        earlier += source.inputs
        if kept := selection.slides & source.stored.keys():
            command = remove_command([source.path], kept)
            yield f"{source.path} still has {len(kept)} of these slides. Run {command}."
    if copies := _possible_copies(selection):
        command = remove_command([selection.dataset.path], copies)
        yield f"{listed(copies)} may be the same slides under other ids. If so, run {command}."
    if unsure := sorted(set(selection.without_patient) - selection.slides):
        yield (
            f"{len(unsure)} slides in {selection.dataset.path} have no known patient, and stay: "
            f"{listed(unsure)}. Check that none is this patient's."
        )


def _possible_copies(selection: _Selection) -> list[str]:
    """Slides that stay, have a removed one's content, and are no other scene of its file."""
    origins = (selection.records[name].origin for name in selection.held)
    contents = {origin.content for origin in origins if origin}
    others = (
        selection.records[name] for name in sorted(selection.records.keys() - selection.slides)
    )
    files = {selection.records[name].details.get("scene_of") for name in selection.held}
    return [
        r.slide_id
        for r in others
        if r.origin and r.origin.content in contents
        if not files & {r.slide_id, r.details.get("scene_of", r.slide_id)}
    ]
