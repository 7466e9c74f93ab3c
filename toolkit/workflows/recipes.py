"""`recipe`, and the settings that `embed` and `cluster` take from one, so that sites agree."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from formats.dataset import GUIDE, Dataset, is_dataset
from formats.errors import Refused, require_exists
from formats.files import parse_json, refuse_foreign, write_json
from formats.model import ModelFile
from formats.pack import Pack, is_pack
from formats.recipe import Recipe, RecipeFile, differences
from formats.run import is_run, read_model
from toolkit.models.movl.settings import MOVL
from toolkit.paths import StrPath, as_path
from toolkit.workflows.sealed import opens_packs

_MARK = '"protobag-recipe/'
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class SharedRecipe:
    """A recipe, where it was read, and its guide if that came with it."""

    path: Path
    recipe: Recipe
    guide: ModelFile | None = None

    def require(self, found: Recipe, source: object) -> None:
        """Refuse settings that would not join the recipe's. Only the steps in `found` count."""
        fields = found.fingerprint()
        wanted = {name: v for name, v in self.recipe.fingerprint().items() if name in fields}
        if mismatch := differences({str(self.path): wanted, str(source): fields}):
            raise Refused(
                f"{source} does not follow the recipe, so the results could not be used together:\n"
                f"{mismatch}\nLeave these settings to --recipe, in this step and the earlier ones."
            )


@opens_packs
def write_recipe(path: StrPath, out: StrPath) -> Mapping[str, Any]:
    """Write the settings behind a dataset, pack or model to a small JSON file, and return them.

    The file holds nothing about any slide or patient.
    """
    recipe = read_recipe(path).recipe
    refuse_foreign(file := as_path(out), _MARK, "recipe")
    if file.is_dir():
        raise Refused(f"{file} is a folder. Give --out a file, such as {file / 'recipe.json'}.")
    write_json(file, RecipeFile(recipe=recipe))
    settings: dict[str, Any] = msgspec.to_builtins(recipe)
    return settings


def read_recipe(given: StrPath) -> SharedRecipe:
    """From a recipe file, a run, a packed model, a pack or a dataset."""
    require_exists(path := as_path(given))
    if is_run(path):
        model = read_model(path)
        if model.metadata.model == MOVL:
            raise Refused(
                f"{path} is a MoVL run, which is an encoder. Give it to --encoder, and take the "
                "recipe from the features that it made."
            )
        return SharedRecipe(path, model.metadata.recipe, model.as_guide())
    if is_pack(path):
        return SharedRecipe(path, Pack(path, streamed=True).require_whole().recipe)
    if is_dataset(path):
        guide = ModelFile.read(path / GUIDE) if (path / GUIDE).is_file() else None
        return SharedRecipe(path, Dataset(path).recipe, guide)
    if path.is_file() and path.stat().st_size < _MOST_BYTES:
        document = path.read_bytes()
        if _MARK.encode() in document:
            return SharedRecipe(path, parse_json(document, RecipeFile, "recipe", path).recipe)
    raise Refused(
        f"{path} holds no recipe. Give a file from `toolkit recipe`, a run, a packed model, a "
        "pack or a dataset."
    )
