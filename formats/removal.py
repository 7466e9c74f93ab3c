"""Taking slides out of a dataset.

One file in `removed/` takes them all out at once, for every reader. Their files are deleted after
that, and whoever writes to the dataset next finishes what a killed process left.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from formats import manifest
from formats.dataset import Dataset, Removed
from formats.files import digest, write_json
from formats.locks import locked_byte, open_lock
from formats.records import KEY_DIGITS, Removal, id_hash


def remove_slides(
    dataset: Path,
    slide_ids: Collection[str],
    *,
    patients: Collection[str] = (),
    lasting: bool = True,
) -> None:
    """Delete all that a dataset has of some slides.

    If that is `lasting`, no step adds them again, nor a slide whose `case_id` is in `patients`.
    """
    if slide_ids or patients:
        slides, cases = (sorted(map(id_hash, set(names))) for names in (slide_ids, patients))
        removal = Removal(slides=slides, patients=cases, lasting=lasting)
        write_json(dataset / "removed" / f"{digest(removal)}.json", removal)
    finish_removals(dataset, rebuild=True)


def remains(dataset: Path, removed: Removed) -> list[Path]:
    """The records, notes and folders of removed slides that have yet to be deleted."""
    folders = [dataset / name for name in ("outdated", "slides", "records")] if removed else []
    return [path for folder in folders for path in folder.glob("*") if removed.owns(path)]


def finish_removals(dataset: Path, *, rebuild: bool = False) -> None:
    if not (removed := Removed(dataset)):
        return
    with open_lock(dataset) as lock:
        # A slide that is being worked on is waited for, and leaves more files.
        while paths := remains(dataset, removed):
            rebuild = True
            for path in paths:
                with locked_byte(lock, int(path.name.removesuffix(".json")[-KEY_DIGITS:], 16)):
                    _delete(path)
    for path, roster in Dataset(dataset).rosters().items():
        shards = [[name for name in shard if name not in removed] for shard in roster.shards]
        if shards != roster.shards:
            write_json(path, replace(roster, shards=shards))
    if rebuild:
        manifest.rebuild(dataset)
    for path, removal in removed.removals.items():
        if not removal.lasting:
            path.unlink(missing_ok=True)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
