"""Devices and threads for torch."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from formats.errors import Refused
from toolkit.batch.cpus import cpu_count
from toolkit.batch.memory import keep_freed_memory

log = logging.getLogger(__name__)

GPU_REMEDY = "A container sees GPUs only when started with --gpus all (Docker) or --nv (Apptainer)."


@functools.cache
def _warn_of_missing_gpu() -> None:
    log.warning(f"This is the GPU image, but it finds no GPU and runs on the CPU. {GPU_REMEDY}")


def choose_devices(asked: str) -> list[torch.device]:
    """`auto` and `cuda` mean every visible GPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if asked == "auto" and not gpus and os.environ.get("TOOLKIT_IMAGE") == "gpu":
        _warn_of_missing_gpu()
    if asked == "cpu" or (asked == "auto" and not gpus):
        return [torch.device("cpu")]
    if chosen := [gpu for gpu in gpus if asked in ("auto", "cuda", str(gpu))]:
        return chosen
    raise Refused(
        f"There is no device {asked}; {len(gpus)} GPUs are visible. Choose auto, cpu, cuda or "
        f"cuda:N. {GPU_REMEDY}"
    )


def choose_device(asked: str) -> torch.device:
    """The CPU, or the first of the GPUs that `asked` stands for."""
    if asked == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    return choose_devices(asked)[0]


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Compute on `count` threads, or on every core that is ours."""
    keep_freed_memory()
    before = torch.get_num_threads()
    torch.set_num_threads(count or cpu_count())
    try:
        yield
    finally:
        torch.set_num_threads(before)
