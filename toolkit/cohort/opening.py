"""Open datasets and packs as a collection of slides."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from formats import signatures
from formats.dataset import Dataset
from formats.errors import Refused
from formats.inputs import read_inputs, unfinished
from formats.keys import keyring
from formats.pack import Pack, Provenance
from formats.records import Record
from formats.tensors import Tensors
from toolkit.cohort.collection import Collection, SlideEntry
from toolkit.cohort.combining import combine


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

    entries = [
        SlideEntry(r, functools.partial(load, r), dataset.path, _site_in(name), packs.get(name))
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


def _site_in(slide_id: str) -> str | None:
    """No file's name has a slash, so such an id is a merged pack's `site/id`."""
    site, slash, _ = slide_id.partition("/")
    return site if slash else None
