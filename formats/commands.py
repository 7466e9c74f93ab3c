"""The commands that bring a dataset up to date, for messages."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from formats.recipe import Recipe

_MOST_SLIDES_NAMED = 20
# A recipe holds no paths, so it cannot say where these are.
_UNNAMED_ENCODERS = {"local": "ENCODER_FOLDER", "movl": "MOVL_RUN", "module": "YOUR_MODULE"}


def step_command(source: Path, out: Path, recipe: Recipe) -> str:
    """The `embed` or `cluster` call that makes `out` from `source` again, with its own settings."""
    words: list[object] = [source, "--out", out, "--recipe", out]
    if recipe.clustering:
        assumes = recipe.clustering.guide and recipe.assumed
        return _command("cluster", *words, *(["--assume-compatible"] if assumes else []))
    if place := recipe.embedding and _UNNAMED_ENCODERS.get(recipe.embedding.encoder):
        words += ["--encoder", place]
    return _command("embed", *words)


def remove_command(datasets: Iterable[Path], slide_ids: Iterable[str]) -> str:
    named = sorted(slide_ids)
    options = [word for name in named[:_MOST_SLIDES_NAMED] for word in ("--slide", name)]
    more = f" (the first {_MOST_SLIDES_NAMED})" if len(named) > _MOST_SLIDES_NAMED else ""
    return _command("remove", *datasets, *options) + more


def _command(*words: object) -> str:
    return f"`toolkit {shlex.join(map(str, words))}`"
