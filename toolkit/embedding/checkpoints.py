"""Weights that are mapped from their file: nothing is initialised, copied or read ahead of need."""

import contextlib
import ctypes
import mmap
import os
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

_PRESENT_OR_SWAPPED, _IN_A_FILE = 0b110, 0b001  # the top bits of an entry of Linux's page map


def map_checkpoint(path: Path) -> dict[str, Tensor]:
    """A checkpoint's top-level tensors. Writing to them does not change the file."""
    if path.suffix == ".safetensors":
        return load_file(path)
    found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return found if isinstance(found, dict) else {}


def assign(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give a model on the meta device these very tensors, strictly, and in fp32."""
    weights = {name: t.float() if t.is_floating_point() else t for name, t in weights.items()}
    model.load_state_dict(weights, assign=True)


def unmap_pages(tensor: Tensor) -> None:
    """Stop counting a mapped tensor as this process's memory. Its values stay as they are.

    The page cache serves the next read. A tensor with any page of its own is left alone.
    """
    if not tensor.is_cpu or not tensor.is_contiguous():
        return
    first = -(-tensor.data_ptr() // mmap.PAGESIZE)
    count = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE - first
    if count < 16:
        return
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb") as pages:
        flags = np.frombuffer(os.pread(pages.fileno(), 8 * count, 8 * first), np.uint64) >> 61
        own = (flags & _PRESENT_OR_SWAPPED > 0) & (flags & _IN_A_FILE == 0)
        if len(flags) == count and (flags & _IN_A_FILE).any() and not own.any():
            start, length = ctypes.c_void_p(first * mmap.PAGESIZE), count * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)
