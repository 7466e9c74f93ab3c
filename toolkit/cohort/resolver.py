"""The one resolver: which slides or images take part, with which label, patient and site.

Slide models, MoVL, packs and reports all get their cohort here.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from pathlib import PurePath

import numpy as np

from formats.errors import Refused, listed
from toolkit.cohort.classes import check_sources_agree, check_spellings, class_renames
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.folds import Indices
from toolkit.cohort.patients import Claim, group_patients
from toolkit.cohort.samples import Facts, SampleSet, Unlabelled, gather
from toolkit.tables.ids import site_key, spelling_key, tcga_site
from toolkit.tables.matching import Matches
from toolkit.tables.options import LabelOptions
from toolkit.tables.reading import column_key
from toolkit.tables.rows import LabelRow, is_measured

log = logging.getLogger(__name__)

#: From the numbers of some samples, the pairs among them that are one slide, the earlier first.
FindTwins = Callable[[Sequence[int]], Sequence[tuple[int, int]]]


def resolve(
    sets: Sequence[SampleSet],
    options: LabelOptions,
    *,
    unlabelled: Unlabelled = "drop",
    find_twins: FindTwins | None = None,
    same_patient: Sequence[Hashable] | None = None,
) -> Cohort:
    """Give each sample its label, patient and site, and keep a slide that occurs twice once.

    An input that a table does not mention keeps the labels that it carries. Samples that share a
    key in `same_patient` are known to be one patient's.
    """
    facts = [fact for number, own in enumerate(sets) for fact in gather(number, own)]
    tables = [own.matches for own in sets if own.matches]
    if not tables:
        options.refuse_without_table()
    every_label = {label for fact in facts for label in fact.sample.carried.labels}
    renames = class_renames(options.label_map, every_label.union(*(t.labels for t in tables)))
    for fact in facts:
        has_table = sets[fact.set].matches is not None
        stays = unlabelled == "keep" or (unlabelled == "keep_without_table" and not has_table)
        fact.settle_label(renames, stays_unlabelled=stays)
    if not tables:
        _keep_columns_asked_for(facts, options)
    # A measurement is in `values` too, and is no class.
    _check_labels([f for f in facts if not f.cause and f.label and not is_measured(f.values)])

    copy_of = _drop_twins(facts, find_twins)
    claims = [list(fact.claims(options.patient_pattern)) for fact in facts]
    sources = list(dict.fromkeys(own[0].source for own in claims if own))
    if options.patient_pattern is not None and "the pattern" not in sources:
        raise Refused(
            f"--patient-pattern finds no patient in any id, such as {facts[0].sample.id}. "
            "Correct it, or leave it out."
        )
    slides = [fact.sample.slide for fact in facts]
    groups = group_patients(claims, copy_of, slides, *([same_patient] if same_patient else []))
    names = _patient_names(facts, claims, groups)
    sites, sites_from = _sites(facts)

    kept = {at: fact for at, fact in enumerate(facts) if not fact.cause}
    rows = [
        LabelRow(fact.label, names.get(groups[at]), sites[at], fact.split, fact.values)
        for at, fact in kept.items()
    ]
    # Patients are numbered by name, so that folds do not depend on the order of the inputs.
    order = {groups[at]: spelling_key(names.get(groups[at], f.sample.id)) for at, f in kept.items()}
    number = {group: n for n, group in enumerate(sorted(order, key=order.__getitem__))}
    return Cohort(
        kept=np.array(list(kept), np.int64),
        sets=np.array([fact.set for fact in kept.values()], np.int64),
        ids=[fact.sample.id for fact in kept.values()],
        rows=rows,
        patients=np.array([number[groups[at]] for at in kept], np.int64),
        left_out=_left_out(facts, tables),
        columns=_columns_read(sets),
        patients_from=sources,
        sites_from=sites_from,
    )


def _left_out(facts: Sequence[Facts], tables: Sequence[Matches]) -> dict[str, list[str]]:
    left_out: dict[str, list[str]] = {"empty_or_failed": [], "slides_without_label": []}
    for fact in facts:
        if fact.cause:
            left_out.setdefault(fact.cause, []).append(fact.sample.id)
    return left_out | {"labels_without_slide": _unused_rows(tables)}


def _columns_read(sets: Sequence[SampleSet]) -> dict[str, dict[str, str]]:
    columns = {}
    for number, own in enumerate(sets):
        if own.matches:
            name = PurePath(own.matches.table).name
            columns[name if number == 0 else f"{name} (test set)"] = own.matches.columns
    return columns


def _keep_columns_asked_for(facts: Sequence[Facts], options: LabelOptions) -> None:
    """With no table, the options that name columns choose among those that the input carries."""
    carried = {column_key(key): key for fact in facts for key in fact.sample.carried.values}
    asked = [
        ("about" if column_key(f"about:{name}") in carried else "label", name)
        for name in options.label_columns
    ]
    asked += zip(("time", "event"), options.follow_up, strict=False)
    wanted = {column_key(f"{role}:{name}") for role, name in asked}
    for role, name in [*asked, *(("covariate", name) for name in options.covariates)]:
        if column_key(f"{role}:{name}") not in carried:
            has = listed(sorted(key.replace(":", " ", 1) for key in carried.values()), 20)
            raise Refused(
                f"The {role} column {name!r} is asked for, but no table is read, and the input "
                f"carries {has or 'no such columns'}. Give a table with --labels, or leave the "
                "option out."
            )
    if not wanted:
        return
    for fact in facts:
        fact.values = {
            key: cell
            for key, cell in fact.values.items()
            if column_key(key) in wanted or key.startswith("covariate:")
        }
        if not any(key.startswith(("label:", "about:")) for key in fact.values):
            fact.label = None


def _check_labels(facts: Sequence[Facts]) -> None:
    for number in {fact.set for fact in facts}:
        labels = []
        for fact in facts:
            if fact.set == number:
                source = fact.table.table if fact.table else fact.sample.origin
                labels.append((fact.sample.carried.site or source, source, str(fact.label)))
        check_sources_agree(labels)
    check_spellings(str(fact.label) for fact in facts)


def _drop_twins(facts: Sequence[Facts], find_twins: FindTwins | None) -> list[int]:
    """Leave out each later copy of a slide. Returns the number of each sample's first copy."""
    numbers = [at for at, fact in enumerate(facts) if not fact.cause]
    first = list(range(len(facts)))
    twin_of = {later: earlier for earlier, later in find_twins(numbers)} if find_twins else {}
    with_id: dict[tuple[int, str], int] = {}
    for later in numbers:
        earlier = with_id.setdefault((facts[later].set, facts[later].sample.id), later)
        if (earlier := twin_of.get(later, earlier)) == later:
            continue
        first[later] = first[earlier]
        a, b = facts[first[later]], facts[later]
        both = f"{a.sample.id} in {a.sample.origin} and {b.sample.id} in {b.sample.origin}"
        if a.set != b.set:
            raise Refused(
                f"{both} are the same slide, in the training set and the test set. Remove it "
                "from one of them, or from its label table."
            )
        pairs = [(a.label, b.label), *((cell, b.values.get(key)) for key, cell in a.values.items())]
        for one, other in pairs:
            if one and other and one != other:
                raise Refused(
                    f"{both} are the same slide, labelled {one} and {other}. Correct one label, "
                    "or remove one slide from the label table."
                )
        log.warning(f"{both} are the same slide. It is kept once.")
        a.label, a.values, b.cause = a.label or b.label, b.values | a.values, "duplicates"
    return first


