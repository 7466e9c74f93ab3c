"""One slide's way through the workers. `tile` and `embed` share it, so their tiles are the same."""

import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np

from formats.errors import SlideError
from formats.paths import in_bucket
from toolkit.batch.isolation import Workers
from toolkit.batch.job import Outcome, SlideWork
from toolkit.slides.readers.staging import staged
from toolkit.tiling.overview import Overview, paste
from toolkit.tiling.plan import Plan, survey
from toolkit.tiling.request import (
    Request,
    check_overview,
    lay_out_overview,
    read_windows,
    reads_by_ranges,
)

log = logging.getLogger(__name__)

PART_PIXELS = 512 * 224 * 224  # a shard, and a worker's unit of work
SPREAD_PARTS = 8
MAX_DROPPED_SHARE, ALWAYS_DROPPABLE = 0.02, 4  # one damaged stored tile touches four of ours


class SlideJob:
    """Plans a slide, writes its overlay and outline, and splits its tiles into parts."""

    def __init__(self, request: Request, task: SlideWork, workers: Workers) -> None:
        request = _staged_if_needed(request, task, workers)
        level, box, groups = workers.call(lay_out_overview, request)
        canvas = np.empty((box.height, box.width, 4), np.uint8)
        results = workers.map(partial(read_windows, request, level), groups, ahead=workers.count)
        for windows, parts in zip(groups, results, strict=True):
            for window, part in zip(windows, parts, strict=True):
                paste(canvas, box, part, window)
        view = Overview(level, box, np.ascontiguousarray(canvas[..., :3]), canvas[..., 3] > 0)
        workers.call(check_overview, request, view)
        found = workers.call(survey, request, view)
        for name, picture in found.pictures.items():
            task.writers[0].write(name, picture)
        self._request, self._details, self._plan = request, found.details, found.plan
        self.planned, self._concern = len(found.plan.corners), found.concern
        if found.concern:
            log.warning(f"{task.slide_id}: {found.concern}")
        task.take_turn()

    def parts(self, *, spread: bool) -> list[Plan]:
        """`spread` makes smaller parts of a small slide, so that it too keeps workers busy."""
        step = max(PART_PIXELS // self._request.tiling.size**2, 1)
        if spread:
            step = min(step, max(math.ceil(self.planned / SPREAD_PARTS), step // 8))
        starts = range(0, self.planned, step)
        return [replace(self._plan, corners=self._plan.corners[at : at + step]) for at in starts]

    def outcome(self, n_tiles: int) -> Outcome:
        dropped = self.planned - n_tiles
        allowed = max(ALWAYS_DROPPABLE, MAX_DROPPED_SHARE * self.planned) if n_tiles else 0
        if dropped > allowed:
            raise SlideError(
                f"{self._request.path} is damaged: {dropped} of its {self.planned} tiles cannot "
                "be decoded. Copy it again, or rescan the slide."
            )
        message = f"{dropped} damaged tiles were left out." if dropped else ""
        if not self.planned:
            message = "No tile has enough tissue. See the slide's overlay.jpg."
        details = {**self._details, "dropped_tiles": dropped}
        if self._request.slide.scene_of:
            details["scene_of"] = self._request.slide.scene_of
        return Outcome(n_tiles, f"{message} {self._concern}".strip(), details)


def _staged_if_needed(request: Request, task: SlideWork, workers: Workers) -> Request:
    """A slide in a bucket is read by ranges if it can be, and else from a temporary copy."""
    if not in_bucket(request.path) or workers.call(reads_by_ranges, request):
        return request
    copies = task.cleanup.enter_context(staged(request.slide.files))
    return replace(request, slide=replace(request.slide, files=copies))
