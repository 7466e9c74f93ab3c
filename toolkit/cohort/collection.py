"""Several datasets and packs as one checked list of slides."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from formats import signatures
from formats.bag import Bag
from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.inputs import read_inputs, unfinished
from formats.keys import keyring
from formats.pack import KEY_ID, Pack, Provenance
from formats.paths import in_bucket
from formats.recipe import Recipe, join
from formats.records import Kind, Record
from formats.tensors import Tensors
from toolkit.cohort import succession
from toolkit.cohort.fingerprints import Fingerprint, Fingerprints
from toolkit.cohort.read_ahead import ReadAhead
from toolkit.tables.ids import spelling_key

log = logging.getLogger(__name__)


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


def open_collection(
    inputs: Sequence[Path | Dataset],
    *,
    assume_compatible: bool = False,
    qualify: bool = False,
    streamed: bool = False,
) -> Collection:
    """Open feature datasets, or bag datasets and packs, that were made the same way.

    With several inputs, or with `qualify`, a pack's ids become `site/id`. `streamed` keeps packs
    out of memory, for a caller that takes the slides in their order.
    """
    if not inputs:
        raise Refused("No input was given. Name a dataset or a pack.")
    qualify = qualify or len(inputs) > 1
    parts = {
        str(source.path if isinstance(source, Dataset) else source): open_input(
            source, qualify=qualify, streamed=streamed
        )
        for source in inputs
    }
    return combine(parts, assume_compatible=assume_compatible)


def open_input(
    source: Path | Dataset, *, qualify: bool = False, streamed: bool = False
) -> Collection:
    if not isinstance(source, Dataset) and source.is_file():
        return open_pack(Pack(source, streamed=streamed), qualify=qualify)
    dataset = source if isinstance(source, Dataset) else Dataset(source)
    if read_inputs(dataset.path) and (owed := unfinished(dataset)):
        raise Refused(f"{dataset.path} is unfinished: {' '.join(owed)}")
    collection = entries_of(dataset.require("features", "bags"))
    return replace(collection, entries=with_signers_checked(collection.entries))


def entries_of(dataset: Dataset) -> Collection:
    """A dataset's slides, whether or not it is whole and current."""
    merged = read_inputs(dataset.path)
    packs = {name: each.pack for each in (merged.inputs if merged else ()) for name in each.slides}

    def load(record: Record) -> Tensors:
        return dataset.bag(record).tensors() if dataset.kind == "bags" else dataset.tensors(record)

    read: Callable[[Record], Tensors] = load
    if dataset.kind == "bags" and in_bucket(dataset.path):
        read = ReadAhead(dataset.path, list(dataset.records.values()), load)
    entries = [
        SlideEntry(r, functools.partial(read, r), dataset.path, _site_in(name), packs.get(name))
        for name, r in dataset.records.items()
    ]
    return Collection(dataset.kind, dataset.recipe, entries)


def with_signers_checked(entries: list[SlideEntry]) -> list[SlideEntry]:
    """Hold the packs behind a merged dataset to `--signers`, by the signatures that it keeps."""
    if keyring().signers is None:
        return entries

    @functools.cache
    def checked(pack: Provenance | None, site: str, origin: Path) -> Provenance | None:
        name = f"The pack of {site} in {origin}"
        signature = signatures.checked(pack.signature if pack else None, site, name)
        return pack and structs.replace(pack, signature=signature)

    return [
        replace(e, pack=checked(e.pack, e.pack_site, e.origin)) if e.pack_site else e
        for e in entries
    ]


def combine(parts: dict[str, Collection], *, assume_compatible: bool) -> Collection:
    """Named collections as one. A slide that is in several of them is still listed each time."""
    if len({part.kind for part in parts.values()}) > 1:
        raise Refused(f"{', '.join(parts)} mix features and bags. Cluster the features first.")
    recipes = {name: part.recipe for name, part in parts.items()}
    recipe = join(recipes, assume_compatible=assume_compatible)
    entries = [entry for part in parts.values() for entry in part.entries]
    if len(parts) > 1:
        entries = _without_replaced_packs(_without_clashing_ids(parts))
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


def open_pack(pack: Pack, *, qualify: bool) -> Collection:
    site, bags = pack.require_whole().index.site, pack.bags
    prefix = f"{site}/" if qualify else ""

    def load(slide_id: str) -> Tensors:
        return bags[slide_id].tensors()

    entries = [
        SlideEntry(
            structs.replace(r, slide_id=prefix + name, case_id=r.case_id and prefix + r.case_id),
            functools.partial(load, name),
            pack.path,
            site,
            pack.provenance,
        )
        for name, r in pack.records.items()
    ]
    return Collection("bags", pack.recipe, entries)


def _without_replaced_packs(entries: list[SlideEntry]) -> list[SlideEntry]:
    """Beside its successor, an older pack would bring back the slides that were withdrawn."""
    slides: dict[tuple[Provenance, Path], set[str]] = {}
    for entry in entries:
        if entry.pack:
            slides.setdefault((entry.pack, entry.origin), set()).add(entry.bare_id)
    replaced, unsettled = set(), []
    for a, b in itertools.permutations(slides, 2):
        new, old = (a[0], slides[a]), (b[0], slides[b])
        if succession.replaces(new, old):
            replaced.add(b)
            log.warning(
                f"{a[1]} replaces the pack of {b[0].site} in {b[1]}, which is left out with "
                f"{len(slides[b] - slides[a]):,} slides that the newer one does not have."
            )
        elif a[0].tells_order and a[0].id != b[0].id and succession.share_slides(new, old):
            unsettled.append((a, b))
    for a, b in unsettled:
        if replaced.isdisjoint((a, b)):
            raise succession.unknown_order(a[1], b[1], "Leave the older one out.")
    return [entry for entry in entries if (entry.pack, entry.origin) not in replaced]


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
