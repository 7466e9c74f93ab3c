"""What each fold's model is fed: bags or features, and exemplars from that fold's own guide."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from formats.errors import Refused
from toolkit.batch.progress import Progress
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.guide import Guide


class SlideLoader:
    """A cohort's slides by number, each checked once. With `mean_only`, each is one vector."""

    def __init__(self, entries: Sequence[SlideEntry], *, dim: int, mean_only: bool) -> None:
        self._entries = entries
        self._means = torch.empty(len(entries), 1, dim) if mean_only else None
        self.fingerprints: list[Fingerprint] = []
        for index, entry in enumerate(entries):
            slide = Instances.from_tensors(tensors := entry.tensors())
            self.fingerprints.append(Fingerprint.of_slide(tensors))
            if not np.isfinite(self.fingerprints[-1].sketch).all():
                raise Refused(f"{entry.record.slide_id} has non-finite features. Make it again.")
            if self._means is not None:
                self._means[index] = slide.mean()

    def __getitem__(self, index: int) -> Instances:
        entry = self._entries[index]
        if self._means is None:
            return Instances.from_tensors(entry.tensors())
        return Instances(self._means[index], torch.tensor([float(entry.record.n_tiles)]))


def pick_exemplars(
    features: Sequence[SlideEntry], guides: Mapping[str, Guide]
) -> dict[str, list[torch.Tensor]]:
    """Each guide's exemplars for each slide, in one pass over the features."""
    picked: dict[str, list[torch.Tensor]] = {name: [] for name in guides}
    costs = {str(number): entry.record.n_tiles for number, entry in enumerate(features)}
    progress = Progress("exemplars", costs)
    for number, entry in enumerate(features if guides else ()):
        tiles = entry.tensors()["features"]
        for name, guide in guides.items():
            picked[name].append(torch.from_numpy(guide.pick(tiles)[0]))
        progress.advance(str(number), tiles=len(tiles), share=1, finished=True)
    progress.close()
    return picked
