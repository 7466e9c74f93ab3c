"""Other tissue detectors. Each turns a folder of slides into a folder of masks.

Usage: python tissue_peers.py DETECTOR OPTIONS_JSON SLIDES MASKS, in the detector's own Python.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import tifffile


def read(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.asarray(), 1e4 / tiff.pages[0].resolution[0]


def at_16_mpp(path):
    pixels, mpp = read(path)
    zoom = min(mpp / 16, 1)
    return cv2.resize(pixels, None, None, zoom, zoom, cv2.INTER_AREA)


def release_1(path):
    from toolkit.tiling.tissue import find_tissue

    return find_tissue(*read(path))


def otsu(path, channel, closing):
    pixels = cv2.medianBlur(at_16_mpp(path), 3)
    if channel == "saturation":
        values = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[..., 1]
    else:
        values = 255 - cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    _, mask = cv2.threshold(values, 0, 1, cv2.THRESH_OTSU)
    return cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((closing, closing), np.uint8))


def lazyslide(path, **options):
    import lazyslide
    from wsidata import open_wsi

    pixels, copy = at_16_mpp(path), Path(sys.argv[4]) / "overview.tif"
    tifffile.imwrite(copy, pixels, tile=(256, 256), photometric="rgb")
    slide = open_wsi(copy, reader="openslide", store=None, attach_thumbnail=False)
    lazyslide.pp.find_tissues(slide, level=0, **options)
    mask = np.zeros(pixels.shape[:2], np.uint8)
    for polygon in slide.shapes["tissues"].geometry if "tissues" in slide.shapes else []:
        for part in getattr(polygon, "geoms", [polygon]):
            rings = [np.int32(ring.coords) for ring in (part.exterior, *part.interiors)]
            cv2.fillPoly(mask, rings, 1)
    slide.close()
    return mask


if __name__ == "__main__":
    detector = {peer.__name__: peer for peer in (release_1, otsu, lazyslide)}[sys.argv[1]]
    for slide_path in sorted(Path(sys.argv[3]).glob("*.tif")):
        found = detector(slide_path, **json.loads(sys.argv[2]))
        cv2.imwrite(f"{sys.argv[4]}/{slide_path.stem}.png", found.astype(np.uint8))
