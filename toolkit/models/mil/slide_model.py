"""A slide model as it is saved and applied: a scaler and a network."""

import pkgutil
from collections.abc import Iterable, Iterator
from typing import Self

import msgspec
import numpy as np
import torch
from torch import nn

from formats.errors import Refused
from formats.model import ModelFile, ModelMetadata
from formats.tensors import Array, Tensors
from toolkit.models.mil.batch import Batch, Instances, Output, Shape
from toolkit.models.mil.heads import head_of
from toolkit.models.mil.scaling import Scaler
from toolkit.models.mil.settings import Settings
from toolkit.tasks.registry import task_of

VECTORS_AT_ONCE = 4096
SLIDES_AT_ONCE = 128
_OWN = "classifier."


def batches(slides: Iterable[Instances]) -> Iterator[Batch]:
    """The slides in order, in batches of bounded size. A large slide goes alone."""
    waiting: list[Instances] = []
    vectors = 0
    for slide in slides:
        vectors += len(slide.counts)
        if waiting and (vectors > VECTORS_AT_ONCE or len(waiting) == SLIDES_AT_ONCE):
            yield Batch.of(waiting)
            waiting, vectors = [], len(slide.counts)
        waiting.append(slide)
    if waiting:
        yield Batch.of(waiting)


class SlideModel(nn.Module):
    """Gives predictions for bags or, if it was trained on them, for slides' features."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__()
        self.metadata, self.task = metadata, task_of(metadata)
        self.settings = msgspec.convert(metadata.settings, Settings)
        self.head, recipe = head_of(self.settings), metadata.recipe
        k = recipe.clustering.k if recipe.clustering else None
        self.shape = Shape(recipe.dim or 0, k, len(self.task.outputs))
        self.scaler = Scaler(self.shape.dim)
        build = pkgutil.resolve_name(f"{__package__}.{self.head.network}")
        self.network: nn.Module = build(self.shape, self.settings)
        self.eval()

    @classmethod
    def load(cls, file: ModelFile) -> Self:
        weights = {
            name.removeprefix(_OWN): torch.tensor(array)
            for name, array in file.weights.items()
            if name.startswith(_OWN)
        }
        try:
            # Sizes in the metadata are checked against the weights before anything is allocated.
            with torch.device("meta"):
                model = cls(file.metadata)
            model.load_state_dict(weights, assign=True)
        except (msgspec.ValidationError, RuntimeError) as error:
            raise Refused(
                f"This {file.metadata.model} model is not a slide model that this release can load "
                f"({str(error)[:200]}). Give a run of `toolkit train protomixer`."
            ) from error
        return model

    def weights(self) -> Tensors:
        return {_OWN + name: value.cpu().numpy() for name, value in self.state_dict().items()}

    def scaled(self, slide: Instances) -> Instances:
        """The slide as the network takes it, on the network's device."""
        device = self.scaler.centre.device
        return Instances(self.scaler(slide.vectors.to(device)), slide.counts.to(device))

    @torch.no_grad()
    def outputs(self, slides: Iterable[Instances]) -> Iterator[Output]:
        for batch in batches(map(self.scaled, slides)):
            yield self.network(batch)

    def predict(self, slides: Iterable[Instances]) -> Array:
        """Slides × outputs: the task's predictions, such as class probabilities."""
        outputs = [output.logits.cpu().numpy() for output in self.outputs(slides)]
        return self.task.predict(np.concatenate([np.empty((0, self.shape.outputs)), *outputs]))

    def contributions(self, tensors: Tensors) -> Array:
        """Rows × classes: what each prototype, then each exemplar, adds to each class's logit.

        `tensors` is a bag's (`Bag.tensors()`), or a slide's features. The softmax of the sum over
        the rows is the slide's probabilities.
        """
        votes = next(self.outputs([Instances.from_tensors(tensors)])).votes
        return (votes - votes.mean(dim=1, keepdim=True)).cpu().numpy()
