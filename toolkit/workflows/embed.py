"""`embed`, and `fetch` for its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formats.errors import Refused, require_exists
from formats.recipe import Precision, Tiling
from formats.run import is_run, read_model
from toolkit.batch.runner import Summary
from toolkit.embedding import step
from toolkit.models.movl.settings import MOVL
from toolkit.paths import Paths, StrPath, as_paths
from toolkit.slides.options import Reading
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import (
    BatchOptions,
    check_choice,
    reading_from,
    refuse_input_as_output,
    tiling_from,
)

if TYPE_CHECKING:
    from toolkit.embedding.encoder import Encoder

DEFAULT_ENCODER = "resnet50-trunc"


@takes_options(Tiling, Reading, BatchOptions)
def embed(
    inputs: Paths,
    out: StrPath,
    *,
    encoder: StrPath = DEFAULT_ENCODER,
    precision: Precision = "auto",
    device: str = "auto",
    tiling: Tiling | None = None,
    reading: Reading | None = None,
    magnification: float | None = None,
    **options: Any,
) -> Summary:
    """Turn a tile dataset, or slides, into features. Both routes give the same ones."""
    batch, paths = with_options(BatchOptions(), options), as_paths(inputs)
    check_choice("--precision", precision, Precision)
    refuse_input_as_output(paths, Path(out))
    for path in paths:
        if not path.is_symlink():
            require_exists(path)
    summary = step.embed(
        paths,
        Path(out),
        encoder=resolve_encoder(str(encoder)),
        precision=precision,
        device=device,
        tiling=tiling_from(tiling, magnification, options),
        reading=reading_from(reading, options),
        **batch.for_runner,
    )
    return batch.judge(summary)


def fetch(encoders: str | Sequence[str] = DEFAULT_ENCODER) -> dict[str, str]:
    """Download encoders' weights into HF_HOME ahead of time. Returns the hash of each."""
    from toolkit.embedding.registry import load_encoder

    names = [encoders] if isinstance(encoders, str) else encoders
    found = {name: resolve_encoder(name) for name in names}
    return {n: (load_encoder(e) if isinstance(e, str) else e).weights for n, e in found.items()}


def resolve_encoder(name: str) -> "str | Encoder":
    """A MoVL run, as `RUN` or `RUN@BACKBONE`, is loaded. Any other name is left to the registry."""
    for run, backbone in ((name, ""), name.partition("@")[::2]):
        if is_run(Path(run)):
            from toolkit.models.movl.adapted import load_adapted

            return load_adapted(read_model(Path(run)), Path(run), backbone or None).encoder()
    if name == MOVL:
        raise Refused("The encoder was adapted by MoVL. Say where that run is, with --encoder.")
    return name
