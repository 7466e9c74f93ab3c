"""How a dataset was made, and which parts of that make two datasets comparable."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from formats.errors import Refused
from formats.version import tag

Positive = Annotated[int, Meta(ge=1)]
Microns = Annotated[float, Meta(ge=0.05, le=64)]
TileSize = Annotated[int, Meta(ge=16, le=4096)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
Codec = Literal["jpeg", "png"]
Colour = Literal["scanner", "srgb"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
EmbeddingPrecision = Literal[Precision, "int8"]

# The detail in a record that marks a slide whose labels shaped the encoder.
ENCODER_SAW = "encoder_saw"

# Two hashes tell a user nothing, so a message says what they stand for.
_HASH = re.compile("[0-9a-f]{16,}")
_HASHED = {
    "weights": "the encoder has other weights",
    "guide": "other models picked the exemplars",
    "origin": "the features come from separate imports",
    "data": "the slides or their features are not the same",
    "labels": "the labels, patients or sites are not the same",
    "splits": "other slides are held out",
}


class Tiling(Struct, frozen=True, kw_only=True):
    """How slides are cut. `jpeg` is quality 95 without chroma subsampling."""

    mpp: Microns = 0.5
    size: TileSize = 224
    overlap: Annotated[int, Meta(ge=0)] = 0
    min_tissue: Annotated[float, Meta(ge=0, le=1)] = 0.25
    max_tiles: Positive | None = None
    seed: Seed = 0
    codec: Codec = "jpeg"
    colour: Colour = "scanner"


class Embedding(Struct, frozen=True, kw_only=True):
    """The encoder that this toolkit ran. `precision` is what was asked for.

    `model_args` are a configuration's settings that the weights do not reveal. Release 1 did not
    record them, so where they are unset they are unknown.
    """

    encoder: str
    architecture: str
    weights: str
    preprocessing: str
    pooling: str
    dim: Positive
    precision: EmbeddingPrecision = "auto"
    model_args: str | UnsetType = UNSET

    @property
    def input_size(self) -> tuple[int, int]:
        """The height and width of the encoder's input, with which `preprocessing` begins."""
        height, width = self.preprocessing.split()[0].split("x")
        return int(height), int(width)

    def may_have(self, model_args: str | None) -> bool:
        """Whether these can be its `model_args`. Either side may be unknown."""
        return not (self.model_args and model_args) or self.model_args == model_args


class Imported(Struct, frozen=True, kw_only=True):
    """Features from another tool. Null is unknown; `origin` tells separate imports apart."""

    encoder: str
    dim: Positive
    mpp: Microns | None = None
    size: TileSize | None = None
    origin: str


class Clustering(Struct, frozen=True, kw_only=True):
    """How features become bags. No prototype stands for fewer than `min_tiles` tiles.

    `guide` is the hash of the model that picked exemplars.
    """

    k: Annotated[int, Meta(ge=1, le=4096)] = 8
    normalize: bool = False
    seed: Seed = 0
    min_tiles: Positive = 1
    guide: str | None = None


class Recipe(Struct, frozen=True, kw_only=True):
    """Every step behind a dataset. `assumed` lists unknown fields that a user vouched for."""

    tiling: Tiling | None = None
    embedding: Embedding | None = None
    imported: Imported | None = None
    clustering: Clustering | None = None
    assumed: tuple[str, ...] = ()

    @property
    def dim(self) -> int | None:
        source = self.embedding or self.imported
        return source.dim if source else None

    @property
    def k(self) -> int:
        """The most prototypes in a bag, or 0 where there are no bags."""
        return self.clustering.k if self.clustering else 0

    def fingerprint(self) -> dict[str, object]:
        """The fields that must be equal for data to be comparable. None is unknown."""
        fields = _pick(self.tiling, "mpp", "size", "codec", "colour")
        fields |= _pick(
            self.embedding, "architecture", "weights", "preprocessing", "pooling", "dim"
        )
        if self.imported:
            fields |= _pick(self.imported, "dim", "mpp", "size")
            fields["weights"] = f"imported as {self.imported.encoder}"
        if self.clustering:
            fields |= _pick(self.clustering, "k", "normalize")
            fields["guide"] = self.clustering.guide or "none"
        return fields

    def comparable(self) -> dict[str, object]:
        """The fingerprint, and what has been recorded since its fields were fixed."""
        model_args = self.embedding.model_args if self.embedding else UNSET
        return self.fingerprint() | {"model_args": model_args or None}


