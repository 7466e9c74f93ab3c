"""Several datasets and packs as one checked list of slides."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from formats.bag import Bag
from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.pack import Pack
from formats.recipe import Recipe, join
from formats.records import Kind, Record
from formats.tensors import Tensors
from toolkit.cohort.classes import check_classes
from toolkit.cohort.twins import find_twins
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import tcga_patient
from toolkit.tables.labels import Label, read_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """A slide. `load` gives its tensors, if its record is ok, or raises SlideError."""

    record: Record
    load: Callable[[], Tensors]
    origin: Path


@dataclass(frozen=True)
class Collection:
    kind: Kind
    recipe: Recipe
    members: list[Member]

    def folded(self, min_tiles: int) -> "Collection":
        """The bags with no prototype under `min_tiles` tiles. Smaller slides become empty."""
        clustering = self.recipe.clustering
        if clustering is None or min_tiles <= 1:
            return self
        floor = replace(clustering, min_tiles=max(min_tiles, clustering.min_tiles))
        members = [_fold(member, min_tiles) for member in self.members]
        return Collection(self.kind, replace(self.recipe, clustering=floor), members)

    def labelled(self, table: Path | None, options: LabelOptions | None = None) -> "Collection":
        """With a table's labels in place of those carried. Patients and sites add to theirs."""
        ids = [member.record.slide_id for member in self.members]
        given = read_labels(table, ids, options).by_slide if table else {}
        members = []
        for member in self.members:
            own = member.record
            row = given.get(own.slide_id, Label(label=None if table else own.label))
            patient = row.patient or own.case_id or tcga_patient(own.slide_id)
            members.append(
                _edit(member, label=row.label, case_id=patient, site=row.site or own.site)
            )
        return Collection(self.kind, self.recipe, members)


def open_collection(
    paths: Sequence[Path],
    *,
    assume_compatible: bool = False,
    label_map: Mapping[str, str] | None = None,
    merging: bool = False,
) -> Collection:
    """Open feature datasets, or bag datasets and packs, that were made the same way.

    With several inputs, or when `merging`, a pack's ids become `site/id`, classes are compared
    between sites, and a slide that arrives twice is kept once.
    """
    if not paths:
        raise Refused("No input was given. Name a dataset or a pack.")
    joining = merging or len(paths) > 1
    parts = {str(path): _open(path, qualify=joining) for path in paths}
    if len({part.kind for part in parts.values()}) > 1:
        raise Refused(f"{', '.join(parts)} mix features and bags. Cluster the features first.")
    kind = next(iter(parts.values())).kind
    recipes = {name: part.recipe for name, part in parts.items()}
    recipe = join(recipes, assume_compatible=assume_compatible)
    members = [_relabel(m, label_map or {}) for part in parts.values() for m in part.members]
    if joining:
        check_classes([(_site(m), str(m.origin), m.record.label) for m in members])
        members = _without_twins(members) if kind == "bags" else members
        members = _one_per_id(members)
    floor = recipe.clustering.min_tiles if recipe.clustering else 1
    return Collection(kind, recipe, members).folded(floor)


def _open(path: Path, *, qualify: bool) -> Collection:
    if not path.is_file():
        dataset = Dataset(path).require("features", "bags")

        def load(record: Record) -> Tensors:
            bags = dataset.kind == "bags"
            return dataset.bag(record).tensors() if bags else dataset.tensors(record)

        members = [Member(r, partial(load, r), path) for r in dataset.records.values()]
        return Collection(dataset.kind, dataset.recipe, members)
    pack = Pack(path).require_whole()
    prefix = f"{pack.index.site}/" if qualify else ""
    members = [
        Member(
            replace(r, slide_id=prefix + r.slide_id, case_id=r.case_id and prefix + r.case_id),
            pack.bags[r.slide_id].tensors,
            path,
        )
        for r in pack.records.values()
    ]
    return Collection("bags", pack.recipe, members)


def _site(member: Member) -> str:
    return member.record.site or str(member.origin)


def _edit(member: Member, **fields: object) -> Member:
    return Member(replace(member.record, **fields), member.load, member.origin)


def _relabel(member: Member, label_map: Mapping[str, str]) -> Member:
    label = member.record.label or ""
    return _edit(member, label=label_map[label] or None) if label in label_map else member


def _fold(member: Member, min_tiles: int) -> Member:
    record = member.record
    if record.status == "ok" and record.n_tiles < min_tiles:
        message = f"It has {record.n_tiles} tiles, and a bag here needs {min_tiles} (--min-tiles)."
        return _edit(member, status="empty", n_tiles=0, message=message)
    return Member(
        record, lambda: Bag.from_tensors(member.load()).folded(min_tiles).tensors(), member.origin
    )


def _without_twins(members: list[Member]) -> list[Member]:
    usable = [index for index, member in enumerate(members) if member.record.status == "ok"]
    try:
        means = [Bag.from_tensors(members[index].load()).mean() for index in usable]
    except SlideError as error:
        raise Refused(str(error)) from error
    kept = dict(enumerate(members))
    same_patient: dict[str | None, str | None] = {}
    for twin in find_twins([members[index].record.n_tiles for index in usable], means):
        first, second = usable[twin.first], usable[twin.second]
        if first not in kept or second not in kept:
            continue
        a, b = kept[first].record, kept[second].record
        names = f"{a.slide_id} in {kept[first].origin} and {b.slide_id} in {kept[second].origin}"
        if not twin.identical:
            log.warning(f"{names} are nearly equal, and may be one slide. Both are kept.")
            continue
        if a.label and b.label and a.label != b.label:
            raise Refused(
                f"{names} are the same slide, labelled {a.label} and {b.label}. Correct one label."
            )
        log.warning(f"{names} are the same slide. It is kept once.")
        kept[first] = _edit(kept[first], label=a.label or b.label, case_id=a.case_id or b.case_id)
        del kept[second]
        if a.case_id and b.case_id:  # one slide means one patient, whose slides share a fold
            old, new = (same_patient.get(case, case) for case in (b.case_id, a.case_id))
            same_patient = {k: new if v == old else v for k, v in same_patient.items()} | {old: new}
    return [
        _edit(member, case_id=same_patient.get(member.record.case_id, member.record.case_id))
        for member in kept.values()
    ]


def _one_per_id(members: list[Member]) -> list[Member]:
    by_id: dict[str, Member] = {}
    for member in members:
        slide_id = member.record.slide_id
        other = by_id.setdefault(slide_id, member)
        if other is member or member.record.status != "ok":
            continue
        if other.record.status == "ok":
            raise Refused(
                f"{other.origin} and {member.origin} each have a slide {slide_id}. If they are "
                "from two sites, pack each with its own --site. Otherwise leave one out."
            )
        by_id[slide_id] = member
    return list(by_id.values())
