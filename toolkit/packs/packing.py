"""The `pack` step: a bag dataset as one file that says as little as it can about its patients."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from formats.bag import Bag
from formats.dataset import Dataset
from formats.errors import Refused
from formats.model import ModelFile
from formats.pack import Entry, Index, bag_checksum, is_pack, read_index, write_pack
from formats.recipe import ENCODER_SAW
from formats.records import MADE_WITH, Record
from formats.run import FOLDS, MODEL, is_run
from toolkit.cohort.cohort import CAUSES
from toolkit.cohort.collection import open_collection
from toolkit.cohort.labelling import label_slides
from toolkit.packs import lookup
from toolkit.packs.history import place_in_history
from toolkit.packs.options import PackOptions
from toolkit.packs.pseudonyms import Pseudonyms
from toolkit.paths import optional_path
from toolkit.tables.ids import patient_key, spelling_key
from toolkit.tables.options import LabelOptions, TableSource

log = logging.getLogger(__name__)

KEY_FILE = "protobag.key"
REAL_IDS = "none"  # the key id of a pack without pseudonyms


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
    if out.exists() and not is_pack(out):
        raise Refused(f"{out} exists and is not an earlier pack. Choose another --out.")
    if options.min_tiles < 1:
        raise Refused(f"--min-tiles {options.min_tiles} is out of range. Give 1 or more.")
    collection = open_collection([dataset]).with_min_tiles(options.min_tiles)
    collection = collection.held_in_memory(sys.maxsize)  # as the pack itself will be
    cohort, slides = label_slides(
        [(collection, labels)], label_options, unlabelled="keep_without_table"
    )
    cohort.log("pack")
    if not slides:
        raise Refused(
            f"No slide of {bags} is left to send. Check its labels, or lower --min-tiles if its "
            f"slides have under {options.min_tiles} tiles."
        )

    key = optional_path(options.key) or bags.resolve().parent / KEY_FILE
    if options.site and not options.keep_ids and options.key is None:
        _check_site_keeps_its_key(options.site, key, out)
    pseudonym = Pseudonyms(key)
    alias = (lambda kind, name: name) if options.keep_ids else pseudonym
    spellings = {} if options.keep_ids else lookup.earlier_spellings(key, pseudonym)
    keep_sites = options.keep_sites or label_options.site_column is not None
    sites_are_given = "TCGA barcodes" not in cohort.sites_from

    packed = []
    rows: list[tuple[str, str | None, str | None, str | None, str | None]] = []
    for slide, row in zip(slides, cohort.rows, strict=True):
        record, bag = slide.record, Bag.from_tensors(slide.tensors())
        bag = bag if options.exemplars else replace(bag, exemplars=None)
        patient = row.patient and spellings.get(patient_key(row.patient), row.patient)
        entry = Entry(
            slide_id=alias("slide", record.slide_id),
            n_tiles=record.n_tiles,
            rows=len(bag.counts),
            exemplar_rows=0 if bag.exemplars is None else len(bag.exemplars),
            sha256=bag_checksum(bag),
            label=row.label,
            case_id=patient and alias("patient", patient),
            site=row.site if keep_sites and sites_are_given else None,
            encoder_saw=ENCODER_SAW in record.details,
            values=dict(row.values),
        )
        packed.append((entry, bag))
        rows.append((record.slide_id, patient, entry.slide_id, entry.case_id, None))
    for cause in cohort.left_out.keys() & CAUSES:
        rows += [(name, None, None, None, cause) for name in cohort.left_out[cause]]

    recipe = collection.recipe
    if recipe.clustering and not options.exemplars:
        recipe = structs.replace(recipe, clustering=structs.replace(recipe.clustering, guide=None))
    packed.sort(key=lambda pair: pair[0].slide_id)
    index = Index(
        site=options.site or pseudonym("site", ""),
        key_id=REAL_IDS if options.keep_ids else pseudonym.key_id,
        recipe=recipe,
        made_with=_made_with([slide.record for slide in slides]),
        slides=[entry for entry, _ in packed],
    )
    index = place_in_history(
        index, frozenset(pseudonym("slide", slide.record.slide_id) for slide in slides), key
    )
    by_id = {entry.slide_id: bag for entry, bag in packed}
    write_pack(out, index, lambda entry: by_id[entry.slide_id])
    table = key.with_name(out.name + lookup.SUFFIX)
    lookup.write_lookup(table, sorted(rows, key=lambda row: row[0]), index.site)
    log.info(f"pack: {len(slides)} slides in {out}. Keep {key} and {table}, and send neither.")
    return table


def pack_model(model: ModelFile, out: Path) -> None:
    """Write the model alone, with no ids, paths or times."""
    if out.is_dir() or (out.exists() and (not is_run(out) or _is_part_of_a_run(out))):
        raise Refused(f"{out} exists and is not an earlier packed run. Choose another --out.")
    model.without_patients().write(out)


def _is_part_of_a_run(file: Path) -> bool:
    folder = file.resolve().parent
    return is_run(folder.parent) if folder.name == FOLDS else file.name == MODEL and is_run(folder)


def _check_site_keeps_its_key(site: str, key: Path, out: Path) -> None:
    """Catch a second key for one site here, and not weeks later where its packs meet."""
    own = Pseudonyms(key).key_id if key.exists() else None
    remedy = "A patient would get two pseudonyms. Pass the site's first key with --key FILE."
    for other in out.parent.glob(f"*{out.suffix}"):
        try:
            index = read_index(other)
        except (OSError, Refused):
            continue
        is_ours = spelling_key(index.site) == spelling_key(site)
        if is_ours and index.key_id not in (own, None, REAL_IDS):
            raise Refused(f"{other} is from the site {site}, and not from the key {key}. {remedy}")
    if own is None:
        beside = [folder for folder in key.parent.parent.glob("*/") if folder != key.parent]
        for table in lookup.lookups_of_site(beside, site)[:1]:
            log.warning(f"{table} shows that {site} has packed with another key before. {remedy}")


def _made_with(records: Sequence[Record]) -> dict[str, list[str]]:
    return {
        name: values
        for name in MADE_WITH
        if (values := sorted({str(r.details[name]) for r in records if name in r.details}))
    }
