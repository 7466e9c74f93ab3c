"""Several datasets and packs as one checked list of slides."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from formats.bag import Bag
from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.pack import KEY_ID, Pack
from formats.recipe import Recipe, join
from formats.records import Kind, Record
from formats.tensors import Tensors
from toolkit.cohort.fingerprints import Fingerprint, Fingerprints
from toolkit.tables.ids import spelling_key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlideEntry:
    """A slide. `load` gives its tensors, if its record is ok, or raises SlideError.

    `pack_site` is the hospital whose pack it came in.
    """

    record: Record
    load: Callable[[], Tensors]
    origin: Path
    pack_site: str | None = None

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


def open_collection(
    inputs: Sequence[Path | Dataset], *, assume_compatible: bool = False, qualify: bool = False
) -> Collection:
    """Open feature datasets, or bag datasets and packs, that were made the same way.

    With several inputs, or with `qualify`, a pack's ids become `site/id`.
    """
    if not inputs:
        raise Refused("No input was given. Name a dataset or a pack.")
    qualify = qualify or len(inputs) > 1
    parts = {
        str(source.path if isinstance(source, Dataset) else source): open_input(
            source, qualify=qualify
        )
        for source in inputs
    }
    return combine(parts, assume_compatible=assume_compatible)


def open_input(source: Path | Dataset, *, qualify: bool = False) -> Collection:
    if isinstance(source, Path) and source.is_file():
        return _open_pack(source, qualify=qualify)
    dataset = (Dataset(source) if isinstance(source, Path) else source).require("features", "bags")

    def load(record: Record) -> Tensors:
        return dataset.bag(record).tensors() if dataset.kind == "bags" else dataset.tensors(record)

    entries = [
        SlideEntry(record, functools.partial(load, record), dataset.path, _site_in(record.slide_id))
        for record in dataset.records.values()
    ]
    return Collection(dataset.kind, dataset.recipe, entries)


def combine(parts: dict[str, Collection], *, assume_compatible: bool) -> Collection:
    """Named collections as one. A slide that is in several of them is still listed each time."""
    if len({part.kind for part in parts.values()}) > 1:
        raise Refused(f"{', '.join(parts)} mix features and bags. Cluster the features first.")
    recipes = {name: part.recipe for name, part in parts.items()}
    recipe = join(recipes, assume_compatible=assume_compatible)
    entries = [entry for part in parts.values() for entry in part.entries]
    if len(parts) > 1:
        entries = _without_clashing_ids(parts)
    whole = Collection(next(iter(parts.values())).kind, recipe, entries)
    if all(part.min_tiles == whole.min_tiles for part in parts.values()):
        return whole
    return whole.with_min_tiles(whole.min_tiles)


def check_one_key_a_site(entries: Sequence[SlideEntry]) -> None:
    """Under two keys a patient has two pseudonyms, and could be both learnt from and scored."""
    packs: dict[str, dict[tuple[Path, object], SlideEntry]] = {}
    for entry in entries:
        if entry.pack_site:
            source = entry.origin, entry.record.details.get(KEY_ID)
            packs.setdefault(spelling_key(entry.pack_site), {}).setdefault(source, entry)
    for sources in packs.values():
        site = next(iter(sources.values())).pack_site
        names = " and ".join(dict.fromkeys(str(origin) for origin, _ in sources))
        keys = Counter(key for _, key in sources)
        if len(keys.keys() - {None}) > 1:
            raise Refused(
                f"{names} come from the site {site}, and were packed with different keys (or one "
                "with real ids), so a patient in both would have two ids. Ask that site to pack "
                "them again with one `--key FILE`. Two hospitals need different `--site` names."
            )
        if len(sources) > 1 and None in keys:
            log.warning(
                f"{names} come from the site {site}, and an older pack does not say which key it "
                "has. Ask that site whether it used one key: if not, have it pack them again."
            )


def _open_pack(path: Path, *, qualify: bool) -> Collection:
    pack = Pack(path).require_whole()
    site = pack.index.site
    prefix = f"{site}/" if qualify else ""
    entries = [
        SlideEntry(
            structs.replace(
                r, slide_id=prefix + r.slide_id, case_id=r.case_id and prefix + r.case_id
            ),
            pack.bags[r.slide_id].tensors,
            path,
            site,
        )
        for r in pack.records.values()
    ]
    return Collection("bags", pack.recipe, entries)


def _site_in(slide_id: str) -> str | None:
    """No file's name has a slash, so such an id is a merged pack's `site/id`."""
    site, slash, _ = slide_id.partition("/")
    return site if slash else None


def _without_clashing_ids(parts: dict[str, Collection]) -> list[SlideEntry]:
    """Refuse two different slides with one id. A usable slide stands for one that is not."""
    first: dict[str, SlideEntry] = {}
    entries = [entry for part in parts.values() for entry in part.entries]
    for entry in sorted(entries, key=lambda entry: entry.record.status != "ok"):
        slide_id = entry.record.slide_id
        other = first.setdefault(slide_id, entry)
        if other is entry or entry.record.status != "ok":
            continue
        if Fingerprints.of([other.fingerprint, entry.fingerprint]).earlier_twins()[1] < 0:
            names = [
                n for n, part in parts.items() if other in part.entries or entry in part.entries
            ]
            raise Refused(
                f"{' and '.join(names)} each have a slide {slide_id}, and the two "
                "differ. If they are from two sites, pack each with its own `--site`, or give "
                "them to separate calls. Otherwise leave one out."
            )
    return [e for e in entries if e.record.status == "ok" or first[e.record.slide_id] is e]
