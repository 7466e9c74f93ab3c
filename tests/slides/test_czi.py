"""Files written by Zeiss's own library, from synthetic pixels."""

import numpy as np
import pytest
from pylibCZIrw import czi

from formats.errors import SlideError
from formats.recipe import Tiling
from tests.slides.builders import tissue, whole
from tests.support import rows, tiles_of
from toolkit.slides.discover import discover
from toolkit.slides.readers.choose import open_slide
from toolkit.tiling.step import tile


def write_czi(path, *parts, compression=None, mpp=0.5):
    """Each part is (pixels, the writer's options)."""
    with czi.create_czi(str(path), compression_options=compression) as file:
        for pixels, options in parts:
            file.write(np.ascontiguousarray(pixels[..., ::-1]), **options)
        file.write_metadata(scale_x=mpp * 1e-6, scale_y=mpp * 1e-6)
    return path


@pytest.mark.parametrize("compression", [None, "zstd1:ExplicitLevel=1"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pixels_and_scale(tmp_path, compression, dtype):
    stored = tissue().astype(dtype) * (np.iinfo(dtype).max // 255)
    part = stored, {"location": (-5000, 300)}
    opened = open_slide(write_czi(tmp_path / "a.czi", part, compression=compression))
    assert opened.mpp == (0.5, 0.5)
    assert np.array_equal(whole(opened), tissue())


def test_all_scenes_are_tiled_where_they_lie(tmp_path):
    scenes = {0: tissue(0), 4480: tissue(1)}
    parts = [(p, {"location": (x, 0), "scene": n}) for n, (x, p) in enumerate(scenes.items())]
    path = write_czi(tmp_path / "a.czi", *parts)
    tile([path], out := tmp_path / "out", tiling=Tiling(codec="png"), workers=1)
    assert rows(out)["a"]["reader"] == "czi"
    tiles = tiles_of(out, "a")
    for left, pixels in scenes.items():
        assert np.array_equal(tiles[left + 448, 448], pixels[448:672, 448:672])
    assert not any(1100 < x < 4256 for x, _ in tiles)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([(tissue()[..., :1], {})], "not a brightfield"),
        ([(tissue(), {"plane": {"Z": z}}) for z in range(2)], "focal planes"),
    ],
)
def test_other_kinds_of_image_are_named(tmp_path, parts, cause):
    with pytest.raises(SlideError, match=cause):
        open_slide(write_czi(tmp_path / "a.czi", *parts))


def test_a_truncated_file_is_named(tmp_path):
    path = write_czi(tmp_path / "a.czi", (tissue(), {}))
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(SlideError, match="cut off"):
        whole(open_slide(path))


@pytest.mark.parametrize("bits", [12, 14])
def test_the_depth_is_the_cameras_not_the_words(tmp_path, bits):
    path = write_czi(tmp_path / "a.czi", (tissue().astype(np.uint16) << (bits - 8), {}))
    assert np.abs(whole(open_slide(path)).astype(int) - tissue()).max() <= 1


def test_scenes_that_would_hide_each_other_are_slides_of_their_own(tmp_path):
    small = tissue(1, 700, 500)
    path = write_czi(tmp_path / "a.czi", (small, {"scene": 0}), (tissue(), {"scene": 1}))
    found = {s.slide_id: whole(open_slide(path, scene=s.scene)) for s in discover([path])}
    assert found.keys() == {"a", "a_scene2"}
    assert np.array_equal(found["a"], tissue())
    assert np.array_equal(found["a_scene2"], small)
