"""Slide formats without a reader here. Their owners hear which, and what converts them."""

from pathlib import Path

from formats.errors import SlideError

_BFCONVERT = (
    "`bfconvert -noflat -bigtiff -tilex 512 -tiley 512 -compression JPEG IN OUT.ome.tif`, "
    "or with QuPath's export as OME-TIFF"
)
_VIEWER = "the export to SVS, TIFF or DICOM in the vendor's software: Bio-Formats cannot read it"
FORMATS = {
    ".isyntax": ("Philips iSyntax", "isyntax2raw and raw2ometiff, or Philips's export to TIFF"),
    ".i2syntax": ("Philips iSyntax 2", _VIEWER),
    ".vsi": ("Olympus VSI", _BFCONVERT),
    ".nd2": ("Nikon ND2", _BFCONVERT),
    ".lif": ("Leica LIF", _BFCONVERT),
    ".kfb": ("KFBio KFB", _VIEWER),
    ".sdpc": ("Shengqiang SDPC", _VIEWER),
    ".mdsx": ("Motic MDSX", _VIEWER),
    ".ibl": ("Intemedic IBL", _VIEWER),
    ".tmap": ("Unic TMAP", _VIEWER),
    ".zarr": ("Zarr", "raw2ometiff, or with QuPath's export as OME-TIFF"),
    ".jp2": ("JP2", "`vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg`"),
}


def reject_unsupported_format(path: Path) -> None:
    if found := FORMATS.get(path.suffix.lower()):
        name, remedy = found
        raise SlideError(
            f"{path} is in the {name} format, which no reader here takes. Convert it with {remedy}."
        )
