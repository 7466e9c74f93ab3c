import shutil
import struct

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from formats.errors import SlideError
from tests.support import damage_tiles, psnr, slide
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.slide import Box, DamagedRegion, Level, Unsupported, on_white
from toolkit.slides.synthetic import draw_slide

READERS = ["tifffile", "openslide", "cucim"]
FULL = Level(0, 1, 1)
BOX = Box(301, 417, 500, 333)
RGB_CODED = {"compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1), "tile": (240, 240)}


def crop(pixels, box=BOX):
    return pixels[box.y : box.y + box.height, box.x : box.x + box.width]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "name", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs", "CropBreastSlide.tiff"]
)
def test_real_slides_equal_an_independent_decoder(data, name, reader):
    path, box = data / "slides" / name, Box(901, 817, 500, 333)
    if reader == "openslide":
        expected = crop(tifffile.imread(path), box)
    else:
        expected = np.asarray(openslide.OpenSlide(path).read_region(box[:2], 0, box[2:]))[..., :3]
    assert np.array_equal(open_slide(path, reader).read(FULL, box), expected)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("storage", [{}, RGB_CODED], ids=["ycbcr", "rgb"])
@pytest.mark.parametrize("level", [0, 1])
def test_both_jpeg_codings_equal_openslide(tmp_path, reader, storage, level):
    path, box = slide(tmp_path / "a.tif", **storage), Box(51, 37, 200, 190)
    corner = box.x * 4**level, box.y * 4**level
    expected = np.asarray(openslide.OpenSlide(path).read_region(corner, level, box[2:]))[..., :3]
    opened = open_slide(path, reader)
    assert np.array_equal(opened.read(opened.level_for(4**level), box), expected)
    assert psnr(opened.read(FULL, BOX), crop(draw_slide(1120, 0))) > 33


def test_real_ome_tiff(data):
    path = data / "slides" / "OS-1-detail.ome.tif"
    opened = open_slide(path)
    assert opened.mpp == pytest.approx((0.2271, 0.2271), abs=1e-4)
    assert np.array_equal(opened.read(FULL, BOX), crop(tifffile.imread(path)))


def test_real_ndpi_and_dicom_equal_independent_decoders(data):
    import pydicom

    path = data / "slides" / "test3-DAPI-2-(387).ndpi"
    assert psnr(open_slide(path).read(FULL, BOX), crop(tifffile.imread(path))) > 45
    path = data / "slides" / "multi_frame_jpeg_camelyon_challenge_image.dcm"
    frame = pydicom.dcmread(path).pixel_array[0]
    assert psnr(open_slide(path).read(FULL, Box(0, 0, *frame.shape[1::-1])), frame) > 45


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"rowsperstrip": 7, "compression": "lzw"},
        {"rowsperstrip": 64, "compression": "zlib", "predictor": True},
        {"tile": (128, 256), "compression": "zlib", "predictor": True},
        {"tile": (256, 256), "compression": "zstd", "ome": True},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "tile": (256, 256), "compression": "zlib"},
        {"photometric": "minisblack", "ome": True, "metadata": {"axes": "CYX"}},
    ],
    ids=str,
)
def test_lossless_layouts_give_the_pixels_written(tmp_path, storage):
    pixels = draw_slide(1000, 1)[:900]
    planes = "planarconfig" in storage or "photometric" in storage
    stored = pixels.transpose(2, 0, 1) if planes else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, **{"photometric": "rgb"} | storage)
    opened = open_slide(tmp_path / "a.tif")
    assert np.array_equal(opened.read(FULL, BOX), crop(pixels))
    corner = opened.read(FULL, Box(990, 890, 20, 20))
    assert np.array_equal(corner[:10, :10], pixels[890:, 990:])
    assert (corner[10:] == 255).all()


