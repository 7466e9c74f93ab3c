"""Synthetic DICOM, OME-TIFF, SCN and BIF files, laid out as scanners and converters do it."""

import functools

import cv2
import imagecodecs
import numpy as np
import tifffile
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, encapsulate_extended

from toolkit.slides.slide import Box, Level
from toolkit.slides.synthetic import draw_slide

FRAME = 128
TILED = {"tile": (FRAME, FRAME), "compression": "jpeg", "photometric": "rgb"}


@functools.cache
def tissue(seed=0, width=1100, height=900):
    return draw_slide(max(width, height), seed)[:height, :width].copy()


def whole(slide, shrink=1):
    box = Box(0, 0, slide.width // shrink, slide.height // shrink)
    return slide.read(Level(0, shrink, shrink), box)


def reduced(pixels, factor):
    height, width = (side // factor for side in pixels.shape[:2])
    cropped = pixels[: height * factor, : width * factor]
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def padded(pixels, side=FRAME, value=255):
    bottom, right = (-length % side for length in pixels.shape[:2])
    return cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=[value] * 3)


def frames_of(pixels):
    """Frames by their top left corner, row by row."""
    pixels = padded(pixels)
    rows, columns = (range(0, length, FRAME) for length in pixels.shape[:2])
    return {(x, y): pixels[y : y + FRAME, x : x + FRAME].copy() for y in rows for x in columns}


def ycbcr(pixels):
    return np.ascontiguousarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])


def jpeg(pixels, subsampling="420", **options):
    return bytes(imagecodecs.jpeg8_encode(pixels, level=95, subsampling=subsampling, **options))


def jpeg2000(pixels, **options):
    return bytes(imagecodecs.jpeg2k_encode(pixels, **{"codecformat": "j2k"} | options))


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def write_dicom(
    path,
    pixels,
    mpp=0.5,
    *,
    encode=jpeg,
    syntax=uid.JPEGBaseline8Bit,
    keep=None,
    sparse=False,
    offsets="basic",
    fragments=1,
    **attributes,
):
    """One instance. `keep` picks its frames from the list of corners; None removes an attribute."""
    frames = frames_of(pixels)
    corners = keep(list(frames)) if keep else list(frames)
    measures = item(PixelSpacing=[f"{mpp / 1000:.8g}"] * 2, SliceThickness=0.001)
    code = item(CodeValue="111744", CodingSchemeDesignator="DCM", CodeMeaning="Brightfield")
    dataset = item(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        StudyInstanceUID="2.25.1",
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=[str(path.parent)]),
        FrameOfReferenceUID="2.25.2",
        Modality="SM",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_SPARSE" if sparse else "TILED_FULL",
        TotalPixelMatrixColumns=pixels.shape[1],
        TotalPixelMatrixRows=pixels.shape[0],
        TotalPixelMatrixFocalPlanes=1,
        ImagedVolumeWidth=pixels.shape[1] * mpp / 1000,
        ImagedVolumeHeight=pixels.shape[0] * mpp / 1000,
        ImagedVolumeDepth=1,
        NumberOfOpticalPaths=1,
        OpticalPathSequence=[item(OpticalPathIdentifier="0", IlluminationTypeCodeSequence=[code])],
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[measures])],
        ExtendedDepthOfField="NO",
        FocusMethod="AUTO",
        Rows=FRAME,
        Columns=FRAME,
        NumberOfFrames=len(corners),
        PhotometricInterpretation="YBR_FULL_422",
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        PixelRepresentation=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
    )
    if sparse:
        dataset.PerFrameFunctionalGroupsSequence = [_frame_at(*corner) for corner in corners]
    dataset.update({name: value for name, value in attributes.items() if value is not None})
    for name in [name for name, value in attributes.items() if value is None]:
        delattr(dataset, name)
    streams = [encode(frames[corner]) for corner in corners]
    if not uid.UID(syntax).is_compressed:
        dataset.PixelData = b"".join(streams)
    elif offsets == "extended":
        tables = encapsulate_extended(streams)
        dataset.PixelData, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = tables
    else:
        dataset.PixelData = encapsulate(streams, fragments, has_bot=offsets == "basic")
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _frame_at(x, y):
    position = item(
        ColumnPositionInTotalImagePixelMatrix=x + 1,
        RowPositionInTotalImagePixelMatrix=y + 1,
        XOffsetInSlideCoordinateSystem=0,
        YOffsetInSlideCoordinateSystem=0,
        ZOffsetInSlideCoordinateSystem=0,
    )
    return item(PlanePositionSlideSequence=[position])


