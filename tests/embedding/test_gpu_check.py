"""The GPU check and `doctor`, on the CPU: they pass when all is well, and they can fail."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch

from benchmarks.gpu import check, fp8, training
from tests.embedding.mock_cuda import mock_cuda
from toolkit.embedding import parity
from toolkit.embedding.engine import Engine
from toolkit.models.mil.heads import HEADS
from toolkit.models.movl.learner import Learner
from toolkit.models.movl.settings import Strategy
from toolkit.workflows import doctor

CPU = torch.device("cpu")
BLOCKED = """
polars faiss cucim cupy cv2 simplejpeg imagecodecs tifffile openslide pydicom pylibCZIrw open_clip
transformers sklearn pandas shapely h5py fastexcel webdataset obstore pyrage cryptography
"""


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """Networks this small only lose by more threads. Slides are still embedded concurrently."""
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def swapped_tiles(monkeypatch):
    embed = Engine.embed

    def swapping(self, chunks):
        return embed(self, (([*tiles[1::-1], *tiles[2:]], extra) for tiles, extra in chunks))

    monkeypatch.setattr(Engine, "embed", swapping)


def test_the_whole_check_needs_no_large_wheel_no_network_and_no_compiler(tmp_path):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({BLOCKED.split()}));"
        "sys.argv[1:] = ['--device', 'cpu'];"
        "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    )
    bare = {"PATH": "", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=bare | {"SLURM_CPUS_PER_TASK": "1"},
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stdout + done.stderr
    for trained in [*HEADS, *(f"MoVL {strategy}" for strategy in get_args(Strategy))]:
        assert f"ok   training, {trained}," in done.stdout
    counts = [done.stdout.count(part) for part in ("ok   parity", "speed,", "FP8 trial")]
    assert counts == [4, 2, 1]


def test_the_check_fails_on_swapped_tiles(swapped_tiles, capsys):
    assert check.main(["--device", "cpu", "--only", "parity"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAIL parity") == output.count("tiles misplaced") == 4
    assert ": 0 of" not in output


def test_one_swap_is_found_among_features_that_all_pass_the_cosine():
    expected = 100 + torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    order = torch.arange(6000) % 8
    found = expected[order]
    assert parity.compare(found, expected, order, "fp16").holds
    found[[10, 11]] = found[[11, 10]]
    result = parity.compare(found, expected, order, "fp16")
    assert (result.least_cosine > 0.999, result.misplaced, result.holds) == (True, 2, False)


def test_the_check_fails_on_scrambled_gradients(monkeypatch):
    backward, learners = Learner.backward, []

    def scrambled(self, *arguments):
        loss = backward(self, *arguments)
        learners.append(self)
        for weight in self.parameters() if self is not learners[0] else ():  # not the reference
            weight.grad = weight.grad.flatten().flip(0).view(weight.shape)
        return loss

    monkeypatch.setattr(Learner, "backward", scrambled)
    assert training.check_movl("resnet18", "full", CPU)[1] is False


def test_fp8_is_judged_by_both_limits():
    expected = torch.ones(50, 100)
    noise = torch.randn(50, 100, generator=torch.Generator().manual_seed(0))
    assert fp8.verdict(expected + 0.02 * noise, expected).endswith("within the limits")
    assert fp8.verdict(expected + 0.02, expected).endswith("only if corrected")
    assert fp8.verdict(expected + 0.04 * noise, expected).endswith("outside the limits")


def gpu_findings(monkeypatch):
    small = parity.Load(small_encoders=("test_resnet", "test_vit"), distinct=8, tiles=24)
    monkeypatch.setattr(parity, "GPU_LOAD", small)
    monkeypatch.setattr("toolkit.embedding.gpu.workers._seconds", lambda *_: 1)
    with mock_cuda(monkeypatch):
        return [(found.level, found.subject) for found in doctor._devices("auto")]


def test_doctor_checks_parity_on_a_mock_gpu(monkeypatch):
    assert gpu_findings(monkeypatch) == [("ok", "GPU"), *[("ok", "parity")] * 4]


def test_doctor_faults_a_mock_gpu_that_swaps_tiles(monkeypatch, swapped_tiles):
    assert gpu_findings(monkeypatch) == [("ok", "GPU"), *[("fault", "parity")] * 4]


def test_doctor_explains_a_driver_that_is_too_old(monkeypatch):
    def old_driver(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", old_driver)
    (found,) = doctor._devices("auto")
    assert found.level == "note" and "too old" in found.text and "docs/gpu.md" in found.text


def test_doctor_tries_a_bucket_and_leaves_nothing_in_it(bucket):
    assert doctor._bucket_access(bucket).level == "ok"
    assert not bucket.exists()


@pytest.mark.gpu
def test_parity_and_training_on_a_real_gpu():
    assert check.main(["--only", "parity", "--only", "training"]) == 0
