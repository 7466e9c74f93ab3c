"""From slides and options to the runner's jobs."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from formats.errors import Refused
from formats.recipe import Recipe, Tiling, validate
from formats.records import Record
from toolkit.batch.inputs import size_on_disk
from toolkit.batch.runner import Job, file_signature
from toolkit.slides.discover import discover
from toolkit.slides.options import Reading
from toolkit.slides.scale import check_slide_mpp
from toolkit.tables.scales import read_mpp_table
from toolkit.tiling.regions import find_regions
from toolkit.tiling.request import Request

log = logging.getLogger(__name__)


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
        request = Request(slide, tiling, reading, listed, regions)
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
