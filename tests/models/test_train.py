import json
import shutil

import numpy as np
import polars as pl
import pytest

from formats import run as runs
from formats.errors import Refused
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.interop.importing import import_features
from toolkit.models.mil import fit, study
from toolkit.models.mil.heads import settings_for
from toolkit.tables.options import LabelOptions
from toolkit.workflows.cluster import cluster
from toolkit.workflows.compare import compare
from toolkit.workflows.sharing import pack
from toolkit.workflows.sweep import sweep
from toolkit.workflows.train import train

TWO_FOLDS = Protocol(folds=2)


def predictions(run):
    return pl.read_csv(run / "predictions.csv")


def test_a_tiny_cohort_is_learnt_with_the_defaults(cohort, run):
    metrics, table = json.loads((run / "metrics.json").read_text()), predictions(run)
    assert metrics["auroc"]["mean"] > 0.95 and metrics["accuracy"]["mean"] > 0.9
    assert {"slide_id", "predicted", "p_a", "p_b", "label", "fold"} <= set(table.columns)
    assert table["slide_id"].sort().equals(cohort.table["slide_id"])
    assert table.group_by("case_id").n_unique()["fold"].max() == 1
    assert len(list(run.glob("folds/*.safetensors"))) == 5
    assert set(metrics["sites"]) == {"h0", "h1", "h2"}


def test_shuffled_labels_score_at_chance(synthetic, tmp_path):
    cohort = synthetic(tmp_path / "data", patients=80, tiles=8)
    shuffled = np.random.default_rng(0).permutation(np.repeat(["a", "b"], 40)).repeat(2)
    table = cohort.table.with_columns(label=shuffled)
    metrics = cohort.train(tmp_path / "run", table=table, settings=None)
    assert metrics["auroc"]["mean"] == pytest.approx(0.5, abs=0.12)


def test_a_model_owes_nothing_to_its_held_out_slides(cohort, other, synthetic, tmp_path):
    shifted = synthetic(tmp_path / "shifted", seed=2, prefix="y", shift=30)
    for name, test in (("first", other), ("second", shifted)):
        cohort.train(tmp_path / name, sources={"test": [test.bags], "test_labels": test.labels})
    assert runs.read_model(tmp_path / "first").hash == runs.read_model(tmp_path / "second").hash
    assert predictions(tmp_path / "first")["slide_id"].equals(other.table["slide_id"])


def test_an_external_set_may_share_no_patient_and_no_slide(cohort, synthetic, tmp_path):
    renamed = synthetic(tmp_path / "renamed", prefix="y")
    new_slides = synthetic(tmp_path / "new", seed=5)
    for test, cause in ((new_slides, "The patients p0"), (renamed, "are the same slide")):
        with pytest.raises(Refused, match=cause):
            cohort.train(
                tmp_path / "run", sources={"test": [test.bags], "test_labels": test.labels}
            )


def test_by_site_holds_out_whole_sites_and_their_patients(cohort, tmp_path):
    moved = pl.when(pl.col("slide_id") == "s001").then(pl.lit("h1")).otherwise("site")
    options = {
        "protocol": Protocol(split_by="site"),
        "settings": settings_for("protomixer", epochs=1, domain="site"),
    }
    cohort.train(tmp_path / "run", table=cohort.table.with_columns(site=moved), **options)
    table = predictions(tmp_path / "run")
    assert table["fold"].n_unique() == len(table.unique(["site", "fold"])) == 3
    for (fold,), held_out in table.group_by("fold"):
        model = runs.read_model(tmp_path / f"run/folds/repeat0-fold{fold}.safetensors")
        assert len(model.patients) == 12 - held_out["case_id"].n_unique()


def test_a_split_column_trains_one_model(cohort, tmp_path):
    table = cohort.table.with_columns(part=np.repeat(["train", "test"], [16, 8]))
    options = {"label_options": LabelOptions(split_column="part")}
    cohort.train(tmp_path / "run", table=table, sources=options)
    assert predictions(tmp_path / "run")["slide_id"].equals(table["slide_id"][16:])
    assert len(runs.read_model(tmp_path / "run").patients) == 8


