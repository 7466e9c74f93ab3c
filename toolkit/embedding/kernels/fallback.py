"""When the kernels apply, and falling back to plain torch when they do not work."""

import logging
import os
import platform
from collections.abc import Callable
from typing import TypeVar

import torch

log = logging.getLogger(__name__)
T = TypeVar("T")

_warned = False


def has_bf16_instructions() -> bool:
    """Without them bf16 is emulated, and slower than fp32."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":  # honours ATEN_CPU_CAPABILITY
        return False
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_tile"))


def instruction_sets() -> object:
    """All that decides which of the CPU's kernels run, and so how they round."""
    has = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    limits = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")]
    return torch.backends.cpu.get_cpu_capability(), has, limits


def has_fused_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        return torch.version.hip is None and dtype != torch.bfloat16
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16_instructions())


def try_kernels(first_call: Callable[[], T]) -> T | None:
    """The call's result, or None if an operator is missing or raises. A process warns once.

    Private operators can change with any torch release. The caller's own warm-up serves as the
    check, as a separate one would slow start-up and pack the weights for another batch size.
    """
    global _warned
    try:
        return first_call()
    except torch.OutOfMemoryError:
        raise  # the caller retries with a smaller batch
    except (AttributeError, RuntimeError, TypeError) as error:
        if not _warned:
            cause = " ".join(str(error).split())
            log.warning(
                f"The fused kernels do not work in torch {torch.__version__} ({cause:.200}). "
                "Continuing in plain torch, which is slower."
            )
        _warned = True
        return None
