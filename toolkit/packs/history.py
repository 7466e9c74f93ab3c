"""What a site has packed before, kept beside its key, so that a pack can name those it replaces."""

import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from formats.errors import Refused
from formats.files import digest, write_bytes
from formats.pack import Index, PackId
from toolkit.tables.ids import spelling_key

log = logging.getLogger(__name__)


class _Packed(Struct, frozen=True):
    """`slides` are pseudonyms. `withdraws_from` are the replaced packs that had more."""

    id: PackId
    site: str
    contents: str
    replaces: tuple[PackId, ...]
    withdraws_from: tuple[PackId, ...]
    slides: frozenset[str]


def place_in_history(index: Index, slides: frozenset[str], key_file: Path) -> Index:
    """The index with its id, and with those of the earlier packs that share a slide with it."""
    site = spelling_key(index.site)
    history = {packed.id: packed for packed in _history(key_file) if packed.site == site}
    sharing = [packed for packed in history.values() if not slides.isdisjoint(packed.slides)]
    ended = {name for packed in history.values() for name in packed.replaces}
    current, contents = [packed for packed in sharing if packed.id not in ended], digest(index)
    if len(current) == 1 and current[0].contents == contents:
        return structs.replace(index, id=current[0].id, replaces=current[0].replaces)

    # A withdrawal must take effect even where the pack that made it never arrived.
    inherited = {name for packed in sharing for name in packed.withdraws_from}
    replaces = tuple(sorted(inherited | {packed.id for packed in sharing}))
    losing = tuple(sorted(inherited | {p.id for p in sharing if not p.slides <= slides}))
    own = _Packed(digest([contents, replaces]), site, contents, replaces, losing, slides)
    note = _folder(key_file) / f"{own.id}.json"
    write_bytes(note, msgspec.json.encode(own, order="sorted"), private=True)
    if current:
        gone = len(frozenset[str]().union(*(packed.slides for packed in current)) - slides)
        log.log(
            logging.WARNING if gone else logging.INFO,
            f"pack: this pack replaces {len(current)} that {index.site} made before, as they share "
            f"slides. Merging it takes out the {gone:,} slides that it no longer has.",
        )
    return structs.replace(index, id=own.id, replaces=replaces)


def sites_of(key_file: Path) -> set[str]:
    return {packed.site for packed in _history(key_file)}


def _folder(key_file: Path) -> Path:
    return key_file.with_name(f"{key_file.name}.history")


def _history(key_file: Path) -> Iterator[_Packed]:
    return map(_read, sorted(_folder(key_file).glob("[!.]*.json")))


def _read(path: Path) -> _Packed:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Packed)
    except (OSError, msgspec.DecodeError) as error:
        raise Refused(
            f"{path} tells what this site packed before, and cannot be read ({error}). Restore "
            "it, or delete it and have the receiver merge the new pack with --prune."
        ) from error
