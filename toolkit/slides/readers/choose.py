"""Which reader opens which file."""

from collections.abc import Sequence
from pathlib import Path

from formats.paths import in_bucket
from toolkit.batch.inputs import PICTURE_SUFFIXES, check_input, first_bytes
from toolkit.slides.dicom_series import find_series, is_dicom
from toolkit.slides.options import ReaderName
from toolkit.slides.readers.staging import require_local
from toolkit.slides.readers.unreadable import reject_unsupported_format
from toolkit.slides.slide import Slide, Unsupported

_PLAIN_TIFF = (None, "aperio", "generic-tiff")


def open_slide(
    path: Path, reader: ReaderName = "auto", *, scene: int = 0, files: Sequence[Path] = ()
) -> Slide:
    """Open a slide. `auto` takes the fastest reader that is safe for the file.

    `files` are those of a DICOM series. Without them, they are looked for beside `path`.
    """
    reject_unsupported_format(path)
    check_input(path)
    if path.suffix.lower() in PICTURE_SUFFIXES:
        from toolkit.slides.readers.picture import PictureSlide

        return PictureSlide(path)
    if reader == "openslide":
        if scene:
            raise Unsupported(f"OpenSlide reads only the first scene of {path}. Use --reader auto.")
        return _with_openslide(path, chosen=True)
    if is_dicom(path):
        from toolkit.slides.readers.dicom import DicomSlide

        _require_auto(path, "DICOM", reader)
        return DicomSlide(files or find_series([path])[0].files, scene)
    if path.suffix.lower() == ".czi" or first_bytes(path, 10) == b"ZISRAWFILE":
        from toolkit.slides.readers.zeiss import ZeissSlide

        _require_auto(path, "CZI", reader)
        require_local(path)
        return ZeissSlide(path, scene)
    if vendor := _vendor_with_own_layout(path):
        _require_auto(path, vendor, reader)
        return _with_openslide(path)
    if reader == "cucim":
        from toolkit.slides.readers.rapids import CucimSlide

        require_local(path)
        return CucimSlide(path, scene)
    from toolkit.slides.readers.tiff import TiffSlide

    try:
        return TiffSlide(path, scene)
    except Unsupported:
        if reader == "auto" and not scene and _vendor(path):
            return _with_openslide(path)
        raise


def _require_auto(path: Path, kind: str, reader: ReaderName) -> None:
    if reader != "auto":
        raise Unsupported(
            f"{path} is a {kind} slide, which {reader} cannot read. Use --reader auto."
        )


def _vendor_with_own_layout(path: Path) -> str | None:
    """Many of these are TIFF inside, but with overlaps and offsets that only OpenSlide knows."""
    from toolkit.slides.readers.tiff import is_odd_leica

    suffix = path.suffix.lower()
    if suffix == ".svs":
        return None
    vendor = _vendor(path)
    if suffix == ".mrxs" and not vendor:
        raise Unsupported(
            f"{path} is only the index of a MIRAX slide, whose pixels are in the folder "
            f"{path.with_suffix('')} with its Slidedat.ini. Copy that folder too."
        )
    if vendor in (*_PLAIN_TIFF, "dicom") or (vendor == "leica" and is_odd_leica(path)):
        return None
    return vendor


def _vendor(path: Path) -> str | None:
    from toolkit.slides.readers.vendor import vendor_of

    if not in_bucket(path):
        return vendor_of(path)
    from toolkit.slides.readers.tiff import local_header

    with local_header(path) as header:
        return vendor_of(header)


def _with_openslide(path: Path, *, chosen: bool = False) -> Slide:
    from toolkit.slides.readers.vendor import VendorSlide

    require_local(path)
    try:
        return VendorSlide(path)
    except Unsupported as error:
        if chosen and _vendor(path) in (*_PLAIN_TIFF, "dicom", "leica", "zeiss"):
            raise Unsupported(f"{error} Use --reader auto, which reads more formats.") from error
        raise Unsupported(
            f"{error} Copy it again, with any folder that belongs to it. If the scanner's viewer "
            "opens it, convert it to OME-TIFF with bfconvert."
        ) from error
