"""A set of images that are read on demand, and the check of each that comes before training."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from formats.errors import SlideError
from formats.recipe import Tiling
from toolkit.batch.cpus import cpu_count
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.cohort.samples import Sample
from toolkit.models.movl.data.pixels import FULL_WHITE
from toolkit.models.movl.data.reading import Read
from toolkit.tables.matching import Matches

_IMAGES_A_TASK = 256


@dataclass(frozen=True, kw_only=True)
class Images:
    """`read(i)` gives the pixels of `samples[i]`. Tiles come with their slides' fingerprints."""

    samples: list[Sample]
    read: Read
    matches: Matches | None = None
    slides: dict[str, Fingerprint] = field(default_factory=dict)
    tiling: Tiling | None = None
    batch_size: int | None = None  # where the paper has one for this data


@dataclass(frozen=True)
class ImageCheck:
    """A hash of an image's pixels and, if they have 16 bits, the brightest. Or why it failed."""

    content: str = ""
    peak: int = 0
    problem: str | None = None


def check_images(read: Read, numbers: Sequence[int]) -> list[ImageCheck]:
    def check(at: int) -> ImageCheck:
        try:
            pixels = read(at)
        except SlideError as error:
            return ImageCheck(problem=str(error))
        content = hashlib.sha256(pixels.tobytes()).hexdigest()[:24]
        return ImageCheck(content, 0 if pixels.dtype == np.uint8 else int(pixels.max()))

    chunks = (numbers[at : at + _IMAGES_A_TASK] for at in range(0, len(numbers), _IMAGES_A_TASK))
    with ThreadPoolExecutor(cpu_count()) as threads:
        return [one for part in threads.map(lambda c: list(map(check, c)), chunks) for one in part]


def white_level(checks: Sequence[ImageCheck]) -> int:
    """The top of the range that 16-bit images use: a 12-bit camera fills a sixteenth of it."""
    peak = max(check.peak for check in checks)
    return (1 << max(peak.bit_length(), 8)) - 1 if peak else FULL_WHITE
