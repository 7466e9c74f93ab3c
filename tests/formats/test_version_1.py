"""What version 1 wrote must open in every later release."""

import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import jsonschema
import numpy as np
import polars as pl
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import toolkit
from formats import schema
from formats.dataset import Dataset
from formats.errors import Refused
from formats.pack import Pack
from formats.verify import verify
from tests.packs.keys import needs
from tests.support import tensors_of, tiles_of
from toolkit.workflows.predict import predict

GOLDEN = Path(__file__).parent / "golden" / "v1"
RUNS, LATER = GOLDEN.with_name("v1-run"), GOLDEN.with_name("v1.1")


@pytest.mark.parametrize("name", ["tiles", "features", "bags", "bags.pack"])
def test_golden_files_are_whole(name):
    assert verify(GOLDEN / name) == []


def test_golden_files_hold_the_same_slide():
    features = tensors_of(GOLDEN / "features")["00.1"]
    assert [list(corner) for corner in tiles_of(GOLDEN / "tiles", "00.1")] == features[
        "coords"
    ].tolist()
    bags = Dataset(GOLDEN / "bags")
    (packed,) = Pack(GOLDEN / "bags.pack").bags.values()
    for bag in (bags.bag(bags.records["00.1"]), packed):
        assert np.allclose(bag.mean(), features["features"].mean(0), atol=1e-5)


@pytest.mark.parametrize(("name", "suffix"), [("model", "pack"), ("movl", "png")])
def test_the_golden_models_predict_as_they_did(tmp_path, name, suffix):
    inputs, chances = [GOLDEN / f"{name}-input.{suffix}"], pl.col("^p_.*$")
    found = predict(GOLDEN / f"{name}.safetensors", inputs, tmp_path / "out.csv").table
    expected = pl.read_csv(GOLDEN / f"{name}-output.csv")
    assert np.allclose(found.select(chances), expected.select(chances), atol=1e-4)


def test_a_bag_is_read_by_the_specification_alone():
    (row,) = pl.read_parquet(GOLDEN / "bags" / "manifest.parquet").filter(status="ok").to_dicts()
    key = "00_1-" + hashlib.sha256(b"00.1").hexdigest()[:12]
    assert row["path"] == f"slides/{key}/bag.safetensors"
    with safe_open(GOLDEN / "bags" / row["path"], "numpy") as file:
        assert file.metadata() == {"format": "protobag-bags/1.0"}
        assert file.get_tensor("prototypes").shape == (2, 512)
        assert file.get_tensor("counts").sum() == row["n_tiles"] == 7


def test_a_pack_is_read_by_the_specification_alone():
    content, tensors = (GOLDEN / "bags.pack").read_bytes(), load_file(GOLDEN / "bags.pack")
    assert hashlib.sha256(content[:-32]).digest() == content[-32:] == tensors["sha256"].tobytes()
    (entry,) = json.loads(tensors["index"].tobytes())["slides"]
    rows = [tensors[name][: entry["rows"]].tobytes() for name in ("prototypes", "counts", "spread")]
    assert hashlib.sha256(b"".join(rows)).hexdigest() == entry["sha256"]
    assert entry["label"] == "tumour"


def test_a_run_of_version_1_0_opens_resumes_and_knows_its_slides(tmp_path):
    run = shutil.copytree(RUNS / "run", tmp_path / "run")
    assert verify(run) == []
    stored = json.loads((run / "metrics.json").read_bytes())
    options = {"labels": RUNS / "labels.csv", "model": "linear", "folds": 2, "epochs": 2}
    before = (run / "model.safetensors").read_bytes()
    finished = toolkit.train(GOLDEN / "model-input.pack", run, **options)
    assert (run / "model.safetensors").read_bytes() == before
    assert finished["brier"]["mean"] == stored["brier"]["mean"] / 2
    assert toolkit.load_model(run).predict(GOLDEN / "model-input.pack")["seen_in_training"].all()
    toolkit.write_report(run, tmp_path / "report.html")
    assert f"{finished['brier']['mean']:.3f}" in (tmp_path / "report.html").read_text()

    (run / "model.safetensors").unlink()
    resumed = toolkit.train(GOLDEN / "model-input.pack", run, **options)
    for name in ("auroc", "brier"):
        assert resumed[name]["mean"] == pytest.approx(finished[name]["mean"], abs=1e-5)


def test_packing_a_model_of_version_1_0_keeps_its_hash(tmp_path):
    toolkit.pack(GOLDEN / "model.safetensors", tmp_path / "again")
    assert (
        load_file(tmp_path / "again")["checksum"]
        == load_file(GOLDEN / "model.safetensors")["checksum"]
    ).all()