def test_unknown_patients_are_refused_unless_vouched_for(cohort, tmp_path):
    table = cohort.table.drop("case_id")
    with pytest.raises(Refused, match="--one-slide-per-patient"):
        cohort.train(tmp_path / "run", table=table)
    assert not (tmp_path / "run").exists()
    vouched = Protocol(folds=2, one_slide_per_patient=True)
    assert cohort.train(tmp_path / "run", table=table, protocol=vouched)["n_patients"] == 24


def test_a_killed_run_resumes_to_the_same_bytes(cohort, run, tmp_path):
    shutil.copytree(run, killed := tmp_path / "run")
    for name in ("model.safetensors", "metrics.json", "folds/repeat0-fold3.safetensors"):
        (killed / name).unlink()
    kept = (killed / "folds/repeat0-fold0.safetensors").stat().st_mtime_ns
    cohort.train(killed, settings=None)
    assert (killed / "folds/repeat0-fold0.safetensors").stat().st_mtime_ns == kept
    for name in ("model.safetensors", "metrics.json", "predictions.csv"):
        assert (killed / name).read_bytes() == (run / name).read_bytes()


def test_other_settings_or_labels_do_not_touch_a_run(cohort, run):
    with pytest.raises(Refused, match=r"seed: 0 in .*; 1 in this call"):
        cohort.train(run, settings=None, protocol=Protocol(seed=1))
    with pytest.raises(Refused, match="labels: "):
        cohort.train(run, settings=None, table=cohort.table.with_columns(site=pl.lit("h")))
    assert runs.run_damage(run) == []


def test_baselines_learn_on_the_same_folds_and_are_compared(cohort, run, tmp_path):
    extras = settings_for("abmil", epochs=4, learning_rate=0.01, remix=0.5, instance_loss=0.3)
    cohort.train(tmp_path / "linear", on=cohort.features, model="linear")
    cohort.train(tmp_path / "full", on=cohort.features, model="abmil")
    cohort.train(tmp_path / "remix", settings=extras, protocol=TWO_FOLDS)
    table = compare([run, tmp_path / "linear", tmp_path / "full", tmp_path / "remix"])
    assert table["same_folds"].to_list() == [True, True, True, False]
    assert table["k"].to_list() == [4, None, None, 4]
    assert table["auroc"].min() > 0.85 and table["seconds_per_epoch"].min() > 0
    assert "remix=0.5" in table["differs"][3]


def test_features_larger_than_memory_give_the_same_model(cohort, tmp_path, monkeypatch):
    options = {"on": cohort.features, "model": "abmil", "protocol": TWO_FOLDS}
    cohort.train(tmp_path / "held", **options)
    monkeypatch.setattr(fit, "cache_budget", lambda: 0)
    monkeypatch.setattr(study, "cache_budget", lambda: 0)
    cohort.train(tmp_path / "read", **options)
    assert predictions(tmp_path / "read").equals(predictions(tmp_path / "held"))


def test_packs_bring_their_labels(cohort, other, tmp_path):
    packs = [tmp_path / "north.pack", tmp_path / "south.pack"]
    for site, path in zip((cohort, other), packs, strict=True):
        pack(site.bags, path, labels=site.labels, site=path.stem, key=tmp_path / "key")
    options = {"settings": settings_for("linear"), "protocol": Protocol(split_by="site")}
    metrics = train(Sources(inputs=packs), tmp_path / "run", **options)
    assert (metrics["n_slides"], set(metrics["sites"])) == (46, {"north", "south"})
    assert metrics["auroc"]["mean"] > 0.95


def test_the_sweep_trains_each_k(cohort, tmp_path):
    sources = Sources(inputs=[cohort.features], labels=cohort.labels)
    settings = settings_for("protomixer", epochs=1)
    sweep(sources, tmp_path, k=[1, 3], settings=settings, protocol=TWO_FOLDS)
    table = pl.read_csv(tmp_path / "sweep.csv")
    assert table["k"].to_list() == [1, 3] and table["same_folds"].all()


def test_the_kidney_cohort_reaches_its_target(data, tmp_path):
    import_features([data / "tcga/kidney/pt_files"], tmp_path / "features", encoder="hipt")
    cluster(tmp_path / "features", tmp_path / "bags")
    sources = Sources(inputs=[tmp_path / "bags"], labels=data / "tcga/kidney/labels.csv")
    assert train(sources, tmp_path / "run")["auroc"]["mean"] >= 0.98
