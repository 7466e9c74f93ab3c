"""Kills every step at random moments, and checks that a rerun ends as a clean run does.

The tests use a few kills. For the long run: `python -m tests.faults 100`.
"""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from formats.verify import verify
from tests.support import (
    TOOLKIT,
    checksums,
    feature_dataset,
    manifest,
    random_features,
    slide,
    tensors_of,
    toolkit,
)

STEPS = ("tile", "embed", "cluster", "import", "merge", "train")


class Cohort:
    """Synthetic input for each step, and the step's clean output."""

    def __init__(self, folder):
        self.folder, self.seconds = folder, {}
        for seed in range(6):
            slide(folder / "slides" / f"{seed}.tif", side=1568, seed=seed)
        slides = {f"s{i}": random_features(i, 300) + i % 2 for i in range(40)}
        features = feature_dataset(folder, slides)
        lines = [f"s{i},{i},{'ab'[i % 2]}" for i in range(40)]
        (labels := folder / "labels.csv").write_text("\n".join(["slide_id,case_id,label", *lines]))
        self.calls = {
            "tile": ["tile", folder / "slides"],
            "embed": ["embed", folder / "slides", "--encoder", "resnet18", "--max-tiles", 8],
            "cluster": ["cluster", features],
            "import": ["import", folder / "h5_files", "--encoder", "synthetic"],
            "merge": ["merge", folder / "clean-cluster"],
            "train": ["train", "protomixer", folder / "clean-cluster", "--labels", labels],
        }

    def clean(self, step):
        """The clean output. `seconds` notes how long the step writes, to aim kills at that."""
        out = self.folder / f"clean-{step}"
        if step in ("merge", "train"):
            self.clean("cluster")
        if not out.exists():
            process = self.start(step, out)
            wait_for(out.exists, process)
            start = time.monotonic()
            assert process.wait() == 0
            self.seconds[step] = time.monotonic() - start
        return out

    def start(self, step, out, *options, **popen):
        command = [*TOOLKIT, *map(str, [*self.calls[step], "--out", out, *options])]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True, **popen)

    def kill_at_random(self, step, out, rng):
        """Whether the step was still running when it was killed."""
        self.clean(step)
        process = self.start(step, out)
        wait_for(out.exists, process)
        time.sleep(rng.uniform(0, 0.9) * self.seconds[step])
        process.kill()
        return process.wait() == -signal.SIGKILL

    def assert_rerun_is_clean(self, step, out):
        clean, done = self.clean(step), toolkit(*self.calls[step], "--out", out)
        assert done.returncode == 0, done.stderr
        if step == "train":
            for name in ("predictions.csv", "model.safetensors"):
                assert (out / name).read_bytes() == (clean / name).read_bytes()
            return
        assert verify(out) == []
        assert manifest(out).equals(manifest(clean))
        assert not list(out.glob("slides/*/.*"))
        if step != "embed":
            assert checksums(out) == checksums(clean)
            return
        for ours, theirs in zip(tensors_of(out).values(), tensors_of(clean).values(), strict=True):
            assert np.array_equal(ours["coords"], theirs["coords"])
            assert np.allclose(ours["features"], theirs["features"], rtol=1e-2, atol=1e-2)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None or condition(), "the step ended too early"
        time.sleep(0.002)


def children(process):
    """The live processes in a step's session, other than the step itself."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid := int(entry.name)) == process.pid != pid:
                found.append(pid)
    return found


def main(kills):
    with tempfile.TemporaryDirectory() as name:
        cohort, rng, hits = Cohort(Path(name)), random.Random(0), dict.fromkeys(STEPS, 0)
        while sum(hits.values()) < kills:
            step, out = min(hits, key=hits.get), Path(name, "out")
            hits[step] += cohort.kill_at_random(step, out, rng)
            cohort.assert_rerun_is_clean(step, out)
            shutil.rmtree(out)
        print(f"Every rerun ended clean. Kills by step: {hits}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
