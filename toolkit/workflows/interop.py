"""`import` and `export`."""

from typing import Any

from toolkit.batch.summary import Summary
from toolkit.interop import exporting
from toolkit.interop.writers import Tool
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import BatchOptions, check_choice, refuse_input_as_output


@takes_options(BatchOptions, but=("shard",))
def import_features(
    inputs: Paths,
    out: StrPath,
    *,
    encoder: str,
    mpp: float | None = None,
    size: int | None = None,
    slide_mpp: float | None = None,
    **options: Any,
) -> Summary:
    """Turn CLAM, TRIDENT or STAMP feature files into a feature dataset.

    `mpp` and `size` state how the tiles were cut, where the files do not. `slide_mpp`, the slides'
    own scale, turns STAMP's microns into level-0 pixels.
    """
    from toolkit.interop import importing  # `export` has no use for the runner, or for polars

    batch, paths = with_options(BatchOptions(), options), as_paths(inputs)
    refuse_input_as_output(paths, as_path(out))
    summary = importing.import_features(
        paths,
        as_path(out),
        encoder=encoder,
        mpp=mpp,
        size=size,
        slide_mpp=slide_mpp,
        workers=batch.workers,
    )
    return batch.with_max_failed(summary)


def export(features: StrPath, out: StrPath, *, to: Tool) -> list[str]:
    """Write features in another tool's layout. Returns the ids of those that could not be."""
    check_choice("--to", to, Tool)
    return exporting.export(as_path(features), as_path(out), to=to)
