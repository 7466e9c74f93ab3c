import copy
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional

from formats.errors import Refused
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl import backbone as backbone_module
from toolkit.models.movl import fit as fit_module
from toolkit.models.movl import learner as learner_module
from toolkit.models.movl.augment import augmented
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.fit import Fit, schedule
from toolkit.models.movl.learner import Examples, Learner
from toolkit.models.movl.losses import joint
from toolkit.models.movl.offsets import count_offsets, with_offsets
from toolkit.models.movl.probe import (
    Probe,
    RegularisedProbe,
    check_matchable,
    matched_probe,
    text_probe,
)
from toolkit.models.movl.prompt import Prompt, build_prompt
from toolkit.models.movl.rates import default_learning_rate
from toolkit.models.movl.settings import MovlSettings, Strategy
from toolkit.slides.synthetic import draw_slide

CPU = torch.device("cpu")
VIT = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SLIDE = draw_slide(896, 0, lesion=True)
PIXELS = np.stack([SLIDE[at : at + 48, at : at + 48] for at in range(200, 600, 20)])
LABELS = np.arange(len(PIXELS)) % 3


def small(name, side):
    return replace(load_encoder(name), size=(side, side))


def normalised(encoder, pixels, size):
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (encoder.mean, encoder.std))
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    images = functional.interpolate(images, size, mode=encoder.interpolation, antialias=True)
    return (images.clamp(0, 1) - mean) / std


def hooked(network, offsets):
    """A copy that adds the offsets to its normalisation layers' outputs, as the manual says."""
    network, start = copy.deepcopy(network), 0
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            own = slice(start, start := start + len(layer.bias))
            shape = (-1, 1, 1) if isinstance(layer, torch.nn.BatchNorm2d) else (-1,)
            layer.register_forward_hook(
                lambda _, __, output, own=own, shape=shape: output + offsets[own].view(shape)
            )
    return network


def gradients(encoder, precision, *, count=20, device=CPU, seed=0, **changes):
    """The fast path's loss and gradients, and those of plain autograd in fp32."""
    settings = MovlSettings(preset="paper", prompt_size=7, init="random", **changes).filled()
    rows = np.arange(count)
    plain = encoder.module(normalised(encoder, PIXELS[rows], encoder.size))
    weight = 0.02 * torch.randn(3, plain.shape[1], generator=torch.Generator().manual_seed(0))
    offsets = (0.05 * torch.arange(count_offsets(encoder.module)).sin()).requires_grad_()
    with Backbone(encoder, device, precision) as runner:
        learner = Learner(runner, Probe(weight, torch.zeros(3)), settings)
        if learner.offsets is not None:
            learner.offsets.data.copy_(offsets)
        loss = learner.backward(
            "mix",
            Examples(PIXELS.__getitem__, LABELS, plain.numpy()),
            rows,
            np.random.default_rng(seed),
        )
    fast = [loss, learner.prompt.values.grad.cpu(), learner.probe.weight.grad.cpu()]

    prompt, weight = build_prompt(settings, encoder.size), weight.requires_grad_()
    trained = [prompt.values, weight]
    if settings.prompt == "deep":
        fast, trained = [*fast, learner.offsets.grad.cpu()], [*trained, offsets]
    logits = (hooked(encoder.module, offsets) if settings.prompt == "deep" else encoder.module)(
        prompt.frame(normalised(encoder, PIXELS[rows], prompt.image_size))
        + prompt.pattern(np.random.default_rng(seed).random(2))
    ) @ weight.T
    loss = joint(logits, (plain @ weight.T).detach(), torch.from_numpy(LABELS[rows]), 1).mean()
    return fast, [loss.item(), *torch.autograd.grad(loss, trained)]


