import numpy as np
import pytest

from formats.errors import Refused
from toolkit.cohort.folds import cross_validation
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.splits import given_splits

CLASSES = ("a", "b", "c")
PATIENTS = np.repeat(np.arange(60), np.arange(60) % 3 + 1)
LABELS = np.digitize(PATIENTS, [35, 50])


def test_folds_keep_patients_whole_and_spread_each_class():
    splits = cross_validation(LABELS, PATIENTS, CLASSES, Protocol(repeats=2))
    for split in splits:
        assert not set(PATIENTS[split.train]) & set(PATIENTS[split.test])
        assert np.abs(np.bincount(LABELS[split.test]) - np.bincount(LABELS) / 5).max() <= 2
    assert sorted(np.concatenate([split.test for split in splits[:5]])) == list(range(len(LABELS)))
    assert {tuple(s.test) for s in splits[:5]} != {tuple(s.test) for s in splits[5:]}


def test_with_no_more_sites_than_folds_each_is_left_out():
    sites = PATIENTS % 4
    splits = cross_validation(LABELS, sites, CLASSES, Protocol(split_by="site"))
    assert sorted(np.unique(sites[split.test]).tolist() for split in splits) == [[0], [1], [2], [3]]


def test_a_class_too_small_for_the_folds_is_named():
    with pytest.raises(Refused, match=r"'c' comes from 10 patients.*--folds 10"):
        cross_validation(LABELS, PATIENTS, CLASSES, Protocol(folds=12))


@pytest.mark.parametrize(
    ("values", "held_out"),
    [
        (["Train", "val", "TEST", "train"], [[2]]),
        (["train", "validation", "train", "train"], [[1]]),
        (["10", "2", "2", "10"], [[1, 2], [0, 3]]),
    ],
)
def test_a_split_column_is_followed(values, held_out):
    splits = given_splits(values, list("wxyz"), np.arange(4), repeats=1)
    assert [split.test.tolist() for split in splits] == held_out


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["train", "test", "test"], "both sides"),
        (["train", "train", None], "blank for z"),
        (["train", "train", "tset"], "tset"),
    ],
)
def test_a_bad_split_column_is_refused(values, cause):
    with pytest.raises(Refused, match=cause):
        given_splits(values, list("xyz"), np.array([0, 0, 1]), repeats=1)
