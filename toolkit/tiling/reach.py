"""Bringing a slide in a bucket within its reader's reach."""

from dataclasses import replace

from formats.paths import in_bucket
from toolkit.batch.isolation import Workers
from toolkit.batch.job import SlideWork
from toolkit.slides.readers.staging import staged
from toolkit.tiling.request import Request, reads_by_ranges


def within_reach(request: Request, task: SlideWork, workers: Workers) -> Request:
    """It is read by ranges if it can be, and else from a copy that lasts as long as the task."""
    if not in_bucket(request.path) or workers.call(reads_by_ranges, request):
        return request
    copies = task.cleanup.enter_context(staged(request.slide.files))
    return replace(request, slide=replace(request.slide, files=copies))
