"""Devices, threads and global flags for torch."""

import functools
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from formats.errors import Refused
from toolkit.batch.cpus import cpu_count
from toolkit.batch.memory import keep_freed_memory

log = logging.getLogger(__name__)

GPU_REMEDY = "A container sees GPUs only when started with --gpus all (Docker) or --nv (Apptainer)."
_BUILD_NEEDS = {
    "12": "driver 525 and compute capability 5.0 to 9.0. For newer cards, use the default build",
    "13": "driver 580 and compute capability 7.5. For older ones, use the CUDA 12 build",
}


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def first_line(error: BaseException) -> str:
    """CUDA's errors go on for lines about how to debug them."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


def gpus_named(asked: str) -> list[torch.device]:
    """Those that `asked` stands for, of the cards that the driver lists. Some may not start."""
    with warnings.catch_warnings(action="ignore"):
        count = 0 if asked == "cpu" else torch.cuda.device_count()
    gpus = [torch.device("cuda", index) for index in range(count)]
    named = [gpu for gpu in gpus if asked in ("auto", "cuda", str(gpu))]
    if not named and asked not in ("auto", "cpu"):
        raise Refused(
            f"There is no device {asked}; {count} GPUs are visible. Choose auto, cpu, cuda or "
            f"cuda:N. {GPU_REMEDY}"
        )
    return named


def why_unusable(gpu: torch.device) -> str | None:
    """The cause and the remedy, if a kernel does not run on this GPU."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = f"{gpu} cannot be started ({first_line(error):.200})."
        if "out of memory" in cause or "busy" in cause:
            return f"{cause} End the other work on it, which `nvidia-smi` lists."
        needs = _BUILD_NEEDS.get(str(torch.version.cuda).partition(".")[0], "a driver that fits")
        return f"{cause} This torch needs {needs} (docs/gpu.md)."
    return None


def choose_devices(asked: str) -> list[torch.device]:
    """`auto` and `cuda` mean every GPU that works. Without one, `auto` means the CPU."""
    return list(_working_devices(asked))


def choose_device(asked: str) -> torch.device:
    """The first device that `asked` stands for. No memory is taken on the other GPUs."""
    return next(_working_devices(asked))


def _working_devices(asked: str) -> Iterator[torch.device]:
    wanted, problems = gpus_named(asked), []
    for gpu in wanted:
        if problem := why_unusable(gpu):
            problems.append(problem)
        else:
            yield gpu
    if len(problems) < len(wanted):
        for problem in problems:
            _warn_once(f"{problem} Going on without it.")
        return
    if problems and asked != "auto":
        raise Refused(f"{problems[0]} Or use --device cpu.")
    if problems:
        _warn_once(f"{problems[0]} Running on the CPU.")
    elif asked == "auto" and os.environ.get("TOOLKIT_IMAGE") == "gpu":
        _warn_once(f"This is the GPU image, but it finds no GPU and runs on the CPU. {GPU_REMEDY}")
    yield torch.device("cpu")


@contextmanager
def torch_flags(*, benchmark: bool = False) -> Iterator[None]:
    """fp32 is not rounded to TF32 or bf16, and with `benchmark` cuDNN times its kernels.

    The flags are the whole process's, and the caller's are put back.
    """
    backends: Any = torch.backends
    # Parents come first, so a flag that inherits its value is never set, and goes on inheriting.
    # The older `allow_tf32` cannot even be read once a caller has used these.
    parents = [backends, backends.cudnn]
    leaves = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    leaves += [backends.mkldnn.conv, backends.mkldnn.matmul]
    flags: list[tuple[Any, str, object]] = [(f, "fp32_precision", "ieee") for f in parents + leaves]
    with ExitStack() as stack:
        for owner, name, value in [*flags, (backends.cudnn, "benchmark", benchmark)]:
            if (before := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, before)
                setattr(owner, name, value)
        yield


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
