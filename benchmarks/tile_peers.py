"""The usual tiling loops: one read, one resize and one JPEG for each tile, on every core.

They are given the list of tiles for free, use our JPEG settings, and write nothing to disk.
"""

import io
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np


def with_openslide(path, corners, extent):
    import openslide

    _with_pillow(openslide.OpenSlide(path), corners, extent)


def with_wsidicom(path, corners, extent):
    from wsidicom import WsiDicom

    _with_pillow(WsiDicom.open(Path(path).parent), corners, extent)


def _with_pillow(slide, corners, extent):
    from PIL import Image

    for corner in corners:
        region = slide.read_region(tuple(corner), 0, (extent, extent))
        tile = region.convert("RGB").resize((224, 224), Image.BICUBIC)
        tile.save(io.BytesIO(), "JPEG", quality=95, subsampling=0)


def with_cucim(path, corners, extent):
    import cv2
    import simplejpeg
    from cucim.clara import CuImage

    cv2.setNumThreads(1)
    slide = CuImage(path)
    for corner in corners:
        region = np.asarray(slide.read_region(corner, (extent, extent), 0))
        tile = cv2.resize(region, (224, 224), interpolation=cv2.INTER_AREA)
        simplejpeg.encode_jpeg(tile, quality=95, colorsubsampling="444")


if __name__ == "__main__":
    os.environ["CUFILE_LOGFILE_PATH"] = os.devnull
    peer, path, corners_file, extent = sys.argv[1:]
    cores = len(os.sched_getaffinity(0))
    shares = np.array_split(np.load(corners_file), cores)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        loop = {"openslide": with_openslide, "cucim": with_cucim, "wsidicom": with_wsidicom}[peer]
        pool.starmap(loop, [(path, share.tolist(), int(extent)) for share in shares])
