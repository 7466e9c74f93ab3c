"""The scale that a TIFF page states by itself."""

import re

from tifffile import RESUNIT, TiffPage

from toolkit.slides.readers.ome import MICRONS

_MICRONS_PER_UNIT = {
    RESUNIT.INCH: 25_400.0,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1.0,
}


def stated_mpp(page: TiffPage) -> tuple[float, float] | None:
    """From the format's own description if it has one, else from the resolution tags."""
    if page.description.startswith("Aperio"):
        found = re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)
        return (mpp := float(found[1].replace(",", ".")), mpp) if found else None
    unit = _MICRONS_PER_UNIT.get(page.resolutionunit)  # type: ignore[call-overload]
    if imagej := page.parent.imagej_metadata:
        unit = MICRONS.get(imagej.get("unit", "").replace("\\u00B5", "µ"), unit)
    if not unit or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]
