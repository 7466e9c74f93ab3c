import pytest
from PIL import Image

from formats.errors import Refused
from formats.recipe import Tiling
from tests.support import checksums, rows, slide
from toolkit.slides.options import Reading
from toolkit.slides.synthetic import draw_slide
from toolkit.tiling.step import tile


def test_only_what_changed_is_redone(tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    for seed, name in enumerate("ab"):
        slide(folder / f"{name}.tif", seed=seed)
    Image.fromarray(draw_slide(900, 0)).save(folder / "c.png")
    assert len(tile([folder], out).failures) == 1
    assert tile([folder], out, reading=Reading(slide_mpp=0.5)).skipped == 2
    assert tile([folder], out, reading=Reading(slide_mpp=0.25)).skipped == 2
    assert rows(out)["c"]["extent"] == 448

    folder = folder.rename(tmp_path / "mounted-elsewhere")
    before, reading = checksums(out), Reading(slide_mpp=0.25, mpp_table=tmp_path / "scales.csv")
    reading.mpp_table.write_text("slide_id,mpp\nb,0.25\n")
    slide(folder / "d.tif")
    assert tile([folder], out, reading=reading, workers=1).skipped == 2
    assert [name for name in "abc" if checksums(out)[name] != before[name]] == ["b"]
    slide(folder / "a.tif", seed=9)
    assert tile([folder], out, reading=reading).skipped == 3

    before = checksums(out)
    with pytest.raises(Refused, match=r"tiling.size: 224 in .*; 256 in this call"):
        tile([folder], out, tiling=Tiling(size=256))
    assert checksums(out) == before
