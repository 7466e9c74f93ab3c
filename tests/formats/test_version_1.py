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

from formats import schema
from formats.dataset import Dataset
from formats.errors import Refused
from formats.pack import Pack
from formats.verify import verify
from tests.support import tensors_of, tiles_of
from toolkit.workflows.predict import predict

GOLDEN = Path(__file__).parent / "golden" / "v1"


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


@pytest.mark.parametrize("kind", schema.DOCUMENTS)
def test_the_schemas_are_current_and_fit_the_files(kind):
    stored = json.loads((schema.FOLDER / f"{kind}.schema.json").read_bytes())
    assert stored == json.loads(json.dumps(schema.schema(kind)))
    if kind == "pack":
        documents = [load_file(GOLDEN / "bags.pack")["index"].tobytes()]
    elif kind == "tile":
        with tarfile.open(next(GOLDEN.rglob("*.tar"))) as tar:
            documents = [tar.extractfile(m).read() for m in tar if m.name.endswith(".json")]
    else:
        pattern = "*/dataset.json" if kind == "dataset" else f"*/{kind}s/*.json"
        documents = [path.read_bytes() for path in GOLDEN.glob(pattern)]
    assert documents
    for document in map(json.loads, documents):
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
