"""Which images of a file are tissue."""

import numpy as np
import pytest
import tifffile

from formats.errors import SlideError
from tests.slides.builders import TILED, reduced, tissue, whole, write_bif, write_ome, write_scn
from tests.support import psnr, rows
from toolkit.slides.discover import discover
from toolkit.slides.readers.choose import open_slide
from toolkit.tiling.step import tile

MAIN = (tissue(), 0.5, "a", TILED)
OTHER, PHOTO = tissue(1, 550, 450), tissue(2, 1500, 700)
STRIPS = {"photometric": "rgb"}


def scenes(path):
    opened = {s.slide_id: open_slide(path, scene=s.scene) for s in discover([path])}
    return {name: (slide.width, slide.mpp and slide.mpp[0]) for name, slide in opened.items()}


def test_every_scene_is_tiled_and_the_largest_keeps_the_id(tmp_path):
    path = write_ome(tmp_path / "s.ome.tif", (OTHER, 0.25, "Macrophages", TILED), MAIN)
    tile([path], out := tmp_path / "out", workers=1)
    found = {n: (r["status"], r["slide_mpp"], r["scene_of"]) for n, r in rows(out).items()}
    assert found == {"s": ("ok", 0.5, None), "s_scene2": ("ok", 0.25, "s")}


@pytest.mark.parametrize("pixels", [OTHER, tissue(1), tissue(1, 200, 300)], ids=np.shape)
def test_a_scene_is_a_scene_whatever_its_size(tmp_path, pixels):
    path = write_ome(tmp_path / "s.ome.tif", MAIN, (pixels, 0.5, "b", TILED))
    assert scenes(path) == {"s": (1100, 0.5), "s_scene2": (pixels.shape[1], 0.5)}
    assert psnr(whole(open_slide(path, scene=1)), pixels) > 33


@pytest.mark.parametrize(
    "photo",
    [
        (PHOTO, None, "b", TILED),
        (PHOTO, 12.0, "b", TILED),
        (PHOTO, 0.5, "s.vsi macro image", TILED),
        (PHOTO[:300, :300], 0.5, "b", STRIPS),
    ],
    ids=["no scale", "coarse", "named", "small and in strips"],
)
def test_photographs_are_no_scenes_even_if_first_and_larger(tmp_path, photo):
    assert scenes(write_ome(tmp_path / "s.ome.tif", photo, MAIN)) == {"s": (1100, 0.5)}


@pytest.mark.parametrize("mpp", [None, 0.5, 1.0])
def test_a_flattened_pyramid_is_one_scene(tmp_path, mpp):
    path = write_ome(tmp_path / "s.ome.tif", MAIN, (reduced(tissue(), 2), mpp, "b", TILED))
    assert scenes(path) == {"s": (1100, 0.5)}
    assert open_slide(path).downsamples == [1, 2]


def test_plain_tiff_pages_can_be_scenes(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "s.tif") as file:
        for pixels in (tissue(), OTHER[:400]):
            file.write(pixels, metadata=None, **TILED)
    assert scenes(path) == {"s": (1100, None), "s_scene2": (550, None)}


def test_offline_scenes_keep_the_ids_of_an_earlier_run(tmp_path):
    (tmp_path / "s.ome.tif").symlink_to(tmp_path / "offline")
    assert [s.slide_id for s in discover([tmp_path], {"s", "s_scene2"})] == ["s", "s_scene2"]


def test_a_leica_file_that_openslide_turns_down(tmp_path):
    path = write_scn(tmp_path / "s.scn", (PHOTO, 16, 1.25), (tissue(), 0.5, 20), (OTHER, 0.25, 40))
    assert scenes(path) == {"s": (1100, 0.5), "s_scene2": (550, 0.25)}
    assert psnr(whole(open_slide(path)), tissue()) > 33


def test_like_leica_scenes_stay_one_slide(tmp_path):
    images = (PHOTO, 16, 1.25), (tissue(), 0.5, 20), (OTHER, 0.5, 20)
    path = write_scn(tmp_path / "s.scn", *images, macro_spans_slide=True)
    assert (len(discover([path])), open_slide(path).reader) == (1, "openslide")


@pytest.mark.parametrize("overlap", [0, 16])
def test_ventana_joints_to_the_left_are_stitched_as_those_to_the_right(tmp_path, overlap):
    pixels = tissue()[300:556, :1024]
    left, right = (write_bif(tmp_path / f"{w}.bif", pixels, w, overlap) for w in ("LEFT", "RIGHT"))
    before = left.read_bytes()
    assert open_slide(left).width == 1024 - 7 * overlap
    assert np.array_equal(whole(open_slide(left)), whole(open_slide(right)))
    assert left.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.vsi", "Olympus.*bfconvert"), ("a.isyntax", "isyntax2raw"), ("a.mrxs", "Slidedat.ini")],
)
def test_formats_that_cannot_be_read_get_advice_of_their_own(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"vendor data")
    with pytest.raises(SlideError, match=advice):
        open_slide(discover([tmp_path])[0].files[0])


def test_bfconvert_stores_a_small_scene_in_strips(tmp_path):
    first = (*MAIN[:3], TILED | {"software": "OME Bio-Formats 7.3.1"})
    path = write_ome(tmp_path / "s.ome.tif", first, (OTHER[:300], 0.5, "b", STRIPS))
    assert scenes(path) == {"s": (1100, 0.5), "s_scene2": (550, 0.5)}


def test_a_scan_may_be_called_label(tmp_path):
    images = (tissue(), 0.5, "label 12", TILED), (PHOTO, None, "b", TILED)
    assert scenes(write_ome(tmp_path / "s.ome.tif", *images)) == {"s": (1100, 0.5)}


def test_a_rerun_knows_the_scenes_of_a_file_that_is_offline(tmp_path):
    stored = write_ome(tmp_path / "stored.ome.tif", MAIN, (OTHER, 0.5, "b", TILED))
    (link := tmp_path / "s.ome.tif").symlink_to(stored)
    tile([link], out := tmp_path / "out", workers=1)
    stored.unlink()
    assert {r.slide_id for r in tile([link], out, workers=1).failures} == {"s", "s_scene2"}
    assert {row["status"] for row in rows(out).values()} == {"ok"}
