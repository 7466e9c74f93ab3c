"""Sentences for a paper's Methods section, from a MoVL run's own settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from formats.model import ModelFile
from toolkit.report.methods import interval_sentence, tiling_sentences

_PAPER = "(Tian et al. 2024)"
_AFTER_PROBE = (
    "The backbone {backbone} was frozen. A linear probe was trained for the first {first} epochs, "
    "and "
)
_STRATEGIES = {
    "mix": "The frozen backbone {backbone} was adapted by MoVL " + _PAPER + ", which trains a "
    "visual prompt and a linear probe together.",
    "lp": "A linear probe was trained on the features of the frozen backbone {backbone}.",
    "vp": "A visual prompt " + _PAPER + " was trained for the frozen backbone {backbone}.",
    "lp-vp": _AFTER_PROBE + "then a visual prompt alone " + _PAPER + ".",
    "lp-mix": _AFTER_PROBE + "then together with a visual prompt " + _PAPER + ".",
    "full": "The whole backbone {backbone} was fine-tuned, with a linear classifier.",
}
_OVERLAY = "a border of {} pixels, added to the image"
_PROMPTS = {
    "deep": _OVERLAY,
    "overlay": _OVERLAY,
    "pad": "a border of {} pixels, padded around the image, which was shrunk to fit inside it",
    "patch": "a square of {} pixels, added at the top left",
    "random-patch": "a square of {} pixels, added at a random place in training and then centred",
}


def movl_methods(model: ModelFile, metrics: Mapping[str, Any], *, knows_patients: bool) -> str:
    """A run of release 1 lacks the settings that came later, and had them off."""
    sentences = [*tiling_sentences(model.metadata.recipe), *_model(model)]
    if "prompt.values" in model.weights:
        sentences += _prompt(model)
    units = "slides" if model.metadata.recipe.tiling else "images"
    sentences += _training(model.metadata.settings)
    sentences += _scoring(metrics, "patients" if knows_patients else units)
    return " ".join(sentences)


def _model(model: ModelFile) -> Iterator[str]:
    settings, backbone = model.metadata.settings, model.metadata.recipe.embedding
    assert backbone
    height, width = backbone.input_size
    yield f"Whole images, without cropping, were fitted to an input of {height} × {width} pixels."
    name = backbone.encoder
    if name == "local":  # a folder's path is never recorded
        name = backbone.architecture.partition(",")[0]
    yield _STRATEGIES[settings["strategy"]].format(backbone=name, first=settings["epochs"] // 2)
    if settings["strategy"] != "vp":
        return
    if model.weights["probe.cosine"].any():
        yield "Each class was scored by the similarity of the image to a text that names it."
    else:
        choice = "at random" if settings["matching"] == "random" else "by frequency"
        yield f"Each class was matched to one output of the backbone's classifier, {choice}."


def _prompt(model: ModelFile) -> Iterator[str]:
    settings = model.metadata.settings
    shape = _PROMPTS[settings["prompt"]].format(settings["prompt_size"])
    start = "randomly" if settings["init"] == "random" else "near zero"
    yield f"The prompt was {shape}, and was initialised {start}."
    if "offsets" in model.weights:
        yield (
            "Unlike in that paper, it also had a learned offset for each channel of each "
            f"normalisation layer ({model.weights['offsets'].size:,} values)."
        )
    if settings["loss"] == "joint":
        yield (
            "The loss was cross-entropy plus a discrepancy term between the prompted and the plain "
            f"image, with a weight of {settings['alpha']:g}. The term follows that paper's "
            "description, and its formula is the toolkit's own."
        )


def _training(settings: Mapping[str, Any]) -> Iterator[str]:
    strategy = settings["strategy"]
    if strategy in ("lp", "full") or settings["loss"] == "ce":
        yield "The loss was cross-entropy."
    if strategy not in ("vp", "full"):
        if settings.get("whiten"):
            yield "The probe learnt on whitened features."
        if l2 := settings.get("l2"):
            yield f"The probe had an L2 penalty of {l2:g} times the mean variance of a feature."
    if settings.get("augment") and strategy != "lp":
        when = "In the second phase, training" if strategy.startswith("lp-") else "Training"
        yield f"{when} images were augmented by flips, rotations and changes of optical density."
    yield (
        f"Training ran for {settings['epochs']} epochs in batches of {settings['batch_size']}, by "
        f"AdamW without weight decay, with a peak learning rate of {settings['learning_rate']:g}, "
        "a linear warm-up and cosine decay."
    )


def _scoring(metrics: Mapping[str, Any], units: str) -> Iterator[str]:
    """`units` are what the split and the bootstrap keep whole."""
    design = {
        "given split": "The test set was predefined.",
        "drawn split": f"The test set was a stratified random sample of the {units}.",
        "held-out hospital": "The test set was held out by hospital.",
    }
    yield design[metrics["evaluation"]]
    yield (
        "There were {train:,} training, {val:,} validation and {test:,} test images."
    ).format_map(metrics["n_images"])
    yield (
        f"Epoch {metrics['best_epoch']} was chosen by validation accuracy, and scored once on the "
        "test set."
    )
    yield interval_sentence(units)
