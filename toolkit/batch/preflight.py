"""What a call checks, and tells readers, before any work."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from formats import manifest
from formats.commands import remove_command
from formats.dataset import Dataset, is_dataset, location
from formats.errors import Refused, listed
from formats.files import digest
from formats.paths import map_at
from formats.records import Origin, Record
from formats.removal import finish_removals
from formats.writer import DatasetWriter
from toolkit.batch.inputs import is_table, place_of, slide_id
from toolkit.batch.job import UNREACHABLE, Job
from toolkit.batch.origins import is_another_slide, same_id_message
from toolkit.batch.removed_slides import exclude_removed, removed_jobs

log = logging.getLogger(__name__)

Jobs = Mapping[str, Job[Any]]


def prepare_outputs(
    step: str,
    outputs: Sequence[DatasetWriter],
    jobs: Jobs,
    shards: list[list[str]],
    index: int,
    inputs: Sequence[Path],
) -> tuple[list[str], list[dict[str, Record]]]:
    """Finish interrupted work, mark outdated results, and write the roster of all shards.

    Returns the slides of shard `index`, and each output's current results.
    """
    for output in outputs:
        removed = finish_removals(output.path)
        output.recover()
        gone = removed_jobs(output.path, removed, jobs)
        exclude_removed(step, output.path, gone)
        jobs = {name: job for name, job in jobs.items() if name not in gone}
    shards = [[name for name in shard if name in jobs] for shard in shards]
    signatures = {name: job.signature for name, job in jobs.items() if job.signature != UNREACHABLE}
    results = [output.results(signatures) for output in outputs]
    for output, earlier in zip(outputs, results, strict=True):
        _check_origins(step, output, jobs, earlier, set(shards[index]))

    current = []
    for output, earlier in zip(outputs, results, strict=True):
        current.append(output.compare_with_input(earlier, signatures))
        if earlier and output.read().notes():
            manifest.rebuild(output.path)
        _write_roster(step, output, jobs, shards, inputs)
    return shards[index], current


def _check_origins(
    step: str,
    output: DatasetWriter,
    jobs: Jobs,
    results: Mapping[str, Record],
    own: Collection[str],
) -> None:
    """Refuse another slide with a finished one's id, note a move, and name each new scan."""
    place, replaced = cache(location), []
    moved: dict[str, Origin] = {}
    for name, record in sorted(results.items()):
        job, before = jobs[name], record.origin
        if job.input is None:
            continue
        has_moved = before and before.place != job.input.locate(place)
        if not has_moved and record.source == job.signature:
            continue
        if (now := job.input.origin()) is None:
            continue
        if is_another_slide(output.slide(name), record, now):
            raise Refused(same_id_message(job.input, output.slide(name)))
        if not before or before.content != now.content:
            if record.status == "ok":
                replaced.append(name)
        elif has_moved:
            moved[name] = now
    for name in moved.keys() & own:
        with output.claim(name):
            output.slide(name).note_move(moved[name])
    if replaced:
        log.warning(
            f"{step}: the input of {len(replaced)} finished slides has changed, so their results "
            f"in {output.path} are replaced: {listed(replaced)}."
        )


def _write_roster(
    step: str, output: DatasetWriter, jobs: Jobs, shards: list[list[str]], inputs: Sequence[Path]
) -> None:
    searched, around_files = _input_folders(inputs)
    folders = digest(sorted(folder.as_uri() for folder in searched | around_files))
    # Another job may have been given the other files of such a folder.
    beside = cache(lambda: {slide_id(f.name) for folder in around_files for f in folder.glob("*")})

    def is_gone(name: str) -> bool:
        return name not in jobs and name not in beside()

    # The same cohort as an earlier call's is in the same folders, or is a folder that has moved.
    rosters = output.read().rosters().values()
    earlier = [
        roster.slide_ids
        for roster in rosters
        if roster.folders == folders or (not around_files and roster.slide_ids & jobs.keys())
    ]
    lost = sorted(filter(is_gone, set().union(*earlier)))
    if lost and (unfinished := output.stop_expecting(folders, is_gone)):
        log.warning(
            f"{len(unfinished)} slides that an earlier call did not finish are no longer in the "
            f"input, such as {unfinished[0]}. {output.path} goes on without them."
        )
    made_from = inputs[0] if len(inputs) == 1 and is_dataset(inputs[0]) else None
    output.expect(shards, folders=folders, made_from=made_from)
    if rosters and made_from and (removed := output.read().describe_removed_upstream()):
        log.warning(f"{step}: {removed}")
    elif lost and (kept := sorted(Dataset(output.path, only=lost).stored)):
        log.warning(
            f"{step}: {len(kept)} slides of {output.path} are no longer in the input, such as "
            f"{kept[0]}. They are kept. To take them out, run "
            f"{remove_command([output.path], kept)}."
        )


def _input_folders(inputs: Sequence[Path]) -> tuple[set[Path], set[Path]]:
    """The folders and tables that were given whole, and the folders of the single files."""
    whole = map_at(place_of(inputs), lambda path: is_table(path) or path.is_dir(), inputs)
    searched, around_files = set(), set()
    for path, is_whole in zip(inputs, whole, strict=True):
        if is_whole:
            searched.add(path.resolve())
        else:
            around_files.add(path.parent.resolve())
    return searched, around_files
