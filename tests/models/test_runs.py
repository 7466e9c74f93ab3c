import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from formats import run as runs
from formats.errors import Refused
from toolkit.workflows.inspection import inspect
from toolkit.workflows.sharing import pack_run


def test_a_packed_run_is_the_model_alone(cohort, run, tmp_path):
    pack_run(run, packed := tmp_path / "model")
    marks = runs.read_model(run).patients
    assert len(marks) == 12
    for private in (*marks, *cohort.table["slide_id"], str(cohort.folder)):
        assert private.encode() not in packed.read_bytes()
    assert runs.is_run(packed) and not runs.is_run(cohort.labels) and not runs.is_run(cohort.bags)
    assert inspect(packed)["hash"] == inspect(run)["hash"]
    assert load_file(packed)["classifier.members.0.network.head.weight"].shape[0] == 2


@pytest.mark.parametrize("name", ["model.safetensors", "folds/repeat0-fold1.safetensors"])
def test_a_flipped_bit_is_found(run, tmp_path, name):
    file = shutil.copytree(run, tmp_path / "run") / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert [name in line for line in runs.run_damage(tmp_path / "run")] == [True]
    with pytest.raises(Refused, match="checksum"):
        runs.read_model(file)


def test_packing_writes_over_nothing_but_a_packed_run(cohort, run):
    for precious in (
        cohort.labels,
        run / "model.safetensors",
        run / "folds/repeat0-fold0.safetensors",
    ):
        with pytest.raises(Refused, match="another --out"):
            pack_run(run, precious)


def test_runs_are_read_and_cohorts_are_split_without_torch():
    modules = "toolkit.workflows.compare, toolkit.workflows.train, toolkit.workflows.predict"
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
