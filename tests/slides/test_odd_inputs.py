"""One odd entry in a folder affects itself alone."""

import os
import shutil

import pytest
from PIL import Image, PngImagePlugin

from formats.errors import Refused, SlideError
from tests.support import clam_file, random_features, rows, slide
from toolkit.batch.inputs import find_files, size_on_disk
from toolkit.interop.importing import import_features
from toolkit.slides.discover import discover
from toolkit.slides.readers.choose import open_slide
from toolkit.tiling.step import tile

WIDE_SPACE = "検体\u30001"
CAUSES = {"loop": "back to itself", "caf\\xe9": "not UTF-8", "archive": "does not exist"}


def add_odd_entries(good):
    folder, suffix = good.parent, good.suffix
    shutil.copy(good, folder / os.fsdecode(b"caf\xe9" + suffix.encode()))
    (folder / f"loop{suffix}").symlink_to(f"loop{suffix}")
    (folder / "archive").symlink_to(folder / "offline")
    (folder / "notes.txt").symlink_to(folder / "offline.txt")
    (folder / "here").symlink_to(folder)
    return folder


def statuses(out):
    return {name: row["status"] for name, row in rows(out).items()}


def test_tile_names_each_odd_entry_and_goes_on(tmp_path):
    tile([add_odd_entries(slide(tmp_path / "in" / f"{WIDE_SPACE}.tif"))], out := tmp_path / "out")
    assert statuses(out) == {WIDE_SPACE: "ok"} | dict.fromkeys(CAUSES, "failed")
    for name, cause in CAUSES.items():
        assert name in rows(out)[name]["message"]
        assert cause in rows(out)[name]["message"]


def test_import_names_each_odd_entry_and_goes_on(tmp_path):
    folder = add_odd_entries(clam_file(tmp_path / "in" / f"{WIDE_SPACE}.h5", random_features(0)))
    import_features([folder], out := tmp_path / "out", encoder="synthetic")
    assert statuses(out) == {WIDE_SPACE: "ok"} | dict.fromkeys(CAUSES, "failed")
    assert all(name in rows(out)[name]["message"] for name in CAUSES)


@pytest.mark.parametrize("suffix", [".svs", ".ome.tif", ".dcm", ".vms", ".mrxs", ".png", ".czi"])
def test_a_dangling_link_keeps_its_id(tmp_path, suffix):
    (link := tmp_path / f"a{suffix}").symlink_to(tmp_path / "offline" / "file")
    for given in (tmp_path, link):
        (found,) = discover([given])
        assert (found.slide_id, found.files, size_on_disk(found.files)) == ("a", (link,), 0)


def test_the_only_folder_being_offline_refuses_the_call(tmp_path):
    (tmp_path / "slides").symlink_to(tmp_path / "offline")
    with pytest.raises(Refused, match="does not exist"):
        discover([tmp_path / "slides"])


def test_our_heatmaps_are_not_inputs(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", "protobag-heatmap")
    Image.new("RGB", (8, 8)).save(tmp_path / "map.png", pnginfo=text)
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    assert find_files([tmp_path], (".png",)) == [tmp_path / "photo.png"]


def test_openslide_failures_advise_what_has_not_been_tried(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "Slidedat.ini").touch()
    (tmp_path / "m.mrxs").touch()
    with pytest.raises(SlideError, match="Copy it again") as failure:
        open_slide(tmp_path / "m.mrxs")
    assert "--reader auto" not in str(failure.value)
    with pytest.raises(SlideError, match="--reader auto"):
        open_slide(slide(tmp_path / "strips.tif", tile=None), "openslide")


def test_only_a_datasets_own_folders_are_passed_over(tmp_path):
    tile([slide(tmp_path / "a.tif")], out := tmp_path / "out", workers=1)
    (out / "scans").mkdir()
    for name in ("scans/b.tif", "c.tf8"):
        shutil.copy(tmp_path / "a.tif", out / name)
    assert {found.slide_id for found in discover([tmp_path])} == {"a", "b", "c"}


def test_a_zarr_folder_is_one_slide_that_needs_converting(tmp_path):
    (tmp_path / "a.ome.zarr/0").mkdir(parents=True)
    [found] = discover([tmp_path])
    assert found.slide_id == "a"
    with pytest.raises(SlideError, match="raw2ometiff"):
        open_slide(found.files[0])
