"""What runs is the model that was given, and the dataset and the log say which."""

import json
import logging

import numpy as np
import pytest
import timm
import torch
import transformers
from msgspec import UNSET
from msgspec.structs import replace
from safetensors.torch import save_file
from torch import nn

from formats.dataset import HEADER, Dataset
from formats.errors import Refused
from formats.model import ModelFile, ModelMetadata
from formats.recipe import join
from tests.embedding.support import CPU, needs_kernels, small_vit
from tests.embedding.test_formats import STATISTICS, TILES, assert_close, normalised, saved
from tests.support import slide, tensors_of, tiles_of
from toolkit.embedding import hub
from toolkit.embedding.from_module import as_encoder
from toolkit.embedding.from_timm import Pooled
from toolkit.embedding.frozen import Frozen
from toolkit.embedding.registry import load_encoder
from toolkit.slides.options import Reading
from toolkit.workflows.embed import embed
from toolkit.workflows.replay import NewData, replay
from toolkit.workflows.tile import tile

VIT = {"embed_dim": 32, "depth": 1, "num_heads": 4, "num_classes": 0}
RESNET = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32), "zero_init_last": False}


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("identity")
    slide(folder / "a.tif", side=672)
    tile(folder / "a.tif", folder / "tiles", size=112, max_tiles=3, codec="png")
    return folder / "tiles"


def small(kind):
    torch.manual_seed(0)
    if kind == "vit":
        return timm.create_model("vit_tiny_patch16_224", **VIT).eval()
    return timm.create_model("resnet18", num_classes=0, **RESNET).eval()


def timm_folder(folder, **changes):
    folder.mkdir(exist_ok=True)
    model = small("vit")
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": VIT | changes}
    config["pretrained_cfg"] = {"input_size": [3, 224, 224]}
    (folder / "config.json").write_text(json.dumps(config))
    return {"encoder": folder, "precision": "fp32"}


def test_other_model_args_are_another_encoder(tiles, tmp_path):
    model, first, second = tmp_path / "model", tmp_path / "first", tmp_path / "second"
    embed(tiles, first, **timm_folder(model))
    assert embed(tiles, first, **timm_folder(model, drop_path_rate=0.1)).skipped == 1
    with pytest.raises(Refused, match="model_args"):
        embed(tiles, first, **timm_folder(model, num_heads=2))
    with pytest.raises(Refused, match="model_args"):
        embed(tiles, second, recipe=first, **timm_folder(model, act_layer="relu"))
    embed(tiles, second, **timm_folder(model, act_layer="relu"))
    with pytest.raises(Refused, match="model_args"):
        join({str(out): Dataset(out).recipe for out in (first, second)})


def test_a_dataset_without_model_args_resumes_and_joins(tiles, tmp_path, caplog):
    options, old, new = timm_folder(tmp_path / "model"), tmp_path / "old", tmp_path / "new"
    embed(tiles, old, **options)
    header = json.loads((old / HEADER).read_text())
    del header["recipe"]["embedding"]["model_args"]
    (old / HEADER).write_text(json.dumps(header))
    assert embed(tiles, old, **options).skipped == 1
    assert "does not record its encoder's model_args" in caplog.text
    embed(tiles, new, recipe=old, **options)
    recipes = {str(out): Dataset(out).recipe for out in (new, old)}
    assert Dataset(new).recipe.fingerprint() == Dataset(old).recipe.fingerprint()
    assert join(recipes).embedding.model_args is UNSET


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return -self.model(images)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["resnet", "vit"])
@pytest.mark.parametrize("change", ["none", "head", "forward", "layer", "setting", "wrapper"])
def test_a_changed_timm_module_gives_its_own_output(kind, change):
    model = small(kind)
    before = as_encoder(model).architecture
    if change == "head":
        setattr(model, "head" if kind == "vit" else "fc", nn.Linear(32, 32))
    elif change in ("forward", "layer"):
        last = model.blocks[0].mlp if kind == "vit" else model.layer4[0]
        layer = model if change == "forward" else last
        forward = layer.forward
        layer.forward = lambda x: 2 * forward(x)
    elif change == "setting" and kind == "vit":
        model.blocks[0].attn.fused_attn, model.blocks[0].attn.scale = False, 30.0
    elif change == "setting":
        model.layer1[0].act2 = nn.Identity()
    elif change == "wrapper":
        model = Wrapper(model)
    encoder = as_encoder(model)
    assert_close(Frozen(encoder, CPU, "fp32")(TILES), model(normalised(encoder.mean, encoder.std)))
    assert (encoder.architecture == before) == (change == "none")
    assert change != "none" or type(encoder.module) is Pooled


def test_a_replaced_forward_is_not_run_in_training_mode():
    model = small("resnet").train()
    forward = model.forward
    model.forward = lambda x: 2 * forward(x)
    with pytest.raises(Refused, match="eval"):
        as_encoder(model)


def test_an_assumed_normalisation_is_announced(caplog):
    as_encoder(nn.Flatten(), mean=[0.5] * 3, std=[0.5] * 3)
    assert not caplog.text
    as_encoder(nn.Flatten())
    assert "ImageNet" in caplog.text and "as_encoder" in caplog.text


def test_without_do_resize_tiles_keep_their_size(tiles, tmp_path):
    model = saved(folder := tmp_path / "model", "dinov2", image_size=518)
    (folder / hub.PREPROCESSOR).write_text(json.dumps(STATISTICS | {"do_resize": False}))
    embed(tiles, tmp_path / "out", encoder=folder, precision="fp32")
    pixels = torch.from_numpy(np.stack(list(tiles_of(tiles, "a").values())))
    images = normalised(STATISTICS["image_mean"], STATISTICS["image_std"], pixels)
    found = torch.from_numpy(tensors_of(tmp_path / "out")["a"]["features"])
    assert_close(found, model(images).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    "nested", [{}, {"image_processor": STATISTICS | {"image_mean": [0.7] * 3}}]
)
def test_the_processors_file_is_the_one_that_transformers_reads(tmp_path, nested):
    saved(tmp_path, "vit", intermediate_size=48)
    (tmp_path / hub.PROCESSOR).write_text(json.dumps(nested))
    stated, _ = transformers.ImageProcessingMixin.get_image_processor_dict(tmp_path)
    assert load_encoder(str(tmp_path)).mean == pytest.approx(stated["image_mean"])


@needs_kernels
def test_the_log_counts_the_slides_that_did_not_run_in_int8(tiles, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "toolkit"):
        embed(tiles, tmp_path, encoder=small_vit(), precision="int8")
    assert "0 of 1 slides ran in int8, 1 in fp32." in caplog.text


def test_another_max_tiles_than_the_models_is_announced(tiles, tmp_path, caplog):
    embed(tiles, features := tmp_path / "features", encoder=small_vit(), precision="fp32")
    new = NewData([features], tmp_path / "scratch", Reading(), None, "cpu", False)
    made = Dataset(features).recipe
    for max_tiles in (3, None):
        recipe = replace(made, tiling=replace(made.tiling, max_tiles=max_tiles))
        metadata = ModelMetadata(model="any", classes=(), recipe=recipe, settings={})
        replay(ModelFile(metadata, {}), new)
        assert ("made with --max-tiles 3" in caplog.text) == (max_tiles is None)
