import logging
import os

import pytest

from toolkit.models.mil import parallel


@pytest.fixture
def two_workers(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(parallel, "LEAST_WORK_IN_ALL", 0)
    monkeypatch.setattr(parallel, "cpu_count", lambda: 2)
    monkeypatch.setattr(parallel, "cache_budget", lambda: 4 << 30)


@pytest.fixture(scope="module")
def on_one_core(cohort, tmp_path_factory):
    cohort.train(run := tmp_path_factory.mktemp("one-core") / "run")
    return results(run)


def results(run):
    files = [run / "metrics.json", run / "predictions.csv", *run.rglob("*.safetensors")]
    return {file.relative_to(run): file.read_bytes() for file in files}


def test_the_number_of_cores_changes_no_byte(on_one_core, cohort, tmp_path, two_workers, caplog):
    cohort.train(tmp_path / "run")
    assert "2 at a time" in caplog.text and "ended early" not in caplog.text
    assert results(tmp_path / "run") == on_one_core


def die(fitting):
    os._exit(1)


def test_training_goes_on_when_a_worker_dies(
    on_one_core, cohort, tmp_path, two_workers, monkeypatch, caplog
):
    monkeypatch.setattr(parallel, "_fit_in_worker", die)
    cohort.train(tmp_path / "run")
    assert "ended early" in caplog.text
    assert results(tmp_path / "run") == on_one_core
