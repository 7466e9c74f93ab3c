"""The encoders that have a short name. Adding one is adding a line here."""

from dataclasses import dataclass, field
from typing import Any, Literal

from timm.layers.mlp import SwiGLUPacked
from torch import nn

Pooling = Literal["default", "stage 3 mean", "class token and patch mean"]
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Preset:
    """A timm architecture, the repository with its weights, and where it departs from timm's."""

    architecture: str
    repository: str
    arguments: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    pooling: Pooling = "default"


def _foundation(
    architecture: str,
    repository: str,
    *,
    statistics: dict[str, tuple[float, float, float]] = _IMAGENET,
    pooling: Pooling = "default",
    **arguments: Any,
) -> Preset:
    config = {"num_classes": 0, "input_size": (3, 224, 224), **statistics}
    arguments |= {"img_size": 224, "init_values": 1e-5}
    return Preset(architecture, repository, arguments, config, pooling)


_SWIGLU: dict[str, Any] = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}

PRESETS = {
    "resnet50-trunc": Preset("resnet50.tv_in1k", "timm/resnet50.tv_in1k", pooling="stage 3 mean"),
    "resnet18": Preset("resnet18.tv_in1k", "timm/resnet18.tv_in1k"),
    "resnet50": Preset("resnet50.tv_in1k", "timm/resnet50.tv_in1k"),
    "uni": _foundation("vit_large_patch16_224", "MahmoodLab/UNI"),
    "uni2-h": _foundation(
        "vit_giant_patch14_224",
        "MahmoodLab/UNI2-h",
        depth=24,
        num_heads=24,
        embed_dim=1536,
        mlp_ratio=2.66667 * 2,
        reg_tokens=8,
        no_embed_class=True,
        **_SWIGLU,
    ),
    "virchow2": _foundation(
        "vit_huge_patch14_224",
        "paige-ai/Virchow2",
        pooling="class token and patch mean",
        mlp_ratio=5.3375,
        reg_tokens=4,
        global_pool="",
        **_SWIGLU,
    ),
    "h-optimus-0": _foundation(
        "vit_giant_patch14_reg4_dinov2",
        "bioptimus/H-optimus-0",
        statistics={"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)},
    ),
    "prov-gigapath": _foundation(
        "vit_giant_patch14_dinov2", "prov-gigapath/prov-gigapath", patch_size=16
    ),
}

ALIASES = {
    "clip-vit-b32": "open_clip:ViT-B-32/openai",
    "clip-vit-l14": "open_clip:ViT-L-14/openai",
    "h-optimus": "h-optimus-0",
}
