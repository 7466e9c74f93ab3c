"""The fast transformer path, and what makes its start quick."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from tests.embedding.support import CPU, small_vit
from toolkit.embedding import cache, frozen
from toolkit.embedding.checkpoints import unmap_pages
from toolkit.embedding.encoder import Normalise
from toolkit.embedding.from_timm import SWIGLU
from toolkit.embedding.frozen import Frozen, choose_precision, synthetic_tiles
from toolkit.embedding.hub import TIMM_WEIGHTS, hub_file
from toolkit.embedding.registry import load_encoder
from toolkit.embedding.vit import Arithmetic, fast_vit, is_plain_vit

TILES = synthetic_tiles(64)


def images_for(encoder):
    return Normalise(encoder)(TILES.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("pooling", "options", "is_fast"),
    [
        ("default", {}, True),
        ("default", {"init_values": 0.5, "reg_tokens": 3, "no_embed_class": True, **SWIGLU}, True),
        ("class token and patch mean", {"reg_tokens": 2, "global_pool": "", **SWIGLU}, True),
        ("class token", {"qkv_bias": False, "pre_norm": True, "dynamic_img_size": True}, True),
        ("default", {"global_pool": "avg", "class_token": False, "act_layer": "gelu_tanh"}, True),
        ("default", {"global_pool": "map"}, True),
        ("default", {"qk_norm": True}, False),
        ("default", {"act_layer": "quick_gelu"}, False),
    ],
)
def test_the_fast_path_equals_timm(pooling, options, is_fast):
    encoder = small_vit(pooling, **options)
    expected = encoder.module(images := images_for(encoder))
    found = [Frozen(encoder, CPU, "fp32", brief=brief)(TILES) for brief in (False, True)]
    assert is_plain_vit(encoder.module) == is_fast
    if is_fast:  # the path of GPUs, and of CPUs without the kernels
        found.append(fast_vit(encoder.module, Arithmetic(CPU, torch.float32))(images))
    assert all((each - expected).norm() < 1e-5 * expected.norm() for each in found)
    for precision in ("bf16", "fp16"):
        rounded = Frozen(encoder, CPU, precision)(TILES)
        assert torch.cosine_similarity(rounded, expected).min() > 0.9995


def test_the_last_block_works_for_the_class_token_alone():
    def flops(module):
        with FlopCounterMode(display=False) as counter:
            module(images_for(encoder))
        return counter.get_total_flops()

    encoder = small_vit()
    saved = flops(encoder.module)
    saved -= flops(fast_vit(encoder.module, Arithmetic(CPU, torch.float32)))
    assert saved >= len(TILES) * 16 * 2 * 10 * 64**2  # queries, projection and MLP of 16 patches


def test_a_transformer_falls_back_to_plain_torch(monkeypatch):
    encoder = small_vit()
    for operator in ("_reorder_linear_weight", "_linear_pointwise"):
        with monkeypatch.context() as patch:
            patch.setattr(torch.ops.mkldnn, operator, None)
            network = Frozen(encoder, CPU, "fp32")
            assert torch.allclose(network(TILES), encoder.module(images_for(encoder)), atol=1e-4)
            assert not network.fused


@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux")
def test_unmapping_frees_memory_and_never_loses_a_change(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    save_file({"a": torch.ones(2**22), "b": torch.ones(2**22)}, tmp_path / "w")
    mapped = load_file(tmp_path / "w")
    mapped["b"][2**21] = 5
    for tensor, total in ((mapped["b"], 2**22 + 4), (torch.ones(2**22), 2**22)):
        unmap_pages(tensor)
        assert tensor.sum() == total
    assert mapped["a"].sum() == 2**22
    before = resident()
    unmap_pages(mapped["a"])
    assert before - resident() > 2**23
    assert mapped["a"].sum() == 2**22


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "home"


def test_the_hash_is_remembered_until_the_file_changes(home, tmp_path, monkeypatch):
    weights = load_file(hub_file("timm/resnet18.tv_in1k", TIMM_WEIGHTS))
    save_file(weights, path := tmp_path / "w.safetensors")
    first = load_encoder(name := f"resnet18@{path}").weights
    assert first.startswith("0bd2826d76a38687")  # as in release 1's datasets
    assert not home.exists()  # the file is too new to trust its time stamps
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    load_encoder(name)
    with monkeypatch.context() as patch:
        patch.setattr("toolkit.embedding.encoder.hashlib", None)
        encoder = load_encoder(name)
        assert encoder.weights == first
    assert replace(encoder, module=small_vit().module).weights != first

    stat = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"\1")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load_encoder(name).weights != first


def test_the_probe_is_remembered_for_the_same_network_and_hardware(home, monkeypatch):
    probed = []
    monkeypatch.setattr(frozen, "has_bf16_instructions", lambda: True)
    monkeypatch.setattr(frozen, "_probe", lambda *arguments: probed.append(1) or "bf16")
    encoder = small_vit()
    others = [small_vit(init_values=1), replace(encoder, mean=(0, 0, 0)), small_vit("class token")]
    for each in (encoder, small_vit(), *others):
        assert choose_precision(each, CPU, "auto", 64) == "bf16"
    assert len(probed) == 4
    monkeypatch.setattr(frozen, "instruction_sets", lambda: "another CPU")
    choose_precision(encoder, CPU, "auto", 64)
    assert len(probed) == 5


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_time(home, tmp_path):
    assert cache.remembered("key", lambda: "a") == cache.remembered("key", lambda: "b") == "a"
    (entry,) = home.glob("*/*")
    entry.write_text(entry.read_text().replace("a\n", "x\n", 1))
    assert cache.remembered("key", lambda: "c") == "c"

    home.rename(tmp_path / "gone")
    home.touch()  # not even root can write below a file
    assert cache.remembered("key", lambda: "d") == cache.remembered("key", lambda: "e") == "d"
    next(tmp_path.glob("protobag-toolkit-*")).chmod(0o777)  # anyone could have written there
    assert [cache.remembered("key", lambda v=v: v) for v in "fg"] == ["f", "g"]
