"""Any torch module as an encoder."""

import copy
import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from formats.errors import Refused
from toolkit.embedding import from_timm
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.presets import IMAGENET, Preset

MODULE = "module"  # what such an encoder is called in a dataset
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "open_clip")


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
    shared: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in module.parameters()}
    own: Any = copy.deepcopy(module, shared).to("cpu").float().eval()
    encoder = Encoder(
        name=MODULE,
        architecture=f"{type(own).__name__} {_definition(own):.16}",
        module=own,
        pooling="the module's",
        size=(224, 224),
        mean=IMAGENET[0],
        std=IMAGENET[1],
    )
    if type(own).__module__.startswith("timm.models") and hasattr(own, "pretrained_cfg"):
        found = from_timm.wrap(MODULE, own, Preset())
        # Without a classifier the two are one function, and the fast paths know the second.
        network = found.module if own.num_classes == 0 and not has_hooks(own) else own
        encoder = replace(
            found,
            architecture=encoder.architecture,
            module=network,
            pooling="the module's",
            head=None,
        )
    return replace(
        encoder,
        size=(size, size) if size else encoder.size,
        mean=encoder.mean if mean is None else tuple(map(float, mean)),
        std=encoder.std if std is None else tuple(map(float, std)),
        interpolation=interpolation or encoder.interpolation,
    )


def has_hooks(module: nn.Module) -> bool:
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())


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
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _source(kind: type[nn.Module]) -> str:
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):  # typed in at a prompt, or in a notebook
        codes = [f.__code__ for f in vars(kind).values() if inspect.isfunction(f)]
        constants = [[c for c in code.co_consts if not inspect.iscode(c)] for code in codes]
        return repr([(code.co_code, code.co_names) for code in codes] + constants)
