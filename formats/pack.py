"""A pack: many bags in one safetensors file, for sending. It holds no paths and runs no code."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from formats import tensors
from formats.bag import Bag
from formats.errors import Refused, SlideError
from formats.files import atomic, parse_json
from formats.recipe import ENCODER_SAW, Recipe
from formats.records import VALUE, Checksum, Count, Details, Name, Record
from formats.version import tag

MAX_PACK_BYTES = 16 << 30
SEAL = 32  # the file ends in the SHA-256 of all the bytes before it
KEY_ID = "key_id"  # the detail that carries a pack's `key_id` into a merged dataset
Site = Annotated[str, Meta(pattern=r"^[^/\x00-\x1f]{1,100}$")]


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One slide. Its rows follow those of the entries before it. `site` overrides the pack's.

    `encoder_saw` marks a slide whose labels shaped the encoder, so that it is never scored.
    `values` has the outcomes and covariates that the sender asked for, by `role:column`.
    """

    slide_id: Name
    n_tiles: Count
    rows: Count
    exemplar_rows: Count = 0
    sha256: Checksum
    label: Name | None = None
    case_id: Name | None = None
    site: Name | None = None
    encoder_saw: bool = False
    values: dict[Name, Name] = {}


class Index(Struct, frozen=True, kw_only=True):
    """The JSON document in a pack's `index` tensor. `made_with` lists accepted differences.

    `key_id` names the key behind the pseudonyms, without revealing it.
    """

    format: str = tag("pack")
    site: Site
    key_id: Name | None = None
    recipe: Recipe
    made_with: dict[Name, list[str]] = {}
    slides: list[Entry]


def is_pack(path: Path) -> bool:
    """A pack may have any name. Its header opens with its format."""
    return tensors.has_kind(path, "pack")


def read_index(path: Path) -> Index:
    """A pack's index, without its bags and unchecked."""
    if not is_pack(path):
        raise Refused(
            f"{path} is not a pack. Give a file that `toolkit pack` wrote, or a folder that a "
            "step wrote with --out. If it should be one, ask its sender for a new copy."
        )
    if path.stat().st_size > MAX_PACK_BYTES:
        raise Refused(f"{path} is past the limit of 16 GiB for a pack. Send it in parts.")
    document = tensors.read(path, "pack", only=["index"]).get("index", np.empty(0))
    return parse_json(document.tobytes(), Index, "pack", path)


def bag_checksum(bag: Bag) -> str:
    return hashlib.sha256(b"".join(a.tobytes() for a in bag.tensors().values())).hexdigest()


def write_pack(path: Path, index: Index, bags: Sequence[Bag]) -> None:
    parts = [bag.tensors() for bag in bags]
    arrays = {
        name: np.concatenate([part[name] for part in parts if name in part])
        for name in {name for part in parts for name in part}
    }
    document = msgspec.json.encode(index)
    try:
        msgspec.json.decode(document, type=Index)
    except msgspec.ValidationError as error:
        raise Refused(
            f"{path} cannot be written: {error}. Shorten or simplify that name."
        ) from error
    arrays["index"] = np.frombuffer(document, np.uint8)
    arrays["sha256"] = np.zeros(SEAL, np.uint8)  # stored last: the narrowest type, then by name
    body = memoryview(tensors.encode(arrays, "pack"))[:-SEAL]
    with atomic(path) as temporary, temporary.open("wb") as file:
        file.writelines([body, hashlib.sha256(body).digest()])


class Pack:
    """An opened pack. It is untrusted: call `require_whole` before using its bags."""

    def __init__(self, path: Path) -> None:
        self.path, self.index = path, read_index(path)
        arrays = tensors.read(path, "pack")
        self.recipe = self.index.recipe
        try:
            self.bags = dict(self._split(Bag.from_tensors(arrays)))
        except (SlideError, IndexError) as error:
            raise Refused(f"{path} is damaged: {error}. Ask its sender for a new copy.") from error
        self.records = {entry.slide_id: self._record(entry) for entry in self.index.slides}

    def _split(self, whole: Bag) -> Iterator[tuple[str, Bag]]:
        entries, row, exemplar = self.index.slides, 0, 0
        if len({entry.slide_id for entry in entries}) != len(entries):
            raise SlideError("it lists a slide twice")
        for entry in entries:
            rows = slice(row, row := row + entry.rows)
            extra = slice(exemplar, exemplar := exemplar + entry.exemplar_rows)
            exemplars = None if whole.exemplars is None else whole.exemplars[extra]
            yield (
                entry.slide_id,
                Bag(whole.prototypes[rows], whole.counts[rows], whole.spread[rows], exemplars),
            )
        if row != whole.counts.size:
            raise SlideError(f"its index lists {row} rows, and it holds {whole.counts.size}")

    def _record(self, entry: Entry) -> Record:
        details: Details = {
            name: ", ".join(values) for name, values in self.index.made_with.items()
        }
        if self.index.key_id:
            details[KEY_ID] = self.index.key_id
        if entry.encoder_saw:
            details[ENCODER_SAW] = 1
        details |= {VALUE + name: value for name, value in entry.values.items()}
        return Record(
            slide_id=entry.slide_id,
            n_tiles=entry.n_tiles,
            source=entry.sha256,
            details=details,
            label=entry.label,
            case_id=entry.case_id,
            site=entry.site or self.index.site,
        )

    def damage(self) -> list[str]:
        """Each damaged slide by name, and whether the file as a whole has changed."""
        found, clustering = [], self.recipe.clustering
        for entry in self.index.slides:
            bag = self.bags[entry.slide_id]
            try:
                if bag_checksum(bag) != entry.sha256:
                    raise SlideError("the bag does not match its checksum")
                k = clustering.k if clustering else 0
                bag.check(dim=self.recipe.dim, k=k, n_tiles=entry.n_tiles)
            except SlideError as error:
                found.append(f"{entry.slide_id}: {error}")
        data = memoryview(self.path.read_bytes())
        if hashlib.sha256(data[:-SEAL]).digest() != data[-SEAL:]:
            found.append("the file does not match its checksum")
        return found

    def require_whole(self) -> "Pack":
        if found := self.damage():
            raise Refused(
                f"{self.path} is damaged ({'; '.join(found[:3])}). Ask its sender for a new copy."
            )
        return self
