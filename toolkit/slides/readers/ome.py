"""What OME-XML says about each image of a TIFF file."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

MICRONS = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400.0}
MICRONS |= dict.fromkeys(["µm", "μm", "um", "micron"], 1.0)
_PRIMARIES = ("red", "green", "blue")
_DYE = re.compile(
    r"(?<![a-z])(dapi|hoechst|fitc|tritc|e?[gry]fp|mcherry|cy ?\d|alexa[a-z]*|af ?\d{3}"
    r"|opal|atto ?\d{3}|texas ?red|ha?ematoxylin|eosin|dab)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class OmeImage:
    """`rgb_order` lists the channels that hold red, green and blue, where the file tells.

    `of_dyes` says that its channels are fluorophores or separated stains, and so no colours.
    """

    name: str
    size: tuple[int, int]
    channels: int
    mpp: tuple[float, float] | None
    rgb_order: tuple[int, ...] | None
    of_dyes: bool


def ome_images(xml: str) -> list[OmeImage]:
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        return []
    return [
        OmeImage(
            image.get("Name", ""),
            (int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0))),
            int(pixels.get("SizeC", 1)),
            _mpp(pixels),
            _rgb_order(pixels.findall("{*}Channel")),
            _of_dyes(pixels.findall("{*}Channel")),
        )
        for image in root.iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _mpp(pixels: ElementTree.Element) -> tuple[float, float] | None:
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}", 0))
        * MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return (x, y) if x and y else None


def _of_dyes(channels: list[ElementTree.Element]) -> bool:
    """An RGB scan may be named after its stain too, but then all its channels are."""
    dyes = [_DYE.search(f"{each.get('Name')} {each.get('Fluor')}") for each in channels]
    kinds = {dye[0].lower() if dye else "" for dye in dyes}
    fluorescent = all(each.get("ContrastMethod") == "Fluorescence" for each in channels)
    return len(channels) > 1 and (len(kinds) > 1 or fluorescent)


def _rgb_order(channels: list[ElementTree.Element]) -> tuple[int, ...] | None:
    for primary_of in (_named_primary, _display_primary):
        found = [primary_of(channel) for channel in channels]
        if all(found.count(primary) == 1 for primary in _PRIMARIES):
            return tuple(found.index(primary) for primary in _PRIMARIES)
    return None


def _named_primary(channel: ElementTree.Element) -> str | None:
    words = "".join(c if c.isalpha() else " " for c in channel.get("Name", "").lower()).split()
    return next((primary for primary in _PRIMARIES if {primary, primary[0]} & set(words)), None)


def _display_primary(channel: ElementTree.Element) -> str | None:
    rgb = int(channel.get("Color", -1)) >> 8 & 0xFFFFFF  # a signed 32-bit RGBA
    return {0xFF0000: "red", 0x00FF00: "green", 0x0000FF: "blue"}.get(rgb)
