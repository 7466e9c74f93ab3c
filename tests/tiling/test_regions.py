import gzip
import json
import zipfile

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from formats.errors import Refused, SlideError
from formats.records import Record
from tests.support import rows, slide, tiles_of
from toolkit.tiling.annotations import annotate
from toolkit.tiling.region_files import find_regions
from toolkit.tiling.regions import outline
from toolkit.tiling.shapes import check_within, read_shapes
from toolkit.workflows.tile import tile


def square(low, high):
    return [[low, low], [high, low], [high, high], [low, high]]


def feature(points, name=None, **properties):
    geometry = {"type": "Polygon", "coordinates": [[*points, points[0]]]}
    properties["classification"] = name and {"name": name}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def asap(*groups):
    def annotation(group, points):
        # Out of order, and with decimal commas.
        listed = [f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(points)]
        inner = f"<Coordinates>{''.join(listed[1::2] + listed[::2])}</Coordinates>"
        return f'<Annotation Type="Polygon" PartOfGroup="{group}">{inner}</Annotation>'

    annotations = "".join(annotation(*group) for group in groups)
    return f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"


def imagescope(layer, *regions):
    def region(attributes, points):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"

    inner = f"<Regions>{''.join(region(*each) for each in regions)}</Regions>"
    return f'<Annotations><Annotation Id="1" Name="{layer}">{inner}</Annotation></Annotations>'


OUTER, INNER = square(0, 672), square(224, 448)
XML_RINGS = {
    "asap": asap(("Tumor", OUTER), ("Exclusion", INNER)),
    "imagescope": imagescope("Tumor", ('Type="0"', OUTER), ('Type="1" NegativeROA="1"', INNER)),
}


def areas(path, text, bounds_corner=(0, 0)):
    text = text if isinstance(text, str | bytes) else json.dumps(text)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    shapes = read_shapes(path, bounds_corner)
    return [(s.name, round(s.polygon.area)) for s in shapes]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 999), st.floats(0.1, 0.9), st.sampled_from([1, 4.0003, 64]))
def test_an_outline_is_valid_and_holds_every_pixel_of_its_mask(seed, density, downsample):
    mask = np.random.default_rng(seed).random((14, 17)) < density
    features = json.loads(outline(mask, downsample, np.zeros(2), (0, 0)))["features"]
    whole = shapely.MultiPolygon([shapely.geometry.shape(each["geometry"]) for each in features])
    assert whole.is_valid, shapely.is_valid_reason(whole)
    assert shapely.contains_xy(whole, (np.argwhere(mask)[:, ::-1] + 0.5) * downsample).all()


def test_every_format_gives_the_same_tiles(tmp_path):
    files = {f"{name}.xml": text for name, text in XML_RINGS.items()}
    files["qupath.geojson"] = json.dumps([feature(INNER, "Ignore*"), feature(OUTER, "Tumor")])
    for name, text in files.items():
        slide(tmp_path / "in" / f"{name.split('.')[0]}.tif")
        (tmp_path / "in" / name).write_text(text)
    tile(tmp_path / "in", tmp_path / "out", regions=tmp_path / "in")
    ring = {(x, y) for x in (0, 224, 448) for y in (0, 224, 448)} - {(224, 224)}
    for name in ("asap", "imagescope", "qupath"):
        assert tiles_of(tmp_path / "out", name).keys() == ring


@pytest.mark.parametrize("min_tissue", [0, 0.25])
def test_a_file_that_only_ignores_is_taken_from_the_detected_tissue(tmp_path, min_tissue):
    for name in "ab":
        slide(tmp_path / "in" / f"{name}.tif")
    ignored = [[448, 448], [790, 448], [790, 672], [448, 672]]  # a tile and a half
    (regions := tmp_path / "a.geojson").write_text(json.dumps([feature(ignored, "Ignore*")]))
    tile(tmp_path / "in", out := tmp_path / "out", regions=regions, min_tissue=min_tissue)
    assert tiles_of(out, "a").keys() == tiles_of(out, "b").keys() - {(448, 448), (672, 448)}
    assert [rows(out)[name]["tissue_source"] for name in "ab"] == ["regions", "detected"]


@pytest.mark.parametrize("program", XML_RINGS)
def test_xml_labels_tiles_and_counts_from_the_images_corner(tmp_path, program):
    (path := tmp_path / "s.xml").write_text(XML_RINGS[program])
    details = {"extent": 224, "width": 2000, "height": 2000, "bounds_x": 900, "bounds_y": 900}
    corners = np.array([(0, 0), (224, 224), (1120, 1120)])
    labels = annotate(path, Record(slide_id="s", details=details), corners, {}, "rest")
    assert labels[::2] == ["Tumor", "rest"]
    assert labels[1] != "Tumor"


@pytest.mark.parametrize(
    "computed",
    [
        feature(INNER, "Stroma", objectType="tile"),
        feature(INNER, "Stroma", objectType="detection"),
        feature(INNER, "Stroma", object_type="cell"),
        feature(INNER, "Stroma") | {"id": "PathTileObject"},
    ],
)
def test_what_a_classifier_made_is_no_annotation(tmp_path, computed):
    path = tmp_path / "s.geojson"
    assert areas(path, [feature(OUTER, "Tumor"), computed]) == [("Tumor", 672**2)]
    with pytest.raises(SlideError, match="no annotation that encloses an area"):
        areas(path, [computed])


