"""8-bit inference on a CPU, checked and corrected on a sample of each slide's own tiles.

Rounding noise averages out of a prototype. A shift does not, and would mark a hospital's slides.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from formats.errors import Refused
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.frozen import synthetic_tiles
from toolkit.embedding.kernels.fallback import has_fused_kernels, try_kernels
from toolkit.embedding.kernels.resnet import is_fusable_resnet
from toolkit.embedding.kernels.resnet_int8 import Int8ResNet
from toolkit.embedding.kernels.vit_int8 import Int8ViT
from toolkit.embedding.vit import is_plain_vit

CHECKED_TILES = 24
MAX_TILE_ERROR, MAX_MEAN_ERROR = 0.03, 0.01  # as shares of the fp32 features' length


class Quantised(Protocol):
    """A network on N × 3 × H × W pixels.

    One that `clips` does better on the tiles that it has observed, so it is checked on others.
    """

    batch: int
    clips: bool

    def observe(self, pixels: Tensor) -> tuple[Tensor, Any]: ...

    def calibrate(self, observed: Sequence[Any]) -> Callable[[Tensor], Tensor]: ...


@dataclass(frozen=True)
class Check:
    """The `shift` to add to a slide's features, and the relative errors to expect after that."""

    shift: Tensor
    tile_error: float
    mean_error: float
    passed: bool


def check(exact: Tensor, rounded: Tensor) -> Check:
    count, errors = len(exact), exact - rounded
    shift = errors.mean(0)
    # Each tile's error when the shift is taken from the other tiles, as it is for the whole slide.
    left = (errors - shift).norm(dim=1) * count / (count - 1)
    shares = left / exact.norm(dim=1)
    tile_error, doubt = float(shares.mean()), float(shares.std() / count**0.5)
    mean_error = float(left.norm() / count / exact.mean(0).norm())
    passed = tile_error + doubt < MAX_TILE_ERROR and mean_error < MAX_MEAN_ERROR
    return Check(shift, tile_error, mean_error, passed)


class Int8:
    """From N × H × W × 3 uint8 pixels to features, in fp32 or, for one slide, in int8."""

    def __init__(self, network: Quantised, size: int) -> None:
        self._network, self.batch = network, network.batch
        self.sample_size = CHECKED_TILES * (2 if network.clips else 1)
        pixels = synthetic_tiles(size)[: self.batch if network.clips else 1]
        features, observed = self._observe(pixels)
        _applied(network.calibrate([observed]), 0)(pixels)  # packs the rest, and tries every kernel
        self.dim: int = features.shape[1]

    def exact(self, pixels: Tensor) -> Tensor:
        return self._observe(pixels)[0]

    def for_slide(
        self, sample: Tensor, threads: Executor
    ) -> tuple[Callable[[Tensor], Tensor], Check]:
        """The slide's network with its correction, and how it did on the sample."""
        batches = sample.split(self.batch)
        exact, observed = zip(*threads.map(self._observe, batches), strict=True)
        if self._network.clips:
            observed, batches, exact = observed[::2], batches[1::2], exact[1::2]
        network = threads.submit(torch.inference_mode()(self._network.calibrate), observed).result()
        found = check(torch.cat(exact), torch.cat(list(threads.map(_applied(network, 0), batches))))
        return _applied(network, found.shift), found

    @torch.inference_mode()
    def _observe(self, pixels: Tensor) -> tuple[Tensor, Any]:
        return self._network.observe(pixels.permute(0, 3, 1, 2))


def _applied(
    network: Callable[[Tensor], Tensor], shift: Tensor | int
) -> Callable[[Tensor], Tensor]:
    return torch.inference_mode()(lambda pixels: network(pixels.permute(0, 3, 1, 2)) + shift)


def start_int8(encoder: Encoder, device: torch.device, size: int) -> Int8 | None:
    """None where the kernels do not run. An encoder that has no int8 form is refused anywhere."""
    model, is_vit = getattr(encoder.module, "model", None), is_plain_vit(encoder.module)
    grouped = any(getattr(layer, "groups", 1) > 1 for layer in encoder.module.modules())
    if not is_vit and (grouped or not is_fusable_resnet(model)):
        raise Refused(
            f"{encoder.name} cannot run in int8, which is for plain ResNets and vision "
            "transformers. Use --precision auto."
        )
    if device.type != "cpu" or not has_fused_kernels(device, torch.float32):
        return None

    def start() -> Int8:
        if is_vit:
            return Int8(Int8ViT(encoder.module, Normalise(encoder)), size)
        torch.set_num_threads(1)  # convolutions are packed for the threads that will run them
        return Int8(Int8ResNet(model, Normalise(encoder)), size)

    return try_kernels(start)
