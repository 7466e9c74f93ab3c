"""Which slides of a dataset a user means by a slide's or a patient's id."""

from collections.abc import Mapping, Sequence

from formats.errors import Refused
from formats.records import Record
from toolkit.batch.inputs import slide_id
from toolkit.cohort.patients import Claim, group_patients
from toolkit.cohort.samples import Sample, SampleSet, gather
from toolkit.tables.ids import SlideFinder, patient_key, spelling_key
from toolkit.tables.labels import LabelTable
from toolkit.tables.matching import match_rows
from toolkit.tables.rows import LabelRow

_OWN_ID = "its id"


def slide_meant(name: str, slide_ids: Sequence[str]) -> str:
    """By its id or its file's name. A merged dataset's `site/` may be left out if that is clear."""
    if name in slide_ids:
        return name
    at_sites = [known for known in sorted(slide_ids) if known.partition("/")[2] == name]
    if len(at_sites) > 1:
        raise Refused(f"Several sites have a slide {name}. Name one: {', '.join(at_sites)}.")
    if at_sites:
        return at_sites[0]
    return SlideFinder(slide_ids)(name) if slide_id(name) != name or "/" not in name else name


def slides_of_patients(
    patients: Sequence[str],
    records: Mapping[str, Record],
    table: LabelTable | None,
    pattern: str | None,
) -> tuple[dict[str, list[str]], list[str]]:
    """Each patient's slides as the resolver groups them, with those that only the table lists.

    Also returns the slides of which no source says whose they are.
    """
    ids = list(records)
    for part in filter(None, [table, table and table.slide_table]):
        find = SlideFinder(ids)
        named = map(find, part.roles["slide"].drop_nulls()) if "slide" in part.headers else ()
        ids += sorted({name if name in records else slide_id(name) for name in named} - set(ids))
    if not ids:
        return {name: [] for name in patients}, []
    samples = [_sample(records.get(name) or Record(slide_id=name)) for name in ids]
    facts = gather(0, SampleSet(samples, match_rows(table, ids) if table else None))
    # A slide of which nothing is said is its own patient.
    claims = [list(fact.claims(pattern)) or [Claim(_OWN_ID, fact.sample.id)] for fact in facts]
    groups = group_patients(claims).tolist()
    found = {}
    for name in patients:
        meant = {g: c for g, own in zip(groups, claims, strict=True) for c in own if _is(c, name)}
        if len(meant) > 1 and len(sites := {claim.site for claim in meant.values()}) > 1:
            choices = ", ".join(sorted(f"{site}/{name}" for site in sites if site))
            raise Refused(f"Several sites have a patient {name}. Name one: {choices}.")
        found[name] = [slide for slide, g in zip(ids, groups, strict=True) if g in meant]
    unknown = (name for name, own in zip(ids, claims, strict=True) if own[0].source == _OWN_ID)
    return found, [name for name in unknown if name in records]


def _sample(record: Record) -> Sample:
    site, slash, bare = record.slide_id.partition("/")
    slides_site = site if slash else None
    owner, has_owner, _ = (record.case_id or "").partition("/")
    return Sample(
        id=record.slide_id,
        carried=LabelRow(patient=record.case_id),
        names=(bare if slash else record.slide_id,),
        pack_site=owner if has_owner else slides_site,
    )


def _is(claim: Claim, name: str) -> bool:
    site, _, bare = name.partition("/")
    at_site = claim.site is not None and spelling_key(claim.site) == spelling_key(site)
    return claim.key == patient_key(name) or (at_site and claim.key == patient_key(bare))
