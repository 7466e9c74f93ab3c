import json

import numpy as np
import polars as pl
import pytest
import torch

from formats import run as runs
from formats.errors import Refused
from tests.embedding.test_formats import STATISTICS, saved
from tests.movl.pictures import class_folders, save
from tests.support import toolkit
from toolkit.embedding.hub import PREPROCESSOR
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl import fit, learner, run
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.learner import Learner
from toolkit.workflows.predict import predict
from toolkit.workflows.sharing import pack_run
from toolkit.workflows.train_movl import train_movl


def probabilities(table):
    return table.sort("image_id").select("^p_.*$").to_numpy()


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": "mix"},
        {"strategy": "mix", "preset": "paper"},
        {"strategy": "mix", "prompt": "random-patch", "loss": "ce", "init": "random"},
        {"strategy": "lp"},
        {"strategy": "vp"},
        {"strategy": "vp", "matching": "random", "loss": "ce", "prompt": "patch"},
        {"strategy": "lp-vp", "prompt": "overlay"},
        {"strategy": "lp-mix"},
        {"strategy": "full"},
    ],
    ids=lambda changes: "-".join(changes.values()),
)
def test_every_strategy_trains_its_own_parts(tmp_path, monkeypatch, colours, settings, changes):
    chosen, out = settings(**changes), tmp_path / "run"
    encoder = load_encoder(chosen.backbone)
    before = {name: tensor.clone() for name, tensor in encoder.module.state_dict().items()}
    monkeypatch.setattr(run, "load_encoder", lambda name: encoder)
    metrics = train_movl(ImageSource(images=colours), out, settings=chosen)

    assert all(torch.equal(t, before[name]) for name, t in encoder.module.state_dict().items())
    model, curve = runs.read_model(out), pl.read_csv(out / runs.CURVES)
    parts = {name.split(".")[0] for name in model.weights} - {"seen", "probe", "familiarity"}
    prompt = {"prompt", "offsets"} if chosen.filled().prompt == "deep" else {"prompt"}
    assert parts == {"lp": set(), "full": {"backbone"}}.get(chosen.strategy, prompt)
    assert model.metadata.recipe.embedding.weights == encoder.weights
    assert curve["phase"].unique(maintain_order=True).to_list() == chosen.strategy.split("-")
    assert curve["loss"][-1] < curve["loss"][0]
    if chosen.prompted:
        assert model.weights["prompt.values"].std() > 0.005
    if chosen.strategy == "vp":
        head = encoder.head.weight.tolist()
        assert all(row in head for row in model.weights["probe.weight"].tolist())
    else:
        assert metrics["accuracy"]["mean"] > 0.9 and metrics["auprc"]["mean"] > 0.9
    assert not runs.run_damage(out)
    assert not (out / runs.FOLDS).exists()

    pack_run(out, packed := tmp_path / "packed")
    again = predict(packed, [colours / "test"], tmp_path / "p.csv", encoder=chosen.backbone).table
    scored = probabilities(pl.read_csv(out / runs.PREDICTIONS))
    assert np.allclose(probabilities(again), scored, atol=0.02)


def test_lp_vp_leaves_the_probe_as_lp_made_it(tmp_path, colours, settings):
    for strategy, epochs in (("lp", 1), ("lp-vp", 2)):
        chosen = settings(strategy=strategy, epochs=epochs)
        train_movl(ImageSource(images=colours), tmp_path / strategy, settings=chosen)
    alone, followed = (runs.read_model(tmp_path / name).weights for name in ("lp", "lp-vp"))
    assert np.array_equal(alone["probe.weight"], followed["probe.weight"])


def test_lp_passes_each_image_through_the_backbone_once(tmp_path, monkeypatch, colours, settings):
    counts, call = [], Backbone.__call__

    def counted(self, images, pattern=None):
        counts.append(len(images) * bool(images.any()))  # the warm-up is all zeros
        return call(self, images, pattern)

    monkeypatch.setattr(Backbone, "__call__", counted)
    train_movl(ImageSource(images=colours), tmp_path, settings=settings(strategy="lp", epochs=7))
    assert sum(counts) == 60


