"""A mock of CUDA on the CPU. It shows control flow, and nothing about streams, kernels or speed."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.amp import autocast
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.io import decode_jpeg

from toolkit.embedding.gpu import nvjpeg, workers


class _StayOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            is_gpu = isinstance(value, torch.device) and value.type == "cuda"
            return torch.device("cpu") if is_gpu else value

        options = {name: moved(v) for name, v in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(moved, args), **options)


class Graph(TorchDispatchMode):
    """As a real graph does, it replays operators on the same memory, and runs no Python again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def mock_cuda(monkeypatch, count=1):
    """`count` GPUs, for the calling thread and for workers. Gives what can be set or observed."""
    state = SimpleNamespace(sync_mode=0, recorded=0, nvjpeg_calls=0)

    def record(graph, **_):
        state.recorded += 1
        return graph

    def decode(encoded, mode, device):
        state.nvjpeg_calls += 1
        return decode_jpeg(encoded, mode)

    mocks = {
        "device_count": lambda: count,
        "get_device_name": lambda device=None: "Mock GPU",
        "get_device_capability": lambda device=None: (9, 0),
        "device": lambda device: nullcontext(),
        "stream": lambda stream: nullcontext(),
        "Stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "synchronize": lambda device=None: None,
        "empty_cache": lambda: None,
        "CUDAGraph": Graph,
        "graph": record,
        "get_sync_debug_mode": lambda: state.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "sync_mode", mode),
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch, "autocast", lambda _, *a, **k: autocast("cpu", *a, **k))
    monkeypatch.setattr(nvjpeg, "decode_jpeg", decode)
    monkeypatch.setattr(nvjpeg, "_owner", {})
    monkeypatch.setattr(workers, "BATCH", 4)
    with _StayOnCpu():
        yield state
