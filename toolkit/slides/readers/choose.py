"""Which reader opens which file."""

from pathlib import Path

from formats.errors import SlideError
from toolkit.batch.inputs import PICTURE_SUFFIXES, check_input
from toolkit.slides.options import ReaderName
from toolkit.slides.slide import Slide, Unsupported

_WITHOUT_READER = (".isyntax", ".vsi", ".kfb")


def open_slide(path: Path, reader: ReaderName = "auto") -> Slide:
    """Open a slide. `auto` takes the fastest reader that is safe for the file."""
    check_input(path)
    suffix = path.suffix.lower()
    if suffix in _WITHOUT_READER:
        raise SlideError(f"{path} has a format that no reader here takes. Convert it to OME-TIFF.")
    if suffix in PICTURE_SUFFIXES:
        from toolkit.slides.readers.picture import PictureSlide

        return PictureSlide(path)
    if reader == "openslide":
        return _with_openslide(path, chosen=True)
    if suffix != ".svs" and (vendor := _vendor(path)) not in (None, "aperio", "generic-tiff"):
        # Many of these are TIFF inside, but with overlaps and offsets that only OpenSlide knows.
        if reader != "auto":
            raise Unsupported(
                f"{path} is a {vendor} slide, which needs --reader auto or openslide."
            )
        return _with_openslide(path)
    if reader == "cucim":
        from toolkit.slides.readers.rapids import CucimSlide

        return CucimSlide(path)
    from toolkit.slides.readers.tiff import TiffSlide

    try:
        return TiffSlide(path)
    except Unsupported:
        if reader == "auto" and _vendor(path):
            return _with_openslide(path)
        raise


def _vendor(path: Path) -> str | None:
    from toolkit.slides.readers.vendor import vendor_of

    return vendor_of(path)


def _with_openslide(path: Path, *, chosen: bool = False) -> Slide:
    from toolkit.slides.readers.vendor import VendorSlide

    try:
        return VendorSlide(path)
    except Unsupported as error:
        if chosen and _vendor(path) in (None, "aperio", "generic-tiff"):
            raise Unsupported(f"{error} Use --reader auto, which reads more formats.") from error
        raise Unsupported(
            f"{error} Copy it again, with any folder that belongs to it. If the scanner's viewer "
            "opens it, convert it to OME-TIFF with bfconvert."
        ) from error
