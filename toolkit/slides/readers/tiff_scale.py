"""The scale that a TIFF page states by itself."""

import re

from tifffile import RESUNIT, TiffPage

from toolkit.slides.readers.ome import MICRONS
from toolkit.slides.scale import is_plausible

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
    if "XResolution" not in page.tags or not all(page.resolution):
        return None
    imagej = (page.parent.imagej_metadata or {}).get("unit", "").replace("\\u00B5", "µ")
    tagged = _MICRONS_PER_UNIT.get(page.resolutionunit)  # type: ignore[call-overload]
    x, y = page.resolution
    # A converter may keep ImageJ's description, and write the resolution in its own unit.
    scales = [(unit / x, unit / y) for unit in (MICRONS.get(imagej), tagged) if unit]
    return max(scales, key=lambda scale: is_plausible(scale[0]), default=None)
