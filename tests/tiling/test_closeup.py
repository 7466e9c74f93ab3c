"""Whole slides at 2 mpp, drawn from noise, on which the overview alone cannot decide."""

import cv2
import numpy as np
import pytest

from formats.dataset import Dataset
from tests.support import rows
from toolkit.report.slides import by_concern
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.synthetic import write_slide
from toolkit.tiling.overview import Overview, layout
from toolkit.tiling.plan import detect
from toolkit.tiling.tissue import find_tissue
from toolkit.workflows.tile import tile

SIDE, MPP = 2048, 2
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE] * MPP
CORES = np.hypot(ROWS % 800 - 400, COLUMNS % 800 - 400) < 100
ISLAND = np.hypot(ROWS - 2000, COLUMNS - 2000) < 900
RING = np.abs(np.hypot(ROWS - 2000, COLUMNS - 2000) - 1500) < 200
GREY, GREEN, PINK = np.array([(1, 1, 1), (1.6, 0.6, 0.85), (0.3, 1.3, 0.6)], np.float32)


def cells():
    """Absorbance with a mean of 1, in grains of 8 µm that even out over each 16 µm."""
    grains = np.random.default_rng(0).choice([-1, 1], (SIDE // 8,) * 2)
    return (1 + np.kron(grains, np.kron([[1, -1], [-1, 1]], np.ones((4, 4))))).astype(np.float32)


def write(path, *layers):
    absorbance = sum(amount[..., None] * stain for amount, stain in layers)
    pixels = cv2.convertScaleAbs(240 * np.exp(-absorbance))
    write_slide(path, pixels, MPP, compression=None)
    return path


def with_and_without_looks(path):
    slide = open_slide(path)
    level, box, _ = layout(slide, MPP)
    pixels = slide.read(level, box)
    view = Overview(level, box, pixels, np.zeros(pixels.shape[:2], bool))
    return detect(slide, view, MPP), find_tissue(pixels, MPP * level.downsample)


def kept(found, where):
    return found.tissue[where[4::8, 4::8]].mean()


@pytest.mark.parametrize("stain", [0.04 * GREY, 0.4 * GREEN], ids=["pale", "like ink"])
def test_fragments_with_cells_are_kept_and_their_smooth_twins_are_not(tmp_path, stain):
    looked, blind = with_and_without_looks(write(tmp_path / "a.tif", (CORES * cells(), stain)))
    assert kept(looked, CORES) > 0.85 and looked.tissue.mean() < 2 * CORES.mean()
    assert kept(blind, CORES) < 0.1 and blind.left_out_share > 0.9
    smooth, _ = with_and_without_looks(write(tmp_path / "b.tif", (CORES, stain)))
    assert not smooth.tissue.any()


@pytest.mark.parametrize("stain", [PINK, GREEN], ids=["pink", "like ink"])
def test_a_smear_of_cell_clusters_is_kept(tmp_path, stain):
    clusters = np.hypot(ROWS % 500 - 250, COLUMNS % 500 - 250) < 40
    looked, blind = with_and_without_looks(write(tmp_path / "a.tif", (clusters * cells(), stain)))
    centres = np.hypot(ROWS % 500 - 250, COLUMNS % 500 - 250) < 16
    assert kept(looked, centres) > 0.85 and kept(blind, centres) < 0.5


def test_spatter_beside_a_section_is_no_smear(tmp_path):
    distance = np.hypot(ROWS - 2000, COLUMNS - 2000)
    spatter = (np.hypot(ROWS % 500 - 250, COLUMNS % 500 - 250) < 40) & (distance > 1700)
    blurred = cv2.GaussianBlur(spatter.astype(np.float32), (0, 0), 5)
    path = write(tmp_path / "a.tif", ((distance < 1300) * cells(), 0.5 * PINK), (blurred, GREEN))
    assert kept(with_and_without_looks(path)[0], spatter) == 0


def test_an_even_sheet_of_cells_is_not_taken_for_glass(tmp_path):
    looked, blind = with_and_without_looks(write(tmp_path / "a.tif", (cells(), 0.1 * GREY)))
    assert looked.tissue.all() and not blind.tissue.any()


def test_uneven_light_is_no_tissue(tmp_path):
    shading = (np.hypot(ROWS - 2000, COLUMNS - 2000) / 2900) ** 2
    looked, _ = with_and_without_looks(write(tmp_path / "a.tif", (shading, 0.12 * GREY)))
    assert not looked.tissue.any()


def test_what_is_left_out_is_recorded_and_shown_first(tmp_path):
    tissue = (ISLAND * cells(), 0.5 * PINK)
    write(tmp_path / "in" / "clean.tif", tissue)
    write(tmp_path / "in" / "marked.tif", tissue, (RING, GREEN))
    tile(tmp_path / "in", out := tmp_path / "out", mpp=MPP, max_tiles=4)
    clean, marked = (rows(out)[name] for name in ("clean", "marked"))
    assert clean["left_out_share"] < 0.01
    assert marked["left_out_mm2"] == pytest.approx(RING.sum() * (MPP / 1000) ** 2, rel=0.15)
    assert marked["left_out_share"] == pytest.approx(RING.sum() / (RING | ISLAND).sum(), abs=0.05)
    (first, remark), (_, nothing) = by_concern(list(Dataset(out).records.values()))
    assert (first.slide_id, "was left out" in remark, nothing) == ("marked", True, "")


def test_a_slide_says_when_most_of_it_was_left_out(tmp_path, caplog):
    write(tmp_path / "in" / "pen.tif", (RING, GREEN))
    tile(tmp_path / "in", out := tmp_path / "out", mpp=MPP)
    assert rows(out)["pen"]["status"] == "empty"
    for told in (rows(out)["pen"]["message"], caplog.text):
        assert "100% of what is not glass was taken for pen or dirt" in told
