"""Everything that is settled and checked before a slide model is trained. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formats.errors import Refused, listed
from formats.files import digest
from formats.model import Covariate, ModelFile
from formats.recipe import ENCODER_SAW, Recipe, join
from toolkit.batch.memory import cache_budget
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.folds import Split
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import open_collection
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.seen import saw_patient, saw_slides
from toolkit.cohort.sources import Sources
from toolkit.cohort.splits import plan_splits, require_patients, without_unused
from toolkit.paths import as_paths
from toolkit.tasks.covariates import check_units, find_covariate, standardised
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.samples import Samples, choose_task, values_of
from toolkit.tasks.targets import Targets

FINAL = "final"


@dataclass(frozen=True)
class SlideStudy:
    """A cohort of features or bags with its targets and splits. `evaluation` names their kind."""

    samples: Samples
    recipe: Recipe
    targets: Targets
    covariates: tuple[Covariate, ...]
    splits: list[Split]
    evaluation: str

    @property
    def cohort(self) -> Cohort:
        """A row for each slide. The splits number the samples, which may be patients."""
        return self.samples.slides

    @property
    def entries(self) -> list[SlideEntry]:
        return self.samples.entries

    @property
    def cross_validated(self) -> bool:
        return len({split.fold for split in self.splits}) > 1

    @cached_property
    def parts(self) -> dict[str, Split]:
        """Every model to train, by name. Cross-validation ends with one on all slides."""
        parts = {split.name: split for split in self.splits}
        if self.cross_validated:
            everything = np.arange(len(self.samples.members))
            parts[FINAL] = Split(0, len(parts), everything, everything[:0])
        return parts

    def digests(self) -> dict[str, str]:
        """Short names for the data, the labels and the folds, which change when those do."""
        ids = self.cohort.ids
        data = [[f.sha256 for f in e.record.files] or e.fingerprint.exact for e in self.entries]
        folds = [sorted(ids[at] for at in self.samples.slides_of(s.test)) for s in self.splits]
        labels: list[object] = [
            {role: getattr(row, role) for role in ("label", "patient", "site", "split")}
            for row in self.cohort.rows
        ]
        if len(self.targets.tasks) > 1 or not self.targets.specs[0].classes:
            labels.append(self.samples.targets.tolist())
        return {
            "data": digest([self.recipe, ids, data]),
            "labels": digest(labels),
            "splits": digest(folds),
            "covariate_values": digest(self.samples.covariates.tolist()) if self.covariates else "",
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
        scored = self.samples.slides_of(np.unique(np.concatenate([s.test for s in self.splits])))
        leaked = scored[np.isin(patients[scored], patients[np.array(seen, bool)])]
        return [self.cohort.ids[at] for at in leaked]


def plan_study(
    sources: Sources, protocol: Protocol, asked: TaskOptions | None = None
) -> SlideStudy:
    """Open the inputs, label them and split them, or refuse."""
    options, inputs, test = sources.label_options, as_paths(sources.inputs), as_paths(sources.test)
    given, asked = options.split_column is not None, asked or TaskOptions()
    kind = choose_task(asked, has_time_column=options.time_column is not None)
    if options.follow_up and options.label_columns:
        raise Refused(
            "--label-column and --time-column each name what is predicted. Pass one of them."
        )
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
        carries_labels = any(entry.record.label or entry.record.values for entry in testing.entries)
        fallback = None if carries_labels else sources.labels
        tables.append(fallback if sources.test_labels is None else sources.test_labels)

    held = [each.held_in_memory(cache_budget() // len(collections)) for each in collections]
    cohort, entries = label_slides(list(zip(held, tables, strict=True)), options)
    for number, paths in enumerate([inputs, test][: len(collections)]):
        if number not in cohort.sets:
            raise Refused(
                f"{listed(map(str, paths))} has no usable slide with a label. Give --labels TABLE."
            )
    if given:
        used = without_unused(cohort)
        cohort, entries = used, [entries[at] for at in np.searchsorted(cohort.kept, used.kept)]
    cohort.log("train")
    cohort = require_patients(cohort, protocol)

    values = values_of(cohort, entries)
    columns = kind.columns_in(values)
    if not any(row.labels for row in cohort.rows) and not kind.needs_follow_up:
        raise Refused("The input carries follow-up, and no label. Pass --task survival.")
    sole = cohort.summary.target or values.sole_label
    tasks = [kind.for_cohort(values, column, column or sole) for column in columns]
    covariates = tuple(find_covariate(values, name) for name in options.covariates)
    samples = Samples.read(
        cohort, entries, tasks, columns, covariates, asked.level or kind.default_level
    )
    tasks = kind.configured(tasks, np.hsplit(samples.targets, len(tasks)), asked)
    samples.log("train", tasks, covariates)

    targets = Targets(tasks, bool(covariates))
    classes = tasks[0].target.classes if len(tasks) == 1 else ()
    strata = targets.stratify(samples.targets)
    splits = plan_splits(samples.cohort, strata, classes, protocol, given=given)
    _check_splits(samples, targets, splits, each_is_scored=protocol.split_by != "site")
    if test:
        learnt, scored = splits[0].train, splits[0].test
        ids = [samples.cohort.ids[at] for at in scored]
        check_units(
            standardised(covariates, samples.covariates[learnt]), samples.covariates[scored], ids
        )
    study = SlideStudy(samples, recipe, targets, covariates, splits, evaluation)
    study.check_encoder_is_blind()
    return study


def _check_splits(
    samples: Samples, targets: Targets, splits: Sequence[Split], *, each_is_scored: bool
) -> None:
    for task, _, _, own in targets.each(samples.targets):
        if problem := task.unlearnable(own):
            raise Refused(f"The cohort ({listed(samples.cohort.ids, 3)}) has {problem}")
    for split in splits:
        for task, _, _, own in targets.each(samples.targets[split.train]):
            if problem := task.unlearnable(own):
                raise Refused(f"The training part of fold {split.fold} has {problem}")
        for task, _, _, own in targets.each(samples.targets[split.test]):
            if each_is_scored and (problem := task.unscorable(own)):
                ids = listed(samples.cohort.ids[at] for at in split.test)
                raise Refused(f"The held-out part of fold {split.fold} ({ids}) has {problem}")
