"""How a model recognises the slides and patients that it was trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from formats.files import digest
from formats.model import ModelFile
from formats.tensors import Array
from toolkit.cohort.fingerprints import Fingerprint, Fingerprints
from toolkit.tables.ids import patient_key, site_key, spelling_key, tcga_patient

_EXACT, _SIZES, _SKETCHES = "seen", "seen.sizes", "seen.sketches"


def patient_hash(patient: str) -> str:
    """Ids can be guessed from their hashes, so these never leave a run folder."""
    return digest(spelling_key(patient))


def remembering(
    model: ModelFile,
    slides: Iterable[Fingerprint],
    patients: Iterable[str],
    sites: Iterable[str | None] = (),
) -> ModelFile:
    """The model with its training slides and patients, in an order that says nothing of either."""
    ordered = sorted(slides, key=lambda slide: slide.exact)
    many = Fingerprints.of(ordered)
    exact = np.unique(np.array([slide.exact for slide in ordered], np.int64))
    seen = {_EXACT: exact, _SIZES: many.sizes, _SKETCHES: many.sketches}
    hashes = frozenset(patient_hash(patient_key(name)) for name in patients)
    names = set(sites)
    hospitals = frozenset(() if None in names else (digest(site_key(str(name))) for name in names))
    return replace(model, weights=model.weights | seen, patients=hashes, sites=hospitals)


def saw_slides(model: ModelFile, slides: Sequence[Fingerprint]) -> Array:
    """For each slide, whether the model was trained on it."""
    exact = np.array([slide.exact for slide in slides], np.int64)
    seen = np.isin(exact, model.weights.get(_EXACT, ()))
    if _SKETCHES in model.weights:
        known = Fingerprints(model.weights[_SIZES], model.weights[_SKETCHES])
        seen |= known.find(Fingerprints.of(slides)) >= 0
    return seen


def saw_patient(model: ModelFile, patient: str, pack_site: str | None = None) -> bool:
    """A pack's patient is `site/id` among several inputs, and plain `id` alone."""
    bare = patient.removeprefix(f"{pack_site}/")
    names = (bare, f"{pack_site}/{bare}", tcga_patient(bare))
    # Format 1.0 has the hashes of ids as they were spelt.
    spellings = (spelling for name in names if name for spelling in (name, patient_key(name)))
    return any(patient_hash(spelling) in model.patients for spelling in spellings)


def is_new_hospital(model: ModelFile, site: str | None) -> bool:
    """Whether this site's ids are surely in another numbering than those of the training set."""
    return bool(model.sites and site and digest(site_key(site)) not in model.sites)
