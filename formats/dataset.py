"""Reading a dataset folder. The records are the truth; the manifest is made from them."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from formats import tensors
from formats.bag import Bag
from formats.errors import Refused, SlideError
from formats.files import parse_json, sha256
from formats.records import File, Header, Kind, Record, Roster, slide_key
from formats.shards import Tiles, read_shard
from formats.tensors import Tensors

HEADER = "dataset.json"
MANIFEST = "manifest.parquet"
DATA_FILES = {"features": "features.safetensors", "bags": "bag.safetensors"}
OVERLAY = "overlay.jpg"
ASSIGNMENTS = "assignments.safetensors"


def is_dataset(path: Path) -> bool:
    return (path / HEADER).is_file()


def slide_folder(slide_id: str) -> Path:
    """Where a slide's files are, relative to the dataset."""
    return Path("slides", slide_key(slide_id))


def read_record(path: Path) -> Record:
    return parse_json(path.read_bytes(), Record, "record", path)


class Dataset:
    """A tile, feature or bag dataset. Data is checked against its checksum as it is read."""

    def __init__(self, path: Path) -> None:
        if not is_dataset(path):
            raise Refused(
                f"{path} has no {HEADER}. Give a folder that a toolkit step wrote with --out."
                if path.exists()
                else f"{path} does not exist. Check the path, and in a container its mount."
            )
        header = parse_json((path / HEADER).read_bytes(), Header, "dataset", path / HEADER)
        self.path, self.kind, self.recipe = path, header.kind, header.recipe

    def record_paths(self) -> list[Path]:
        return list((self.path / "records").glob("*.json"))

    @cached_property
    def records(self) -> dict[str, Record]:
        """Every slide's record, by slide id and in that order."""
        records = sorted(map(read_record, self.record_paths()), key=lambda r: r.slide_id)
        return {record.slide_id: record for record in records}

    def unfinished(self) -> list[str]:
        """A sentence for each call that still owes this dataset some slides."""
        owed = []
        for path in sorted((self.path / "rosters").glob("*.json")):
            shards = parse_json(path.read_bytes(), Roster, "roster", path).shards
            missing = [[s for s in shard if s not in self.records] for shard in shards]
            if slides := [slide for shard in missing for slide in shard]:
                names = ", ".join(f"{i}/{len(shards)}" for i, shard in enumerate(missing) if shard)
                owed.append(
                    f"{len(slides)} slides, such as {slides[0]}, are missing from shard {names}. "
                    f"Run that step again to finish, or delete {path} to go on without them."
                )
        return owed

    def require(self, *kinds: Kind) -> "Dataset":
        """Refuse a dataset of another kind, or one that holds only part of its cohort."""
        if self.kind not in kinds:
            raise Refused(
                f"{self.path} holds {self.kind}, and this step takes {' or '.join(kinds)}. "
                "The steps run in the order tile, embed, cluster, train."
            )
        if owed := self.unfinished():
            raise Refused(f"{self.path} is unfinished: {' '.join(owed)}")
        return self

    def checked(self, record: Record, file: File) -> Path:
        """The path of one of a slide's files, once it has matched its checksum."""
        path = self.path / slide_folder(record.slide_id) / file.name
        if not path.is_file() or path.stat().st_size != file.size or sha256(path) != file.sha256:
            cause = "does not match its checksum" if path.exists() else "is missing"
            raise SlideError(
                f"{path} {cause}. Copy it again, or delete it and rerun the step that made it."
            )
        return path

    def tensors(self, record: Record) -> Tensors:
        """A slide's features and coordinates, or its bag."""
        return self._read(record, DATA_FILES[self.kind], self.kind)

    def assignments(self, record: Record) -> Tensors:
        """Which tile went to which prototype. Empty for a bag that came from elsewhere."""
        kept = any(file.name == ASSIGNMENTS for file in record.files)
        return self._read(record, ASSIGNMENTS, "assignments") if kept else {}

    def _read(self, record: Record, name: str, kind: str) -> Tensors:
        file = next((file for file in record.files if file.name == name), None)
        if file is None:
            raise SlideError(f"{record.slide_id} has no {name} in {self.path}. Make it again.")
        return tensors.read(self.checked(record, file), kind)

    def bag(self, record: Record) -> Bag:
        bag = Bag.from_tensors(self.tensors(record))
        k = self.recipe.clustering.k if self.recipe.clustering else 0
        bag.check(dim=self.recipe.dim, k=k, n_tiles=record.n_tiles)
        return bag

    def tiles(self, record: Record) -> Iterator[Tiles]:
        """A slide's tiles, a shard at a time."""
        count = 0
        for file in record.files:
            if file.name.endswith(".tar"):
                shard = read_shard(self.checked(record, file))
                count += len(shard.images)
                yield shard
        if count != record.n_tiles:
            raise SlideError(
                f"{self.path} has {count} tiles of {record.slide_id}, and its record counts "
                f"{record.n_tiles}. Tile the slide again."
            )
