import polars as pl
import pytest

from formats import run as runs
from formats.dataset import Dataset
from formats.errors import Refused
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.seen import patient_hash
from toolkit.cohort.sources import Sources
from toolkit.models.mil.guide import EXEMPLARS
from toolkit.workflows.cluster import cluster
from toolkit.workflows.predict import predict
from toolkit.workflows.sharing import pack, pack_run
from toolkit.workflows.train import train

TWO_FOLDS = Protocol(folds=2)


@pytest.fixture(scope="module")
def lesions(synthetic, tmp_path_factory):
    """In one class, 3 of 60 tiles stand out. A single prototype all but hides them."""
    cohort = synthetic(tmp_path_factory.mktemp("lesions"), patients=60, tiles=60, lesion=3, shift=8)
    options = {"on": cohort.features, "k": 1, "protocol": TWO_FOLDS, "settings": None}
    cohort.train(cohort.folder / "plain", **options)
    cohort.train(cohort.folder / "guided", guided=True, **options)
    return cohort


def test_the_second_pass_finds_what_centroids_lose(lesions):
    plain, guided = (runs.read_metrics(lesions.folder / name) for name in ("plain", "guided"))
    assert guided["auroc"]["mean"] > max(0.9, plain["auroc"]["mean"] + 0.1)


def test_each_fold_has_a_guide_that_never_saw_its_patients(lesions):
    table = pl.read_csv(lesions.folder / "guided/predictions.csv")
    for fold in (0, 1):
        guide = runs.read_model(
            lesions.folder / f"guided/folds/repeat0-fold{fold}.safetensors"
        ).as_guide()
        training = table.filter(pl.col("fold") != fold)["case_id"]
        assert guide.patients == set(map(patient_hash, training))


def test_predict_repeats_both_passes(lesions, tmp_path):
    pack_run(lesions.folder / "guided/folds/repeat0-fold1.safetensors", tmp_path / "model")
    found = predict(tmp_path / "model", [lesions.features], tmp_path / "p.csv").table
    held_out = pl.read_csv(lesions.folder / "guided/predictions.csv").filter(fold=1)
    both = held_out.join(found, on="slide_id")
    assert both["p_b"].to_list() == pytest.approx(both["p_b_right"].to_list(), abs=1e-4)


@pytest.mark.parametrize("packed", [False, True])
def test_patients_whom_the_guide_saw_are_not_scored(cohort, run, tmp_path, packed):
    pack_run(run, tmp_path / "model")
    cluster(cohort.features, tmp_path / "bags", k=3, guide=tmp_path / "model" if packed else run)
    with pytest.raises(Refused, match=r"guide .* 24 slides"):
        cohort.train(tmp_path / "run", on=tmp_path / "bags")


def test_a_seen_patients_new_slides_are_not_scored_either(other, run, tmp_path):
    cluster(other.features, tmp_path / "bags", guide=run)
    table = other.table.with_columns(pl.col("case_id").replace("xp0", "p0"))
    with pytest.raises(Refused, match="xs000, xs001"):
        other.train(tmp_path / "run", on=tmp_path / "bags", table=table)


def test_a_guide_travels_and_better_bags_come_back(cohort, other, run, tmp_path):
    pack_run(run, tmp_path / "model")
    cluster(other.features, tmp_path / "bags", k=4, guide=tmp_path / "model")
    bags = Dataset(tmp_path / "bags")
    assert bags.recipe.fingerprint()["guide"] == runs.read_model(run).hash
    assert [len(bags.bag(bags.records[s]).exemplars) for s in ("xs000", "xs001")] == [3, EXEMPLARS]

    pack(bags.path, tmp_path / "back.pack", labels=other.labels, exemplars=True)
    sources = Sources(inputs=[tmp_path / "back.pack"])
    with pytest.raises(Refused, match="Pass that run with --guide"):
        train(sources, tmp_path / "second")
    train(sources, tmp_path / "second", guide=run, protocol=TWO_FOLDS)
    augmented = [
        runs.read_model(r).metadata.settings["augment"] for r in (run, tmp_path / "second")
    ]
    assert augmented == [True, False]
    found = predict(tmp_path / "second", [cohort.features], tmp_path / "p.csv").table
    assert found["predicted"].to_list()[1:] == cohort.table["label"].to_list()[1:]
    with pytest.raises(Refused, match="guide: "):
        predict(tmp_path / "second", [cohort.bags], tmp_path / "p.csv")
