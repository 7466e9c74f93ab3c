"""ViT and DINOv2 models in the transformers format, loaded into timm's VisionTransformer.

Neither transformers nor any code that comes with a model is run.
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from formats.errors import Refused
from toolkit.embedding.checkpoints import assign, map_checkpoint
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.from_timm import SWIGLU, Pooled
from toolkit.embedding.hub import (
    PREPROCESSOR,
    PROCESSOR,
    TIMM_CONFIG,
    TRANSFORMERS_WEIGHTS,
    shards_of,
)
from toolkit.embedding.presets import Pooling, Preset

MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
_TANH_GELU = partial(nn.GELU, approximate="tanh")
_ACTIVATIONS = {"gelu": nn.GELU, "gelu_new": _TANH_GELU, "gelu_pytorch_tanh": _TANH_GELU}
_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_UNUSED = re.compile(r"pooler\.|classifier\.|decoder\.|embeddings\.mask_token")
_RENAMED = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.register_tokens": "reg_token",
    r"embeddings\.position_embeddings": "stored_positions",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"encoder\.layer\.": "blocks.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention\.query": "attn.qkv.0",
    r"attention\.attention\.key": "attn.qkv.1",
    r"attention\.attention\.value": "attn.qkv.2",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


class SplitLinear(nn.ModuleList):
    """Linear layers side by side. Joining their weights would copy them out of the mapped file."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self], -1)


def from_folder(name: str, folder: Path, preset: Preset, tile_size: int = 224) -> Encoder:
    config = json.loads((folder / TIMM_CONFIG).read_bytes())
    _check_supported(config, folder if name == "local" else name, preset)
    stated = {} if preset.statistics else _image_processor(folder)
    preprocessing = _preprocessing(folder, stated, config, preset)
    if not stated.get("do_resize", True):
        at_size = partial(from_folder, name, folder, preset)
        preprocessing |= {"size": (tile_size, tile_size), "at_size": at_size}
    files = _weight_files(folder)
    weights = {
        _timm_name(short): tensor
        for file in files
        for stored, tensor in map_checkpoint(file).items()
        if not _UNUSED.match(short := stored.removeprefix(f"{config['model_type']}."))
    }
    model = _build(config, preprocessing["size"])
    model.register_buffer("stored_positions", weights["stored_positions"].to("meta"))
    assign(model, weights)
    # Interpolation rounds differently on other CPUs, so its result stays out of the hash.
    model.register_buffer("pos_embed", _positions(model, config), persistent=False)
    pooling: Pooling = "class token" if preset.pooling == "default" else preset.pooling
    block = model.blocks[0]
    return Encoder(
        name=name,
        architecture=f"transformers {config['model_type']}, {block.attn.num_heads} heads, "
        f"{config.get('hidden_act', 'gelu')}, epsilon {block.norm1.eps:g}",
        module=Pooled(model, pooling).eval().requires_grad_(False),
        pooling=pooling,
        files=(*files, folder / TIMM_CONFIG),
        **preprocessing,
    )


def _check_supported(config: dict[str, Any], source: object, preset: Preset) -> None:
    kind, activation = config["model_type"], config.get("hidden_act", "gelu")
    if "auto_map" in config and not preset.repository:
        cause = "brings code of its own, which is never run"
    elif kind not in MODEL_TYPES:
        cause = f"is of the type {kind}, and only {', '.join(MODEL_TYPES)} are loaded"
    elif activation not in _ACTIVATIONS and not config.get("use_swiglu_ffn"):
        cause = f"uses the activation {activation}, and only GELU and SwiGLU are loaded"
    else:
        return
    raise Refused(
        f"The transformers model {source} {cause}. Look for a timm version of it, or build it in "
        "Python and pass the module to `toolkit.embed`."
    )


def _image_processor(folder: Path) -> dict[str, Any]:
    """Its settings, from the file that transformers would take."""
    files = folder / PROCESSOR, folder / PREPROCESSOR
    found: list[Any] = [json.loads(file.read_bytes()) if file.exists() else {} for file in files]
    return dict(found[0].get("image_processor") or found[1])