@pytest.mark.parametrize(
    ("name", "side", "prompt", "count"),
    [
        ("resnet18", 64, "pad", 20),
        ("resnet18", 45, "random-patch", 3),
        ("resnet18", 64, "deep", 20),
        ("resnet50", 64, "deep", 2),
        (VIT, 224, "deep", 2),
    ],
)
def test_the_fast_gradient_agrees_with_plain_autograd(name, side, prompt, count):
    encoder = small(name, side)
    before = {key: tensor.clone() for key, tensor in encoder.module.state_dict().items()}
    fast, plain = gradients(encoder, "fp32", prompt=prompt, count=count)
    assert fast[0] == pytest.approx(plain[0], rel=1e-4)
    for found, expected in zip(fast[1:], plain[1:], strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()

    fast, _ = gradients(encoder, "auto", prompt=prompt, count=count)
    assert torch.cosine_similarity(fast[1], plain[1], 0) > 0.9
    assert 0.85 < fast[1].norm() / plain[1].norm() < 1.15
    assert torch.cosine_similarity(fast[2].flatten(), plain[2].flatten(), 0) > 0.995
    assert prompt != "deep" or torch.cosine_similarity(fast[3], plain[3], 0) > 0.95
    assert all(torch.equal(t, before[key]) for key, t in encoder.module.state_dict().items())
    assert all(weight.grad is None for weight in encoder.module.parameters())


class Training:
    """Two epochs of two steps on noise images, through `Fit` and in plain torch."""

    pixels = np.random.default_rng(0).integers(0, 256, (66, 40, 40, 3), np.uint8)
    labels = np.arange(66) % 3
    train, val = np.split(np.arange(66), [60])

    def __init__(self, encoder, strategy, prompt="pad"):
        self.encoder = encoder
        self.settings = MovlSettings(
            preset="paper",
            prompt=prompt,
            strategy=strategy,
            epochs=2,
            batch_size=40,
            learning_rate=1e-3,
            prompt_size=4,
            precision="fp32",
        )
        self.features = encoder.module(normalised(encoder, self.pixels, encoder.size))
        shape, generator = (3, self.features.shape[1]), torch.Generator().manual_seed(0)
        self.weight = 0.1 * torch.randn(shape, generator=generator)

    def fitted(self, checkpoint):
        """The state before training, the state that is kept, and the latter's epoch."""
        data = Examples(self.pixels.__getitem__, self.labels, self.features.numpy())
        with Backbone(self.encoder, CPU, "fp32", tuned=self.settings.strategy == "full") as runner:
            learner = Learner(runner, Probe(self.weight, torch.zeros(3)), self.settings)
            before = copy.deepcopy(learner.state_dict())
            history = Fit(learner, data, self.train, self.val, checkpoint).run()
        return before, learner.state_dict(), history.best_epoch

    def plain_states(self):
        """The state after each epoch of plain autograd and unfused AdamW."""
        model = torch.nn.ModuleDict({"probe": Probe(self.weight, torch.zeros(3))})
        if self.settings.prompted:
            model["prompt"] = build_prompt(self.settings, self.encoder.size)
        if self.settings.strategy == "full":
            model["backbone"] = copy.deepcopy(self.encoder.module).requires_grad_().train()
        self.network, offsets = self.encoder.module, []
        if self.settings.prompt == "deep":
            model.offsets = torch.nn.Parameter(torch.zeros(count_offsets(self.network)))
            self.network, offsets = hooked(self.network, model.offsets), [model.offsets]
        states = []
        for phase, epochs in self.settings.phases:
            trained = model.probe if phase == "lp" else model.prompt if phase == "vp" else model
            groups = [{"params": [p for n, p in trained.named_parameters() if n != "offsets"]}]
            groups += [{"params": offsets, "lr": 3e-4}] if offsets and phase != "lp" else []
            optimiser = torch.optim.AdamW(groups, 1e-3, weight_decay=0, foreach=False, fused=False)
            warm_up = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: (step + 1) / 10)
            for _ in range(epochs):
                order = np.random.default_rng((0, len(states))).permutation(self.train)
                for batch in np.split(order, [40]):
                    model.zero_grad()
                    self.plain_loss(model, phase, batch).backward()
                    optimiser.step()
                    warm_up.step()
                states.append(copy.deepcopy(model.state_dict()))
        return states

    def plain_loss(self, model, phase, batch):
        encoder, labels = self.encoder, torch.from_numpy(self.labels[batch])
        if phase == "lp":
            return functional.cross_entropy(model.probe(self.features[batch]), labels)
        if phase == "full":  # batch norm sees at most 32 images, so 40 go in two halves
            images = normalised(encoder, self.pixels[batch], encoder.size)
            features = torch.cat([model.backbone(half) for half in images.split(20)])
            return functional.cross_entropy(model.probe(features), labels)
        images = model.prompt(normalised(encoder, self.pixels[batch], model.prompt.image_size))
        reference = model.probe(self.features[batch]).detach()
        return joint(model.probe(self.network(images)), reference, labels, 1).mean()


