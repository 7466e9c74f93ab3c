"""What the 8-bit kernels share: rounding to bytes, and how many bits this CPU can take."""

import functools
from typing import Any

import torch
from torch import Tensor

_ROUNDS = 3.0 * 2**22  # in a float this large, the last bits hold the nearest integer


def integer_product(
    x: Tensor, zero: int, weight: Tensor, steps: Tensor, dtype: torch.dtype = torch.float32
) -> Any:
    """`(x - zero) @ (steps * weight).T`, for uint8 rows and a packed int8 matrix."""
    zeros = torch.zeros(len(steps), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, zero, weight, steps, zeros, None, 1.0, 0, dtype, "none", [], ""
    )


@functools.cache
def products_saturate() -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, so one factor must keep to 7 bits.

    The kernel itself is asked, as variables can limit its instructions.
    """
    weight = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), 127, dtype=torch.int8), None)
    found = integer_product(torch.full((64, 64), 255, dtype=torch.uint8), 0, weight, torch.ones(64))
    return not (found == 64 * 255 * 127).all()


def row_steps(rows: Tensor, largest: int) -> Tensor:
    """For each row, the step at which its largest magnitude becomes `largest`."""
    if rows.dtype == torch.bfloat16:  # magnitudes sort as their bits do, which need no conversion
        reach = (rows.view(torch.int16) & 0x7FFF).amax(1, keepdim=True).view(rows.dtype)
    else:
        reach = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return reach.clamp_(min=1e-20).div_(largest)


def to_bytes(rows: Tensor, steps: Tensor, zero: int, dtype: torch.dtype) -> Tensor:
    """`rows / steps + zero`, rounded, which must fit. `rows` is fp32, and is overwritten."""
    torch.addcmul(torch.full(rows.shape[1:], _ROUNDS + zero), rows, steps.reciprocal(), out=rows)
    return rows.view(torch.int32).to(dtype)
