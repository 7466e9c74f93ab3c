import shutil

import polars as pl
import pytest

from formats.errors import Refused
from toolkit.workflows.cluster import cluster
from toolkit.workflows.predict import predict
from toolkit.workflows.sharing import pack_run


def test_features_bags_and_a_packed_run_give_one_table(run, other, tmp_path):
    pack_run(run, tmp_path / "model")
    predict(run, [other.bags], tmp_path / "a.csv")
    predict(tmp_path / "model", [other.features], tmp_path / "b.csv")
    table = pl.read_csv(tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    assert table["predicted"].to_list() == other.table["label"].to_list()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "b.csv", "model"]


def test_a_folds_model_repeats_its_held_out_predictions(cohort, run, tmp_path):
    found = predict(run / "folds/repeat0-fold2.safetensors", [cohort.bags], tmp_path / "p.csv")
    unseen = found.table.filter(~pl.col("seen_in_training"))
    held_out = pl.read_csv(run / "predictions.csv").filter(fold=2)
    assert unseen["slide_id"].equals(held_out["slide_id"])
    assert unseen["p_a"].to_list() == pytest.approx(held_out["p_a"].to_list(), abs=1e-5)


def test_a_damaged_slide_gets_a_row_and_the_others_go_on(run, other, tmp_path):
    shutil.copytree(other.bags, tmp_path / "bags")
    next(tmp_path.glob("bags/slides/xs003-*/bag.safetensors")).write_bytes(b"damaged")
    found = predict(run, [tmp_path / "bags"], tmp_path / "p.csv")
    assert found.failures == ["xs003"]
    assert found.table["predicted"].is_null().arg_true().to_list() == [3]
    assert "checksum" in found.table["message"][3]


def test_input_that_the_run_cannot_match_is_refused(run, other, tmp_path):
    cluster(other.features, tmp_path / "k2", k=2)
    with pytest.raises(Refused, match="k: 4 in the run; 2 in"):
        predict(run, [tmp_path / "k2"], tmp_path / "p.csv")
    (tmp_path / "a.svs").touch()
    with pytest.raises(Refused, match="trained on imported features"):
        predict(run, [tmp_path / "a.svs"], tmp_path / "p.csv")


@pytest.mark.parametrize("name", ["predictions.csv", "model.safetensors"])
def test_a_runs_own_files_are_not_written_over(run, other, name):
    with pytest.raises(Refused, match="another --out"):
        predict(run, [other.bags], run / name)
