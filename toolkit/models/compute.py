"""Where a slide model computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit.batch.cpus import cpu_count
from toolkit.batch.memory import keep_freed_memory


def choose_device(asked: str) -> torch.device:
    """The CPU, or the first of the GPUs that `asked` stands for."""
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    from toolkit.embedding.frozen import choose_devices  # imports timm, which takes seconds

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
