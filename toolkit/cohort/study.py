"""Everything that is settled and checked before a slide model is trained."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from formats.errors import Refused, SlideError
from formats.files import digest
from formats.recipe import ENCODER_SAW, Recipe, join
from formats.tensors import Tensors
from toolkit.cohort.cohort import Cohort, external_splits, label_slides, plan_splits
from toolkit.cohort.collection import Collection, Member, open_collection
from toolkit.cohort.folds import Protocol, Split
from toolkit.models.marks import patient_mark, seen_slides, slide_mark
from toolkit.models.runs import ModelFile
from toolkit.paths import holds_paths
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import listed

log = logging.getLogger(__name__)

FINAL = "final"


@holds_paths
@dataclass(frozen=True, kw_only=True)
class Sources:
    """What to train on. `test` is an external set, labelled by `test_labels` or else `labels`."""

    inputs: Sequence[Path]
    labels: Path | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    test: Sequence[Path] = ()
    test_labels: Path | None = None
    assume_compatible: bool = False


@dataclass(frozen=True)
class Study:
    """A cohort of features or bags, and how it is split. `kind` names the evaluation."""

    cohort: Cohort
    recipe: Recipe
    splits: list[Split]
    kind: str

    @property
    def cross_validated(self) -> bool:
        return len({split.fold for split in self.splits}) > 1

    @cached_property
    def parts(self) -> dict[str, Split]:
        """Every model to train, by name. Cross-validation ends with one on all slides."""
        parts = {split.name: split for split in self.splits}
        if self.cross_validated:
            everything = np.arange(len(self.cohort.rows))
            parts[FINAL] = Split(0, len(parts), everything, everything[:0])
        return parts

    def digests(self) -> dict[str, str]:
        """Short names for the data, the labels and the folds, which change when those do."""
        cohort = self.cohort
        data = [
            [file.sha256 for file in member.record.files] or slide_mark(load(member))
            for member in cohort.members
        ]
        folds = [sorted(cohort.slide_ids[at] for at in split.test) for split in self.splits]
        return {
            "data": digest([self.recipe, cohort.slide_ids, data]),
            "labels": digest(cohort.rows),
            "splits": digest(folds),
        }


def load(member: Member) -> Tensors:
    try:
        return member.load()
    except SlideError as error:
        raise Refused(f"{member.record.slide_id} cannot be read: {error}") from error


def plan_study(sources: Sources, protocol: Protocol) -> Study:
    """Open the inputs, label them and split them, or refuse."""
    options = sources.label_options
    given = options.split_column is not None
    chosen = {
        "--test": bool(sources.test),
        "--split-column": given,
        "--split-by site": protocol.split_by == "site",
    }
    if sum(chosen.values()) > 1:
        names = " and ".join(name for name, used in chosen.items() if used)
        raise Refused(f"{names} each decide what is held out. Pass one of them.")
    if sources.test_labels and not sources.test:
        raise Refused("--test-labels labels an external test set. Name that set with --test.")

    def opened(paths: Sequence[Path]) -> Collection:
        return open_collection(
            paths, assume_compatible=sources.assume_compatible, label_map=options.label_map
        )

    training = opened(sources.inputs)
    if not sources.test:
        cohort = label_slides(training.members, sources.labels, options, protocol)
        kind = "split column" if given else f"cross-validation by {protocol.split_by}"
        return Study(cohort, training.recipe, plan_splits(cohort, protocol, given=given), kind)

    testing = opened(sources.test)
    recipes = {"the training set": training.recipe, "the test set": testing.recipe}
    recipe = join(recipes, assume_compatible=sources.assume_compatible)
    floor = recipe.clustering.min_tiles if recipe.clustering else 1
    training, testing = training.folded(floor), testing.folded(floor)
    carried = any(member.record.label for member in testing.members)
    test_table = sources.test_labels or (None if carried else sources.labels)
    cohort = label_slides(training.members, sources.labels, options, protocol)
    external = label_slides(testing.members, test_table, options, protocol)
    splits = external_splits(cohort, external, protocol)
    return Study(cohort + external, recipe, splits, "external test set")


def check_twins(study: Study, marks: Sequence[int]) -> None:
    """Notice one slide that is both learnt from and scored, under two names."""
    twins: set[str] = set()
    for split in study.splits:
        learnt = {marks[at] for at in split.train}
        twins.update(study.cohort.slide_ids[at] for at in split.test if marks[at] in learnt)
    if not twins:
        return
    problem = f"The held-out slides {listed(sorted(twins))} have the features of training slides"
    if study.kind == "external test set":
        raise Refused(f"{problem}. Remove them from one of the two sets.")
    log.warning(f"{problem}, under other patients. Scores are too high unless you remove them.")


def check_encoder_is_blind(study: Study) -> None:
    """Refuse to score a patient whose label adapted the encoder."""
    seen = [bool(member.record.details.get(ENCODER_SAW)) for member in study.cohort.members]
    if leaked := _scored_with_patients_of(study, seen):
        raise Refused(
            f"The MoVL run behind these features was trained on the patients of {len(leaked)} "
            f"slides that would be scored ({listed(leaked)}). Train MoVL on other patients, or "
            "hold out only patients that it did not see with --test or --split-column."
        )


def check_guide_is_blind(study: Study, marks: Sequence[int], guide: ModelFile) -> None:
    """Refuse to score a patient whose label the guide has seen."""
    cohort, slides = study.cohort, seen_slides(guide)
    seen = [
        mark in slides or patient_mark(str(row.patient)) in guide.patients
        for mark, row in zip(marks, cohort.rows, strict=True)
    ]
    if leaked := _scored_with_patients_of(study, seen):
        raise Refused(
            f"The guide of these bags was trained on the patients of {len(leaked)} slides that "
            f"would be scored ({listed(leaked)}). Train on the "
            "features with --guided, or hold out only other patients with --test or --split-column."
        )


def _scored_with_patients_of(study: Study, seen: Sequence[bool]) -> list[str]:
    cohort = study.cohort
    scored = np.unique(np.concatenate([split.test for split in study.splits]))
    leaked = scored[np.isin(cohort.patients[scored], cohort.patients[list(seen)])]
    return [cohort.slide_ids[at] for at in leaked]