class RecipeFile(Struct, frozen=True, kw_only=True):
    """A recipe by itself, for other sites to follow."""

    format: str = tag("recipe")
    recipe: Recipe


def _pick(step: Struct | None, *names: str) -> dict[str, object]:
    return {name: getattr(step, name) for name in names} if step else {}


def validate(options: Struct) -> None:
    """Hold values made in code to the limits that those read from disk must meet."""
    try:
        msgspec.convert(msgspec.to_builtins(options), type(options))
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        name = place.strip("`").rpartition(".")[2].replace("_", "-")
        raise Refused(f"--{name} is out of range: {cause}. Correct that option.") from error


def settings(recipe: Recipe) -> dict[str, object]:
    """Every field under its dotted name, for showing what changed."""
    steps = msgspec.to_builtins(recipe)
    return {"assumed": list(steps.pop("assumed"))} | {
        f"{step}.{name}": value
        for step, fields in steps.items()
        for name, value in (fields or {}).items()
    }


def differences(sides: Mapping[str, Mapping[str, object]]) -> str:
    """One line for each field that differs between named sides. Unknown values are passed over."""
    lines = []
    for field in dict.fromkeys(name for fields in sides.values() for name in fields):
        holders: dict[str, str] = {}
        for side, fields in sides.items():
            if (value := fields.get(field, "absent")) is not None:
                holders.setdefault(str(value), side)
        if len(holders) < 2:
            continue
        if all(map(_HASH.fullmatch, holders)):
            meaning = _HASHED.get(field.rpartition(".")[2], "not the same")
            lines.append(f"  {field}: {meaning} in " + " and in ".join(holders.values()))
        else:
            shown = (f"{'another' if _HASH.fullmatch(v) else v} in {s}" for v, s in holders.items())
            lines.append(f"  {field}: " + "; ".join(shown))
    return "\n".join(lines)


def changed_settings(recipes: Mapping[str, Recipe]) -> str:
    """One line for each setting that differs between named recipes."""
    return differences(
        {
            side: {name: "none" if v is None else v for name, v in settings(recipe).items()}
            for side, recipe in recipes.items()
        }
    )


def join(recipes: Mapping[str, Recipe], *, assume_compatible: bool = False) -> Recipe:
    """The one recipe that named datasets share, or a refusal that shows how they differ."""
    fingerprints = {name: recipe.fingerprint() for name, recipe in recipes.items()}
    if mismatch := differences({name: recipe.comparable() for name, recipe in recipes.items()}):
        raise Refused(
            f"These were not made the same way, so they cannot be used together:\n{mismatch}\n"
            "Make them again with the same settings."
        )
    assumed = {field for recipe in recipes.values() for field in recipe.assumed}
    if len({recipe.imported.origin for recipe in recipes.values() if recipe.imported}) > 1:
        unknown = {f for fields in fingerprints.values() for f in fields if fields[f] is None}
        if unknown and not assume_compatible:
            raise Refused(
                f"{' and '.join(recipes)} come from separate imports, and their "
                f"{' and '.join(sorted(unknown))} is unknown. State it with `toolkit import "
                "--mpp X --size N`, or pass --assume-compatible if you know that they agree."
            )
        assumed |= unknown
    # The strictest floor wins, so that every bag can be brought to it.
    strictest = max(recipes.values(), key=lambda r: r.clustering.min_tiles if r.clustering else 1)
    if strictest.embedding and not all(r.comparable()["model_args"] for r in recipes.values()):
        strictest = replace(strictest, embedding=replace(strictest.embedding, model_args=UNSET))
    return replace(strictest, assumed=tuple(sorted(assumed)))
