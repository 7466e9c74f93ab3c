import json
import shutil

import numpy as np

from formats.recipe import Tiling
from tests.support import slide, tiles_of
from toolkit.slides.discover import discover
from toolkit.slides.options import Reading
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.slide import Box
from toolkit.tiling import plan
from toolkit.tiling import request as requests
from toolkit.tiling.overview import Overview, read_window
from toolkit.tiling.step import tile


def test_overlap_least_tissue_and_sampling(tmp_path):
    path = slide(tmp_path / "a.tif", side=2240)

    def corners(name, **tiling):
        tile([path], tmp_path / name, tiling=Tiling(**tiling))
        return set(tiles_of(tmp_path / name, "a"))

    usual = corners("usual")
    assert corners("full", min_tissue=1) < usual < corners("overlapping", overlap=112)
    assert len(corners("all", min_tissue=0)) == 100
    sample = corners("sample", max_tiles=10)
    assert len(sample) == 10
    assert sample < usual


def test_regions_go_out_to_qupath_and_come_back(tmp_path):
    path = slide(tmp_path / "a.tif", side=2240)
    tile([path], tmp_path / "first")
    (tmp_path / "regions").mkdir()
    own = tmp_path / "regions" / "a.tif.geojson"
    shutil.copy(next(tmp_path.glob("first/slides/*/tissue.geojson")), own)
    reading = Reading(regions=tmp_path / "regions")
    tile([path], tmp_path / "second", reading=reading)
    assert (
        len(tiles_of(tmp_path / "second", "a").keys() ^ tiles_of(tmp_path / "first", "a").keys())
        <= 1
    )

    def square(low, high):
        return [[low, low], [high, low], [high, high], [low, high], [low, low]]

    ring = {"type": "Polygon", "coordinates": [square(0, 672), square(224, 448)]}
    own.write_text(json.dumps([{"type": "Feature", "geometry": ring}]), encoding="utf-8-sig")
    tile([path], tmp_path / "second", reading=reading)
    expected = {(x, y) for x in (0, 224, 448) for y in (0, 224, 448)} - {(224, 224)}
    assert tiles_of(tmp_path / "second", "a").keys() == expected


def test_bounds_keep_absolute_coordinates_and_shift_the_outline(tmp_path, monkeypatch):
    opened = open_slide(slide(tmp_path / "a.tif", side=2240))
    opened.bounds = Box(700, 900, 672, 448)
    monkeypatch.setattr(plan, "opened", lambda request: opened)
    monkeypatch.setattr(requests, "opened", lambda request: opened)
    request = requests.Request(discover([opened.path])[0], Tiling(), Reading(), None, None)
    level, box, _ = requests.lay_out_overview(request)
    window = read_window(opened, level, box)
    found = plan.survey(request, Overview(level, box, window[..., :3].copy(), window[..., 3] > 0))
    assert found.plan.corners.tolist() == [[x, y] for y in (900, 1124) for x in (700, 924, 1148)]
    (feature,) = json.loads(found.pictures["tissue.geojson"])["features"]
    points = np.array(feature["geometry"]["coordinates"][0])
    assert np.allclose([points.min(0), points.max(0)], [[0, 0], [672, 448]], atol=2)
