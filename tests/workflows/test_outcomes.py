"""Survival, regression, patients and covariates, from a table to a report, on synthetic bags."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from sksurv.metrics import concordance_index_censored

import toolkit
from formats.errors import Refused
from tests.support import bag_dataset

QUICK = {"epochs": 3, "members": 2, "folds": 2, "learning_rate": 0.01}
SURVIVAL = {"time_column": "days", "event_column": "dead"}
FIRST = pl.col("case_id") == "P0"
IN_MONTHS = pl.when(sex="F").then(30).otherwise(1)


class Hospital:
    """Every third patient has two slides. `hidden` drives all outcomes, and age drives survival."""

    def __init__(self, folder, *, patients=72, seed=0, prefix="", offset=0.0):
        rng, slides, rows = np.random.default_rng(seed), {}, []
        for patient in range(patients):
            hidden, age = rng.normal(size=2)
            days = 1000 * rng.exponential() * np.exp(-1.5 * hidden - age)
            end = rng.uniform(100, 5000)
            for number in range(1 + (patient % 3 == 0)):
                name = f"{prefix}s{patient}-{number}"
                tiles = 2 + offset + rng.normal(size=(12 + patient, 8))
                slides[name] = (tiles + hidden * np.eye(8)[0]).astype(np.float32)
                row = {"slide_id": name, "case_id": f"P{patient}", "age": round(60 + 10 * age)}
                row |= {"days": round(min(days, end)), "dead": int(days < end)}
                row |= {
                    "grade": "high" if hidden + age / 2 > 0 else "low",
                    "sex": "FM"[patient % 2],
                }
                rows.append(
                    row | {"hrd": 30 + 10 * hidden, "purity": -hidden if patient % 5 else None}
                )
        self.table, self.bags = pl.DataFrame(rows), bag_dataset(folder, slides)
        self.features = folder / "features"

    def train(self, out, table=None, **options):
        labels = self.table if table is None else table
        return toolkit.train(self.bags, out, labels=labels, **QUICK | options)


@pytest.fixture(scope="module")
def north(tmp_path_factory):
    return Hospital(tmp_path_factory.mktemp("north"))


@pytest.fixture(scope="module")
def south(tmp_path_factory):
    return Hospital(tmp_path_factory.mktemp("south"), patients=40, seed=1, prefix="south-")


@pytest.fixture(scope="module")
def survival_run(north, tmp_path_factory):
    run = tmp_path_factory.mktemp("survival")
    gaps = north.table.with_columns(age=pl.when(pl.col("case_id") != "P1").then("age"))
    north.train(run, gaps, **SURVIVAL, covariate=["age", "sex"], survival_at=365)
    return run


def read(run):
    return json.loads((run / "metrics.json").read_text()), pl.read_csv(run / "predictions.csv")


def test_survival_has_a_row_for_each_patient_and_shows_what_slides_add(survival_run, tmp_path):
    metrics, table = read(survival_run)
    assert sorted(table["case_id"]) == sorted(f"P{n}" for n in range(72))
    folds = table.partition_by("fold")
    parts = metrics["covariates"]
    for name, column in [("both", "risk"), ("covariates_only", "covariates_only.risk")]:
        each = [concordance_index_censored(f["event"] == 1, f["time"], f[column])[0] for f in folds]
        assert parts[name]["c_index"]["mean"] == pytest.approx(np.mean(each))
    both, slides, clinical = (
        parts[n]["c_index"]["mean"] for n in ("both", "slides_only", "covariates_only")
    )
    assert metrics["c_index"]["mean"] == both > slides > 0.62
    assert parts["gain"]["c_index"]["mean"] == pytest.approx(both - clinical)
    assert parts["gain"]["c_index"]["ci95"][0] > 0 and metrics["log_rank"]["p"] < 0.01
    alive = table.filter((pl.col("time") > 365) | (pl.col("event") == 1))["time"] > 365
    assert table["survival_at_365"].mean() == pytest.approx(alive.mean(), abs=0.1)
    toolkit.write_report(survival_run, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Kaplan-Meier", "Numbers at risk", "Log-rank", "gain"))
    for words in ("4 prototypes", "3 epochs", "Efron", "covariates age, sex", "2-fold"):
        assert words in page


def test_a_censoring_column_gives_the_same_model_as_its_opposite(north, tmp_path):
    table = north.table.with_columns(censored=1 - pl.col("dead"))
    one = north.train(tmp_path / "a", model="linear", **SURVIVAL)
    other = north.train(
        tmp_path / "b", table, model="linear", time_column="days", censored_column="censored"
    )
    assert one["c_index"] == other["c_index"] and one["c_index"]["mean"] > 0.62


def test_predict_joins_a_patients_slides_and_needs_the_covariates(survival_run, south):
    model = toolkit.load_model(survival_run)
    table = model.predict(south.bags, labels=south.table, survival_at=[100, 900])
    assert len(table) == 40 and "south-s0-0;south-s0-1" in table["slide_id"]
    assert (table["survival_at_100"] > table["survival_at_900"]).all()
    assert table["unfamiliar"].sum() <= 14
    for labels, message in [
        (None, "covariate column 'age' is asked for"),
        (south.table.with_columns(age=pl.col("age") * 365), "same unit"),
        (south.table.with_columns(age=pl.col("age") / 10), "same unit"),
        (
            south.table.with_columns(age=pl.when(FIRST).then(20000).otherwise("age")),
            r"s0-0 \(20000\)",
        ),
        (south.table.with_columns(sex=pl.col("sex") + "ale"), "same categories"),
    ]:
        with pytest.raises(Refused, match=message):
            model.predict(south.bags, labels=labels)
    blank = model.predict(south.bags, labels=south.table.with_columns(sex=None))
    assert blank["risk"].mean() == pytest.approx(table["risk"].mean(), abs=0.02)
    with pytest.raises(Refused, match="past the end of follow-up"):
        model.predict(south.bags, labels=south.table, survival_at=1e5)


def test_evaluate_scores_a_new_hospital_and_its_summary_names_nobody(
    survival_run, north, south, tmp_path
):
    toolkit.pack(survival_run, packed := tmp_path / "model.pack")
    metrics = toolkit.evaluate(
        packed, south.features, out := tmp_path / "out", labels=south.table, **SURVIVAL
    )
    table = read(out)[1]
    expected = concordance_index_censored(table["event"] == 1, table["time"], table["risk"])[0]
    assert metrics["c_index"]["mean"] == pytest.approx(expected) and expected > 0.7
    predicted = toolkit.load_model(packed).predict(south.bags, labels=south.table)
    assert predicted.sort("case_id")["risk"].to_list() == pytest.approx(
        table.sort("case_id")["risk"].to_list(), abs=1e-4
    )
    summary = (out / "metrics.json").read_text()
    assert "south-" not in summary and '"P1' not in summary and str(tmp_path) not in summary
    assert "Kaplan-Meier" in (out / "report.html").read_text()

    renamed = north.table.with_columns(pl.col("case_id") + "x")
    for run, bags, labels in [
        (packed, north.bags, renamed),
        (survival_run, south.bags, south.table),
    ]:
        with pytest.raises(Refused, match="was trained on"):
            toolkit.evaluate(run, bags, out, labels=labels, **SURVIVAL)
    with pytest.raises(Refused, match="is taken"):
        toolkit.evaluate(packed, south.bags, survival_run, labels=south.table, **SURVIVAL)


@pytest.mark.parametrize("model", ["protomixer", "abmil", "linear"])
def test_several_measurements_with_gaps_and_decimal_commas(north, tmp_path, model):
    typed = north.table.with_columns(pl.col("hrd").round(2).cast(str).str.replace(r"\.", ","))
    options = {"task": "regression", "label_column": ["hrd", "purity"], "model": model}
    metrics = north.train(tmp_path / "run", typed, **options)["targets"]
    table = read(tmp_path / "run")[1]
    assert table["hrd.label"].sort().to_list() == north.table["hrd"].round(2).sort().to_list()
    assert table["purity.label"].null_count() == north.table["purity"].null_count()
    assert table["purity.predicted"].null_count() == 0
    assert metrics["hrd"]["r2"]["mean"] > 0.6 and metrics["purity"]["pearson"]["mean"] > 0.8
    assert sum(fold["n"] for fold in metrics["hrd"]["patient_level"]["folds"]) == 72
    toolkit.write_report(tmp_path / "run", tmp_path / "report.html")
    assert toolkit.compare(tmp_path / "run")["target"].to_list() == ["hrd", "purity"]


def test_a_threshold_is_stored_and_used_and_compare_pairs_the_runs(north, south, tmp_path):
    metrics = north.train(run := tmp_path / "run", label_column="grade", sensitivity=0.9)
    table = read(run)[1]
    high = table.filter(label="high")
    assert metrics["sensitivity"]["pooled"] == (high["predicted"] == "high").mean() > 0.75
    assert ((table["p_high"] >= table["threshold"]) == (table["predicted"] == "high")).all()
    assert table["threshold"].n_unique() == 2
    new = toolkit.load_model(run).predict(south.bags)
    assert ((new["p_high"] >= metrics["target"]["threshold"]) == (new["predicted"] == "high")).all()
    means = table.group_by("case_id", "label").agg(pl.col("p_high").mean())
    expected = roc_auc_score(means["label"] == "high", means["p_high"])
    assert metrics["patient_level"]["auroc"]["pooled"] == pytest.approx(expected)

    both = north.train(tmp_path / "both", label_column="grade", covariate="age", model="linear")
    row = toolkit.compare([run, tmp_path / "both"]).row(1, named=True)
    assert row["auroc_difference"] == pytest.approx(
        both["auroc"]["mean"] - metrics["auroc"]["mean"]
    )
    assert row["auroc_difference_low"] < row["auroc_difference"] < row["auroc_difference_high"]


def test_packs_carry_only_what_was_asked_for(north, south, tmp_path):
    for name, site in [("north", north), ("south", south)]:
        options = {"labels": site.table, "site": name, "key": tmp_path / f"{name}.key"}
        toolkit.pack(site.bags, tmp_path / name, **options, **SURVIVAL, covariate="age")
        toolkit.pack(site.bags, tmp_path / f"{name}-hrd", **options, label_column="hrd")
        months = site.table.with_columns(pl.col("days") / 30)
    assert not any(word in (tmp_path / "north").read_bytes() for word in (b"hrd", b"grade", b"sex"))
    toolkit.merge([tmp_path / "north", tmp_path / "south"], tmp_path / "merged")
    quick = QUICK | {"model": "linear", "split_by": "site"}
    metrics = toolkit.train(
        tmp_path / "merged", tmp_path / "a", task="survival", covariate="age", **quick
    )
    assert metrics["n_patients"] == 112 and metrics["c_index"]["mean"] > 0.75
    packs = [tmp_path / "north-hrd", tmp_path / "south-hrd"]
    metrics = toolkit.train(packs, tmp_path / "b", task="regression", **quick)
    assert metrics["target"]["name"] == "hrd" and metrics["pearson"]["mean"] > 0.8

    toolkit.pack(south.bags, tmp_path / "south", **options | {"labels": months}, **SURVIVAL)
    toolkit.pack(south.bags, packs[1], **options, label_column="purity")
    for inputs, options, message in [
        ([tmp_path / "north", tmp_path / "south"], {"task": "survival"}, "different units"),
        (packs, {"task": "regression"}, "no label column in common"),
        (packs, {"task": "regression", "covariate": "age"}, "'age' is asked for"),
    ]:
        with pytest.raises(Refused, match=message):
            toolkit.train(inputs, tmp_path / "c", **options)


@pytest.mark.parametrize(
    ("options", "metric", "chance", "margin"),
    [
        ({"label_column": "grade"}, "auroc", 0.5, 0.15),
        ({"label_column": "hrd", "task": "regression"}, "pearson", 0, 0.25),
        (SURVIVAL, "c_index", 0.5, 0.12),
    ],
)
def test_shuffled_targets_score_at_chance(north, tmp_path, options, metric, chance, margin):
    patients = north.table.drop("slide_id").unique(maintain_order=True)
    found = []
    for seed in range(3):
        shuffled = patients.with_columns(pl.col("case_id").shuffle(seed=seed))
        table = north.table.select("slide_id", "case_id").join(shuffled, on="case_id")
        found.append(north.train(tmp_path / str(seed), table, **options)[metric]["mean"])
    assert np.mean(found) == pytest.approx(chance, abs=margin)


def test_other_tissue_is_unfamiliar_on_either_side(survival_run, tmp_path, caplog):
    toolkit.pack(survival_run, tmp_path / "model")
    for offset in (-1.0, 3.0):
        other = Hospital(tmp_path / str(offset), patients=4, seed=2, offset=offset)
        table = toolkit.load_model(tmp_path / "model").predict(other.bags, labels=other.table)
        assert table["unfamiliar"].all()
    assert "4 of 4 are unfamiliar" in caplog.text


def test_the_paper_preset_and_a_sweep_take_patients(north, tmp_path):
    small = {
        "blocks": 1,
        "token_width": 4,
        "channel_width": 4,
        "domain_widths": (4, 4),
        "epochs": 1,
    }
    options = {"labels": north.table, "folds": 2, **SURVIVAL}
    toolkit.train(north.bags, tmp_path / "paper", preset="paper", **small, **options)
    assert len(read(tmp_path / "paper")[1]) == 72
    table = toolkit.sweep(north.features, tmp_path / "sweep", k=[1, 2], **options | QUICK)
    assert (table["c_index"] > 0.58).all() and table["c_index_difference"].count() == 1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"dead": pl.lit(0)}, SURVIVAL, "has no event"),
        (
            {
                "f": pl.when(FIRST).then(2).otherwise(pl.col("sex") == "F"),
                "dead": pl.col("dead") * ~FIRST,
            },
            SURVIVAL | {"split_column": "f", "folds": 5},
            r"fold 2 \(P0\) has no event",
        ),
        ({"hrd": pl.lit(3)}, {"task": "regression", "label_column": "hrd"}, "same value of hrd"),
        (
            {"hrd": pl.when(FIRST).then(-999).otherwise("hrd")},
            {"task": "regression", "label_column": "hrd"},
            "-999.*s0-0",
        ),
        ({}, {"task": "regression", "label_column": "sex"}, r"not a number for s0-0 \(F\)"),
        ({}, {"label_column": "hrd"}, "Pass --task regression|`task` regression"),
        (
            {"grade": pl.col("slide_id").str.tail(1)},
            {"label_column": "grade", "level": "patient"},
            "patients P0.* differ",
        ),
        ({}, {"label_column": "sex", "sensitivity": 0.9}, "Name one of F, M"),
        ({"site": pl.col("sex"), "days": pl.col("days") / IN_MONTHS}, SURVIVAL, "different units"),
        (
            {"site": pl.col("sex"), "age": pl.col("age") * IN_MONTHS},
            SURVIVAL | {"covariate": "age"},
            "different units",
        ),
        (
            {"site": pl.col("sex"), "g": pl.col("sex") + pl.col("grade")},
            SURVIVAL | {"covariate": "g"},
            "same categories",
        ),
        (
            {"dss_event": pl.col("dead"), "os_days": pl.col("days")},
            {"time_column": "os_days", "event_column": "dss_event"},
            "different endpoints",
        ),
        (
            {"hrd": pl.when(FIRST).then(-1).otherwise(pl.col("hrd").abs())},
            {"task": "regression", "label_column": "hrd"},
            "code for a missing",
        ),
        (
            {
                "label": pl.when(sex="F")
                .then(pl.col("dead").cast(str))
                .otherwise(pl.col("dead").cast(bool).cast(str))
            },
            {},
            "spelt in several ways",
        ),
        ({}, {"label_column": "sex", "positive": "X"}, "the classes are F, M"),
        ({}, SURVIVAL | {"positive": "X"}, "belongs to classification"),
        ({}, {"label_column": "sex", "covariate": "case_id"}, "holds ids or free text"),
        ({}, {"label_column": "grade", "label_map": "low=NA"}, "which tables read as no value"),
        (
            {"f": pl.col("sex")},
            {"label_column": "grade", "split_column": "f", "folds": 3},
            "each decide",
        ),
    ],
)
def test_bad_input_is_refused_with_its_rows(north, tmp_path, change, options, message):
    with pytest.raises(Refused, match=message):
        north.train(tmp_path / "run", north.table.with_columns(**change), **options)
    assert not (tmp_path / "run").exists()


def test_a_flag_given_as_text_is_refused(north, tmp_path):
    with pytest.raises(TypeError, match="True or False"):
        toolkit.pack(north.bags, tmp_path / "pack", keep_ids="no")


def test_labels_of_0_and_1_keep_their_columns_name(north, south, tmp_path):
    for name, site, column in [("north", north, "msi"), ("south", south, "braf")]:
        labels = site.table.with_columns(pl.col("dead").alias(column))
        toolkit.pack(site.bags, tmp_path / name, labels=labels, label_column=column, site=name)
    with pytest.raises(Refused, match=r"different columns \(msi, braf\)"):
        toolkit.train([tmp_path / "north", tmp_path / "south"], tmp_path / "both")
    toolkit.train(tmp_path / "north", tmp_path / "run", model="linear", **QUICK)
    with pytest.raises(Refused, match="predicts msi, and the input carries braf"):
        toolkit.evaluate(tmp_path / "run", tmp_path / "south", tmp_path / "out")
