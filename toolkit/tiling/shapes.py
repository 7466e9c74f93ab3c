"""The one reader of drawn regions: QuPath's GeoJSON, and ASAP's and ImageScope's XML."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import Polygon, affinity
from shapely.errors import ShapelyError

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.slides.slide import MAX_SIDE
from toolkit.tiling.region_files import DAMAGE, is_xml, read_json, read_xml

Role = Literal["class", "frame", "ignore"]

# QuPath's names for what a classifier made, from 0.3 on and before.
_COMPUTED = {"tile", "detection", "cell", "PathTileObject", "PathDetectionObject", "PathCellObject"}
_TMA_CORES = {"tmaCore", "tma_core", "TMACoreObject"}
_FRAME = "Region*"  # QuPath's class for a mere frame. Its other starred classes mean "ignore".
_ASAP_EXCLUSIONS = {"_2", "exclusion"}  # as CAMELYON16 names the normal tissue inside a tumour
_ASAP_WITHOUT_AREA = {"Dot", "PointSet", "Measurement"}
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"  # ImageScope's other types are arrows and rulers
_MOST_OUTSIDE = 0.1  # of the drawn area


@dataclass(frozen=True)
class Shape:
    """A polygon in absolute level-0 pixels, outer ring first. `name` is "" if it has no class."""

    name: str
    role: Role
    rings: list[Array]

    @property
    def polygon(self) -> Polygon:
        return Polygon(self.rings[0], self.rings[1:])


# An object of the file: its class, its role, and its polygons, of which it may have none.
_Drawn = tuple[str, Role, list[Polygon]]


def read_shapes(path: Path, bounds_corner: tuple[float, float]) -> list[Shape]:
    """QuPath counts from `bounds_corner`. ASAP and ImageScope count from the image's corner."""
    try:
        drawn = list(_from_xml(read_xml(path)) if is_xml(path) else _from_geojson(read_json(path)))
    except (*DAMAGE, TypeError, AttributeError, ShapelyError) as error:
        kind, program = ("XML", "ASAP or ImageScope") if is_xml(path) else ("GeoJSON", "QuPath")
        raise SlideError(
            f"{path} is not valid {kind} ({error!r}). Export the annotations from {program} again."
        ) from error
    except OSError as error:
        raise SlideError(f"{path} cannot be read ({error.strerror}). Restore it.") from error
    if _in_fractions([part for _, _, polygons in drawn for part in polygons]):
        raise SlideError(f"{path} has no point beyond 1. Give its points in level-0 pixels.")
    shift = (0, 0) if is_xml(path) else bounds_corner
    shapes = [
        Shape(name, role, [np.add(ring.coords, shift) for ring in (part.exterior, *part.interiors)])
        for name, role, polygons in drawn
        for part in polygons
    ]
    if drawn and not shapes:
        raise SlideError(
            f"{path} has no annotation that encloses an area. Tiles, detections, points and lines "
            "do not count. Export the drawn annotations, or remove the file."
        )
    return shapes


def check_within(path: Path, shapes: list[Shape], width: float, height: float) -> None:
    """Regions that miss the image were drawn on another slide, or on a finer copy of this one."""
    image, total, outside = shapely.box(0, 0, width, height), 0.0, 0.0
    for polygon in (shape.polygon for shape in shapes):
        inside = polygon.intersection(image).area
        total += inside
        # A box is often dragged well past the image's edge, and a freehand line a little.
        is_box = polygon.area >= 0.999 * polygon.envelope.area
        if inside < polygon.area / 2 and not (is_box and inside):
            outside += polygon.area - inside
    if outside > _MOST_OUTSIDE * (total + outside):
        raise SlideError(
            f"{path} lies outside the slide, wholly or in part. Give its points in level-0 pixels "
            f"of this slide, which has {width:,.0f} × {height:,.0f}."
        )


def _in_fractions(polygons: list[Polygon]) -> bool:
    return bool(polygons) and bool(np.abs(shapely.total_bounds(polygons)).max() <= 1)


def _from_geojson(node: Any) -> Iterator[_Drawn]:
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _from_geojson(child)
        return
    properties = node.get("properties") or {}
    stated = (properties.get(key) for key in ("objectType", "object_type", "type"))
    kind = str(next(filter(None, stated), node.get("id")))
    given = properties.get("classification") or {}
    name = (
        given if isinstance(given, str) else given.get("name") or ": ".join(given.get("names", []))
    )
    role: Role = "class"
    if name == _FRAME or kind in _TMA_CORES:
        role = "frame"
    elif any(part.endswith("*") for part in name.split(": ")):
        role = "ignore"
    counts = kind not in _COMPUTED and not properties.get("isMissing")
    yield name, role, list(_geojson_polygons(node)) if counts else []
    yield from _from_geojson(properties.get("childObjects") or [])


