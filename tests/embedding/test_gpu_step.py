"""`embed` as a whole, on a mock of CUDA."""

import os

import pytest
import torch

import toolkit
from tests.embedding.mock_cuda import Graph, mock_cuda
from tests.support import manifest, slide
from toolkit.batch.device_fault import DeviceFault
from toolkit.embedding import engine, parity, step
from toolkit.embedding.engine import Engine
from toolkit.embedding.kernels import fallback
from toolkit.embedding.kernels.convolution import FusedConv
from toolkit.embedding.parity import Load, Reference

NO_ENGINE = RuntimeError("FIND was unable to find an engine to execute this computation")


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.fixture(scope="module")
def encoder():
    return parity.seeded_encoder("test_resnet")


def test_a_device_fault_ends_the_step_and_blames_no_slide(encoder, tmp_path, monkeypatch):
    slides, out = [slide(tmp_path / f"{name}.tif") for name in "ab"], tmp_path / "features"
    toolkit.tile(slides, tiles := tmp_path / "tiles")
    options = {"encoder": encoder, "device": "cuda", "precision": "fp32", "max_failed": 10}
    enter, error = Engine.__enter__, torch.AcceleratorError("CUDA error: uncorrectable ECC error")
    with mock_cuda(monkeypatch):
        with monkeypatch.context() as broken:

            def enter_and_break(self):
                broken.setattr(Graph, "replay", raising(error))
                return enter(self)

            broken.setattr(Engine, "__enter__", enter_and_break)
            with pytest.raises(DeviceFault, match=r"ECC error.*No slide is at fault"):
                toolkit.embed(tiles, out, **options)
        assert not [r for r in step.Dataset(out).records.values() if r.status == "failed"]
        toolkit.embed(tiles, out, **options)
    assert manifest(out).select("status", "device").rows() == [("ok", "cuda")] * 2


def test_a_refused_fused_convolution_falls_back(monkeypatch, caplog):
    load = Load(small_encoders=("", ""), distinct=2, tiles=4)
    reference = Reference(parity.seeded_encoder("resnet18"), load)
    monkeypatch.setattr(FusedConv, "__call__", raising(NO_ENGINE))
    monkeypatch.setattr(fallback, "_warned", False)
    with mock_cuda(monkeypatch):
        monkeypatch.setattr("toolkit.embedding.gpu.workers.BATCH", 1)
        assert reference.check("cuda", "fp32").holds
    assert "Continuing in plain torch" in caplog.text


@pytest.mark.parametrize("stage", ["choose_precision", "Frozen"])
def test_a_full_gpu_is_refused_in_the_probe_and_the_upload(encoder, monkeypatch, stage):
    monkeypatch.setattr(engine, stage, raising(torch.OutOfMemoryError("CUDA out of memory.")))
    before = torch.get_num_threads(), torch.backends.cudnn.conv.fp32_precision
    with mock_cuda(monkeypatch), pytest.raises(toolkit.Refused, match="does not fit"):
        Engine(encoder, size=224, device="cuda", precision="fp32", threads=3)
    assert (torch.get_num_threads(), torch.backends.cudnn.conv.fp32_precision) == before


def test_readers_are_held_to_the_chosen_device(encoder, tmp_path, monkeypatch):
    seen, workers = [], step.Workers

    def watched(*arguments, **options):
        pool = workers(*arguments, **options)
        seen.append(pool.call(os.getenv, "CUDA_VISIBLE_DEVICES"))
        return pool

    monkeypatch.setattr(step, "Workers", watched)
    toolkit.embed(slide(tmp_path / "a.tif"), tmp_path / "out", encoder=encoder, device="cpu")
    assert seen == [""]
