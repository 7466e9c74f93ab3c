"""From slides and options to the runner's jobs, and whether an earlier result still holds."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from formats.errors import Refused
from formats.files import digest
from formats.paths import as_path, in_bucket, map_at
from formats.recipe import Tiling, validate
from formats.records import Record
from formats.slide_writer import SlideWriter
from toolkit.batch.inputs import place_of, size_on_disk
from toolkit.batch.job import UNREACHABLE, Job, file_signature
from toolkit.batch.origins import SlideInput
from toolkit.slides.discover import discover
from toolkit.slides.files import SlideFiles
from toolkit.slides.options import Reading
from toolkit.slides.scale import check_slide_mpp
from toolkit.tiling.region_files import find_regions
from toolkit.tiling.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FinishedIds:
    """The slides that have a result in `out`, looked up one at a time."""

    out: Path

    def __contains__(self, name: object) -> bool:
        return SlideWriter(self.out, str(name)).result() is not None


def slide_jobs(
    inputs: Sequence[Path], out: Path, tiling: Tiling, reading: Reading
) -> list[Job[Request]]:
    validate(tiling)
    if tiling.overlap >= tiling.size:
        raise Refused(f"--overlap {tiling.overlap} must be less than the size, {tiling.size}.")
    check_slide_mpp(reading.slide_mpp)
    slides = discover(inputs, _FinishedIds(out))
    ids = [slide.slide_id for slide in slides]
    scales: Mapping[str, float | str] = {}
    outlines: Mapping[str, Path] = {}
    if reading.mpp_table is not None:
        from toolkit.tables.scales import read_mpp_table

        scales = read_mpp_table(as_path(reading.mpp_table), ids)
        _check_names(as_path(reading.mpp_table), scales.keys(), ids)
    if reading.regions is not None:
        outlines = find_regions(as_path(reading.regions))
        _check_names(as_path(reading.regions), outlines.keys(), ids)

    def job(slide: SlideFiles) -> Job[Request]:
        name = slide.slide_id
        listed, earlier = scales.get(name, slide.listed_mpp), SlideWriter(out, name).result()
        return _job(slide, tiling, reading, listed, outlines.get(name), earlier)

    return map_at(place_of([out, *(slide.files[0] for slide in slides)]), job, slides)


def _check_names(source: Path, names: Collection[str], ids: Sequence[str]) -> None:
    strangers = set(names) - set(ids)
    if len(strangers) == len(names):
        raise Refused(f"{source} names none of the slides. Use their ids, such as {ids[0]}.")
    if strangers:
        log.warning(f"{source} names {len(strangers)} slides not given, such as {min(strangers)}.")


def _job(
    slide: SlideFiles,
    tiling: Tiling,
    reading: Reading,
    listed: float | str | None,
    regions: Path | None,
    earlier: Record | None,
) -> Job[Request]:
    """`listed` is the slide's scale in the table or, as text, what is wrong with that cell.

    A signature has three words: for all of the input, for the input without its regions, and for
    --slide-mpp. An option that is left out of a rerun never undoes what it did before.
    """
    made = earlier.details if earlier else {}
    before = earlier.source.split() if earlier else []
    problem = listed if isinstance(listed, str) else None
    corrected_before = listed is None and made.get("mpp_source") == "table"
    if corrected_before:
        listed = float(made["slide_mpp"])
    plain = file_signature(slide.files, listed, None)
    whole = file_signature(slide.files, listed, regions.read_bytes()) if regions else plain
    signature = f"{whole} {plain} {digest(reading.slide_mpp)}"

    same_file = whole in before[:1] or plain in before[:2]
    same_input = whole in before[:1]
    if reading.regions is None and made.get("tissue_source") == "regions":
        same_input = same_file
        problem = "It was tiled within --regions before. Pass them again, or use another --out."
        if len(before) == 1:  # a one-word signature cannot be checked without the regions
            signature = UNREACHABLE
    if corrected_before and not same_file:
        problem = problem or (
            "Its scale was set by --mpp-table or a table of paths before, and it has changed "
            "since. List its scale in that table again."
        )
    scaled_by_option = made.get("mpp_source") == "option"
    same_scale = not scaled_by_option or reading.slide_mpp in (None, made["slide_mpp"])
    # Results with a one-word signature come from a tissue detector that missed pale slides.
    worth_retrying = earlier is not None and earlier.status == "empty" and len(before) == 1
    if plain == UNREACHABLE:
        signature, problem = UNREACHABLE, None
    elif earlier and same_input and same_scale and not worth_retrying:
        signature = earlier.source

    if reading.slide_mpp is None and same_file and scaled_by_option:
        reading = replace(reading, slide_mpp=float(made["slide_mpp"]))
    scale = None if isinstance(listed, str) else listed
    request = Request(slide, tiling, reading, scale, regions)
    return Job(
        Record(slide_id=slide.slide_id),
        request,
        signature,
        size_on_disk(slide.files),
        problem,
        SlideInput.of_files(slide.files),
        plans_first=in_bucket(slide.files[0]),
    )
