"""Any torch module as an encoder."""

import copy
import hashlib
import inspect
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from formats.errors import Refused
from toolkit.embedding import from_timm
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.frozen import Frozen, synthetic_tiles
from toolkit.embedding.presets import IMAGENET, Preset

log = logging.getLogger(__name__)

MODULE = "module"  # what such an encoder is called in a dataset
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "open_clip")
_MAX_PROBE_ERROR = 1e-4


def as_encoder(
    module: nn.Module,
    *,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    interpolation: str | None = None,
) -> Encoder:
    """A module from normalised N × 3 × `size` × `size` images to N × D features, for `embed`.

    `mean` and `std` apply to pixels of 0 to 1. What is not given comes from a timm model's own
    configuration, and is otherwise ImageNet's at 224 pixels. The module is not changed.
    """
    if not isinstance(module, nn.Module):
        raise Refused(f"The encoder is a {type(module).__name__}. Give a name or a torch module.")
    if any(len(values) != 3 for values in (mean, std) if values is not None):
        raise Refused("`mean` and `std` need a value for each of red, green and blue.")
    if interpolation not in (None, "bilinear", "bicubic"):
        raise Refused(f"`interpolation` cannot be {interpolation!r}. Choose bilinear or bicubic.")
    is_training = any(layer.training for layer in module.modules())
    if is_training and any(inspect.isfunction(vars(m).get("forward")) for m in module.modules()):
        raise Refused(
            "The module's `forward` was replaced by a function, which would run the original in "
            "training mode. Call `.eval()` on the module first."
        )
    shared: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in module.parameters()}
    own: Any = copy.deepcopy(module, shared).to("cpu").float().eval()
    encoder = Encoder(
        name=MODULE,
        architecture=f"{type(own).__name__} {_definition(own):.16}",
        module=nn.Sequential(own).eval(),  # so that no fast path takes a part for the whole
        pooling="the module's",
        size=(224, 224),
        mean=IMAGENET[0],
        std=IMAGENET[1],
    )
    is_timm = type(own).__module__.startswith("timm.models") and hasattr(own, "pretrained_cfg")
    if found := from_timm.wrap(MODULE, own, Preset()) if is_timm else None:
        encoder = replace(
            found,
            architecture=encoder.architecture,
            module=encoder.module,
            pooling=encoder.pooling,
            head=None,
        )
    encoder = replace(
        encoder,
        size=(size, size) if size else encoder.size,
        mean=encoder.mean if mean is None else tuple(map(float, mean)),
        std=encoder.std if std is None else tuple(map(float, std)),
        interpolation=interpolation or encoder.interpolation,
    )
    if mean is None or std is None:
        log.log(
            logging.INFO if is_timm else logging.WARNING,
            f"The module gets {'its timm configuration' if is_timm else 'ImageNet'}'s "
            f"normalisation ({encoder.preprocessing}). To state your own, pass "
            "`toolkit.as_encoder(module, size=..., mean=..., std=...)` as the encoder.",
        )
    if found and type(own.get_classifier()) is nn.Identity:
        fast = replace(encoder, module=found.module)
        if not any(map(_attached_code, own.modules())) and _matches(fast, own):
            return fast
    return encoder


def _attached_code(layer: nn.Module) -> list[Any]:
    """Hooks, and methods that this one object replaces. The fast paths would run neither."""
    methods = [v for k, v in vars(layer).items() if callable(v) and hasattr(type(layer), k)]
    return [*layer._forward_pre_hooks.values(), *methods, *layer._forward_hooks.values()]


@torch.inference_mode()
def _matches(fast: Encoder, module: nn.Module) -> bool:
    """Whether the fast path gives the module's own output on two synthetic tiles."""
    pixels = synthetic_tiles(fast.size[0])[2:]
    try:
        expected = module(Normalise(fast)(pixels.permute(0, 3, 1, 2)))
        found = Frozen(fast, torch.device("cpu"), "fp32", brief=True)(pixels)
    except (RuntimeError, AssertionError, AttributeError, TypeError):  # a layer was replaced
        return False
    if getattr(expected, "shape", None) != found.shape:
        return False
    return bool((found - expected).norm() <= _MAX_PROBE_ERROR * expected.norm())


def _definition(module: nn.Module) -> str:
    """A hash of the layers, their settings and the user's own code: the same weights may be
    pooled in two ways, and those features must not be mixed."""
    parts = []
    for name, layer in module.named_modules():
        kind, plain = type(layer), (bool, int, float, str)
        settings = {k: v for k, v in vars(layer).items() if k[0] != "_" and isinstance(v, plain)}
        parts += [name, kind.__name__, layer.extra_repr(), repr(sorted(settings.items()))]
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            parts.append(_source(kind))
        parts += map(_source, _attached_code(layer))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _source(code: Any) -> str:
    """Of a class, or of anything that can be called."""
    code = getattr(code, "func", code)  # a partial function
    if not inspect.isclass(code) and not hasattr(code, "__code__"):
        code = type(code)
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):  # typed in at a prompt, or in a notebook
        functions = vars(code).values() if inspect.isclass(code) else [code]
        codes = [f.__code__ for f in functions if hasattr(f, "__code__")]
        constants = [[c for c in each.co_consts if not inspect.iscode(c)] for each in codes]
        return repr([(each.co_code, each.co_names) for each in codes] + constants)
