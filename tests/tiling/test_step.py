import shutil

import numpy as np
import openslide
import pytest
import tifffile
import webdataset
from PIL import Image, ImageCms

from formats.recipe import Recipe, Tiling
from formats.verify import verify
from tests.support import damage_tiles, psnr, rows, slide, tiles_of
from toolkit.slides.options import Reading
from toolkit.slides.synthetic import draw_slide, write_slide
from toolkit.tiling.step import tile

PNG = Tiling(codec="png")


@pytest.fixture(scope="module")
def real_tiles(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "tiles"
    tile([data / "slides"], out, reading=Reading(slide_mpp=0.5))
    return out


def test_a_real_mixed_folder(real_tiles):
    found = rows(real_tiles)
    assert {name: (row["status"], row["mpp_source"]) for name, row in found.items()} == {
        "CropBreastSlide": ("ok", "option"),
        "OS-1-detail": ("ok", "metadata"),
        "OS-2-ndpi": ("ok", "metadata"),
        "cmu-1-small-region": ("ok", "metadata"),
        "tcga-cr-7395-01a-01-ts1": ("ok", "option"),
        "dicom-series": ("empty", "metadata"),
        "multi_frame_jpeg_camelyon_challenge_image": ("failed", None),
        "test3-DAPI-2-(387)": ("failed", None),
    }
    assert "too coarse" in found["multi_frame_jpeg_camelyon_challenge_image"]["message"]
    assert "not a brightfield" in found["test3-DAPI-2-(387)"]["message"]
    assert [found[name]["n_tiles"] for name in ("OS-1-detail", "OS-2-ndpi")] == [4, 16]
    assert verify(real_tiles) == []


def test_no_free_text_or_label_leaves_the_slide(real_tiles):
    files = [path for path in real_tiles.rglob("*") if path.is_file()]
    assert not any(b"CPAPERIOCS" in path.read_bytes() for path in files)
    overlay = Image.open(next(real_tiles.glob("slides/cmu*/overlay.jpg")))
    assert overlay.width / overlay.height == pytest.approx(2220 / 2967, abs=0.01)
    assert {path.name for path in files if path.suffix == ".jpg"} == {"overlay.jpg"}


def test_stock_webdataset_reads_the_shards(real_tiles):
    shards = [str(path) for path in real_tiles.rglob("*.tar")]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    assert len({sample["__key__"] for sample in samples}) == len(samples)
    for name, row in rows(real_tiles).items():
        assert sum(sample["json"]["slide_id"] == name for sample in samples) == row["n_tiles"]
    assert {sample["jpg"].size for sample in samples} == {(224, 224)}


@pytest.mark.parametrize("reader", ["tifffile", "openslide", "cucim"])
def test_tiles_match_a_plain_resize_of_level_0(data, tmp_path, reader):
    source = tifffile.imread(data / "slides" / "OS-2-ndpi.ome.tif")
    scales = [0.1230, 0.2271, 0.2527, 0.2750, 0.3450, 0.4990, 0.5040]
    for mpp in scales:
        write_slide(tmp_path / "in" / f"{mpp}.tif", source[:1880, :1880], mpp)
    tile([tmp_path / "in"], tmp_path / "out", tiling=PNG, reading=Reading(reader=reader))
    for mpp in scales:
        extent = rows(tmp_path / "out")[str(mpp)]["extent"]
        assert extent * mpp == pytest.approx(112, rel=0.0025)
        whole = openslide.OpenSlide(tmp_path / "in" / f"{mpp}.tif")
        tiles = tiles_of(tmp_path / "out", str(mpp))
        assert len(tiles) >= 4
        for corner, pixels in list(tiles.items())[::3]:
            region = whole.read_region(corner, 0, (extent, extent)).convert("RGB")
            assert psnr(pixels, np.asarray(region.resize((224, 224), Image.LANCZOS))) > 31, mpp


def test_each_bad_file_affects_itself_alone(tmp_path):
    folder = tmp_path / "in"
    good = slide(folder / "00.1 good.tif", side=2240)
    for name in ("scratched", "ruined", "bad-overview"):
        shutil.copy(good, folder / f"{name}.tif")
    damage_tiles(folder / "scratched.tif", [40])
    damage_tiles(folder / "ruined.tif", range(27, 54))
    damage_tiles(folder / "bad-overview.tif", range(9), page=1)
    (folder / "truncated.tif").write_bytes(good.read_bytes()[:200_000])
    (folder / "text.svs").write_text("no slide")
    (folder / "nothing.ndpi").touch()
    (folder / "text.dcm.dcm").write_text("no slide")
    write_slide(folder / "glass.tif", np.full((900, 900, 3), 240, np.uint8), 0.5)
    Image.fromarray(draw_slide(600, 0)).save(folder / "unscaled.png")
    slide(folder / "coarse.tif", mpp=2)

    summary = tile([folder], out := tmp_path / "out")
    causes = {
        "ruined": "cannot be decoded",
        "truncated": "truncated",
        "text": "not a slide",
        "text.dcm": "not a slide",
        "nothing": "not a slide",
        "unscaled": "--slide-mpp",
        "coarse": "--allow-enlarging",
    }
    assert {record.slide_id for record in summary.failures} == causes.keys()
    for record in summary.failures:
        assert causes[record.slide_id] in record.message
        assert record.slide_id in record.message
    assert rows(out)["glass"]["status"] == "empty"
    assert not list(out.glob("slides/ruined*/*.tar"))

    clean, scratched = tiles_of(out, "00.1 good"), tiles_of(out, "scratched")
    assert clean.keys() - scratched.keys() == {(x, y) for x in (896, 1120) for y in (896, 1120)}
    assert all(np.array_equal(pixels, clean[corner]) for corner, pixels in scratched.items())
    assert rows(out)["scratched"]["dropped_tiles"] == 4
    assert len(tiles_of(out, "bad-overview").keys() ^ clean.keys()) <= 1


def test_damage_is_counted_in_a_slide_without_a_pyramid(tmp_path):
    options = {"tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(path := tmp_path / "a.tif", draw_slide(2240, 0), **options)
    damage_tiles(path, range(27, 54))
    (failure,) = tile([path], tmp_path / "out", reading=Reading(slide_mpp=0.5)).failures
    assert "cannot be decoded" in failure.message


def test_the_colour_profile_is_applied_only_when_asked(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    profile[red], profile[green] = profile[green], profile[red]  # a scanner with swapped primaries
    path = slide(tmp_path / "a.tif", iccprofile=bytes(profile))
    tile([path], tmp_path / "scanner", tiling=PNG)
    tile([path], tmp_path / "srgb", tiling=Tiling(codec="png", colour="srgb"))
    raw, managed = (tiles_of(tmp_path / name, "a")[448, 448] for name in ("scanner", "srgb"))
    assert np.array_equal(raw, tifffile.imread(path)[448:672, 448:672])
    assert np.abs(managed[..., [1, 0, 2]].astype(int) - raw).max() <= 2
    assert Recipe(tiling=PNG).fingerprint()["colour"] == "scanner"
