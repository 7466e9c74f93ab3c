"""Bringing new input to a trained model, by repeating the steps that made its training data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused
from formats.files import digest
from formats.model import ModelFile
from formats.pack import is_pack
from formats.recipe import Embedding, EmbeddingPrecision, Recipe, Tiling, join
from toolkit.cohort.collection import Collection
from toolkit.cohort.combining import combine
from toolkit.cohort.opening import open_input
from toolkit.slides.options import Reading

if TYPE_CHECKING:
    from torch import nn

    from toolkit.embedding.encoder import Encoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewData:
    """What to predict on. What is made from it on the way lies in `scratch`.

    `encoder` says where the run's weights are now. They must have the same hash.
    """

    inputs: Sequence[Path]
    scratch: Path
    reading: Reading
    encoder: "str | nn.Module | Encoder | None"
    device: str
    assume_compatible: bool

    def embed(
        self,
        source: Sequence[Path],
        out: Path,
        encoder: "str | Encoder",
        *,
        trained_in: str,
        tiling: Tiling | None,
        expected: Embedding | None = None,
    ) -> Dataset:
        """The features of slides, which need `tiling`, or of tiles.

        `out` may hold other calls' slides too, and those are no part of the result.
        """
        from toolkit.embedding import step

        # Which 16-bit precision works depends on the machine, so `auto` chooses again.
        kept: dict[str, EmbeddingPrecision] = {"fp32": "fp32", "int8": "int8"}
        summary = step.embed(
            source,
            out,
            encoder=encoder,
            expected=expected,
            precision=kept.get(trained_in, "auto"),
            tiling=tiling,
            reading=self.reading if tiling else Reading(),
            device=self.device,
        )
        return Dataset(out, only=[record.slide_id for record in summary.records])


def replay(model: ModelFile, new: NewData) -> Collection:
    """Slides, tiles, features or bags as the model's training data was made, or a refusal.

    The result is bags if the model's recipe clusters, and features if not.
    """
    recipe = model.metadata.recipe
    slides = [path for path in new.inputs if not is_dataset(path) and not is_pack(path)]
    sources = [[path] for path in new.inputs if path not in slides]
    if slides:
        sources.append(slides)
    parts = {"the run": Collection("bags" if recipe.clustering else "features", recipe, [])}
    for number, source in enumerate(sources):
        made = _prepare(model, source, new, new.scratch / str(number), are_slides=source is slides)
        parts[str(source[0])] = open_input(made)
    whole = combine(parts, assume_compatible=new.assume_compatible)
    for name, part in parts.items():
        _warn_of_another_sample(name, part.recipe.tiling, recipe.tiling)
    return whole


def _warn_of_another_sample(name: str, found: Tiling | None, trained: Tiling | None) -> None:
    if found and trained and found.max_tiles != trained.max_tiles:
        now, then = (
            f"--max-tiles {tiling.max_tiles}" if tiling.max_tiles else "every tile"
            for tiling in (found, trained)
        )
        log.warning(
            f"{name} was made with {now}, and the model's training data with {then}. Scores can "
            "shift with the number of tiles. To repeat the model's setting, give the slides."
        )


def _prepare(
    model: ModelFile, source: Sequence[Path], new: NewData, work: Path, *, are_slides: bool
) -> Path | Dataset:
    recipe, path = model.metadata.recipe, source[0]
    dataset = Dataset(path) if is_dataset(path) else None
    kind: str = dataset.kind if dataset else "bags"  # a pack
    if are_slides:
        kind = "slides"

    def check(wanted: Recipe, found: Recipe) -> None:
        join({"the run": wanted, str(path): found}, assume_compatible=new.assume_compatible)

    if kind == "bags":
        if not recipe.clustering:
            raise Refused(f"The run needs every tile, and {path} holds bags. Give it features.")
        return dataset or path
    if dataset is None or kind == "tiles":
        if not recipe.embedding or not recipe.tiling:
            raise Refused(
                f"The run was trained on imported features, so it cannot repeat how they were "
                f"made from {kind} such as {path}. Extract features with the same tool and "
                "settings, `toolkit import` them, and predict on that dataset."
            )
        if dataset:
            check(Recipe(tiling=recipe.tiling), dataset.recipe)
        from toolkit.workflows.embed import resolve_encoder

        dataset = new.embed(
            source,
            work / "features",
            resolve_encoder(recipe.embedding.encoder if new.encoder is None else new.encoder),
            trained_in=recipe.embedding.precision,
            tiling=recipe.tiling if are_slides else None,
            expected=recipe.embedding,
        )
    if not (clustering := recipe.clustering):
        return dataset
    from toolkit.workflows.cluster import cluster_dataset

    check(replace(recipe, clustering=None), dataset.recipe)
    guide = model.as_guide() if clustering.guide else None
    unguided = replace(clustering, guide=None, min_tiles=1)
    # Separate imports may take turns in one work folder, and cannot share a dataset.
    bags = work / f"bags-{digest([dataset.recipe, clustering])[:8]}"
    cluster_dataset(dataset, {bags: unguided}, guide, new.assume_compatible)
    return Dataset(bags, only=dataset.records)
