"""The `pack` step: a bag dataset as one file that says as little as it can about its patients."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl
from msgspec import structs

from formats.bag import Bag
from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.pack import Entry, Index, bag_checksum, is_pack, write_pack
from formats.recipe import ENCODER_SAW
from formats.records import MADE_WITH, Record
from toolkit.cohort.collection import Member, open_collection
from toolkit.packs.pseudonyms import Pseudonyms
from toolkit.paths import takes_paths
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import listed
from toolkit.tables.writing import write_csv

log = logging.getLogger(__name__)

KEY_FILE = "protobag.key"


@takes_paths
def pack(
    bags: Path,
    out: Path,
    *,
    labels: Path | None = None,
    label_options: LabelOptions | None = None,
    site: str | None = None,
    key: Path | None = None,
    keep_ids: bool = False,
    keep_sites: bool = False,
    min_tiles: int = 5,
    exemplars: bool = False,
) -> Path:
    """Write a pack, and return the path of the look-up table, which stays with the sender.

    Ids become pseudonyms unless `keep_ids`. Prototypes of under `min_tiles` tiles are folded, and
    smaller slides left out. `keep_sites` sends each slide's own site; `exemplars` a guide's tiles.
    """
    Dataset(bags).require("bags")
    if out.exists() and not is_pack(out):
        raise Refused(f"{out} exists and is not an earlier pack. Choose another --out.")
    collection = open_collection([bags]).labelled(labels, label_options).folded(min_tiles)
    records = [member.record for member in collection.members]
    sent = [member for member in collection.members if member.record.status == "ok"]
    if left_out := [record.slide_id for record in records if record.status != "ok"]:
        log.warning(
            f"pack: {len(left_out)} slides are left out, as they failed, are empty or have under "
            f"{min_tiles} tiles: {listed(left_out)}"
        )
    if not sent:
        raise Refused(f"{bags} has no slide of {min_tiles} tiles or more. Lower --min-tiles.")

    key = key or bags.resolve().parent / KEY_FILE
    pseudonym = Pseudonyms(key)
    alias = (lambda kind, name: name) if keep_ids else pseudonym
    packed = {m.record.slide_id: _entry(m, alias, keep_sites, exemplars) for m in sent}

    recipe = collection.recipe
    if recipe.clustering and not exemplars:
        recipe = structs.replace(recipe, clustering=structs.replace(recipe.clustering, guide=None))
    ordered = sorted(packed.values(), key=lambda pair: pair[0].slide_id)
    index = Index(
        site=site or pseudonym("site", ""),
        recipe=recipe,
        made_with=_made_with([member.record for member in sent]),
        slides=[entry for entry, _ in ordered],
    )
    write_pack(out, index, [bag for _, bag in ordered])
    lookup = key.with_name(f"{out.name}.lookup.csv")
    _write_lookup(lookup, records, {name: entry for name, (entry, _) in packed.items()})
    log.info(f"pack: {len(sent)} slides in {out}. Keep {key} and {lookup}, and send neither.")
    return lookup


def _entry(
    member: Member, alias: Callable[[str, str], str], keep_site: bool, keep_exemplars: bool
) -> tuple[Entry, Bag]:
    try:
        record, bag = member.record, Bag.from_tensors(member.load())
    except SlideError as error:
        raise Refused(str(error)) from error
    bag = bag if keep_exemplars else replace(bag, exemplars=None)
    entry = Entry(
        slide_id=alias("slide", record.slide_id),
        n_tiles=record.n_tiles,
        rows=len(bag.counts),
        exemplar_rows=0 if bag.exemplars is None else len(bag.exemplars),
        sha256=bag_checksum(bag),
        label=record.label,
        case_id=record.case_id and alias("patient", record.case_id),
        site=record.site if keep_site else None,
        encoder_saw=ENCODER_SAW in record.details,
    )
    return entry, bag


def _made_with(records: Sequence[Record]) -> dict[str, list[str]]:
    return {
        name: values
        for name in MADE_WITH
        if (values := sorted({str(r.details[name]) for r in records if name in r.details}))
    }


def _write_lookup(path: Path, records: Sequence[Record], sent: Mapping[str, Entry]) -> None:
    rows = [
        (r.slide_id, r.case_id, entry.slide_id, entry.case_id, None)
        if (entry := sent.get(r.slide_id))
        else (r.slide_id, r.case_id, None, None, r.message or r.status)
        for r in records
    ]
    columns = ("slide_id", "case_id", "packed_slide_id", "packed_case_id", "left_out_because")
    table = pl.DataFrame(rows, dict.fromkeys(columns, pl.String), orient="row")
    write_csv(table, path, private=True)
