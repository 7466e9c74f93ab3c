"""A slide model as it is saved and applied: a scaler and a network."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import torch
from torch import nn

from formats.errors import Refused
from formats.tensors import Array, Tensors
from toolkit.models.mil.baselines import AttentionMIL, MeanLinear
from toolkit.models.mil.batch import Batch, Output, Slide
from toolkit.models.mil.mixer import SetMixer
from toolkit.models.mil.paper import PaperMixer
from toolkit.models.mil.scaling import Scaler
from toolkit.models.mil.settings import Settings
from toolkit.models.runs import Card, ModelFile, read_model

VECTORS_AT_ONCE = 4096
SLIDES_AT_ONCE = 128
_OWN = "classifier."


def build_network(card: Card, settings: Settings) -> nn.Module:
    dim, n_classes = card.recipe.dim or 0, len(card.classes)
    match settings.network:
        case "mixer":
            return SetMixer(dim, n_classes, settings)
        case "paper-mixer":
            k = card.recipe.clustering.k if card.recipe.clustering else 0
            return PaperMixer(k, dim, n_classes, settings)
        case "abmil":
            return AttentionMIL(dim, n_classes, settings)
        case "linear":
            return MeanLinear(dim, n_classes)


def batches(slides: Iterable[Slide]) -> Iterator[Batch]:
    """The slides in order, in batches of bounded size. A large slide goes alone."""
    waiting: list[Slide] = []
    vectors = 0
    for slide in slides:
        vectors += len(slide.counts)
        if waiting and (vectors > VECTORS_AT_ONCE or len(waiting) == SLIDES_AT_ONCE):
            yield Batch.of(waiting)
            waiting, vectors = [], len(slide.counts)
        waiting.append(slide)
    if waiting:
        yield Batch.of(waiting)


class Classifier(nn.Module):
    """Gives class probabilities for bags or, if it was trained on them, for slides' features."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, self.settings = card, msgspec.convert(card.settings, Settings)
        self.scaler = Scaler(card.recipe.dim or 0)
        self.network = build_network(card, self.settings)
        self.eval()

    @classmethod
    def load(cls, run: Path | ModelFile) -> Self:
        """From a run folder, a packed run or one fold's file."""
        model = run if isinstance(run, ModelFile) else read_model(Path(run))
        weights = {
            name.removeprefix(_OWN): torch.tensor(array)
            for name, array in model.weights.items()
            if name.startswith(_OWN)
        }
        try:
            with torch.device("meta"):  # nothing is allocated on the card's word alone
                classifier = cls(model.card)
            classifier.load_state_dict(weights, assign=True)
        except (msgspec.ValidationError, RuntimeError) as error:
            raise Refused(
                f"This {model.card.model} model is not a slide model that this release can load "
                f"({str(error)[:200]}). Give a run of `toolkit train protomixer`."
            ) from error
        return classifier

    def weights(self) -> Tensors:
        return {_OWN + name: value.cpu().numpy() for name, value in self.state_dict().items()}

    def scaled(self, slide: Slide) -> Slide:
        """The slide as the network takes it, on the network's device."""
        device = self.scaler.centre.device
        return Slide(self.scaler(slide.vectors.to(device)), slide.counts.to(device))

    @torch.no_grad()
    def outputs(self, slides: Iterable[Slide]) -> Iterator[Output]:
        for batch in batches(map(self.scaled, slides)):
            yield self.network(batch)

    def probabilities(self, slides: Iterable[Slide]) -> Array:
        """Slides × classes."""
        logits = [output.logits.cpu() for output in self.outputs(slides)]
        if not logits:
            return np.empty((0, len(self.card.classes)))
        return torch.cat(logits).double().softmax(dim=1).numpy()

    def contributions(self, tensors: Tensors) -> Array:
        """Rows × classes: what each prototype, then each exemplar, adds to each class's logit.

        `tensors` is a bag's (`Bag.tensors()`), or a slide's features. The softmax of the sum over
        the rows is the slide's probabilities.
        """
        votes = next(self.outputs([Slide.from_tensors(tensors)])).votes
        return (votes - votes.mean(dim=1, keepdim=True)).cpu().numpy()
