import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from formats.errors import SlideError
from tests.slides import builders
from tests.slides.builders import TILED, jpeg, jpeg2000, padded, reduced, tissue, whole, ycbcr
from tests.support import psnr
from toolkit.slides.agreement import check_levels_agree
from toolkit.slides.codecs.colour import looks_like_ycbcr
from toolkit.slides.codecs.jpeg2000 import Jpeg2000Decoder
from toolkit.slides.geometry import downsample_of
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.slide import Box
from toolkit.tiling.step import tile

SMALL = tissue(0, 500, 420)
YCBCR = {"PhotometricInterpretation": 6}
WRITERS = {
    "bfconvert JPEG": (lambda p: jpeg(p, None), {"planar": True, "tags": YCBCR}),
    "bfconvert JPEG-2000": (jpeg2000, {"planar": True, "compression": 33003}),
    "raw2ometiff JPEG-2000": (lambda p: jpeg2000(p, codecformat="jp2"), {"compression": 33003}),
    "QuPath JPEG": (jpeg, {"tags": {"PhotometricInterpretation": 2}}),
    "libvips jp2k": (lambda p: jpeg2000(ycbcr(p), mct=True), {"compression": 33004}),
    "Aperio 33003": (lambda p: jpeg2000(ycbcr(p), mct=False), {"compression": 33003}),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_codings_of_common_writers(tmp_path, writer):
    encode, storage = WRITERS[writer]
    path = builders.write_streams(tmp_path / "a.ome.tif", SMALL, encode, **storage)
    assert psnr(whole(open_slide(path)), SMALL) > 34


def test_a_real_file_from_bfconvert(data):
    if not (path := data.parent / "cases" / "bfconvert-JPEG.ome.tif").exists():
        pytest.skip("the real file is not there")
    pixels, source = (
        whole(open_slide(path)),
        tifffile.imread(data / "slides/cmu-1-small-region.svs"),
    )
    x, y = cv2.minMaxLoc(cv2.matchTemplate(source[..., 1], pixels[..., 1], cv2.TM_SQDIFF))[2]
    assert psnr(pixels, source[y : y + 1024, x : x + 768]) > 28


@pytest.mark.parametrize(
    "channels",
    [
        {"Name": ["Blue", "Red", "Green"]},
        {"Name": ["TL B", "TL R", "TL G"]},
        {"Color": [0x0000FFFF, -0x00FFFF01, 0x00FF00FF]},
    ],
    ids=str,
)
def test_planes_are_ordered_by_what_the_file_calls_them(tmp_path, channels):
    planes, metadata = SMALL.transpose(2, 0, 1)[[2, 0, 1]], {"axes": "CYX", "Channel": channels}
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=metadata)
    assert np.array_equal(whole(open_slide(tmp_path / "a.ome.tif")), SMALL)


def test_real_stains_are_never_taken_for_the_other_colour_space(data):
    paths = [*data.glob("overviews/faint/*"), *sorted(data.glob("pcam/test/*/*"))[::10]]
    patches = [np.asarray(Image.open(path).convert("RGB"))[:1500, :1500] for path in paths]
    assert not any(looks_like_ycbcr([patch]) for patch in patches)
    verdicts = [looks_like_ycbcr([ycbcr(patch)]) for patch in patches]
    assert False not in verdicts
    assert verdicts.count(True) > 0.9 * len(verdicts)


def test_a_trichrome_without_glass_is_not_taken_for_ycbcr():
    muscle = np.random.default_rng(0).random((64, 64, 1))
    pixels = muscle * (210, 70, 100) + (1 - muscle) * (70, 130, 190)
    assert not looks_like_ycbcr([pixels.astype(np.uint8)])


