import copy
import json
import shutil
from dataclasses import replace
from http.client import IncompleteRead

import numpy as np
import open_clip
import pytest
import timm
import torch
from huggingface_hub import errors
from huggingface_hub.utils import httpx
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models import PretrainedCfg

from formats.errors import Refused
from toolkit.embedding import frozen, hub
from toolkit.embedding.encoder import Normalise
from toolkit.embedding.from_timm import from_preset
from toolkit.embedding.frozen import Frozen, choose_precision
from toolkit.embedding.presets import PRESETS
from toolkit.embedding.registry import load_encoder
from toolkit.slides.synthetic import draw_slide

CPU = torch.device("cpu")
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SLIDE = draw_slide(896, 0, lesion=True)
TILES = torch.from_numpy(np.stack([SLIDE[i : i + 224, i : i + 224] for i in (0, 100, 336)]))


def normalised(mean, std):
    images = TILES.permute(0, 3, 1, 2) / 255
    return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def assert_matches(encoder, expected):
    exact = Frozen(encoder, CPU, "fp32")(TILES)
    assert ((exact - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4
    default = Frozen(encoder, CPU, choose_precision(encoder, CPU, "auto", 224))(TILES)
    assert torch.cosine_similarity(default, expected).min() >= 0.999


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "theirs"),
    [("resnet18", "resnet18.tv_in1k"), ("resnet50", "resnet50.tv_in1k"), (f"timm:{VIT}", VIT)],
)
def test_timm_encoders_equal_timm(name, theirs):
    model, encoder = timm.create_model(theirs, pretrained=True).eval(), load_encoder(name)
    images = normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    assert torch.allclose(encoder.head(encoder.module(images)), model(images), atol=1e-4)
    model.reset_classifier(0)
    assert_matches(encoder, model(images))


@torch.no_grad()
def test_clip_equals_open_clip():
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    images = torch.stack([transform(Image.fromarray(tile.numpy())) for tile in TILES])
    encoder = load_encoder("clip-vit-b32")
    assert_matches(encoder, model.eval().encode_image(images))
    expected = model.encode_text(open_clip.tokenize(["a lymphocyte"]))
    assert torch.allclose(encoder.text(["a lymphocyte"]), expected, atol=1e-5)


def test_freezing_leaves_the_module_differentiable():
    encoder = load_encoder(f"timm:{VIT}")
    before = {name: tensor.clone() for name, tensor in encoder.module.state_dict().items()}
    Frozen(encoder, CPU, "bf16")(TILES)
    images = Normalise(encoder)(TILES.permute(0, 3, 1, 2)).requires_grad_()
    encoder.module(images).square().sum().backward()
    assert images.grad.abs().sum() > 0
    assert all(torch.equal(t, before[name]) for name, t in encoder.module.state_dict().items())


def test_other_tile_sizes_are_resized_and_not_cropped():
    encoder = load_encoder("resnet18")
    large = SLIDE[200:648, 200:648]
    small = np.array(Image.fromarray(large).resize((224, 224), Image.BILINEAR))
    network = Frozen(encoder, CPU, "fp32")
    ours, expected = (network(torch.from_numpy(tile)[None]) for tile in (large, small))
    assert torch.cosine_similarity(ours, expected) > 0.999


def test_auto_falls_back_to_fp32_where_bf16_is_too_coarse(monkeypatch):
    encoder = load_encoder(f"timm:{VIT}")
    monkeypatch.setattr(frozen, "has_bf16_instructions", lambda: True)
    assert choose_precision(encoder, CPU, "auto", 224) == "bf16"
    encoder = replace(encoder, module=copy.deepcopy(encoder.module))
    for block in encoder.module.model.blocks:
        block.attn.qkv.weight *= 6  # sharp attention magnifies rounding
    assert choose_precision(encoder, CPU, "auto", 224) == "fp32"


