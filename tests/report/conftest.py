import shutil

import pytest

from tests.browser import chromium


@pytest.fixture(scope="package")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with chromium() as started:
        yield started
