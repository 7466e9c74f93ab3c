import logging
import os
import signal
import subprocess
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.recipe import Recipe
from formats.records import Record
from formats.writer import DatasetWriter
from tests.support import manifest, rows
from toolkit.batch import cpus, isolation, memory, progress
from toolkit.batch.isolation import Workers
from toolkit.batch.job import Job, Outcome
from toolkit.batch.runner import run_batch
from toolkit.batch.sharding import Shard, split


def run(out, names, work=None, **options):
    def write_name(name, task):
        task.writers[0].write("name.txt", name.encode())
        if name == "bad":
            raise SlideError("It is bad.")
        return Outcome(len(name))

    jobs = [Job(Record(slide_id=name), name, "same", len(name)) for name in names]
    output = DatasetWriter(out, "tiles", Recipe())
    return run_batch("test", jobs, work or write_name, [output], concurrency=2, **options)


def test_a_bad_slide_is_recorded_and_tried_again(tmp_path):
    summary = run(tmp_path, ["007", "bad", "../a/b.c"])
    assert [(r.slide_id, r.message) for r in summary.failures] == [("bad", "It is bad.")]
    assert manifest(tmp_path)["slide_id"].to_list() == ["../a/b.c", "007", "bad"]
    assert len(list(tmp_path.glob("slides/*/name.txt"))) == 2
    again = run(tmp_path, ["007", "bad", "../a/b.c"], lambda name, task: Outcome(9))
    assert (again.skipped, rows(tmp_path)["bad"]["status"]) == (2, "ok")


def test_a_lost_or_cut_file_is_not_done(tmp_path):
    run(tmp_path, ["a", "bb", "ccc", "dddd"])
    next(tmp_path.glob("slides/a-*/name.txt")).unlink()
    next(tmp_path.glob("slides/bb-*/name.txt")).write_text("b")
    next(tmp_path.glob("records/ccc-*")).write_text("{")
    assert run(tmp_path, ["a", "bb", "ccc", "dddd"]).skipped == 1


def test_shards_share_a_folder_and_missing_ones_are_named(tmp_path):
    names = ["x" * length for length in range(1, 12)]
    run(tmp_path / "whole", names)
    run(tmp_path / "parts", names, shard=Shard(1, 3))
    with pytest.raises(Refused, match="missing from shard 0/3, 2/3"):
        Dataset(tmp_path / "parts").require("tiles")
    skipped = sum(run(tmp_path / "parts", names, shard=Shard(i, 2)).skipped for i in range(2))
    assert skipped == 4
    assert manifest(tmp_path / "parts").equals(manifest(tmp_path / "whole"))
    assert len(Dataset(tmp_path / "parts").require("tiles").records) == 11


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text(max_size=4), st.integers(1, 10**9)), st.integers(1, 9))
def test_a_split_is_whole_even_and_blind_to_order(costs, count):
    shards = split(costs, count)
    assert sorted(slide for shard in shards for slide in shard) == sorted(costs)
    loads = [sum(costs[slide] for slide in shard) for shard in shards]
    assert max(loads) - min(loads) <= max(costs.values(), default=0)
    assert split(dict(reversed(costs.items())), count) == shards


@pytest.mark.parametrize("text", ["4/4", "1", "-1/2", "0/0", "0/999999999"])
def test_impossible_shards_are_refused(text):
    with pytest.raises(Refused):
        Shard.parse(text)


def test_a_foreign_folder_is_not_written_over(tmp_path):
    (tmp_path / "slides").mkdir()
    with pytest.raises(Refused, match="not a dataset"):
        run(tmp_path, ["a"])


def test_progress_without_a_terminal_is_plain_lines(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO):
        run(tmp_path, ["aa", "bb"])
    assert "test: 1/2 slides, 2 tiles" in caplog.text
    assert "tiles/s" in caplog.text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((signal.raise_signal, signal.SIGSEGV), "crashed"),
        ((signal.raise_signal, signal.SIGKILL), "memory"),
        ((time.sleep, 600), "hung"),
        ((int, "x"), "cannot be read"),
    ],
)
def test_a_workers_end_affects_one_call(monkeypatch, call, cause):
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 1)
    with Workers(1) as workers:
        with pytest.raises(SlideError, match=cause):
            workers.call(*call)
        assert list(workers.map(abs, [-1, -2, -3], ahead=1)) == [1, 2, 3]
        pid = workers.call(os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_worker_that_is_still_starting_ends_with_its_pool(monkeypatch):
    started, starting, popen = [], threading.Event(), subprocess.Popen

    def slow_start(*arguments, **options):
        starting.set()
        time.sleep(0.3)
        started.append(popen(*arguments, **options))
        return started[-1]

    exit_handlers = []
    monkeypatch.setattr(isolation.atexit, "register", exit_handlers.append)
    monkeypatch.setattr(subprocess, "Popen", slow_start)
    Workers(1, warm=abs)  # as if a signal had come before `with`
    starting.wait()
    exit_handlers[-1]()
    assert [process.returncode for process in started] == [-signal.SIGKILL]


def test_cpu_limits(tmp_path, monkeypatch):
    files = {
        "job/step/cpu.max": "max 100000",
        "job/cpu.max": "250000 100000",
        "cpu/cpu.cfs_quota_us": "400000",
        "cpu/cpu.cfs_period_us": "100000",
        "membership": "0::/job/step",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpus.cgroup_quotas(tmp_path, tmp_path / "membership")) == [3, 4]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert cpus.cpu_count() == 1


def test_caches_follow_the_jobs_memory(tmp_path, monkeypatch):
    for name, text in {"job/step/memory.max": "max", "job/memory.max": 3 << 30}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    assert list(memory.cgroup_limits(tmp_path, tmp_path / "membership")) == [3 << 30]
    assert memory.cache_budget() < 0.4 * (3 << 30)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10")
    assert memory.cache_budget() == 0