def assert_trains_as_plain_torch(training, checkpoint):
    """Each tensor is judged against how far it moved, batch norm's statistics included."""
    before, found, epoch = training.fitted(checkpoint)
    expected = training.plain_states()[epoch - 1]
    assert found.keys() == expected.keys()
    assert any(not torch.equal(found[name], before[name]) for name in found)
    for name, values in expected.items():
        error, moved = ((values - other[name]).float().norm() for other in (found, before))
        assert error <= 0.02 * moved, name


@pytest.mark.parametrize("strategy", get_args(Strategy))
def test_every_strategy_steps_as_plain_autograd_and_adamw(tmp_path, backbone, strategy):
    encoder = load_encoder(backbone)
    before = copy.deepcopy(encoder.module.state_dict())
    assert_trains_as_plain_torch(Training(encoder, strategy), tmp_path / "checkpoint")
    assert all(torch.equal(t, before[key]) for key, t in encoder.module.state_dict().items())


@pytest.mark.parametrize(("strategy", "fused"), [("mix", True), ("mix", False), ("lp-vp", True)])
def test_a_deep_prompt_steps_as_plain_autograd(tmp_path, monkeypatch, backbone, strategy, fused):
    if not fused:
        monkeypatch.setattr(backbone_module, "has_fused_kernels", lambda *_: False)
    encoder = load_encoder(backbone)
    before = copy.deepcopy(encoder.module.state_dict())
    assert_trains_as_plain_torch(Training(encoder, strategy, "deep"), tmp_path / "checkpoint")
    assert all(torch.equal(t, before[key]) for key, t in encoder.module.state_dict().items())


@pytest.mark.parametrize("name", ["resnet18", VIT])
def test_offsets_fold_into_an_encoder_with_another_hash(name):
    encoder = load_encoder(name)
    offsets = 0.1 * torch.arange(count_offsets(encoder.module)).sin()
    folded, images = with_offsets(encoder, offsets), normalised(encoder, PIXELS[:1], encoder.size)
    expected = hooked(encoder.module, offsets)(images)
    assert torch.allclose(folded.module(images), expected, atol=1e-3)
    assert not torch.allclose(encoder.module(images), expected, atol=0.1)
    assert folded.weights != encoder.weights


def test_the_whitened_probe_reaches_the_optimum_of_logistic_regression(tmp_path, backbone):
    random, labels, rows = np.random.default_rng(0), np.arange(90) % 3, np.arange(90)
    features = (random.normal(size=(90, 6)) + np.eye(6)[labels]) @ random.random((6, 6)) + 20
    sample = torch.tensor(features, dtype=torch.float32)
    probe = RegularisedProbe(sample, 3, whiten=True, l2=2)
    settings = MovlSettings(strategy="lp", epochs=150, batch_size=90, learning_rate=0.2)
    with Backbone(load_encoder(backbone), CPU, "fp32") as runner:
        learner = Learner(runner, probe, settings)
        learner.load_state_dict = lambda _: None  # the last epoch, and not the most accurate
        Fit(learner, Examples(None, labels, sample.numpy()), rows, rows, tmp_path / "c").run()
    exact = LogisticRegression(C=1 / (4 * features.var(0).mean()), tol=1e-8, max_iter=10_000)
    expected = exact.fit(features, labels).predict_proba(features)
    assert np.allclose(probe.probabilities(sample), expected, atol=0.01)
    assert np.allclose(probe.plain().probabilities(sample), expected, atol=0.01)


