"""From a study to a finished run folder."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import asdict, replace
from torch import nn

from formats.errors import Refused
from formats.files import atomic, digest
from formats.paths import local_copy, remove_tree
from formats.run import FOLDS, MODEL, RUN, read_header
from formats.run_writer import RunWriter
from formats.tensors import Array
from toolkit.batch.devices import choose_device
from toolkit.batch.progress import SECONDS_BETWEEN_LINES
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.data.study import ImageStudy
from toolkit.models.movl.fit import Fit
from toolkit.models.movl.learner import Examples, Learner
from toolkit.models.movl.probe import (
    Probe,
    RegularisedProbe,
    blank_probe,
    check_matchable,
    matched_probe,
    text_probe,
)
from toolkit.models.movl.prompt import build_prompt
from toolkit.models.movl.rates import default_learning_rate
from toolkit.models.movl.results import fit_familiarity, model_file, write_results
from toolkit.models.movl.scores import Scores
from toolkit.models.movl.settings import BATCH_SIZE, MOVL, MovlSettings

log = logging.getLogger(__name__)

CHECKPOINT = "checkpoint.safetensors"
PLAIN_FEATURES = "plain-{}.npy"
WHITENING_IMAGES, FAMILIARITY_IMAGES = 8192, 1024


def run_study(study: ImageStudy, out: Path, settings: MovlSettings, device: str) -> None:
    chosen_device, encoder = choose_device(device), load_encoder(settings.backbone)
    if tiling := study.images.tiling:  # as `embed` does, for a backbone that never resizes
        encoder = encoder.for_tiles(tiling.size)
    settings = _resolved(_continuing(settings, out).filled(), encoder, study)
    _check(settings, encoder, study)
    identity = {"model": MOVL, **asdict(settings), "weights": encoder.weights, **study.digests()}
    known = {"model_args": encoder.model_args}  # a run that does not say is taken to agree
    run = RunWriter(out, identity | known, defaults=asdict(MovlSettings.from_stored({})) | known)
    run.write(lambda: _train(study, out, settings, encoder, chosen_device, digest(identity)))


def _train(
    study: ImageStudy,
    out: Path,
    settings: MovlSettings,
    encoder: Encoder,
    device: torch.device,
    identity: str,
) -> dict[str, Any]:
    work, tuned = out / FOLDS, settings.strategy == "full"
    train, val, test = (study.rows(part) for part in ("train", "val", "test"))
    with Backbone(encoder, device, settings.precision, tuned=tuned) as runner:
        log.info(
            f"train: {settings.strategy} on {encoder.name} at {encoder.size[0]} × "
            f"{encoder.size[1]} pixels, in {runner.precision} on {device.type}. "
            f"{len(train):,} training, {len(val):,} validation and "
            f"{len(test):,} test images ({study.evaluation})."
        )
        plain = _plain_features(runner, study, settings, work / PLAIN_FEATURES.format(identity))
        data = Examples(study.read, study.labels, plain)
        learner = Learner(runner, _first_probe(runner, study, data, settings), settings)
        history = Fit(learner, data, train, val, work / CHECKPOINT).run()
        phase = settings.phases[-1][0]
        seen = _sample(study.rows("train", "val"), FAMILIARITY_IMAGES)
        features = torch.cat([part.cpu() for part in learner.features(phase, data, seen)])
        familiarity = fit_familiarity(study, seen, features.numpy())
        scores = Scores.of(learner.features(phase, data, test), learner.probe, familiarity)
    model_file(learner, study, familiarity).write(out / MODEL)
    metrics = write_results(out, study, history, scores, settings.seed, device)
    remove_tree(work)
    return metrics


def _continuing(settings: MovlSettings, out: Path) -> MovlSettings:
    """The call that made a run under release 1 names no preset, and still means the paper's."""
    stored = read_header(out).settings if (out / RUN).is_file() else {}
    if stored.get("model") != MOVL or "preset" in stored:
        return settings
    if stored.get("strategy") == "full":
        raise Refused(
            f"{out} was fine-tuned by release 1, which learnt from scrambled gradients. "
            "Train again, with another --out."
        )
    log.info(f"train: {out} was begun by release 1, whose recipe is now --preset paper")
    return replace(settings, preset=settings.preset or "paper")


def _resolved(settings: MovlSettings, encoder: Encoder, study: ImageStudy) -> MovlSettings:
    """With the defaults that depend on the backbone and the data, and with no path."""
    return replace(
        settings,
        backbone=encoder.name,
        learning_rate=settings.learning_rate or default_learning_rate(settings, encoder),
        batch_size=settings.batch_size or study.images.batch_size or BATCH_SIZE,
    )


def _check(settings: MovlSettings, encoder: Encoder, study: ImageStudy) -> None:
    build_prompt(settings, encoder.size)
    if settings.strategy == "vp":
        check_matchable(encoder, study.task.classes, settings.class_text)


def _regularised(settings: MovlSettings) -> bool:
    """`vp` learns no probe, and the features that `full` learns are not known beforehand."""
    return settings.strategy not in ("vp", "full") and bool(settings.whiten or settings.l2)


def _sample(rows: Array, count: int) -> Array:
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])


def _plain_features(
    runner: Backbone, study: ImageStudy, settings: MovlSettings, path: Path
) -> Array | None:
    """Features without the prompt, computed once for the rows that need them and kept on disk."""
    strategy = settings.strategy
    counts_outputs = (
        strategy == "vp" and not runner.encoder.text and settings.matching == "frequency"
    )
    if strategy.startswith("lp"):
        rows = study.rows("train", "val", *(["test"] if strategy == "lp" else []))
    elif strategy != "full" and (settings.loss != "ce" or counts_outputs or _regularised(settings)):
        rows = study.rows("train")
    else:
        return None
    if not path.exists():
        with atomic(path) as temporary:
            shape, done, logged = (len(study.parts), runner.dim), 0, time.monotonic()
            features = np.lib.format.open_memmap(temporary, "w+", np.float32, shape)
            for piece in runner.features(study.read, rows, None):
                features[rows[done : done + len(piece)]] = piece.cpu().numpy()
                done += len(piece)
                if time.monotonic() - logged >= SECONDS_BETWEEN_LINES:
                    log.info(f"train: plain features of {done:,}/{len(rows):,} images")
                    logged = time.monotonic()
            features.flush()
    with local_copy(path) as local:
        return np.asarray(np.load(local, mmap_mode="r"))


@torch.no_grad()
def _first_probe(
    runner: Backbone, study: ImageStudy, data: Examples, settings: MovlSettings
) -> Probe:
    encoder, count = runner.encoder, len(study.task.classes)
    if _regularised(settings):
        sample = data.plain_features(_sample(study.rows("train"), WHITENING_IMAGES))
        return RegularisedProbe(sample, count, whiten=bool(settings.whiten), l2=settings.l2 or 0)
    if settings.strategy != "vp":
        return blank_probe(runner.dim, count)
    if encoder.text:
        return text_probe(encoder, study.task.classes, settings.class_text)
    assert isinstance(encoder.head, nn.Linear)
    training = data.plain_chunks(study.rows("train"))
    return matched_probe(encoder.head, settings.matching, training, count, settings.seed)
