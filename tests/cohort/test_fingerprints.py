import numpy as np
import pytest

from toolkit.cohort import fingerprints
from toolkit.cohort.fingerprints import Fingerprint, Fingerprints


def of(slides):
    return Fingerprints.of([Fingerprint.of_slide({"features": tiles}) for tiles in slides])


def slides(count, offset=1.0, tiles=50):
    return offset + np.random.default_rng(0).normal(size=(count, tiles, 64))


@pytest.mark.parametrize("pairs_at_once", [1 << 22, 100])
def test_copies_are_found_within_the_tolerance(monkeypatch, pairs_at_once):
    monkeypatch.setattr(fingerprints, "_PAIRS_AT_ONCE", pairs_at_once)
    known = slides(40)
    copies = [known[7], known[30][::-1] * 1.01, known[3] * 1.05, known[5][:-1]]
    assert of(known).find(of(copies)).tolist() == [7, 30, -1, -1]
    assert of([*known, *copies]).earlier_twins().tolist() == [-1] * 40 + [7, 30, -1, -1]


@pytest.mark.parametrize("count", [3, 8, 300])
def test_a_cohort_that_lies_within_the_tolerance_has_no_twins(count):
    assert (of(slides(count, offset=100.0)).earlier_twins() < 0).all()


def test_a_slide_and_its_bag_have_one_fingerprint():
    (tiles,) = slides(1)
    bag = {
        "prototypes": np.stack([tiles[:20].mean(0), tiles[20:].mean(0)]),
        "counts": np.array([20, 30]),
    }
    assert of([tiles]).find(Fingerprints.of([Fingerprint.of_slide(bag)])).tolist() == [0]
