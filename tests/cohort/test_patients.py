"""Who is the same patient, at which site, and which slides are one."""

import json
import logging

import numpy as np
import polars as pl
import pytest

from formats.errors import Refused
from formats.pack import Pack
from tests.support import bag_dataset, random_features
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.models.mil.study import plan_study
from toolkit.packs.pseudonyms import Pseudonyms
from toolkit.tables.options import LabelOptions
from toolkit.workflows.sharing import merge, pack
from toolkit.workflows.train import train
from toolkit.workflows.train_options import sources_from


def plan(inputs, table=None, protocol=None, **options):
    return plan_study(sources_from(inputs, {"labels": table, **options}), protocol or Protocol())


def groups(study):
    found = {}
    for name, patient in zip(study.cohort.ids, study.cohort.patients, strict=True):
        found.setdefault(patient, []).append(name[-3:])
    return sorted(found.values())


PAIRS = [[f"{n:03}", f"{n + 1:03}"] for n in range(0, 24, 2)]
ACCESSIONS = pl.Series([f"acc{n}" for n in range(24)])


@pytest.mark.parametrize(("fine", "coarse"), [("case_id", "patient_id"), ("patient", "case_id")])
def test_of_nested_patient_columns_the_coarser_is_taken(cohort, fine, coarse):
    table = cohort.table.rename({"case_id": coarse}).with_columns(ACCESSIONS.alias(fine))
    study = plan(cohort.bags, table)
    assert groups(study) == PAIRS
    assert [used["patient"] for used in study.cohort.columns.values()] == [coarse]


def test_patient_columns_that_cross_are_refused(cohort):
    table = cohort.table.with_columns(patient_id=pl.Series([f"q{(n + 1) // 2}" for n in range(24)]))
    with pytest.raises(Refused, match=r"patient_id, case_id.*--patient-column"):
        plan(cohort.bags, table)
    assert groups(plan(cohort.bags, table, patient_column="case_id")) == PAIRS


def test_labels_of_cases_join_through_a_slide_table_and_split_by_patient(cohort):
    slides = cohort.table.select("slide_id", case_id=ACCESSIONS)
    cases = cohort.table.select("label", patient_id="case_id", case_id=ACCESSIONS)
    assert groups(plan(cohort.bags, cases, slide_table=slides)) == PAIRS


