"""A transformer whose linear layers run in 8-bit integers.

Each token is scaled by its own largest value, so nothing is ever clipped. A few large channels
would leave the others no levels. So a layer's mean input on the slide goes through the exact
weights, and the rest is rotated by a Hadamard matrix, which evens the channels out. The weights
are rotated alike, and the product stays the same.
"""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.embedding.encoder import Normalise
from toolkit.embedding.kernels.fallback import has_bf16_instructions
from toolkit.embedding.kernels.integers import (
    integer_product,
    products_saturate,
    row_steps,
    to_bytes,
)
from toolkit.embedding.kernels.linear import (
    ROWS,
    BorrowedArithmetic,
    OneDnnArithmetic,
    onednn_linear,
)
from toolkit.embedding.vit import Layer, Weights, fast_vit

GROUP = 64  # channels that are rotated together
_CPU = torch.device("cpu")

#: For each layer, by the address of its weights: its mean input, and the output for that input.
Centres = dict[int, tuple[Tensor, Tensor]]


class Int8ViT:
    """Its weights are rounded once. Only the centres are each slide's own."""

    batch, clips = 4, False

    def __init__(self, module: nn.Module, normalise: Normalise) -> None:
        self._thread = threading.local()
        self._observing = _Observing(self._thread)
        self._exact = nn.Sequential(normalise, fast_vit(module, self._observing))
        self._rounded = nn.Sequential(normalise, fast_vit(module, _Int8(self._thread)))

    def observe(self, pixels: Tensor) -> tuple[Tensor, Centres]:
        """Features in fp32, and what `calibrate` needs."""
        # Made layer by layer, these would pin a gigabyte of freed buffers in the heap.
        widths = self._observing.widths.items()
        self._thread.centres = {key: (torch.empty(i), torch.empty(o)) for key, (i, o) in widths}
        return self._exact(pixels), self._thread.centres

    def calibrate(self, observed: Sequence[Centres]) -> Callable[[Tensor], Tensor]:
        centres = {
            key: [
                torch.stack(side).mean(0) for side in zip(*(o[key] for o in observed), strict=True)
            ]
            for key in observed[0]
        }

        def run(pixels: Tensor) -> Tensor:
            self._thread.centres = centres
            features: Tensor = self._rounded(pixels)
            return features

        return run


class _Observing(BorrowedArithmetic):
    def __init__(self, thread: threading.local) -> None:
        super().__init__(_CPU, torch.float32)
        self._thread, self.exact = thread, BorrowedArithmetic(_CPU, torch.float32)
        self.widths: dict[int, tuple[int, int]] = {}

    def linear(self, weights: Weights) -> Layer:
        key = weights.parts[0].data_ptr()
        self.widths[key] = weights.parts[0].shape[1], len(weights.bias)

        def run(x: Tensor) -> Tensor:
            weight, (mean, output) = weights.joined(_CPU, torch.float32), self._thread.centres[key]
            torch.addmv(weights.bias, weight, torch.mean(x, (0, 1), out=mean), out=output)
            return onednn_linear(x, weight, weights.bias, weights.gelu)

        return run


class _Int8(OneDnnArithmetic):
    """Attention and the rotation are in bf16 where the CPU has it."""

    def __init__(self, thread: threading.local) -> None:
        super().__init__(_CPU, torch.bfloat16 if has_bf16_instructions() else torch.float32)
        self.exact, self.exact_share = OneDnnArithmetic(_CPU, torch.float32), 1 / 3
        self._thread, self._rotation = thread, _hadamard()

    def linear(self, weights: Weights) -> Layer:
        weight = _rotate(weights.joined(_CPU, torch.float32), self._rotation)
        weight_steps = row_steps(weight, 127)
        rounded = to_bytes(weight, weight_steps, 0, torch.int8)
        packed = torch.ops.onednn.qlinear_prepack(rounded, [ROWS, rounded.shape[1]])
        key, gelu = weights.parts[0].data_ptr(), weights.gelu
        rotation, weight_steps = self._rotation.to(self.dtype), weight_steps.flatten()
        zero = 64 if products_saturate() else 128
        # A layer that widens feeds attention or a rotation. The others feed the residual stream.
        dtype = self.dtype if len(weight) > weight.shape[1] else torch.float32

        def run(x: Tensor) -> Tensor:
            mean, output = self._thread.centres[key]
            rows = _rotate(x.sub_(mean.to(x.dtype)), rotation)
            steps = row_steps(rows, zero - 1)
            levels = to_bytes(rows.float(), steps.float(), zero, torch.uint8)
            y = integer_product(levels, zero, packed, weight_steps, dtype)
            torch.addcmul(output.to(dtype), y, steps.to(dtype), out=y)
            if gelu:
                torch.ops.aten.gelu_(y, approximate=gelu)
            result: Tensor = y.view(*x.shape[:-1], -1)
            return result

        return run

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return super().attend(*(x.to(self.dtype) for x in (queries, keys, values)))


def _hadamard() -> Tensor:
    """With random signs, so that a constant input is spread out too. bf16 holds it exactly."""
    matrix, step = torch.ones(1, 1), torch.tensor([[1.0, 1], [1, -1]])
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, step)
    signs = torch.randint(2, (GROUP,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    scaled: Tensor = matrix * signs / GROUP**0.5
    return scaled


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """As rows, padded to whole groups."""
    if padding := -x.shape[-1] % GROUP:
        x = functional.pad(x, (0, padding))
    return onednn_linear(x.reshape(-1, GROUP), rotation, None, None).view(-1, x.shape[-1])
