"""Encoders built by open_clip, which by itself would go on with random weights."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import open_clip
from torch import Tensor, nn

from formats.errors import Refused
from toolkit.embedding.encoder import Encoder, describe_arguments
from toolkit.embedding.hub import CLIP_CONFIG, CLIP_WEIGHTS, hub_file
from toolkit.embedding.presets import Preset


def from_tag(name: str, model_name: str, tag: str) -> Encoder:
    config = open_clip.get_pretrained_cfg(model_name, tag)
    if not config:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(model_name)) or "none"
        raise Refused(f"open_clip has no {model_name} with the tag {tag!r}. Its tags are: {tags}.")
    repository, _, stated = config.get("hf_hub", "").rpartition("/")
    weights = hub_file(repository, [stated] if stated else CLIP_WEIGHTS) if repository else tag
    stated_preprocessing = {k: config[k] for k in ("mean", "std", "interpolation") if k in config}
    model = open_clip.create_model(
        model_name,
        pretrained=str(weights),
        require_pretrained=True,
        force_quick_gelu=config.get("quick_gelu", False),  # OpenAI's weights need it
        force_preprocess_cfg=stated_preprocessing,
    )
    return replace(_wrap(name, model, model_name), files=(Path(weights),) if repository else ())


def from_folder(name: str, folder: Path, _: Preset) -> Encoder:
    source = f"local-dir:{folder}"
    encoder = _wrap(name, open_clip.create_model(source, require_pretrained=True), source)
    tower = json.loads((folder / CLIP_CONFIG).read_bytes())["model_cfg"]["vision_cfg"]
    return replace(encoder, model_args=describe_arguments(tower))


def _wrap(name: str, model: Any, tokenizer: str) -> Encoder:
    model.eval().requires_grad_(False)
    data = model.visual.preprocess_cfg
    quick = any(type(layer).__name__ == "QuickGELU" for layer in model.visual.modules())

    def text(phrases: Sequence[str]) -> Tensor:
        features: Tensor = model.encode_text(open_clip.get_tokenizer(tokenizer)(list(phrases)))
        return features

    size = data["size"]
    return Encoder(
        name=name,
        architecture=f"open_clip {type(model.visual).__name__}{' QuickGELU' * quick}",
        module=_ImageTower(model.visual),
        pooling="projection",
        size=(size, size) if isinstance(size, int) else tuple(size),
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
        interpolation=data["interpolation"],
        text=text,
    )


class _ImageTower(nn.Module):
    """Some towers also return their tokens."""

    def __init__(self, visual: nn.Module) -> None:
        super().__init__()
        self.visual = visual
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        output = self.visual(images)
        features: Tensor = output[0] if isinstance(output, tuple) else output
        return features
