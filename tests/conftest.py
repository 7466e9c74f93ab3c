import contextlib
import os
import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from formats.paths import as_path
from tests import object_store
from tests.synthetic import Synthetic

NO_SERVER = "SeaweedFS (`weed`) is not installed, which .ci/run does"


@pytest.fixture(scope="session", autouse=True)
def repeatable_pseudonyms():
    """A new key orders a pack's slides anew, and so changes the scores of a model of them."""
    made = Counter()

    def token_hex(size):
        made[test := os.environ["PYTEST_CURRENT_TEST"]] += 1
        return random.Random(f"{test} {made[test]}").randbytes(size).hex()

    with patch("toolkit.packs.pseudonyms.secrets", SimpleNamespace(token_hex=token_hex)):
        yield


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


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not object_store.find_weed():
        pytest.skip(NO_SERVER)
    with object_store.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(scope="session", autouse=True)
def s3_server_started_early(request):
    """It stores nothing in its first 15 s, which other tests may as well fill."""
    wanted = any("s3_server" in item.fixturenames for item in request.session.items)
    if wanted and object_store.find_weed():
        request.getfixturevalue("s3_server")


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty folder in a bucket. The AWS_* variables lead to it, in subprocesses too."""
    for name, value in object_store.environment(s3_server).items():
        monkeypatch.setenv(name, value)
    return as_path(f"s3://{object_store.BUCKET}/{os.urandom(4).hex()}")


@pytest.fixture
def proxy(bucket, s3_server, monkeypatch):
    """From here on, requests to `bucket` go through this."""
    with contextlib.closing(object_store.Proxy(s3_server)) as between:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{between.port}")
        yield between


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]  # no test may reach its user's own storage


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_SERVER in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"{count} tests of object storage were skipped: {NO_SERVER}.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
