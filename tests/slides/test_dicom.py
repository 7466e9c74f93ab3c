import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels.encoders import RLELosslessEncoder

from formats.errors import Refused, SlideError
from tests.slides.builders import (
    FRAME,
    item,
    jpeg,
    jpeg2000,
    reduced,
    tissue,
    whole,
    write_dicom,
    write_series,
    ycbcr,
)
from tests.support import psnr, rows, slide, tiles_of
from toolkit.slides.discover import discover
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.slide import Box, DamagedRegion, Level
from toolkit.tiling.step import tile


def rle(frame):
    sizes = {"rows": FRAME, "columns": FRAME, "number_of_frames": 1, "samples_per_pixel": 3}
    depth = {"bits_allocated": 8, "bits_stored": 8, "pixel_representation": 0}
    colour = {"photometric_interpretation": "RGB", "planar_configuration": 0}
    return RLELosslessEncoder.encode(frame, encoding_plugin="pydicom", **sizes, **depth, **colour)


def rgb_jpeg(frame):
    return jpeg(frame, "444", colorspace="RGB", outcolorspace="RGB")


def rgb_jpeg_called_jfif(frame):
    return jpeg(frame, "444", colorspace="YCbCr", outcolorspace="YCbCr")


JPEG, J2K = uid.JPEGBaseline8Bit, uid.JPEG2000
SOUND = {
    "jpeg ycbcr": (jpeg, JPEG, "YBR_FULL_422"),
    "jpeg rgb": (rgb_jpeg, JPEG, "RGB"),
    "j2k rgb": (lambda f: jpeg2000(f, mct=False), J2K, "RGB"),
    "j2k ict": (lambda f: jpeg2000(f, level=45, reversible=False), J2K, "YBR_ICT"),
    "j2k rct": (jpeg2000, uid.JPEG2000Lossless, "YBR_RCT"),
    "raw": (np.ndarray.tobytes, uid.ExplicitVRLittleEndian, "RGB"),
}
UNUSUAL = {
    "jpeg ycbcr tagged rgb": (jpeg, JPEG, "RGB"),
    "jpeg 444 tagged rgb": (lambda f: jpeg(f, "444"), JPEG, "RGB"),
    "jpeg rgb tagged ycbcr": (rgb_jpeg, JPEG, "YBR_FULL_422"),
    "jpeg rgb with a jfif header": (rgb_jpeg_called_jfif, JPEG, "RGB"),
    **{
        f"j2k ycbcr tagged {tag}": (lambda f: jpeg2000(ycbcr(f), mct=False), J2K, tag)
        for tag in ("RGB", "YBR_ICT", "YBR_FULL_422")
    },
    "j2k rgb tagged ycbcr": (lambda f: jpeg2000(f, mct=False), J2K, "YBR_FULL"),
    "j2k rct tagged rgb": (jpeg2000, J2K, "RGB"),
    "htj2k": (imagecodecs.htj2k_encode, uid.HTJ2KLossless, "YBR_RCT"),
    "jpeg-ls": (imagecodecs.jpegls_encode, uid.JPEGLSLossless, "RGB"),
    "rle": (rle, uid.RLELossless, "RGB"),
    "raw implicit": (np.ndarray.tobytes, uid.ImplicitVRLittleEndian, "RGB"),
    "raw ycbcr": (lambda f: ycbcr(f).tobytes(), uid.ExplicitVRLittleEndian, "YBR_FULL"),
}
SMALL = tissue(0, 500, 420)


def coded(folder, encode, syntax, tag, **options):
    options |= {"encode": encode, "syntax": syntax, "PhotometricInterpretation": tag}
    return write_dicom(folder / "a.dcm", SMALL, **options)


def ids(*inputs, known=()):
    return {found.slide_id: len(found.files) for found in discover(inputs, known)}


@pytest.mark.parametrize("coding", SOUND | UNUSUAL)
def test_each_coding_gives_the_true_colours(tmp_path, coding):
    opened = open_slide(coded(tmp_path, *(SOUND | UNUSUAL)[coding]))
    assert (opened.reader, opened.mpp) == ("dicom", (0.5, 0.5))
    assert psnr(whole(opened), SMALL) > 34
    assert psnr(whole(opened, 2), reduced(SMALL, 2)) > 29


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("coding", SOUND)
def test_pixels_and_scale_equal_wsidicom(tmp_path, coding, sparse):
    wsidicom = pytest.importorskip("wsidicom")
    keep = (lambda corners: corners[:0:-1]) if sparse else None
    opened = open_slide(coded(tmp_path, *SOUND[coding], sparse=sparse, keep=keep))
    with wsidicom.WsiDicom.open(tmp_path) as peer:
        assert opened.mpp == pytest.approx((peer.mpp.width, peer.mpp.height))
        assert psnr(whole(opened), np.asarray(peer.read_region((0, 0), 0, (500, 420)))) > 50


