"""Reading a dataset folder. The records are the truth; the manifest is made from them."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from formats import tensors
from formats.bag import Bag
from formats.commands import remove_command, step_command
from formats.errors import UNAVAILABLE, Refused, SlideError, require_exists
from formats.files import digest, parse_json, read_documents, sha256
from formats.paths import fetched, follow_link, in_bucket, map_at
from formats.read_ahead import ReadAhead
from formats.records import (
    File,
    Header,
    Kind,
    Outdated,
    Record,
    Roster,
    Upstream,
    signature,
    slide_key,
)
from formats.removed import Removed
from formats.shards import Tiles, read_shard
from formats.tensors import Tensors

HEADER = "dataset.json"
MANIFEST = "manifest.parquet"
DATA_FILES = {"features": "features.safetensors", "bags": "bag.safetensors"}
OVERLAY = "overlay.jpg"
ASSIGNMENTS = "assignments.safetensors"
GUIDE = "guide.safetensors"


def is_dataset(path: Path) -> bool:
    return (path / HEADER).is_file()


def slide_folder(slide_id: str) -> Path:
    """Where a slide's files are, relative to the dataset."""
    return Path("slides", slide_key(slide_id))


def read_record(path: Path) -> Record:
    return parse_json(path.read_bytes(), Record, "record", path)


def location(dataset: Path) -> str:
    return digest(dataset.resolve().as_uri())


def why_outdated(note: Outdated) -> str:
    cause = note.failure or "Run the step again with this slide."
    return f"Its input has changed, so its earlier result is kept but not used. {cause}"


