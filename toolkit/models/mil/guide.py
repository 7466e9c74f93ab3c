"""The second pass: a first model scores every tile, and the highest-scoring ones join the bag."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from formats.dataset import GUIDE
from formats.errors import Refused
from formats.model import ModelFile
from formats.recipe import Clustering, Recipe, join
from formats.tensors import Array
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.tile_values import values_alone

EXEMPLARS = 16


class Guide:
    """A slide model that picks exemplar tiles. It runs on the CPU, so that every site agrees."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.model = file, SlideModel.load(file)
        if self.model.head.fixed_rows:
            preset = self.model.head.preset
            raise Refused(f"The {preset} preset cannot score single tiles. Use the default preset.")
        clustering = file.metadata.recipe.clustering
        self.normalize = clustering is not None and clustering.normalize

    def check_recipe(self, features: Recipe, name: object, *, assume_compatible: bool) -> Recipe:
        """The features' recipe, with what was assumed. Refuses features unlike the guide's."""
        upstream = structs.replace(self.file.metadata.recipe, clustering=None)
        sides = {str(name): features, "the guide": upstream}
        return structs.replace(
            features, assumed=join(sides, assume_compatible=assume_compatible).assumed
        )

    def adapt_clustering(self, clustering: Clustering) -> Clustering:
        """The same settings for bags that this guide adds to."""
        if clustering.normalize and not self.normalize:
            raise Refused("The guide learnt from features as they are. Leave out --normalize.")
        return structs.replace(clustering, normalize=self.normalize, guide=self.file.hash)

    def copy_into(self, datasets: Iterable[Path]) -> None:
        """Keep the guide with its bags: training on them needs to know whom it saw."""
        for dataset in datasets:
            if self.file.patients or not (dataset / GUIDE).exists():
                self.file.write(dataset / GUIDE)

    def pick(self, features: Array) -> tuple[Array, Array]:
        """Features and numbers of up to EXEMPLARS tiles: each class's highest, in turn."""
        tiles = torch.from_numpy(features).float()
        if self.normalize:
            tiles = torch.nn.functional.normalize(tiles, dim=1)
        evidence = values_alone(self.model, tiles.numpy())
        if len(self.model.targets.tasks[0].outputs) == 1:  # both ends of a scale are of interest
            evidence = np.hstack([evidence, -evidence])
        ranked = np.argsort(-evidence, axis=0, kind="stable")[:EXEMPLARS]
        chosen = list(dict.fromkeys(ranked.ravel().tolist()))[:EXEMPLARS]
        return tiles[chosen].numpy(), np.array(chosen, np.int32)
