"""The JSON documents in a dataset folder."""

import hashlib
import re
from collections.abc import Container
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from formats.files import digest
from formats.recipe import Recipe
from formats.version import tag

Kind = Literal["tiles", "features", "bags"]
Level = Literal["slide", "patient"]
Status = Literal["ok", "empty", "failed"]
Details = dict[str, str | int | float]
Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Checksum = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Meta(ge=0, lt=2**53)]

# Details that may differ between comparable slides.
MADE_WITH = ("device", "precision", "reader", "toolkit_version")
# Begins the name of a detail that holds an outcome or a covariate from a pack.
VALUE = "value:"
# A slide's key ends in this many digits of its id's hash.
KEY_DIGITS = 12


class Header(Struct, frozen=True, kw_only=True):
    """`dataset.json`: what a dataset holds, and how it was made."""

    format: str = tag("dataset")
    kind: Kind
    recipe: Recipe


class File(Struct, frozen=True, kw_only=True):
    """A file in a slide's folder. Its name cannot leave that folder."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
    size: Count
    sha256: Checksum


class Origin(Struct, frozen=True, kw_only=True):
    """Digests of where a slide's input was found, and of a sample of its bytes."""

    place: str
    content: str


class Record(Struct, frozen=True, kw_only=True):
    """`records/<key>.json`: the outcome for one slide, written after its files."""

    format: str = tag("record")
    slide_id: Name
    status: Status = "ok"
    message: str = ""
    n_tiles: Count = 0
    source: str = ""
    files: tuple[File, ...] = ()
    details: Details = {}
    label: Name | None = None
    case_id: Name | None = None
    site: Name | None = None
    origin: Origin | UnsetType = UNSET

    def found_at(self, origin: Origin | None) -> "Record":
        """Only a record with an origin is of version 1.1, so that others keep their signatures."""
        if origin is None:
            return replace(self, origin=UNSET)
        return replace(self, format="protobag-record/1.1", origin=origin)

    @property
    def values(self) -> dict[str, str]:
        carried = (name for name in self.details if name.startswith(VALUE))
        return {name.removeprefix(VALUE): str(self.details[name]) for name in carried}


class Upstream(Struct, frozen=True, kw_only=True):
    """An input dataset, as a URL relative to its output. It applies while that is at `location`."""

    path: str
    location: str


class Roster(Struct, frozen=True, kw_only=True):
    """`rosters/<name>.json`: the slides that a call was given, as a list for each shard.

    `folders` is a digest of the folders in which they were found.
    """

    format: str = tag("roster")
    shards: list[list[Name]]
    folders: str | None = None
    upstream: Upstream | None = None

    @property
    def slide_ids(self) -> set[str]:
        return {slide_id for shard in self.shards for slide_id in shard}

    def without(self, slide_ids: Container[str]) -> "Roster":
        shards = [[name for name in shard if name not in slide_ids] for shard in self.shards]
        return replace(self, shards=shards)


class Outdated(Struct, frozen=True, kw_only=True):
    """`outdated/<key>.json`: the slide's input has changed since its record with this `source`.

    `failure` says why no new result has replaced it. It is null until that has been tried.
    """

    format: str = tag("outdated")
    slide_id: Name
    source: str
    failure: str | None = None


class Removal(Struct, frozen=True, kw_only=True):
    """`removed/<name>.json`: slides and patients that are no part of the dataset, by `id_hash`.

    One that is not `lasting` is deleted once its slides' files are, and they may then return.
    `contents` tell its slides under other ids: each is true if the slide's whole patient went.
    """

    format: str = tag("removal")
    slides: list[Checksum]
    patients: list[Checksum] = []
    contents: dict[str, bool] = {}
    lasting: bool = True


class Tile(Struct, frozen=True, kw_only=True):
    """`<key>.json` in a shard. `x`, `y` and `extent` are in level-0 pixels."""

    format: str = tag("tile")
    slide_id: Name
    x: int
    y: int
    extent: int


def signature(record: Record) -> str:
    """The `source` of whatever a later step makes from this record."""
    return digest(replace(record, source="", origin=UNSET))


def id_hash(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()


def slide_key(slide_id: str) -> str:
    """A unique name without dots, safe on any file system and as a WebDataset key."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", slide_id)[:48]
    return f"{readable}-{id_hash(slide_id)[:KEY_DIGITS]}"


def lock_number(key: str) -> int:
    return int(key[-KEY_DIGITS:], 16)
