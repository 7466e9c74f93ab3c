import h5py
import numpy as np
import pytest

from tests.support import clam_file, random_features, rows
from toolkit.interop.importing import import_features

FEATURES = random_features(0)


def with_value(where, value, dtype=np.float32):
    features = FEATURES.astype(dtype)
    features[where] = value
    return features


DEFECTS = {
    "zero": (FEATURES * 0, "all zero"),
    "one zero tile": (FEATURES[:1] * 0, "all zero"),
    "mostly zero": (with_value(np.s_[10:], 0), "most of its tiles"),
    "stopped halfway": (with_value(np.s_[50:], 0), "10 tiles whose features are all zero"),
    "vanishing": (FEATURES * 1e-30, "nearly zero"),
    "constant": (np.full_like(FEATURES, 3), "every value is 3"),
    "one tile repeated": (np.tile(FEATURES[0], (60, 1)), "60 tiles are the same"),
    "huge": (FEATURES * 1e25, "absurdly large"),
    "one huge value": (with_value((7, 3), 1e25), "absurdly large"),
    "past float32": (with_value((7, 3), 1e300, np.float64), "non-finite"),
    "one outlier": (with_value((7, 3), 3e4), "times as large as its median"),
    "fp16 overflow": (with_value((7, 3), np.inf, np.float16), "non-finite"),
    "fp16 clipped": (with_value(np.s_[:, 3], -65504, np.float16), "fp16 overflows"),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_ruinous_features_fail_alone_with_their_cause(tmp_path, name):
    features, cause = DEFECTS[name]
    bad = clam_file(tmp_path / "in" / "a.h5", features)
    clam_file(tmp_path / "in" / "b.h5", FEATURES)
    [failure] = import_features([bad.parent], tmp_path / "out", encoder="x").failures
    assert str(bad) in failure.message
    assert cause in failure.message
    assert rows(tmp_path / "out")["b"]["status"] == "ok"


def test_features_transposed_against_their_coordinates_are_named(tmp_path):
    clam_file(tmp_path / "in" / "b.h5", FEATURES)
    with h5py.File(tmp_path / "in" / "a.h5", "w") as file:
        file.update(features=FEATURES.T, coords=np.zeros((60, 2)))
    [failure] = import_features([tmp_path / "in"], tmp_path / "out", encoder="x").failures
    assert "transposed" in failure.message


def test_unusual_but_sound_slides_are_imported(tmp_path):
    slides = {
        "one tile": FEATURES[:1],
        "two like tiles": FEATURES[[0, 0]],
        "sparse": np.maximum(FEATURES - 2, 0),
        "dead feature": with_value(np.s_[:, 3], 0),
        "like ends": with_value(-1, FEATURES[0]),
        "stronger": 5 * FEATURES,
        "square": FEATURES[:16],
    }
    for name, features in slides.items():
        clam_file(tmp_path / "in" / f"{name}.h5", features)
    summary = import_features([tmp_path / "in"], tmp_path / "out", encoder="x")
    assert {r.slide_id: r.n_tiles for r in summary.records} == {
        name: len(features) for name, features in slides.items()
    }
