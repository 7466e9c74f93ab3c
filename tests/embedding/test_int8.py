"""int8 stays within its limits on real tiles, or the slide runs in floats."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import toolkit
from formats.dataset import Dataset
from formats.errors import Refused
from formats.recipe import Tiling, join
from tests.embedding.support import AVX2, CPU, ROOT, needs_avx2, needs_kernels, small_vit
from tests.support import slide, tensors_of, tiles_of
from toolkit.batch.devices import torch_threads
from toolkit.embedding import int8
from toolkit.embedding.from_timm import SWIGLU
from toolkit.embedding.frozen import Frozen, synthetic_tiles
from toolkit.embedding.kernels import fallback, integers
from toolkit.embedding.registry import load_encoder
from toolkit.workflows.embed import embed
from toolkit.workflows.tile import tile

pytestmark = needs_kernels
SMALL_TILES = Tiling(size=64, max_tiles=80)


def errors(found, exact):
    """Of a tile on average, and of the mean."""
    found, exact = np.asarray(found), np.asarray(exact)
    tiles = np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return tiles.mean(), np.linalg.norm((found - exact).mean(0)) / np.linalg.norm(exact.mean(0))


def test_the_check_finds_the_shift_and_what_is_left():
    generator = torch.Generator().manual_seed(0)
    exact = 1 + torch.randn(2000, 256, generator=generator)
    noise = torch.randn(2000, 256, generator=generator)
    rounded = exact + 0.2 + 0.02 * noise
    found = int8.check(exact[:24], rounded[:24])
    expected = errors(rounded[24:] + found.shift, exact[24:])
    assert found.passed
    assert (found.tile_error, found.mean_error) == pytest.approx(expected, rel=0.1)
    assert not int8.check(exact[:24], (exact + 0.05 * noise)[:24]).passed
    assert not int8.check(exact[:24] - 1, (exact - 1 + 0.02 * noise)[:24]).passed  # a mean near 0
    assert not int8.check(exact[:24], rounded[:24] * torch.nan).passed


def test_no_step_that_bf16_rounds_down_overflows_a_byte():
    every_mantissa = torch.arange(128, 256, dtype=torch.bfloat16)[:, None]
    rows = every_mantissa * torch.tensor([1, -1, 0], dtype=torch.bfloat16)
    steps = integers.row_steps(rows, 127).float()
    levels = integers.to_bytes(rows.float(), steps, 128, torch.uint8)
    assert levels.unique(dim=0).tolist() == [[255, 1, 128]]


def test_real_tiles_are_within_the_limits_and_join_the_rest(data, tmp_path):
    svs = data / "slides" / "cmu-1-small-region.svs"
    embed(svs, tmp_path / "int8", precision="int8", min_tissue=0, max_tiles=100)
    embed(svs, tmp_path / "fp32", precision="fp32", min_tissue=0, max_tiles=100)
    (found,), (exact,) = (tensors_of(tmp_path / name).values() for name in ("int8", "fp32"))
    tile_error, mean_error = errors(found["features"], exact["features"])
    (record,) = Dataset(tmp_path / "int8").records.values()
    assert record.details["precision"] == "int8"
    assert 0.002 < tile_error < 0.03 and mean_error < 0.01
    assert record.details["int8_tile_error"] == pytest.approx(tile_error, rel=0.4)
    join({name: Dataset(tmp_path / name).recipe for name in ("int8", "fp32")})


@pytest.mark.parametrize(
    ("pooling", "options"),
    [("default", {"mlp_ratio": 2.5}), ("class token and patch mean", {"reg_tokens": 2, **SWIGLU})],
)
def test_each_slide_has_its_own_calibration(pooling, options):
    encoder, pixels = small_vit(pooling, **options), synthetic_tiles(256)
    slides = [p.view(4, 64, 4, 64, 3).transpose(1, 2).flatten(0, 1) for p in pixels[2:]]
    network = int8.start_int8(encoder, CPU, 64)
    with ThreadPoolExecutor(2) as threads:
        first, _ = network.for_slide(slides[0][:12], threads)
        before = first(slides[0][12:])
        second, _ = network.for_slide(slides[1][:12], threads)
    assert torch.equal(first(slides[0][12:]), before)
    exact = Frozen(encoder, CPU, "fp32")(slides[1][12:])
    assert 0.001 < errors(second(slides[1][12:]), exact)[0] < 0.02


def test_a_tile_unlike_the_sample_is_not_clipped():
    encoder, pixels = replace(load_encoder("resnet50-trunc"), size=(64, 64)), synthetic_tiles(256)
    glass, _, _, nuclei = pixels.view(4, 4, 64, 4, 64, 3).transpose(2, 3).flatten(1, 2)
    with torch_threads(1), ThreadPoolExecutor(1) as threads:
        network, _ = int8.start_int8(encoder, CPU, 64).for_slide(glass, threads)
        # Clipping errs by a quarter. Rounding errs by up to 4 % where a factor has 7 bits.
        assert errors(network(nuclei[:4]), Frozen(encoder, CPU, "fp32")(nuclei[:4]))[0] < 0.06


@pytest.fixture(scope="module")
def resnet():
    return replace(load_encoder("resnet18"), size=(64, 64))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    slide(folder / "a.tif", side=896)
    tile(folder / "a.tif", folder / "tiles", tiling=SMALL_TILES)
    assert len(tiles_of(folder / "tiles", "a")) == 80
    return folder


def embedded(source, out, **options):
    (record,) = embed(source, out, **{"precision": "int8", "tiling": SMALL_TILES} | options).records
    return tensors_of(out)["a"]["features"], record.details


def test_neither_route_nor_cores_change_the_features(folder, tmp_path):
    found, details = embedded(folder / "tiles", tmp_path / "a", encoder=small_vit(), workers=1)
    assert details["precision"] == "int8"
    assert np.allclose(
        embedded(folder / "a.tif", tmp_path / "b", encoder=small_vit())[0], found, atol=1e-5
    )


def test_a_model_of_int8_features_predicts_in_int8(folder, tmp_path):
    vit = small_vit()
    labels = {"slide_id": [f"s{n}" for n in range(4)], "label": list("abab")}
    slides = [slide(tmp_path / f"s{n}.tif", side=448, seed=n + 10) for n in range(4)]
    embed(slides, tmp_path / "features", encoder=vit, precision="int8", tiling=SMALL_TILES)
    quick = {"model": "linear", "folds": 2, "epochs": 1, "one_slide_per_patient": True}
    toolkit.train(tmp_path / "features", tmp_path / "run", labels=pl.DataFrame(labels), **quick)
    model = toolkit.load_model(tmp_path / "run")
    model.predict(folder / "a.tif", encoder=vit, work=tmp_path / "work")
    (used,) = (tmp_path / "work").rglob("manifest.parquet")
    assert pl.read_parquet(used)["precision"].to_list() == ["int8"]


def test_a_slide_that_fails_its_check_runs_as_auto(folder, resnet, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(int8, "MAX_TILE_ERROR", 1e-4)
    found, details = embedded(folder / "tiles", tmp_path / "a", encoder=resnet)
    expected, usual = embedded(folder / "tiles", tmp_path / "b", encoder=resnet, precision="auto")
    assert np.array_equal(found, expected)
    assert details["precision"] == usual["precision"] and details["int8_tile_error"] > 1e-4
    assert f"a ran in {usual['precision']}" in caplog.text


def test_a_slide_no_larger_than_the_sample_runs_in_fp32(folder, resnet, tmp_path):
    details = embedded(folder / "a.tif", tmp_path, encoder=resnet, max_tiles=48)[1]
    assert details["precision"] == "fp32"


@pytest.mark.parametrize("operator", ["qconv2d_pointwise", "qlinear_prepack"])
def test_without_its_kernels_int8_runs_as_auto(folder, resnet, tmp_path, monkeypatch, operator):
    monkeypatch.setattr(fallback, "_warned", False)
    monkeypatch.setattr(torch.ops.onednn, operator, None)
    encoder = resnet if "conv" in operator else small_vit()
    assert embedded(folder / "tiles", tmp_path, encoder=encoder)[1]["precision"] in ("bf16", "fp32")


def test_an_encoder_without_an_int8_form_is_refused(folder, tmp_path):
    with pytest.raises(Refused, match="cannot run in int8"):
        embed(folder / "tiles", tmp_path, encoder=nn.Flatten(), precision="int8")


@needs_avx2
def test_products_do_not_saturate_on_avx2():
    command = [sys.executable, "-m", "tests.embedding.avx2_int8"]
    done = subprocess.run(command, cwd=ROOT, env=AVX2, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["saturates"]
    assert max(found["guarded"]) < 1e-4
    assert min(found["unguarded"]) > 0.4