@pytest.mark.parametrize("progression", ["LRCP", "RLCP", "RPCL", "PCRL", "CPRL"])
@pytest.mark.parametrize(
    "options",
    [{}, {"quality_layers": [20, 5]}, {"precinct_size": (64, 64)}, {"tile_size": (128, 128)}],
    ids=str,
)
def test_lower_resolutions_of_jpeg_2000(progression, options):
    stream, pixels = io.BytesIO(), tissue()[300:556, 300:556]
    Image.fromarray(pixels).save(stream, "JPEG2000", progression=progression, mct=1, **options)
    decoder = Jpeg2000Decoder([stream.getvalue()], tagged_ycbcr=False)
    for shrink, halvings in ((2, 1), (32, 3)):
        ours = decoder.decode(stream.getvalue(), shrink, (256, 256), (256, 256))
        theirs, full = Image.open(stream), np.asarray(Image.open(io.BytesIO(stream.getvalue())))
        theirs.reduce = halvings
        theirs.load()
        layered = progression == "LRCP" and "quality_layers" in options
        if layered or progression in ("PCRL", "CPRL") or "tile_size" in options:
            assert np.array_equal(ours, reduced(full, shrink))
        else:
            assert np.array_equal(ours, reduced(np.asarray(theirs), shrink >> halvings))


@pytest.mark.parametrize(
    ("full", "level", "stated", "expected"),
    [
        ((6400, 8448), (512, 768), 16, 16),
        ((6400, 8448), (1792, 2304), 3.998, 4),
        ((6400, 8448), (1792, 2304), None, 4),
        ((46000, 32914), (2875, 2057), 16.001, 16),
        ((46000, 32914), (11500, 8228), 1, 4),
        ((3000, 1500), (1200, 600), 2.5, 2.5),
        ((2220, 2967), (300, 300), 40, None),
    ],
)
def test_the_stated_spacing_decides_where_the_size_allows_it(full, level, stated, expected):
    assert downsample_of(full, level, stated=stated, padding=256) == expected


def pyramid(path, full, coarse):
    with tifffile.TiffWriter(path) as file:
        for pixels, mpp in ((full, 0.5), (coarse, 2)):
            scale = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
            file.write(pixels, subfiletype=int(mpp > 1), metadata=None, **scale, **TILED)
    return path


def check(path):
    slide = open_slide(path)
    coarse, box = slide.level_for(4), Box(0, 0, slide.width // 4, slide.height // 4)
    assert coarse.index == 1
    check_levels_agree(slide, slide.level_for(1), coarse, box, slide.read(coarse, box))


COARSE = reduced(tissue(), 4)


@pytest.mark.parametrize(
    ("coarse", "cause"),
    [
        (COARSE[..., ::-1], "colour"),
        (cv2.add(COARSE, (0, -40, 0, 0)), "colour"),
        (np.roll(COARSE, 12, axis=1), "place"),
        (COARSE[::-1], "place"),
        (cv2.resize(COARSE, None, fx=1.15, fy=1.15)[:225, :275], "place"),
        (np.full_like(COARSE, 243), "place|colour"),
    ],
    ids=["swapped", "tinted", "shifted", "flipped", "stretched", "blank"],
)
def test_a_level_that_contradicts_the_overview_fails(tmp_path, coarse, cause):
    with pytest.raises(SlideError, match=f"differ in ({cause})"):
        check(pyramid(tmp_path / "a.tif", tissue(), coarse))


def test_the_step_fails_that_slide_and_passes_sound_pyramids(tmp_path):
    (folder := tmp_path / "in").mkdir()
    sound = {
        "nearest": tissue()[::4, ::4],
        "off-by-one": np.roll(COARSE, (1, -1), (0, 1)),
        "brighter": cv2.add(COARSE, (8, 8, 8, 0)),
        "padded": padded(COARSE),
    }
    for name, coarse in (sound | {"flipped": COARSE[::-1]}).items():
        pyramid(folder / f"{name}.tif", tissue(), coarse)
    summary = tile([folder], tmp_path / "out", workers=1)
    assert {r.slide_id for r in summary.records if r.status == "ok"} == sound.keys()
    assert "differ in place" in summary.failures[0].message
    assert open_slide(folder / "padded.tif").downsamples == [1, 4]


def test_planes_whose_xml_does_not_list_them_as_libvips_writes_it(tmp_path):
    xml = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint8" PhysicalSizeX="0.4" '
        'PhysicalSizeY="0.4" SizeX="500" SizeY="420" SizeC="3" SizeZ="1" SizeT="1"/></Image></OME>'
    )
    planes, options = SMALL.transpose(2, 0, 1), {"photometric": "minisblack", "metadata": None}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", planes, description=xml, **options)
    assert open_slide(path).mpp == (0.4, 0.4)
    assert np.array_equal(whole(open_slide(path)), SMALL)
