"""The encoders that have a short name. Adding one is adding an entry here. No torch."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Pooling = Literal["default", "stage 3 mean", "class token", "class token and patch mean"]
Colours = tuple[float, float, float]

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
_APACHE, _NO_DERIVATIVES = "Apache-2.0", "CC-BY-NC-ND-4.0"


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Where a model's weights are, and how its authors use it. What is None, the model says.

    `architecture` and `arguments` are timm's. With `statistics` (mean and standard deviation), the
    input is 224 pixels. `tried` says whether the tests have run the real weights.
    """

    repository: str = ""
    architecture: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    swiglu: bool = False
    files: tuple[str, ...] = ()
    statistics: tuple[Colours, Colours] | None = None
    interpolation: str | None = None
    pooling: Pooling = "default"
    width: int = 0
    licence: str = "see its page"
    gated: bool = False
    tried: bool = False


def _resnet(architecture: str, width: int, pooling: Pooling = "default") -> Preset:
    common: dict[str, Any] = {"licence": "BSD-3-Clause", "tried": True, "pooling": pooling}
    return Preset(
        repository=f"timm/{architecture}", architecture=architecture, width=width, **common
    )


def _vit(repository: str, width: int, architecture: str | None = None, **more: Any) -> Preset:
    """Fields of a preset, and any others as timm's arguments."""
    fields = {"statistics": IMAGENET, "interpolation": "bilinear"}
    fields |= {name: more.pop(name) for name in list(more) if name in Preset.__annotations__}
    arguments = {"img_size": 224, "init_values": 1e-5} | more if architecture else more
    preset = Preset(repository=repository, architecture=architecture, arguments=arguments)
    return replace(preset, width=width, **fields)  # type: ignore[arg-type]


def _kaiko(architecture: str, width: int, **arguments: Any) -> Preset:
    repository = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    arguments = {"init_values": None, "licence": "Kaiko non-commercial"} | arguments
    return _vit(repository, width, architecture, statistics=_HALF, **arguments)


_VIRCHOW = _vit(
    "paige-ai/Virchow",
    2560,
    "vit_huge_patch14_224",
    mlp_ratio=5.3375,
    global_pool="",
    swiglu=True,
    interpolation="bicubic",
    pooling="class token and patch mean",
    licence=_APACHE,
    gated=True,
)
_VIRCHOW2 = replace(
    _VIRCHOW,
    repository="paige-ai/Virchow2",
    arguments=_VIRCHOW.arguments | {"reg_tokens": 4},
    licence=_NO_DERIVATIVES,
)
_H_OPTIMUS = _vit(
    "bioptimus/H-optimus-0",
    1536,
    "vit_giant_patch14_reg4_dinov2",
    statistics=_BIOPTIMUS,
    interpolation="bicubic",
    licence=_APACHE,
    gated=True,
)

