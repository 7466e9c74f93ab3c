"""The `pack` step: a bag dataset as one file that says as little as it can about its patients."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from formats import envelope
from formats.bag import Bag
from formats.dataset import DATA_FILES, Dataset
from formats.encryption import is_encrypted
from formats.envelope import Outgoing, Seal
from formats.errors import Refused, listed
from formats.model import ModelFile
from formats.pack import Entry, Index, Site, bag_checksum, read_index
from formats.pack_writer import write_pack
from formats.paths import in_bucket
from formats.recipe import ENCODER_SAW
from formats.records import MADE_WITH, Record, slide_key
from formats.removed import Removed
from formats.run import FOLDS, MODEL, is_run
from toolkit.batch.memory import release_freed_memory
from toolkit.cohort.cohort import CAUSES, Cohort
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import open_collection
from toolkit.packs import disclosure, lookup
from toolkit.packs.history import place_in_history, removals_of_site
from toolkit.packs.options import PackOptions
from toolkit.packs.pseudonyms import KEY_FILE, REAL_IDS, Pseudonyms
from toolkit.packs.returning import patient_names
from toolkit.paths import as_paths, optional_path
from toolkit.tables.ids import patient_key, spelling_key
from toolkit.tables.options import LabelOptions, TableSource

log = logging.getLogger(__name__)

# Bags are read three times, and from their files each time if they take more than this.
_HELD_BYTES = 128 << 20
_BAG = DATA_FILES["bags"]
_REMOVED = "removed"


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
    seal, key = _seal_for(out, "pack", options), _key_file(bags, options)
    if options.min_tiles < 1:
        raise Refused(f"--min-tiles {options.min_tiles} is out of range. Give 1 or more.")
    collection = open_collection([dataset]).with_min_tiles(options.min_tiles)
    if (
        sum(f.size for r in dataset.records.values() for f in r.files if f.name == _BAG)
        < _HELD_BYTES
    ):
        collection = collection.held_in_memory(_HELD_BYTES)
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
        _check_site_keeps_its_key(options.site, key, out)
    pseudonym = Pseudonyms(key)
    site = options.site or pseudonym("site", "")
    removed = removals_of_site(site, dataset, key)
    cohort, slides = _without_removed(cohort, slides, removed)
    cohort.log("pack")
    alias = (lambda kind, name: name) if options.keep_ids else pseudonym
    spellings = {} if options.keep_ids else lookup.earlier_spellings(key, pseudonym)
    keep_sites = options.keep_sites or label_options.site_column is not None
    sites_are_given = "TCGA barcodes" not in cohort.sites_from

    def load(slide: SlideEntry) -> Bag:
        bag = Bag.from_tensors(slide.tensors())
        return bag if options.exemplars else replace(bag, exemplars=None)

    packed = []
    rows: list[tuple[str, str | None, str | None, str | None, str | None]] = []
    for slide, row in zip(slides, cohort.rows, strict=True):
        record, bag = slide.record, load(slide)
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
        # As bytes: small arrays kept between large temporary ones would fragment the heap.
        packed.append((entry, (bag.counts.tobytes(), bag.spread.tobytes()), slide))
        rows.append((record.slide_id, patient, entry.slide_id, entry.case_id, None))
    for cause in cohort.left_out.keys() & {*CAUSES, _REMOVED}:
        rows += [(name, None, None, None, cause) for name in cohort.left_out[cause]]

    recipe = collection.recipe
    if recipe.clustering and not options.exemplars:
        recipe = structs.replace(recipe, clustering=structs.replace(recipe.clustering, guide=None))
    packed.sort(key=lambda each: each[0].slide_id)
    index = Index(
        site=site,
        key_id=REAL_IDS if options.keep_ids else pseudonym.key_id,
        recipe=recipe,
        made_with=_made_with([slide.record for slide in slides]),
        slides=[entry for entry, _, _ in packed],
    )
    patients = {s.record.slide_id: row.patient for s, row in zip(slides, cohort.rows, strict=True)}
    index = place_in_history(index, patients, bags, removed, key)
    by_id = {entry.slide_id: slide for entry, _, slide in packed}
    no_rows = np.empty(0, np.float32)
    outlines = [
        Bag(no_rows, np.frombuffer(counts, np.int64), np.frombuffer(spread, np.float32))
        for _, (counts, spread), _ in packed
    ]
    write_pack(out, index, outlines, load=lambda entry: load(by_id[entry.slide_id]), seal=seal)
    del outlines, packed
    release_freed_memory()
    table = key.with_name(out.name + lookup.SUFFIX)
    lookup.write_lookup(table, sorted(rows, key=lambda row: row[0]), index.site)
    log.info(f"pack: for each slide, {out} has {', '.join(disclosure.columns(index))}.")
    log.info(
        f"pack: {len(slides)} slides in {out}, {_how_sealed(seal)}. Keep {key} and {table}, and "
        "send neither."
    )
    return table


def pack_model(model: ModelFile, out: Path, options: PackOptions) -> None:
    """Write the model alone, with no ids, paths or times."""
    seal = _seal_for(out, "model", options)
    if out.exists() and _is_part_of_a_run(out):
        raise Refused(f"{out} exists and is not an earlier packed run. Choose another --out.")
    tensors = {name: Outgoing.of(a) for name, a in model.without_patients().tensors().items()}
    site = options.site if seal.signing_key else None
    envelope.write(out, "model", tensors, seal, checksum=False, site=site)
    log.info(f"pack: the model alone is in {out}, {_how_sealed(seal)}.")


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


def _key_file(bags: Path, options: PackOptions) -> Path:
    """Others may read a bucket, so the key and the look-up tables beside it are never there."""
    if (given := optional_path(options.key)) is not None:
        if in_bucket(given):
            raise Refused(f"--key {given} is in a bucket. Keep it on a disk of your own.")
        return given
    if not in_bucket(bags):
        return bags.resolve().parent / KEY_FILE
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return home / "protobag" / slide_key(spelling_key(options.site or "site")) / KEY_FILE


def _seal_for(out: Path, kind: str, options: PackOptions) -> Seal:
    """Refuse a wrong `--out`, site or key before any work."""
    try:
        msgspec.convert(options.site or None, Site | None)
    except msgspec.ValidationError as error:
        raise Refused(
            f"--site {options.site!r} has a slash, or over 100 characters. Choose another name."
        ) from error
    to = as_paths(options.to)
    if is_encrypted(out):
        if not to:
            raise Refused(
                f"{out} is encrypted, and this call would leave it readable. Add --to KEY, or "
                "choose another --out."
            )
    elif out.exists() and not envelope.has_kind(out, kind):
        what = "packed run" if kind == "model" else kind
        raise Refused(f"{out} exists and is not an earlier {what}. Choose another --out.")
    if options.sign is not None and not options.site and kind == "pack":
        log.warning("With no --site, the receiver must list your key under the site's pseudonym.")
    return Seal.of(to, optional_path(options.sign))


def _how_sealed(seal: Seal) -> str:
    count = len(seal.recipients)
    encrypted = f"encrypted to {count} key{'s' * (count > 1)}" if count else "not encrypted"
    return f"{encrypted} and {'signed' if seal.signing_key else 'not signed'}"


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
