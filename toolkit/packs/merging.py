"""The `merge` step: packs and bag datasets as one bag dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from formats.dataset import DATA_FILES, Dataset
from formats.errors import Refused
from formats.files import digest
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.runner import Job, Outcome, Summary, Task, run_batch
from toolkit.cohort.collection import Member, open_collection
from toolkit.paths import takes_paths


@takes_paths
def merge(
    inputs: Sequence[Path],
    out: Path,
    *,
    label_map: Mapping[str, str] | None = None,
    assume_compatible: bool = False,
) -> Summary:
    """Join sites' bags, with their labels. A pack's slides and patients become `site/id`."""
    if out.resolve() in {path.resolve() for path in inputs}:
        raise Refused(f"{out} is one of the inputs. Choose another --out.")
    collection = open_collection(
        inputs, assume_compatible=assume_compatible, label_map=label_map, merging=True
    )
    if collection.kind != "bags":
        raise Refused(f"{inputs[0]} holds features. Run `toolkit cluster` on it first.")
    output = DatasetWriter(out, "bags", collection.recipe)
    # Slides already there would miss the checks on classes and duplicates.
    if strangers := Dataset(out).records.keys() - {m.record.slide_id for m in collection.members}:
        raise Refused(
            f"{out} has slides that these inputs lack, such as {min(strangers)}. "
            "Give every input again, or choose another --out."
        )

    def copy_bag(member: Member, task: Task) -> Outcome:
        task.writers[0].write_tensors(DATA_FILES["bags"], member.load(), "bags")
        return Outcome(member.record.n_tiles)

    jobs = [Job(m.record, m, digest(m.record), m.record.n_tiles) for m in collection.members]
    return run_batch("merge", jobs, copy_bag, [output], concurrency=cpu_count())
