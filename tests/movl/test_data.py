import json
import shutil
from collections import Counter

import cv2
import numpy as np
import polars as pl
import pytest
import tifffile
from PIL import Image

from formats.errors import Refused, SlideError
from tests.movl.pictures import COLOURS, box, class_folders, picture, save
from tests.support import tiles_of
from toolkit.models.movl.data.pixels import decode, to_8_bits
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.data.study import plan_study
from toolkit.tables.options import LabelOptions
from toolkit.workflows.tile import tile

RED = picture("red", 0, (21, 34))


@pytest.fixture
def plan(tmp_path):
    return lambda images, seed=0, **more: plan_study(
        ImageSource(images=images, **more), seed, tmp_path
    )


def parts_by(study, key):
    found = {}
    for row, part in zip(study.cohort.rows, study.parts, strict=True):
        found.setdefault(getattr(row, key), set()).add(part)
    return found


def table_of_images(folder, **columns):
    """Sixty images, three for each of twenty patients."""
    rows = [(f"im.{n:03}", list(COLOURS)[n // 3 % 3], f"p{n // 3}") for n in range(60)]
    for seed, (name, colour, _) in enumerate(rows):
        save(folder / "images" / f"{name}.png", picture(colour, seed))
    table = pl.DataFrame(rows, ["image_id", "dx", "lesion_id"], orient="row")
    table.with_columns(**{k: pl.Series(v) for k, v in columns.items()}).write_csv(folder / "t.csv")
    return {"images": folder / "images", "labels": folder / "t.csv"}


def test_images_as_people_save_them_give_the_same_pixels(tmp_path):
    deep, opaque = RED.astype(np.uint16) * 257, np.full((21, 34, 1), 255, np.uint8)
    cv2.imwrite(tmp_path / "deep.png", deep[..., ::-1])
    tifffile.imwrite(tmp_path / "deep.tif", deep)
    turned = Image.Exif()
    turned[0x0112] = 6
    save(tmp_path / "turned.png", np.rot90(RED), exif=turned)
    save(tmp_path / "alpha.png", np.dstack([RED, opaque]))
    save(tmp_path / "plain.bmp", RED)
    for path in list(tmp_path.iterdir()):
        assert np.array_equal(to_8_bits(decode(path), 65535), RED), path.name
    for name, grey in {
        "grey.png": RED[..., 0],
        "g.png": deep[..., 0],
        "g.tif": deep[..., 0],
    }.items():
        assert np.array_equal(
            to_8_bits(decode(save(tmp_path / name, grey)), 65535), RED[..., [0] * 3]
        )
    assert (decode(save(tmp_path / "clear.png", np.dstack([RED, 0 * opaque]))) == 255).all()
    assert decode(save(tmp_path / "wide.png", np.zeros((3, 3000), np.uint8))).shape == (3, 1024, 3)
    with pytest.raises(SlideError, match="float32"):
        decode(save(tmp_path / "float.tif", RED[..., 0] / np.float32(255)))


def test_twelve_bit_images_fill_the_range(tmp_path, plan):
    for seed in range(12):
        pixels = np.rint(picture("red", seed) * (4095 / 255)).astype(np.uint16)
        (folder := tmp_path / "in" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(folder / f"{seed}.png", pixels[..., ::-1])
    study = plan(tmp_path / "in")
    assert np.array_equal(study.read(study.cohort.ids.index("0")), picture("red", 0))


def test_split_folders_are_kept_and_unreadable_images_are_named(tmp_path, plan, caplog):
    folder = class_folders(tmp_path / "in", {"Training": 8, "valid": 2, "test": 3})
    whole = save(folder / "test/red/cut.jpg", picture("red", 0, (64, 64))).read_bytes()
    (folder / "test/red/cut.jpg").write_bytes(whole[:-300])
    (folder / "Training/red/empty.png").touch()
    (folder / "Training/red/._litter.png").touch()
    study = plan(folder)
    assert Counter(study.parts.tolist()) == {"train": 24, "val": 6, "test": 9}
    assert study.task.classes == tuple(COLOURS)
    assert study.cohort.left_out["unreadable"] == ["empty", "cut"]
    assert "cut: It cannot be read" in caplog.text
    for at, row in enumerate(study.cohort.rows):
        assert study.read(at).mean((0, 1)).argmax() == np.argmax(COLOURS[row.label])


def test_a_drawn_split_follows_the_seed_and_keeps_copies_together(tmp_path, plan):
    folder = class_folders(tmp_path / "in", {"": 20})
    for path in list(folder.glob("*/*.png")):
        path.with_name(f"copy-{path.name}").write_bytes(path.read_bytes())
    study = plan(folder)
    assert Counter(study.parts.tolist()) == {"train": 84, "val": 12, "test": 24}
    part = dict(zip(study.cohort.ids, study.parts, strict=True))
    assert all(part[name] == part[name.removeprefix("copy-")] for name in part)
    assert np.array_equal(plan(folder).parts, study.parts)
    assert not np.array_equal(plan(folder, seed=1).parts, study.parts)


def test_a_missing_part_is_drawn_from_the_training_images(tmp_path, plan):
    for held in ("test", "val"):
        study = plan(class_folders(tmp_path / held / "in", {"train": 16, held: 3}))
        assert {study.cohort.rows[at].split for at in study.rows("test")} == {held}
        assert Counter(study.parts.tolist()) == {"train": 42, "val": 6, "test": 9}


def test_a_lesion_stays_on_one_side(tmp_path, plan):
    study = plan(**table_of_images(tmp_path))
    assert all(len(parts) == 1 for parts in parts_by(study, "patient").values())
    assert all(len(parts) == 3 for parts in parts_by(study, "label").values())


def test_a_pattern_finds_the_patients_in_class_folders(tmp_path, plan):
    for seed in range(48):
        save(tmp_path / f"in/{'ab'[seed % 2]}/case{seed // 4}/{seed}.png", picture("red", seed))
    study = plan(tmp_path / "in", label_options=LabelOptions(patient_pattern=r"case\d+"))
    assert list(map(len, parts_by(study, "patient").values())) == [1] * 12
    with pytest.raises(Refused, match="finds no patient"):
        plan(tmp_path / "in", label_options=LabelOptions(patient_pattern=r"case\d\d"))


def test_ham10000_is_split_by_lesion(tmp_path, plan, data):
    table = data / "tables" / "HAM10000_metadata.csv"
    for seed, name in enumerate(pl.read_csv(table).sort("lesion_id")["image_id"][:300]):
        save(tmp_path / f"in/part_{seed % 2}/{name}.jpg", picture("red", seed))
    lesions = parts_by(plan(tmp_path / "in", labels=table), "patient")
    assert len(lesions) < 260
    assert all(len(parts) == 1 for parts in lesions.values())


def test_a_split_column_is_kept_unless_it_leaks(tmp_path, plan):
    given = ["train"] * 36 + ["val"] * 12 + ["test"] * 12
    assert plan(**table_of_images(tmp_path, split=given)).parts.tolist() == given
    with pytest.raises(Refused, match=r"also learns from.*im\.000"):
        plan(**table_of_images(tmp_path, split=["test", *given[1:]]))
    with pytest.raises(Refused, match=r"split of im\.000 is not given"):
        plan(**table_of_images(tmp_path, split=[None, *given[1:]]))


def test_a_hospital_can_be_held_out(tmp_path, plan):
    source = table_of_images(tmp_path, hospital=["A"] * 44 + ["B"] * 16)
    study = plan(**source, hold_out=["b"])
    assert parts_by(study, "site") == {"A": {"train", "val"}, "B": {"test"}}
    assert study.cohort.left_out["outside_the_split"] == ["im.042", "im.043"]
    with pytest.raises(Refused, match="Choose among A, B"):
        plan(**source, hold_out=["C"])


def test_camelyon17_gets_its_official_splits(tmp_path, plan):
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for n in range(40):
        patient, unused = n // 4, int(n == 0)
        lines.append(f"{n},{patient:03},4,{n},96,{n % 2},{patient},{patient // 2},{unused}")
        slide = f"patient_{patient:03}_node_4"
        save(tmp_path / f"in/patches/{slide}/patch_{slide}_x_{n}_y_96.png", picture("red", n))
    (tmp_path / "in/metadata.csv").write_text("\n".join(lines))
    study = plan(tmp_path / "in")
    learnt = dict.fromkeys("034", frozenset({"train"}))
    assert parts_by(study, "site") == learnt | {"1": {"val"}, "2": {"test"}}
    assert (len(study.parts), study.images.batch_size) == (39, 256)
    assert parts_by(plan(tmp_path / "in", hold_out=["4"]), "site")["4"] == {"test"}


def test_medmnist_files(tmp_path, plan):
    grey = np.random.default_rng(0).integers(256, size=(12, 5, 5), dtype=np.uint8)
    arrays = {}
    for split, rows in {"train": slice(6), "val": slice(6, 8), "test": slice(8, 12)}.items():
        arrays |= {f"{split}_images": grey[rows], f"{split}_labels": np.arange(12)[rows, None] % 2}
    np.savez_compressed(path := tmp_path / "a.npz", **arrays)
    study = plan(path, label_options=LabelOptions(label_map={"0": "normal"}))
    assert (study.task.classes, study.cohort.ids[8], study.parts[8]) == (
        ("1", "normal"),
        "test_0",
        "test",
    )
    assert all(np.array_equal(study.read(at)[..., 2], grey[at]) for at in range(12))
    assert list(tmp_path.iterdir()) == [path]

    for cause, change in {
        "one class": {"val_labels": np.zeros((2, 14), int)},
        "2D images": {"val_images": np.zeros((2, 28, 28, 28), np.uint8)},
        "not a whole": {"val_labels": np.array([None, None])},
    }.items():
        np.savez(path, **arrays | change)
        with pytest.raises(Refused, match=cause):
            plan(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refused, match="not a whole"):
        plan(path)


def test_tiles_are_labelled_by_annotations_or_tables(tmp_path, plan, tiled):
    for number in range(4):
        document = {"type": "FeatureCollection", "features": [box("Tumor", 0, 560)]}
        (tmp_path / f"s{number}.geojson").write_text(json.dumps(document))
    (table := tmp_path / "t.csv").write_text("slide_id,case_id\ns0.tif,a\ns1,a\ns2,b\ns3,c")
    study = plan(tiled / "tiles", annotations=tmp_path, background="Normal", labels=table)
    assert sorted(map(len, parts_by(study, "patient").values())) == [1, 1, 1]
    stored = {f"s{n}": tiles_of(tiled / "tiles", f"s{n}") for n in range(4)}
    rows = []
    for at, (name, row) in enumerate(zip(study.cohort.ids, study.cohort.rows, strict=True)):
        slide, x, y = name.split("_")
        assert row.label == ("Tumor" if int(x) < 560 else "Normal")
        assert np.array_equal(study.read(at), stored[slide][int(x), int(y)])
        rows.append((slide, x, y, row.label, row.patient))

    pl.DataFrame(rows, ["slide_id", "x", "y", "label", "case_id"], orient="row").write_csv(table)
    assert plan(tiled / "tiles", labels=table).digests() == study.digests()
    for spelled in ("1.120", "1 120", ""):
        table.write_text(f"slide_id,x,y,label\ns0,0.0,0,a\ns0,{spelled},0,b")
        with pytest.raises(Refused, match=f"has '{spelled}' in its column x"):
            plan(tiled / "tiles", labels=table)
    table.write_text("slide_id,label\ns0,a\ns1,b\ns2,a\ns3,b")
    by_slide = plan(tiled / "tiles", labels=table)
    assert len({(by_slide.slide(at), part) for at, part in enumerate(by_slide.parts)}) == 4


def test_a_study_has_the_digests_that_release_1_stored(tmp_path, plan):
    folder = class_folders(tmp_path / "in", {"train": 4, "val": 2, "test": 2})
    stored = {
        "data": "09ccbc307239d1be",
        "labels": "94bb1844cb442477",
        "splits": "c04179c4da265add",
    }
    assert plan(folder).digests() == stored


def test_a_label_map_must_name_annotated_classes(tmp_path, plan, tiled):
    for number, name in enumerate(["Tumor", "Tumor", "Tumor", "DCIS"]):
        (tmp_path / f"s{number}.geojson").write_text(json.dumps([box(name, 0, 560)]))

    def classes(label_map):
        given = {"annotations": tmp_path, "background": "Normal"}
        options = LabelOptions(label_map=label_map)
        return plan(tiled / "tiles", label_options=options, **given).task.classes

    assert classes({"DCIS": "Tumor"}) == classes({"DCIS": ""}) == ("Normal", "Tumor")
    with pytest.raises(Refused, match=r"names the class 'Tumour'.*Did you mean 'Tumor'"):
        classes({"Tumour": "DCIS"})


def test_unusable_input_is_refused_with_its_cause(tmp_path, plan, tiled, colours):
    save(tmp_path / "flat/a.png", RED)
    save(tmp_path / "one/red/a.png", RED)
    class_folders(tmp_path / "mixed", {"train": 1, "extra": 1})
    save(class_folders(tmp_path / "new", {"train": 8, "test": 1}) / "test/pink/a.png", RED)
    for cause, path in {
        "does not exist": tmp_path / "absent",
        "no folder for each class": tmp_path / "flat",
        "needs 2 to": tmp_path / "one",
        "extra beside its split folders": tmp_path / "mixed",
        "No training image has the class 'pink'": tmp_path / "new",
        "is one file": tmp_path / "flat/a.png",
        "--labels or --annotations": tiled / "tiles",
    }.items():
        with pytest.raises(Refused, match=cause):
            plan(path)
    with pytest.raises(Refused, match="every image's hospital"):
        plan(colours, hold_out=["A"])


def test_full_barcodes_are_one_patient_as_for_slide_models(tmp_path, plan, tiled):
    cases = [f"TCGA-AA-000{n // 2 + n // 3}-01Z-00-DX{n}" for n in range(4)]
    corners = [(n, x, y) for n in range(4) for x, y in tiles_of(tiled / "tiles", f"s{n}")]
    rows = [(f"s{n}.tif", x, y, "ab"[x < 500], cases[n]) for n, x, y in corners]
    table = pl.DataFrame(rows, ["slide_id", "x", "y", "label", "case_id"], orient="row")
    patients = parts_by(plan(tiled / "tiles", labels=table), "patient")
    assert {name: len(parts) for name, parts in patients.items()} == {
        f"TCGA-AA-000{n}": 1 for n in range(3)
    }


def test_a_slide_that_was_tiled_twice_stays_on_one_side(tmp_path, plan, tiled):
    shutil.copy(tiled / "slides/s0.tif", tmp_path / "again.tif")
    tile([tiled / "slides", tmp_path / "again.tif"], tmp_path / "tiles", size=160, workers=1)
    ids, splits = ["s0", "s1", "s2", "again"], ["train", "train", "val", "test"]
    table = pl.DataFrame({"slide_id": ids, "label": list("abaa"), "split": splits})
    with pytest.raises(Refused, match="also learns from, with the images again_"):
        plan(tmp_path / "tiles", labels=table)


def test_copies_of_test_images_are_not_learnt_from(tmp_path, plan):
    folder = class_folders(tmp_path / "in", {"train": 4, "val": 1, "test": 1})
    shutil.copy(next(folder.glob("test/red/*")), folder / "train/red/copy.png")
    study = plan(folder)
    assert (study.cohort.left_out["duplicates"], len(study.rows("test"))) == (["copy"], 3)


def test_a_split_column_that_holds_nothing_out_is_a_drawn_split(tmp_path, plan):
    study = plan(**table_of_images(tmp_path, split=["train"] * 57 + ["unused"] * 3))
    assert study.evaluation == "drawn split"