def _geojson_polygons(node: Any) -> Iterator[Polygon]:
    if node["type"] == "Polygon":
        yield from _polygons(*node["coordinates"])
    elif node["type"] == "MultiPolygon":
        for rings in node["coordinates"]:
            yield from _polygons(*rings)
    else:  # points and lines enclose nothing
        for child in filter(None, [node.get("geometry"), *node.get("geometries", [])]):
            yield from _geojson_polygons(child)


def _from_xml(root: Element) -> Iterator[_Drawn]:
    if root.tag == "ASAP_Annotations":
        excluded, annotations = _asap_exclusions(root), root.iterfind("Annotations/Annotation")
        yield from _cut_out([_asap(each, excluded) for each in annotations])
    elif root.tag == "Annotations":
        for layer in root.iterfind("Annotation"):
            yield from _cut_out([_imagescope(layer, each) for each in layer.iter("Region")])
    else:
        raise ValueError(f"<{root.tag}> is neither <ASAP_Annotations> nor <Annotations>")


def _asap_exclusions(root: Element) -> set[str]:
    """The groups that exclude, in lower case, with the groups within them."""
    parents = {
        group.get("Name", "").lower(): group.get("PartOfGroup", "").lower()
        for group in root.iterfind("AnnotationGroups/Group")
    }
    excluded = set(_ASAP_EXCLUSIONS)
    while within := {name for name, parent in parents.items() if parent in excluded} - excluded:
        excluded |= within
    return excluded


def _asap(annotation: Element, excluded: set[str]) -> _Drawn:
    group = annotation.get("PartOfGroup", "None")
    ordered = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
    polygons = [] if annotation.get("Type") in _ASAP_WITHOUT_AREA else _polygons(_points(ordered))
    role: Role = "ignore" if group.lower() in excluded else "class"
    return "" if group == "None" else group, role, polygons


def _imagescope(layer: Element, region: Element) -> _Drawn:
    values = [attribute.get("Value") for attribute in region.iter("Attribute")]
    names = filter(None, [layer.get("Name"), region.get("Text"), *values])
    kind, points = region.get("Type", _FREEHAND), _points(list(region.iter("Vertex")))
    polygons = []
    if kind in (_RECTANGLE, _ELLIPSE) and len(points) == 2:
        (left, right), (top, bottom) = np.sort(points, axis=0).T
        outline = shapely.box(left, top, right, bottom)
        if kind == _ELLIPSE:
            outline = affinity.scale(outline.centroid.buffer(0.5), right - left, bottom - top)
        polygons = _polygons(shapely.get_coordinates(outline))
    elif kind in (_FREEHAND, _RECTANGLE, _ELLIPSE):
        polygons = _polygons(points)
    role: Role = "ignore" if region.get("NegativeROA") == "1" else "class"
    return next(names, f"Layer {layer.get('Id', '')}".strip()), role, polygons


def _points(elements: list[Element]) -> list[list[float]]:
    # Some files, CAMELYON's among them, were saved with decimal commas.
    return [[float(each.attrib[axis].replace(",", ".")) for axis in "XY"] for each in elements]


def _cut_out(drawn: list[_Drawn]) -> Iterator[_Drawn]:
    """Exclusions become holes in what they overlap. A region inside one stays, as an island."""
    if all(role == "ignore" for _, role, polygons in drawn if polygons):
        yield from drawn
        return
    holes = [part for _, role, polygons in drawn if role == "ignore" for part in polygons]
    for name, role, polygons in drawn:
        for polygon in polygons if role != "ignore" else []:
            cuts = [hole for hole in holes if hole.intersects(polygon) and not hole.covers(polygon)]
            yield name, role, _parts(polygon.difference(shapely.union_all(cuts)))
        yield name, role, []


def _polygons(*rings: Any) -> list[Polygon]:
    """Valid polygons, also from a freehand line that crosses itself."""
    if not rings or len(rings[0]) < 3:
        return []
    outer, *holes = (np.array(ring, float)[:, :2] for ring in rings if len(ring) >= 3)
    if not all((np.abs(ring) < 100 * MAX_SIDE).all() for ring in (outer, *holes)):
        raise ValueError("a point is not a position on a slide")
    return _parts(shapely.make_valid(Polygon(outer, holes), method="structure"))


def _parts(geometry: Any) -> list[Polygon]:
    parts = shapely.get_parts(shapely.get_parts(geometry))  # a collection may hold multipolygons
    return [part for part in parts if part.area > 0]
