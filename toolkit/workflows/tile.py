"""`tile`."""

from typing import Any

from formats.recipe import Tiling
from toolkit.batch.summary import Summary
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.slides.options import Reading
from toolkit.tiling import step
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import (
    BatchOptions,
    reading_from,
    refuse_input_as_output,
    tiling_from,
)


@takes_options(Tiling, Reading, BatchOptions)
def tile(
    slides: Paths,
    out: StrPath,
    *,
    tiling: Tiling | None = None,
    reading: Reading | None = None,
    magnification: float | None = None,
    **options: Any,
) -> Summary:
    """Find the tissue of slides (files or folders), and cut it into WebDataset shards."""
    batch, inputs = with_options(BatchOptions(), options), as_paths(slides)
    refuse_input_as_output(inputs, as_path(out))
    tiling, reading = tiling_from(tiling, magnification, options), reading_from(reading, options)
    summary = step.tile(inputs, as_path(out), tiling=tiling, reading=reading, **batch.for_runner)
    return batch.with_max_failed(summary)
