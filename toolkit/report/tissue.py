"""Pictures of a slide's tissue, from whichever datasets and slides are at hand."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from formats.dataset import OVERLAY, Dataset, is_dataset
from formats.errors import SlideError
from formats.records import Record
from toolkit.batch.isolation import Workers
from toolkit.slides.discover import discover
from toolkit.slides.files import SlideFiles
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.slide import Box

log = logging.getLogger(__name__)

Corner = tuple[int, int]
# Another slide with the same id must not lend its pictures.
_GEOMETRY = ("width", "height", "extent")


class Tissue:
    def __init__(self, sources: Sequence[Path]) -> None:
        self._datasets = [Dataset(path) for path in sources if is_dataset(path)]
        slides = discover([path for path in sources if not is_dataset(path)])
        self._slides = {slide.slide_id: slide for slide in slides}

    def _twins(self, record: Record) -> list[tuple[Dataset, Record]]:
        return [
            (dataset, twin)
            for dataset in self._datasets
            if (twin := dataset.records.get(record.slide_id))
            and all(twin.details.get(name) == record.details.get(name) for name in _GEOMETRY)
        ]

    def overlay(self, record: Record) -> Image.Image | None:
        for dataset, twin in self._twins(record):
            for file in twin.files:
                if file.name == OVERLAY:
                    try:
                        return Image.open(io.BytesIO(dataset.checked(twin, file).read_bytes()))
                    except SlideError as error:
                        log.warning(error)
        return None

    def tiles(
        self, record: Record, corners: set[Corner], extent: int, workers: Workers
    ) -> dict[Corner, Image.Image]:
        """The tiles at some corners, or none where the slide is not at hand."""
        try:
            for dataset, twin in self._twins(record):
                if dataset.kind == "tiles":
                    return {
                        (x, y): Image.open(io.BytesIO(image))
                        for part in dataset.tiles(twin)
                        for image, (x, y) in zip(part.images, part.coords.tolist(), strict=True)
                        if (x, y) in corners
                    }
            if slide := self._slides.get(record.slide_id):
                return workers.call(_cut, slide, record.details.get("width"), corners, extent)
        except SlideError as error:
            log.warning(f"{record.slide_id} is shown without its tiles: {error}")
        return {}


def _cut(
    source: SlideFiles, width: object, corners: set[Corner], extent: int
) -> dict[Corner, Image.Image]:
    path = source.files[0]
    slide = open_slide(path, scene=source.scene, files=source.files)
    if width not in (None, slide.width):
        raise SlideError(f"{path} has another size than the slide that the bag was made from.")
    level = slide.level_for(max(extent / 128, 1))
    boxes = {c: Box(*(round(v / level.downsample) for v in (*c, extent, extent))) for c in corners}
    return {corner: Image.fromarray(slide.read(level, box)) for corner, box in boxes.items()}
