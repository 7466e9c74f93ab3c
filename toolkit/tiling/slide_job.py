"""One slide's way through the workers. `tile` and `embed` share it, so their tiles are the same."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from formats.errors import Refused, SlideError
from formats.recipe import Recipe, Tiling, validate
from formats.records import Record
from toolkit.batch.isolation import Workers
from toolkit.batch.runner import Job, Outcome, Task, file_signature
from toolkit.slides.discover import discover
from toolkit.slides.names import size_on_disk, slide_id
from toolkit.slides.options import Reading
from toolkit.slides.scale import check_slide_mpp, read_mpp_table
from toolkit.tiling.overview import Overview, paste
from toolkit.tiling.plan import Plan, Request, lay_out_overview, read_windows, survey

log = logging.getLogger(__name__)

PART_PIXELS = 512 * 224 * 224  # a shard, and a worker's unit of work
SPREAD_PARTS = 8
MAX_DROPPED_SHARE, ALWAYS_DROPPABLE = 0.02, 4  # one damaged stored tile touches four of ours


def slide_jobs(inputs: Sequence[Path], tiling: Tiling, reading: Reading) -> list[Job[Request]]:
    validate(Recipe(tiling=tiling))
    if tiling.overlap >= tiling.size:
        raise Refused(f"--overlap {tiling.overlap} must be less than the size, {tiling.size}.")
    check_slide_mpp(reading.slide_mpp)
    slides = discover(inputs)
    ids = [slide.slide_id for slide in slides]
    scales = read_mpp_table(reading.mpp_table, ids) if reading.mpp_table else {}
    outlines = find_regions(reading.regions) if reading.regions else {}
    for given, source in ((scales, reading.mpp_table), (outlines, reading.regions)):
        strangers = given.keys() - set(ids)
        if source and len(strangers) == len(given):
            raise Refused(f"{source} names none of the slides. Use their ids, such as {ids[0]}.")
        if strangers:
            log.warning(
                f"{source} names {len(strangers)} slides not given, such as {min(strangers)}."
            )
    jobs = []
    for slide in slides:
        listed, regions = scales.get(slide.slide_id), outlines.get(slide.slide_id)
        request = Request(slide.slide_id, slide.files[0], tiling, reading, listed, regions)
        signature = file_signature(slide.files, listed, regions and regions.read_bytes())
        jobs.append(
            Job(
                Record(slide_id=slide.slide_id),
                request,
                signature,
                size_on_disk(slide.files),
                still_valid=partial(_same_fallback, reading.slide_mpp),
            )
        )
    return jobs


def _same_fallback(slide_mpp: float | None, record: Record) -> bool:
    """--slide-mpp matters only to the slides that used it."""
    return record.details.get("mpp_source") != "option" or record.details["slide_mpp"] == slide_mpp


def find_regions(path: Path) -> dict[str, Path]:
    if not path.exists():
        raise Refused(
            f"{path} does not exist. Give --regions a folder of <slide_id>.geojson files."
        )
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return {slide_id(f.stem): f for f in files if f.suffix.lower() in (".geojson", ".json")}


class SlideJob:
    """Plans a slide, writes its overlay and outline, and splits its tiles into parts."""

    def __init__(self, request: Request, task: Task, workers: Workers) -> None:
        level, box, groups = workers.call(lay_out_overview, request)
        canvas = np.empty((box.height, box.width, 4), np.uint8)
        results = workers.map(partial(read_windows, request, level), groups, ahead=workers.count)
        for windows, parts in zip(groups, results, strict=True):
            for window, part in zip(windows, parts, strict=True):
                paste(canvas, box, part, window)
        view = Overview(level, box, np.ascontiguousarray(canvas[..., :3]), canvas[..., 3] > 0)
        found = workers.call(survey, request, view)
        for name, picture in found.pictures.items():
            task.writers[0].write(name, picture)
        self._request, self._details, self._plan = request, found.details, found.plan
        self.planned = len(found.plan.corners)

    def parts(self, *, spread: bool) -> list[Plan]:
        """`spread` makes smaller parts of a small slide, so that it too keeps workers busy."""
        step = max(PART_PIXELS // self._request.tiling.size**2, 1)
        if spread:
            step = min(step, max(math.ceil(self.planned / SPREAD_PARTS), step // 8))
        starts = range(0, self.planned, step)
        return [replace(self._plan, corners=self._plan.corners[at : at + step]) for at in starts]

    def outcome(self, n_tiles: int) -> Outcome:
        dropped = self.planned - n_tiles
        if dropped > (max(ALWAYS_DROPPABLE, MAX_DROPPED_SHARE * self.planned) if n_tiles else 0):
            raise SlideError(
                f"{self._request.path} is damaged: {dropped} of its {self.planned} tiles cannot "
                "be decoded. Copy it again, or rescan the slide."
            )
        message = f"{dropped} damaged tiles were left out." if dropped else ""
        if not self.planned:
            message = "No tile has enough tissue. See the slide's overlay.jpg."
        return Outcome(n_tiles, message, {**self._details, "dropped_tiles": dropped})