def test_validation_picks_the_epoch_and_the_test_is_scored_once(tmp_path, monkeypatch, settings):
    folder = class_folders(tmp_path / "in", {"train": 8, "val": 2, "test": 3})
    states, features = [], Learner.features

    def best_in_the_second_epoch(self, phase, data, rows):
        states.append(self.probe.plain().weight.detach().numpy())
        return np.eye(3)[(data.labels[rows] + (len(states) != 2)) % 3]

    def recorded(self, phase, data, rows):
        scored.append((len(rows), self.probe.plain().weight.detach().numpy()))
        return features(self, phase, data, rows)

    scored = []
    monkeypatch.setattr(Learner, "probabilities", best_in_the_second_epoch)
    monkeypatch.setattr(Learner, "features", recorded)
    metrics = train_movl(ImageSource(images=folder), tmp_path / "run", settings=settings())
    kept = runs.read_model(tmp_path / "run").weights["probe.weight"]
    assert [np.array_equal(kept, state) for state in states] == [0, 1, 0, 0]
    assert metrics["best_epoch"] == 2
    # What is familiar comes from the 30 other images, and the 9 test images follow.
    assert [(size, np.array_equal(kept, state)) for size, state in scored] == [(30, 1), (9, 1)]


def kill_after(monkeypatch, steps):
    """The next training stops once, with a checkpoint. The list grows with each step begun."""
    calls, backward = [], Learner.backward

    def dying(*arguments):
        calls.append(None)
        if len(calls) == steps + 1:
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(Learner, "backward", dying)
    monkeypatch.setattr(fit, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    return calls


@pytest.mark.parametrize(
    ("strategy", "prompt", "steps"),
    [("lp-mix", "deep", 13), ("lp-mix", "random-patch", 10), ("full", None, 7)],
)
def test_a_killed_run_resumes_exactly(
    tmp_path, monkeypatch, colours, settings, strategy, prompt, steps
):
    source, chosen = ImageSource(images=colours), settings(strategy=strategy, prompt=prompt)
    train_movl(source, tmp_path / "whole", settings=chosen)
    calls = kill_after(monkeypatch, steps)
    with pytest.raises(KeyboardInterrupt):
        train_movl(source, tmp_path / "killed", settings=chosen)
    with pytest.raises(Refused, match="seed: 0"):
        train_movl(source, tmp_path / "killed", settings=settings(seed=1))
    for _ in range(2):
        train_movl(source, tmp_path / "killed", settings=chosen)
    assert len(calls) == 20 + 1
    for name in (runs.MODEL, runs.METRICS, runs.PREDICTIONS):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def as_release_1_stored_it(out):
    header = json.loads((out / runs.RUN).read_text())
    for name in ("preset", "augment", "whiten", "l2"):
        del header["settings"][name]
    (out / runs.RUN).write_text(json.dumps(header))


def test_the_call_that_began_a_run_of_release_1_finishes_it(
    tmp_path, monkeypatch, colours, settings
):
    whole, old, paper = tmp_path / "whole", tmp_path / "old", settings(preset="paper")
    train_movl(colours, whole, settings=paper)
    calls = kill_after(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        train_movl(colours, old, settings=paper)
    for _ in range(2):
        if "preset" in runs.read_header(old).settings:
            as_release_1_stored_it(old)
        train_movl(colours, old, settings=settings())
    assert len(calls) == 20 + 1
    assert (old / runs.MODEL).read_bytes() == (whole / runs.MODEL).read_bytes()
    with pytest.raises(Refused, match="preset: paper"):
        train_movl(colours, old, settings=settings(preset="default"))


def test_what_release_1_fine_tuned_is_not_passed_off_as_finished(tmp_path, colours, settings):
    chosen = settings(preset="paper", strategy="full", epochs=1)
    train_movl(colours, tmp_path, settings=chosen)
    as_release_1_stored_it(tmp_path)
    with pytest.raises(Refused, match="scrambled gradients"):
        train_movl(colours, tmp_path, settings=chosen)


def test_only_training_images_are_augmented(tmp_path, monkeypatch, colours, settings):
    counts, augmented = [], learner.augmented

    def counted(read, rows, random):
        counts.append(len(rows))
        return augmented(read, rows, random)

    monkeypatch.setattr(learner, "augmented", counted)
    for augment in (False, None):
        train_movl(colours, tmp_path / str(augment), settings=settings(epochs=1), augment=augment)
    assert sum(counts) == 36
    plain, varied = (runs.read_model(tmp_path / name).weights for name in ("False", "None"))
    assert not np.allclose(plain["offsets"], varied["offsets"])


@pytest.mark.parametrize("strategy", ["mix", "lp", "full"])
def test_images_of_another_kind_are_unfamiliar(tmp_path, settings, backbone, strategy):
    folder = class_folders(tmp_path / "in", {"train": 30, "val": 4, "test": 10})
    metrics = train_movl(folder, tmp_path / "run", settings=settings(strategy=strategy, epochs=2))
    flagged = pl.read_csv(tmp_path / "run" / runs.PREDICTIONS)["unfamiliar"].sum()
    assert metrics["n_unfamiliar"] == flagged <= 9
    stripes = np.zeros((20, 20, 3), np.uint8)
    stripes[::2] = 255
    save(tmp_path / "new/stripes.png", stripes)
    (tmp_path / "new/unreadable.png").write_text("no image")
    pack_run(tmp_path / "run", packed := tmp_path / "packed")
    table = predict(packed, [tmp_path / "new"], tmp_path / "p.csv", encoder=backbone).table
    assert table["unfamiliar"].to_list() == [True, None]


def test_settings_that_cannot_work_are_refused(tmp_path, colours, settings):
    for cause, changes in {
        "two phases": {"strategy": "lp-mix", "epochs": 1},
        "serves --strategy vp": {"class_text": {"red": "rose"}},
        "reads no text": {"class_text": {"red": "rose"}, "strategy": "vp"},
        "does not fit": {"prompt_size": 16},
        "out of range": {"learning_rate": -1.0},
    }.items():
        with pytest.raises(Refused, match=cause):
            train_movl(ImageSource(images=colours), tmp_path / "run", settings=settings(**changes))
    assert not (tmp_path / "run").exists()


def test_clip_matches_colours_to_their_phrases(tmp_path):
    folder = class_folders(tmp_path / "in", {"train": 1, "val": 1, "test": 1})
    phrases = [f"--class-text={name}={name} carpet" for name in ("red", "green", "blue")]
    options = "--backbone clip-vit-b32 --strategy vp --epochs 1 --loss ce".split()  # noqa: SIM905
    done = toolkit("train", "movl", folder, "--out", tmp_path / "run", *options, *phrases)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert json.loads((tmp_path / "run" / runs.METRICS).read_text())["accuracy"]["mean"] == 1
    assert 280_000 < (tmp_path / "run" / runs.MODEL).stat().st_size < 400_000


def test_a_backbone_that_never_resizes_sees_tiles_at_their_own_size(tmp_path, tiled, settings):
    saved(folder := tmp_path / "model", "dinov2")
    (folder / PREPROCESSOR).write_text(json.dumps(STATISTICS | {"do_resize": False}))
    labels = pl.DataFrame(
        {
            "slide_id": ["s0", "s1", "s2", "s3"],
            "label": ["a", "b", "a", "b"],
            "split": ["train", "train", "val", "test"],
        }
    )
    chosen, out = settings(backbone=str(folder), epochs=1), tmp_path / "run"
    train_movl(tiled / "tiles", out, settings=chosen, labels=labels, precision="fp32")
    assert runs.read_model(out).metadata.recipe.embedding.preprocessing.startswith("160x160")

    again = predict(out, tiled / "tiles", tmp_path / "p.csv", encoder=folder).table
    scored = probabilities(pl.read_csv(out / runs.PREDICTIONS))
    assert np.allclose(probabilities(again.filter(slide_id="s3")), scored, atol=1e-4)
