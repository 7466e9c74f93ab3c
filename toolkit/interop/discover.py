"""Which of the files in another tool's output folders hold tile features."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from toolkit.batch.inputs import FEATURE_SUFFIXES, find_files, refuse_shared_ids, slide_id
from toolkit.interop.layouts import holds_features

log = logging.getLogger(__name__)


def choose_files(inputs: Sequence[Path]) -> dict[str, Path]:
    """One file for each slide, by slide id."""
    found = find_files(inputs, FEATURE_SUFFIXES)
    # Beside their features, CLAM and TRIDENT keep coordinates, and TRIDENT a vector for each slide.
    side_folders = {
        folder
        for folder, example in {path.parent: path for path in found}.items()
        if folder.name.startswith("slide_features_")
        or (folder.name == "patches" and not holds_features(example))
    }
    if wanted := [path for path in found if path.parent not in side_folders]:
        found = wanted
        for folder in sorted(side_folders):
            log.info(f"import: passed over {folder}, which holds no tile features")
    # CLAM writes each slide twice, and only the .h5 file has the coordinates.
    twins = {_twin_key(path) for path in found if path.suffix.lower() != ".pt"}
    named = [
        (slide_id(path.name), path)
        for path in found
        if not (twins and path.suffix.lower() == ".pt" and _twin_key(path) in twins)
    ]
    refuse_shared_ids(named)
    return dict(named)


def _twin_key(path: Path) -> tuple[Path, str, str]:
    """The same for `h5_files/a.h5` and `pt_files/a.pt`, and not for `east/a.h5` and `west/a.pt`."""
    return path.parent.parent, re.sub("h5|pt", "", path.parent.name.lower()), slide_id(path.name)
