"""The `predict` step, for a run of either kind."""

from collections.abc import Sequence
from pathlib import Path

from formats.errors import Refused
from toolkit.models.predict import Predictions
from toolkit.models.runs import read_model
from toolkit.paths import takes_paths
from toolkit.report.heatmaps import HeatMaps
from toolkit.slides.options import DEFAULT_READING, Reading


@takes_paths
def predict(
    run: Path,
    inputs: Sequence[Path],
    out: Path,
    *,
    reading: Reading = DEFAULT_READING,
    encoder: str | None = None,
    device: str = "auto",
    assume_compatible: bool = False,
    work: Path | None = None,
    heatmaps: Path | None = None,
    heatmap_class: str | None = None,
) -> Predictions:
    """Apply a run to anything upstream of it, and write a table to `out`.

    `work` keeps the features and bags that are made on the way. `heatmaps` is a folder for a map
    of each slide, of `heatmap_class` or else of its predicted class.
    """
    if heatmap_class and not heatmaps:
        raise Refused("--heatmap-class needs a folder for the maps. Add --heatmaps DIR.")
    if read_model(run).card.model == "movl":
        from toolkit.movl.predict import predict as step
    else:
        from toolkit.models.predict import predict as step
    return step(
        run,
        inputs,
        out,
        reading=reading,
        encoder=encoder,
        device=device,
        assume_compatible=assume_compatible,
        work=work,
        heatmaps=HeatMaps(heatmaps, heatmap_class) if heatmaps else None,
    )
