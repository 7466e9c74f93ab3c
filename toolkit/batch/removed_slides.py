"""Removed slides stay out of a dataset, under whichever id they come back."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from formats.dataset import Dataset
from formats.errors import listed
from formats.paths import map_at
from formats.removal import remove_slides
from formats.removed import Removed
from toolkit.batch.inputs import place_of
from toolkit.batch.job import Job

log = logging.getLogger(__name__)


def removed_jobs(dataset: Path, removed: Removed, jobs: Mapping[str, Job[Any]]) -> dict[str, Path]:
    """The jobs of removed slides, each with its removal."""
    if not removed:
        return {}
    found = {n: removed.covering(n, [job.known.case_id]) for n, job in jobs.items()}
    if removed.contents:
        stored = Dataset(dataset).stored
        new = {n: j.input for n, j in jobs.items() if j.input and not found[n] and n not in stored}
        place = place_of(each.path for each in new.values())
        origins = map_at(place, lambda each: each.origin(), list(new.values()))
        for name, origin in zip(new, origins, strict=True):
            found[name] = removed.contents.get(origin.content) if origin else None
    return {name: by for name, by in found.items() if by}


def exclude_removed(step: str, dataset: Path, slides: Mapping[str, Path]) -> None:
    """Say which slides stay out, and delete those that got in under another patient."""
    if not slides:
        return
    log.warning(
        f"{step}: {len(slides)} slides of the input were removed from {dataset}, and stay "
        f"out: {listed(sorted(slides))}. Take them out of the input too. To let "
        f"{min(slides)} back in, delete {slides[min(slides)]}."
    )
    if held := sorted(Dataset(dataset, only=slides).stored):
        remove_slides(dataset, held, lasting=False)
        log.warning(
            f"{step}: {len(held)} slides are now those of a removed patient, and are deleted "
            f"from {dataset}: {listed(held)}."
        )
