import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from formats.recipe import Tiling
from tests.movl.pictures import class_folders
from tests.support import slide
from toolkit.batch.devices import torch_threads
from toolkit.models.movl.settings import MovlSettings
from toolkit.tiling.step import tile


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On a busy machine, threads that share such small operations only wait for each other."""
    monkeypatch.setattr("toolkit.models.movl.backbone.cpu_count", lambda: 1)
    with torch_threads(1):
        yield


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A small ResNet for 32-pixel images with random weights, in a folder."""
    torch.manual_seed(0)
    arguments = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32), "zero_init_last": False}
    overlay = {"input_size": (3, 32, 32)}
    model = timm.create_model("resnet18.tv_in1k", pretrained_cfg_overlay=overlay, **arguments)
    with torch.no_grad():
        for _ in range(20):
            model(torch.randn(16, 3, 1, 1) + torch.randn(16, 3, 32, 32))
    folder = tmp_path_factory.mktemp("backbone")
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return str(folder)


@pytest.fixture(scope="session")
def settings(backbone):
    small = {"backbone": backbone, "epochs": 4, "prompt_size": 4, "batch_size": 8}
    return lambda **changes: MovlSettings(**small | changes)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("colours"), {"train": 12, "val": 4, "test": 4})


@pytest.fixture(scope="session")
def tiled(tmp_path_factory):
    """Four synthetic slides, and their tile dataset."""
    folder = tmp_path_factory.mktemp("tiled")
    (folder / "slides").mkdir()
    for number in range(4):
        slide(folder / "slides" / f"s{number}.tif", side=1120, seed=number)
    tile([folder / "slides"], folder / "tiles", tiling=Tiling(size=160), workers=1)
    return folder
