"""The transformers format against transformers itself, presets, and modules from Python."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from formats.dataset import Dataset
from formats.errors import Refused
from tests.support import slide, tensors_of, tiles_of
from toolkit.embedding import hub
from toolkit.embedding.from_module import as_encoder
from toolkit.embedding.from_timm import from_preset
from toolkit.embedding.frozen import Frozen, choose_precision
from toolkit.embedding.presets import IMAGENET, PRESETS
from toolkit.embedding.registry import load_encoder
from toolkit.slides.synthetic import draw_slide
from toolkit.workflows.embed import embed, encoders
from toolkit.workflows.tile import tile

CPU = torch.device("cpu")
TILES = torch.from_numpy(
    draw_slide(448, 0, lesion=True)[112:336].reshape(224, 2, 224, 3)
).transpose(0, 1)
SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "size": 224}


def normalised(mean, std, tiles=TILES):
    return ((tiles / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def assert_close(found, expected):
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4


def saved(folder, kind, **config):
    """A small model whose every weight is random, as its own start hides mistakes."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL, **config)
    )
    for weight in model.eval().requires_grad_(False).parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="200KB")
    (folder / hub.PREPROCESSOR).write_text(json.dumps(STATISTICS))
    return model


@torch.no_grad()
@pytest.mark.parametrize("repository", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_real_weights_equal_transformers(repository):
    encoder = load_encoder(f"hf-hub:{repository}")
    folder = encoder.files[0].parent
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    images = [Image.fromarray(tile.numpy()) for tile in TILES]
    pixels = processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(**pixels).last_hidden_state[:, 0]
    assert_close(Frozen(encoder, CPU, "fp32")(TILES), expected)
    default = Frozen(encoder, CPU, choose_precision(encoder, CPU, "auto", 224))(TILES)
    assert torch.cosine_similarity(default, expected).min() >= 0.999
    assert encoder.interpolation == {2: "bilinear", 3: "bicubic"}[processor.resample]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("vit", {"intermediate_size": 100, "qkv_bias": False, "hidden_act": "gelu_new"}),
        ("dinov2", {"use_swiglu_ffn": True, "image_size": 518}),
        ("dinov2", {"patch_size": 16}),
        ("dinov2_with_registers", {"image_size": 448, "patch_size": 14}),
    ],
)
def test_every_variant_equals_transformers_from_a_sharded_folder(tmp_path, kind, config):
    model, encoder = saved(tmp_path, kind, **config), load_encoder(str(tmp_path))
    images = normalised(STATISTICS["image_mean"], STATISTICS["image_std"])
    expected = model(images).last_hidden_state[:, 0]
    assert (encoder.name, len(encoder.files) > 2) == ("local", True)
    assert_close(encoder.module(images), expected)
    assert_close(Frozen(encoder, CPU, "fp32")(TILES), expected)


def test_midnight_joins_the_class_token_and_the_patches(tmp_path):
    model = saved(tmp_path, "dinov2", use_swiglu_ffn=True, image_size=518)
    (tmp_path / hub.PREPROCESSOR).unlink()
    tokens = model(normalised([0.5] * 3, [0.5] * 3)).last_hidden_state
    found = Frozen(load_encoder(f"midnight@{tmp_path}"), CPU, "fp32")(TILES)
    assert_close(found, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    with pytest.raises(Refused, match="does not say how its input is normalised"):
        load_encoder(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"auto_map": {"AutoModel": "model.Model"}}, "code of its own"),
        ({"model_type": "swin"}, "of the type swin"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"num_hidden_layers": 3}, "Missing key"),
        ({"num_hidden_layers": 1}, "Unexpected key"),
    ],
)
def test_what_would_load_wrongly_is_refused(tmp_path, change, cause):
    saved(tmp_path, "dinov2")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(Refused, match=cause):
        load_encoder(str(tmp_path))


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1"])
def test_a_missing_or_unfinished_shard_is_refused(tmp_path, content):
    saved(tmp_path, "dinov2")
    (shard := next(tmp_path.glob("*.safetensors"))).unlink()
    if content is not None:
        shard.write_bytes(content)
    with pytest.raises(Refused, match="cannot be loaded"):
        load_encoder(str(tmp_path))


def test_a_mirrors_plain_404_means_that_the_file_is_missing(tmp_path, monkeypatch):
    class NotFound(Exception):
        response = type("Response", (), {"status_code": 404})

    def mock_download(repository, name, revision):
        if not (tmp_path / name).exists():
            raise errors.LocalEntryNotFoundError("not found") from NotFound()
        return str(tmp_path / name)

    saved(tmp_path, "dinov2")
    monkeypatch.setattr(hub, "hf_hub_download", mock_download)
    monkeypatch.setattr(hub, "cached_file", lambda *arguments: None)
    assert load_encoder("hf-hub:some/model").mean == pytest.approx(STATISTICS["image_mean"])
    phikon = load_encoder("hf-hub:owkin/phikon-v2")
    assert (phikon.name, phikon.mean) == ("phikon-v2", IMAGENET[0])


@pytest.mark.parametrize("name", [name for name, p in PRESETS.items() if p.architecture])
def test_presets_have_the_listed_width(name):
    (listed,) = [row for row in encoders() if row["name"] == name]
    with torch.device("meta"):
        encoder = from_preset(name, PRESETS[name], weights=None)
    if "vit" in encoder.architecture:
        encoder.module.model.blocks = nn.Identity()  # the meta device is slow
    assert encoder.module(torch.empty(1, 3, 224, 224, device="meta")).shape == (1, listed["width"])


def test_a_timm_preset_loads_its_file_and_uses_its_authors_statistics(tmp_path):
    model = timm.create_model("vit_small_patch16_224", num_classes=0).eval().requires_grad_(False)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    found = Frozen(load_encoder(f"kaiko-vits16@{tmp_path}"), CPU, "fp32")(TILES)
    assert_close(found, model(normalised([0.5] * 3, [0.5] * 3)))


class Tiny(nn.Module):
    def __init__(self, pool="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.pool = nn.Sequential(nn.Conv2d(3, 5, 8, 8), nn.Dropout()), pool

    def forward(self, images):
        return getattr(self.layers(images), self.pool)((2, 3))


@torch.no_grad()
def test_any_module_is_an_encoder(tmp_path):
    slide(tmp_path / "a.tif", side=672)
    tile(tmp_path / "a.tif", tiles := tmp_path / "tiles", codec="png")
    pixels = torch.from_numpy(np.stack(list(tiles_of(tiles, "a").values())))
    module, grey = Tiny(), ([0.5] * 3, [0.25] * 3)
    for given, statistics in (
        (module, IMAGENET),
        (as_encoder(module, mean=grey[0], std=grey[1]), grey),
    ):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        embed(tiles, out, encoder=given, precision="fp32")
        found = torch.from_numpy(tensors_of(out)["a"]["features"])
        assert_close(found, Tiny().eval()(normalised(*statistics, pixels)))
    assert module.training and module.layers[0].weight.requires_grad
    assert Dataset(out).recipe.embedding.encoder == "module"
    with pytest.raises(Refused, match=r"embedding\.architecture"):
        embed(
            tiles,
            out,
            encoder=as_encoder(Tiny("amax"), mean=grey[0], std=grey[1]),
            precision="fp32",
        )
    with pytest.raises(Refused, match="no pooled vector"):
        embed(tiles, tmp_path / "other", encoder=module.layers)
