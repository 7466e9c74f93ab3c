"""Sentences for a paper's Methods section, from a slide model's own settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from formats.model import ModelMetadata
from formats.recipe import Recipe
from toolkit.tasks.evaluation import BOOTSTRAP_DRAWS

_MIXER = "a ProtoMixer (Butke et al. 2023)"
_NETWORKS = {
    "mixer": f"a variant of {_MIXER} with attention pooling over weighted prototypes",
    "paper-mixer": f"{_MIXER} as published",
    "abmil": "gated attention multiple-instance learning (Ilse et al. 2018)",
    "linear": "a linear model of the mean feature",
}
_LOSSES = {
    "classification": "cross-entropy",
    "regression": "the squared error",
    "survival": "Cox's partial likelihood (Cox 1972), with Efron's rule for ties (Efron 1977)",
}


def slide_model_methods(
    metadata: ModelMetadata, run: Mapping[str, Any], metrics: Mapping[str, Any]
) -> str:
    """`run` are the settings in `run.json`."""
    return " ".join(
        [*_input(metadata.recipe), *_model(metadata), *_scoring(metadata, run, metrics)]
    )


def tiling_sentences(recipe: Recipe) -> Iterator[str]:
    if tiling := recipe.tiling:
        yield f"Tissue was cut into tiles of {tiling.size} pixels at {tiling.mpp:g} µm per pixel."
        if tiling.overlap:
            yield f"Neighbouring tiles overlapped by {tiling.overlap} pixels."
        if tiling.max_tiles:
            yield f"At most {tiling.max_tiles:,} tiles were sampled, evenly over each slide."


def interval_sentence(units: str) -> str:
    return f"The 95 % intervals are from {BOOTSTRAP_DRAWS:,} bootstrap samples of {units}."


def _input(recipe: Recipe) -> Iterator[str]:
    yield from tiling_sentences(recipe)
    if encoder := recipe.embedding or recipe.imported:
        yield f"Each tile gave {encoder.dim:,} features of the encoder {encoder.encoder}."
    if clustering := recipe.clustering:
        features = "L2-normalised features" if clustering.normalize else "features"
        yield f"Each slide's {features} were reduced to {clustering.k} prototypes by k-means."
        if clustering.guide:
            yield "The tiles that a first model scored highest were added to them."


def _model(metadata: ModelMetadata) -> Iterator[str]:
    settings, members = metadata.settings, metadata.settings.get("members", 1)
    if metadata.level == "patient":
        yield "A patient's slides were pooled into one sample."
    if settings["standardise"]:
        yield "Features were standardised on the training data."
    if settings["standardise"] and settings["site_damping"]:
        yield (
            "Where the training data had several hospitals, the directions in which they differed "
            "within a class were shrunk, to correct for batch effects."
        )
    yield (
        f"The model was {_NETWORKS.get(settings['network'], settings['network'])}, trained for "
        f"{settings['epochs']} epochs to optimise {_LOSSES[metadata.task]}."
    )
    if settings["augment"]:
        noise = " and Gaussian noise" if settings["noise"] else ""
        yield f"Training inputs were augmented by dropout{noise}."
    if members > 1:
        yield (
            f"The outputs of {members} such models were averaged, each trained without one fold "
            "of an inner cross-validation by patient."
        )
    if share := settings.get("ridge"):
        yield f"Ridge regression on the mean feature was blended in with a weight of {share:g}."
    if settings["calibrate"]:
        source = "the inner held-out folds" if members > 1 else "the training data"
        yield f"Outputs were calibrated by a scale and a bias for each output, fitted on {source}."
    if names := ", ".join(covariate.name for covariate in metadata.covariates):
        yield f"A penalised linear model combined the held-out outputs with the covariates {names}."
    for target in metadata.targets:
        if target.sensitivity:
            yield (
                f"The threshold for {target.positive} was chosen on the inner held-out folds, with "
                f"the aim of a sensitivity of {target.sensitivity:g}."
            )
        if target.risk_cut is not None:
            yield "Risk groups were cut at the median risk of the training patients."


def _scoring(
    metadata: ModelMetadata, run: Mapping[str, Any], metrics: Mapping[str, Any]
) -> Iterator[str]:
    scored = [entry["folds"] for entry in metrics.get("targets", {}).values()] or [metrics["folds"]]
    folds, repeats = len({fold["fold"] for fold in scored[0]}), run["repeats"]
    crossed = f"by {folds}-fold cross-validation"
    design = {
        "cross-validation by patient": f"{crossed}, with each patient in one fold",
        "cross-validation by site": f"{crossed}, with each hospital in one fold",
        "split column": "on a predefined split" if folds == 1 else f"on {folds} predefined folds",
        "external test set": "on an external test set",
    }[metrics["evaluation"]]
    if repeats > 1:
        design += f", repeated {repeats} times"
    yield f"It was evaluated {design}."
    if metadata.task == "survival":
        yield "Concordance was measured as by Harrell et al. (1982) and by Uno et al. (2011)."
    yield interval_sentence("patients")
