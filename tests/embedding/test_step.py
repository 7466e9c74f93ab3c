import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from formats.dataset import Dataset
from formats.errors import Refused
from formats.recipe import Tiling
from formats.verify import verify
from tests.support import flip_byte, rows, slide, tensors_of, tiles_of
from toolkit.embedding.hub import TIMM_WEIGHTS, hub_file
from toolkit.slides.options import Reading
from toolkit.tiling.step import tile
from toolkit.workflows.cluster import cluster
from toolkit.workflows.embed import embed

SAMPLE, READING = Tiling(max_tiles=21, min_tissue=0), Reading(slide_mpp=0.5)


@pytest.fixture(scope="module")
def real(data, tmp_path_factory):
    """The two real SVS files with some of their glass, as tiles and as timm's own features."""
    folder, slides = tmp_path_factory.mktemp("real"), sorted(data.glob("slides/*.svs"))
    tile(slides, folder / "tiles", tiling=SAMPLE, reading=READING)
    model = timm.create_model(
        "resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=[3]
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    expected = {}
    for name in rows(folder / "tiles"):
        tiles = tiles_of(folder / "tiles", name)
        images = (torch.from_numpy(np.stack(list(tiles.values()))) / 255 - mean) / std
        with torch.no_grad():
            features = model.eval()(images.permute(0, 3, 1, 2))[0].mean((2, 3))
        expected[name] = {"features": features, "coords": [list(corner) for corner in tiles]}
    return slides, folder / "tiles", expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("route", ["tiles", "slides"])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_both_routes_give_timms_features(real, tmp_path, route, precision, device):
    slides, tiles, expected = real
    inputs, options = ([tiles], {}) if route == "tiles" else (slides, {"reading": READING})
    embed(inputs, tmp_path / "f", precision=precision, device=device, tiling=SAMPLE, **options)
    found = tensors_of(tmp_path / "f")
    assert found.keys() == expected.keys()
    for name, tensors in found.items():
        ours, theirs = torch.from_numpy(tensors["features"]), expected[name]["features"]
        assert tensors["coords"].tolist() == expected[name]["coords"]
        assert torch.cosine_similarity(ours, theirs).min() >= 0.999
        if precision == "fp32":
            assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 1e-4
    assert not list((tmp_path / "f").rglob("*.tar"))
    cluster(tmp_path / "f", tmp_path / "bags")
    assert verify(tmp_path / "f") == verify(tmp_path / "bags") == []


@pytest.fixture
def tiles(tmp_path):
    for seed, name in enumerate("ab"):
        slide(tmp_path / "in" / f"{name}.tif", side=672, seed=seed)
    (tmp_path / "in" / "c.svs").touch()
    tile([tmp_path / "in"], tmp_path / "tiles", tiling=Tiling(codec="png"))
    return tmp_path / "tiles"


def test_failures_are_carried_and_changes_flow_downstream(tiles, tmp_path):
    features, bags = tmp_path / "features", tmp_path / "bags"
    assert embed([tiles], features, encoder="resnet18").failures == []
    assert cluster(features, bags).failures == []
    assert rows(bags)["c"]["message"] == rows(tiles)["c"]["message"]
    assert len(Dataset(bags).recipe.embedding.weights) == 64
    before = tensors_of(bags)

    slide(tmp_path / "in" / "b.tif", side=672, seed=7)
    tile([tmp_path / "in"], tiles, tiling=Tiling(codec="png"))
    assert embed([tiles], features, encoder="resnet18", workers=1).skipped == 1
    assert cluster(features, bags).skipped == 1
    assert not np.array_equal(tensors_of(bags)["b"]["prototypes"], before["b"]["prototypes"])
    with pytest.raises(Refused, match=r"embedding\.precision: auto"):
        embed([tiles], features, encoder="resnet18", precision="fp32")
    with pytest.raises(Refused, match="already tiled"):
        embed([tiles], tmp_path / "other", tiling=Tiling(mpp=1))


def test_a_damaged_shard_fails_its_slide(tiles, tmp_path):
    flip_byte(next(tiles.glob("slides/a-*/*.tar")), 5000)
    (failure,) = embed([tiles], tmp_path / "features", encoder="resnet18").failures
    assert (failure.slide_id, "checksum" in failure.message) == ("a", True)


def test_non_finite_features_reach_no_file(tiles, tmp_path):
    weights = load_file(hub_file("timm/resnet18.tv_in1k", TIMM_WEIGHTS))
    weights["layer4.1.bn2.bias"][0] = torch.inf
    save_file(weights, tmp_path / "w.safetensors")
    summary = embed([tiles], tmp_path / "out", encoder=f"resnet18@{tmp_path / 'w.safetensors'}")
    assert ["non-finite" in record.message for record in summary.failures] == [True, True]
    assert not list((tmp_path / "out").rglob("*.safetensors"))
