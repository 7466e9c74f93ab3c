import shutil

import numpy as np
import polars as pl
import pytest

from formats.bag import Bag
from formats.dataset import Dataset
from formats.errors import Refused
from formats.model import ModelFile, ModelMetadata
from formats.pack import Pack
from formats.verify import verify
from tests.support import bag_dataset, random_features, rows, tensors_of
from toolkit.cohort.opening import open_collection
from toolkit.slides.options import Reading
from toolkit.workflows.replay import NewData, replay
from toolkit.workflows.sharing import merge, pack


def site(folder, first_seed, classes=("tumour", "normal"), packing=None, **making):
    """Four slides of two patients, under the ids that every hospital has."""
    slides = {f"slide_00{i}": random_features(first_seed + i, 23) for i in range(4)}
    bags = bag_dataset(
        folder, slides | {"slide_tiny": random_features(first_seed + 9, 3)}, **making
    )
    lines = [
        f"{name},case_{i // 2},{classes[i // 2]},ward_7,Smith" for i, name in enumerate(slides)
    ]
    (folder / "labels.csv").write_text("\n".join(["slide_id,case_id,label,site,surname", *lines]))
    options = {"labels": folder / "labels.csv", "site": folder.name} | (packing or {})
    pack(bags, folder / "sent.pack", **options)
    return folder / "sent.pack"


def test_a_pack_reveals_no_names_and_no_small_groups(tmp_path):
    sent = site(tmp_path / "north", 0)
    content = sent.read_bytes()
    for secret in ("slide_0", "case_0", "case_1", "ward_7", "Smith", str(tmp_path), "coords"):
        assert secret.encode() not in content
    opened = Pack(sent).require_whole()
    assert list(opened.records) == sorted(opened.records)
    assert len({record.case_id for record in opened.records.values()}) == 2

    local = tensors_of(tmp_path / "north" / "bags")
    assert min(local[f"slide_00{i}"]["counts"].min() for i in range(4)) < 5
    lookup = pl.read_csv(tmp_path / "north" / "sent.pack.lookup.csv")
    assert lookup.filter(pl.col("packed_slide_id").is_null())["slide_id"].to_list() == [
        "slide_tiny"
    ]
    for name, alias in lookup.select("slide_id", "packed_slide_id").drop_nulls().iter_rows():
        bag, before = opened.bags[alias], Bag.from_tensors(local[name])
        assert bag.counts.min() >= 5
        assert np.allclose(bag.mean(), before.mean(), atol=1e-5)
    for name in ("protobag.key", "sent.pack.lookup.csv"):
        assert (tmp_path / "north" / name).stat().st_mode & 0o777 == 0o600


def test_pseudonyms_last_and_depend_on_the_key(tmp_path):
    sent = site(folder := tmp_path / "north", 0)
    options = {"labels": folder / "labels.csv", "site": "north"}
    pack(folder / "bags", tmp_path / "again.pack", **options)
    assert (tmp_path / "again.pack").read_bytes() == sent.read_bytes()
    pack(folder / "bags", tmp_path / "other.pack", key=tmp_path / "other.key", **options)
    assert not Pack(sent).records.keys() & Pack(tmp_path / "other.pack").records.keys()
    pack(folder / "bags", tmp_path / "open.pack", keep_ids=True, min_tiles=1)
    assert "slide_tiny" in Pack(tmp_path / "open.pack").records
    with pytest.raises(Refused, match="not an earlier pack"):
        pack(folder / "bags", folder / "protobag.key")


def test_identity_is_site_and_id(tmp_path):
    packs = [site(tmp_path / n, s, packing={"keep_ids": True}) for n, s in (("a", 0), ("b", 20))]
    merge(packs, tmp_path / "merged")
    found = rows(tmp_path / "merged")
    assert len(found) == 8
    assert [found["b/slide_002"][c] for c in ("case_id", "site", "label")] == [
        "b/case_1",
        "b",
        "normal",
    ]
    assert verify(tmp_path / "merged") == []
    assert merge(packs, tmp_path / "merged").skipped == 8
    with pytest.raises(Refused, match="each have a slide slide_000"):
        merge([tmp_path / "a" / "bags", tmp_path / "b" / "bags"], tmp_path / "clash")


def test_a_slide_that_arrives_twice_is_kept_once(tmp_path, caplog):
    north, south = site(tmp_path / "north", 0), site(tmp_path / "south", 3, ("normal",) * 2, seed=5)
    merge([north, south], tmp_path / "merged")
    found = rows(tmp_path / "merged")
    assert len(found) == 7
    assert len({row["case_id"] for row in found.values()}) == 3
    assert "are the same slide" in caplog.text
    with pytest.raises(Refused, match="same slide, labelled"):
        merge([north, site(tmp_path / "east", 3)], tmp_path / "conflict")


@pytest.mark.parametrize(
    ("classes", "cause"), [(("Tumour", "normal"), "only in case"), (("1", "0"), "share no class")]
)
def test_classes_must_agree(tmp_path, classes, cause):
    packs = [site(tmp_path / "north", 0), site(tmp_path / "south", 20, classes)]
    with pytest.raises(Refused, match=rf"(?s){cause}.*class +north +south.*tumour +2 +0"):
        merge(packs, tmp_path / "merged")
    merge(packs, tmp_path / "merged", label_map={classes[0]: "tumour", classes[1]: "normal"})
    assert {row["label"] for row in rows(tmp_path / "merged").values()} == {"tumour", "normal"}


@pytest.mark.parametrize(
    ("other", "shown"),
    [({"k": 3}, "k: 4"), ({"mpp": 1.0}, "mpp: 0.5"), ({"encoder": "uni"}, "imported as uni")],
)
def test_a_mismatch_is_refused_with_its_fields(tmp_path, other, shown):
    packs = [site(tmp_path / "north", 0), site(tmp_path / "south", 20, **other)]
    with pytest.raises(Refused, match=shown):
        merge(packs, tmp_path / "merged", assume_compatible=True)
    assert not (tmp_path / "merged").exists()


def test_unknown_equals_nothing(tmp_path):
    packs = [site(tmp_path / "north", 0, mpp=None), site(tmp_path / "south", 20, mpp=None)]
    with pytest.raises(Refused, match="mpp is unknown"):
        merge(packs, tmp_path / "merged")
    merge(packs, tmp_path / "merged", assume_compatible=True)
    assert Dataset(tmp_path / "merged").recipe.assumed == ("mpp",)


def test_new_slides_are_merged_like_the_packed_ones(tmp_path):
    sent = site(tmp_path / "north", 0, packing={"keep_ids": True})
    recipe = open_collection([sent]).recipe
    model = ModelFile(ModelMetadata(model="any", classes=(), recipe=recipe, settings={}), {})
    new = NewData(
        [tmp_path / "north/features"], tmp_path / "scratch", Reading(), None, "cpu", False
    )
    *entries, tiny = replay(model, new).entries
    assert (len(entries), tiny.load()["counts"].tolist()) == (4, [3])
    for entry in entries:
        expected = Pack(sent).bags[entry.record.slide_id]
        assert np.array_equal(entry.load()["prototypes"], expected.prototypes)


def test_a_dataset_works_after_it_is_moved(tmp_path):
    site(tmp_path / "north", 0)
    moved = shutil.move(tmp_path / "north" / "bags", tmp_path / "elsewhere")
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    assert verify(moved) == []
    merge([moved], tmp_path / "merged")
    assert {path: path.stat().st_mtime_ns for path in moved.rglob("*")} == before
