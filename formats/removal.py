"""Taking slides out of a dataset.

One file in `removed/` takes them all out at once, for every reader. Their files are deleted after
that, and whoever writes to the dataset next finishes what a killed process left.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from formats import manifest
from formats.dataset import Dataset
from formats.files import digest, write_json
from formats.locks import NumberedLocks
from formats.paths import in_bucket, map_at, remove_tree
from formats.records import Removal, id_hash, lock_number, slide_key
from formats.removed import Removed


def remove_slides(
    dataset: Path,
    slide_ids: Collection[str],
    *,
    patients: Collection[str] = (),
    contents: Mapping[str, bool] | None = None,
    lasting: bool = True,
) -> None:
    """Delete all that a dataset has of some slides.

    If that is `lasting`, no step adds them again, nor a slide whose `case_id` is in `patients`.
    """
    if slide_ids or patients:
        slides, cases = (sorted(map(id_hash, set(names))) for names in (slide_ids, patients))
        known = dict(sorted((contents or {}).items()))
        removal = Removal(slides=slides, patients=cases, contents=known, lasting=lasting)
        # A repeated call no longer finds the contents, and must not leave a second file.
        if not any(
            old.lasting and set(slides) <= set(old.slides) and set(cases) <= set(old.patients)
            for old in Removed(dataset).removals.values()
        ):
            write_json(dataset / "removed" / f"{digest(removal)}.json", removal)
    locks = NumberedLocks(dataset)

    def wait_for_writer(slide_id: str) -> None:
        with locks.hold(lock_number(slide_key(slide_id))):
            pass

    map_at(dataset, wait_for_writer, slide_ids)  # none starts on it from now on
    finish_removals(dataset, rebuild=True)


def undeleted_files(dataset: Path, removed: Removed) -> list[Path]:
    """The records, notes and folders of removed slides that have yet to be deleted."""
    folders = [dataset / name for name in ("outdated", "slides", "records")] if removed else []
    found = [path for folder in folders for path in folder.glob("*") if removed.owns(path)]
    # Some servers go on listing a folder that has been emptied.
    return [p for p in found if not in_bucket(p) or p.is_file() or any(p.rglob("*"))]


def finish_removals(dataset: Path, *, rebuild: bool = False) -> Removed:
    """Returns the removals that last."""
    if not (removed := Removed(dataset)):
        return removed
    locks = NumberedLocks(dataset)

    def delete(path: Path) -> None:
        with locks.hold(lock_number(path.name.removesuffix(".json"))):
            remove_tree(path)

    if paths := undeleted_files(dataset, removed):
        rebuild = True
        map_at(dataset, delete, paths)
    for path, roster in Dataset(dataset).rosters().items():
        if gone := {name for name in roster.slide_ids if name in removed}:
            write_json(path, roster.without(gone))
    if rebuild:
        manifest.rebuild(dataset)
    for path, removal in removed.removals.items():
        if not removal.lasting:
            path.unlink(missing_ok=True)
    return Removed(dataset)
