"""A pack: many bags in one safetensors file, for sending. It holds no paths and runs no code."""

import hashlib
import itertools
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, BinaryIO

import numpy as np
from msgspec import Meta, Struct

from formats import envelope, signatures, tensors
from formats.bag import Bag
from formats.envelope import Envelope
from formats.errors import Refused, SlideError
from formats.files import parse_json
from formats.recipe import ENCODER_SAW, Recipe
from formats.records import VALUE, Checksum, Count, Details, Name, Record
from formats.signatures import Signature
from formats.tensors import Array
from formats.version import tag

MAX_PACK_BYTES = 16 << 30
KEY_ID = "key_id"  # the detail that carries a pack's `key_id` into a merged dataset
Site = Annotated[str, Meta(pattern=r"^[^/\x00-\x1f]{1,100}$")]
PackId = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
LARGE_TENSORS = ("prototypes", "exemplars")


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

    `key_id` names the key behind the pseudonyms, without revealing it. `replaces` has the `id`
    of each earlier pack of the site that this one takes the place of.
    """

    format: str = tag("pack")
    site: Site
    key_id: Name | None = None
    id: PackId | None = None
    replaces: tuple[PackId, ...] = ()
    recipe: Recipe
    made_with: dict[Name, list[str]] = {}
    slides: list[Entry]


class Provenance(Struct, frozen=True, kw_only=True):
    """Which pack some slides came in.

    A pack of version 1.0 does not tell its order among others: its `id` is from its checksum.
    """

    site: Site
    id: PackId
    tells_order: bool
    replaces: tuple[PackId, ...] = ()
    signature: Signature | None = None


def is_pack(path: Path) -> bool:
    """A pack may have any name. Its header opens with its format."""
    return envelope.has_kind(path, "pack")


def read_index(path: Path) -> Index:
    """The index of a pack that is not encrypted, without its bags and unchecked."""
    document = tensors.read(path, "pack", only=["index"]).get("index", np.empty(0))
    return parse_json(document.tobytes(), Index, "pack", path)


def bag_checksum(bag: Bag) -> str:
    return hashlib.sha256(b"".join(a.tobytes() for a in bag.tensors().values())).hexdigest()


class Pack:
    """An opened pack. It is untrusted: call `require_whole` before using its bags.

    A `streamed` pack holds no bags in memory. Take them in the index's order, as going back in an
    encrypted file means decrypting it again.
    """

    def __init__(self, path: Path, *, streamed: bool = False) -> None:
        if not is_pack(path):
            raise Refused(
                f"{path} is not a pack. Give a file that `toolkit pack` wrote, or a folder that a "
                "step wrote with --out. If it should be one, ask its sender for a new copy."
            )
        if path.stat().st_size > MAX_PACK_BYTES:
            raise Refused(f"{path} is past the limit of 16 GiB for a pack. Send it in parts.")
        self.path, self.stamp = path, envelope.stamp(path)
        self.envelope = found = Envelope(path, "pack", skip=LARGE_TENSORS if streamed else ())
        document = found.tensors.get("index", np.empty(0)).tobytes()
        self.index = index = parse_json(document, Index, "pack", path)
        self.recipe, self.bags = index.recipe, _Bags(found, index.slides)
        signature = None
        if found.intact:  # `damage` has more to say of a file that misses its checksum
            signature = signatures.checked(found.signature, index.site, path)
        self.provenance = Provenance(
            site=index.site,
            id=index.id or (found.checksum or "")[:16],
            tells_order=index.id is not None,
            replaces=index.replaces,
            signature=signature,
        )

    @cached_property
    def records(self) -> dict[str, Record]:
        shared: Details = {name: ", ".join(values) for name, values in self.index.made_with.items()}
        if self.index.key_id:
            shared[KEY_ID] = self.index.key_id
        return {entry.slide_id: self._record(entry, shared) for entry in self.index.slides}

    def _record(self, entry: Entry, shared: Details) -> Record:
        own: Details = {ENCODER_SAW: 1} if entry.encoder_saw else {}
        own |= {VALUE + name: value for name, value in entry.values.items()}
        return Record(
            slide_id=entry.slide_id,
            n_tiles=entry.n_tiles,
            source=entry.sha256,
            details=shared | own if own else shared,
            label=entry.label,
            case_id=entry.case_id,
            site=entry.site or self.index.site,
        )

    def damage(self) -> list[str]:
        """Each damaged slide by name, and whether the file as a whole has changed."""
        found = []
        for entry in self.index.slides:
            try:
                bag = self.bags.checked(entry.slide_id)
                bag.check(dim=self.recipe.dim, k=self.recipe.k, n_tiles=entry.n_tiles)
            except SlideError as error:
                found.append(f"{entry.slide_id}: {error}")
        if not self.envelope.intact:
            found.append("the file does not match its checksum")
        return found

    def require_whole(self) -> "Pack":
        if found := self.damage():
            raise Refused(
                f"{self.path} is damaged ({'; '.join(found[:3])}). Ask its sender for a new copy."
            )
        return self


class _Bags(Mapping[str, Bag]):
    """A pack's bags by id, from memory or from its file."""

    def __init__(self, found: Envelope, entries: list[Entry]) -> None:
        self._found, self._entries = found, entries
        self._numbers = {entry.slide_id: number for number, entry in enumerate(entries)}
        if any(a >= b for a, b in itertools.pairwise(entry.slide_id for entry in entries)):
            raise found.damaged("it lists a slide twice, or out of order")
        self._rows = [0, *itertools.accumulate(entry.rows for entry in entries)]
        self._extras = [0, *itertools.accumulate(entry.exemplar_rows for entry in entries)]
        listed = dict.fromkeys(("prototypes", "counts", "spread"), self._rows[-1])
        if self._extras[-1] or "exemplars" in found.places:
            listed["exemplars"] = self._extras[-1]
        for name, rows in listed.items():
            if name not in found.places or found.places[name].shape[:1] != (rows,):
                raise found.damaged(f"it does not hold the {rows} rows of {name} that it lists")
        self._names, self._lock = list(listed), threading.Lock()
        self._files: dict[str, BinaryIO] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __getitem__(self, slide_id: str) -> Bag:
        if "prototypes" in self._found.tensors:
            return self._bag(self._numbers[slide_id])
        return self.checked(slide_id)  # the file may have changed since it was opened

    def __del__(self) -> None:
        for file in getattr(self, "_files", {}).values():
            file.close()

    def checked(self, slide_id: str) -> Bag:
        bag = self._bag(number := self._numbers[slide_id])
        if bag_checksum(bag) != self._entries[number].sha256:
            raise SlideError("the bag does not match its checksum")
        return bag

    def _bag(self, number: int) -> Bag:
        return Bag.from_tensors({name: self._tensor(name, number) for name in self._names})

    def _tensor(self, name: str, number: int) -> Array:
        first, end = (self._extras if name == "exemplars" else self._rows)[number : number + 2]
        if name in self._found.tensors:
            return self._found.tensors[name][first:end]
        place = self._found.places[name]
        rows = np.zeros((end - first, *place.shape[1:]), place.type)
        if not rows.size:
            return rows
        with self._lock:
            if name not in self._files:
                self._files[name] = envelope.open_plain(self._found.path, self._found.keys)
            file = self._files[name]
            file.seek(self._found.start + place.data_offsets[0] + first * rows.strides[0])
            file.readinto(rows.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
            if end == place.shape[0]:
                self._files.pop(name).close()
        return rows