def test_the_steps_after_version_1_0s_tiles_find_their_work_done(tmp_path):
    bags = shutil.copytree(GOLDEN / "bags", tmp_path / "bags")
    assert toolkit.cluster(GOLDEN / "features", bags, k=2).skipped == 1


def test_the_golden_files_of_version_1_1(tmp_path):
    assert verify(LATER / "bags.pack") == verify(LATER / "run") == []
    assert Pack(LATER / "bags.pack").index.key_id.startswith("key-")
    found = toolkit.load_model(LATER / "run").predict(LATER / "bags.pack")
    assert np.allclose(found["p_a"], pl.read_csv(LATER / "run-output.csv")["p_a"], atol=1e-4)
    dataset = Dataset(LATER / "outdated").require("bags")
    assert [r.status for r in (*dataset.stored.values(), *dataset.records.values())] == [
        "ok"
    ] * 3 + ["failed"]


def test_the_golden_merged_dataset_and_recipe():
    assert verify(LATER / "merged") == []
    assert toolkit.inspect(LATER / "merged")["slides"] == 1
    stored = json.loads((LATER / "recipe.json").read_bytes())["recipe"]
    assert stored["imported"] == toolkit.inspect(LATER / "merged")["recipe"]["imported"]


@needs("ssh-keygen")
def test_the_golden_signed_survival_study():
    model = toolkit.load_model(LATER / "model-signed.safetensors", signers=LATER / "signers")
    found = model.predict(LATER / "signed.pack", signers=LATER / "signers")
    assert np.allclose(found["risk"], pl.read_csv(LATER / "survival-output.csv")["risk"], atol=1e-4)


def test_a_model_is_read_by_the_specification_alone():
    tensors, total = load_file(LATER / "run/model.safetensors"), hashlib.sha256()
    for name in sorted(tensors.keys() - {"checksum", "patients"}):
        total.update(f"{name} {tensors[name].dtype} {tensors[name].shape}".encode())
        total.update(tensors[name].tobytes())
    assert total.digest() == tensors["checksum"].tobytes()

    bag = next(iter(Pack(LATER / "bags.pack").bags.values()))
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(b"protobag-fingerprint").digest(32), "u1"))
    sketch = bag.mean() @ (2.0 * bits.reshape(8, 32) - 1) / 32**0.5
    assert np.abs(tensors["seen.sketches"] - sketch).max(axis=1).min() < 1e-5


def documents(kind):
    root = GOLDEN.parent
    if kind == "tile":
        with tarfile.open(next(root.rglob("*.tar"))) as tar:
            return [tar.extractfile(m).read() for m in tar if m.name.endswith(".json")]
    if kind == "pack":
        return [load_file(path)["index"].tobytes() for path in root.rglob("*.pack")]
    if kind == "model":
        return [load_file(path)["card"].tobytes() for path in root.rglob("mo*.safetensors")]
    folders = {"record": "records", "roster": "rosters", "removal": "removed"}
    folder = (folders | {"outdated": "outdated/outdated"}).get(kind)
    return [path.read_bytes() for path in root.rglob(f"{folder}/*" if folder else f"{kind}.json")]


@pytest.mark.parametrize("kind", schema.DOCUMENTS)
def test_the_schemas_are_current_and_fit_the_files(kind):
    stored = json.loads((schema.FOLDER / f"{kind}.schema.json").read_bytes())
    assert stored == json.loads(json.dumps(schema.schema(kind)))
    assert documents(kind)
    for document in map(json.loads, documents(kind)):
        jsonschema.validate(document, stored)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(document | {"format": f"protobag-{kind}/2.0"}, stored)


def test_a_newer_minor_opens_and_a_newer_major_is_refused_by_name(tmp_path):
    header = shutil.copytree(GOLDEN / "bags", tmp_path / "bags") / "dataset.json"
    document = json.loads(header.read_bytes())
    header.write_text(json.dumps(document | {"format": "protobag-dataset/1.7", "new": 1}))
    assert verify(header.parent) == []
    header.write_text(json.dumps({"format": "protobag-dataset/2.0"}))
    with pytest.raises(Refused, match=r"protobag-dataset/2\.0.*Upgrade"):
        verify(header.parent)


def test_the_reference_reader_stands_alone():
    script = (
        "import sys, pathlib; sys.modules.update(toolkit=None, torch=None, faiss=None, cv2=None);"
        "import formats.writer; from formats.verify import verify;"
        f"sys.exit(len(verify(pathlib.Path({str(GOLDEN / 'bags')!r}))))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
