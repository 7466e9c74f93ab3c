"""Bringing new input to a trained model, by repeating the steps that made its training data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused
from formats.pack import is_pack
from formats.recipe import Recipe, join
from toolkit.cohort.collection import Collection, open_collection
from toolkit.slides.options import DEFAULT_READING, Reading


@dataclass(frozen=True)
class NewData:
    """What to predict on. What is made from it on the way lies in `scratch`.

    `encoder` says where the run's weights are now. They must have the same hash.
    """

    inputs: Sequence[Path]
    scratch: Path
    reading: Reading = DEFAULT_READING
    encoder: str | None = None
    device: str = "auto"
    assume_compatible: bool = False


def replay(recipe: Recipe, new: NewData, guide: Path | None = None) -> Collection:
    """Slides, tiles, features or bags as `recipe` would have made them, or a refusal.

    The result is bags if the recipe clusters, and features if not. `guide` is the run that holds
    the recipe's guide, if it has one.
    """
    slides = [path for path in new.inputs if not is_dataset(path) and not is_pack(path)]
    sources = [[path] for path in new.inputs if path not in slides] + ([slides] if slides else [])
    upstream = replace(recipe, clustering=None)

    def check(wanted: Recipe, found: Recipe, name: object) -> None:
        join({"the run": wanted, str(name): found}, assume_compatible=new.assume_compatible)

    ready = []
    for number, source in enumerate(sources):
        path, work = source[0], new.scratch / str(number)
        kind = "slides" if source is slides else "bags" if path.is_file() else Dataset(path).kind
        if kind in ("slides", "tiles"):
            if not recipe.embedding or not recipe.tiling:
                raise Refused(
                    f"The run was trained on imported features, so it cannot repeat how they were "
                    f"made from {kind} such as {path}. Extract features with the same tool and "
                    "settings, `toolkit import` them, and predict on that dataset."
                )
            if kind == "tiles":
                check(Recipe(tiling=recipe.tiling), Dataset(path).recipe, path)
            from toolkit.embedding.step import embed

            embed(
                source,
                path := work / "features",
                encoder=new.encoder or recipe.embedding.encoder,
                weights=recipe.embedding.weights,
                precision="fp32" if recipe.embedding.precision == "fp32" else "auto",
                tiling=recipe.tiling if kind == "slides" else None,
                reading=new.reading if kind == "slides" else DEFAULT_READING,
                device=new.device,
            )
        if kind != "bags" and (clustering := recipe.clustering):
            from toolkit.prototypes.step import cluster

            check(upstream, Dataset(path).recipe, source[0])
            features, path = path, work / "bags"
            cluster(
                features,
                path,
                k=clustering.k,
                normalize=clustering.normalize,
                seed=clustering.seed,
                guide=guide if clustering.guide else None,
                assume_compatible=new.assume_compatible,
            )
        elif kind == "bags" and not recipe.clustering:
            raise Refused(f"The run needs every tile, and {path} holds bags. Give it features.")
        ready.append(path)

    parts = {str(path): open_collection([path]) for path in ready}
    members = [member for part in parts.values() for member in part.members]
    joined = join(
        {"the run": recipe} | {name: part.recipe for name, part in parts.items()},
        assume_compatible=new.assume_compatible,
    )
    collection = Collection("bags" if recipe.clustering else "features", joined, members)
    return collection.folded(recipe.clustering.min_tiles if recipe.clustering else 1)