class Dataset:
    """A tile, feature or bag dataset. Data is checked against its checksum as it is read.

    With `only`, it is as if it had no other slides.
    """

    def __init__(self, path: Path, *, only: Collection[str] | None = None) -> None:
        try:
            document = (path / HEADER).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            require_exists(path)
            raise Refused(
                f"{path} is not a dataset: it has no {HEADER}. Give a folder that `toolkit tile`, "
                "`embed`, `cluster`, `import` or `merge` wrote with --out."
            ) from None
        header = parse_json(document, Header, "dataset", path / HEADER)
        self.path, self.kind, self.recipe = path, header.kind, header.recipe
        self._only = None if only is None else set(only)

    def reopen(self) -> "Dataset":
        """The same dataset, of which nothing has been read but its header, which never changes."""
        fresh = object.__new__(Dataset)
        fresh.path, fresh.kind, fresh.recipe = self.path, self.kind, self.recipe
        fresh._only = self._only
        return fresh

    @cached_property
    def removed(self) -> Removed:
        return Removed(self.path)

    def record_paths(self) -> list[Path]:
        if self._only is None:
            paths = list((self.path / "records").glob("*.json"))
        else:
            named = (self.path / "records" / f"{slide_key(name)}.json" for name in self._only)
            paths = [path for path in named if path.exists()]
        return [path for path in paths if not self.removed.owns(path)]

    @cached_property
    def stored(self) -> dict[str, Record]:
        """Every slide's record as it is on disk, by slide id and in that order."""
        records = map_at(self.path, read_record, self.record_paths())
        return {record.slide_id: record for record in sorted(records, key=lambda r: r.slide_id)}

    def notes(self) -> dict[str, Outdated]:
        """Every note in `outdated/`. One applies only to the record with its `source`."""
        notes = read_documents(self.path / "outdated", Outdated, "outdated")
        return {note.slide_id: note for note in notes.values()}

    @cached_property
    def outdated(self) -> dict[str, Outdated]:
        """The slides whose result was made from an earlier version of their input."""
        return {
            name: note
            for name, note in sorted(self.notes().items())
            if name in self.stored and self.stored[name].source == note.source
        }

    @cached_property
    def records(self) -> dict[str, Record]:
        """The records that a later step takes. An outdated result counts as a failure."""
        return self.stored | {
            name: replace(
                self.stored[name], status="failed", message=why_outdated(note), n_tiles=0, files=()
            )
            for name, note in self.outdated.items()
        }

    def rosters(self) -> dict[Path, Roster]:
        return read_documents(self.path / "rosters", Roster, "roster")

    @cached_property
    def _rosters(self) -> dict[Path, Roster]:
        return self.rosters()

    def is_pending(self, slide_id: str) -> bool:
        """Whether a slide has yet to be tried on its present input."""
        if slide_id in self.removed or (self._only is not None and slide_id not in self._only):
            return False
        if note := self.outdated.get(slide_id):
            return note.failure is None
        return slide_id not in self.stored

    def unfinished(self) -> list[str]:
        """A sentence for each reason why this dataset is not a whole and current result."""
        reasons = [self._describe_pending(path, roster) for path, roster in self._rosters.items()]
        if not self._rosters and not self.stored and not self.removed:
            reasons.append("It has no slide yet. Run the step that started it again.")
        reasons += [self._describe_changed_upstream(), self.describe_removed_upstream()]
        return [reason for reason in reasons if reason]

    def _describe_pending(self, path: Path, roster: Roster) -> str | None:
        shards = [list(filter(self.is_pending, shard)) for shard in roster.shards]
        slides = [slide for shard in shards for slide in shard]
        if not slides:
            return None
        names = ", ".join(f"{i}/{len(shards)}" for i, shard in enumerate(shards) if shard)
        state = "outdated in" if slides[0] in self.outdated else "missing from"
        return (
            f"{len(slides)} slides, such as {slides[0]}, are {state} shard {names}. "
            f"Run that step again to finish, or delete {path} to go on without them."
        )

    def _describe_changed_upstream(self) -> str | None:
        if not self.changed_upstream:
            return None
        slide = min(self.changed_upstream)
        chain = self.changed_upstream[slide]
        steps = [
            step_command(source.path, made.path, made.recipe)
            for source, made in itertools.pairwise(chain)
        ]
        return (
            f"{len(self.changed_upstream)} slides, such as {slide}, have changed in "
            f"{chain[0].path} since they were made. Run {', then '.join(steps)}."
        )

    @cached_property
    def inputs(self) -> list["Dataset"]:
        """The datasets that this one was made from, as far as they are still at hand."""
        found = []
        for upstream in dict.fromkeys(roster.upstream for roster in self._rosters.values()):
            with contextlib.suppress(*UNAVAILABLE):
                if source := self._input(upstream):
                    found.append(source)
        return found

    @cached_property
    def changed_upstream(self) -> dict[str, list["Dataset"]]:
        """The slides that have changed in an earlier dataset, with each from there to this one."""
        results = {name: r for name, r in self.records.items() if r.status != "failed"}
        changed, confirmed = {}, set()
        for source in self.inputs:
            with contextlib.suppress(*UNAVAILABLE):
                for name in results.keys() & source.records.keys():
                    if signature(source.records[name]) != results[name].source:
                        changed[name] = [source, self]
                    elif name in source.changed_upstream:
                        changed[name] = [*source.changed_upstream[name], self]
                    else:
                        confirmed.add(name)
        return {name: chain for name, chain in changed.items() if name not in confirmed}

    def describe_removed_upstream(self) -> str | None:
        """A sentence on the slides that were removed from an earlier dataset, and are here."""
        for chain in self._input_chains():
            with contextlib.suppress(*UNAVAILABLE):
                if chain[0].removed and (lost := [n for n in self.stored if n in chain[0].removed]):
                    return (
                        f"{len(lost)} slides, such as {lost[0]}, were removed from {chain[0].path} "
                        f"and are still in {self.path}. Run "
                        f"{remove_command((later.path for later in chain[1:]), lost)}."
                    )
        return None

    def _input_chains(self) -> Iterator[list["Dataset"]]:
        for source in self.inputs:
            yield [source, self]
            yield from ([*chain, self] for chain in source._input_chains())

    def _input(self, upstream: Upstream | None) -> "Dataset | None":
        if upstream is None or upstream.location != location(self.path):
            return None
        source = Dataset(follow_link(self.path, upstream.path), only=self._only)
        own_step = {"features": "embedding", "bags": "clustering"}.get(self.kind)
        if own_step is None or source.kind == self.kind:
            return None
        made_from = replace(self.recipe, **{own_step: None}, assumed=source.recipe.assumed)
        return source if source.recipe == made_from else None

    def require(self, *kinds: Kind) -> "Dataset":
        """Refuse a dataset of another kind, or one that holds only part of its cohort."""
        if self.kind not in kinds:
            raise Refused(
                f"{self.path} holds {self.kind}, and this step takes {' or '.join(kinds)}. "
                "The steps run in the order tile, embed, cluster, train."
            )
        if reasons := self.unfinished():
            raise Refused(f"{self.path} is unfinished: {' '.join(reasons)}")
        return self

    def checked(self, record: Record, file: File, *, fetch: bool = False) -> Path:
        """The path of one of a slide's files, once it has matched its checksum.

        With `fetch`, a path in a bucket holds the bytes that were checked.
        """
        path = self.path / slide_folder(record.slide_id) / file.name
        if fetch:
            with contextlib.suppress(FileNotFoundError):
                path = fetched(path)
        if not path.is_file() or path.stat().st_size != file.size or sha256(path) != file.sha256:
            cause = "does not match its checksum" if path.exists() else "is missing"
            raise SlideError(
                f"{path} {cause}. Copy it again, or delete it and rerun the step that made it."
            )
        return path

    def tensors(self, record: Record) -> Tensors:
        """A slide's features and coordinates, or its bag."""
        if self.kind == "bags" and in_bucket(self.path):
            known = self.records.get(record.slide_id)
            if record.status == "ok" and known == record:
                return self._bags_ahead(record.slide_id)
        return self._read(record, DATA_FILES[self.kind], self.kind)

    @cached_property
    def _bags_ahead(self) -> ReadAhead[Tensors]:
        names = [name for name, record in self.records.items() if record.status == "ok"]
        return ReadAhead(names, lambda n: self._read(self.records[n], DATA_FILES["bags"], "bags"))

    def assignments(self, record: Record) -> Tensors:
        """Which tile went to which prototype. Empty for a bag that came from elsewhere."""
        kept = any(file.name == ASSIGNMENTS for file in record.files)
        return self._read(record, ASSIGNMENTS, "assignments") if kept else {}

    def _read(self, record: Record, name: str, kind: str) -> Tensors:
        file = next((file for file in record.files if file.name == name), None)
        if file is None:
            raise SlideError(f"{record.slide_id} has no {name} in {self.path}. Make it again.")
        return tensors.read(self.checked(record, file, fetch=True), kind)

    def bag(self, record: Record) -> Bag:
        bag = Bag.from_tensors(self.tensors(record))
        bag.check(dim=self.recipe.dim, k=self.recipe.k, n_tiles=record.n_tiles)
        return bag

    def tiles(self, record: Record) -> Iterator[Tiles]:
        """A slide's tiles, a shard at a time."""
        count = 0
        for file in record.files:
            if file.name.endswith(".tar"):
                shard = read_shard(self.checked(record, file, fetch=True))
                count += len(shard.images)
                yield shard
        if count != record.n_tiles:
            raise SlideError(
                f"{self.path} has {count} tiles of {record.slide_id}, and its record counts "
                f"{record.n_tiles}. Tile the slide again."
            )
