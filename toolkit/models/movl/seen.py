"""How a MoVL run recognises the slides whose labels it saw. It has no features to go by."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from formats.dataset import OVERLAY
from formats.files import sha256
from formats.model import ModelFile
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.cohort.seen import saw_patient, saw_slides

_SIDE = 16


def overview_fingerprint(folder: Path) -> Fingerprint | None:
    """From a slide's overview, which is the same under any name, reader and tiling."""
    if not (path := folder / OVERLAY).is_file():
        return None
    with Image.open(io.BytesIO(path.read_bytes())) as overlay:
        colours = np.asarray(overlay.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BOX))
    # Ratios of colours do not change where the overlay dims what is not tissue.
    logs = np.log1p(colours.astype(np.float64))
    return Fingerprint.of_vector(0, np.diff(logs).ravel(), int(sha256(path)[:14], 16))


def saw(model: ModelFile, slide_id: str, folder: Path) -> bool:
    """Whether the run learnt from this slide or its patient, or chose its epoch on them."""
    fingerprint = overview_fingerprint(folder)
    return saw_patient(model, slide_id) or bool(fingerprint and saw_slides(model, [fingerprint])[0])
