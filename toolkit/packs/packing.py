"""The `pack` step: a bag dataset as one file that says as little as it can about its patients."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from formats.bag import Bag
from formats.dataset import DATA_FILES, Dataset
from formats.envelope import Seal
from formats.errors import Refused, listed
from formats.pack import Entry, Index, bag_checksum
from formats.pack_writer import write_pack
from formats.paths import in_bucket
from formats.recipe import ENCODER_SAW, Recipe
from formats.records import MADE_WITH, Record
from formats.removed import Removed
from toolkit.batch.memory import release_freed_memory
from toolkit.cohort.cohort import CAUSES, Cohort
from toolkit.cohort.collection import Collection, SlideEntry
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import open_collection
from toolkit.packs import disclosure, lookup
from toolkit.packs.history import place_in_history, removals_of_site
from toolkit.packs.lookup import LookupRow
from toolkit.packs.options import PackOptions
from toolkit.packs.pseudonyms import REAL_IDS, Pseudonyms
from toolkit.packs.removal_matching import patient_names
from toolkit.packs.sealing import describe_seal, seal_for
from toolkit.packs.site_key import choose_key_file, refuse_second_key
from toolkit.tables.ids import patient_key
from toolkit.tables.options import LabelOptions, TableSource

log = logging.getLogger(__name__)

# Bags are read three times, and from their files each time if they take more than this.
_HELD_BYTES = 128 << 20
_BAG = DATA_FILES["bags"]
_REMOVED = "removed"


class _PackedSlide(NamedTuple):
    """`counts` and `spread` are bytes: small arrays between large ones would fragment the heap."""

    entry: Entry
    source: SlideEntry
    patient: str | None  # the real id
    counts: bytes
    spread: bytes


def pack_bags(
    bags: Path,
    out: Path,
    labels: TableSource | None,
    label_options: LabelOptions,
    options: PackOptions,
) -> Path:
    """Write a pack, and return the path of the look-up table, which stays with the sender.

    With a table, only the slides that it lists with a label are sent.
    """
    dataset = Dataset(bags).require("bags")
    seal, key = seal_for(out, "pack", options), choose_key_file(bags, options)
    if options.min_tiles < 1:
        raise Refused(f"--min-tiles {options.min_tiles} is out of range. Give 1 or more.")
    collection = _open_bags(dataset, options.min_tiles)
    cohort, slides = label_slides(
        [(collection, labels)], label_options, unlabelled="keep_without_table"
    )
    if not slides:
        cohort.log("pack")
        raise Refused(
            f"No slide of {bags} is left to send. Check its labels, or lower --min-tiles if its "
            f"slides have under {options.min_tiles} tiles."
        )

    if options.site and not options.keep_ids and options.key is None and not in_bucket(out):
        refuse_second_key(options.site, key, out)
    pseudonym = Pseudonyms(key)
    site = options.site or pseudonym("site", "")
    removed = removals_of_site(site, dataset, key)
    cohort, slides = _without_removed(cohort, slides, removed)
    cohort.log("pack")
    keep_sites = options.keep_sites or label_options.site_column is not None
    packed = _describe_slides(cohort, slides, key, options, keep_sites=keep_sites)
    index = Index(
        site=site,
        key_id=REAL_IDS if options.keep_ids else pseudonym.key_id,
        recipe=_recipe_to_send(collection.recipe, options),
        made_with=_made_with([slide.record for slide in slides]),
        slides=[slide.entry for slide in packed],
    )
    patients = {s.record.slide_id: row.patient for s, row in zip(slides, cohort.rows, strict=True)}
    index = place_in_history(index, patients, bags, removed, key)
    _write(out, index, packed, options, seal)

    rows = _lookup_rows(packed, cohort)
    del packed
    release_freed_memory()
    table = key.with_name(out.name + lookup.SUFFIX)
    lookup.write_lookup(table, rows, index.site)
    log.info(f"pack: for each slide, {out} has {', '.join(disclosure.columns(index))}.")
    log.info(
        f"pack: {len(slides)} slides in {out}, {describe_seal(seal)}. Keep {key} and {table}, and "
        "send neither."
    )
    return table


def _open_bags(dataset: Dataset, min_tiles: int) -> Collection:
    collection = open_collection([dataset]).with_min_tiles(min_tiles)
    size = sum(f.size for r in dataset.records.values() for f in r.files if f.name == _BAG)
    return collection.held_in_memory(_HELD_BYTES) if size < _HELD_BYTES else collection


def _load(slide: SlideEntry, options: PackOptions) -> Bag:
    bag = Bag.from_tensors(slide.tensors())
    return bag if options.exemplars else replace(bag, exemplars=None)


def _recipe_to_send(recipe: Recipe, options: PackOptions) -> Recipe:
    if options.exemplars or not recipe.clustering:
        return recipe
    return structs.replace(recipe, clustering=structs.replace(recipe.clustering, guide=None))


def _describe_slides(
    cohort: Cohort,
    slides: Sequence[SlideEntry],
    key: Path,
    options: PackOptions,
    *,
    keep_sites: bool,
) -> list[_PackedSlide]:
    """Each slide's entry in the index, in the order of the ids that it has there."""
    pseudonym = Pseudonyms(key)
    spellings = {} if options.keep_ids else lookup.earlier_spellings(key, pseudonym)
    sends_sites = keep_sites and "TCGA barcodes" not in cohort.sites_from

    def alias(kind: str, name: str) -> str:
        return name if options.keep_ids else pseudonym(kind, name)

    packed = []
    for slide, row in zip(slides, cohort.rows, strict=True):
        record, bag = slide.record, _load(slide, options)
        patient = row.patient
        if patient and spellings:
            patient = spellings.get(patient_key(patient), patient)
        entry = Entry(
            slide_id=alias("slide", record.slide_id),
            n_tiles=record.n_tiles,
            rows=len(bag.counts),
            exemplar_rows=0 if bag.exemplars is None else len(bag.exemplars),
            sha256=bag_checksum(bag),
            label=row.label,
            case_id=patient and alias("patient", patient),
            site=row.site if sends_sites else None,
            encoder_saw=ENCODER_SAW in record.details,
            values=dict(row.values),
        )
        counts, spread = bag.counts.tobytes(), bag.spread.tobytes()
        packed.append(_PackedSlide(entry, slide, patient, counts, spread))
    return sorted(packed, key=lambda slide: slide.entry.slide_id)


