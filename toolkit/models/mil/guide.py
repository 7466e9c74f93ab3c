"""The second pass: a first model scores every tile, and the most telling ones join the bag."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from formats.errors import Refused
from formats.recipe import Clustering, Recipe, join
from formats.tensors import Array
from toolkit.batch.devices import torch_threads
from toolkit.models.mil.batch import Batch
from toolkit.models.mil.classifier import Classifier
from toolkit.models.runs import ModelFile, model_from_tensors, read_model

#: The copy of its guide that a guided bag dataset keeps.
GUIDE_FILE = "guide.safetensors"
EXEMPLARS = 16
TILES_AT_ONCE = 256
_INNER = "guide."


class Guide:
    """A slide model that picks exemplar tiles. It runs on the CPU, so that every site agrees."""

    def __init__(self, model: ModelFile) -> None:
        self.model, self.classifier = model, Classifier.load(model)
        if self.classifier.settings.network == "paper-mixer":
            raise Refused("The paper preset cannot score single tiles. Use a default-preset run.")
        clustering = model.card.recipe.clustering
        self.normalize = clustering is not None and clustering.normalize

    def fitting(self, features: Recipe, name: object, *, assume_compatible: bool) -> Recipe:
        """The features' recipe, with what was assumed. Refuses features unlike the guide's."""
        upstream = structs.replace(self.model.card.recipe, clustering=None)
        sides = {str(name): features, "the guide": upstream}
        return structs.replace(
            features, assumed=join(sides, assume_compatible=assume_compatible).assumed
        )

    def guiding(self, clustering: Clustering) -> Clustering:
        """The same settings for bags that this guide adds to."""
        if clustering.normalize and not self.normalize:
            raise Refused("The guide learnt from features as they are. Leave out --normalize.")
        return structs.replace(clustering, normalize=self.normalize, guide=self.model.hash)

    def leave_copies(self, datasets: Iterable[Path]) -> None:
        """Keep the guide with its bags: training on them needs to know whom it saw."""
        for dataset in datasets:
            if self.model.patients or not (dataset / GUIDE_FILE).exists():
                self.model.write(dataset / GUIDE_FILE)

    def one_thread(self) -> AbstractContextManager[None]:
        """Slides are the parallel unit, and the choice must not depend on the core count."""
        return torch_threads(1)

    def exemplars(self, features: Array) -> Array:
        return self.pick(features)[0]

    def pick(self, features: Array) -> tuple[Array, Array]:
        """Features and numbers of up to EXEMPLARS tiles: each class's most telling, in turn."""
        tiles = torch.from_numpy(features).float()
        if self.normalize:
            tiles = torch.nn.functional.normalize(tiles, dim=1)
        logits = torch.cat([self._logits(piece) for piece in tiles.split(TILES_AT_ONCE)])
        evidence = logits - logits.mean(dim=1, keepdim=True)
        ranked = np.argsort(-evidence.numpy(), axis=0, kind="stable")[:EXEMPLARS]
        chosen = list(dict.fromkeys(ranked.ravel().tolist()))[:EXEMPLARS]
        return tiles[chosen].numpy(), np.array(chosen, np.int32)

    @torch.no_grad()
    def _logits(self, tiles: torch.Tensor) -> torch.Tensor:
        """Each tile is scored as a slide of its own."""
        alone = torch.eye(len(tiles), dtype=torch.bool)
        batch = Batch(self.classifier.scaler(tiles), torch.ones(len(tiles)), alone)
        logits: torch.Tensor = self.classifier.network(batch).logits
        return logits


def with_guide(model: ModelFile, guide: ModelFile) -> ModelFile:
    """The model with its guide inside, so that one file can repeat both passes."""
    inner = replace(guide, patients=frozenset()).tensors()
    weights = model.weights | {_INNER + name: array for name, array in inner.items()}
    patients = model.patients | {_INNER + mark for mark in guide.patients}
    return ModelFile(model.card, weights, patients)


def read_guide(run: Path) -> ModelFile:
    """The model with which a run guides: its own or, if it was guided itself, its guide."""
    model = read_model(run)
    inner = {n.removeprefix(_INNER): a for n, a in model.weights.items() if n.startswith(_INNER)}
    if not inner:
        return model
    patients = {mark.removeprefix(_INNER) for mark in model.patients if mark.startswith(_INNER)}
    return replace(model_from_tensors(inner, run), patients=frozenset(patients))