def test_views_are_the_eight_symmetries_in_other_stains():
    pixels = np.full((2, 3, 3), 128, np.uint8)
    pixels[0, 0], pixels[0, 1] = 255, 0
    rows = np.arange(100)
    views = list(map(augmented(lambda _: pixels, rows, np.random.default_rng(0)), rows))
    assert len({(view.shape, view.argmax(), view.argmin()) for view in views}) == 8
    assert all((view == 255).sum() == (view == 0).sum() == 3 for view in views)
    colours = np.array([np.median(view, (0, 1)) for view in views])
    assert 100 <= colours.min() < 110 and 145 < colours.max() <= 154
    assert np.ptp(colours, axis=1).mean() > 4


def test_full_steps_as_plain_autograd_on_a_transformer(tmp_path, backbone):
    torch.manual_seed(0)
    # A key's bias has no gradient but rounding noise, which Adam would magnify.
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    module = VisionTransformer(**shape, num_classes=0, qkv_bias=False).requires_grad_(False)
    encoder = replace(load_encoder(backbone), module=module.eval())
    assert_trains_as_plain_torch(Training(encoder, "full"), tmp_path / "checkpoint")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_full_resumes_in_any_memory_layout(tmp_path, monkeypatch, backbone, layout):
    encoder = load_encoder(backbone)
    encoder.module.to(memory_format=layout)
    training, calls, backward = Training(encoder, "full"), [], Learner.backward

    def interrupted_in_the_second_step(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(Learner, "backward", interrupted_in_the_second_step)
    monkeypatch.setattr(fit_module, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(KeyboardInterrupt):
        training.fitted(tmp_path / "checkpoint")
    assert_trains_as_plain_torch(training, tmp_path / "checkpoint")
    assert len(calls) == 4 + 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_gradient_on_cuda_agrees_with_the_cpu(precision):
    cuda = torch.device("cuda", 0)
    fast, plain = gradients(small("resnet18", 64), precision, device=cuda, prompt="deep")
    assert torch.cosine_similarity(fast[1], plain[1], 0) > 0.9
    assert torch.cosine_similarity(fast[3], plain[3], 0) > 0.9


@pytest.mark.parametrize("fails", [False, True])
def test_fp32_has_no_tf32_and_the_callers_flags_come_back(monkeypatch, backbone, fails):
    cudnn, seen = torch.backends.cudnn, []

    def warm_up(_):
        seen.append((cudnn.conv.fp32_precision, cudnn.benchmark))
        if fails:
            raise KeyboardInterrupt
        return 1

    assert cudnn.conv.fp32_precision == "tf32"  # torch's default
    monkeypatch.setattr(Backbone, "_warm_up", warm_up)
    with suppress(KeyboardInterrupt), Backbone(load_encoder(backbone), CPU, "fp32"):
        assert cudnn.conv.fp32_precision == "ieee"
    assert seen == [("ieee", True)]
    assert (cudnn.conv.fp32_precision, cudnn.benchmark) == ("tf32", False)


def test_importance_sampled_backpropagation_is_unbiased(monkeypatch, backbone):
    encoder = load_encoder(backbone)
    monkeypatch.setattr(Backbone, "can_skip_backward", True)
    monkeypatch.setattr(learner_module, "SAMPLING_THRESHOLD", 2.0)  # about one image in three
    draws = [gradients(encoder, "fp32", seed=seed) for seed in range(60)]
    _, prompt, probe = draws[0][1]
    errors = torch.stack([fast[1] - prompt for fast, _ in draws]) / prompt.norm()
    assert errors.norm(dim=1).mean() > 0.8
    assert errors.mean(0).norm() < 0.35
    assert all(torch.allclose(fast[2], probe, atol=1e-4) for fast, _ in draws)


def test_the_gradient_is_the_same_on_one_core_and_on_three(monkeypatch, backbone):
    found = []
    for cores in (1, 3):
        monkeypatch.setattr(backbone_module, "cpu_count", lambda cores=cores: cores)
        found.append(gradients(load_encoder(backbone), "auto")[0][1])
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("pad", 69_840), ("overlay", 69_840), ("patch", 2700), ("random-patch", 2700)],
)
def test_a_prompt_has_only_its_own_pixels(kind, count):
    prompt = Prompt(kind, 30, (224, 224))
    assert [p.numel() for p in prompt.parameters()] == [count]
    assert (prompt.values == 0.001).all()
    images = torch.rand(2, 3, *prompt.image_size)
    expected = torch.zeros(2, 3, 224, 224, dtype=torch.bool)
    if count == 2700:
        start = 0 if kind == "patch" else 97
        expected[..., start : start + 30, start : start + 30] = True
    else:
        expected[:] = True
        expected[..., 30:194, 30:194] = False
    plain = functional.pad(images, [30] * 4) if kind == "pad" else images
    assert torch.equal(prompt(images) != plain, expected)
    upstream = torch.rand(2, 3, 224, 224)
    prompt(images).backward(upstream)
    assert torch.allclose(prompt.values.grad, upstream.sum(0)[expected[0]])


