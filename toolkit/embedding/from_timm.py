"""Encoders built by timm. Weights always load strictly: a layer without them is an error."""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from torch import Tensor, nn

from formats.errors import Refused
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.hub import TIMM_WEIGHTS, explain_download_errors, hub_file
from toolkit.embedding.presets import Pooling, Preset


class Pooled(nn.Module):
    """A timm model up to its pooled features."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        if pooling == "stage 3 mean":
            model.layer4 = model.fc = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.model.forward_features(images)
        if self.pooling == "class token and patch mean":
            patches = tokens[:, self.model.num_prefix_tokens :]
            return torch.cat([tokens[:, 0], patches.mean(1)], dim=1)
        features: Tensor = self.model.forward_head(tokens, pre_logits=True)
        return features


def from_preset(name: str, preset: Preset, weights: Path | None) -> Encoder:
    """Without `weights`, the network is only constructed: for tests and synthetic benchmarks."""
    source = {"file": str(weights), "custom_load": False} if weights else {}
    model = timm.create_model(
        preset.architecture,
        pretrained=weights is not None,
        pretrained_cfg_overlay=preset.config | source,
        **preset.arguments,
    )
    return _wrap(name, model, preset.pooling)


def from_name(name: str, model_name: str) -> Encoder:
    config = timm.get_pretrained_cfg(model_name)
    if config is None or not config.has_weights:
        raise Refused(
            f"timm has no pretrained model {model_name}. "
            "`timm.list_models(pretrained=True)` lists those it has."
        )
    if not config.hf_hub_id or isinstance(config.custom_load, str):
        with explain_download_errors(config.hf_hub_id or model_name):  # timm downloads these itself
            return _wrap(name, timm.create_model(model_name, pretrained=True), "default")
    stated = config.hf_hub_filename
    safe = stated and stated.replace("pytorch_model.bin", "model.safetensors")
    weights = hub_file(config.hf_hub_id, (safe, stated) if safe and stated else TIMM_WEIGHTS)
    return from_preset(name, Preset(model_name, config.hf_hub_id), weights)


def from_folder(name: str, folder: Path) -> Encoder:
    return _wrap(name, timm.create_model(f"local-dir:{folder}", pretrained=True), "default")


def _wrap(name: str, model: Any, pooling: Pooling) -> Encoder:
    data = resolve_model_data_config(model)
    module = Pooled(model, pooling).eval().requires_grad_(False)
    head = model.get_classifier()
    pools = getattr(model, "global_pool", "default")
    return Encoder(
        name=name,
        architecture=model.pretrained_cfg["architecture"],
        module=module,
        pooling=str(getattr(pools, "pool_type", pools)) if pooling == "default" else pooling,
        size=tuple(data["input_size"][1:]),
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
        interpolation=data["interpolation"],
        head=head if isinstance(head, nn.Linear) else None,
    )