def _patient_names(
    facts: Sequence[Facts], claims: Sequence[Sequence[Claim]], groups: Indices
) -> dict[int, str]:
    """One spelling for each patient that has any. It does not depend on the order of the rows."""
    names: dict[int, str] = {}
    for fact, own, group in zip(facts, claims, groups.tolist(), strict=True):
        if own:
            name, sample = own[0].patient, fact.sample
            if own[0].source == "the input":
                name = str(sample.carried.patient)
            elif own[0].source == "the pattern" and sample.id.startswith(f"{sample.pack_site}/"):
                name = f"{sample.pack_site}/{name}"
            names[group] = min(name, names.get(group, name))
    return names


def _sites(facts: Sequence[Facts]) -> tuple[list[str | None], list[str]]:
    """A table's site column overrides the inputs that it describes, and a blank stays unknown.

    Barcodes serve only where nothing else names a site: a tissue source site is not a hospital.
    """
    from_table = [fact.table is not None and "site" in fact.table.columns for fact in facts]
    pairs = list(zip(facts, from_table, strict=True))
    sites = [fact.row.site if is_listed else fact.sample.carried.site for fact, is_listed in pairs]
    sources = {
        "the table" if is_listed else "the input"
        for site, is_listed in zip(sites, from_table, strict=True)
        if site
    }
    if not sources and not any(from_table):
        sites = [next(filter(None, map(tcga_site, fact.names)), None) for fact in facts]
        sources = {"TCGA barcodes"} if any(sites) else set()
    spellings: dict[str, str] = {}
    return [site and spellings.setdefault(site_key(site), site) for site in sites], sorted(sources)


def _unused_rows(tables: Sequence[Matches]) -> list[str]:
    """One table may label two sets, and each of them sees the other's rows as unused."""
    unused: dict[str, list[str]] = {}
    for table in tables:
        own = set(table.unused)
        unused[table.table] = [
            name for name in unused.get(table.table, table.unused) if name in own
        ]
    return [name for names in unused.values() for name in names]
