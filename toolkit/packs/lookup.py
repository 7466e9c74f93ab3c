"""The look-up tables beside a key, which turn a pack's pseudonyms back into ids."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from formats.files import digest
from toolkit.packs.pseudonyms import Pseudonyms
from toolkit.tables.ids import patient_key, spelling_key
from toolkit.tables.writing import read_csv, write_csv

log = logging.getLogger(__name__)
SUFFIX = ".lookup.csv"


class LookupRow(NamedTuple):
    """A slide's real ids with those in the pack, or why it is not in the pack."""

    slide_id: str
    case_id: str | None = None
    packed_slide_id: str | None = None
    packed_case_id: str | None = None
    left_out_because: str | None = None


def write_lookup(path: Path, rows: Iterable[LookupRow], site: str) -> None:
    ordered = sorted(rows, key=lambda row: row.slide_id)
    table = pl.DataFrame(ordered, dict.fromkeys(LookupRow._fields, pl.String), orient="row")
    _keep_unrelated_table(path, set(table["packed_slide_id"].drop_nulls()))
    write_csv(table.with_columns(packed_site=pl.lit(site)), path, private=True)


def _keep_unrelated_table(path: Path, sent: set[str]) -> None:
    """Packs in different folders may share a name. One with no slide in common keeps its table."""
    for _, table in _read([path], "packed_slide_id"):
        earlier = sorted(table["packed_slide_id"].drop_nulls())
        if earlier and sent.isdisjoint(earlier):
            kept = path.with_name(f"{path.name.removesuffix(SUFFIX)}.{digest(earlier)[:8]}{SUFFIX}")
            path.replace(kept)
            log.info(f"pack: {path} was that of another pack, and is now {kept}. Keep it too.")


def earlier_spellings(key_file: Path, pseudonym: Pseudonyms) -> dict[str, str]:
    """How each patient was spelt in earlier packs with this key, by `patient_key`."""
    spellings: dict[str, str] = {}
    for _, table in _read(key_file.parent.glob(f"*{SUFFIX}"), "case_id", "packed_case_id"):
        for patient, packed in table.drop_nulls().unique(maintain_order=True).iter_rows():
            if packed == pseudonym("patient", patient):
                spellings.setdefault(patient_key(patient), patient)
    return spellings


def sent_with(key_file: Path, pseudonym: Pseudonyms, sites: Collection[str]) -> pl.DataFrame:
    """The slides in all look-up tables of this key, the latest table first.

    A table of real ids shows no key, so it counts if its site is among `sites`.
    """
    columns = ("slide_id", "case_id", "packed_slide_id", "packed_case_id", "packed_site")
    found = list(_read(key_file.parent.glob(f"*{SUFFIX}"), *columns))
    tables = [pl.DataFrame(schema=dict.fromkeys(columns, pl.String))]
    for _, table in sorted(found, key=lambda pair: -pair[0].stat().st_mtime_ns):
        sent = table.drop_nulls("packed_slide_id")
        for name, _, packed, _, site in sent.head(1).iter_rows():
            has_real_ids = packed == name and spelling_key(site) in sites
            if has_real_ids or packed == pseudonym("slide", name):
                tables.append(sent)
    return pl.concat(tables)


def lookups_of_site(folders: Iterable[Path], site: str) -> list[Path]:
    paths = (path for folder in folders for path in folder.glob(f"*{SUFFIX}"))
    return [
        path
        for path, table in _read(paths, "packed_site")
        if len(table) and spelling_key(table.item(0, 0) or "") == spelling_key(site)
    ]


def _read(paths: Iterable[Path], *columns: str) -> Iterator[tuple[Path, pl.DataFrame]]:
    for path in sorted(paths):
        with contextlib.suppress(OSError, pl.exceptions.PolarsError):  # another user's, or edited
            yield path, read_csv(path).select(columns)