@pytest.mark.parametrize("storage", [{}, RGB_CODED, {"tile": None, "rowsperstrip": 48}], ids=str)
@pytest.mark.parametrize("shrink", [2, 8, 16])
def test_decoding_small_matches_averaging(tmp_path, storage, shrink):
    opened = open_slide(slide(tmp_path / "a.tif", side=1123, **storage))
    side = 1123 // shrink
    whole = opened.read(FULL, Box(0, 0, side * shrink, side * shrink))
    averaged = whole.reshape(side, shrink, side, shrink, 3).mean((1, 3))
    assert psnr(opened.read(Level(0, shrink, shrink), Box(0, 0, side, side)), averaged) > 34


def test_pictures_are_slides_with_transparency_on_white(tmp_path):
    pixels = np.dstack([draw_slide(850, 0), np.full((850, 850), 255, np.uint8)])
    pixels[500:] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    read = open_slide(tmp_path / "a.png").read(FULL, Box(0, 0, 850, 850))
    assert np.array_equal(read[:500], pixels[:500, :, :3])
    assert (read[500:] == 255).all()
    Image.fromarray(read).save(tmp_path / "a.jpg")
    expected = crop(np.asarray(Image.open(tmp_path / "a.jpg")))
    assert np.array_equal(open_slide(tmp_path / "a.jpg").read(FULL, BOX), expected)
    assert on_white(np.uint8([[[0, 100, 255, 51]]])).tolist() == [[[204, 224, 255]]]


@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_tile_never_yields_pixels_of_an_earlier_slide(tmp_path, reader):
    earlier, broken = slide(tmp_path / "a.tif", seed=1), slide(tmp_path / "b.tif", seed=2)
    expected, whole = tifffile.imread(broken), Box(0, 0, 1120, 1120)
    damage_tiles(broken, [12])
    for _ in range(10):
        open_slide(earlier, reader).read(FULL, whole)
        opened = open_slide(broken, reader)
        with pytest.raises(DamagedRegion):
            opened.read(FULL, Box(512, 512, 256, 256))
        for sound in (Box(256, 512, 256, 256), Box(512, 256, 256, 256)):
            assert np.array_equal(opened.read(FULL, sound), crop(expected, sound))


def test_cucim_is_kept_from_the_file_that_crashes_it(tmp_path):
    path = slide(tmp_path / "a.tif", compression="zlib", predictor=True)
    with pytest.raises(Unsupported, match="--reader auto"):
        open_slide(path, "cucim")


def test_cucim_takes_a_capital_suffix_and_the_true_scale(data, tmp_path):
    shutil.copy(data / "slides" / "cmu-1-small-region.svs", tmp_path / "A.SVS")
    assert open_slide(tmp_path / "A.SVS", "cucim").mpp == (0.499, 0.499)


@pytest.mark.parametrize("reader", READERS)
def test_an_absurd_header_is_refused(tmp_path, reader):
    path = slide(tmp_path / "a.tif")
    with tifffile.TiffFile(path) as tiff:
        places = [tiff.pages[0].tags[name].valueoffset for name in ("ImageWidth", "ImageLength")]
    with path.open("r+b") as file:
        for place in places:
            file.seek(place)
            file.write(struct.pack("<I", 2_000_000))
    with pytest.raises(SlideError, match=r"outside the limits of 1,000,000|cannot open"):
        open_slide(path, reader)


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (np.zeros((64, 64), np.uint8), {}, "not a brightfield"),
        (np.zeros((64, 64, 3), np.float32), {"photometric": "rgb"}, "not a brightfield"),
        (np.zeros((4, 64, 64), np.uint8), {"photometric": "minisblack"}, "has 4 channels"),
        (np.zeros((2, 64, 64, 3), np.uint8), {"metadata": {"axes": "ZYXS"}}, "focal planes"),
    ],
)
def test_other_kinds_of_image_are_named(tmp_path, pixels, options, cause):
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, **options)
    with pytest.raises(SlideError, match=cause):
        open_slide(tmp_path / "a.ome.tif")