def test_a_random_patch_reaches_every_corner_and_never_wraps():
    prompt = Prompt("random-patch", 30, (224, 224))
    assert prompt.pattern((0, 0.9999))[..., :30, 194:].all()
    assert prompt.pattern((0.9999, 0))[..., 194:, :30].all()


def test_a_prompt_that_leaves_no_image_is_refused():
    with pytest.raises(Refused, match="at most 111"):
        Prompt("pad", 112, (224, 224))


def test_the_joint_loss_follows_its_formula():
    prompted = torch.tensor([[0.5, 0.3, 0.2]] * 3).log()
    plain = torch.tensor([[0.8, 0.1, 0.1], [0.4, 0.3, 0.3], [0.1, 0.2, 0.7]]).log()
    terms = joint(prompted, plain, torch.zeros(3, dtype=torch.int64), 2) - np.log(2)
    assert terms.tolist() == pytest.approx([0.6, 0, 0.4], abs=1e-6)


def test_the_schedule_and_the_default_rates():
    shares = [schedule(step, 110) for step in (0, 9, 10, 60, 109)]
    assert shares == pytest.approx([0.1, 1, 1, 0.5, 0], abs=1e-3)
    resnet, vit = load_encoder("resnet18"), load_encoder(VIT)
    large = replace(vit, name="clip-vit-l14")
    asked = [("mix", resnet), ("full", resnet), ("full", vit), ("mix", large), ("lp", large)]
    for preset, expected in {
        "default": [0.01, 5e-4, 1e-4, 0.01, 0.01],
        "paper": [0.01, 0.01, 1e-4, 0.1, 0.01],
    }.items():
        pairs = [(MovlSettings(preset=preset, strategy=name), encoder) for name, encoder in asked]
        assert [default_learning_rate(*pair) for pair in pairs] == expected


@torch.no_grad()
def test_label_matching_gives_each_class_an_output_of_its_own():
    head = torch.nn.Linear(5, 5, bias=False)
    head.weight.copy_(torch.eye(5))
    outputs, labels = [4, 4, 1, 4, 4, 4, 2], [0, 0, 0, 1, 1, 1, 1]
    training = [(torch.eye(5)[outputs], torch.tensor(labels))]
    assert matched_probe(head, "frequency", training, 2, 0).weight.argmax(1).tolist() == [1, 4]
    drawn = [matched_probe(head, "random", [], 5, seed).weight.argmax(1) for seed in (0, 1)]
    assert sorted(drawn[0].tolist()) == list(range(5))
    assert not torch.equal(*drawn)


def test_text_matching_scores_the_published_phrase(backbone):
    vectors = {"This is a photo of a red cell": [3.0, 0], "This is a photo of a platelet": [0, 2.0]}
    encoder = replace(load_encoder(backbone), text=lambda p: torch.tensor([vectors[x] for x in p]))
    probe = text_probe(encoder, ["red_cell", "1"], {"1": "platelet"})
    assert probe(torch.tensor([[3.0, 4.0]])).tolist() == [pytest.approx([60, 80])]
    with pytest.raises(Refused, match="--class-text '1="):
        check_matchable(encoder, ["red_cell", "1"], {})
    with pytest.raises(Refused, match="names 'blue'"):
        check_matchable(encoder, ["red"], {"blue": "sky"})
    with pytest.raises(Refused, match="has neither"):
        check_matchable(replace(encoder, text=None, head=None), ["red"], {})
