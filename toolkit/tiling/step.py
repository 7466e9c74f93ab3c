"""The `tile` step."""

from collections.abc import Sequence
from pathlib import Path

from formats.recipe import Recipe, Tiling
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.batch.job import Outcome, SlideWork
from toolkit.batch.runner import run_batch
from toolkit.batch.sharding import WHOLE, Shard
from toolkit.batch.summary import Summary
from toolkit.slides.options import DEFAULT_READING, Reading
from toolkit.tiling.cut import cut_to_shard
from toolkit.tiling.jobs import slide_jobs
from toolkit.tiling.request import Request
from toolkit.tiling.slide_job import SlideJob


def tile(
    slides: Sequence[Path],
    out: Path,
    *,
    tiling: Tiling | None = None,
    reading: Reading = DEFAULT_READING,
    shard: Shard = WHOLE,
    workers: int | None = None,
) -> Summary:
    """Find the tissue of slides (files or folders), and cut it into WebDataset shards."""
    tiling = tiling or Tiling()
    with Workers(workers or cpu_count(), warm=cut_to_shard) as pool:  # they start meanwhile
        jobs = slide_jobs(slides, out, tiling, reading)
        output = DatasetWriter(out, "tiles", Recipe(tiling=tiling))

        def tile_slide(request: Request, task: SlideWork) -> Outcome:
            slide, writer = SlideJob(request, task, pool), task.writers[0]
            parts = slide.parts(spread=True)
            paths = [writer.folder / f"{number:05}.tar" for number in range(len(parts))]
            counts = pool.map(cut_to_shard, zip(parts, paths, strict=True), ahead=2 * pool.count)
            for path, count in zip(paths, counts, strict=True):
                writer.add(path.name)
                task.advance(count, of=slide.planned)
            return slide.outcome(task.counted)

        # One slide more than workers: none of them waits while a slide's files are flushed.
        return run_batch(
            "tile",
            jobs,
            tile_slide,
            [output],
            concurrency=pool.count + 1,
            shard=shard,
            inputs=slides,
        )
