"""The commands that bring a dataset up to date, for messages."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from formats.recipe import Clustering, Recipe

_MOST_SLIDES_NAMED = 20


def step_command(source: Path, out: Path, recipe: Recipe, *, guide: Path) -> str:
    """The `embed` or `cluster` call that makes `out`, with its recipe, from `source`."""
    options: list[object] = []
    if clustering := recipe.clustering:
        step, usual = "cluster", Clustering()
        options += ["--k", clustering.k] if clustering.k != usual.k else []
        options += ["--seed", clustering.seed] if clustering.seed != usual.seed else []
        options += ["--normalize"] if clustering.normalize else []
        options += ["--guide", guide] if clustering.guide else []
        options += ["--assume-compatible"] if clustering.guide and recipe.assumed else []
    else:
        step, embedding = "embed", recipe.embedding
        assert embedding
        # A recipe holds no paths, so it cannot say where these two are.
        unnamed = {"local": "ENCODER_FOLDER", "movl": "MOVL_RUN"}
        options += ["--encoder", unnamed.get(embedding.encoder, embedding.encoder)]
        options += ["--precision", embedding.precision] if embedding.precision != "auto" else []
    return _command(step, source, "--out", out, *options)


def remove_command(datasets: Iterable[Path], slide_ids: Iterable[str]) -> str:
    named = sorted(slide_ids)
    options = [word for name in named[:_MOST_SLIDES_NAMED] for word in ("--slide", name)]
    more = f" (the first {_MOST_SLIDES_NAMED})" if len(named) > _MOST_SLIDES_NAMED else ""
    return _command("remove", *datasets, *options) + more


def _command(*words: object) -> str:
    return f"`toolkit {shlex.join(map(str, words))}`"
