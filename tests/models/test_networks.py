import math
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch

from formats.model import ModelMetadata
from formats.recipe import Clustering, Imported, Recipe
from toolkit.models.mil import fit as fitting
from toolkit.models.mil.adversary import Adversary, reversal_strength
from toolkit.models.mil.augment import drop_vectors, remix
from toolkit.models.mil.batch import Batch, Instances
from toolkit.models.mil.ensemble import fit
from toolkit.models.mil.fit import Trainer, TrainingSet
from toolkit.models.mil.heads import settings_for
from toolkit.models.mil.optimiser import Optimiser
from toolkit.models.mil.scaling import Scaler
from toolkit.models.mil.slide_model import SlideModel

CPU = torch.device("cpu")
SMALL_PAPER = {"blocks": 2, "token_width": 8, "channel_width": 8, "domain_widths": (8, 8)}
MODELS = [
    settings_for("protomixer"),
    settings_for("protomixer", "paper", **SMALL_PAPER),
    settings_for("abmil"),
    settings_for("linear"),
]


def metadata(settings, dim=6):
    imported = Imported(encoder="noise", dim=dim, origin="test")
    recipe = Recipe(imported=imported, clustering=Clustering(k=5))
    fields = msgspec.to_builtins(settings)
    return ModelMetadata(model="test", classes=("a", "b", "c"), recipe=recipe, settings=fields)


def scrambled(settings):
    """Random weights everywhere, as layers that start at zero would hide faults."""
    torch.manual_seed(0)
    model = SlideModel(metadata(settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def slide(rows=5):
    return Instances(torch.randn(rows, 6), torch.randint(1, 50, (rows,)).float())


def training_set(n=12):
    torch.manual_seed(0)
    slides = [slide(2 + number % 4) for number in range(n)]
    return TrainingSet(slides.__getitem__, np.arange(n) % 3, np.arange(n) % 2)


def test_the_paper_preset_is_the_published_network():
    settings = settings_for("protomixer", "paper")
    with torch.device("meta"):
        network = SlideModel(metadata(settings, dim=1024)).members[0].network
        adversary = Adversary(1024, 700, 3, settings)
    assert len({id(block.channel_mlp[0].weight) for block in network.blocks}) == 12
    block = network.blocks[0]
    assert [layer.weight.shape for layer in block.token_mlp[::3]] == [(1024, 5), (5, 1024)]
    assert [layer.weight.shape for layer in block.channel_mlp[::3]] == [(2048, 1024), (1024, 2048)]
    assert [layer.out_features for layer in adversary.layers[::2]] == [4096, 1024, 700]
    assert round(sum(p.numel() for p in network.parameters()) / 1e6) == 51
    published = (settings.optimiser, settings.learning_rate, settings.batch_size, settings.epochs)
    assert published == ("sgd", 1e-4, 1, 150)
    assert (block.token_mlp[2].p, settings.domain, settings.alpha) == (0.5, "slide", 0.001)


def test_lambda_follows_the_schedule():
    assert reversal_strength(0, 150, 1) == 0
    assert reversal_strength(15, 150, 1) == pytest.approx(math.tanh(0.5))
    assert 0.0049 < reversal_strength(149, 150, 0.001) < 0.005


def test_the_adversary_reverses_the_gradient_for_the_network_only():
    adversary = Adversary(4, 3, 2, settings_for("protomixer", domain="slide"))
    pooled, domains = torch.randn(3, 4, requires_grad=True), torch.arange(3)
    wanted = (pooled, adversary.layers[0].weight)
    plain = torch.nn.functional.cross_entropy(adversary.layers(pooled), domains, reduction="sum")
    ours = adversary(pooled, domains % 2, domains, 0.25).sum()
    expected, found = torch.autograd.grad(plain, wanted), torch.autograd.grad(ours, wanted)
    torch.testing.assert_close(found, (-0.25 * expected[0], expected[1]))


def test_slide_domains_are_one_per_training_slide():
    trainer = Trainer(metadata(MODELS[1]), training_set(12), CPU)
    assert trainer.adversary.layers[-1].out_features == 12


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_the_optimiser_takes_torchs_steps(optimiser):
    settings = settings_for("protomixer", optimiser=optimiser, learning_rate=0.1)
    ours, theirs = (torch.nn.Parameter(torch.arange(3.0)) for _ in range(2))
    stepper = Optimiser([ours], settings, steps=5, dim=3)
    if optimiser == "sgd":
        reference = torch.optim.SGD([theirs], 0.1, momentum=0.9, weight_decay=settings.weight_decay)
    else:
        reference = torch.optim.AdamW([theirs], 0.1, weight_decay=settings.weight_decay)
    for step in range(5):
        ours.grad, theirs.grad = ours.detach().cos(), theirs.detach().cos()
        if optimiser == "adamw":
            reference.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * step / 5))
        stepper.step(step)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_the_default_ignores_the_order_of_rows_and_uses_their_counts():
    model, bag, order = scrambled(MODELS[0]), slide(), [3, 0, 4, 2, 1]
    shuffled = Instances(bag.vectors[order], bag.counts[order])
    recounted = Instances(bag.vectors, bag.counts[order])
    plain, same, different = model.predict([bag, shuffled, recounted])
    np.testing.assert_allclose(same, plain, atol=1e-5)
    assert np.abs(different - plain).max() > 1e-3


