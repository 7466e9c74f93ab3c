"""An encoder: a pretrained network, and what it expects of its input."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.embedding.cache import file_identity, remembered
from toolkit.embedding.checkpoints import unmap_pages


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """`module` is plain, differentiable fp32: normalised N × 3 × H × W images to N × D features.

    `head` maps features to the classes of pretraining, and `text` maps phrases to features.
    An adapted encoder has a `prompt`, from pixels of any size to prompted pixels at `size`, and
    `saw` tells from a slide's id and its folder in a dataset whether it was trained on that slide.
    `files` are those that it was loaded from, and `model_args` what their configuration sets.
    One that takes tiles without resizing them has `at_size`, which builds it for another size.
    """

    name: str
    architecture: str
    module: nn.Module
    pooling: str
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    head: nn.Module | None = None
    text: Callable[[Sequence[str]], Tensor] | None = None
    prompt: nn.Module | None = None
    saw: Callable[[str, Path], bool] | None = None
    files: tuple[Path, ...] = ()
    model_args: str | None = None
    at_size: "Callable[[int], Encoder] | None" = None

    @cached_property
    def weights(self) -> str:
        """A hash of the tensors that determine the features, whichever file they came from."""
        digest = hashlib.sha256()
        head = {t.data_ptr() for t in self.head.parameters()} if self.head is not None else set()
        prompt = self.prompt.state_dict(prefix="prompt.") if self.prompt else {}
        for _, tensor in sorted((self.module.state_dict() | prompt).items()):
            if tensor.is_floating_point() and tensor.data_ptr() not in head:
                digest.update(tensor.float().contiguous().numpy().data)
                unmap_pages(tensor)
        return digest.hexdigest()

    def with_remembered_hash(self) -> Self:
        """For an encoder fresh from its files. A changed copy of it finds its own hash."""
        if self.files and (identity := file_identity(self.files)):
            key = identity, self.name, self.architecture, self.pooling, self.size
            vars(self)["weights"] = remembered(key, lambda: self.weights)
        return self

    def for_tiles(self, size: int) -> "Encoder":
        if not self.at_size or self.size == (size, size):
            return self
        return self.at_size(size).with_remembered_hash()

    @property
    def preprocessing(self) -> str:
        mean, std = (" ".join(f"{v:.6g}" for v in values) for values in (self.mean, self.std))
        return f"{self.size[0]}x{self.size[1]} {self.interpolation}, mean {mean}, std {std}"


def describe_arguments(arguments: Mapping[str, object]) -> str:
    """In one spelling, and without those that only training or the classifier sees."""
    kept = (
        f"{name}={json.dumps(value, sort_keys=True)}"
        for name, value in sorted(arguments.items())
        if name != "num_classes" and not {"drop", "dropout"} & set(name.split("_"))
    )
    return ", ".join(kept) or "none"


class Normalise(nn.Module):
    """From N × 3 × H × W pixels of 0 to 255 to an encoder's input. Tiles are never cropped."""

    scale: Tensor
    shift: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        mean, std = (torch.tensor(v).view(1, 3, 1, 1) for v in (encoder.mean, encoder.std))
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)
        self.size, self.prompt = encoder.size, copy.deepcopy(encoder.prompt)
        self.mode = "bilinear" if encoder.interpolation == "bilinear" else "bicubic"

    def resize(self, pixels: Tensor) -> Tensor:
        if self.prompt:
            return self.prompt.forward(pixels)  # type: ignore[no-any-return]
        if pixels.shape[2:] == self.size:
            return pixels
        resized = functional.interpolate(pixels.float(), self.size, mode=self.mode, antialias=True)
        return resized.clamp_(0, 255)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.resize(pixels).to(torch.float32, copy=True).mul_(self.scale).add_(self.shift)