def write_series(folder, pixels, *, factors=(1, 4), name="{}.dcm", pad=None, **options):
    for factor in factors:
        level = reduced(pixels, factor)
        level = level if pad is None else padded(level, value=pad)
        write_dicom(folder / name.format(factor), level, 0.5 * factor, **options)
    return folder


def write_ome(path, *images):
    """Each image is (pixels, mpp or None, name, storage)."""
    with tifffile.TiffWriter(path, ome=True) as file:
        for pixels, mpp, name, storage in images:
            scale = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            file.write(pixels, metadata={"Name": name, **scale}, **storage)
    return path


def write_streams(path, pixels, encode, *, planar=False, tags=(), **storage):
    """Tiles that `encode` makes, under whatever `tags` are put in afterwards."""
    frames = list(frames_of(pixels).values())
    if planar:
        frames = [frame[..., plane].copy() for plane in range(3) for frame in frames]
    tifffile.imwrite(
        path,
        map(encode, frames),
        shape=(3, *pixels.shape[:2]) if planar else pixels.shape,
        dtype=np.uint8,
        planarconfig="separate" if planar else "contig",
        **TILED | storage,
    )
    with tifffile.TiffFile(path, mode="r+b") as file:
        for name, value in dict(tags).items():
            file.pages.first.tags[name].overwrite(value)
    return path


def write_scn(path, *images, macro_spans_slide=False):
    """Each image is (pixels, mpp, objective). The first is the macro."""
    parts, glass = [], 'sizeX="26000000" sizeY="76000000"'
    for page, (pixels, mpp, objective) in enumerate(images):
        height, width = pixels.shape[:2]
        size = f'sizeX="{width}" sizeY="{height}"'
        view = f'sizeX="{int(width * mpp * 1000)}" sizeY="{int(height * mpp * 1000)}"'
        if macro_spans_slide and not page:
            view = glass
        parts.append(
            f'<image><pixels {size}><dimension {size} r="0" ifd="{page}"/></pixels>'
            f'<view {view} offsetX="{page * 900_000}" offsetY="0"/><scanSettings>'
            f"<objectiveSettings><objective>{objective}</objective></objectiveSettings>"
            "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f"<collection {glass}>{''.join(parts)}</collection></scn>"
    )
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for page, (pixels, _, _) in enumerate(images):
            file.write(pixels, description=None if page else xml, metadata=None, **TILED)
    return path


def write_bif(path, pixels, direction, overlap):
    """Two rows of tiles, which overlap their neighbours in the row by some pixels."""
    count = pixels.shape[1] // FRAME
    joints = "".join(
        f'<TileJointInfo Direction="{direction}" Tile1="{n}" Tile2="{n + 1}" '
        f'OverlapX="{overlap}" OverlapY="0" Confidence="99"/>'
        for n in range(1, count)
    )
    joints += (
        f'<TileJointInfo Direction="UP" Tile1="1" Tile2="{2 * count}" '
        'OverlapX="0" OverlapY="0" Confidence="99"/>'
    )
    scanner = b'<iScan Magnification="20" ScanRes="0.5"/>'
    stitching = (
        f'<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="{FRAME}" Height="{FRAME}" '
        f'NumRows="{pixels.shape[0] // FRAME}" NumCols="{count}" Pos-X="0" Pos-Y="0">{joints}'
        '</ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin>'
        "</EncodeInfo>"
    ).encode()
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for text, xml in (("Label Image", scanner), ("level=0 mag=20 quality=95", stitching)):
            tags = [(700, "B", len(xml), xml)]
            file.write(pixels, description=text, extratags=tags, metadata=None, **TILED)
    return path
