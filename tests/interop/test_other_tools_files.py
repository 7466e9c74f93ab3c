import zipfile

import h5py
import numpy as np
import pytest
import torch

from formats.dataset import Dataset
from formats.errors import Refused
from tests.support import clam_file, random_features, rows, tensors_of
from toolkit.interop.importing import import_features

FEATURES = random_features(0)
GRID = np.stack(np.divmod(np.arange(60), 10)[::-1], axis=1)


def h5(path, attributes=(), **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def imported(path, **options):
    out = path.with_name("out")
    assert import_features([path], out, encoder="x", **options).failures == []
    return out


@pytest.mark.parametrize("name", ["coords", "coords_patching"])
def test_uni2_features_with_a_batch_axis(tmp_path, name):
    coords = {"coords": 512 * GRID[None], "coords_patching": 512 * GRID}[name]
    out = imported(h5(tmp_path / "a.h5", features=FEATURES[None], **{name: coords}))
    assert np.array_equal(tensors_of(out)["a"]["features"], FEATURES)
    assert np.array_equal(tensors_of(out)["a"]["coords"], 512 * GRID)


@pytest.mark.parametrize(
    ("attributes", "step", "scale"),
    [
        ({}, 224, (256 / 224, 224)),
        ({"tile_size": 224, "unit": "px"}, 224, (256 / 224, 224)),
        ({"tile_size": 256.0, "unit": np.bytes_(b"um")}, 256, (None, None)),
        ({"tile_size_um": 256.0, "tile_size_px": 512}, 256, (0.5, 512)),
    ],
    ids=["version 1", "in pixels", "version 2.0", "version 2.1 without a unit"],
)
def test_every_generation_of_stamp_gives_level_0_pixels(tmp_path, attributes, step, scale):
    path = h5(tmp_path / "a.h5", attributes, feats=FEATURES, coords=step * GRID)
    out = imported(path, slide_mpp=0.5)
    assert np.array_equal(tensors_of(out)["a"]["coords"], 512 * GRID)
    recipe = Dataset(out).recipe.imported
    assert (recipe.mpp, recipe.size) == scale
    assert ("read as 256 microns" in rows(out)["a"]["message"]) == (step == 224)


@pytest.mark.parametrize(("mpp", "extent"), [(1.14, 512), (0.5, 224)])
def test_old_stamp_tiles_take_the_stated_scale(tmp_path, mpp, extent):
    coords = np.array([[2240, 448]])
    path = h5(tmp_path / "a.h5", feats=FEATURES[:1], coords=coords, augmented=[False])
    out = imported(path, mpp=mpp, slide_mpp=0.5)
    assert tensors_of(out)["a"]["coords"].tolist() == [[10 * extent, 2 * extent]]


def test_stamp_coordinates_of_unknown_unit_are_left_out_aloud(tmp_path, caplog):
    out = imported(h5(tmp_path / "a.h5", feats=FEATURES, coords=300 * GRID), slide_mpp=0.5)
    assert list(tensors_of(out)["a"]) == ["features"]
    assert "coordinates were left out" in rows(out)["a"]["message"]
    assert "coordinates were left out" in caplog.text


def test_stamp_2_0_tiles_are_compared_by_their_microns(tmp_path):
    for name, microns in {"a": 128.0, "b": 256.0, "c": 256.0}.items():
        attributes = {"unit": "um", "tile_size": microns}
        h5(tmp_path / "in" / f"{name}.h5", attributes, feats=FEATURES, coords=microns * GRID)
    [failure] = import_features([tmp_path / "in"], tmp_path / "out", encoder="x").failures
    assert "tiles of 128 microns, not 256" in failure.message
    with pytest.raises(Refused, match="not 112"):
        import_features([tmp_path / "in"], tmp_path / "other", encoder="x", mpp=0.5, size=224)


def test_versions_of_stamp_name_one_encoder(tmp_path):
    names = ["STAMP-extract-1.1.1_mahmood-uni-56ef09b4", "mahmood-uni-02627079", "uni"]
    for number, name in enumerate([*names, "uni2-02627079"]):
        h5(tmp_path / "in" / f"{number}.h5", {"extractor": name}, feats=FEATURES)
    [failure] = import_features([tmp_path / "in"], tmp_path / "out", encoder="x").failures
    assert "the encoder uni2-h, not uni" in failure.message


def test_stamp_patch_embeddings_are_read_and_its_slide_vectors_are_not(tmp_path):
    h5(tmp_path / "in" / "a.h5", patch_embeddings=FEATURES)
    h5(tmp_path / "in" / "b.h5", {"encoder": "titan"}, feats=FEATURES[:1])
    [failure] = import_features([tmp_path / "in"], tmp_path / "out", encoder="x").failures
    assert "b.h5 holds slide features" in failure.message
    assert np.array_equal(tensors_of(tmp_path / "out")["a"]["features"], FEATURES)


def test_pt_files_of_old_clam_and_of_trident(tmp_path):
    (folder := tmp_path / "in").mkdir()
    tensor = torch.from_numpy(FEATURES)
    torch.save(tensor, folder / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(tensor[None], folder / "batched.pt")
    torch.save(FEATURES, folder / "numpy2.pt")
    with (
        zipfile.ZipFile(folder / "numpy2.pt") as new,
        zipfile.ZipFile(folder / "numpy1.pt", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    torch.save(FEATURES.astype(object), folder / "objects.pt")
    allowed = set(torch.serialization.get_safe_globals())
    [failure] = import_features([folder], tmp_path / "out", encoder="x").failures
    assert "objects.pt" in failure.message
    for tensors in tensors_of(tmp_path / "out").values():
        assert np.array_equal(tensors["features"], FEATURES)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_whole_trident_job_folder(tmp_path):
    job = tmp_path / "job" / "20x_256px_0px_overlap"
    with h5py.File(clam_file(job / "features_uni_v1" / "a.h5", FEATURES), "a") as file:
        file["coords"].attrs.update(patch_size=256, target_magnification=20, overlap="None")
    h5(job / "patches" / "a_patches.h5", coords=GRID)
    h5(job / "slide_features_titan" / "a.h5", features=FEATURES[0])
    [row] = rows(imported(job.parent)).values()
    assert (row["imported_from"], row["n_tiles"], row["tile_size"]) == ("trident", 60, 256)


def test_a_pt_file_of_another_folder_is_not_taken_for_a_twin(tmp_path):
    clam_file(tmp_path / "in" / "east" / "a.h5", FEATURES)
    (tmp_path / "in" / "west").mkdir()
    torch.save(torch.from_numpy(-FEATURES), tmp_path / "in" / "west" / "a.pt")
    with pytest.raises(Refused, match="slide id a"):
        imported(tmp_path / "in")


def failures(folder, **options):
    summary = import_features([folder], folder.with_name("out"), encoder="x", **options)
    return {record.slide_id: record.message for record in summary.failures}


def test_one_slide_mpp_does_not_pass_for_slides_of_two_scales(tmp_path):
    for name, step in {"20x": 256, "overlapping": 128, "40x": 512}.items():
        h5(tmp_path / "in" / f"{name}.h5", features=FEATURES, coords=step * GRID)
    with h5py.File(h5(tmp_path / "in/trident.h5", features=FEATURES, coords=GRID), "a") as file:
        file["coords"].attrs.update(patch_size_level0=512, level0_magnification=40)
    found = failures(tmp_path / "in", mpp=0.5, size=256, slide_mpp=0.5)
    assert found.keys() == {"40x", "trident"}
    assert "512 pixels apart" in found["40x"]
    assert "40× scan" in found["trident"]


def test_tridents_folder_names_the_encoder_of_files_that_do_not(tmp_path):
    for name, encoder in {"a": "phikon", "b": "phikon", "c": "conch_v15"}.items():
        features = np.tile(FEATURES, 768)[:, :768]
        h5(tmp_path / "in" / f"features_{encoder}" / f"{name}.h5", features=features)
    [(name, message)] = failures(tmp_path / "in").items()
    assert name == "c"
    assert "conch-1.5, not phikon" in message


def test_coordinates_that_are_fractions_of_the_slide(tmp_path):
    h5(tmp_path / "in/a.h5", features=FEATURES, coords=GRID / 10)
    h5(tmp_path / "in/b.h5", features=FEATURES, coords=GRID * 255.5)
    assert failures(tmp_path / "in").keys() == {"a"}


def test_features_are_found_whatever_their_folder_holds_or_is_called(tmp_path):
    for name in ("a.h5", "patches/b.h5", "c.hdf5"):
        h5(tmp_path / "in" / name, features=FEATURES)
    (tmp_path / "in/dataset.json").write_text("[]")
    assert not failures(tmp_path / "in")
    assert rows(tmp_path / "out").keys() == {"a", "b", "c"}
    assert not Dataset(tmp_path / "out").changed_upstream


def test_a_failed_file_that_was_removed_is_not_waited_for(tmp_path):
    h5(tmp_path / "in/a.h5", features=FEATURES)
    bad = h5(tmp_path / "in/b.h5", features=0 * FEATURES)
    assert failures(tmp_path / "in").keys() == {"b"}
    bad.unlink()
    assert not failures(tmp_path / "in")
    Dataset(tmp_path / "out").require("features")
