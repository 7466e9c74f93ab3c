"""The `train movl` step."""

import logging
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from formats.errors import Refused
from toolkit.models import runs
from toolkit.models.mil.settings import check_ranges
from toolkit.models.movl.data.study import ImageSource, plan_study
from toolkit.models.movl.settings import MovlSettings
from toolkit.paths import takes_paths

log = logging.getLogger(__name__)


@takes_paths
def train_movl(
    source: ImageSource, out: Path, *, settings: MovlSettings | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Adapt a backbone to labelled images in the run folder `out`, and return its test metrics.

    The epoch is chosen on the validation images. The same call goes on with a killed run.
    """
    settings = settings or MovlSettings()
    check_ranges(settings)
    if len(settings.phases) > settings.epochs:
        raise Refused(f"--strategy {settings.strategy} has two phases. Give it 2 epochs or more.")
    if settings.class_text and settings.strategy != "vp":
        raise Refused("--class-text serves --strategy vp on CLIP. Leave it out, or choose that.")
    study = plan_study(source, settings.seed, scratch_folder(out))

    # torch takes seconds to import, so bad input has been refused by now.
    from toolkit.models.movl.run import run_study

    run_study(study, out, settings, device)
    return runs.read_metrics(out)


def scratch_folder(out: Path) -> Path:
    """Beside the output, as the system's temporary folder is often small or held in memory."""
    folder = out if out.is_dir() else out.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refused(f"{out} cannot be written ({error.strerror}). Change --out.") from error
    return folder
