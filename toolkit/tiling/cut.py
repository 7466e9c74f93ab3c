"""Cutting planned tiles: read, resample, encode. Runs in workers."""

import functools
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from formats.errors import SlideError
from formats.recipe import Codec
from formats.shards import Tiles, write_shard
from formats.tensors import Array
from toolkit.slides.slide import Box, DamagedRegion, Slide
from toolkit.tiling import grid
from toolkit.tiling.plan import Plan
from toolkit.tiling.request import opened

JPEG_QUALITY = 95


def cut_to_shard(job: tuple[Plan, Path]) -> int:
    plan, path = job
    return write_shard(
        path,
        _cut(plan),
        slide_id=plan.request.slide_id,
        extent=plan.level0_extent,
        codec=plan.request.tiling.codec,
    )


def cut_to_memory(plan: Plan) -> Tiles:
    tiles = list(_cut(plan))
    coords = np.array([(x, y) for x, y, _ in tiles], np.int64).reshape(-1, 2)
    return Tiles([image for _, _, image in tiles], coords)


def _cut(plan: Plan) -> Iterator[tuple[int, int, bytes]]:
    """Level-0 corners and encoded images. Tiles that touch damage are left out."""
    slide, tiling, downsample = opened(plan.request), plan.request.tiling, plan.level.downsample
    to_srgb = _colour_transform(slide) if tiling.colour == "srgb" else None
    for x, y, pixels in _read(slide, plan):
        tile = resample(pixels, tiling.size)
        image = encode(to_srgb(tile) if to_srgb else tile, tiling.codec)
        yield round(x * downsample), round(y * downsample), image


def _read(slide: Slide, plan: Plan) -> Iterator[tuple[int, int, Array]]:
    def read(box: Box, xs: list[int]) -> Iterator[tuple[int, int, Array]]:
        try:
            row = slide.read(plan.level, box)
        except DamagedRegion:
            if len(xs) > 1:  # the damage may spare some of them
                for x in xs:
                    yield from read(Box(x, box.y, plan.extent, plan.extent), [x])
        else:
            yield from ((x, box.y, row[:, x - box.x :][:, : plan.extent]) for x in xs)

    runs = list(grid.runs(plan.corners, plan.extent))
    slide.expect(plan.level, (box for box, _ in runs))
    for box, xs in runs:
        yield from read(box, xs)


def resample(pixels: Array, size: int) -> Array:
    """Bicubic, after the blur that keeps a reduction from aliasing. The ratio is under 2."""
    ratio = len(pixels) / size
    if ratio == 1:
        return np.ascontiguousarray(pixels)
    if ratio > 1.15:
        pixels = cv2.GaussianBlur(pixels, (3, 3), 0.37 * math.sqrt(ratio**2 - 0.25))
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_CUBIC)


def encode(tile: Array, codec: Codec) -> bytes:
    if codec == "png":
        return cv2.imencode(".png", cv2.cvtColor(tile, cv2.COLOR_RGB2BGR))[1].tobytes()
    image: bytes = simplejpeg.encode_jpeg(tile, quality=JPEG_QUALITY, colorsubsampling="444")
    return image


@functools.lru_cache(maxsize=2)
def _colour_transform(slide: Slide) -> Callable[[Array], Array] | None:
    """From the slide's ICC profile to sRGB. A slide without a profile counts as sRGB."""
    if slide.icc_profile is None:
        return None
    from PIL import Image, ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(slide.icc_profile))
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise SlideError(
            f"{slide.path} has a colour profile that cannot be used ({error}). "
            "Tile the cohort with --colour scanner."
        ) from error
    return lambda tile: np.asarray(transform.apply(Image.fromarray(tile)))
