"""Two slides with one id, a moved archive, and twins whose locks do not meet."""

import os
import re
import shlex
import shutil
import threading

import pytest

from formats import files, locks
from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.recipe import Embedding, Recipe
from formats.records import Record
from formats.verify import verify
from formats.writer import DatasetWriter
from tests.support import checksums, feature_dataset, random_features, toolkit
from toolkit.batch.job import Job, Outcome, dataset_jobs, file_signature
from toolkit.batch.origins import SlideInput
from toolkit.batch.runner import run_batch
from toolkit.workflows.cluster import cluster


def archive(folder, **texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))
    return folder


def copy(path, task):
    task.writers[0].write("copy.txt", path.read_bytes())
    return Outcome(1)


def copy_of(out, name="a"):
    dataset = Dataset(out).require("tiles")
    record = dataset.records[name]
    return dataset.checked(record, record.files[0]).read_text()


def step(folder, out, work=copy):
    jobs = [
        Job(Record(slide_id=f.name), f, file_signature([f]), 1, input=SlideInput.of_files([f]))
        for f in sorted(folder.iterdir())
    ]
    output = DatasetWriter(out, "tiles", Recipe())
    return run_batch("test", jobs, work, [output], concurrency=1, inputs=[folder])


@pytest.mark.parametrize("other", ["longer text", "two"])  # the second has the same size and time
def test_another_slide_with_a_finished_id_is_refused(tmp_path, other):
    out = tmp_path / "out"
    step(archive(tmp_path / "east", a="one"), out)
    before = checksums(out)
    with pytest.raises(Refused, match="already has a slide a, from another place") as refusal:
        step(archive(tmp_path / "west", a=other, b="new"), out)
    assert (checksums(out), copy_of(out)) == (before, "one")
    os.unlink(re.search(r"first delete (.*)\.$", str(refusal.value))[1])  # noqa: PTH108
    assert len(step(tmp_path / "west", out).records) == 2
    assert checksums(out)["a"] != before["a"]


def test_an_archive_may_move_be_copied_and_get_a_new_scan(tmp_path, caplog):
    out = tmp_path / "out"
    step(archive(tmp_path / "old", a="one", b="two"), out)
    before, moved = checksums(out), (tmp_path / "old").rename(tmp_path / "moved")
    assert step(moved, out).skipped == 2
    copied = shutil.copytree(moved, tmp_path / "copied", copy_function=shutil.copy)
    assert (step(copied, out).failures, checksums(out), caplog.text) == ([], before, "")
    assert step(archive(copied, a="a new scan"), out).skipped == 1
    assert "are replaced: a." in caplog.text


def test_another_dataset_with_a_finished_id_is_refused(tmp_path):
    east, west = (feature_dataset(tmp_path / str(n), {"a": random_features(n)}) for n in (0, 1))
    shutil.copy(east / "dataset.json", west)
    cluster(east, tmp_path / "bags")
    with pytest.raises(Refused, match="already has a slide a, from another place"):
        cluster(west, tmp_path / "bags")
    assert cluster(east.rename(tmp_path / "moved"), tmp_path / "bags").skipped == 1


def test_a_dataset_that_is_behind_names_the_commands_that_mend_it(tmp_path):
    features = feature_dataset(tmp_path, {"a": random_features(0)})
    cluster(features, bags := tmp_path / "my bags", k=3, seed=5, normalize=True)
    feature_dataset(tmp_path, {"a": random_features(1, 70)})
    (command,) = re.findall("`toolkit (.*?)`", verify(bags)[0])
    assert toolkit(*shlex.split(command)).returncode == 0
    assert verify(bags) == []


def test_the_commands_begin_at_the_dataset_that_changed(tmp_path):
    tiles, features = tmp_path / "tiles", tmp_path / "features"
    step(archive(tmp_path / "in", a="one"), tiles)
    encoder = Embedding(
        encoder="uni", architecture="", weights="", preprocessing="", pooling="", dim=1
    )
    output = DatasetWriter(features, "features", Recipe(embedding=encoder))
    jobs = dataset_jobs(Dataset(tiles))
    run_batch("embed", jobs, lambda *_: Outcome(1), [output], concurrency=1, inputs=[tiles])
    step(archive(tmp_path / "in", a="a new scan"), tiles)
    (reason,) = Dataset(features).unfinished()
    assert reason.endswith(f"Run `toolkit embed {tiles} --out {features} --recipe {features}`.")


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("twin_fails", [False, True])
def test_a_twin_on_another_node_leaves_our_files(tmp_path, monkeypatch, replacing, twin_fails):
    """With `localflock`, each node gets every lock that it asks for."""
    monkeypatch.setattr(locks.fcntl, "lockf", lambda *_: None)
    folder, out = archive(tmp_path / "in", a="one"), tmp_path / "out"
    if replacing:
        step(folder, out)
        archive(folder, a="a new scan")

    def twin_work(path, task):
        if twin_fails:
            raise SlideError("This node is short of memory.")
        return copy(path, task)

    def slow_copy(path, task):
        with files.atomic(task.writers[0].folder / "copy.txt") as temporary:
            temporary.write_bytes(path.read_bytes())
            with monkeypatch.context() as node:
                node.setattr(files, "machine", lambda: "another")
                (twin := threading.Thread(target=step, args=(folder, out, twin_work))).start()
                twin.join()
            survived.append(temporary.exists())
        task.writers[0].add("copy.txt")
        return Outcome(1)

    survived = []
    assert (step(folder, out, slow_copy).failures, survived) == ([], [True])
    assert copy_of(out) == (folder / "a").read_text()


def test_leftovers_of_this_machine_and_old_ones_are_deleted(tmp_path):
    names = [f".{files.machine()}-0.tmp", ".elsewhere-old.tmp", ".elsewhere-new.tmp"]
    for name in names:
        (tmp_path / name).touch()
    os.utime(tmp_path / names[1], (0, 0))
    files.remove_leftovers(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == names[2:]