@pytest.mark.parametrize(
    "layout",
    [
        {"offsets": "none"},
        {"offsets": "extended"},
        {"fragments": 3},
        {"fragments": 3, "offsets": "none"},
        {"ImageType": None},
        {"DimensionOrganizationType": None},
        {"ImageType": ["DERIVED", "PRIMARY", "OVERVIEW", "NONE"]},
        {"sparse": True, "keep": lambda corners: corners[::-1]},
    ],
    ids=lambda layout: ",".join(layout),
)
def test_each_layout_gives_the_same_pixels(tmp_path, layout):
    expected = whole(open_slide(write_dicom(tmp_path / "plain" / "a.dcm", SMALL)))
    path = write_dicom(tmp_path / "other" / "a.dcm", SMALL, **layout)
    assert np.array_equal(whole(open_slide(path)), expected)


def test_frames_that_were_not_scanned_are_white(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", SMALL, sparse=True, keep=lambda corners: corners[4:])
    pixels = whole(open_slide(path))
    assert (pixels[:FRAME] == 255).all()
    assert psnr(pixels[FRAME:], SMALL[FRAME:]) > 34


def test_a_concatenation_is_one_level_and_needs_all_parts(tmp_path):
    for name, part in (("b", slice(0, 7)), ("a", slice(7, None))):
        numbers = {"ConcatenationFrameOffsetNumber": part.start, "InConcatenationTotalNumber": 2}
        path = tmp_path / f"{name}.dcm"
        write_dicom(path, SMALL, keep=lambda c, p=part: c[p], ConcatenationUID="2.25.9", **numbers)
    assert psnr(whole(open_slide(path)), SMALL) > 34
    (tmp_path / "b.dcm").unlink()
    with pytest.raises(SlideError, match="one of 2 parts"):
        open_slide(path)


@pytest.mark.parametrize("value", [255, 0])
def test_padded_levels_give_the_tiles_of_unpadded_ones(tmp_path, value):
    pixels, factors = np.tile(tissue(), (2, 2, 1))[:1700, :1950], (1, 2, 4, 8)
    write_series(tmp_path / "in" / "plain", pixels, factors=factors)
    write_series(tmp_path / "in" / "padded", pixels, factors=factors, pad=value)
    assert open_slide(tmp_path / "in" / "padded" / "1.dcm").downsamples == [1, 2, 4, 8]
    tile([tmp_path / "in"], out := tmp_path / "out", workers=1)
    plain, padded = tiles_of(out, "plain"), tiles_of(out, "padded")
    assert len(plain) > 25
    assert len(plain.keys() ^ padded.keys()) <= 1
    assert all(np.array_equal(plain[at], padded[at]) for at in plain.keys() & padded.keys())


def test_series_are_found_by_content_and_other_objects_are_passed_over(tmp_path):
    write_series(tmp_path / "media", SMALL, name="IM{}")
    write_dicom(tmp_path / "media" / "LB", SMALL[:99], ImageType=["ORIGINAL", "PRIMARY", "LABEL"])
    for name, kind in (
        ("DICOMDIR", uid.MediaStorageDirectoryStorage),
        ("r.dcm", uid.CTImageStorage),
    ):
        write_dicom(tmp_path / name, SMALL, SOPClassUID=kind, SeriesInstanceUID=uid.generate_uid())
    write_dicom(tmp_path / "uids" / "1.2.840.5", SMALL)
    (tmp_path / "README").write_text("not DICOM")
    assert ids(tmp_path) == {"media": 3, "1.2.840.5": 1}
    with pytest.raises(SlideError, match="CT Image Storage, not a whole-slide image"):
        open_slide(tmp_path / "r.dcm")


def test_a_folder_of_radiology_is_refused(tmp_path):
    write_dicom(tmp_path / "ct.dcm", SMALL, SOPClassUID=uid.CTImageStorage)
    with pytest.raises(Refused, match="no whole-slide image"):
        discover([tmp_path])


def test_only_ids_that_collide_take_their_folders_names(tmp_path):
    for folder in ("a/DICOM", "b/DICOM", "c/own", "d/twin"):
        write_series(tmp_path / folder, SMALL)
    for folder in "ef":
        write_dicom(tmp_path / folder / "IM0", SMALL)
    slide(tmp_path / "twin.tif", side=300)
    assert set(ids(tmp_path)) == {"a_DICOM", "b_DICOM", "own", "twin", "d_twin", "e_IM0", "f_IM0"}
    assert ids(tmp_path / "a") == {"DICOM": 2}


def test_a_series_is_joined_across_folders_but_its_copy_is_not(tmp_path):
    for factor in (1, 4):
        write_series(tmp_path / "s" / str(factor), SMALL, factors=[factor], SeriesInstanceUID="2.5")
    assert ids(tmp_path / "s") == {"1": 2}
    shutil.copytree(write_series(tmp_path / "t" / "one", SMALL), tmp_path / "t" / "two")
    assert ids(tmp_path / "t") == {"one": 2, "two": 2}


def test_an_offline_series_keeps_the_id_of_an_earlier_run(tmp_path):
    (tmp_path / "case").mkdir()
    for name in ("0.dcm", "1.dcm"):
        (tmp_path / "case" / name).symlink_to(tmp_path / "offline")
    assert ids(tmp_path, known={"case"}) == {"case": 2}
    assert ids(tmp_path) == {"0": 1, "1": 1}


def test_two_regions_of_one_series_are_both_tiled(tmp_path):
    for number, pixels in enumerate((tissue(1, 700, 700), tissue())):
        corner = item(XOffsetInSlideCoordinateSystem=9 * number, YOffsetInSlideCoordinateSystem=0)
        origin = {"TotalPixelMatrixOriginSequence": [corner]}
        write_series(tmp_path / "s", pixels, name=f"{number}-{{}}.dcm", **origin)
    tile([tmp_path / "s"], out := tmp_path / "out", workers=1)
    found = {name: (row["status"], row["width"]) for name, row in rows(out).items()}
    assert found == {"s": ("ok", 1100), "s_scene2": ("ok", 700)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": lambda corners: corners * 2}, "focal planes"),
        ({"keep": lambda corners: corners * 2, "sparse": True}, "focal planes"),
        ({"keep": lambda corners: corners[1:]}, "15 frames where its size needs 16"),
        ({"SamplesPerPixel": 1}, "not a brightfield"),
        ({"TotalPixelMatrixRows": None}, "states no TotalPixelMatrixRows"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LABEL"]}, "without a scan of tissue"),
        ({"syntax": uid.MPEG2MPML}, "MPEG2"),
    ],
)
def test_what_cannot_be_read_gets_its_cause(tmp_path, options, cause):
    with pytest.raises(SlideError, match=cause):
        whole(open_slide(write_dicom(tmp_path / "a.dcm", SMALL, **options)))


@pytest.mark.parametrize("offsets", ["basic", "none"])
@pytest.mark.parametrize("share", [0.5, 0.995])
def test_a_truncated_file_is_named_so(tmp_path, offsets, share):
    data = write_dicom(path := tmp_path / "a.dcm", SMALL, offsets=offsets).read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(SlideError, match="truncated"):
        whole(open_slide(path))


@pytest.mark.parametrize("coding", ["jpeg ycbcr", "j2k rct"])
@pytest.mark.parametrize("shrink", [1, 2])
def test_a_cut_off_frame_is_damage(tmp_path, coding, shrink):
    encode, syntax, tag = SOUND[coding]
    opened = open_slide(coded(tmp_path, lambda frame: encode(frame)[:900], syntax, tag))
    with pytest.raises(DamagedRegion):
        opened.read(Level(0, shrink, shrink), Box(100, 100, 64, 64))


def test_lossless_jpeg(tmp_path):
    def encode(frame):
        return imagecodecs.jpeg8_encode(frame, lossless=True, colorspace="RGB", outcolorspace="RGB")

    options = {"syntax": uid.JPEGLosslessSV1, "PhotometricInterpretation": "RGB"}
    path = write_dicom(tmp_path / "a.dcm", tissue(), encode=encode, **options)
    assert np.array_equal(whole(open_slide(path)), tissue())


@pytest.mark.parametrize(("kind", "first"), [("TILED_FULL", 1), ("TILED_SPARSE", 0)])
def test_frames_lie_where_their_positions_say(tmp_path, kind, first):
    path = write_dicom(tmp_path / "a.dcm", tissue(), sparse=True, keep=lambda all_: all_[::-1])
    dataset = pydicom.dcmread(path)
    dataset.DimensionOrganizationType = kind
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        frame.PlanePositionSlideSequence[0].ColumnPositionInTotalImagePixelMatrix += first - 1
        frame.PlanePositionSlideSequence[0].RowPositionInTotalImagePixelMatrix += first - 1
    dataset.save_as(path)
    assert psnr(whole(open_slide(path)), tissue()) > 33


@pytest.mark.parametrize("mpp", [0.5, 1.0])
def test_a_region_is_told_from_a_level_by_its_extent(tmp_path, mpp):
    folder = write_series(tmp_path / "s", tissue())
    write_dicom(folder / "other.dcm", tissue(1, 300, 700), mpp)
    opened = [open_slide(s.files[0], scene=s.scene) for s in discover([folder])]
    assert [each.sizes for each in opened] == [[(1100, 900), (275, 225)], [(300, 700)]]


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_level_that_is_cut_off_in_its_header_is_never_passed_over(tmp_path):
    folder = write_series(tmp_path / "s", tissue(0, 256, 256), factors=(1, 2))
    data = (finest := folder / "1.dcm").read_bytes()
    for length in range(132, 700, 7):
        finest.write_bytes(data[:length])
        [cut] = [found for found in discover([folder]) if finest in found.files]
        with pytest.raises(SlideError):
            open_slide(cut.files[0], files=cut.files)