# The interpolation is in the fingerprint. So uni, uni2-h and h-optimus-0 keep the bicubic of
# datasets that exist, though their authors resize bilinearly. Tiles of 224 pixels are not resized.
PRESETS = {
    "resnet50-trunc": _resnet("resnet50.tv_in1k", 1024, "stage 3 mean"),
    "resnet18": _resnet("resnet18.tv_in1k", 512),
    "resnet50": _resnet("resnet50.tv_in1k", 2048),
    "phikon": _vit("owkin/phikon", 768, licence="Owkin non-commercial"),
    "phikon-v2": _vit(
        "owkin/phikon-v2", 1024, interpolation="bicubic", licence="Owkin non-commercial"
    ),
    "midnight": _vit(
        "kaiko-ai/midnight",
        3072,
        statistics=_HALF,
        pooling="class token and patch mean",
        licence="MIT",
    ),
    "lunit-vits8": _vit(
        "1aurent/vit_small_patch8_224.lunit_dino",
        384,
        "vit_small_patch8_224",
        init_values=None,
        statistics=_LUNIT,
        interpolation="bicubic",
        licence="Lunit non-commercial",
    ),
    "kaiko-vits16": _kaiko("vit_small_patch16_224", 384),
    "kaiko-vits8": _kaiko("vit_small_patch8_224", 384),
    "kaiko-vitb16": _kaiko("vit_base_patch16_224", 768),
    "kaiko-vitb8": _kaiko("vit_base_patch8_224", 768),
    "kaiko-vitl14": _kaiko(
        "vit_large_patch14_reg4_dinov2", 1024, init_values=1e-5, img_size=518, dynamic_img_size=True
    ),
    "gpfm": _vit(
        "majiabo/GPFM",
        1024,
        "vit_large_patch14_dinov2",
        files=("GPFM.pth",),
        interpolation="bicubic",
        licence="MIT",
    ),
    "reddino": _vit("Snarcy/RedDino-large", 1024, pooling="class token"),
    "uni": _vit(
        "MahmoodLab/UNI",
        1024,
        "vit_large_patch16_224",
        interpolation="bicubic",
        licence=_NO_DERIVATIVES,
        gated=True,
    ),
    "uni2-h": _vit(
        "MahmoodLab/UNI2-h",
        1536,
        "vit_giant_patch14_224",
        depth=24,
        num_heads=24,
        embed_dim=1536,
        mlp_ratio=2.66667 * 2,
        reg_tokens=8,
        no_embed_class=True,
        swiglu=True,
        interpolation="bicubic",
        licence=_NO_DERIVATIVES,
        gated=True,
    ),
    "virchow": _VIRCHOW,
    "virchow-cls": replace(_VIRCHOW, pooling="class token", width=1280),
    "virchow2": _VIRCHOW2,
    "virchow2-cls": replace(_VIRCHOW2, pooling="class token", width=1280),
    "h-optimus-0": _H_OPTIMUS,
    "h-optimus-1": replace(
        _H_OPTIMUS,
        repository="bioptimus/H-optimus-1",
        interpolation="bilinear",
        licence=_NO_DERIVATIVES,
    ),
    "h0-mini": _vit(
        "bioptimus/H0-mini",
        768,
        swiglu=True,
        statistics=_BIOPTIMUS,
        interpolation=None,
        pooling="class token",
        licence=_NO_DERIVATIVES,
        gated=True,
    ),
    "prov-gigapath": _vit(
        "prov-gigapath/prov-gigapath",
        1536,
        "vit_giant_patch14_dinov2",
        patch_size=16,
        interpolation="bicubic",
        licence=_APACHE,
        gated=True,
    ),
    "gigapath-flash": _vit(
        "prov-gigapath/prov-gigapath-flash",
        384,
        "vit_small_patch16_224",
        mlp_ratio=2048 / 384,
        swiglu=True,
        interpolation="bicubic",
        licence=_APACHE,
        gated=True,
    ),
    "openmidnight": _vit(
        "SophontAI/OpenMidnight",
        1536,
        "vit_giant_patch14_reg4_dinov2",
        files=("teacher_checkpoint_load.pt",),
        licence=_APACHE,
        gated=True,
    ),
    "digepath": _vit("xtxx/Digepath", 1024, "vit_large_patch16_224", gated=True),
    "mstar": _vit("Wangyh/mSTAR", 1024, "vit_large_patch16_224", gated=True),
}

# open_clip builds these, and knows their preprocessing.
CLIP_PRESETS = {
    "clip-vit-b32": (
        "open_clip:ViT-B-32/openai",
        Preset(
            repository="timm/vit_base_patch32_clip_224.openai", width=512, licence="MIT", tried=True
        ),
    ),
    "clip-vit-l14": (
        "open_clip:ViT-L-14/openai",
        Preset(repository="timm/vit_large_patch14_clip_224.openai", width=768, licence="MIT"),
    ),
}
ALIASES = {name: spelled for name, (spelled, _) in CLIP_PRESETS.items()} | {
    "h-optimus": "h-optimus-0",
    "lunit": "lunit-vits8",
}

# `hf-hub:REPOSITORY` stands for these presets. Any other timm repository loads as its own
# configuration says, which datasets that exist rely on.
BY_REPOSITORY = {
    PRESETS[name].repository.lower(): name
    for name in (
        *("phikon", "phikon-v2", "midnight", "gpfm", "uni", "uni2-h", "virchow", "virchow2"),
        *("h-optimus-0", "h0-mini", "prov-gigapath", "gigapath-flash", "openmidnight"),
    )
}