@pytest.mark.parametrize("spellings", [("P{}", "p{}"), ("p {}", "p{}"), ("00{}", "{}")])
def test_two_spellings_are_one_patient_and_get_one_pseudonym(cohort, tmp_path, spellings):
    names = [spellings[n % 2].format(n // 2) for n in range(24)]
    table = cohort.table.with_columns(case_id=pl.Series(names))
    assert groups(plan(cohort.bags, table)) == PAIRS
    pack(cohort.bags, tmp_path / "a.pack", labels=table, key=tmp_path / "key", min_tiles=1)
    assert len({r.case_id for r in Pack(tmp_path / "a.pack").records.values()}) == 12


def test_one_spelling_keeps_its_pseudonym_and_a_later_one_follows_it(cohort, tmp_path):
    key, expected = tmp_path / "key", None
    for name, spelling in (("a", "P"), ("b", "p")):
        table = cohort.table.with_columns(pl.col("case_id").str.replace("p", spelling))
        pack(cohort.bags, tmp_path / name, labels=table, key=key)
        expected = expected or {Pseudonyms(key)("patient", case) for case in table["case_id"]}
        assert {record.case_id for record in Pack(tmp_path / name).records.values()} == expected


@pytest.fixture
def years(synthetic, tmp_path):
    """One hospital's patients, with new slides in a second year."""
    return [synthetic(tmp_path / year, seed=int(year)) for year in ("2025", "2026")]


def test_one_site_with_two_keys_is_refused_where_its_packs_meet(years, tmp_path, caplog):
    packs = [year.folder / "sent.pack" for year in years]
    for year, path, site in zip(years, packs, ("north", "North"), strict=True):
        pack(year.bags, path, labels=year.labels, site=site)
    assert "has packed with another key before" in caplog.text
    merge(packs[:1], tmp_path / "merged")
    for meeting in (
        lambda: merge(packs, tmp_path / "both"),
        lambda: plan(packs),
        lambda: plan(packs[0], test=packs[1]),
        lambda: plan([tmp_path / "merged", packs[1]]),
    ):
        with pytest.raises(Refused, match="different keys"):
            meeting()


def test_a_second_key_is_refused_beside_the_sites_earlier_pack(years, tmp_path):
    pack(years[0].bags, tmp_path / "2025.pack", site="north")
    with pytest.raises(Refused, match=r"2025\.pack is from the site north.*--key"):
        pack(years[1].bags, tmp_path / "2026.pack", site="north")
    assert not (years[1].folder / "protobag.key").exists()


def test_a_patient_is_known_between_a_merged_dataset_and_a_later_pack(years, tmp_path):
    for year, prefix in zip(years, "ab", strict=True):
        options = {"labels": year.labels, "site": "north", "key": tmp_path / "key"}
        pack(year.bags, tmp_path / prefix, **options)
    merge(tmp_path / "a", tmp_path / "merged")
    with pytest.raises(Refused, match="in the training set and the test set"):
        plan(tmp_path / "merged", test=tmp_path / "b")


@pytest.mark.parametrize("sites", [("liver", "colon"), ("ward 1", "ward 2")])
def test_one_id_in_one_table_is_one_patient_whatever_its_site(cohort, other, sites):
    first = cohort.table.with_columns(site=pl.lit(sites[0]))
    second = other.table.with_columns(site=pl.lit(sites[1]), case_id=cohort.table["case_id"])
    with pytest.raises(Refused, match="The patients p0"):
        plan(cohort.bags, pl.concat([first, second]), test=other.bags)


def test_separate_tables_may_number_their_hospitals_patients_alike(cohort, other, tmp_path):
    def tables(*sites):
        for name, own, site in zip("ab", (cohort, other), sites, strict=True):
            columns = {"site": pl.lit(site), "case_id": cohort.table["case_id"]}
            own.table.with_columns(**columns).write_csv(tmp_path / name)
        return {"table": tmp_path / "a", "test": other.bags, "test_labels": tmp_path / "b"}

    assert plan(cohort.bags, **tables("Basel", "Bern")).cohort.summary.n_patients == 24
    with pytest.raises(Refused, match="The patients p0"):
        plan(cohort.bags, **tables("Liver", "Left colon"))


def test_an_organ_is_no_hospital(cohort):
    organs = cohort.table.with_columns(site=pl.Series(["liver", "colon"] * 12))
    assert plan(cohort.bags, organs).cohort.summary.sites == {}
    both = organs.with_columns(hospital=cohort.table["site"])
    assert plan(cohort.bags, both).cohort.summary.sites == {"h0": 8, "h1": 8, "h2": 8}
    assert len(plan(cohort.bags, organs, site_column="site").cohort.summary.sites) == 2


def test_a_pattern_and_a_label_map_apply_without_a_table(cohort, tmp_path):
    table = cohort.table.drop("case_id").with_columns(label=pl.Series(list("abc") * 8))
    options = {"labels": table, "key": tmp_path / "key", "min_tiles": 1, "site": "n"}
    pack(cohort.bags, tmp_path / "open", keep_ids=True, **options)
    study = plan(tmp_path / "open", protocol=Protocol(folds=2), patient_pattern=r"s(\d\d)")
    assert list(map(len, groups(study))) == [10, 10, 4]

    pack(cohort.bags, tmp_path / "closed", **options)
    with pytest.raises(Refused, match="finds no patient"):
        plan(tmp_path / "closed", patient_pattern=r"\d")
    merge(tmp_path / "closed", tmp_path / "merged")
    pack(tmp_path / "merged", tmp_path / "again", label_map=["a=", "b=d"], min_tiles=1)
    assert (
        sorted(r.label for r in Pack(tmp_path / "again").records.values()) == ["c"] * 8 + ["d"] * 8
    )
    with pytest.raises(Refused, match="'stage' is asked for, but no table is read"):
        plan(tmp_path / "merged", label_column="stage")


def test_a_blank_site_does_not_take_its_barcodes(tmp_path):
    ids = [f"TCGA-A{n % 4}-{n:04}-01Z" for n in range(12)]
    bags = bag_dataset(tmp_path, {name: random_features(n) for n, name in enumerate(ids)})
    table = pl.DataFrame(
        {"slide_id": ids, "label": list("aabb" * 3), "Country": ["CH", "DE", None] * 4}
    )
    with pytest.raises(Refused, match="needs every slide's site, and 4 have none"):
        plan(bags, table, Protocol(split_by="site"), site_column="Country")
    assert plan(bags, table).cohort.summary.sites_from == ["TCGA barcodes"]


@pytest.mark.parametrize("word", ["unknown", "UNKNOWN", "n.a.", "?", "-", "Not reported"])
def test_an_unknown_patient_is_named_as_missing(cohort, word):
    table = cohort.table.with_columns(pl.col("case_id").replace({"p0": word, "p1": word}))
    with pytest.raises(Refused, match=r"missing or unknown for 4 slides \(s000"):
        plan(cohort.bags, table)
    vouched = plan(cohort.bags, table, Protocol(one_slide_per_patient=True))
    assert vouched.cohort.summary.n_patients == 14


def test_any_id_on_most_slides_is_taken_for_a_placeholder(tmp_path):
    names = [f"s{n}" for n in range(130)]
    bags = bag_dataset(tmp_path, {name: random_features(n, 6, 4) for n, name in enumerate(names)})
    cases = names[:20] + ["99999"] * 110
    table = pl.DataFrame({"slide_id": names, "label": list("ab" * 65), "case_id": cases})
    with pytest.raises(Refused, match=r"110 slides .* have the patient '99999'"):
        plan(bags, table)
    assert plan(bags, table, patient_column="case_id").cohort.summary.n_patients == 21


@pytest.mark.parametrize("kind", ["bags", "features"])
def test_a_slide_twice_in_one_dataset_is_kept_once_or_refused(tmp_path, kind):
    slides = {f"s{n:03}": random_features(n) for n in range(24)}
    bag_dataset(tmp_path, slides | {"s099": slides["s002"] * np.float32(1.004)})
    rows = [(name, f"p{n // 2}", "ab"[n // 2 % 2]) for n, name in enumerate(slides)]

    def table(label):
        columns = ["slide_id", "case_id", "label"]
        return pl.DataFrame([*rows, ("s099", "p3", label)], columns, orient="row")

    study = plan(tmp_path / kind, table("b"))
    assert study.cohort.left_out["duplicates"] == ["s099"]
    assert ["002", "003", "006", "007"] in groups(study)
    pack(tmp_path / "bags", tmp_path / "sent", labels=table("b"), keep_ids=True)
    assert Pack(tmp_path / "sent").records.keys() == slides.keys()
    with pytest.raises(Refused, match="are the same slide, labelled b and a"):
        plan(tmp_path / kind, table("a"))
    with pytest.raises(Refused, match="are the same slide, labelled b and a"):
        pack(tmp_path / "bags", tmp_path / "sent", labels=table("a"))


def test_a_pack_holds_only_the_slides_that_its_table_lists_and_keeps(cohort, tmp_path):
    options = {"keep_ids": True, "key": tmp_path / "key", "min_tiles": 1}
    lookup = pack(cohort.bags, tmp_path / "a", labels=cohort.table.head(10), **options)
    assert list(Pack(tmp_path / "a").records) == cohort.table["slide_id"][:10].to_list()
    assert pl.read_csv(lookup)["left_out_because"].null_count() == 10
    pack(cohort.bags, tmp_path / "b", labels=cohort.labels, label_map={"a": ""}, **options)
    assert (
        list(Pack(tmp_path / "b").records) == cohort.table.filter(label="b")["slide_id"].to_list()
    )


def test_a_label_map_that_matches_nothing_is_refused(cohort):
    table = cohort.table.with_columns(label=pl.Series(["MSI-H", "MSI-L", "MSS", "2.0"] * 6))
    with pytest.raises(Refused, match=r"'MSI-l'.*Did you mean 'MSI-L'"):
        plan(cohort.bags, table, label_map=["MSI-l=MSS"])
    study = plan(cohort.bags, table, label_map=["MSI-L=MSS", "2.0="])
    assert study.cohort.summary.classes == {"MSI-H": 6, "MSS": 12}


def test_a_run_logs_and_stores_what_it_resolved(cohort, tmp_path, caplog):
    table = cohort.table.rename({"label": "MSI Status"}).tail(22)
    options = LabelOptions(label_column="msi status")
    with caplog.at_level(logging.INFO):
        sources = Sources(inputs=cohort.bags, labels=table, label_options=options)
        train(sources, tmp_path, model="linear", folds=2, epochs=1)
    assert "MSI Status has the classes a 10, b 12" in caplog.text
    assert "22 slides of 11 patients (from the table) at 3 sites" in caplog.text
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    columns = {"slide": "slide_id", "label": "MSI Status", "patient": "case_id", "site": "site"}
    assert metrics["cohort"] == {
        "target": "MSI Status",
        "columns": {"the data frame": columns},
        "classes": {"a": 10, "b": 12},
        "n_patients": 11,
        "patients_from": ["the table"],
        "sites": {"h0": 6, "h1": 8, "h2": 8},
        "sites_from": ["the table"],
    }
    assert metrics["left_out"]["slides_without_label"] == ["s000", "s001"]
