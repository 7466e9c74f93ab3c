"""cuCIM's GPU decoding. In all tests but the last, the GPU is a mock."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

from tests.support import psnr, slide
from toolkit.batch.device_fault import DeviceFault
from toolkit.slides.readers import rapids
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.slide import Box, Level

clara = pytest.importorskip("cucim.clara")

FULL, BOX = Level(0, 1, 1), Box(301, 417, 500, 333)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """`decoded` changes or refuses what the mock GPU gives, and `reads` counts its reads."""
    state, real = SimpleNamespace(reads=0, decoded=lambda pixels: pixels), clara.CuImage

    class ReopeningImage:
        cache = real.cache

        def __init__(self, path):
            self._path, self._image = path, real(path)
            self.resolutions = self._image.resolutions

        def read_region(self, *where, device):
            pixels = np.array(self._image.read_region(*where))
            if device == "cpu":
                return pixels
            state.reads += 1
            if not Path(self._path).exists():  # as cuCIM's NvJpegProcessor does
                raise ValueError(f"Cannot open {self._path}!")
            return state.decoded(pixels)

    device = SimpleNamespace(synchronize=lambda: None)
    cupy = SimpleNamespace(
        asarray=lambda pixels: SimpleNamespace(get=lambda: pixels),
        cuda=SimpleNamespace(is_available=lambda: True, Device=lambda: device),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(clara, "CuImage", ReopeningImage)
    monkeypatch.setattr(rapids, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(rapids.CucimSlide, "_gpu_failed", False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return state


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return slide(tmp_path_factory.mktemp("slides") / "a.tif")


def read_twice(path):
    opened = open_slide(path, "cucim")
    assert np.array_equal(opened.read(FULL, BOX), opened.read(FULL, BOX))
    return opened


def fail(_):
    raise RuntimeError("NVJPEG initialization error")


def test_the_gpu_finds_the_slide_by_its_path_and_no_link_is_left(gpu, path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert (read_twice(path).devices, gpu.reads) == ({0: "cuda"}, 2)
    assert not list(tmp_path.iterdir())


def test_wrong_colours_keep_a_slide_on_the_cpu(gpu, path):
    gpu.decoded = lambda pixels: pixels[..., ::-1]
    assert (read_twice(path).devices, gpu.reads) == ({0: "cpu"}, 1)


@pytest.mark.parametrize("cause", ["nvJPEG", "no CuPy"])
def test_a_gpu_that_cannot_start_is_tried_once(gpu, path, monkeypatch, caplog, cause):
    gpu.decoded = fail
    if cause == "no CuPy":
        monkeypatch.setitem(sys.modules, "cupy", None)
    assert read_twice(path).devices == read_twice(path).devices == {0: "cpu"}
    assert caplog.text.count("cannot start on the GPU") == 1


def test_a_later_failure_is_the_devices(gpu, path):
    opened, gpu.decoded = read_twice(path), fail
    with pytest.raises(DeviceFault, match="No slide is at fault"):
        opened.read(FULL, BOX)


def test_a_worker_that_is_given_no_gpu_opens_none(gpu, path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (read_twice(path).devices, gpu.reads) == ({0: "cpu"}, 0)


@pytest.mark.gpu
def test_cucim_decodes_on_a_real_gpu(path):
    opened = open_slide(path, "cucim")
    opened.read(FULL, BOX)
    assert opened.devices == {0: "cuda"}
    expected = tifffile.imread(path)[BOX.y :, BOX.x :][: BOX.height, : BOX.width]
    assert psnr(opened.read(FULL, BOX), expected) > 38
