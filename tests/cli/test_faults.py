import os
import random
import resource
import signal
import time

import pytest

from tests.faults import STEPS, Cohort, children, wait_for
from tests.support import rows


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return Cohort(tmp_path_factory.mktemp("cohort"))


@pytest.mark.parametrize("step", STEPS)
def test_sigkill_at_a_random_moment(cohort, tmp_path, step):
    cohort.kill_at_random(step, tmp_path / "out", random.Random(step))
    cohort.assert_rerun_is_clean(step, tmp_path / "out")


@pytest.mark.parametrize("step", ["tile", "embed"])
def test_sigterm_leaves_no_child(cohort, tmp_path, step):
    process = cohort.start(step, tmp_path / "out")
    wait_for(lambda: children(process) and (tmp_path / "out").exists(), process)
    process.terminate()
    assert process.wait() == 3
    assert children(process) == []
    cohort.assert_rerun_is_clean(step, tmp_path / "out")


@pytest.mark.parametrize(
    ("step", "room"), [("tile", 300_000), ("embed", 15_000), ("cluster", 3000)]
)
def test_a_full_disk_breaks_off_and_blames_no_slide(cohort, tmp_path, step, room):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    assert cohort.start(step, tmp_path / "out", preexec_fn=limit_file_size).wait() == 3
    assert not list(tmp_path.glob("out/records/*.json"))
    cohort.assert_rerun_is_clean(step, tmp_path / "out")


def test_a_worker_killed_for_memory_fails_one_slide(cohort, tmp_path):
    process = cohort.start("tile", tmp_path / "out", "--workers", 1)
    wait_for(lambda: any(tmp_path.glob("out/slides/*")), process)
    os.kill(worker := children(process)[0], signal.SIGSTOP)
    time.sleep(1)  # by now it has been handed a call, whatever it was doing
    os.kill(worker, signal.SIGKILL)
    assert process.wait() == 1
    (failed,) = [row for row in rows(tmp_path / "out").values() if row["status"] == "failed"]
    assert "memory" in failed["message"]
    cohort.assert_rerun_is_clean("tile", tmp_path / "out")


@pytest.mark.parametrize("step", ["tile", "cluster"])
def test_shards_started_twice_at_once(cohort, tmp_path, step):
    shards = ["0/2", "0/2", "1/2", "1/2"]
    processes = [cohort.start(step, tmp_path / "out", "--shard", shard) for shard in shards]
    assert [process.wait() for process in processes] == [0] * 4
    assert rows(tmp_path / "out") == rows(cohort.clean(step))
    cohort.assert_rerun_is_clean(step, tmp_path / "out")
