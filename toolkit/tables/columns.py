"""Which column of a label table holds what, where the user does not say."""

import logging
import re
from collections.abc import Callable, Mapping

import polars as pl

from formats.errors import Refused
from toolkit.tables.ids import WHOLE_NUMBER, is_placeholder, patient_key, tcga_patient
from toolkit.tables.reading import Table, column_key

log = logging.getLogger(__name__)

# In order of preference. They cover CLAM, STAMP, the GDC and HAM10000.
KNOWN_NAMES = {
    "slide": ("slide_id", "slide", "slide_name", "filename", "file_name", "image_id", "image"),
    "label": ("label", "class", "diagnosis", "dx", "target"),
    "patient": (
        *("patient_id", "patient", "case_id", "case", "tcga_participant_barcode"),
        *("bcr_patient_barcode", "case_submitter_id", "lesion_id"),
    ),
    "site": ("hospital", "center", "centre", "site", "site_id"),
    "split": (),
}
ALL_KNOWN_NAMES = tuple(name for names in KNOWN_NAMES.values() for name in names)
_PERSON = re.compile(
    r"(patient|pat|subject|participant|person|donor)_?(id|no|nr|num|number|code|barcode)|mrn|pid"
)

# To a pathologist, a column named `site` may be the place in the body.
_ANATOMY = frozenset(
    """abdomen adrenal anus appendix arm axilla back bile bladder bone bowel brain breast bronchus
    caecum cecum cervix chest colon colorectal colorectum duct duodenum endometrium esophagus
    extremity eye face flexure foot gallbladder gland hand head heart hepatic ileum intestine
    jejunum kidney larynx leg liver ln lobe lung lymph marrow met metastasis metastatic mouth muscle
    neck node nodes oesophagus omentum oral ovary pancreas peritoneum pharynx pleura primary
    prostate rectosigmoid rectum salivary scalp sigmoid skin spleen splenic stomach testis thymus
    thyroid tissue tongue tonsil trunk uterus vagina vulva ascending descending transverse distal
    proximal left right upper middle lower large small soft and of nos""".split()  # noqa: SIM905
)


def candidates(table: Table, named: Mapping[str, str]) -> dict[str, list[str]]:
    """The columns that could have each role: the one that was named, or those known by name."""
    present = table.cells.columns
    found = {role: [key] for role, name in named.items() if (key := column_key(name)) in present}
    # CAMELYON17 lists slides under "patient": a column named for one role has no other.
    taken = {key for (key,) in found.values()}
    for role, known in KNOWN_NAMES.items():
        if role not in named and (free := [n for n in known if n in present and n not in taken]):
            found[role] = free
    if "patient" not in named:
        listed = taken.union(found.get("patient", ()))
        if others := [key for key in present if _PERSON.fullmatch(key) and key not in listed]:
            found["patient"] = found.get("patient", []) + others
    return found


def names_a_case(key: str) -> bool:
    return key in (*KNOWN_NAMES["slide"], *KNOWN_NAMES["patient"]) or bool(_PERSON.fullmatch(key))


def identifiers(column: pl.Series) -> pl.Series:
    """A column of patients or sites, with null for cells such as `unknown`."""
    column = column.str.replace(WHOLE_NUMBER, "$1")
    unknown = [name for name in column.drop_nulls().unique() if is_placeholder(name)]
    return column.replace(unknown, None) if unknown else column


def choose_label(table: Table, keys: list[str]) -> str:
    if len(keys) > 1 and "label" not in keys:
        raise Refused(
            f"{table.name} has several columns that could be the label ({', '.join(keys)}). "
            "Name one with --label-column."
        )
    return keys[0]


def choose_patient(table: Table, keys: list[str]) -> tuple[str, pl.Series]:
    """The column whose groups hold all others', as patients hold their cases, and its cells.

    A blank in it is filled from another row of the same case.
    """
    columns = {key: identifiers(table.cells[key]) for key in keys}
    # Some tables repeat the slide's whole barcode as its case.
    names = pl.DataFrame(
        {key: mapped(c, lambda n: tcga_patient(n) or n) for key, c in columns.items()}
    )
    if len(keys) == 1:
        return keys[0], names[keys[0]]
    groups = pl.DataFrame({key: mapped(names[key], patient_key) for key in keys})

    def holds(outer: str, inner: str) -> bool:
        pairs = groups.select(outer, inner).drop_nulls().unique()
        return pairs[inner].is_unique().all()

    coarsest = [key for key in keys if all(holds(key, other) for other in keys if other != key)]
    if not coarsest:
        raise Refused(
            f"{table.name} has several columns that could be the patient, and they group the "
            f"slides in different ways ({', '.join(table.headers[key] for key in keys)}). Name "
            "the one that identifies a person with --patient-column."
        )
    chosen = min(coarsest, key=lambda key: names[key].null_count())
    same_case = [
        pl.when(groups[key].is_not_null()).then(
            pl.col(chosen).drop_nulls().first().over(groups[key])
        )
        for key in keys
        if key != chosen
    ]
    return chosen, names.select(pl.coalesce(chosen, *same_case)).to_series()


def choose_site(table: Table, keys: list[str], patients: pl.Series | None) -> str | None:
    """The first of the columns that holds hospitals."""
    for key in keys:
        sites = identifiers(table.cells[key])
        if sites.is_null().all():
            continue
        if key != "site" or not (doubt := _why_no_hospital(sites, patients)):
            return key
        log.warning(
            f"The column {table.headers[key]!r} of {table.name} is not taken for the hospital, as "
            f"{doubt}. If it is one, pass --site-column."
        )
    return None


def _why_no_hospital(sites: pl.Series, patients: pl.Series | None) -> str | None:
    def is_anatomy(name: str) -> bool:
        words = re.findall(r"[^\W\d_]+", name.casefold())
        return bool(words) and _ANATOMY.issuperset(words)

    known = sites.drop_nulls()
    if 2 * known.is_in(list(filter(is_anatomy, known.unique()))).sum() > len(known):
        return "it names parts of the body"
    if patients is not None:
        pairs = pl.DataFrame({"patient": patients, "site": sites}).drop_nulls().unique()
        spread = pairs["patient"].unique_counts()
        if 2 * (spread > 1).sum() > len(spread):
            return "most patients have several values in it"
    return None


def mapped(column: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """`function` is called once for each distinct cell. Blanks stay blank."""
    new = {cell: function(cell) for cell in column.drop_nulls().unique()}
    return pl.Series(column.name, [new.get(cell) for cell in column], pl.String)
