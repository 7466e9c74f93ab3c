"""`embed`, with `encoders` and `fetch` for its weights."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, require_exists
from formats.recipe import Embedding, EmbeddingPrecision, Recipe, Tiling
from formats.run import is_run, read_model
from toolkit.batch.summary import Summary
from toolkit.embedding import step
from toolkit.embedding.presets import CLIP_PRESETS, PRESETS
from toolkit.models.movl.settings import MOVL
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.slides.options import Reading
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import (
    BatchOptions,
    check_choice,
    reading_from,
    refuse_input_as_output,
    tiling_from,
)
from toolkit.workflows.recipes import SharedRecipe, read_recipe
from toolkit.workflows.sealed import opens_packs

if TYPE_CHECKING:
    from torch import nn

    from toolkit.embedding.encoder import Encoder

DEFAULT_ENCODER = "resnet50-trunc"


@opens_packs
@takes_options(Tiling, Reading, BatchOptions)
def embed(
    inputs: Paths,
    out: StrPath,
    *,
    encoder: "StrPath | nn.Module | Encoder | None" = None,
    recipe: StrPath | None = None,
    precision: EmbeddingPrecision | None = None,
    device: str = "auto",
    tiling: Tiling | None = None,
    reading: Reading | None = None,
    magnification: float | None = None,
    **options: Any,
) -> Summary:
    """Turn a tile dataset, or slides, into features. Both routes give the same ones.

    `encoder` is a name, a folder or a torch module, and by default resnet50-trunc. With `recipe`,
    the settings are that file's, model's or dataset's, and `encoder` says where its weights are.
    """
    batch, paths, folder = with_options(BatchOptions(), options), as_paths(inputs), as_path(out)
    check_choice("--precision", precision or "auto", EmbeddingPrecision)
    refuse_input_as_output(paths, folder)
    for path in paths:
        if not path.is_symlink():
            require_exists(path)
    asked, expected = tiling_from(tiling, magnification, options), None
    if recipe is not None:
        shared = read_recipe(recipe)
        expected = _embedding_of(shared)
        if paths and is_dataset(paths[0]):
            tiles = Dataset(paths[0]).require("tiles")
            shared.require(tiles.recipe, tiles.path)
        else:
            asked = tiling_from(tiling or shared.recipe.tiling, magnification, options)
            shared.require(Recipe(tiling=asked), "this call")
    if encoder is None:
        encoder = expected.encoder if expected else DEFAULT_ENCODER
    summary = step.embed(
        paths,
        folder,
        encoder=resolve_encoder(encoder),
        expected=expected,
        precision=precision or (expected.precision if expected else "auto"),
        device=device,
        tiling=asked,
        reading=reading_from(reading, options),
        **batch.for_runner,
    )
    return batch.with_max_failed(summary)


def _embedding_of(shared: SharedRecipe) -> Embedding:
    if shared.recipe.imported:
        raise Refused(
            f"The features behind {shared.path} were imported, so `embed` cannot repeat them. "
            "Extract yours with the same tool and settings, and `toolkit import` them."
        )
    if not shared.recipe.embedding or not shared.recipe.tiling:
        raise Refused(f"{shared.path} names no encoder. Take the recipe from features or bags.")
    return shared.recipe.embedding


@opens_packs
def fetch(encoders: str | Sequence[str] = DEFAULT_ENCODER) -> dict[str, str]:
    """Download encoders' weights into HF_HOME ahead of time. Returns the hash of each."""
    from toolkit.embedding.registry import load_encoder

    names = [encoders] if isinstance(encoders, str) else encoders
    found = {name: resolve_encoder(name) for name in names}
    return {n: (load_encoder(e) if isinstance(e, str) else e).weights for n, e in found.items()}


def encoders() -> list[dict[str, Any]]:
    """The named encoders. `tried` says whether their real weights have been run in the tests."""
    presets = PRESETS | {name: preset for name, (_, preset) in CLIP_PRESETS.items()}
    shown = ("width", "licence", "gated", "tried", "repository")
    return [{"name": name} | {key: getattr(p, key) for key in shown} for name, p in presets.items()]


def resolve_encoder(given: "StrPath | nn.Module | Encoder") -> "str | Encoder":
    """A module is wrapped, and a MoVL run (`RUN` or `RUN@BACKBONE`) is loaded.

    Any other name is left to the registry.
    """
    if not isinstance(given, str | os.PathLike):
        from toolkit.embedding.encoder import Encoder
        from toolkit.embedding.from_module import as_encoder

        return given if isinstance(given, Encoder) else as_encoder(given)
    name = str(given)
    if isinstance(given, Path) and given.is_dir() and given.name == name:
        name = f"./{name}"  # a folder, even if an encoder has its name
    before_at, _, after_at = name.partition("@")
    for run, backbone in ((name, ""), (before_at, after_at)):  # a run's own path may have an @
        if is_run(as_path(run)):
            from toolkit.models.movl.adapted import load_adapted

            return load_adapted(read_model(as_path(run)), as_path(run), backbone or None).encoder()
    if name == MOVL:
        raise Refused("The encoder was adapted by MoVL. Say where that run is, with --encoder.")
    return name
