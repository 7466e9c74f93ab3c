"""What a site has packed before, kept beside its key, so that a pack can name those it replaces."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from formats.dataset import Dataset
from formats.errors import UNAVAILABLE, Refused
from formats.files import digest, json_bytes, write_bytes
from formats.pack import Index, PackId
from formats.paths import as_path
from formats.records import id_hash, slide_key
from formats.removed import Removed
from toolkit.packs.pseudonyms import Pseudonyms
from toolkit.packs.removal_matching import patient_names
from toolkit.tables.ids import spelling_key

log = logging.getLogger(__name__)


class _EarlierPack(Struct, frozen=True):
    """`slides` are pseudonyms. `withdraws_from` are the replaced packs that had more.

    `ids` and `patients` are hashed as in a removal. `bags` is the dataset that was packed.
    """

    id: PackId
    site: str
    contents: str
    replaces: tuple[PackId, ...]
    withdraws_from: tuple[PackId, ...]
    slides: frozenset[str]
    ids: frozenset[str] = frozenset()
    patients: frozenset[str] = frozenset()
    bags: str | None = None

    def holds_any(self, removed: Removed) -> bool:
        return not all(
            self.ids.isdisjoint(each.slides) and self.patients.isdisjoint(each.patients)
            for each in removed.removals.values()
        )


def removals_of_site(site: str, bags: Dataset, key_file: Path) -> Removed:
    """What was removed from these bags, from any that the site packed before, or further up.

    The history keeps a copy of each removal, so that it also holds for bags that never saw it.
    """
    site = spelling_key(site)
    folder = _folder(key_file) / slide_key(site)
    found = list(_removals(bags))
    earlier = {p.bags for p in _history(key_file) if p.site == site and p.bags}
    for place in sorted(earlier - {str(bags.path.resolve())}):
        with contextlib.suppress(*UNAVAILABLE):
            found += _removals(Dataset(as_path(place)))
    for path, removal in (pair for each in found for pair in each.removals.items()):
        if removal.lasting and not (copy := folder / "removed" / path.name).exists():
            write_bytes(copy, json_bytes(removal), private=True)
    return Removed(folder)


def _removals(dataset: Dataset) -> Iterator[Removed]:
    yield dataset.removed
    for source in dataset.inputs:
        yield from _removals(source)


def place_in_history(
    index: Index, patients: Mapping[str, str | None], bags: Path, removed: Removed, key_file: Path
) -> Index:
    """The index with its id, and with those of the earlier packs that it replaces.

    `patients` has the real id of each of its slides, and of that slide's patient.
    """
    site, pseudonym = spelling_key(index.site), Pseudonyms(key_file)
    slides = frozenset(pseudonym("slide", name) for name in patients)
    history = {packed.id: packed for packed in _history(key_file) if packed.site == site}
    with_removed = {packed.id for packed in history.values() if packed.holds_any(removed)}
    sharing = [
        p for p in history.values() if p.id in with_removed or not slides.isdisjoint(p.slides)
    ]
    replaced = {name for packed in history.values() for name in packed.replaces}
    current, contents = [packed for packed in sharing if packed.id not in replaced], digest(index)
    if len(current) == 1:
        latest = current[0]
        if latest.contents == contents and with_removed <= set(latest.replaces):  # a repeated call
            return structs.replace(index, id=latest.id, replaces=latest.replaces)

    # A withdrawal must take effect even where the pack that made it never arrived.
    inherited = {name for packed in sharing for name in packed.withdraws_from}
    replaces = tuple(sorted(inherited | {packed.id for packed in sharing}))
    withdraws_from = tuple(sorted(inherited | {p.id for p in sharing if not p.slides <= slides}))
    own = _EarlierPack(
        id=digest([contents, replaces]),
        site=site,
        contents=contents,
        replaces=replaces,
        withdraws_from=withdraws_from,
        slides=slides,
        ids=frozenset(map(id_hash, patients)),
        patients=frozenset(id_hash(n) for p in set(patients.values()) for n in patient_names(p)),
        bags=str(bags.resolve()),
    )
    note = _folder(key_file) / f"{own.id}.json"
    write_bytes(note, msgspec.json.encode(own, order="sorted"), private=True)
    if current:
        gone = len(frozenset[str]().union(*(packed.slides for packed in current)) - slides)
        log.log(
            logging.WARNING if gone else logging.INFO,
            f"pack: this pack replaces {len(current)} that {index.site} made before, as they share "
            f"slides or hold removed ones. Merging it takes out the {gone:,} slides of those that "
            "it does not have.",
        )
    return structs.replace(index, id=own.id, replaces=replaces)


def sites_of(key_file: Path) -> set[str]:
    return {packed.site for packed in _history(key_file)}


def _folder(key_file: Path) -> Path:
    return key_file.with_name(f"{key_file.name}.history")


def _history(key_file: Path) -> Iterator[_EarlierPack]:
    return map(_read, sorted(_folder(key_file).glob("[!.]*.json")))


def _read(path: Path) -> _EarlierPack:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_EarlierPack)
    except (OSError, msgspec.DecodeError) as error:
        raise Refused(
            f"{path} tells what this site packed before, and cannot be read ({error}). Restore "
            "it, or delete it and have the receiver merge the new pack with --prune."
        ) from error
