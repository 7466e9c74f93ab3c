"""Everything that is settled and checked before a slide model is trained. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formats.errors import Refused, listed
from formats.files import digest
from formats.model import ModelFile
from formats.recipe import ENCODER_SAW, Recipe, join
from formats.tensors import Array
from toolkit.batch.memory import cache_budget
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.collection import SlideEntry, open_collection
from toolkit.cohort.folds import Split
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.seen import saw_patient, saw_slides
from toolkit.cohort.sources import Sources
from toolkit.cohort.splits import plan_splits, require_patients
from toolkit.paths import as_paths
from toolkit.tasks.classification import Classification
from toolkit.tasks.task import Task

FINAL = "final"


@dataclass(frozen=True)
class SlideStudy:
    """A cohort of features or bags with its task and splits. `evaluation` names their kind."""

    cohort: Cohort
    entries: list[SlideEntry]
    recipe: Recipe
    task: Task
    targets: Array
    splits: list[Split]
    evaluation: str

    @property
    def cross_validated(self) -> bool:
        return len({split.fold for split in self.splits}) > 1

    @cached_property
    def parts(self) -> dict[str, Split]:
        """Every model to train, by name. Cross-validation ends with one on all slides."""
        parts = {split.name: split for split in self.splits}
        if self.cross_validated:
            everything = np.arange(len(self.entries))
            parts[FINAL] = Split(0, len(parts), everything, everything[:0])
        return parts

    def digests(self) -> dict[str, str]:
        """Short names for the data, the labels and the folds, which change when those do."""
        ids = self.cohort.ids
        data = [[f.sha256 for f in e.record.files] or e.fingerprint.exact for e in self.entries]
        folds = [sorted(ids[at] for at in split.test) for split in self.splits]
        return {
            "data": digest([self.recipe, ids, data]),
            "labels": digest(self.cohort.rows),
            "splits": digest(folds),
        }

    def check_encoder_is_blind(self) -> None:
        """Refuse to score a patient whose label adapted the encoder."""
        seen = [bool(entry.record.details.get(ENCODER_SAW)) for entry in self.entries]
        if leaked := self._scored_with_patients_of(seen):
            raise Refused(
                f"The MoVL run behind these features was trained on the patients of {len(leaked)} "
                f"slides that would be scored ({listed(leaked)}). Train MoVL on other patients, or "
                "hold out only patients that it did not see with --test or --split-column."
            )

    def check_guide_is_blind(self, guide: ModelFile) -> None:
        """Refuse to score a patient whose label the guide has seen."""
        slides = saw_slides(guide, [entry.fingerprint for entry in self.entries])
        seen = [
            by_slide or saw_patient(guide, str(row.patient), entry.pack_site)
            for by_slide, row, entry in zip(slides, self.cohort.rows, self.entries, strict=True)
        ]
        if leaked := self._scored_with_patients_of(seen):
            raise Refused(
                f"The guide of these bags was trained on the patients of {len(leaked)} slides that "
                f"would be scored ({listed(leaked)}). Train on the features with --guided, or "
                "hold out only other patients with --test or --split-column."
            )

    def _scored_with_patients_of(self, seen: Sequence[bool]) -> list[str]:
        patients = self.cohort.patients
        scored = np.unique(np.concatenate([split.test for split in self.splits]))
        leaked = scored[np.isin(patients[scored], patients[np.array(seen, bool)])]
        return [self.cohort.ids[at] for at in leaked]


def plan_study(sources: Sources, protocol: Protocol) -> SlideStudy:
    """Open the inputs, label them and split them, or refuse."""
    options, inputs, test = sources.label_options, as_paths(sources.inputs), as_paths(sources.test)
    given = options.split_column is not None
    chosen = {
        "--test": bool(test),
        "--split-column": given,
        "--split-by site": protocol.split_by == "site",
    }
    if sum(chosen.values()) > 1:
        names = " and ".join(name for name, used in chosen.items() if used)
        raise Refused(f"{names} each decide what is held out. Pass one of them.")
    if sources.test_labels is not None and not test:
        raise Refused("--test-labels labels an external test set. Name that set with --test.")

    assume = sources.assume_compatible
    collections = [open_collection(inputs, assume_compatible=assume)]
    recipe, tables = collections[0].recipe, [sources.labels]
    evaluation = "split column" if given else f"cross-validation by {protocol.split_by}"
    if test:
        collections.append(testing := open_collection(test, assume_compatible=assume))
        sides = {"the training set": recipe, "the test set": testing.recipe}
        recipe, evaluation = join(sides, assume_compatible=assume), "external test set"
        floor = max(collection.min_tiles for collection in collections)
        collections = [collection.with_min_tiles(floor) for collection in collections]
        carries_labels = any(entry.record.label for entry in testing.entries)
        fallback = None if carries_labels else sources.labels
        tables.append(fallback if sources.test_labels is None else sources.test_labels)

    held = [each.held_in_memory(cache_budget() // len(collections)) for each in collections]
    cohort, entries = label_slides(list(zip(held, tables, strict=True)), options)
    for number, paths in enumerate([inputs, test][: len(collections)]):
        if number not in cohort.sets:
            raise Refused(
                f"{listed(map(str, paths))} has no usable slide with a label. Give --labels TABLE."
            )
    cohort.log("train")
    cohort = require_patients(cohort, protocol)
    task = Classification.for_rows(cohort.rows)
    targets = task.targets(cohort.rows)
    splits = plan_splits(cohort, task.stratify(targets), task.strata, protocol, given=given)
    study = SlideStudy(cohort, entries, recipe, task, targets, splits, evaluation)
    study.check_encoder_is_blind()
    return study
