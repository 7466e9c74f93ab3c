"""The GPU workers' control flow, on a mock of CUDA. The errors' texts are those of torch 2.14."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from formats.errors import Refused, SlideError
from tests.embedding.mock_cuda import mock_cuda
from toolkit.batch.device_fault import DeviceFault
from toolkit.embedding.gpu import nvjpeg, workers
from toolkit.embedding.gpu.errors import explain_start_up_errors
from toolkit.embedding.gpu.workers import GpuWorkers

SIZE = 16
NO_ENGINE = "FIND was unable to find an engine to execute this computation"
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered\nFor debugging consider"


def tiles(*colours, codec="JPEG"):
    files = [io.BytesIO() for _ in colours]
    for colour, file in zip(colours, files, strict=True):
        Image.new("RGB", (SIZE, SIZE), colour).save(file, codec, quality=95)
    return [file.getvalue() for file in files]


RED, GREEN, BLUE = COLOURS = (200, 10, 10), (10, 200, 10), (10, 10, 200)


class MeanColour:
    """Stands in for `Frozen`. `before` sees each batch first."""

    def __init__(self, index=0, precision="fp16", before=lambda pixels: None):
        self.device, self.precision, self.before = torch.device("cuda", index), precision, before

    def __call__(self, pixels):
        self.before(pixels)
        return pixels.float().mean((1, 2)) + 1


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.fixture
def cuda(monkeypatch):
    """On this mock, nvJPEG is always the faster decoder."""
    monkeypatch.setattr(workers, "_seconds", lambda w, _: 1 if w[0].decodes_on_gpu else 2)
    with mock_cuda(monkeypatch, 2) as state:
        yield state


@pytest.fixture
def start(cuda):
    with ThreadPoolExecutor(2) as decoders:

        def build(*networks):
            with explain_start_up_errors():
                return GpuWorkers(networks, SIZE, decoders)

        yield build


def assert_right(gpus, codec="JPEG"):
    results = [
        (call(tiles(*colours, codec=codec)), colours)
        for call in gpus.callables()
        for colours in (COLOURS, [BLUE], [GREEN, RED])
    ]
    for found, colours in results:  # only now, as a later batch must not overwrite an earlier one
        np.testing.assert_allclose(found - 1, colours, atol=3)


def test_graphs_and_nvjpeg_are_used_where_they_work(cuda, start):
    gpus = start(MeanColour())
    assert_right(gpus)
    assert all(worker.replay and worker.decodes_on_gpu for worker in gpus.all)
    assert not torch.backends.cudnn.benchmark
    cuda.nvjpeg_calls = 0
    assert_right(gpus, "PNG")
    assert not cuda.nvjpeg_calls


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError(NO_ENGINE),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_the_batch_shrinks_until_it_fits(start, error):
    gpus = start(MeanColour(before=lambda pixels: len(pixels) > 2 and raising(error)()))
    assert gpus.batch == 2
    with pytest.raises(Refused, match=r"does not fit.*--device cpu"):
        start(MeanColour(before=raising(error)))


def test_a_fault_at_start_up_is_the_devices_and_a_bug_is_not(start):
    with pytest.raises(DeviceFault, match="illegal memory access"):
        start(MeanColour(before=raising(torch.AcceleratorError(ILLEGAL_ACCESS))))
    with pytest.raises(RuntimeError, match="shapes"):
        start(MeanColour(before=raising(RuntimeError("shapes cannot be multiplied"))))


def test_a_network_that_waits_for_the_device_is_never_recorded(cuda, start):
    def wait(pixels):
        if cuda.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    assert_right(start(MeanColour(before=wait)))
    assert (cuda.recorded, cuda.sync_mode) == (0, 0)


def test_a_graph_that_fails_or_replays_stale_values_is_not_used(cuda, start, monkeypatch):
    class LeavesTorch(MeanColour):
        def __call__(self, pixels):
            return torch.from_numpy(pixels.numpy().astype(np.float32)[:, 0, 0] + 1)

    assert_right(start(LeavesTorch()))
    assert cuda.recorded == 1  # the other workers do not try again
    monkeypatch.setattr(torch.cuda, "graph", raising(RuntimeError("CUDA error: capture failed")))
    assert_right(start(MeanColour()))


@pytest.mark.parametrize("fault", ["raises", "wrong colours", "slow"])
def test_nvjpeg_is_not_used_if_it(start, monkeypatch, fault):
    decode = nvjpeg.decode_jpeg
    if fault == "raises":
        error = RuntimeError("Failed to initialize nvjpeg with hardware backend: 7")
        monkeypatch.setattr(nvjpeg, "decode_jpeg", raising(error))
    elif fault == "wrong colours":
        monkeypatch.setattr(
            nvjpeg, "decode_jpeg", lambda *a, **k: [tile.flip(0) for tile in decode(*a, **k)]
        )
    else:
        monkeypatch.setattr(workers, "_seconds", lambda *_: 1)
    assert_right(gpus := start(MeanColour()))
    assert not any(worker.decodes_on_gpu for worker in gpus.all)


def test_nvjpeg_serves_one_gpu_in_a_process_and_never_fp32(start):
    def decoding(*networks):
        assert_right(gpus := start(*networks))
        return {worker.network.device.index for worker in gpus.all if worker.decodes_on_gpu}

    assert decoding(MeanColour(1, "fp32")) == set()
    assert decoding(MeanColour(0), MeanColour(1)) == {0}
    assert decoding(MeanColour(1)) == set()


def test_only_a_tile_that_the_cpu_refuses_is_blamed_on_its_slide(start, monkeypatch):
    call, cut_short = (gpus := start(MeanColour())).callables()[0], [tiles(RED)[0][:40]]
    for _ in ("before nvJPEG is chosen", "after"):
        with pytest.raises(SlideError):
            call(cut_short)
        assert_right(gpus)
    monkeypatch.setattr(nvjpeg, "decode_jpeg", raising(RuntimeError("Failed to decode batch: 6")))
    with pytest.raises(DeviceFault, match=r"cuda:0 failed \(Failed to decode batch"):
        call(tiles(RED))
