"""The linear probe, and the fixed classifiers that `vp` trains a prompt against."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from formats.errors import Refused
from formats.tensors import Array
from toolkit.embedding.encoder import Encoder
from toolkit.models.movl.settings import Matching

TEMPLATE = "This is a photo of a {}"
CLIP_SCALE = 100.0
WHITENING_FLOOR = 3.0  # in mean variances: directions that hardly vary are not magnified


class Probe(nn.Module):
    """From features to logits. Text matching compares directions, and sets `cosine`."""

    cosine: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, *, cosine: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
        self.register_buffer("cosine", torch.tensor(float(cosine)))

    def forward(self, features: Tensor) -> Tensor:
        inputs = torch.where(self.cosine > 0, functional.normalize(features), features)
        return functional.linear(inputs, self.weight, self.bias)

    @torch.no_grad()
    def probabilities(self, features: Tensor) -> Array:
        return self.forward(features).double().softmax(1).cpu().numpy()


class RegularisedProbe(Probe):
    """A blank probe that is prepared for training on features like `sample`.

    With `whiten` it learns on centred, decorrelated features. That is the same linear model, but
    Adam finds its optimum in far fewer steps. `l2` weighs a penalty against one image's loss.
    """

    centre: Tensor
    basis: Tensor

    def __init__(self, sample: Tensor, n_classes: int, *, whiten: bool, l2: float) -> None:
        dim = sample.shape[1]
        super().__init__(torch.zeros(n_classes, dim), torch.zeros(n_classes))
        variance = max(float(sample.var(0, correction=0).mean()), 1e-12)
        centre, basis = torch.zeros(dim), torch.eye(dim)
        if whiten:
            variances, axes = torch.linalg.eigh(sample.T.double().cov(correction=0))
            scaled = axes * (variances + WHITENING_FLOOR * variance).rsqrt()
            centre, basis = sample.mean(0), (scaled @ axes.T).float()
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("basis", basis, persistent=False)
        self._l2 = l2 * variance  # so that the features' scale does not matter

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features - self.centre, self.weight @ self.basis, self.bias)

    def penalty(self) -> Tensor:
        return self._l2 * (self.weight @ self.basis).square().sum()

    @torch.no_grad()
    def plain(self) -> Probe:
        """The same function of the features, as one weight and one bias."""
        weight = self.weight @ self.basis
        return Probe(weight, self.bias - weight @ self.centre)


def blank_probe(dim: int, n_classes: int) -> Probe:
    return Probe(torch.zeros(n_classes, dim), torch.zeros(n_classes))


def check_matchable(
    encoder: Encoder, classes: Sequence[str], class_text: Mapping[str, str]
) -> None:
    """Refuse a backbone that has nothing for `vp` to match the classes to."""
    if encoder.text is None:
        outputs = encoder.head.out_features if isinstance(encoder.head, nn.Linear) else 0
        if outputs < len(classes):
            raise Refused(
                f"--strategy vp needs a text encoder, or a classifier with {len(classes)} outputs, "
                f"and {encoder.name} has neither. Choose another backbone or strategy."
            )
        if class_text:
            raise Refused(f"{encoder.name} reads no text. Leave out --class-text, or use CLIP.")
    elif unknown := sorted(set(class_text) - set(classes)):
        raise Refused(
            f"--class-text names {unknown[0]!r}, and the classes are {', '.join(classes)}. "
            "Use those names."
        )
    elif numbers := [name for name in classes if name.isdecimal() and name not in class_text]:
        raise Refused(
            f"Text matching cannot tell what the class {numbers[0]} looks like. Describe each "
            f"class, as in --class-text '{numbers[0]}=lymphocyte'."
        )


def text_probe(encoder: Encoder, classes: Sequence[str], class_text: Mapping[str, str]) -> Probe:
    """Scores each class by the cosine similarity of the image to its phrase."""
    assert encoder.text
    phrases = [TEMPLATE.format(class_text.get(name, name.replace("_", " "))) for name in classes]
    directions = functional.normalize(encoder.text(phrases).float())
    return Probe(CLIP_SCALE * directions, torch.zeros(len(classes)), cosine=True)


def matched_probe(
    head: nn.Linear,
    matching: Matching,
    training: Iterable[tuple[Tensor, Tensor]],
    n_classes: int,
    seed: int,
) -> Probe:
    """One of the classifier's outputs for each class. `training` holds features and labels."""
    if matching == "random":
        outputs = np.random.default_rng(seed).permutation(head.out_features)[:n_classes]
    else:
        counts = np.zeros((n_classes, head.out_features), np.int64)
        for features, labels in training:
            np.add.at(counts, (labels.numpy(), head(features).argmax(1).numpy()), 1)
        outputs = _most_frequent(counts)
    bias = torch.zeros(head.out_features) if head.bias is None else head.bias
    return Probe(head.weight[outputs], bias[outputs])


def _most_frequent(counts: Array) -> Array:
    """The most frequent pair first, so that no two classes share an output."""
    outputs = np.zeros(len(counts), np.int64)
    for _ in outputs:
        label, output = np.unravel_index(counts.argmax(), counts.shape)
        outputs[label] = output
        counts[label] = counts[:, output] = -1
    return outputs
