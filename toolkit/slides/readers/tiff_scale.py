"""The scale that a TIFF file states."""

import re
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile, TiffPage

_MICRONS = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "micron": 1.0, "mm": 1e3, "cm": 1e4}
_MICRONS_PER_UNIT = {
    RESUNIT.INCH: 25_400.0,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1.0,
}


def stated_mpp(file: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    """From the format's own metadata if it has any, else from the resolution tags."""
    if page.description.startswith("Aperio"):
        found = re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)
        return (mpp := float(found[1].replace(",", ".")), mpp) if found else None
    if file.ome_metadata and (ome := _ome_mpp(file.ome_metadata, page.imagewidth)):
        return ome
    unit = _MICRONS_PER_UNIT.get(page.resolutionunit)  # type: ignore[call-overload]
    if file.imagej_metadata:
        unit = _MICRONS.get(file.imagej_metadata.get("unit", "").replace("\\u00B5", "µ"), unit)
    if not unit or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]


def _ome_mpp(xml: str, width: int) -> tuple[float, float] | None:
    for pixels in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"):
        if pixels.get("SizeX") == str(width):
            x, y = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return (x, y) if x and y else None
    return None
