"""What each fold's model is fed: bags or features, and exemplars from that fold's own guide."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from formats.dataset import Dataset
from formats.errors import Refused
from formats.files import digest
from formats.recipe import Clustering
from formats.tensors import Tensors
from toolkit.batch.progress import Progress
from toolkit.cohort.collection import Member, open_collection
from toolkit.cohort.study import Study, load
from toolkit.models.marks import slide_mark
from toolkit.models.mil.batch import Slide
from toolkit.models.mil.fit import MAX_HELD_BYTES
from toolkit.models.mil.guide import GUIDE_FILE, Guide, read_guide
from toolkit.models.runs import ModelFile


class Inputs:
    """A cohort's slides by number. Those that do not fit in memory are read each time."""

    def __init__(self, members: Sequence[Member], *, averaged: bool = False) -> None:
        self._members, self._averaged = members, averaged
        self._held: dict[int, Slide] = {}
        self.marks: list[int] = []
        held_bytes = 0
        for index, member in enumerate(members):
            tensors = load(member)
            self.marks.append(slide_mark(tensors))
            slide = self._slide(tensors)
            if not slide.vectors.isfinite().all():
                raise Refused(f"{member.record.slide_id} has non-finite features. Make it again.")
            if (held_bytes := held_bytes + slide.vectors.nbytes) <= MAX_HELD_BYTES:
                self._held[index] = slide

    def __getitem__(self, index: int) -> Slide:
        return self._held.get(index) or self._slide(self._members[index].load())

    def _slide(self, tensors: Tensors) -> Slide:
        slide = Slide.from_tensors(tensors)
        return slide.averaged() if self._averaged else slide


def cluster_members(members: Sequence[Member], clustering: Clustering, out: Path) -> list[Member]:
    """The bags of slides that were given as features. They are kept under `out` for a rerun."""
    from toolkit.prototypes.step import cluster

    bags: dict[tuple[Path, str], Member] = {}
    for number, origin in enumerate(dict.fromkeys(member.origin for member in members)):
        folder = out / f"{number}-{digest([Dataset(origin).recipe, clustering])[:8]}"
        cluster(
            origin, folder, k=clustering.k, normalize=clustering.normalize, seed=clustering.seed
        )
        bags |= {(origin, bag.record.slide_id): bag for bag in open_collection([folder]).members}
    return [bags[member.origin, member.record.slide_id] for member in members]


def pick_exemplars(
    features: Sequence[Member], guides: Mapping[str, Guide]
) -> dict[str, list[torch.Tensor]]:
    """Each guide's exemplars for each slide, in one pass over the features."""
    picked: dict[str, list[torch.Tensor]] = {name: [] for name in guides}
    costs = {str(number): member.record.n_tiles for number, member in enumerate(features)}
    progress = Progress("exemplars", costs)
    for number, member in enumerate(features if guides else ()):
        tiles = load(member)["features"]
        for name, guide in guides.items():
            picked[name].append(torch.from_numpy(guide.exemplars(tiles)))
        progress.advance(str(number), tiles=len(tiles), share=1, finished=True)
    progress.close()
    return picked


def find_guide(study: Study, run: Path | None) -> ModelFile | None:
    """The guide behind guided bags: from `run`, or the copy that their dataset keeps."""
    wanted = study.recipe.clustering.guide if study.recipe.clustering else None
    if wanted is None:
        if run is not None:
            raise Refused(
                "--guide names the guide behind guided bags, and these are not guided. Make them "
                "with `toolkit cluster --guide RUN`, and pack them with their exemplars."
            )
        return None
    copies = dict.fromkeys(member.origin / GUIDE_FILE for member in study.cohort.members)
    candidates = [run] if run is not None else [path for path in copies if path.is_file()]
    matches = [guide for guide in map(read_guide, candidates) if guide.hash == wanted]
    if not matches:
        raise Refused(
            f"These bags were made with the guide {wanted[:16]}, which is needed to check whom it "
            "saw and to predict. Pass that run with --guide."
        )
    return max(matches, key=lambda guide: len(guide.patients))
