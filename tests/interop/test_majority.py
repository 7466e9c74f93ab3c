import json

import h5py
import numpy as np
import pytest
import torch

from formats.dataset import Dataset
from formats.errors import Refused
from tests.support import checksums, random_features, rows
from toolkit.batch.job import file_signature
from toolkit.interop import importing
from toolkit.interop.importing import import_features
from toolkit.interop.survey import SAMPLE_SIZE

FEATURES = random_features(0)
UNIT = FEATURES / np.linalg.norm(FEATURES, axis=1, keepdims=True)


def plain(path, features=FEATURES):
    with h5py.File(path, "w") as file:
        file["features"] = features


def trident(path, encoder="uni_v1", size=256, magnification=20):
    with h5py.File(path, "w") as file:
        file.update(features=FEATURES, coords=np.zeros((60, 2), int))
        file["features"].attrs["encoder"] = encoder
        file["coords"].attrs.update(patch_size=size, target_magnification=magnification)


def stamp(path, microns=112.0):
    with h5py.File(path, "w") as file:
        file.update(feats=FEATURES, coords=np.zeros((60, 2)))
        file.attrs.update(unit="um", tile_size_um=microns, tile_size_px=224)


def unit(path, features=UNIT):
    plain(path, features)


# How the usual files are written, how the odd one differs, and the cause that it is given.
ODD = {
    "width": (plain, {"features": FEATURES[:, :8]}, "8 features a tile, not 16"),
    "transposed": (plain, {"features": FEATURES.T}, "transposed"),
    "larger": (plain, {"features": FEATURES * 100}, "another scale"),
    "smaller": (plain, {"features": FEATURES / 100}, "another scale"),
    "normalised": (plain, {"features": UNIT.astype(np.float16)}, "has L2-normalised"),
    "raw": (unit, {"features": FEATURES / 8}, "has raw"),
    "encoder": (trident, {"encoder": "phikon_v2"}, "the encoder phikon"),
    "size": (trident, {"size": 512}, "512 pixels a side"),
    "magnification": (trident, {"magnification": 10}, "magnification 10, not 20"),
    "mpp": (stamp, {"microns": 224.0}, "1 microns per pixel"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read."""
    names, read = [], importing.read_feature_file

    def counted(path, **options):
        names.append(path.stem)
        return read(path, **options)

    monkeypatch.setattr(importing, "read_feature_file", counted)
    return names


def run(folder, **options):
    return import_features([folder], folder.with_name("out"), encoder="x", **options)


def failed(summary):
    return [record.slide_id for record in summary.failures]


@pytest.mark.parametrize("trait", ODD)
def test_an_odd_first_file_fails_alone(folder, trait):
    write, oddity, cause = ODD[trait]
    write(folder / "a.h5", **oddity)
    write(folder / "b.h5")
    write(folder / "c.h5")
    for summary in (run(folder), run(folder)):
        assert failed(summary) == ["a"]
        assert cause in summary.failures[0].message


@pytest.mark.parametrize("trait", ODD)
@pytest.mark.parametrize("version_1", [False, True])
def test_on_a_rerun_the_dataset_outvotes_new_files(folder, trait, version_1):
    write, oddity, _ = ODD[trait]
    write(folder / "z.h5")
    run(folder)
    if version_1:
        [path] = Dataset(folder.with_name("out")).record_paths()
        path.write_text(json.dumps(json.loads(path.read_text()) | {"details": {}}))
    write(folder / "a.h5", **oddity)
    write(folder / "b.h5", **oddity)
    write(folder / "c.h5")
    summary = run(folder)
    assert (failed(summary), summary.skipped) == (["a", "b"], 1)


def test_a_narrow_majority_of_a_large_cohort_wins(folder):
    for number in range(41):
        plain(folder / f"{number:02}.h5", FEATURES[:, :8] if number < 20 else FEATURES)
    assert failed(run(folder)) == [f"{number:02}" for number in range(20)]


def test_one_file_neither_gives_the_dataset_its_scale_nor_overrules_an_option(folder, tmp_path):
    stamp(folder / "a.h5")
    plain(folder / "b.h5")
    plain(folder / "c.h5")
    assert failed(run(folder)) == []
    assert Dataset(tmp_path / "out").recipe.imported.mpp is None
    assert failed(import_features([folder], tmp_path / "stated", encoder="x", mpp=1)) == ["a"]


def test_a_cohort_saved_transposed_is_refused(folder):
    for n in (20, 30, 40):
        torch.save(torch.from_numpy(FEATURES[:n].T), folder / f"{n}.pt")
    with pytest.raises(Refused, match="transposed"):
        run(folder)


def test_a_cohort_extracted_again_as_a_whole_may_change_scale(folder):
    for write in (plain, unit):
        for name in "ab":
            write(folder / f"{name}.h5")
        summary = run(folder)
        assert (failed(summary), summary.skipped) == ([], 0)


def test_only_a_sample_is_read_twice_and_a_rerun_reads_only_new_files(folder, reads):
    for number in range(30):
        plain(folder / f"{number}.h5")
    record = run(folder).records[0]
    assert record.source == file_signature([folder / "0.h5"], None)
    assert len(reads) == 30 + SAMPLE_SIZE
    reads.clear()
    plain(folder / "new.h5")
    assert run(folder).skipped == 30
    assert set(reads) == {"new"}


def test_nothing_finished_is_lost_while_the_links_dangle(folder, tmp_path, caplog):
    (archive := tmp_path / "archive").mkdir()
    for name in ("a.h5", "b.h5"):
        plain(archive / name)
        (folder / name).symlink_to(archive / name)
    run(folder)
    before = checksums(out := tmp_path / "out")
    archive.rename(tmp_path / "unmounted")
    assert run(folder).skipped == 2
    assert "2 files" in caplog.text
    with pytest.raises(Refused, match="another --slide-mpp"):
        run(folder, slide_mpp=0.25)
    assert checksums(out) == before

    (folder / "c.h5").symlink_to(archive / "c.h5")
    assert failed(run(folder)) == ["c"]
    assert "cannot be reached" in rows(out)["c"]["message"]
    (tmp_path / "unmounted").rename(archive)
    assert run(folder).skipped == 2