@pytest.fixture
def folder(tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(hub.hub_file(f"timm/{VIT}", [name]), tmp_path / name)
    return tmp_path


def test_the_same_weights_have_one_hash_from_any_source(folder):
    encoders = [load_encoder(name) for name in (f"timm:{VIT}", f"hf-hub:timm/{VIT}", str(folder))]
    assert len({(e.weights, e.architecture, e.preprocessing, e.pooling) for e in encoders}) == 1
    assert encoders[2].name == "local"
    weights = load_file(folder / "model.safetensors")
    weights["blocks.3.mlp.fc1.bias"] = weights["blocks.3.mlp.fc1.bias"] + 1e-3
    save_file(weights, folder / "model.safetensors")
    assert load_encoder(str(folder)).weights != encoders[0].weights


def test_weights_never_fall_back(folder):
    with pytest.raises(Refused, match="cannot be loaded"):
        load_encoder(f"resnet18@{folder / 'model.safetensors'}")
    weights = load_file(folder / "model.safetensors")
    del weights["blocks.3.mlp.fc1.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(Refused, match=r"fc1\.bias"):
        load_encoder(str(folder))
    (folder / "model.safetensors").unlink()
    vision = {"layers": 1, "width": 64, "patch_size": 32}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": {"layers": 1, "width": 8}}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with pytest.raises(Refused, match="cannot be loaded"):
        load_encoder(str(folder))


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "model.Model"}}')
    (tmp_path / "model.py").write_text("raise SystemExit('ran')")
    with pytest.raises(Refused, match="not a timm model"):
        load_encoder(str(tmp_path))


@pytest.mark.parametrize("name", ["resnet51", "timm:no_such_model", "open_clip:ViT-B-32/none"])
def test_unknown_names_are_refused(name):
    with pytest.raises(Refused, match="no "):
        load_encoder(name)


class Gated(errors.GatedRepoError):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (Gated(), "Accept their terms"),
        (errors.LocalEntryNotFoundError("offline"), "set HF_HOME"),
        (httpx.RemoteProtocolError("peer closed connection"), "peer closed.*try again"),
        (httpx.ReadTimeout("timed out"), "timed out.*try again"),
    ],
)
def test_a_failed_download_says_what_to_do(monkeypatch, error, remedy):
    def mock_download(*arguments, **options):
        raise error

    monkeypatch.setattr(hub, "hf_hub_download", mock_download)
    monkeypatch.setattr(hub, "cached_file", lambda *arguments: None)
    with pytest.raises(Refused, match=remedy) as refusal:
        load_encoder("uni")
    assert "fetch" not in str(refusal.value)  # `fetch` itself shows this message


def test_a_cut_download_inside_timm_says_what_to_do(monkeypatch):
    def mock_create_model(*arguments, **options):
        raise IncompleteRead(b"")

    outside_the_hub = PretrainedCfg(url="weights.pth")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: outside_the_hub)
    monkeypatch.setattr(timm, "create_model", mock_create_model)
    with pytest.raises(Refused, match="could not be downloaded"):
        load_encoder("timm:resnet18")


@pytest.mark.parametrize(
    ("name", "millions", "heads", "tokens", "dim"),
    [
        ("uni", 303, 16, 197, 1024),
        ("uni2-h", 681, 24, 265, 1536),
        ("virchow2", 631, 16, 261, 2560),
        ("h-optimus-0", 1135, 24, 261, 1536),
        ("prov-gigapath", 1135, 24, 197, 1536),
    ],
)
def test_foundation_models_have_their_published_shape(name, millions, heads, tokens, dim):
    with torch.device("meta"):
        encoder = from_preset(name, PRESETS[name], weights=None)
        model, images = encoder.module.model, torch.empty(1, 3, *encoder.size)
        assert round(sum(p.numel() for p in model.parameters()) / 1e6) == millions
        assert model.blocks[0].attn.num_heads == heads
        assert model.forward_features(images).shape[1] == tokens
        assert encoder.module(images).shape == (1, dim)
    assert (encoder.mean[0] == 0.707223) == (name == "h-optimus-0")
