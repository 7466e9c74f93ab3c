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
from toolkit.packs.returning import contents_of, patient_names
from toolkit.paths import Paths, as_paths
from toolkit.tables.labels import LabelTable
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.workflows.keywords import takes_options, with_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Choice:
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

    choices = []
    for dataset in _open(datasets):
        expected = {name for roster in dataset.rosters().values() for name in roster.slide_ids}
        records = {n: Record(slide_id=n) for n in expected if n not in dataset.removed}
        records |= dataset.stored
        by_slide = {name: [slide_meant(name, list(records))] for name in slides}
        pattern = label_options.patient_pattern
        found = slides_of_patients(patients, records, table, pattern) if patients else ({}, [])
        choices.append(_Choice(dataset, records, by_slide, *found))
    _refuse_unknown(choices, slides, patients)

    for choice in choices:
        remove_slides(
            choice.dataset.path, choice.slides, patients=choice.patients, contents=choice.contents
        )
    for note in dict.fromkeys(note for choice in choices for note in _what_is_left(choice)):
        log.warning(f"remove: {note}")
    return {str(choice.dataset.path): choice.held for choice in choices}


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


def _refuse_unknown(
    choices: Sequence[_Choice], slides: Sequence[str], patients: Sequence[str]
) -> None:
    where = " or ".join(str(choice.dataset.path) for choice in choices)
    for name in slides:
        if not any(choice.knows(choice.by_slide[name]) for choice in choices):
            raise Refused(
                f"There is no slide {name} in {where}, so nothing was removed. Give its id as the "
                f"manifest does, such as {listed(choices[0].records, 2) or 'none'}."
            )
    for name in patients:
        missed = [
            choice
            for choice in choices
            if not choice.knows(choice.by_patient[name])
            and not choice.dataset.removed.has_patient(name)
        ]
        for choice in missed:
            if len(choice.without_patient) == len(choice.records) > 0:
                raise Refused(
                    f"{choice.dataset.path} does not say whose its slides are, so nothing was "
                    "removed. Name a table with --labels, or give --patient-pattern."
                )
        if len(missed) == len(choices):
            raise Refused(
                f"No slide in {where} is of the patient {name}, so nothing was removed. Check the "
                "id. A merged dataset knows a pack's patients by their pseudonyms."
            )


def _what_is_left(choice: _Choice) -> Iterator[str]:
    """Where else the slides are, as far as this dataset knows."""
    earlier = Dataset(choice.dataset.path).inputs
    for source in earlier:
        earlier += source.inputs
        if kept := choice.slides & source.stored.keys():
            command = remove_command([source.path], kept)
            yield f"{source.path} still has {len(kept)} of these slides. Run {command}."
    origins = (choice.records[name].origin for name in choice.held)
    contents = {origin.content for origin in origins if origin}
    others = (choice.records[name] for name in sorted(choice.records.keys() - choice.slides))
    files = {choice.records[name].details.get("scene_of") for name in choice.held}
    copies = [
        r.slide_id
        for r in others
        if r.origin and r.origin.content in contents
        if not files & {r.slide_id, r.details.get("scene_of", r.slide_id)}
    ]
    if copies:
        command = remove_command([choice.dataset.path], copies)
        yield f"{listed(copies)} may be the same slides under other ids. If so, run {command}."
    if unsure := sorted(set(choice.without_patient) - choice.slides):
        yield (
            f"{len(unsure)} slides in {choice.dataset.path} have no known patient, and stay: "
            f"{listed(unsure)}. Check that none is this patient's."
        )
