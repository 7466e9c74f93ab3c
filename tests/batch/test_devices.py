"""GPUs here are mocks: the driver lists them, and their first kernel runs or raises."""

from functools import partial

import pytest
import torch

from formats.errors import Refused
from toolkit.batch import devices
from toolkit.batch.devices import choose_device, choose_devices, torch_flags
from toolkit.batch.visibility import gpu_environment

CPU, FIRST, SECOND = torch.device("cpu"), torch.device("cuda", 0), torch.device("cuda", 1)
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
OLD_CARD = torch.AcceleratorError("CUDA error: no kernel image is available\nFor debugging ...")


@pytest.fixture
def cards(monkeypatch):
    """Installs a card for each error or None. Returns the list of those that were started."""

    def install(*errors):
        ones, started = torch.ones, []

        def first_kernel(*shape, device=CPU, **options):
            if torch.device(device).type == "cuda":
                started.append(device)
                if errors[device.index]:
                    raise errors[device.index]
            return ones(*shape, **options)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch, "ones", first_kernel)
        devices._warn_once.cache_clear()
        return started

    return install


@pytest.mark.parametrize("error", [OLD_DRIVER, OLD_CARD])
def test_a_card_that_cannot_start_is_refused_or_passed_over(cards, caplog, error):
    cards(error)
    for asked in ("cuda", "cuda:0"):
        with pytest.raises(Refused, match=r"cuda:0 cannot be started.*driver 580.*CUDA 12"):
            choose_devices(asked)
    assert (choose_devices("auto"), choose_device("auto")) == ([CPU], CPU)
    (warning,) = caplog.messages
    assert "driver 580" in warning and "on the CPU" in warning and "debugging" not in warning


def test_the_cards_that_work_are_used(cards, caplog):
    cards(torch.OutOfMemoryError("CUDA out of memory."), None)
    assert choose_devices("auto") == choose_devices("cuda") == [SECOND]
    assert "nvidia-smi" in caplog.text
    with pytest.raises(Refused, match="no device cuda:2; 2 GPUs"):
        choose_devices("cuda:2")


def test_no_card_is_started_that_will_not_be_used(cards):
    started = cards(None, None)
    assert choose_devices("cpu") == [CPU] and not started
    assert choose_devices("cuda:1") == started == [SECOND]
    assert choose_device("auto") == FIRST and started == [SECOND, FIRST]


@pytest.mark.parametrize(
    ("device", "ours", "theirs"),
    [
        ("cpu", None, ""),
        ("cuda:1", None, "1"),
        ("cuda:1", "4,GPU-ab", "GPU-ab"),
        ("cuda:2", "4,5", ""),
        ("auto", "4,5", None),
    ],
)
def test_a_worker_sees_only_the_chosen_gpu(monkeypatch, device, ours, theirs):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if ours:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ours)
    assert gpu_environment(device).get("CUDA_VISIBLE_DEVICES") == theirs


def flags():
    b = torch.backends
    owners = [b, b.cudnn, b.cudnn.conv, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul]
    return [owner.fp32_precision for owner in owners], b.cudnn.benchmark


@pytest.mark.parametrize(
    ("owner", "value"),
    [
        (torch.backends.cudnn.conv, "ieee"),  # after which reading `allow_tf32` raises
        (torch.backends.cuda.matmul, "tf32"),
        (torch.backends.mkldnn.matmul, "bf16"),
        (torch.backends, "tf32"),
    ],
)
def test_fp32_is_exact_whatever_the_caller_set_and_flags_are_put_back(request, owner, value):
    request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
    owner.fp32_precision = value
    before = flags()
    with pytest.raises(KeyError), torch_flags(benchmark=True):
        assert flags() == (["ieee"] * 6, True)
        raise KeyError
    assert flags() == before
