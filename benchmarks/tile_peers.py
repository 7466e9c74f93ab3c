"""The usual tiling loops: one read, one resize and one JPEG for each tile, on every core.

They are given the list of tiles for free, use our JPEG settings, and write nothing to disk.
The script prints the wall and CPU seconds of the loops alone, without imports or opening the slide.
"""

import io
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np


def with_openslide(path):
    import openslide

    return _with_pillow(openslide.OpenSlide(path))


def with_wsidicom(path):
    from wsidicom import WsiDicom

    return _with_pillow(WsiDicom.open(Path(path).parent))


def _with_pillow(slide):
    from PIL import Image

    def cut(corner, extent):
        region = slide.read_region(corner, 0, (extent, extent))
        tile = region.convert("RGB").resize((224, 224), Image.BICUBIC)
        tile.save(io.BytesIO(), "JPEG", quality=95, subsampling=0)

    return cut


def with_cucim(path):
    import cv2
    import simplejpeg
    from cucim.clara import CuImage

    cv2.setNumThreads(1)
    slide = CuImage(path)

    def cut(corner, extent):
        region = np.asarray(slide.read_region(corner, (extent, extent), 0))
        tile = cv2.resize(region, (224, 224), interpolation=cv2.INTER_AREA)
        simplejpeg.encode_jpeg(tile, quality=95, colorsubsampling="444")

    return cut


def loop(peer, path, corners, extent):
    cut = {"openslide": with_openslide, "cucim": with_cucim, "wsidicom": with_wsidicom}[peer](path)
    cut(tuple(corners[-1]), extent)  # some read their index only now
    wall, cpu = time.perf_counter(), time.process_time()
    for corner in corners:
        cut(tuple(corner), extent)
    return time.perf_counter() - wall, time.process_time() - cpu


if __name__ == "__main__":
    os.environ["CUFILE_LOGFILE_PATH"] = os.devnull
    peer, path, corners_file, extent = sys.argv[1:]
    cores = len(os.sched_getaffinity(0))
    shares = np.array_split(np.load(corners_file), cores)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        times = pool.starmap(loop, [(peer, path, share.tolist(), int(extent)) for share in shares])
    print(np.mean([wall for wall, _ in times]), sum(cpu for _, cpu in times))
