"""What CUDA's errors mean. Most are plain RuntimeErrors, so their text has to tell."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from formats.errors import Refused
from toolkit.batch.device_fault import DeviceFault
from toolkit.batch.devices import first_line

# cuDNN passes over each kernel whose workspace does not fit, and then reports that it found none.
_TOO_LARGE = re.compile(
    "out of memory|unable to find an engine|ALLOC(ATION)?_FAILED|CUDNN_STATUS_NOT_SUPPORTED"
)
_FROM_CUDA = re.compile("CUDA|cuDNN|CUDNN|CUBLAS")


def needs_less_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_TOO_LARGE.search(str(error)))


def device_fault(name: object, error: RuntimeError) -> DeviceFault:
    return DeviceFault(
        f"{name} failed ({first_line(error):.200}). No slide is at fault. Check the GPU with "
        "`nvidia-smi` and `toolkit doctor`, or use another --device"
    )


@contextmanager
def explain_start_up_errors() -> Iterator[None]:
    """Around all that an encoder does on a GPU before its first slide. Other errors pass."""
    try:
        yield
    except RuntimeError as error:
        if needs_less_memory(error):
            raise Refused(
                f"The encoder does not fit in the GPU's memory ({first_line(error):.200}). "
                "End the other work on it, which `nvidia-smi` lists, or use --device cpu."
            ) from error
        if isinstance(error, torch.AcceleratorError) or _FROM_CUDA.search(str(error)):
            raise device_fault("The GPU", error) from error
        raise
