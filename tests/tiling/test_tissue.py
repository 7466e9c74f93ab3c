import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from toolkit.tiling.tissue import find_tissue, is_fluorescence


def detect(path):
    pixels = np.asarray(Image.open(path).convert("RGB"))
    return find_tissue(pixels, 20_000 / pixels.shape[1]).tissue


def share(mask, left, top, right, bottom):
    """The share of tissue in a box given in percent of the picture."""
    height, width = mask.shape
    rows = slice(top * height // 100, bottom * height // 100)
    return mask[rows, left * width // 100 : right * width // 100].mean()


@pytest.mark.parametrize(
    ("name", "tissue"),
    [
        ("pen_red", (25, 25, 75, 65)),
        ("pen_green", (42, 20, 62, 42)),
        ("coverslip_edge", (22, 40, 55, 75)),
    ],
)
def test_artefacts_on_glass_go_and_the_tissue_stays(data, name, tissue):
    folder = data / "overviews" / "marked"
    mask, artefact = (
        detect(folder / f"{name}.png"),
        np.array(Image.open(folder / f"{name}_mask.png")),
    )
    if name == "coverslip_edge":
        artefact[len(artefact) * 45 // 100 : len(artefact) * 75 // 100] = False  # over tissue there
    assert mask[artefact].mean() < 0.1
    assert share(mask, *tissue) > 0.98


# Model-labelled boxes.
@pytest.mark.parametrize(
    ("name", "tissue", "not_tissue"),
    [
        ("faint/21-rgb.png", (20, 45, 45, 62), (0, 85, 100, 100)),
        ("faint/424-rgb.png", (66, 70, 76, 74), (0, 0, 100, 55)),
        ("faint/Rat-Kidney_PanCytokeratin.jpg", (35, 12, 85, 58), (0, 80, 15, 100)),
        ("faint/Izd2-29-041-w35_proSPC.jpg", (25, 30, 80, 75), None),
        ("faint/tma_spots.jpeg", (7, 45, 9, 46), (0, 0, 100, 35)),
        ("lymph-node/normal_001.jpg", (66, 49, 71, 54), (0, 0, 100, 30)),
        ("lymph-node/normal_021.jpg", (32, 23, 36, 24), (0, 35, 100, 100)),
        ("lymph-node/normal_041.jpg", (55, 47, 68, 50), (0, 0, 100, 35)),
        ("lymph-node/normal_061.jpg", (22, 35, 30, 42), (0, 0, 100, 22)),
        ("lymph-node/normal_081.jpg", (12, 55, 25, 60), (0, 0, 100, 28)),
        ("lymph-node/normal_102.jpg", (64, 35, 88, 62), (0, 0, 50, 28)),
        ("lymph-node/normal_122.jpg", (55, 50, 75, 56), (0, 75, 20, 100)),
        ("lymph-node/normal_142.jpg", (14, 66, 28, 80), (40, 0, 58, 100)),
        ("marked/slide-pen.png", (42, 42, 66, 62), (73, 8, 78, 11)),
        ("marked/wsi-blue-pen.png", (45, 20, 58, 45), (88, 75, 94, 100)),
    ],
)
def test_faint_fatty_and_ihc_tissue_stays_and_the_rest_goes(data, name, tissue, not_tissue):
    mask = detect(data / "overviews" / name)
    assert share(mask, *tissue) > 0.95
    assert not not_tissue or share(mask, *not_tissue) < 0.01


@pytest.mark.parametrize("name", ["OS-1-detail.ome.tif", "OS-2-ndpi.ome.tif"])
def test_tissue_from_edge_to_edge_stays(data, name):
    pixels = tifffile.imread(data / "slides" / name)[::4, ::4]
    assert find_tissue(np.ascontiguousarray(pixels), 0.9).tissue.mean() > 0.95


def glass(colour=(238, 236, 240)):
    noise = np.random.default_rng(0).normal(0, 1, (600, 600, 3))
    return (colour + noise).astype(np.uint8)


@pytest.mark.parametrize("colour", [(238, 236, 240), (200, 200, 200), (236, 222, 236)])
def test_glass_and_unscanned_black_are_no_tissue(colour):
    pixels = glass(colour)
    pixels[:, :450] = 0
    assert not is_fluorescence(pixels)
    assert not find_tissue(pixels, 16).tissue.any()


def test_glass_between_the_tissue_and_the_edge_is_no_tissue():
    pixels = glass()
    grain = np.random.default_rng(1).normal(0, 12, (295, 295, 1))
    pixels[5:300, 5:300] = np.add((180, 100, 170), grain).clip(0, 255)
    mask = find_tissue(pixels, 16).tissue
    assert mask[6:299, 6:299].all()
    assert not mask[:4].any()
    assert not mask[:, :4].any()


@pytest.mark.parametrize("colour", [(70, 170, 150), (50, 100, 200), (200, 30, 50)])
def test_a_biopsy_in_a_pen_colour_stays_and_the_pen_goes(colour):
    pen, biopsy = glass(), glass()
    cv2.line(pen, (100, 100), (500, 500), colour, 60)
    grain = np.random.default_rng(1).normal(0, 12, (600, 600, 1))
    stroke = (pen == colour).all(2)
    biopsy[stroke] = (colour + grain).clip(0, 255)[stroke]
    assert not find_tissue(pen, 16).tissue.any()
    assert find_tissue(biopsy, 16).tissue[stroke].mean() > 0.95


def test_the_shadow_along_a_side_goes_and_grey_tissue_stays():
    pixels, rng = glass().astype(float), np.random.default_rng(1)
    pixels[:30] *= np.linspace(0.5, 0.9, 30)[:, None, None] + rng.normal(0, 0.03, (30, 600, 1))
    pixels[300:, 100:400] *= rng.normal(0.8, 0.03, (300, 300, 1))
    mask = find_tissue(pixels.astype(np.uint8), 16).tissue
    assert not mask[:280].any()
    assert mask[302:, 102:398].all()


def test_a_smooth_pale_section_does_not_pass_for_uneven_glass():
    pixels = np.full((600, 600, 3), 240, np.uint8)
    cv2.circle(pixels, (300, 300), 220, (234, 234, 236), -1)
    mask = find_tissue(pixels, 16).tissue
    assert mask[200:400, 200:400].all()
    assert not mask[:60].any()
