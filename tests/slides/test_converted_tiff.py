"""Synthetic TIFF files with the traces that converters leave."""

import numpy as np
import pytest
import tifffile

from formats.errors import SlideError
from tests.slides.builders import TILED, reduced, tissue, whole
from toolkit.slides.readers.choose import open_slide

PLANES = np.moveaxis(tissue(), 2, 0)


@pytest.mark.parametrize(
    "description", ['{"shape": [900, 1100, 3]}', "ImageJ=1.11a\nimages=1\nunit=um\n"]
)
@pytest.mark.parametrize("subifds", [None, 2])
def test_libvips_gives_each_level_its_sources_description(tmp_path, description, subifds):
    options = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER", **TILED}
    options |= {"description": description, "metadata": None}
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(tissue(), subifds=subifds, **options)
        for factor in (2, 4):
            file.write(reduced(tissue(), factor), subfiletype=1, **options)
    opened = open_slide(path)
    assert (opened.mpp, opened.downsamples[0], opened.width) == ((0.5, 0.5), 1, 1100)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize(
    "storage",
    [
        {"byteorder": ">"},
        {"tile": (128, 128), "compression": "jpeg2000"},
        {"tile": (128, 128), "compression": "zlib", "planarconfig": "separate"},
    ],
    ids=["one strip", "JPEG 2000", "planar"],
)
def test_16_bit_words(tmp_path, bits, storage):
    expected = tissue()[300:600, :500]
    pixels = PLANES[:, 300:600, :500] if "planarconfig" in storage else expected
    stored = pixels.astype(np.uint16) << (bits - 8)
    tifffile.imwrite(path := tmp_path / "a.ome.tif", stored, photometric="rgb", **storage)
    assert np.abs(whole(open_slide(path)).astype(int) - expected).max() <= 1


def with_channels(path, **channels):
    metadata = {"axes": "CYX", "Channel": channels}
    tifffile.imwrite(path, PLANES, photometric="minisblack", metadata=metadata)
    return path


@pytest.mark.parametrize(
    "channels",
    [
        {"Name": ["DAPI", "FITC", "Cy5"]},
        {"Name": ["Hematoxylin", "DAB", "Residual"]},
        {"Name": ["CD3", "CD8", "DNA"], "Fluor": ["AF488", "Opal 570", "Hoechst 33342"]},
        {"ContrastMethod": ["Fluorescence"] * 3},
    ],
    ids=str,
)
def test_three_dyes_are_not_red_green_and_blue(tmp_path, channels):
    with pytest.raises(SlideError, match="a channel for each dye"):
        open_slide(with_channels(tmp_path / "a.ome.tif", **channels))


def test_an_rgb_scan_may_be_named_after_its_stain(tmp_path):
    path = with_channels(tmp_path / "a.ome.tif", Name=["DAB red", "DAB green", "DAB blue"])
    assert np.array_equal(whole(open_slide(path)), tissue())
