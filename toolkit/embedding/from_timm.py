"""Encoders built by timm. Weights always load strictly: a layer without them is an error."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.layers.mlp import SwiGLUPacked
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from formats.errors import Refused
from toolkit.embedding.checkpoints import assign, map_checkpoint
from toolkit.embedding.encoder import Encoder, describe_arguments
from toolkit.embedding.hub import TIMM_CONFIG, TIMM_WEIGHTS, explain_download_errors, hub_file
from toolkit.embedding.presets import Pooling, Preset

SWIGLU: dict[str, Any] = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}


class Pooled(nn.Module):
    """A timm model up to its pooled features."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        if pooling == "stage 3 mean":
            model.layer4 = model.fc = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.pool(self.model.forward_features(images))

    def pool(self, tokens: Tensor) -> Tensor:
        if self.pooling == "class token":
            return tokens[:, 0]
        if self.pooling == "class token and patch mean":
            patches = tokens[:, self.model.num_prefix_tokens :]
            return torch.cat([tokens[:, 0], patches.mean(1)], dim=1)
        features: Tensor = self.model.forward_head(tokens, pre_logits=True)
        return features


def from_preset(name: str, preset: Preset, weights: Path | None) -> Encoder:
    """Without `weights`, the network is only constructed: for tests and synthetic benchmarks."""
    config: dict[str, Any] = {"num_classes": 0} if preset.statistics else {}
    if weights is None:
        model = _create(str(preset.architecture), preset, pretrained_cfg_overlay=config)
    else:
        config |= {"file": str(weights), "custom_load": False}
        model = _load(str(preset.architecture), preset, weights, pretrained_cfg_overlay=config)
    return replace(wrap(name, model, preset), files=(weights,) if weights else ())


def from_name(name: str, model_name: str) -> Encoder:
    return replace(_pretrained(name, model_name), model_args=describe_arguments({}))


def _pretrained(name: str, model_name: str) -> Encoder:
    config = timm.get_pretrained_cfg(model_name)
    if config is None or not config.has_weights:
        raise Refused(
            f"timm has no pretrained model {model_name}. "
            "`timm.list_models(pretrained=True)` lists those it has."
        )
    if not config.hf_hub_id or isinstance(config.custom_load, str):
        with explain_download_errors(config.hf_hub_id or model_name):  # timm downloads these itself
            return wrap(name, timm.create_model(model_name, pretrained=True), Preset())
    stated = config.hf_hub_filename
    safe = stated and stated.replace("pytorch_model.bin", "model.safetensors")
    weights = hub_file(config.hf_hub_id, (safe, stated) if safe and stated else TIMM_WEIGHTS)
    return from_preset(name, Preset(architecture=model_name), weights)


def from_folder(name: str, folder: Path, preset: Preset) -> Encoder:
    weights = next((folder / file for file in TIMM_WEIGHTS if (folder / file).is_file()), None)
    if weights is None:  # timm knows other file names
        model = _create(f"local-dir:{folder}", preset, pretrained=True)
    else:
        model = _load(f"local-dir:{folder}", preset, weights)
    arguments = json.loads((folder / TIMM_CONFIG).read_bytes()).get("model_args") or {}
    return replace(
        wrap(name, model, preset),
        files=(weights, folder / TIMM_CONFIG) if weights else (),
        model_args=describe_arguments(arguments),
    )


def _create(source: str, preset: Preset, **options: Any) -> Any:
    return timm.create_model(
        source, **preset.arguments, **SWIGLU if preset.swiglu else {}, **options
    )


def _load(source: str, preset: Preset, weights: Path, **options: Any) -> Any:
    """A checkpoint that fits as it is becomes the model's memory. timm converts any other."""
    try:
        with torch.device("meta"):
            model = _create(source, preset, **options)
    except (RuntimeError, NotImplementedError):  # a few architectures compute as they are built
        model = None
    if type(model) in (ResNet, VisionTransformer) and weights.suffix != ".npz":
        assert model is not None
        found = map_checkpoint(weights)
        shapes = {name: getattr(tensor, "shape", None) for name, tensor in found.items()}
        own = {name: tensor.shape for name, tensor in model.state_dict().items()}
        if shapes == own and all(name in own for name, _ in model.named_buffers()):
            assign(model, found)
            return model
    return _create(source, preset, pretrained=True, **options)


def wrap(name: str, model: Any, preset: Preset) -> Encoder:
    data = resolve_model_data_config(model)
    module = Pooled(model, preset.pooling).eval().requires_grad_(False)
    head, pools = model.get_classifier(), getattr(model, "global_pool", "default")
    own_pooling = str(getattr(pools, "pool_type", pools))
    mean, std = preset.statistics or (data["mean"], data["std"])
    return Encoder(
        name=name,
        architecture=model.pretrained_cfg["architecture"],
        module=module,
        pooling=own_pooling if preset.pooling == "default" else preset.pooling,
        size=(224, 224) if preset.statistics else tuple(data["input_size"][1:]),
        mean=tuple(mean),
        std=tuple(std),
        interpolation=preset.interpolation or data["interpolation"],
        head=head if isinstance(head, nn.Linear) else None,
    )
