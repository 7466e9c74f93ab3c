"""Large SVS and DICOM slides of real tissue: a repeating mosaic, in an oval, on glass."""

import functools
import math
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from benchmarks.common import SCRATCH, data_folder, fresh

PERIOD = 16  # stored tiles after which the mosaic repeats
SOURCES = {  # a part of each slide that is mostly tissue
    "tcga": ("tcga-cr-7395-01a-01-ts1.svs", np.s_[1000:3000, 1200:3400]),
    "breast": ("CropBreastSlide.tiff", np.s_[:, :]),
    "skin": ("cmu-1-small-region.svs", np.s_[1700:2900, 750:1450]),
    "carcinoma": ("OS-1-detail.ome.tif", np.s_[:, :]),
}
ENCODERS = {
    "ycbcr": functools.partial(imagecodecs.jpeg8_encode, level=80, subsampling="420"),
    "rgb": functools.partial(
        imagecodecs.jpeg8_encode, level=70, subsampling="444", colorspace="RGB", outcolorspace="RGB"
    ),
    "jpeg2000": functools.partial(imagecodecs.jpeg2k_encode, level=38, codecformat="j2k"),
}
TAGS = {
    "ycbcr": {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)},
    "rgb": {
        "compression": "jpeg",
        "photometric": "rgb",
        "subsampling": (1, 1),
        "compressionargs": {"outcolorspace": "rgb"},
    },
    "jpeg2000": {"compression": 33005, "photometric": "rgb"},
}


def slide_with(tiles: int, mpp: float, **storage: object) -> Path:
    """A slide that gives about `tiles` tiles of 224 pixels at 0.5 mpp."""
    side = math.sqrt(tiles / (math.pi * 0.45**2)) * 112 / mpp
    return make_slide(round(side), mpp, **storage)


def make_slide(side, mpp, *, source="tcga", tile=256, coding="ycbcr", pyramid=True) -> Path:
    path = SCRATCH / f"{source}-{side}-{mpp}-{tile}-{coding}-{int(pyramid)}.svs"
    if path.exists():
        return path
    SCRATCH.mkdir(parents=True, exist_ok=True)
    mosaic = _mosaic(source, PERIOD * tile)
    with tifffile.TiffWriter(path.with_suffix(".part"), bigtiff=True) as tiff:
        for factor in (1, 4, 16, 64)[: 4 if pyramid else 1]:
            length = side // factor
            if factor > 4 and length < 512:
                break
            tiff.write(
                _stored_tiles(mosaic, side, factor, tile, ENCODERS[coding]),
                shape=(length, length, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                description=f"Aperio Image Library\n|AppMag = {10 / mpp:.0f}|MPP = {mpp}",
                metadata=None,
                **TAGS[coding],
            )
    return path.with_suffix(".part").rename(path)


def as_dicom(svs: Path) -> Path:
    """A folder with a DICOM series that holds the very same compressed tiles."""
    folder = svs.with_name(f"{svs.stem}-dicom")
    if folder.exists():
        return folder
    part, series = fresh("dicom.part"), uid.generate_uid()
    part.mkdir()
    with tifffile.TiffFile(svs) as tiff:
        mpp = float(tiff.pages.first.description.rpartition("=")[2])
        for page in tiff.pages:
            level = _dicom_level(page, mpp * round(tiff.pages.first.imagewidth / page.imagewidth))
            level.SeriesInstanceUID = level.StudyInstanceUID = level.FrameOfReferenceUID = series
            level.save_as(part / f"{page.index}.dcm", enforce_file_format=True)
    return part.rename(folder)


def _dicom_level(page, mpp):
    segments = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts)
    is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
    colour = "YBR_FULL_422" if page.photometric == tifffile.PHOTOMETRIC.YCBCR else "RGB"
    level = _dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        ImageType=["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED" if page.index else "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixColumns=page.imagewidth,
        TotalPixelMatrixRows=page.imagelength,
        ImagedVolumeWidth=page.imagewidth * mpp / 1000,
        ImagedVolumeHeight=page.imagelength * mpp / 1000,
        ImagedVolumeDepth=1,
        SharedFunctionalGroupsSequence=[
            _dataset(PixelMeasuresSequence=[_dataset(PixelSpacing=[f"{mpp / 1000:.8g}"] * 2)])
        ],
        Columns=page.tilewidth,
        Rows=page.tilelength,
        NumberOfFrames=len(page.dataoffsets),
        PhotometricInterpretation=colour if is_jpeg else "YBR_ICT",
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        PixelRepresentation=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelData=encapsulate([data for data, _ in segments]),
    )
    level.file_meta = FileMetaDataset()
    level.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit if is_jpeg else uid.JPEG2000
    return level


def _dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


@functools.cache
def _mosaic(source, side):
    name, part = SOURCES[source]
    tissue = tifffile.imread(data_folder() / "slides" / name)[part][:side, :side]
    return np.pad(tissue, [(0, side - n) for n in tissue.shape[:2]] + [(0, 0)], mode="symmetric")


def _stored_tiles(mosaic, side, factor, tile, encode):
    """Tissue is switched on and off in whole level-0 tiles, so most stored tiles repeat."""
    period, cell = len(mosaic) // factor, tile / factor
    shrunk = cv2.resize(mosaic, (period, period), interpolation=cv2.INTER_AREA)
    count = -(-(side // factor) // tile)
    centres = (np.arange(count * factor) + 0.5) * tile / side - 0.5
    oval = np.hypot(*np.meshgrid(centres, centres)) < 0.45
    encoded = {}
    for row, column in np.ndindex(count, count):
        inside = oval[row * factor :, column * factor :][:factor, :factor]
        key = (row * tile % period, column * tile % period, inside.tobytes())
        if key not in encoded:
            ys, xs = ((np.arange(tile) + start) % period for start in key[:2])
            cells = (np.arange(tile) / cell).astype(int)
            mask = inside[np.ix_(cells, cells)][..., None]
            encoded[key] = bytes(encode(np.where(mask, shrunk[np.ix_(ys, xs)], np.uint8(243))))
        yield encoded[key]
