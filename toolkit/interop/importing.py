"""The `import` step."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from formats.dataset import DATA_FILES, Dataset, is_dataset
from formats.errors import Refused, SlideError
from formats.recipe import Imported, Recipe
from formats.records import Details, Record
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.inputs import (
    FEATURE_SUFFIXES,
    find_files,
    refuse_shared_ids,
    size_on_disk,
    slide_id,
)
from toolkit.batch.runner import Job, Outcome, Summary, Task, file_signature, run_batch
from toolkit.interop.defects import checked_norms
from toolkit.interop.layouts import FeatureFile, read_feature_file
from toolkit.paths import takes_paths
from toolkit.slides.scale import check_slide_mpp


@takes_paths
def import_features(
    inputs: Sequence[Path],
    out: Path,
    *,
    encoder: str,
    mpp: float | None = None,
    size: int | None = None,
    slide_mpp: float | None = None,
    workers: int | None = None,
) -> Summary:
    """Turn CLAM, TRIDENT or STAMP feature files into a feature dataset.

    `mpp` and `size` state how the tiles were cut, where the files do not. `slide_mpp`, the slides'
    own scale, turns STAMP's microns into level-0 pixels.
    """
    check_slide_mpp(slide_mpp)
    files = _choose_files(inputs)
    first_path, first = _first_with_tiles(files)
    earlier = Dataset(out).recipe.imported if is_dataset(out) else None
    imported = Imported(
        encoder=encoder,
        dim=first.features.shape[1],
        mpp=first.mpp if mpp is None else mpp,
        size=first.size if size is None else size,
        origin=earlier.origin if earlier else os.urandom(8).hex(),
    )
    if conflict := _conflict(first, imported, first):
        raise Refused(f"{first_path} has {conflict}. Correct that option, or leave it out.")
    output = DatasetWriter(out, "features", Recipe(imported=imported))

    def import_file(path: Path, task: Task) -> Outcome:
        found = read_feature_file(path)
        if not len(found.features):
            return Outcome(0, "The file holds no tiles.")
        checked_norms(path, found.features)
        if conflict := _conflict(found, imported, first):
            raise SlideError(f"{path} has {conflict}. Import it into a dataset of its own.")
        task.writers[0].write_tensors(DATA_FILES["features"], found.tensors(slide_mpp), "features")
        details: Details = {"imported_from": found.tool, **found.details}
        if slide_mpp:
            details["slide_mpp"] = slide_mpp
        return Outcome(len(found.features), details=details)

    jobs = [
        Job(Record(slide_id=slide_id(f.name)), f, file_signature([f], slide_mpp), size_on_disk([f]))
        for f in files
    ]
    return run_batch("import", jobs, import_file, [output], concurrency=workers or cpu_count())


def _choose_files(inputs: Sequence[Path]) -> list[Path]:
    # Beside their features, CLAM and TRIDENT keep `patches`, which holds coordinates alone.
    found = find_files(inputs, FEATURE_SUFFIXES)
    found = [path for path in found if path.parent.name != "patches"] or found
    # CLAM writes each slide twice, and only the .h5 file has the coordinates.
    twins = {(p.parent.parent, slide_id(p.name)) for p in found if p.suffix.lower() == ".h5"}
    files = [
        path
        for path in found
        if path.suffix.lower() != ".pt" or (path.parent.parent, slide_id(path.name)) not in twins
    ]
    refuse_shared_ids((slide_id(path.name), path) for path in files)
    return files


def _first_with_tiles(files: Sequence[Path]) -> tuple[Path, FeatureFile]:
    for path in files:
        with contextlib.suppress(SlideError):
            if len((found := read_feature_file(path)).features):
                return path, found
    try:
        read_feature_file(files[0])
    except SlideError as error:
        raise Refused(f"None of the files can be imported. {error}") from error
    raise Refused(f"{files[0]} holds no tiles, nor does any other file. Extract them again.")


def _conflict(found: FeatureFile, imported: Imported, first: FeatureFile) -> str | None:
    """How a file contradicts what the dataset says of all its slides."""
    numbers = {
        "features a tile": (found.features.shape[1], imported.dim),
        "microns per pixel (--mpp)": (found.mpp, imported.mpp),
        "pixels a side (--size)": (found.size, imported.size),
    }
    for name, (stated, expected) in numbers.items():
        if stated and expected and not math.isclose(stated, expected, rel_tol=1e-4):
            return f"{stated:g} {name}, not {expected:g}"
    if found.encoder and first.encoder and found.encoder != first.encoder:
        return f"the encoder {found.encoder}, not {first.encoder}"
    ours, theirs = (file.details.get("target_magnification") for file in (found, first))
    if ours and theirs and ours != theirs:
        return f"the magnification {ours}, not {theirs}"
    return None
