import os
from pathlib import Path

import pytest

from tests.synthetic import Synthetic


@pytest.fixture(scope="session")
def data():
    """The folder of real slides, cohorts and tables."""
    if not (folder := os.environ.get("TOOLKIT_TEST_DATA")):
        pytest.skip("TOOLKIT_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def synthetic():
    return Synthetic


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return Synthetic(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return Synthetic(tmp_path_factory.mktemp("other"), seed=1, prefix="x")


@pytest.fixture(scope="session")
def run(cohort):
    """A run with the default settings."""
    cohort.train(cohort.folder / "run", settings=None)
    return cohort.folder / "run"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
