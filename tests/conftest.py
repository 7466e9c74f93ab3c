import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of real slides, cohorts and tables."""
    if not (folder := os.environ.get("TOOLKIT_TEST_DATA")):
        pytest.skip("TOOLKIT_TEST_DATA is not set")
    return Path(folder)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