def _preprocessing(
    folder: Path, stated: dict[str, Any], config: dict[str, Any], preset: Preset
) -> dict[str, Any]:
    if preset.statistics:
        statistics = dict(zip(("mean", "std"), preset.statistics, strict=True))
        return {"size": (224, 224), "interpolation": preset.interpolation, **statistics}
    normalises = stated.get("do_normalize", True)
    if normalises and not {"image_mean", "image_std"} <= stated.keys():
        raise Refused(
            f"{folder} does not say how its input is normalised. Add the model's {PREPROCESSOR}, "
            "with image_mean and image_std. For a named encoder, give NAME@FOLDER."
        )
    mean, std = (stated["image_mean"], stated["image_std"]) if normalises else (0, 1)
    white = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    size = stated.get("crop_size" if stated.get("do_center_crop") else "size")
    size = size or config.get("image_size", 224)
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return {
        "size": (size, size) if isinstance(size, int) else tuple(size),
        "mean": _per_channel(mean, white),
        "std": _per_channel(std, white),
        "interpolation": _RESAMPLING.get(stated.get("resample", 2), "bicubic"),
    }


def _per_channel(values: float | list[float], white: float) -> tuple[float, ...]:
    return tuple(v / white for v in (values if isinstance(values, list) else [values] * 3))


def _weight_files(folder: Path) -> list[Path]:
    for name in TRANSFORMERS_WEIGHTS:
        if (folder / name).is_file():
            return [folder / shard for shard in shards_of(folder / name)]
    raise Refused(f"{folder} has no {' or '.join(TRANSFORMERS_WEIGHTS)}. Copy the model again.")


def _timm_name(name: str) -> str:
    for theirs, ours in _RENAMED.items():
        name = re.sub(theirs, ours, name)
    return name


def _build(config: dict[str, Any], size: tuple[int, int]) -> Any:
    """On the meta device. What a configuration leaves out has transformers' default."""
    is_vit, width = config["model_type"] == "vit", config.get("hidden_size", 768)
    hidden = config.get("intermediate_size", 3072) if is_vit else width * config.get("mlp_ratio", 4)
    if config.get("use_swiglu_ffn"):
        layers, hidden = SWIGLU, 2 * ((int(int(hidden) * 2 / 3) + 7) // 8 * 8)
    else:
        layers = {"act_layer": _ACTIVATIONS[config.get("hidden_act", "gelu")]}
    has_registers, biased = config["model_type"].endswith("registers"), config.get("qkv_bias", True)
    epsilon = config.get("layer_norm_eps", 1e-12 if is_vit else 1e-6)
    with torch.device("meta"):
        model: Any = VisionTransformer(
            img_size=size,
            patch_size=config.get("patch_size", 14 if config["model_type"] == "dinov2" else 16),
            num_classes=0,
            embed_dim=width,
            depth=config.get("num_hidden_layers", 12),
            num_heads=config.get("num_attention_heads", 12),
            mlp_ratio=(int(hidden) + 0.5) / width,  # timm multiplies again, and rounds down
            init_values=None if is_vit else 1.0,
            reg_tokens=config.get("num_register_tokens", 4) if has_registers else 0,
            norm_layer=partial(nn.LayerNorm, eps=epsilon),
            weight_init="skip",
            **layers,
        )
        for block in model.blocks:
            block.attn.qkv = SplitLinear(nn.Linear(width, width, biased) for _ in range(3))
    del model.pos_embed
    return model


def _positions(model: Any, config: dict[str, Any]) -> Tensor:
    """For the model's own grid, as transformers interpolates them. Registers have none."""
    first, patches = model.stored_positions[:, :1], model.stored_positions[:, 1:]
    side, width, grid = (
        round(patches.shape[1] ** 0.5),
        patches.shape[2],
        model.patch_embed.grid_size,
    )
    if patches.shape[1] != grid[0] * grid[1]:
        square = patches.reshape(1, side, side, width).permute(0, 3, 1, 2)
        antialias = config["model_type"].endswith("registers")
        patches = functional.interpolate(square, grid, mode="bicubic", antialias=antialias)
        patches = patches.flatten(2).transpose(1, 2)
    return torch.cat([first, torch.zeros(1, model.num_reg_tokens, width), patches], 1)
