"""`remove`: what goes, and that it stays out."""

import re
import shlex
from pathlib import Path

import polars as pl
import pytest

from formats import removal
from formats.dataset import Dataset
from formats.errors import Refused
from formats.verify import verify
from tests.support import bag_dataset, checksums, random_features, rows, slide
from toolkit.cli.commands.removal import REMOVE
from toolkit.interop.importing import import_features
from toolkit.workflows.cluster import cluster
from toolkit.workflows.removal import remove
from toolkit.workflows.sharing import merge, pack
from toolkit.workflows.tile import tile

PATIENTS = {"left-1": "007", "left-2": "007", "stays-1": "8", "stays-2": "9"}


def hospital(folder, seed=0):
    bags = bag_dataset(
        folder, {n: random_features(10 * seed + at) for at, n in enumerate(PATIENTS)}
    )
    table = {"slide_id": list(PATIENTS), "case_id": list(PATIENTS.values()), "label": list("aabb")}
    pl.DataFrame(table).write_csv(folder / "labels.csv")
    return folder / "features", bags, folder / "labels.csv"


def traces(folder, text):
    paths = list(folder.rglob("*"))
    inside = [p for p in paths if p.is_file() and text.encode() in p.read_bytes()]
    return inside + [path for path in paths if text in path.name]


def run_named_command(message):
    (command,) = re.findall("`toolkit remove (.*?)`", message)
    REMOVE(shlex.split(command), standalone_mode=False)


def test_a_slide_goes_with_its_pictures_and_a_rerun_leaves_it_out(tmp_path, caplog, capsys):
    for seed, name in enumerate(["withdrawn", "kept"]):
        slide(tmp_path / "in" / f"{name}.tif", side=448, seed=seed)
    tile(tmp_path / "in", out := tmp_path / "tiles", workers=1)
    kept = checksums(out)["kept"]
    REMOVE([str(out), "--slide", "withdrawn.tif"], standalone_mode=False)
    assert capsys.readouterr().out == f"{out}: removed withdrawn\n"
    assert remove(out, slide="withdrawn") == {str(out): []}
    assert tile(tmp_path / "in", out, workers=1).ok
    assert (checksums(out), traces(out, "withdrawn"), verify(out)) == ({"kept": kept}, [], [])

    notes = re.findall(r"stay out: withdrawn.* delete (.*)\.", caplog.text)
    Path(notes[0]).unlink()
    tile(tmp_path / "in", out, workers=1)
    assert list(rows(out)) == ["kept", "withdrawn"]


def test_a_later_dataset_is_refused_until_it_follows(tmp_path, caplog):
    features, bags, labels = hospital(tmp_path)
    assert remove(features, patient="7", labels=labels) == {str(features): ["left-1", "left-2"]}
    with pytest.raises(Refused, match=r"2 slides, such as left-1, were removed from .*features"):
        pack(bags, tmp_path / "sent")
    assert cluster(features, bags, k=4).ok
    run_named_command(caplog.text)
    assert (list(rows(bags)), verify(bags), traces(bags, "left")) == (
        ["stays-1", "stays-2"],
        [],
        [],
    )


def test_an_earlier_dataset_that_still_has_them_is_named(tmp_path, caplog):
    features, bags, labels = hospital(tmp_path)
    remove(bags, patient="007", labels=labels)
    message = caplog.text
    cluster(features, bags, k=4)
    assert list(rows(bags)) == ["stays-1", "stays-2"]
    run_named_command(message)
    assert list(rows(features)) == ["stays-1", "stays-2"]


def test_a_patients_slide_that_comes_later_stays_out(tmp_path):
    features, _, labels = hospital(tmp_path)
    cluster(features, part := tmp_path / "part", shard="0/4")
    labels.write_text(labels.read_text() + "left-3.svs,007,a\n")
    remove(part, patient="007", labels=labels)
    bag_dataset(tmp_path, {"left-3": random_features(9)})
    cluster(features, part)
    assert list(rows(part)) == ["stays-1", "stays-2"]


def test_a_merged_dataset_knows_its_patients_and_their_sites(tmp_path):
    packs, merged = [tmp_path / "east.pack", tmp_path / "west.pack"], tmp_path / "merged"
    for seed, path in enumerate(packs):
        _, bags, labels = hospital(tmp_path / path.stem, seed)
        pack(bags, path, labels=labels, site=path.stem, keep_ids=True)
    merge(packs, merged)
    with pytest.raises(Refused, match="Name one: east/007, west/007"):
        remove(merged, patient="007")
    with pytest.raises(Refused, match="Name one: east/left-1, west/left-1"):
        remove(merged, slide="left-1")
    assert remove(merged, patient="west/007") == {str(merged): ["west/left-1", "west/left-2"]}
    assert remove(merged, patient="west/007") == {str(merged): []}
    merge(packs, merged)
    assert (len(rows(merged)), "west/left-1" in rows(merged), verify(merged)) == (6, False, [])


def test_barcodes_name_a_patient_without_a_table(tmp_path):
    names = ["TCGA-AA-0001-01Z", "TCGA-AA-0001-02Z", "TCGA-AA-0002-01Z"]
    bags = bag_dataset(tmp_path, {name: random_features(at) for at, name in enumerate(names)})
    assert remove(bags, patient="tcga-aa-0001") == {str(bags): names[:2]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Say what to remove"),
        ({"slide": ["left-1", "typo"]}, "no slide typo"),
        ({"slide": "left-1", "patient": "007"}, "Name a table with --labels"),
    ],
)
def test_an_unknown_id_removes_nothing(tmp_path, options, cause):
    features, bags, _ = hospital(tmp_path)
    with pytest.raises(Refused, match=cause):
        remove([features, bags], **options)
    assert len(Dataset(features).records) == len(Dataset(bags).records) == 4


def test_a_removal_that_is_cut_short_has_taken_all_and_is_finished_later(tmp_path, monkeypatch):
    features, _, labels = hospital(tmp_path)
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr(removal, "remove_tree", lambda path: 1 / 0)
        remove(features, patient="007", labels=labels)
    assert list(Dataset(features).require("features").records) == ["stays-1", "stays-2"]
    assert verify(features)
    remove(features, patient="007", labels=labels)
    assert (traces(features, "left"), verify(features)) == ([], [])


@pytest.mark.parametrize("moved", [False, True])
def test_a_step_whose_folder_has_lost_a_slide_names_the_command(tmp_path, caplog, moved):
    features, _, _ = hospital(tmp_path)
    (folder := tmp_path / "h5_files").joinpath("left-1.h5").unlink()
    folder = folder.rename(tmp_path / "elsewhere") if moved else folder
    import_features([folder], features, encoder="synthetic", mpp=0.5, size=224)
    assert "left-1" in rows(features)
    run_named_command(caplog.text)
    assert list(rows(features)) == ["left-2", "stays-1", "stays-2"]
