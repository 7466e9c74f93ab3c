import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from formats.dataset import Dataset
from formats.errors import Refused
from tests.support import feature_dataset, random_features
from toolkit.interop import writers
from toolkit.interop.export_folder import BOOKKEEPING
from toolkit.interop.exporting import export

SLIDES = {name: random_features(seed) for seed, name in enumerate("abc")}

# The command, stopped by a signal when its second slide is written but has no name yet.
SIGNALLED = """
import os, pathlib, signal
from toolkit.cli.app import main
replace = pathlib.Path.replace
def stopping(self, target):
    if target.name == "b.h5":
        os.kill(os.getpid(), signal.{})
    return replace(self, target)
pathlib.Path.replace = stopping
main()
"""
# The command, on a disk that has no room for the largest slide.
OUT_OF_ROOM = """
import resource
from toolkit.cli.app import main
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
main()
"""


def dataset(folder, slides=SLIDES):
    return feature_dataset(folder, slides, slide_mpp=0.25)


def visible(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and BOOKKEEPING not in path.parts
    }


def times(folder):
    return {name: (folder / name).stat().st_mtime_ns for name in visible(folder)}


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (SIGNALLED.format("SIGTERM"), 3),
        (SIGNALLED.format("SIGKILL"), -signal.SIGKILL),
        (OUT_OF_ROOM, 3),
    ],
    ids=["SIGTERM", "SIGKILL", "full disk"],
)
def test_a_stopped_export_resumes(tmp_path, script, status):
    source, out = dataset(tmp_path, SLIDES | {"b": random_features(1, 3000)}), tmp_path / "out"
    call = [sys.executable, "-B", "-c", script, "export", source, "--to", "stamp", "--out", out]
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]  # so that a comes before b
    stopped = subprocess.run([*one_core, *call], capture_output=True, text=True)
    assert stopped.returncode == status, stopped.stderr
    assert "Traceback" not in stopped.stderr
    before = times(out)
    assert "synthetic/a.h5" in before
    assert status == 3 or "synthetic/b.h5" not in before  # only a kill cuts a slide short

    assert export(source, out, to="stamp") == []
    export(source, tmp_path / "clean", to="stamp")
    assert visible(out) == visible(tmp_path / "clean")
    assert before.items() <= times(out).items()
    assert not list(out.rglob("*.tmp"))


def test_a_full_disk_under_torch_is_an_os_error(tmp_path):
    source = dataset(tmp_path, {"a": random_features(1, 3000)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export(source, tmp_path / "out", to="clam")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert export(source, tmp_path / "out", to="clam") == []
    assert torch.load(tmp_path / "out/pt_files/a.pt").shape == (3000, 16)


def test_a_slide_whose_journal_line_was_cut_is_taken_up(tmp_path):
    export(source := dataset(tmp_path), out := tmp_path / "out", to="clam")
    before, journal = times(out), out / BOOKKEEPING / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])
    assert export(source, out, to="clam") == []
    assert export(source, out, to="clam") == []
    assert times(out) == before


def test_a_rerun_mirrors_the_dataset_and_leaves_the_rest(tmp_path):
    export(source := dataset(tmp_path), out := tmp_path / "out", to="clam")
    (out / "labels.csv").write_text("mine")
    before = times(out)
    changed = random_features(9, 70)
    dataset(tmp_path, {"b": changed, "c": np.empty((0, 16)), "d": SLIDES["c"]})
    (out / "pt_files/a.pt").unlink()
    assert export(source, out, to="clam") == []
    assert set(visible(out)) == {
        "labels.csv",
        *(f"{kind}_files/{name}.{kind}" for kind in ("h5", "pt") for name in "abd"),
    }
    assert times(out)["h5_files/a.h5"] == before["h5_files/a.h5"]
    with h5py.File(out / "h5_files/b.h5") as file:
        assert np.array_equal(file["features"], changed)


def test_a_users_files_are_never_written_over_or_deleted(tmp_path):
    export(source := dataset(tmp_path), out := tmp_path / "out", to="stamp")
    for name in "abcd":
        (out / "synthetic" / f"{name}.h5").write_text("mine")
    dataset(tmp_path, {"b": random_features(9, 70), "c": np.empty((0, 16)), "d": SLIDES["c"]})
    assert export(source, out, to="stamp") == list("abcd")
    assert list(visible(out).values()) == [b"mine"] * 4
    shutil.rmtree(out / "synthetic")
    assert export(source, out, to="stamp") == []


def test_a_folder_with_other_files_is_refused_untouched(tmp_path):
    source = dataset(tmp_path)
    with pytest.raises(Refused, match="not empty"):
        export(source, tmp_path / "h5_files", to="clam")
    assert not (tmp_path / "h5_files" / BOOKKEEPING).exists()


def test_layouts_and_datasets_are_never_mixed(tmp_path):
    export(source := dataset(tmp_path), out := tmp_path / "out", to="stamp")
    before = visible(out)
    with pytest.raises(Refused, match="an export to stamp"):
        export(source, out, to="trident")
    # With the same recipe and the same ids, as two cohorts embedded alike may have.
    other = dataset(tmp_path / "other", {name: -features for name, features in SLIDES.items()})
    with pytest.raises(Refused, match="another dataset"):
        export(other, out, to="stamp")
    shutil.copy(source / "dataset.json", other)
    assert Dataset(other).recipe == Dataset(source).recipe
    with pytest.raises(Refused, match="another dataset"):
        export(other, out, to="stamp")
    assert visible(out) == before


def test_an_export_resumes_after_both_folders_were_copied(tmp_path):
    export(source := dataset(tmp_path), tmp_path / "out", to="clam")
    out = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    for name in visible(out):
        os.utime(out / name, (1, 1))
    (out / "pt_files/c.pt").unlink()
    assert export(source.rename(tmp_path / "moved"), out, to="clam") == []
    assert visible(out) == visible(tmp_path / "out")


def test_an_export_that_wrote_nothing_leaves_its_folder_free(tmp_path):
    unscaled = feature_dataset(tmp_path / "unscaled", SLIDES)
    assert export(unscaled, tmp_path / "out", to="stamp") == list("abc")
    assert export(dataset(tmp_path), tmp_path / "out", to="stamp") == []


def test_a_second_export_at_once_is_refused(tmp_path, monkeypatch):
    source, out, write = dataset(tmp_path), tmp_path / "out", writers.WRITERS["stamp"]

    def raced(*arguments):
        with pytest.raises(Refused, match="Another export is writing"):
            export(source, out, to="trident")
        return write(*arguments)

    monkeypatch.setitem(writers.WRITERS, "stamp", raced)
    assert export(source, out, to="stamp") == []
    assert {Path(name).parent.name for name in visible(out)} == {"synthetic"}
