"""`train movl`."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Any

from formats.errors import Refused
from formats.paths import as_path, in_bucket
from formats.recipe import validate
from formats.run import is_run, read_metrics
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.data.study import plan_study
from toolkit.models.movl.settings import MovlSettings
from toolkit.paths import StrPath
from toolkit.tables.options import LabelOptions, Renames, parse_pairs
from toolkit.workflows.keywords import takes_options, with_options

log = logging.getLogger(__name__)


@takes_options(ImageSource, LabelOptions, MovlSettings, but=("images",))
def train_movl(
    source: ImageSource | StrPath,
    out: StrPath,
    *,
    settings: MovlSettings | None = None,
    image_column: str | None = None,
    class_text: Renames | None = None,
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Adapt a backbone to labelled images in the run folder `out`, and return its test metrics.

    The epoch is chosen on the validation images. The same call goes on with a killed run.
    """
    options.setdefault("slide_column", image_column)
    if class_text is not None:
        options["class_text"] = parse_pairs(class_text, "--class-text", "CLASS=TEXT")
    if "backbone" in options:
        options["backbone"] = str(options["backbone"])
    given = source if isinstance(source, ImageSource) else ImageSource(images=source)
    source, out = with_options(given, options), as_path(out)
    source = replace(source, label_options=with_options(source.label_options, options))
    settings = with_options(settings or MovlSettings(), options)
    _check_settings(settings)
    study = plan_study(source, settings.seed, scratch_folder(out))

    # torch takes seconds to import, so bad input has been refused by now.
    from toolkit.models.movl.run import run_study

    run_study(study, out, settings, device)
    metrics = read_metrics(out)
    log.info(
        f"train: {study.task.describe(metrics)}, with 95 % intervals, on "
        f"{metrics['n_images']['test']:,} test images, from epoch {metrics['best_epoch']}. "
        f"The run is in {out}."
    )
    return metrics


def _check_settings(settings: MovlSettings) -> None:
    validate(settings)
    if "" in settings.class_text.values():
        raise Refused("--class-text needs a phrase for each class that it names.")
    if is_run(as_path(settings.backbone.partition("@")[0])):
        raise Refused("--backbone is itself a run. Give the backbone that it was made from.")
    if len(settings.phases) > settings.epochs:
        raise Refused(f"--strategy {settings.strategy} has two phases. Give it 2 epochs or more.")
    if settings.class_text and settings.strategy != "vp":
        raise Refused("--class-text serves --strategy vp on CLIP. Leave it out, or choose that.")


def scratch_folder(out: Path) -> Path:
    """Beside the output, as the system's temporary folder is often small or held in memory."""
    if in_bucket(out):
        return Path(gettempdir())
    folder = out if out.is_dir() else out.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refused(f"{out} cannot be written ({error.strerror}). Change --out.") from error
    return folder
