import h5py
import numpy as np
import pytest
import torch

from formats.dataset import Dataset
from formats.errors import Refused
from tests.support import clam_file, feature_dataset, random_features, rows, tensors_of
from toolkit.interop.exporting import export
from toolkit.interop.importing import import_features

FEATURES = random_features(0)
COORDS = 448 * np.stack(np.divmod(np.arange(60), 10), axis=1)


def test_real_clam_files(data, tmp_path):
    import_features([data / "clam-features"], tmp_path, encoder="resnet50")
    with h5py.File(data / "clam-features" / "C3L-01663-21.h5") as file:
        for name, array in tensors_of(tmp_path)["C3L-01663-21"].items():
            assert np.array_equal(array, file[name])
    fingerprint = Dataset(tmp_path).recipe.fingerprint()
    assert fingerprint == {
        "dim": 1024,
        "mpp": None,
        "size": None,
        "weights": "imported as resnet50",
    }


@pytest.mark.parametrize("tool", ["clam", "trident", "stamp"])
def test_round_trip(tmp_path, tool):
    source = feature_dataset(tmp_path, {"00.1": FEATURES}, slide_mpp=0.25)
    assert export(source, tmp_path / "out", to=tool) == []
    import_features([tmp_path / "out"], tmp_path / "back", encoder="synthetic", slide_mpp=0.25)
    back = tensors_of(tmp_path / "back")["00.1"]
    stored = FEATURES.astype(np.float16) if tool == "stamp" else FEATURES
    assert np.array_equal(back["features"], stored)
    assert np.array_equal(back["coords"], COORDS)
    assert rows(tmp_path / "back")["00.1"]["imported_from"] == tool
    imported = Dataset(tmp_path / "back").recipe.imported
    expected = {"clam": (None, None), "trident": (None, 224), "stamp": (0.5, 224)}
    assert (imported.mpp, imported.size) == expected[tool]


def test_stamp_files_keep_their_microns(tmp_path):
    export(feature_dataset(tmp_path, {"a": FEATURES}, slide_mpp=0.25), tmp_path / "out", to="stamp")
    import_features([tmp_path / "out"], tmp_path / "back", encoder="synthetic")
    assert "coords" not in tensors_of(tmp_path / "back")["a"]
    export(tmp_path / "back", tmp_path / "again", to="stamp")
    with h5py.File(tmp_path / "again" / "synthetic" / "a.h5") as file:
        assert np.array_equal(file["coords"], COORDS * 0.25)
        assert dict(file.attrs) == {
            "extractor": "synthetic",
            "unit": "um",
            "tile_size_um": 112,
            "tile_size_px": 224,
            "feat_type": "tile",
        }
    with pytest.raises(Refused, match=r"0\.5 microns per pixel"):
        import_features([tmp_path / "out"], tmp_path / "wrong", encoder="synthetic", mpp=1)


def test_trident_files_keep_their_geometry_and_lose_their_paths(tmp_path):
    geometry = {"patch_size": 256, "patch_size_level0": 512, "level0_magnification": 40}
    geometry |= {"target_magnification": 20, "overlap": 0, "level0_width": 9, "level0_height": 8}
    with h5py.File(clam_file(tmp_path / "in" / "a.h5", FEATURES.astype(np.float16)), "a") as file:
        file["features"].attrs.update(name="a", encoder="uni_v1", savetodir="/home/someone")
        file["coords"].attrs.update(geometry)
    clam_file(tmp_path / "in" / "empty.h5", np.empty(0))
    import_features([tmp_path / "in"], out := tmp_path / "features", encoder="uni_v1")
    assert rows(out)["empty"]["status"] == "empty"
    assert not any(b"someone" in path.read_bytes() for path in out.rglob("*.*"))
    export(out, tmp_path / "out", to="trident")
    with h5py.File(tmp_path / "out/20x_256px_0px_overlap/features_uni_v1/a.h5") as file:
        assert dict(file["coords"].attrs) == geometry


def test_an_export_guesses_no_scale(tmp_path):
    source = feature_dataset(tmp_path, {"a": FEATURES}, mpp=None, size=None)
    assert export(source, tmp_path / "out", to="stamp") == ["a"]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_files_fail_alone_and_run_no_code(tmp_path):
    folder = clam_file(tmp_path / "in" / "a.h5", FEATURES).parent
    torch.save(torch.from_numpy(FEATURES).bfloat16().requires_grad_(), folder / "half.pt")
    torch.save(RunsCode(tmp_path / "ran"), folder / "code.pt")
    torch.save({"features": 1}, folder / "dict.pt")
    clam_file(folder / "nan.h5", FEATURES + np.nan)
    clam_file(folder / "narrow.h5", FEATURES[:, :8])
    (folder / "cut.h5").write_bytes((folder / "a.h5").read_bytes()[:3000])
    with h5py.File(folder / "huge.h5", "w") as file:
        file.create_dataset("features", (10**9, 1024), "f4", chunks=(1, 1024))
    summary = import_features([folder], tmp_path / "out", encoder="synthetic")
    causes = {"code": "do not run", "dict": "bare", "nan": "non-finite", "narrow": "8 features"}
    causes |= {"cut": "damaged", "huge": "past the limit"}
    assert {r.slide_id: causes[r.slide_id] in r.message for r in summary.failures} == dict.fromkeys(
        causes, True
    )
    assert not (tmp_path / "ran").exists()
    assert list(tensors_of(tmp_path / "out")["half"]) == ["features"]