def test_ellipses_arrows_islands_and_lines_that_cross_themselves(tmp_path):
    path, corners = tmp_path / "s.xml", [[0, 0], [200, 100]]
    drawn = imagescope("", ('Type="2" Text="Duct"', corners), ('Type="3"', corners))
    assert areas(path, drawn) == [("Duct", pytest.approx(np.pi * 100 * 50, rel=0.01))]
    nested = asap(("_0", OUTER), ("_2", INNER), ("_1", square(300, 400)))
    assert areas(path, nested) == [("_0", 672**2 - 224**2), ("_1", 100**2)]
    assert areas(path, asap(("None", [[0, 0], [10, 10], [10, 0], [0, 10]]))) == [("", 25)] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.xml", "<Annotations><Annotation>"),
        ("s.xml", "<OME/>"),
        ("s.xml", asap(("Tumor", [[0, 0], [1, "nan"], [2, 0]]))),
        ("s.xml", '<?xml version="1.0" encoding="none"?><Annotations/>'),
        ("s.geojson", "[1]"),
        ("s.geojson.gz", "[]"),
        ("s.geojson.gz", gzip.compress(b"[]", mtime=0)[:-5]),
        ("s.geojson.zip", "[]"),
        ("s.geojson", '{"type": "Polygon", "coordinates": [[0, 1, 2]]}'),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, text):
    with pytest.raises(SlideError, match=f"{name} is not valid"):
        areas(tmp_path / name, text)


def test_geojson_goes_before_xml_and_two_of_a_kind_are_refused(tmp_path):
    for name in ("a.xml", "a.geojson", "b.XML"):
        (tmp_path / name).touch()
    assert find_regions(tmp_path) == {"a": tmp_path / "a.geojson", "b": tmp_path / "b.XML"}
    (tmp_path / "a.svs.geojson").touch()
    with pytest.raises(Refused, match="for the same slide"):
        find_regions(tmp_path)


def test_qupaths_compressed_exports_are_found_and_read(tmp_path, caplog):
    text = json.dumps([feature(INNER, "Tumor")])
    (tmp_path / "a.svs.geojson.gz").write_bytes(gzip.compress(text.encode()))
    for name, member in (("b.zip", "b.geojson"), ("a.zip", "a.svs")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, text)
    (tmp_path / "drafts").mkdir()
    (tmp_path / "drafts" / "c.xml").touch()
    found = {name: read_shapes(file, (0, 0)) for name, file in find_regions(tmp_path).items()}
    assert {name: [s.name for s in own] for name, own in found.items()} == {
        "a": ["Tumor"],
        "b": ["Tumor"],
    }
    assert "are not used: drafts" in caplog.text


@pytest.mark.parametrize(
    ("name", "encoding", "declared"),
    [
        ("Nécrose", "cp1252", None),
        ("Nécrose", "cp1252", "UTF-8"),
        ("Nécrose", "utf-8-sig", "UTF-8"),
        ("Nécrose", "utf-16", "UTF-16"),
        ("肿瘤", "gb2312", "GB2312"),
    ],
)
def test_names_survive_the_encodings_of_windows(tmp_path, name, encoding, declared):
    head = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    xml = head + imagescope(name, ('Type="0"', INNER))
    assert areas(tmp_path / "s.xml", xml.encode(encoding)) == [(name, 224**2)]
    if name == "Nécrose":
        text = json.dumps([feature(INNER, name)], ensure_ascii=False)
        assert areas(tmp_path / "s.geojson", text.encode(encoding)) == [(name, 224**2)]


def test_no_exclusion_is_lost_in_a_subgroup_or_beside_a_ruler(tmp_path):
    groups = '<Group Name="a" PartOfGroup="b"/><Group Name="b" PartOfGroup="Exclusion"/>'
    nested = asap(("Tumor", OUTER), ("a", INNER)).replace(
        "</ASAP", f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP"
    )
    path = tmp_path / "s.xml"
    assert areas(path, nested) == [("Tumor", 672**2 - 224**2)]
    path.write_text(imagescope("", ('Type="4"', OUTER[:2]), ('NegativeROA="1"', INNER)))
    assert [shape.role for shape in read_shapes(path, (0, 0))] == ["ignore"]


def test_regions_of_another_slide_or_scale_are_refused_and_an_overshoot_is_not(tmp_path):
    def check(*polygons):
        path.write_text(json.dumps([feature(points, "Tumor") for points in polygons]))
        check_within(path, read_shapes(path, (0, 0)), 1000, 1000)

    path = tmp_path / "s.geojson"
    check(square(-2000, 3000))
    check([[500, 500], [1200, 600], [600, 1200]])
    check(OUTER, square(1100, 1150))
    for wrong in ([[800, 800], [1900, 900], [900, 1900]], square(1100, 1500)):
        with pytest.raises(SlideError, match="lies outside the slide"):
            check(OUTER, wrong)
    record = Record(slide_id="s", details={"extent": 224, "width": 1000, "height": 1000})
    with pytest.raises(Refused, match="lies outside the slide"):
        annotate(path, record, np.zeros((1, 2)), {}, "normal")
    with pytest.raises(SlideError, match="no point beyond 1"):
        check(square(0.1, 0.9))


def test_an_xml_file_without_regions_does_not_empty_its_slide(tmp_path):
    slide(tmp_path / "in" / "a.tif")
    (tmp_path / "in" / "a.xml").write_text(imagescope(""))
    (failure,) = tile(tmp_path / "in", tmp_path / "out", regions=tmp_path / "in").failures
    assert "holds no region" in failure.message
