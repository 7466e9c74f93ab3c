"""A list of slides that were made the same way, whose tensors are read on demand."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from formats.bag import Bag
from formats.errors import Refused, SlideError
from formats.pack import Provenance
from formats.recipe import Recipe
from formats.records import Kind, Record
from formats.tensors import Tensors
from toolkit.cohort.fingerprints import Fingerprint


@dataclass(frozen=True)
class SlideEntry:
    """A slide. `load` gives its tensors, if its record is ok, or raises SlideError.

    `pack_site` is the hospital whose pack it came in, and `pack` that pack, where it is known.
    """

    record: Record
    load: Callable[[], Tensors]
    origin: Path
    pack_site: str | None = None
    pack: Provenance | None = None

    @property
    def bare_id(self) -> str:
        return self.record.slide_id.removeprefix(f"{self.pack_site}/")

    def tensors(self) -> Tensors:
        """For a step that cannot go on without this slide."""
        try:
            return self.load()
        except SlideError as error:
            raise Refused(f"{self.record.slide_id} cannot be read: {error}") from error

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of_slide(self.tensors())


@dataclass(frozen=True)
class Collection:
    kind: Kind
    recipe: Recipe
    entries: list[SlideEntry]

    @property
    def min_tiles(self) -> int:
        return self.recipe.clustering.min_tiles if self.recipe.clustering else 1

    def with_min_tiles(self, min_tiles: int) -> "Collection":
        """The bags with no prototype under `min_tiles` tiles, unless their whole slide is."""
        clustering = self.recipe.clustering
        if clustering is None or min_tiles <= 1:
            return self

        def load(entry: SlideEntry) -> Tensors:
            return Bag.from_tensors(entry.load()).merge_small_prototypes(min_tiles).tensors()

        floor = structs.replace(clustering, min_tiles=max(min_tiles, clustering.min_tiles))
        entries = [replace(entry, load=functools.partial(load, entry)) for entry in self.entries]
        return Collection(self.kind, structs.replace(self.recipe, clustering=floor), entries)

    def held_in_memory(self, budget: int) -> "Collection":
        """With as many bags as fit in `budget` bytes read only once. Features are too large."""
        if self.recipe.clustering is None:
            return self
        count = budget // (4 * self.recipe.clustering.k * (self.recipe.dim or 1))
        held = [replace(entry, load=functools.cache(entry.load)) for entry in self.entries[:count]]
        return replace(self, entries=held + self.entries[count:])