def _write(
    out: Path, index: Index, packed: Sequence[_PackedSlide], options: PackOptions, seal: Seal
) -> None:
    sources = {slide.entry.slide_id: slide.source for slide in packed}
    not_loaded = np.empty(0, np.float32)
    bags = [
        Bag(
            not_loaded,
            np.frombuffer(slide.counts, np.int64),
            np.frombuffer(slide.spread, np.float32),
        )
        for slide in packed
    ]
    write_pack(out, index, bags, load=lambda e: _load(sources[e.slide_id], options), seal=seal)


def _lookup_rows(packed: Sequence[_PackedSlide], cohort: Cohort) -> list[LookupRow]:
    rows = [
        LookupRow(
            slide.source.record.slide_id, slide.patient, slide.entry.slide_id, slide.entry.case_id
        )
        for slide in packed
    ]
    for cause in cohort.left_out.keys() & {*CAUSES, _REMOVED}:
        rows += [LookupRow(name, left_out_because=cause) for name in cohort.left_out[cause]]
    return rows


def _without_removed(
    cohort: Cohort, slides: list[SlideEntry], removed: Removed
) -> tuple[Cohort, list[SlideEntry]]:
    removals = [
        removed.covering(name, patient_names(row.patient) | patient_names(slide.record.case_id))
        for name, row, slide in zip(cohort.ids, cohort.rows, slides, strict=True)
    ]
    if gone := {name: by for name, by in zip(cohort.ids, removals, strict=True) if by}:
        first = gone[min(gone)]
        message = (
            f"{len(gone):,} slides were removed, or their patients were, and are not sent: "
            f"{listed(sorted(gone))}. Take them out of these bags with `toolkit remove`. To send "
            f"{min(gone)} all the same, delete {first}, and removed/{first.name} in each dataset."
        )
        if len(gone) == len(slides):
            raise Refused(f"No slide is left to send. {message}")
        log.warning(f"pack: {message}")
    staying = [slide for slide, by in zip(slides, removals, strict=True) if not by]
    return cohort.without(_REMOVED, [bool(by) for by in removals]), staying


def _made_with(records: Sequence[Record]) -> dict[str, list[str]]:
    return {
        name: values
        for name in MADE_WITH
        if (values := sorted({str(r.details[name]) for r in records if name in r.details}))
    }
