"""Turning the pseudonyms in another site's table back into this site's own ids."""

import logging
from pathlib import Path

import polars as pl

from formats.errors import Refused, listed, require_exists
from formats.files import refuse_foreign
from toolkit.packs import history, lookup
from toolkit.packs.pseudonyms import Pseudonyms
from toolkit.tables.writing import read_csv, write_csv

log = logging.getLogger(__name__)


def identify(table: Path, out: Path, key: Path) -> pl.DataFrame:
    """Write the rows that are about this site's slides or patients, under their real ids."""
    rows = _read(table)
    if out.is_dir() or out.resolve() == table.resolve():
        raise Refused(f"{out} is a folder, or the table itself. Name a new file with --out.")
    refuse_foreign(out, ",".join(rows.columns[:4]), "table of this command")
    if not key.is_file():
        raise Refused(
            f"{key} does not exist. Give the key that `toolkit pack` used with --key FILE."
        )
    sent = lookup.sent_with(key, Pseudonyms(key), history.sites_of(key))
    column = "slide_id" if "slide_id" in rows.columns else "case_id"
    real = sent.select(name for name in ("slide_id", "case_id") if name in rows)
    packed = sent[f"packed_{column}"]
    # An id has its site in front wherever several packs met.
    known = pl.concat(
        real.with_columns(_packed=ids) for ids in (sent["packed_site"] + "/" + packed, packed)
    ).unique("_packed", keep="first", maintain_order=True)
    rest = rows.with_columns(_packed=column).drop(real.columns)
    own = rest.join(known, on="_packed", maintain_order="left").select(rows.columns)
    if own.is_empty():
        raise Refused(
            f"No {column} in {table} is in the look-up tables of {key}, which are the files "
            f"*{lookup.SUFFIX} beside it. Give the key that `toolkit pack` used with --key FILE."
        )
    write_csv(own, out, private=True)
    log.info(f"identify: {len(own):,} of {len(rows):,} rows are this site's, and are in {out}")
    others = rest.join(known, on="_packed", how="anti")["_packed"].drop_nulls()
    sites = sent["packed_site"].unique().to_list()
    if lost := [name for name in others if name.partition("/")[0] in sites or "/" not in name]:
        log.warning(
            f"{len(lost):,} rows are left out as no look-up table has them, as after a "
            f"withdrawal: {listed(lost)}"
        )
    return own


def _read(table: Path) -> pl.DataFrame:
    require_exists(table)
    try:
        rows = read_csv(table)
    except (pl.exceptions.PolarsError, OSError):
        rows = pl.DataFrame()
    if "slide_id" not in rows.columns and "case_id" not in rows.columns:
        raise Refused(
            f"{table} is not a CSV table with a slide_id or case_id column. Give a run's "
            "predictions.csv, or the table that `toolkit predict` wrote."
        )
    return rows
