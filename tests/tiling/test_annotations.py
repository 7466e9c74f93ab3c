import json

import numpy as np
import pytest

from formats.errors import Refused
from formats.records import Record
from tests.movl.pictures import box
from toolkit.tiling.annotations import annotate


def test_annotations_label_the_tiles_that_they_cover(tmp_path):
    shapes = [box("Tumor", 80, 160), box("Stroma", 0, 500, (220, 340)), box("Ignore*", 320, 400)]
    shapes += [box("Region*", 0, 800), box(None, 640, 720)]
    (path := tmp_path / "s.geojson").write_text(json.dumps(shapes))
    details = {"extent": 80, "width": 2000, "height": 500, "bounds_x": 1000, "bounds_y": 0}
    corners = np.array([(1000 + x, 80) for x in range(0, 720, 80)])
    slide = Record(slide_id="s", details=details)
    labels = [name or None for name in annotate(path, slide, corners, {"Tumor": "t"}, "rest")]
    assert labels == ["Stroma", "t", "Stroma", "rest", None, "Stroma", None, "rest", None]
    path.write_text('{"type": "FeatureCollection"')
    with pytest.raises(Refused, match="not valid GeoJSON"):
        annotate(path, slide, corners, {}, None)
