"""What is in a result, and whether it is current."""

import shutil
import threading

import polars as pl
import pytest

from formats import run as runs
from formats.errors import Refused
from formats.files import write_json
from formats.run_writer import RunWriter
from formats.verify import verify
from tests.support import feature_dataset, random_features
from toolkit.workflows.cluster import cluster
from toolkit.workflows.predict import predict
from toolkit.workflows.sharing import pack, pack_run
from toolkit.workflows.train import train


def features_of(folder, first_seed):
    return feature_dataset(
        folder, {f"s{n}": random_features(first_seed + n, 20 + first_seed) for n in range(6)}
    )


def test_bags_are_unfinished_while_any_is_behind_its_features(tmp_path):
    bags = tmp_path / "bags"
    cluster(features_of(tmp_path, 0), bags)
    features = features_of(tmp_path, 10)
    assert "6 slides, such as s0, have changed in" in verify(bags)[0]
    assert verify(shutil.copytree(bags, tmp_path / "copy")) == []

    cluster(features, bags, shard="0/2")
    shutil.move(features, tmp_path / "away")
    assert "3 slides, such as s1, are outdated in shard 1/2" in verify(bags)[0]
    for step in (lambda: train(bags, tmp_path / "run"), lambda: pack(bags, tmp_path / "sent")):
        with pytest.raises(Refused, match="is unfinished"):
            step()
    cluster(tmp_path / "away", bags, shard="1/2")
    assert verify(bags) == []


def test_a_dataset_that_was_killed_at_its_start_is_not_whole(cohort, tmp_path):
    shutil.copy(cohort.bags / "dataset.json", tmp_path)
    assert "no slide yet" in verify(tmp_path)[0]


def test_a_run_folder_has_one_owner(cohort, tmp_path):
    options = {"labels": cohort.labels, "model": "linear", "folds": 2, "epochs": 1}
    started, refused = threading.Event(), threading.Event()

    def first_training():
        started.set()
        refused.wait()
        return {}

    first = RunWriter(tmp_path, {"model": "linear", "seed": 1}, {})
    (thread := threading.Thread(target=first.write, args=[first_training])).start()
    started.wait()
    try:
        with pytest.raises(Refused, match="is being trained in another way"):
            train(cohort.bags, tmp_path, **options)
    finally:
        refused.set()
        thread.join()
    assert runs.read_header(tmp_path).settings["seed"] == 1


def test_a_run_from_before_a_new_setting_resumes(cohort, run, tmp_path):
    shutil.copytree(run, old := tmp_path / "run")
    settings = runs.read_header(old).settings
    del settings["token_dropout"], settings["one_slide_per_patient"]
    write_json(old / runs.RUN, runs.RunHeader(settings=settings))
    (old / runs.MODEL).unlink()
    train(cohort.bags, old, labels=cohort.labels)
    assert (old / runs.MODEL).read_bytes() == (run / runs.MODEL).read_bytes()
    with pytest.raises(Refused, match=r"token_dropout: 0\.25 in .*; 0\.5 in this call"):
        train(cohort.bags, old, labels=cohort.labels, token_dropout=0.5)


def test_a_mismatch_is_told_in_words_and_not_in_hashes(cohort, run):
    with pytest.raises(Refused, match="labels, patients or sites are not the same") as refusal:
        train(cohort.bags, run, labels=cohort.table.tail(22))
    assert runs.read_header(run).settings["labels"] not in str(refusal.value)


def test_a_work_folder_gives_only_this_calls_slides(cohort, other, run, tmp_path):
    for day in (cohort, other):
        found = predict(run, day.features, tmp_path / "p.csv", work=tmp_path / "work")
        assert found.table["slide_id"].equals(day.table["slide_id"])


def test_two_inputs_with_like_ids_are_refused(cohort, synthetic, run, tmp_path):
    west = synthetic(tmp_path / "west", seed=3)
    with pytest.raises(Refused, match="each have a slide s000, and the two differ"):
        predict(run, [cohort.bags, west.bags], tmp_path / "p.csv")
    assert len(predict(run, [cohort.bags, cohort.features], tmp_path / "p.csv").table) == 24


def test_a_slide_of_three_tiles_is_predicted_with_its_count(cohort, other, tmp_path):
    pack(cohort.bags, tmp_path / "sent", labels=cohort.labels, key=tmp_path / "key")
    train(tmp_path / "sent", tmp_path / "run", folds=2, epochs=1)
    pack_run(tmp_path / "run", tmp_path / "model")
    table = predict(tmp_path / "model", other.features, tmp_path / "p.csv").table
    row = table.filter(pl.col("slide_id") == "xs000").row(0, named=True)
    assert (row["status"], row["n_tiles"]) == ("ok", 3)
    assert row["message"] == "The model learnt from slides of 5 tiles or more."
