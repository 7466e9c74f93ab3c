"""What the header of one DICOM file says."""

import struct
import warnings
from pathlib import Path
from typing import Any

from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_partial
from pydicom.uid import UID, VLWholeSlideMicroscopyImageStorage

from formats.errors import SlideError
from toolkit.slides.scale import COARSEST_SCAN_MPP
from toolkit.slides.slide import Unsupported

_PER_FRAME_GROUPS = 0x52009230  # from here on a header can be long, and slow to parse
_SOP_CLASS = 0x00080016
_NOT_TISSUE = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}


class DicomImage:
    """The header of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
                self.header = read_partial(file, lambda tag, *_: tag >= _PER_FRAME_GROUPS)
                self.header_end = file.tell()
        except (InvalidDicomError, EOFError, OSError, ValueError, struct.error) as error:
            raise Unsupported(
                f"{path} is not a slide: it has no DICOM header, or is cut off. Copy it again."
            ) from error

    @property
    def kind(self) -> UID:
        """A file that is cut off before it has said what it is counts as a slide, and fails."""
        if all(0x00080000 <= tag <= _SOP_CLASS for tag in self.header.keys()):  # noqa: SIM118
            return VLWholeSlideMicroscopyImageStorage
        stated = self.header.file_meta.get("MediaStorageSOPClassUID")
        return UID(self.header.get("SOPClassUID") or stated or VLWholeSlideMicroscopyImageStorage)

    @property
    def is_slide(self) -> bool:
        return self.kind == VLWholeSlideMicroscopyImageStorage

    @property
    def is_level(self) -> bool:
        """A file that does not say what it shows counts as tissue."""
        return self.is_slide and not _NOT_TISSUE & self._image_type

    @property
    def is_fine_overview(self) -> bool:
        """Bio-Formats calls a scan without a pyramid an overview. Its scale shows what it is."""
        fine = self.mpp is not None and self.mpp[0] <= COARSEST_SCAN_MPP
        return self.is_slide and fine and "OVERVIEW" in self._image_type

    @property
    def _image_type(self) -> set[str]:
        values = self.header.get("ImageType") or []
        return {value.upper() for value in ([values] if isinstance(values, str) else values)}

    @property
    def size(self) -> tuple[int, int]:
        return self.required("TotalPixelMatrixColumns"), self.required("TotalPixelMatrixRows")

    @property
    def mpp(self) -> tuple[float, float] | None:
        measures = self.first("SharedFunctionalGroupsSequence", "PixelMeasuresSequence")
        spacing = (measures or self.header).get("PixelSpacing")
        if spacing is None or isinstance(spacing, float) or len(spacing) != 2 or not all(spacing):
            return None
        return round(1000 * float(spacing[1]), 9), round(1000 * float(spacing[0]), 9)

    @property
    def origin(self) -> tuple[float, float]:
        """The corner's place on the glass, in millimetres."""
        corner = self.first("TotalPixelMatrixOriginSequence") or {}
        x, y = (float(corner.get(f"{a}OffsetInSlideCoordinateSystem") or 0) for a in "XY")
        return x, y

    @property
    def icc_profile(self) -> bytes | None:
        profile: bytes | None = (self.first("OpticalPathSequence") or self.header).get("ICCProfile")
        return profile

    def first(self, *sequences: str) -> Any:
        """The first item of nested sequences, or None."""
        item = self.header
        for name in sequences:
            if not (items := item.get(name)):
                return None
            item = items[0]
        return item

    def required(self, keyword: str) -> int:
        if not (value := self.header.get(keyword)):
            raise SlideError(f"{self.path} states no {keyword}. Export the slide again.")
        return int(value)