@pytest.mark.parametrize("settings", MODELS)
def test_a_short_bag_is_scored_alike_alone_and_among_longer_ones(settings):
    model, short = scrambled(settings), slide(2)
    together = model.predict([slide(), short, slide(4)])
    np.testing.assert_allclose(together[1], model.predict([short])[0], atol=1e-5)


@pytest.mark.parametrize("settings", MODELS)
def test_contributions_add_up_to_the_prediction(settings):
    model, bag = scrambled(settings), slide(4)
    parts = model.contributions({"prototypes": bag[0].numpy(), "counts": bag[1].numpy()})
    total = torch.tensor(parts.sum(axis=0)).softmax(0)
    assert parts.shape == (4, 3)
    np.testing.assert_allclose(total, model.predict([bag])[0], atol=1e-5)


def test_site_damping_shrinks_the_site_and_keeps_the_class():
    labels, sites = torch.arange(80) % 2, torch.arange(80) % 4  # each site has one class
    means = torch.stack([labels, sites // 2], dim=1).float()
    scaler = Scaler(2)
    scaler.fit((Instances(mean[None], torch.ones(1)) for mean in means), labels, sites, damping=3)
    by_class, by_site = scaler(means).var(dim=0, correction=0).tolist()
    assert (by_site / by_class, by_site + by_class) == pytest.approx((0.25, 2))


def test_dropping_vectors_leaves_every_slide_a_prototype():
    batch = Batch.of([slide(1).with_exemplars(torch.randn(4, 6)) for _ in range(50)])
    assert drop_vectors(batch, 0.9).shares.sum(dim=1).tolist() == [1] * 50


def test_remix_adds_points_towards_the_partners_nearest_prototype():
    own = Instances(torch.tensor([[0.0], [10.0]]), torch.ones(2))
    partner = Instances(torch.tensor([[11.0], [-1.0]]), torch.ones(2))
    first, second, towards_low, towards_high = remix(own, partner, 1.0).vectors[:, 0].tolist()
    assert -1 <= towards_low <= first == 0 and 10 == second <= towards_high <= 11


def test_the_instance_loss_takes_the_most_and_least_attended_vectors():
    network, batch = scrambled(MODELS[2]).members[0].network, Batch.of([slide(3), slide(40)])
    output = network(batch)
    logits = network.instance_head(output.hidden[3:])[output.attention[3:].argsort()]
    positive, negative = logits[-8:, 1], torch.cat([logits[:8, 1], logits[-8:, ::2].ravel()])
    expected = torch.nn.functional.softplus(torch.cat([-positive, negative])).mean()
    found = network.instance_loss(batch, output, torch.tensor([0, 1]))[1]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("settings", MODELS[:2])
def test_training_killed_between_epochs_ends_with_the_same_weights(settings, tmp_path, monkeypatch):
    model, epochs = metadata(msgspec.structs.replace(settings, epochs=3)), []
    unbroken, _ = fit(model, training_set(), seed=[0], device=CPU)
    run_epoch = Trainer.run_epoch

    def dying_once(self, epoch):
        epochs.append(epoch)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return run_epoch(self, epoch)

    monkeypatch.setattr(fitting, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(Trainer, "run_epoch", dying_once)
    with pytest.raises(KeyboardInterrupt):
        fit(model, training_set(), seed=[0], device=CPU, checkpoint=tmp_path / "state")
    resumed, curve = fit(model, training_set(), seed=[0], device=CPU, checkpoint=tmp_path / "state")
    assert (epochs, len(curve)) == ([0, 1, 2, 2] + [0, 1, 2] * (settings.members - 1), 3)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [*MODELS, settings_for("abmil", remix=0.5, instance_loss=0.3, domain="site")],
)
def test_a_model_trained_on_cuda_predicts_alike_on_the_cpu(settings):
    about, bags = metadata(msgspec.structs.replace(settings, epochs=2)), [slide(), slide(2)]
    model, _ = fit(about, training_set(), seed=[0], device=torch.device("cuda", 0))
    on_gpu = model.predict(bags)
    np.testing.assert_allclose(model.cpu().predict(bags), on_gpu, atol=1e-3)


def test_the_memory_of_site_damping_does_not_grow_with_the_sites():
    script = """
import resource, torch
from toolkit.batch.devices import torch_threads
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.scaling import Scaler
means, numbers = torch.randn(4000, 1, 512), torch.arange(4000)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with torch_threads(1):
    slides = (Instances(mean, torch.ones(1)) for mean in means)
    Scaler(512).fit(slides, numbers % 2, numbers // 4, damping=1)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 300
